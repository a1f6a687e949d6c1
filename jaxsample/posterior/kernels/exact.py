"""Delayed acceptance: K minibatch steps, then one test of their end point on all the data."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.checks import check_count, check_key, is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.dispatch import get_namespace
from jaxsample._core.footprint import declare_vmap_lanes
from jaxsample._core.loops import cast_varying_like, materialize_tree, select_tree
from jaxsample._core.pytree import Leaf, pytree, set_fields, static
from jaxsample._core.random import (
    Seeds,
    convert_key_to_seed,
    offset_seed,
    prevent_hoisting,
    sample_uniform,
)
from jaxsample._core.snapshots import snapshot_kernels
from jaxsample.posterior.kernels.acceptance import accept_proposal
from jaxsample.posterior.model.model import Params
from jaxsample.posterior.surrogate.energy import Weight


class ExactInfo(NamedTuple):
    """What happened in K steps and their check.

    Attributes:
        is_accepted: By the check.
        acceptance_rate: The share of the K steps that were accepted.
        batch_size: Their mean.
        num_nonfinite: Steps that met a value that is not finite.
        num_outside: Steps that left the prior's support.
    """

    is_accepted: Array
    acceptance_rate: Array
    batch_size: Array
    num_nonfinite: Array
    num_outside: Array


class _Candidate(NamedTuple):
    inner: Any  # the kernel's state
    weight: Weight
    counts: Leaf  # the sums of `summed_fields` over its K steps


class _Queue(NamedTuple):
    """Candidates that shared one pass over the data, one to a row."""

    candidates: _Candidate
    is_waiting: Leaf


class ExactState(NamedTuple):
    """A chain between two checks. Its parameters are `position`."""

    inner: Any
    weight: Weight  # at the position
    queue: _Queue | None = None

    @property
    def position(self) -> Params:
        return self.inner.position

    @property
    def log_weight(self) -> Array:
        return self.weight.log_weight


@pytree
class ExactSampler:
    """Samples the posterior itself, for any `kernel`'s ρ, ζ and control variate.

    The kernel's steps are reversible for the surrogate. So accepting their end against their start
    with probability min(1, w(θ′)/w(θ)), w = posterior / surrogate, is exact.

    Args:
        kernel: A `CsMALA`, or any other `base.Kernel`.
        num_steps: The kernel's steps before each check.
        check: False skips the checks, and samples the surrogate. True is the default. None checks,
            with no switch.
        checks_per_pass: Candidates that share one pass over the data; by default 1. They lie
            `num_steps` apart on a path that has the position at a random index (Besag and
            Clifford's serial method). In random order they are exchangeable with it, so checking
            them in turn is exact too.
        share: False goes back to one candidate a pass, without compiling again.

    Examples:
        >>> kernel = js.posterior.smala(
        ...     lambda m, y: (m - y) ** 2, np.ones(9), inverse_temperature=1, rho=0.5, step_size=0.1
        ... )
        >>> js.posterior.ExactSampler(kernel, 10).checks_per_pass
        1
    """

    kernel: Any
    num_steps: Any
    check: Any = True
    checks_per_pass: int = static(default=1)
    share: Any = True

    # The fields of the kernel's info that are summed over the K steps. Missing ones count as 0.
    summed_fields: ClassVar[tuple[str, ...]] = (
        "is_accepted",
        "batch_size",
        "is_nonfinite",
        "is_outside",
    )
    # A subclass may generate candidates as if every check passed, and drop the rest at a failure.
    is_speculative: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not getattr(self.kernel, "is_reversible", True):
            raise ValueError(
                "The kernel is not reversible, which ExactSampler requires. For CsMALA, set "
                "keep_adapting=False."
            )
        steps = self.num_steps
        steps = steps if is_traced(steps) else np.asarray(check_count("num_steps", steps))
        set_fields(
            self,
            num_steps=steps.astype(np.int32),
            check=_convert_flag(self.check),
            share=_convert_flag(self.share),
            checks_per_pass=check_count("checks_per_pass", self.checks_per_pass),
        )

    @property
    def learns_in_warmup(self) -> bool:
        return getattr(self.kernel, "learns_in_warmup", False)

    def _make_zero_counts(self) -> np.ndarray:
        return np.zeros(len(self.summed_fields), np.float32)

    def _step_kernel(self, seeds: Seeds, inner: Any) -> tuple[Any, Any]:
        if hasattr(self.kernel, "advance"):  # seeds compile faster than keys
            return self.kernel.advance(seeds, inner)
        return self.kernel.step(jax.random.wrap_key_data(seeds.own, impl="threefry4x32"), inner)

    def compute_weight(self, inner: Any, passes: int = 1) -> Weight:
        """`passes` candidates share the pass over the data."""
        return Weight(self.kernel.compute_log_weight(inner))

    def build_state(self, inner: Any, weight: Weight | None = None) -> ExactState:
        """With an empty queue. Leading axes of a given `weight` and of `inner` are kept."""
        weight = weight or self.compute_weight(inner)
        if self.checks_per_pass == 1:
            return ExactState(inner, weight)
        xp, shape = get_namespace(weight), weight.log_weight.shape
        counts = np.zeros((*shape, len(self.summed_fields)), np.float32)
        row = _Queue(_Candidate(inner, weight, counts), np.zeros(shape, bool))
        queue = jax.tree.map(lambda x: xp.stack([x] * self.checks_per_pass, len(shape)), row)
        return ExactState(inner, weight, queue)

    def init(self, position: Params, key: Array) -> ExactState:
        inner = self.kernel.init(position, key)
        return _init_from_kernel_state(snapshot_kernels(self, position, refresh=False), inner)

    def check_run(self, position: Params, num_warmup: int) -> None:
        if hasattr(self.kernel, "check_run"):
            self.kernel.check_run(position, num_warmup)

    def step(self, key: Array, state: ExactState) -> tuple[ExactState, Any]:
        return _step(check_key(key), state, snapshot_kernels(self, state.position, refresh=False))

    def learn(self, state: ExactState) -> ExactState:
        queue = state.queue
        emptied = queue and queue._replace(is_waiting=queue.is_waiting & False)
        return ExactState(self.kernel.learn(state.inner), state.weight, emptied)

    def run_kernel(self, seeds: Seeds, inner: Any, first: Any = 0) -> tuple[Any, Array]:
        def step(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            # A kernel step uses two consecutive streams.
            own, shared = (offset_seed(seed, 2 * (first + index)) for seed in seeds)
            inner, info = self._step_kernel(Seeds(own, shared), carry[0])
            fields = info if isinstance(info, dict) else info._asdict()
            counts = [fields.get(name, 0) for name in self.summed_fields]
            return inner, carry[1] + jnp.stack([jnp.asarray(x, jnp.float32) for x in counts])

        start = inner, cast_varying_like(self._make_zero_counts(), inner)
        return lax.fori_loop(np.int32(0), self.num_steps, step, start)

    def _compute_optional_weight(self, inner: Any, unchecked: Weight, passes: int = 1) -> Weight:
        if self.check is None:
            return self.compute_weight(inner, passes)
        return lax.cond(
            self.check,
            lambda: cast_varying_like(self.compute_weight(inner, passes), inner),
            lambda: cast_varying_like(unchecked, inner),
        )

    def _refill(
        self, seeds: Seeds, index: Any, turn: Array, state: ExactState, queue: _Queue
    ) -> _Queue:
        """`turn` holds a uniform. By reversibility, both arms of the path are ordinary runs."""
        size = self.checks_per_pass
        count = np.int32(size) if self.share is None else jnp.where(self.share, np.int32(size), 1)
        if (
            self.is_speculative
        ):  # all queues then run out together, so chains under vmap share a pass
            count -= lax.rem(jnp.int32(index), count)
        second_arm = (turn.sum() * (count + 1).astype(turn.dtype)).astype(jnp.int32)

        def extend(row: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            start = carry[0]
            if not self.is_speculative:
                start = select_tree(row == second_arm, state.inner, start)
            end = self.run_kernel(seeds, start, row * self.num_steps)
            put = partial(lax.dynamic_update_index_in_dim, index=row, axis=0)
            return end[0], jax.tree.map(put, carry[1], end)

        def compute_first_weight(rows: Any) -> Weight:
            weight = self._compute_optional_weight(jax.tree.map(lambda x: x[0], rows), state.weight)
            return jax.tree.map(partial(jnp.full, size), weight)

        carry = state.inner, (queue.candidates.inner, queue.candidates.counts)
        inner, counts = lax.fori_loop(np.int32(0), count, extend, carry)[1]

        def compute_all_weights(rows: Any) -> Weight:
            with declare_vmap_lanes(size):
                return jax.vmap(
                    partial(self._compute_optional_weight, unchecked=state.weight, passes=size)
                )(rows)

        if self.share is None:
            weights = compute_all_weights(inner)
        else:
            weights = lax.cond(self.share, compute_all_weights, compute_first_weight, inner)
        is_waiting = cast_varying_like(jnp.arange(size) < count, inner)
        return _Queue(_Candidate(inner, weights, counts), is_waiting)

    def _take_candidate(
        self, seeds: Seeds, index: Any, uniforms: Array, state: ExactState
    ) -> tuple[_Candidate, _Queue | None]:
        if state.queue is None:
            inner, counts = self.run_kernel(seeds, state.inner)
            return _Candidate(
                inner, self._compute_optional_weight(inner, state.weight), counts
            ), None

        # It runs at most once. Unlike a cond, a loop is still skipped under vmap.
        candidates, is_waiting = lax.while_loop(
            lambda queue: ~queue.is_waiting.any(),
            partial(self._refill, seeds, index, uniforms[:1], state),
            state.queue,
        )
        row = (
            is_waiting if self.is_speculative else jnp.where(is_waiting, uniforms[1:], -1)
        ).argmax()
        is_waiting &= jnp.arange(self.checks_per_pass) != row
        return jax.tree.map(lambda x: x[row], candidates), _Queue(candidates, is_waiting)

    def advance(self, seeds: Seeds, state: ExactState, index: Any = 0) -> tuple[ExactState, Any]:
        """One draw from raw seeds."""
        state = cast_varying_like(state, seeds, self)
        count = 1 if self.is_speculative else self.checks_per_pass + 2
        uniforms = materialize_tree(
            sample_uniform(prevent_hoisting(seeds.own), count, state.log_weight.dtype)
        )
        later = Seeds(*(offset_seed(seed, 1) for seed in seeds))
        (inner, weight, counts), queue = self._take_candidate(later, index, uniforms[1:], state)
        proposed = inner, weight
        accepted, is_accepted, _ = accept_proposal(
            weight.log_weight - state.log_weight, -jnp.log(uniforms[0]), proposed, state[:2]
        )
        if queue and self.is_speculative:
            queue = queue._replace(is_waiting=queue.is_waiting & is_accepted)
        # Bad traced settings make the position NaN, and a rejection must not hide that.
        is_broken = jnp.isnan(jax.tree.leaves(inner)[0]).any()
        inner, weight = select_tree(is_broken, proposed, accepted)
        return ExactState(inner, weight, queue), self.build_info(is_accepted, counts)

    def build_info(self, is_accepted: Array, counts: Array) -> Any:
        means = counts[:2] / self.num_steps.astype(jnp.float32)
        return ExactInfo(is_accepted, means[0], means[1], counts[2], counts[3])


def _convert_flag(value: Any) -> Any:
    return value if value is None or is_traced(value) else np.asarray(value)


@bounded_jit
def _init_from_kernel_state(sampler: ExactSampler, inner: Any) -> ExactState:
    return cast_varying_like(sampler.build_state(inner), inner)


@bounded_jit
def _step(key: Array, state: ExactState, sampler: ExactSampler) -> tuple[ExactState, Any]:
    return sampler.advance(Seeds(*[convert_key_to_seed(key)] * 2), state)
