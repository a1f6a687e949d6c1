"""Run warmup's chains through the engine, and return their draws as NumPy arrays."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsample.chains.core import StepRange
from jaxsample.chains.engine import Chains, Engine
from jaxsample.posterior.adaptation.state import (
    FIRST_WARMUP_STEP,
    AdaptationState,
    Target,
    WarmupConfig,
    build_sampler,
    estimate_mean_steps,
)
from jaxsample.posterior.adaptation.target import build_full_batch_target, count_window_capacity
from jaxsample.posterior.kernels.tuned import TunedSampler, TunedState
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.planning.costs import should_share_data

_CHUNK_COST = 4e8  # between two updates of the progress bar
_MAX_WINDOW_DRAWS = 512
_EVALUATION_STEP = FIRST_WARMUP_STEP - 1  # the last of its pass, for any `checks_per_pass`


class HostRunner:
    """A `ChainRunner` on all the data, or on the minibatches of `target`."""

    def __init__(
        self, model: Model, config: WarmupConfig, engine: Engine, target: Target | None = None
    ) -> None:
        self.model, self.config, self.engine = model, config, engine
        self.window_capacity = count_window_capacity(config, _MAX_WINDOW_DRAWS)
        is_pooled_full_batch = not (target or config.adapts_each_chain)
        self.shares_data = is_pooled_full_batch and should_share_data(config.structure, model.n)
        self._seed = np.asarray(jax.random.key_data(engine.given_key))
        self._target, self._is_fixed, self._baseline = target, target is not None, b""
        self.gradient_seconds = 0.0  # of one in every chain, during the last window

    def get_target(self, state: AdaptationState) -> Target:
        baseline = np.asarray(state.baseline_position, float)
        if self._target is None or not (self._is_fixed or self._baseline == baseline.tobytes()):
            self._target = build_full_batch_target(self.model, self.config, baseline)
            self._baseline = baseline.tobytes()
        return self._target

    def load_sampler(self, state: AdaptationState, is_frozen: bool = False) -> TunedSampler:
        sampler = build_sampler(self.config, self.get_target(state), state, is_frozen)
        self.engine.load(sampler, self.shares_data)
        return sampler

    def init_states(self, state: AdaptationState, positions: np.ndarray) -> TunedState:
        """What `init` gives, from trajectories of length 0, which need no second executable."""
        fixed = state._replace(min_length=0, max_length=0, learning_rate=0, modes=None)
        sampler = self.load_sampler(fixed)
        steps = StepRange(_EVALUATION_STEP, _EVALUATION_STEP + 1, _EVALUATION_STEP, 1)

        def evaluate(group: np.ndarray) -> TunedState:
            chains = self.engine.adopt(sampler.build_placeholder(group))
            chains, _ = self.engine.advance(chains, steps, requests_record=True)
            return sampler.reset_history(self.engine.fetch(chains).state)

        count, size = state.positions.shape
        groups = np.resize(positions, (-(-len(positions) // count), count, size))
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(positions)], *map(evaluate, groups))

    def init_chains(self, state: AdaptationState, is_frozen: bool = False) -> Chains:
        states = self.init_states(state, state.positions)
        self.load_sampler(state, is_frozen)
        return self.engine.adopt(states)

    def run_steps(self, state: AdaptationState, num_draws: Any, thin: Any) -> tuple[Any, Any]:
        target, first = self.get_target(state), FIRST_WARMUP_STEP + int(state.step_index)
        cost = estimate_mean_steps(self.config, state) * target.step_cost + target.check_cost
        chunk_length = max(1, int(_CHUNK_COST / cost / len(state.positions)))
        steps = StepRange(first, first + int(num_draws * thin), first, int(thin))
        chains = self.init_chains(state)  # which compiles, so the clock starts after it
        start_time = time.perf_counter()
        _, (_, stats, record) = self.engine.record_steps(chains, steps, chunk_length)
        gradient_count = int(thin) * stats.by_name()["n_steps"].mean(0).sum()
        self.gradient_seconds = (time.perf_counter() - start_time) / float(gradient_count)
        return stats.by_name(), record

    def sample_uniform(self, state: AdaptationState, shape: tuple[int, ...]) -> np.ndarray:
        stream = map(int, (state.stage, state.window_index, state.step_index, shape[0]))
        return np.random.default_rng([*self._seed, *stream]).uniform(-1, 1, shape)

    def map_chains(self, function: Callable[..., Any], *rows: Any) -> Any:
        def call(index: int) -> Any:
            with np.errstate(all="ignore"):
                return jax.device_get(function(*jax.tree.map(lambda x: x[index], rows)))

        results = self.engine.map_in_threads(call, range(self.config.num_chains))
        return jax.tree.map(lambda *x: np.stack(x), *results)
