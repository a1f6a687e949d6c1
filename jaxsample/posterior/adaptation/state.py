"""The configuration and the state of warmup, and the interface through which it runs chains."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxsample._core.dispatch import get_namespace
from jaxsample._core.pytree import Leaf
from jaxsample.posterior.kernels.hmc import HMC, HMCParameters, TrajectoryDistribution
from jaxsample.posterior.kernels.jumps import ModeJumps
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.step_size import StepSizeTarget
from jaxsample.posterior.kernels.tuned import TunedSampler
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.model.structure import Structure
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.surrogate.energy import Surrogate

FIRST_WARMUP_STEP = 2**30  # the step indices of sampling stay below it
MANY_CHAINS = 32  # from which pooled statistics replace long windows


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class WarmupConfig:
    """The arguments of `sample_posterior` that warmup reads, and what planning found.

    None leaves a value to the adaptation.
    """

    structure: Structure
    layout: Layout
    num_chains: int
    rho: float | None = None
    exact: bool = True
    num_warmup: int | None = None
    steps_per_draw: int | None = None
    target_accept_prob: float | None = None
    max_num_integration_steps: int = 1024
    adapts_each_chain: bool = False  # as a network needs
    is_warm_start: bool = False
    tempering: bool | None = None
    is_local: bool = False  # to one mode, whose warmup keeps the coordinates of the others
    starts_from_draws: bool = False  # a warm start to or from minibatches, which keeps no tuning

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def is_stochastic(self) -> bool:
        """Whether `SGHMC` takes the draws."""
        return self.structure.is_network and not self.exact and self.rho != 1


class Stage(enum.IntEnum):
    """The numbers are stored in checkpoints."""

    START = 0
    INITIAL_BUFFER = 1
    SLOW_WINDOW = 2
    TERMINAL_BUFFER = 3
    OPTIMIZATION = 4
    CURVATURE_WINDOW = 5
    DONE = 6


class OptimizerState(NamedTuple):
    """The minibatch stage of a network."""

    is_trained: Leaf  # whether the given weights were
    leaves: list[Leaf]  # of `SGHMCState`, with one row for each chain


class AdaptationState(NamedTuple):
    positions: Leaf  # (chains, d)
    mass_matrix: MassMatrix  # each part has a leading axis of 1, or one entry for each chain
    log_step_size: Leaf  # (chains,)
    baseline_position: Leaf  # each example's loss there is subtracted from the energy, unless NaN
    relocation_counts: Leaf  # (chains,)
    optimizer_state: OptimizerState | None = None
    stage: Leaf = np.int32(Stage.START)
    window_index: Leaf = 0  # within the stage
    window_length: Leaf = 0.0  # in trajectories
    step_index: Leaf = 0  # it numbers the random streams
    gradient_count: Leaf = 0.0  # for each chain, after the initial buffer
    evaluation_count: Leaf = 0.0  # of gradients, for each chain
    learning_rate: Leaf = 3.0
    target_accept_prob: Leaf = 0.75
    min_length: Leaf = 2.0
    max_length: Leaf = 8.0
    step_size_jitter: Leaf = 0.3
    max_num_steps: Leaf = 16.0
    num_trajectories: Leaf = 1
    refresh_probability: Leaf = 1.0
    rounding_noise: Leaf = 0.0
    relocation_attempts: Leaf = 0
    has_minor_modes: Leaf = False  # whether a relocated chain came from another mode
    bijector: Bijector | None = None  # from `positions` to the model's coordinates
    modes: ModeJumps | None = None

    def enter(self, stage: Any, **changes: Any) -> AdaptationState:
        return self._replace(stage=stage, window_index=0, **changes)


class Target(NamedTuple):
    """The density that trajectories use, and the costs that follow from it."""

    surrogate: Surrogate
    energy_offset: Leaf
    step_cost: float
    check_cost: float = 0.0
    checks_per_pass: int = 1
    checks_with_batch: bool = False
    max_accept_prob: float = 1.0  # of an infinitely small step, given the minibatch noise


class ChainRunner(Protocol):
    """Runs all chains. `planning.host_runner` and `adaptation.traced` implement it."""

    @property
    def model(self) -> Model:
        """Of flat parameters."""

    @property
    def config(self) -> WarmupConfig: ...

    @property
    def window_capacity(self) -> int:
        """The most draws that a window keeps."""

    def get_target(self, state: AdaptationState) -> Target: ...

    def init_states(self, state: AdaptationState, positions: Any) -> Any:
        """The sampler's states at any number of flat `positions`."""

    def run_steps(self, state: AdaptationState, num_draws: Any, thin: Any) -> tuple[Any, Any]:
        """The statistics and the `WarmupRecord` of at least `num_draws` draws a chain."""

    def sample_uniform(self, state: AdaptationState, shape: tuple[int, ...]) -> Any:
        """On (−1, 1). The stage, the window and `shape` select the stream."""

    def map_chains(self, function: Callable[..., Any], *rows: Any) -> Any:
        """`vmap(function)(*rows)`."""


def _get_length_exponent(config: WarmupConfig, state: AdaptationState) -> Any:
    """A network takes equally many steps of any size. A small jitter keeps the length."""
    return 1.0 if config.adapts_each_chain else 0.5 * (state.step_size_jitter > 1)


def estimate_mean_steps(config: WarmupConfig, state: AdaptationState) -> Any:
    """The mean number of leapfrog steps in a trajectory."""
    xp = get_namespace(state.positions)
    factor = xp.exp(0.4 * state.step_size_jitter * (1 - _get_length_exponent(config, state)))
    return xp.minimum((state.min_length + state.max_length) / 2 * factor + 0.5, state.max_num_steps)


def build_sampler(
    config: WarmupConfig, target: Target, state: AdaptationState, is_frozen: bool = False
) -> TunedSampler:
    """Warmup and sampling differ only in numbers, so they share one executable."""
    xp, is_full_batch = get_namespace(state.positions), target.surrogate.is_full_batch

    def cast(tree: Any, dtype: Any = np.float32) -> Any:
        return jax.tree.map(lambda x: xp.asarray(x, dtype), tree)

    trajectory = TrajectoryDistribution(
        state.min_length,
        state.max_length,
        state.step_size_jitter,
        _get_length_exponent(config, state),
        xp.minimum(state.max_num_steps, config.max_num_integration_steps),
        3.0 * config.adapts_each_chain,  # a network's curvature can grow after warmup
    )
    has_persistent_momentum = config.adapts_each_chain and is_full_batch
    parameters = HMCParameters(
        cast(xp.exp(state.log_step_size)),
        cast(state.mass_matrix, config.layout.dtype),
        cast(trajectory),
        cast(state.refresh_probability) if has_persistent_momentum else None,
    )
    bijector = state.bijector and state.bijector.cast(config.layout.dtype)
    accept_prob = state.target_accept_prob * target.max_accept_prob
    return TunedSampler(
        HMC(target.surrogate, config.layout, parameters, target.checks_with_batch, bijector),
        cast(state.num_trajectories if is_frozen else 1, np.int32),
        cast(StepSizeTarget(accept_prob, 0 if is_frozen else state.learning_rate)),
        cast(target.energy_offset, config.structure.dtype),
        None if config.exact or is_full_batch else np.asarray(not is_frozen),
        target.checks_per_pass,
        state.modes and state.modes.pad(config.layout.dtype),
    )
