"""Detect an edited model in a format 1 checkpoint of `run`, which has no fingerprint.

It does hold each chain's state, with the log density and gradient that the old model gave there.
A state may also depend on a minibatch or on its history. So the new sampler takes a few steps, to
measure how closely `init` reproduces a state that is really its own.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsample._core.compilation import bounded_jit
from jaxsample.chains.checkpoint import identity, keys
from jaxsample.chains.checkpoint.identity import Region, compute_distance, flatten_tree, is_inexact
from jaxsample.chains.checkpoint.probes import extract_floats, init_state, step_state
from jaxsample.chains.core import PartitionedTree

_MAX_CHAINS = 4
_KEY_COUNT, _STEP_COUNT, _STEPS_PER_COMPARISON, _MIN_MOVE_COUNT = 64, 32, 4, 8
_GAP_FACTOR = 10


def _compute_magnitudes(tree: Any) -> list[float]:
    leaves = [np.asarray(x) for x in jax.tree.leaves(tree) if is_inexact(x) or type(x) is float]
    return [float(np.nan_to_num(np.abs(leaf).sum(dtype=float))) for leaf in leaves]


def matches_magnitudes(tree: Any, stored: list[float]) -> bool:
    """Format 1 recorded what a function computed as the L1 norm of each output."""
    current = _compute_magnitudes(tree)
    return len(current) == len(stored) and np.allclose(current, stored, rtol=1e-4, atol=1e-30)


def _summarize_state(state: Any) -> np.ndarray:
    return identity.summarize_outputs(extract_floats(state))[0]


class _Chain(NamedTuple):
    sampler: PartitionedTree
    key: Array
    spread: np.ndarray

    def summarize_init(self, position: Any, index: int = 0) -> np.ndarray:
        return _summarize_state(init_state(self.sampler, position, self.key, index))

    def measure_gaps(self, state: Any, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gap to the nearest state that `init` gives with the last steps' keys, the range of
        those states, and the gap that rounding explains.
        """
        position, indices = jax.device_get(state.position), range(step, -1, -1)[:_KEY_COUNT]
        first, second = (self.summarize_init(position, i) for i in (step, step + 1))
        is_random = not np.array_equal(first, second, equal_nan=True)
        inits = np.array(
            [second, *(self.summarize_init(position, i) for i in indices if is_random)]
        )
        rounding = identity.estimate_tolerance(
            lambda x: extract_floats(init_state(self.sampler, x, self.key, 0)),
            position,
            self.spread,
        )
        gaps = compute_distance(inits, _summarize_state(state))
        with np.errstate(invalid="ignore"):
            scatter = np.nan_to_num(np.ptp(inits, 0))
            nearest = np.nan_to_num(gaps / (scatter + rounding)).max(1, initial=0).argmin()
        return gaps[nearest], scatter, rounding

    def contradicts(self, state: Any, step: int) -> bool:
        gap, scatter, rounding = self.measure_gaps(state, step)
        if (gap <= rounding).all():
            return False
        position = jax.device_get(state.position)
        summary = self.summarize_init(position)
        if np.isnan(summary[np.isinf(gap)]).any():
            return True
        # What does not depend on the position, such as an optimizer's moments, is history.
        nearby = map(self.summarize_init, identity.jitter_position(position, self.spread))
        is_from_model = np.any([compute_distance(value, summary) > 0 for value in nearby], 0)
        state = init_state(self.sampler, position, self.key, step)
        expected_gap, move_count = 0.0 * rounding, 0
        for count in range(1, _STEP_COUNT + 1):
            previous, state = state, step_state(self.sampler, state, self.key, step + count)
            move_count += (flatten_tree(previous.position) != flatten_tree(state.position)).any()
            if count % _STEPS_PER_COMPARISON == 0:
                expected_gap = np.maximum(expected_gap, self.measure_gaps(state, step + count)[0])
        # A chain that rarely moves may hold a minibatch from before the keys that were tried.
        if move_count < _MIN_MOVE_COUNT:
            expected_gap = np.where(scatter > 0, np.inf, expected_gap)
        return bool((is_from_model & (gap > rounding + _GAP_FACTOR * expected_gap)).any())


@bounded_jit
def _take_step(sampler: PartitionedTree, key: Array, state: Any) -> Any:
    return sampler.unpack().step(key, state)


def _matches_first_steps(call: Any, sampler: PartitionedTree, probe: list[float]) -> bool:
    """Steps are comparable only on a machine that rounds identically, as the first state shows."""
    state = sampler.unpack().init(call.position, call.key)
    outputs, first = [state], _compute_magnitudes(state)
    if first != probe[: len(first)]:
        return True
    for key in jax.random.split(call.key, 3):
        state, info = _take_step(sampler, key, state)
        outputs += [state.position, info]
    draw = call.probes[keys.TRANSFORM_PROBE].compute(state.position, 0)
    return matches_magnitudes((outputs, draw), probe)


def matches_model(
    call: Any, probe: list[float], state: Any, step: int, extremes: list[Any]
) -> bool:
    """`state` has one row for each chain. The model must be finite at `extremes`."""
    sampler, run_key = call.probes[keys.INIT_PROBE].subject
    if not _matches_first_steps(call, sampler, probe):
        return False
    count = min(_MAX_CHAINS, len(jax.tree.leaves(state)[0]))
    states = [jax.tree.map(lambda x, index=index: x[index], state) for index in range(count)]
    positions = [*(x.position for x in states), *extremes]
    spread = Region.from_positions(jax.tree.map(lambda *x: np.stack(x)[None], *positions)).spread
    chains = [_Chain(sampler, jax.random.fold_in(run_key, i), spread) for i in range(count)]
    contradictions = [chain.contradicts(x, step) for chain, x in zip(chains, states, strict=True)]
    is_finite = ~np.isnan(_summarize_state(states[0]))
    return 2 * sum(contradictions) <= count and not any(
        np.isnan(chains[0].summarize_init(position)[is_finite]).any() for position in positions
    )
