"""Warmup as the host loop sees it: the adaptation's windows, with planning between them."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from jaxsample._core.backend import is_accelerator
from jaxsample.chains.checkpoint import Arrays, keys
from jaxsample.chains.checkpoint.digests import Digest
from jaxsample.chains.checkpoint.formats import number_leaves
from jaxsample.chains.checkpoint.identity import Probe
from jaxsample.chains.engine import Chains, Engine
from jaxsample.chains.host import Tuner
from jaxsample.posterior.adaptation import network, window_adaptation
from jaxsample.posterior.adaptation.bijector import (
    is_data_dominant,
    map_from_model,
    map_to_model,
    update_effects,
)
from jaxsample.posterior.adaptation.rounding_noise import measure_rounding_noise
from jaxsample.posterior.adaptation.state import (
    Stage,
    WarmupConfig,
    build_sampler,
    estimate_mean_steps,
)
from jaxsample.posterior.adaptation.target import WARM_CURVATURE_WINDOW, init_adaptation
from jaxsample.posterior.adaptation.window import Window, evaluate_energy
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.model import identity
from jaxsample.posterior.model.inspection import check_finite_start
from jaxsample.posterior.model.layout import flatten_model
from jaxsample.posterior.model.model import Params
from jaxsample.posterior.modes.search import search_modes
from jaxsample.posterior.modes.storage import deserialize_modes, serialize_modes
from jaxsample.posterior.modes.tuning import calibrate_jumps
from jaxsample.posterior.planning import run_time, storage
from jaxsample.posterior.planning.host_runner import HostRunner
from jaxsample.posterior.planning.laplace_start import POOLED_TERMINAL_DRAWS, start_from_laplace
from jaxsample.posterior.planning.problem import Problem
from jaxsample.posterior.planning.subsampling import (
    Subsampling,
    build_minibatch_target,
    choose_subsampling,
    could_gain,
    list_candidates,
    measure_subsampling,
    remains_valid,
)
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.reparameterization.storage import deserialize_bijector, serialize_bijector

_MAX_UNTHREADED_SIZE = 48  # parameters, for which BLAS uses one thread anyway
# A small model that only looks like a network first gets this much pooled adaptation.
_TRIAL_COST, _TRIAL_GRADIENT_RANGE, _MAX_TRIAL_VARIANCE_RATIO = 1e9, (2000, 30_000), 0.3


@cache
def _get_thread_pools() -> Any:
    return ThreadpoolController()


def _limit_blas_threads(size: int) -> AbstractContextManager:
    """After each product, the threads of BLAS would spin on the cores that the chains need."""
    if is_accelerator() or size <= _MAX_UNTHREADED_SIZE:
        return nullcontext()
    return _get_thread_pools().limit(limits=1, user_api="blas")


class HostWarmup(Tuner):
    has_stages = True

    def __init__(self, problem: Problem, engine: Engine) -> None:
        self.problem, self._fallback_count = problem, 0
        self.model = flatten_model(problem.model, problem.config.layout)
        self.runner = HostRunner(self.model, problem.config, engine)
        self.subsampling: Subsampling | None = None
        self.state = problem.init_state()

    @property
    def config(self) -> WarmupConfig:
        return self.runner.config

    def collect_facts(self, digest: Digest) -> dict[str, Any]:
        model, config, params, transform, *_ = self.problem
        return identity.compute_model_facts(model, params, transform, digest) | {
            keys.RHO: config.rho,
            keys.EXACT: config.exact,
            keys.REQUESTED_NUM_WARMUP: config.num_warmup,
            keys.STEPS_PER_DRAW: config.steps_per_draw,
            keys.TARGET_ACCEPT_PROB: config.target_accept_prob,
            keys.MAX_NUM_INTEGRATION_STEPS: config.max_num_integration_steps,
            keys.TEMPERING: config.tempering,
        }

    def create_probes(self) -> dict[str, Probe]:
        return identity.create_model_probes(self.problem.model)

    @property
    def is_tuned(self) -> bool:
        return bool(self.state.stage == Stage.DONE)

    @property
    def positions(self) -> Params:
        return self.config.layout.tree(self._get_model_positions())

    def _get_model_positions(self) -> np.ndarray:
        return map_to_model(self.runner, self.state.bijector, self.state.positions)

    @property
    def sampler(self) -> Any:
        return build_sampler(self.config, self.runner.get_target(self.state), self.state, True)

    @property
    def advice(self) -> str:  # type: ignore[override]
        return run_time.NETWORK_ADVICE if self.config.structure.is_network else Tuner.advice

    def estimate_seconds(self, num_steps: int) -> float | None:
        return run_time.estimate_network_seconds(self.runner, self.state, num_steps)

    def forecast_seconds(self, num_steps: int) -> float | None:
        return run_time.forecast_seconds(self.runner, self.state, num_steps)

    def start(self) -> Chains:
        return self.runner.init_chains(self.state, is_frozen=True)

    def tune(self) -> None:
        """A copy runs the window, so that an interruption leaves this object consistent."""
        following = copy.copy(self)
        with _limit_blas_threads(self.config.size), np.errstate(all="ignore"):
            following._advance()
            if following.is_tuned:
                following.state = window_adaptation.apply_steps_per_draw(
                    following.config, following.state
                )
        vars(self).update(vars(following))

    def _advance(self) -> None:
        runner, state = self.runner, self.state
        is_warm = self.config.is_warm_start and state.stage != Stage.TERMINAL_BUFFER
        if (state.stage == Stage.START or (is_warm and not state.step_index)) and self._start():
            return
        if state.stage == Stage.OPTIMIZATION:
            self.state = network.run_optimization_round(runner, state)
        elif state.optimizer_state is not None:
            self.state = network.start_curvature_windows(runner, state)
        elif state.stage == Stage.CURVATURE_WINDOW:
            self.state, window = network.run_curvature_window(runner, state)
            self._plan_network(window)
        else:
            self.state, window = window_adaptation.run_adaptation_window(runner, state)
            if self._is_network_confirmed(window):
                self._switch_to_network()
            elif not self._add_deferred_effects(window):
                self._plan(state.stage, window)
                if self.is_tuned:
                    self._search_modes(window)

    def _add_deferred_effects(self, window: Window) -> bool:
        """Non-centered effects get a map only if they need one, since it compiles again."""
        config, state, effects = self.config, self.state, self.problem.bijector_plan.deferred
        bijector = state.bijector or Bijector()
        if (
            effects is None
            or bijector.effects is not None
            or self.subsampling
            or config.structure.is_network
            or state.stage == Stage.INITIAL_BUFFER
            or window.find_descending_chains().any()
            or not window_adaptation.can_restart(config, state)
            or not is_data_dominant(config.layout, effects.hierarchy, window)
        ):
            return False
        state = state._replace(bijector=bijector._replace(effects=effects))
        state = update_effects(self.runner, state, window)
        self.state = window_adaptation.restart_slow_windows(config, state)
        return True

    def _start(self) -> bool:
        """Check the starts, and enter the first stage. False if a warm start is in one already."""
        runner, state = self.runner, self.state
        if found := start_from_laplace(runner, state):
            self.runner, self.subsampling, self.state = found
            return True
        if self.config.adapts_each_chain and state.stage == Stage.START:
            arguments = self.model, self.config, state.positions[0]
            runner.engine.submit_compilation(partial(network.compile_optimization, *arguments))
        if state.bijector is not None:
            runner.engine.submit_compilation(
                partial(map_from_model, runner, state.bijector, state.positions)
            )
        energies = evaluate_energy(runner, state, state.positions)[0]
        for row in self._get_model_positions()[~np.isfinite(energies)]:
            check_finite_start(self.problem.model, self.config.layout.tree(row))
        if state.stage != Stage.START:
            return False
        is_network = self.config.adapts_each_chain
        start = network.start_network if is_network else window_adaptation.start_adaptation
        self.state = start(runner, state)
        return True

    def _use_subsampling(self, subsampling: Subsampling | None) -> None:
        target = subsampling and build_minibatch_target(self.model, self.config, subsampling)
        if self.subsampling and not subsampling:
            self.state = self.state._replace(baseline_position=self._get_model_positions()[0])
        self.runner = HostRunner(self.model, self.config, self.runner.engine, target)
        self.subsampling = subsampling

    def _choose_subsampling(self, window: Window) -> None:
        config, state = self.config, self.state
        steps = config.steps_per_draw or estimate_mean_steps(config, state) * state.num_trajectories
        is_useful = config.rho is None and could_gain(self.model, config, steps)
        if is_useful or (config.rho or 1) < 1:
            window = window.to_model_coordinates()
            if state.bijector is not None:  # its mass matrix is in other coordinates
                sds = np.sqrt(window.compute_variances(window.positions).mean(0, keepdims=True))
                state = state._replace(mass_matrix=MassMatrix(sds))
            candidates = list_candidates(self.model, config, state, window)
            self._use_subsampling(choose_subsampling(self.model, config, candidates, steps))

    def _plan(self, previous_stage: int, window: Window) -> None:
        """Choose minibatches once the mass matrix is known, and verify them at the end."""
        config = self.config
        length = window_adaptation.count_window_length(config, POOLED_TERMINAL_DRAWS)
        if self.subsampling and self.is_tuned:
            dtype = config.layout.dtype
            if self._fallback_count >= 2 or remains_valid(
                self.model, dtype, self.subsampling, window.to_model_coordinates()
            ):
                self._check_rounding(window)
                return
            if self._fallback_count and config.rho is None:
                self._use_subsampling(None)
            else:
                self._choose_subsampling(window)
            self._fallback_count += 1
            self.state = self.state.enter(Stage.SLOW_WINDOW, window_length=length)
        elif previous_stage < Stage.TERMINAL_BUFFER <= self.state.stage:
            if not (self.subsampling or self._fallback_count):
                self._choose_subsampling(window)
            if self.subsampling and self.is_tuned:  # the step size has not seen their noise
                self.state = self.state.enter(Stage.TERMINAL_BUFFER, window_length=length)

    def _search_modes(self, window: Window) -> None:
        """A control variate suits one mode, so several get minibatches only if `rho` is given."""
        earlier = getattr(self.problem.earlier_sampler, "modes", None)
        if found := search_modes(self.runner, self.state, window, earlier):
            self.state, window = found
            self._use_subsampling(None)
            if self.config.rho or not self.state.modes:
                self._choose_subsampling(window)
            if self.subsampling and self.state.modes:  # the jumps have not seen their noise
                self.state = calibrate_jumps(self.runner, self.state)[0]

    def _plan_network(self, window: Window) -> None:
        """The second choice replaces a control variate that the losses have moved away from."""
        index, previous = self.state.window_index, self.subsampling
        first_choice = WARM_CURVATURE_WINDOW + 1 if self.config.is_warm_start else 2
        if self.is_tuned:
            self._check_rounding(window)
        elif index == (len(network.WINDOW_LENGTHS) - 1 if previous else first_choice):
            self._choose_subsampling(window)
        if self.subsampling is not previous:
            variances = window.compute_variances(window.gradients)
            self.state = network.prepare_curvature_window(self.runner, self.state, variances)

    def _check_rounding(self, window: Window) -> None:
        """This compiles for all the data, so only failed checks or small steps start it."""
        guess = window_adaptation.guess_log_step_size(self.config.size)
        is_suspect = (
            window.compute_rate("is_accepted") < 0.97 or self.state.log_step_size[0] < guess - 1
        )
        if self.subsampling and is_suspect:
            runner = HostRunner(self.model, self.config, self.runner.engine)
            state = self.state._replace(baseline_position=self._get_model_positions()[0])
            self.state = measure_rounding_noise(runner, state)

    def _is_network_confirmed(self, window: Window) -> bool:
        """Whether a model that looks like a network has failed to converge as an ordinary one."""
        state = self.state
        if not self.config.structure.is_network or self.config.is_warm_start:
            return False
        if self.is_tuned:
            within = window.compute_variances(window.positions).mean(0)
            between = window.average(window.positions).var(0)
            return not (between < _MAX_TRIAL_VARIANCE_RATIO * within).all()
        budget = np.clip(
            _TRIAL_COST / self.runner.get_target(state).step_cost, *_TRIAL_GRADIENT_RANGE
        )
        upcoming = state.window_length * estimate_mean_steps(self.config, state)
        return bool(state.evaluation_count + upcoming > budget and self.config.num_warmup is None)

    def _switch_to_network(self) -> None:
        config = copy.replace(self.config, adapts_each_chain=True)
        self.runner, self.subsampling = HostRunner(self.model, config, self.runner.engine), None
        state = init_adaptation(self.model, config, self.problem.positions)
        self.state = state._replace(evaluation_count=self.state.evaluation_count)

    def save(self) -> Arrays:
        options = self.subsampling and self.subsampling.config
        arrays = storage.serialize_warmup(
            self.state, options, self.config.adapts_each_chain, self._fallback_count
        )
        arrays |= serialize_modes(self.state.modes) | serialize_bijector(self.state.bijector)
        return {**arrays, "shards": np.array(self.model.dataset.sizes)}

    def restore(self, saved: Arrays) -> bool:
        if (found := storage.deserialize_warmup(saved, self.state)) is None:
            return False
        self.state, options, adapts_each_chain, self._fallback_count = found
        self.state = self.state._replace(
            modes=deserialize_modes(saved), bijector=deserialize_bijector(saved)
        )
        config = copy.replace(self.config, adapts_each_chain=adapts_each_chain)
        self.runner = HostRunner(self.model, config, self.runner.engine)
        self._use_subsampling(
            options and measure_subsampling(self.model, config.layout.dtype, options)
        )
        return True

    def restore_states(self, saved: Arrays, like: Any) -> Any:
        """Other shards draw other minibatches, so only the positions carry over to them."""
        prefix = keys.STATE_LEAF_PREFIX
        shapes = {name: x.shape for name, x in number_leaves(like, prefix).items()}
        is_same = shapes == {name: x.shape for name, x in saved.items() if name.startswith(prefix)}
        is_same &= not self.subsampling or np.array_equal(saved["shards"], self.model.dataset.sizes)
        if is_same and storage.is_current_format(saved):
            return super().restore_states(saved, like)
        self.state = self.state._replace(positions=saved[f"{prefix}0"])
        return self.runner.engine.fetch(self.start()).state
