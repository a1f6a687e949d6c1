"""The protocols that samplers and kernels implement."""

from typing import Any, ClassVar, Protocol, runtime_checkable

from jax import Array

from jaxsample._core.random import Seeds

__all__ = ["Kernel", "Sampler", "SeededSampler"]


class Sampler[State](Protocol):
    """What `run` needs. A state is a pytree with a `position`."""

    def init(self, position: Any, key: Array) -> State:
        """The state of one chain at `position`."""

    def step(self, key: Array, state: State) -> tuple[State, Any]:
        """The next state, and a record whose scalar fields become the result's `stats`."""


class Kernel[State](Sampler[State], Protocol):
    """A pytree sampler that is reversible for a surrogate, as `posterior.ExactSampler` needs."""

    def compute_log_weight(self, state: State) -> Array:
        """log(posterior / surrogate) at `state`, up to a constant."""


@runtime_checkable
class SeededSampler(Protocol):
    """A sampler whose chains share random trajectory lengths, so that none idles under `vmap`.

    `run` calls these methods instead of `init` and `step`. Seeds compile faster than keys.
    """

    info_fields: ClassVar[tuple[str, ...]]  # the names in the info of `advance`

    def init_chain(self, position: Any, seed: Array, chain_index: Array) -> Any:
        """The state of chain `chain_index`, which selects its step size and mass matrix."""

    def advance(self, seeds: Seeds, state: Any, step_index: Array) -> tuple[Any, Any]:
        """As `step`. `seeds.shared` and `step_index` are equal in all chains."""

    def observe(self, state: Any) -> tuple[dict[str, Array], Any]:
        """The statistics of a draw that thinning must not average, and the record for warmup."""
