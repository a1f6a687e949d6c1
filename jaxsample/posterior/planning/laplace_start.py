"""Tall data needs one window of warmup, if Newton's method finds one nearly Gaussian mode."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from jaxsample.posterior.adaptation import window_adaptation
from jaxsample.posterior.adaptation.initialization import sample_offsets
from jaxsample.posterior.adaptation.state import AdaptationState, Stage
from jaxsample.posterior.adaptation.trajectory_length import GAUSSIAN_LENGTHS
from jaxsample.posterior.adaptation.window import evaluate_energy
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.planning import laplace
from jaxsample.posterior.planning.batch_design import NUM_POINTS
from jaxsample.posterior.planning.host_runner import HostRunner
from jaxsample.posterior.planning.subsampling import (
    NO_HESSIAN_ERRORS,
    Subsampling,
    SubsamplingConfig,
    build_minibatch_target,
    choose_subsampling,
    compile_taylor_residuals,
    could_gain,
)
from jaxsample.posterior.surrogate.control_variates import MAX_QUADRATIC

POOLED_TERMINAL_DRAWS = 192
_GAUSSIAN_STEPS_PER_DRAW = 5.0


def start_from_laplace(
    runner: HostRunner, state: AdaptationState
) -> tuple[HostRunner, Subsampling | None, AdaptationState] | None:
    """The runner, minibatches and state of the terminal buffer. None if full warmup is needed."""
    model, config = runner.model, runner.config
    if config.rho == 1 or config.size > MAX_QUADRATIC or config.structure.is_network:
        return None
    if not could_gain(model, config, _GAUSSIAN_STEPS_PER_DRAW):
        return None
    runner.engine.submit_compilation(partial(compile_taylor_residuals, model, config))
    offsets = sample_offsets(runner, state)
    try:
        found = laplace.find_approximation(model, state.positions, offsets, config.layout.dtype)
    except NO_HESSIAN_ERRORS:
        return None
    if found is None or not laplace.dominates_prior(found, model, config.layout, state.bijector):
        return None
    shape = NUM_POINTS + config.num_chains, config.size
    normals = ndtri((runner.sample_uniform(state, shape) + 1) / 2)
    points, starts = np.split(normals @ found.factor.T, [NUM_POINTS])
    mean, expansion = found.mean[None], (*found.losses[1:], np.linalg.inv(found.basis))
    taylor = SubsamplingConfig(mean, mean + points, mean, *expansion)
    try:
        subsampling = choose_subsampling(model, config, [taylor], _GAUSSIAN_STEPS_PER_DRAW)
    except ValueError:  # the full warmup decides whether a given rho is usable
        return None
    target = subsampling and build_minibatch_target(model, config, subsampling)
    runner = HostRunner(model, config, runner.engine, target)
    state = state.enter(
        Stage.TERMINAL_BUFFER,
        positions=mean + 1.5 * starts,
        bijector=None,
        mass_matrix=MassMatrix(np.ones_like(starts), found.factor[None]),
        log_step_size=np.full(
            len(starts), window_adaptation.guess_log_step_size(config.size) + 0.3
        ),
        baseline_position=state.baseline_position if subsampling else found.mean,
        window_length=window_adaptation.count_window_length(config, POOLED_TERMINAL_DRAWS),
        learning_rate=1.0,
        step_size_jitter=AdaptationState._field_defaults["step_size_jitter"],
        max_num_steps=64.0,
    )
    tested = np.vstack([mean + points[: NUM_POINTS // 2], state.positions])
    energies = evaluate_energy(runner, state, tested)[0]
    if not (
        np.isfinite(energies).all()
        and laplace.matches_energies(normals[: NUM_POINTS // 2], energies)
    ):
        return None
    state = window_adaptation.set_lengths(config, state, GAUSSIAN_LENGTHS)
    accept_prob = window_adaptation.choose_target_accept_prob(runner, state)
    return runner, subsampling, state._replace(target_accept_prob=accept_prob)
