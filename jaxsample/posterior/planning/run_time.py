"""The time that an exact run will take, from its planned or typical number of gradients.

Only the message to the user depends on it, and so it may be timed.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.backend import is_accelerator
from jaxsample._core.compilation import bounded_jit
from jaxsample.posterior.adaptation import network, optimization
from jaxsample.posterior.adaptation.state import AdaptationState, Stage
from jaxsample.posterior.adaptation.target import estimate_step_cost
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.planning.host_runner import HostRunner
from jaxsample.posterior.stochastic import minibatches, planning

NETWORK_ADVICE = (
    "Each step reads all the data. exact=False takes minibatches instead, and is approximate. "
    "A lower num_draws or num_chains shortens the run too."
)
_COMPILATION_SECONDS, _MIN_TIMED_SECONDS = 6.0, 20.0
_PROBE_COST, _MAX_PROBE_ROWS, _MEASUREMENT_SECONDS = 2e7, 8192, 0.3
_TYPICAL_WARMUP_GRADIENTS, _TYPICAL_STEPS_PER_DRAW = 4000, 10


@bounded_jit
def _estimate_gradients(model: Model, positions: Array, offsets: Array) -> Array:
    cycle_length = -(-max(model.dataset.sizes) // len(offsets))

    def estimate_gradient(position: Array) -> Array:
        return minibatches.estimate_likelihood(model, position, cycle_length, offsets[0], offsets)[
            1
        ]

    if len(positions) == 1:
        return estimate_gradient(positions[0])
    return jax.vmap(estimate_gradient)(positions)


def _measure_seconds_per_cost(runner: HostRunner, positions: Any) -> float:
    """Of a gradient in every chain, with the chains running together as they will."""
    model, structure = runner.model, runner.config.structure
    size = int(np.clip(_PROBE_COST / structure.gradient(1), 16, _MAX_PROBE_ROWS))
    if is_accelerator():
        size = planning.choose_batch_size(model, runner.config) * 64
    size = model.sized(positions[0], len(positions)).limit_row_count(
        min(size, *model.dataset.sizes)
    )
    offsets = jnp.zeros(size, jnp.uint32)
    groups = [positions] if is_accelerator() else positions[:, None]

    def time_gradients() -> float:
        start = time.perf_counter()
        runner.engine.map_in_threads(
            lambda group: _estimate_gradients(model, group, offsets).block_until_ready(), groups
        )
        return time.perf_counter() - start

    time_gradients()  # which compiles
    seconds = [time_gradients()]
    while sum(seconds) < _MEASUREMENT_SECONDS:
        seconds.append(time_gradients())
    return float(np.median(seconds)) / structure.gradient(size * len(model.dataset.sizes))


def estimate_network_seconds(
    runner: HostRunner, state: AdaptationState, num_draws: int
) -> float | None:
    """Of the rest of warmup and `num_draws` draws. None if adaptation decides their length."""
    model, config = runner.model, runner.config
    if not config.adapts_each_chain or config.rho not in (None, 1) or jax.process_count() > 1:
        return None
    step_cost = estimate_step_cost(config, model.n)
    steps = network.count_steps_per_draw(config, step_cost)
    cost = num_draws * steps * step_cost
    if state.stage != Stage.DONE:
        cost += (config.num_warmup or steps * sum(network.WINDOW_LENGTHS)) * step_cost
    if state.stage in (Stage.START, Stage.OPTIMIZATION):
        sampler, length = network.plan_optimization(model, config)
        gradient_count = length * sampler.steps_per_draw
        remaining_share = 1 - state.window_index / optimization.NUM_ROUNDS
        cost += (
            remaining_share
            * gradient_count
            * planning.estimate_step_cost(config, sampler.batch_size)
        )
    seconds = 1e-9 * cost * config.num_chains
    if seconds > _MIN_TIMED_SECONDS:
        seconds = cost * _measure_seconds_per_cost(runner, state.positions)
    return _COMPILATION_SECONDS + seconds


def forecast_seconds(runner: HostRunner, state: AdaptationState, num_draws: int) -> float | None:
    """Of the rest of pooled warmup and `num_draws` draws, at the last window's speed."""
    config = runner.config
    if state.stage not in (Stage.SLOW_WINDOW, Stage.TERMINAL_BUFFER):
        return None
    warmup = config.num_warmup or _TYPICAL_WARMUP_GRADIENTS
    sampling = num_draws * (config.steps_per_draw or _TYPICAL_STEPS_PER_DRAW)
    return runner.gradient_seconds * (max(warmup - state.gradient_count, 0) + sampling)
