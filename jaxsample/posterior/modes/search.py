"""The last stage of warmup on the host: find the modes, and add jumps between them."""

import copy

import numpy as np
from scipy.special import softmax

from jaxsample.posterior.adaptation.mass_matrix import MAX_DENSE_SIZE, get_first
from jaxsample.posterior.adaptation.relocation import MIN_LOG_MASS_RATIO
from jaxsample.posterior.adaptation.rounding_noise import UNUSABLE_ROUNDING_NOISE
from jaxsample.posterior.adaptation.state import AdaptationState, build_sampler
from jaxsample.posterior.adaptation.target import estimate_step_cost
from jaxsample.posterior.adaptation.window import Window, evaluate_energy, run_window
from jaxsample.posterior.kernels.jumps import ModeJumps
from jaxsample.posterior.modes import exploration
from jaxsample.posterior.modes.detection import collect_draws, has_separate_modes
from jaxsample.posterior.modes.exploration import Region, carry_counters, find_explained
from jaxsample.posterior.modes.mixture import Draws, bound_log_mass
from jaxsample.posterior.modes.tempering import count_particles, run_tempering
from jaxsample.posterior.modes.tuning import build_jumps, calibrate_jumps
from jaxsample.posterior.planning.host_runner import HostRunner

_NUM_CANDIDATES = 64
# Up to these costs of a leapfrog step, tempering follows from several modes, or from minor ones.
_MAX_STEP_COST_FOR_MODES, _MAX_STEP_COST_FOR_MINOR_MODES = 5e5, 1e4
_MAX_ROUNDS, _MAX_NEW_SHARE = 3, 0.03
_FINAL_WINDOW_LENGTH = 48


def _sample_particles(
    runner: HostRunner, state: AdaptationState, region: Region, is_thorough: bool
) -> Draws:
    """Of two paths: one tempers the loss alone, and the other the prior too."""
    config, target = runner.config, runner.get_target(state)
    kernel = build_sampler(config, target, state).kernel
    factor = get_first(region.state.mass_matrix).apply(np.eye(config.size)).T
    paths = [False] if runner.model.log_prior is None else [False, True]

    def run_path(keeps_prior: bool) -> Draws:
        count = count_particles(target.step_cost, is_thorough and keeps_prior == paths[-1])
        starts = np.resize(region.draws.positions, (count, config.size))
        rng = exploration.create_generator(runner, state, keeps_prior)
        return run_tempering(rng, kernel, starts, factor, keeps_prior)

    populations = runner.engine.map_in_threads(run_path, paths)
    # A path with a phase transition can end in a region that has no mass.
    limit = region.log_mass - region.margin - MIN_LOG_MASS_RATIO
    kept = [x for x in populations if len(x.energies) and bound_log_mass(x) > limit]
    return Draws.join([region.draws.select(slice(0)), *kept])


def _explore_by_tempering(
    runner: HostRunner, state: AdaptationState, regions: list[Region]
) -> tuple[AdaptationState, list[Region], bool]:
    """Repeat until a round adds almost no mass. The flag says whether one did so."""
    for index in range(_MAX_ROUNDS):
        heaviest, count = max(regions, key=lambda x: x.log_mass), len(regions)
        is_thorough = bool(runner.config.tempering) and not index
        particles = _sample_particles(runner, state, heaviest, is_thorough)
        state, regions = exploration.explore_regions(runner, state, particles, regions)
        shares = softmax([x.log_mass for x in regions])
        if len(regions) == exploration.MAX_REGIONS:  # lighter modes are explored later
            return state, regions, shares[-len(regions) // 4 :].sum() < _MAX_NEW_SHARE
        if shares[count:].sum() < _MAX_NEW_SHARE:
            return state, regions, True
        state = state._replace(step_index=state.step_index + 1)  # for new random numbers
    return state, regions, False


def _move_to_only_mode(
    runner: HostRunner, state: AdaptationState, kept: list[Region], regions: list[Region]
) -> tuple[AdaptationState, Window] | None:
    """Only if a chain is in an empty region. Otherwise the chains stay, for R-hat to judge them."""
    chains = Draws(state.positions, *evaluate_energy(runner, state, state.positions))
    is_moved = find_explained(regions, chains) & ~find_explained(kept, chains)
    if not is_moved.any():
        return None
    local = carry_counters(kept[0].state, state)
    later, window = run_window(runner, local, _FINAL_WINDOW_LENGTH)
    counts = state.relocation_counts + is_moved
    return carry_counters(local, later)._replace(relocation_counts=counts), window


def search_modes(
    runner: HostRunner, state: AdaptationState, window: Window, earlier: ModeJumps | None = None
) -> tuple[AdaptationState, Window] | None:
    """The final state and window on all the data, or None if the chains are in the only mode.

    Args:
        runner, state, window: At the end of window adaptation.
        earlier: The modes of a warm start.
    """
    config = runner.config
    if config.size > MAX_DENSE_SIZE or config.structure.is_network:
        return None
    if state.rounding_noise > UNUSABLE_ROUNDING_NOISE and not config.tempering:
        return None  # each step of a quantized energy would pass for a barrier
    step_cost, is_automatic = estimate_step_cost(config, runner.model.n), config.tempering is None
    must_temper = config.tempering or (
        is_automatic and state.has_minor_modes and step_cost < _MAX_STEP_COST_FOR_MINOR_MODES
    )
    if not (must_temper or earlier or has_separate_modes(runner, state, window)):
        return None
    if not runner.get_target(state).surrogate.is_full_batch:
        state = state._replace(baseline_position=window.to_model_coordinates().positions[0, 0])
    config = copy.replace(config, num_warmup=None, is_warm_start=False, is_local=True)
    runner = HostRunner(runner.model, config, runner.engine)
    starts = [state.positions, collect_draws(window, _NUM_CANDIDATES).positions]
    positions = np.vstack([*starts, *([np.unique(earlier.means, axis=0)] if earlier else [])])
    candidates = Draws(positions.astype(float), *evaluate_energy(runner, state, positions))
    candidates = candidates.select(np.isfinite(candidates.energies))
    state, regions = exploration.explore_regions(runner, state, candidates, [])
    if not regions:
        return None
    # A few chains that find several modes have probably missed others.
    is_exhaustive = not (is_automatic and exploration.label_modes(runner, state, regions).any())
    if must_temper or (not is_exhaustive and step_cost < _MAX_STEP_COST_FOR_MODES):
        state, regions, is_exhaustive = _explore_by_tempering(runner, state, regions)
    kept = exploration.drop_empty_regions(regions)
    if (labels := exploration.label_modes(runner, state, kept)).any():
        return calibrate_jumps(runner, build_jumps(runner, state, kept, labels, is_exhaustive))
    return _move_to_only_mode(runner, state, kept, regions)
