"""The adaptation: one pure function from a state to the state after one more window.

In the initial buffer, each chain descends from its start with a diagonal mass matrix of its own.
Slow windows of growing length then pool all chains into one mass matrix, step size and trajectory
length. Warmup ends with a window that confirms the mass matrix and resolves the autocorrelation.
"""

from typing import Any

import numpy as np

from jaxsample._core.dispatch import choose_branch, choose_tree, get_namespace, run_if
from jaxsample.posterior.adaptation import mass_matrix as estimators
from jaxsample.posterior.adaptation import trajectory_length
from jaxsample.posterior.adaptation.bijector import count_tail_updates, update_effects, update_tails
from jaxsample.posterior.adaptation.initialization import disperse_starts
from jaxsample.posterior.adaptation.relocation import relocate_chains
from jaxsample.posterior.adaptation.rounding_noise import (
    MAX_ROUNDING_NOISE,
    UNUSABLE_ROUNDING_NOISE,
    measure_rounding_noise,
)
from jaxsample.posterior.adaptation.state import (
    MANY_CHAINS,
    AdaptationState,
    ChainRunner,
    Stage,
    WarmupConfig,
    estimate_mean_steps,
)
from jaxsample.posterior.adaptation.trajectory_length import NOMINAL_DRAWS, AutocorrelationTimes
from jaxsample.posterior.adaptation.window import (
    Window,
    count_remaining_trajectories,
    run_window,
    update_baseline,
)

# Costs are in the units of `Structure`.
TRAJECTORY_COST, _COMPILATION_COST, _CHEAP_WINDOW_COST = 3000.0, 3e9, 1e8
_MIN_INITIAL_WINDOWS, _MAX_INITIAL_WINDOWS, _MAX_SLOW_WINDOWS = 3, 60, 19
_MAX_TERMINAL_WINDOWS, _MIN_WINDOW_LENGTH, _WINDOW_GROWTH = 3, 6, 1.7
_FIRST_SLOW_DRAWS = 96
_POOLED_DRAWS_RANGE = 192, 2000  # of the last window, unless autocorrelation requires more
_MAX_STEPS_PER_DRAW = 4096
_MAX_FISHER_DIVERGENCE = 0.15  # at which the posterior counts as Gaussian
_SMALL_CHANGE, _MODERATE_CHANGE, _LARGE_CHANGE = 1.3, 2.0, 4.0  # of the mass matrix
_MIN_JITTER, _MAX_JITTER = 0.3, 2.5
_MAX_STEP_SIZE_GROWTH = 1.15  # within the last window


def guess_log_step_size(size: int) -> float:
    """For a standard Gaussian in `size` dimensions."""
    return float(np.log(0.8 * size**-0.25))


def count_window_length(config: WarmupConfig, pooled_draws: Any) -> Any:
    """The trajectories for each chain. Fewer than four chains do not lengthen a window."""
    xp = get_namespace(pooled_draws)
    return xp.maximum(pooled_draws / max(config.num_chains, 4), _MIN_WINDOW_LENGTH)


def start_adaptation(runner: ChainRunner, state: AdaptationState) -> AdaptationState:
    xp, config = get_namespace(state.positions), runner.config
    positions, gradients, count = disperse_starts(runner, state)
    return state.enter(
        Stage.INITIAL_BUFFER,
        positions=positions,
        evaluation_count=state.evaluation_count + count,
        mass_matrix=estimators.build_diagonal((1 + abs(gradients)) ** -0.5),
        log_step_size=xp.full_like(state.log_step_size, guess_log_step_size(config.size) - 1),
        window_length=12.0 if config.num_chains < MANY_CHAINS else 8.0,
    )


def set_lengths(
    config: WarmupConfig, state: AdaptationState, lengths: tuple[Any, Any]
) -> AdaptationState:
    """Convert integration times to steps. A small `num_warmup` limits them."""
    xp, step_size = get_namespace(state.positions), np.e ** state.log_step_size[0]
    limit = min(config.max_num_integration_steps, max(1, (config.num_warmup or 10**9) // 40))
    limit = xp.minimum(state.max_num_steps, limit)
    factor = xp.minimum(1 / step_size, limit / lengths[1])
    return state._replace(
        min_length=factor * lengths[0], max_length=factor * lengths[1], max_num_steps=limit
    )


def _get_fixed_cost(config: WarmupConfig) -> float:
    """Many chains suit an accelerator, where only the gradients in sequence take time."""
    return _COMPILATION_COST * (config.num_chains < MANY_CHAINS)


def _estimate_trajectory_cost(runner: ChainRunner, state: AdaptationState) -> Any:
    step_cost = runner.get_target(state).step_cost
    return TRAJECTORY_COST + estimate_mean_steps(runner.config, state) * step_cost


def choose_target_accept_prob(runner: ChainRunner, state: AdaptationState) -> Any:
    """0.95 where steps cost little compared with compilation or a check, and otherwise 0.85."""
    config = runner.config
    overhead = _get_fixed_cost(config) / NOMINAL_DRAWS + runner.get_target(state).check_cost
    is_cheap = _estimate_trajectory_cost(runner, state) < overhead
    return config.target_accept_prob or 0.85 + 0.1 * (
        is_cheap & (estimate_mean_steps(config, state) < 12)
    )


def _update_initial_buffer(
    config: WarmupConfig, state: AdaptationState, window: Window, is_last: Any
) -> AdaptationState:
    """No draw is valid before this stage ends, so `num_warmup` neither counts nor limits it."""
    xp, scales = get_namespace(state.positions), state.mass_matrix.scales
    estimate = estimators.estimate_chain_scales(state.mass_matrix, window)
    # The step size was adapted to the old scales, so it moves by at most their change.
    change, log_step_size = abs(xp.log(estimate / scales)).max(1), state.log_step_size
    guess = guess_log_step_size(config.size) - 0.5
    state = state._replace(
        mass_matrix=state.mass_matrix._replace(scales=estimate),
        log_step_size=xp.clip(guess, log_step_size - change, log_step_size + change),
        max_length=xp.minimum(
            8.0 + 2 * state.window_index, 24 if config.num_chains < MANY_CHAINS else 8
        ),
        max_num_steps=32.0,
        gradient_count=0.0,
    )
    length = count_window_length(config, _FIRST_SLOW_DRAWS)
    following = state.enter(Stage.SLOW_WINDOW, window_length=length, learning_rate=2.0)
    return choose_tree(is_last, following, state)


def _adapt_to_failures(
    runner: ChainRunner, state: AdaptationState, window: Window, is_late: Any, time: Any
) -> AdaptationState:
    """Increase the jitter after divergences. Limit the steps if the support or rounding rejects."""
    xp, config, jitter = get_namespace(state.positions), runner.config, state.step_size_jitter
    is_cheap = (
        _estimate_trajectory_cost(runner, state) * _POOLED_DRAWS_RANGE[0] < _CHEAP_WINDOW_COST
    )
    rates = map(window.compute_rate, ("num_divergent", "num_divergent_when_short"))
    has_divergences = xp.where(is_cheap, next(rates), next(rates)) > 5e-4
    # Far from a Gaussian, only very small steps show whether divergences cause bias.
    increased = xp.maximum(jitter + has_divergences, _MIN_JITTER + (time > 1.5))
    minimum = state.target_accept_prob * (state.stage == Stage.TERMINAL_BUFFER)  # so that it ends
    usual = state._replace(
        target_accept_prob=xp.maximum(choose_target_accept_prob(runner, state), minimum),
        step_size_jitter=xp.where(is_late, xp.minimum(increased, _MAX_JITTER), jitter),
        max_num_steps=xp.maximum(2 * state.max_num_steps, 16),
    )
    is_bounded = window.has_support_violations()
    limited = state._replace(
        target_accept_prob=config.target_accept_prob or xp.where(is_bounded, 0.6, 0.3),
        step_size_jitter=_MIN_JITTER,
        max_num_steps=3.0,
    )
    return choose_tree(is_bounded | (state.rounding_noise > MAX_ROUNDING_NOISE), limited, usual)


def _count_required_trajectories(runner: ChainRunner, state: AdaptationState, time: Any) -> Any:
    """The length of a window that resolves the mass matrix and the autocorrelation `time`."""
    xp, config = get_namespace(state.positions), runner.config
    cost = _estimate_trajectory_cost(runner, state) + runner.get_target(state).check_cost
    free_draws = _CHEAP_WINDOW_COST / cost * (config.num_chains < MANY_CHAINS)
    pooled_draws = xp.clip(xp.maximum(free_draws, 6 * min(config.size, 100)), *_POOLED_DRAWS_RANGE)
    multiple = (
        xp.where(free_draws > _POOLED_DRAWS_RANGE[0], 25, 12) * (4 / config.num_chains) ** 0.5
    )
    limit = 100 * _MAX_STEPS_PER_DRAW / estimate_mean_steps(config, state)
    by_time = xp.minimum(xp.maximum(multiple, 2.5) * time, limit)
    return xp.maximum(count_window_length(config, pooled_draws), by_time)


def _finish(
    runner: ChainRunner, state: AdaptationState, times: AutocorrelationTimes
) -> AdaptationState:
    xp, config = get_namespace(state.positions), runner.config
    cost, check_cost = _estimate_trajectory_cost(runner, state), runner.get_target(state).check_cost
    steps = estimate_mean_steps(config, state)
    fixed_cost = _get_fixed_cost(config) + 4 * state.gradient_count / steps * (cost + check_cost)
    if config.num_chains >= MANY_CHAINS:
        fixed_cost = 0.0
    count = trajectory_length.choose_num_trajectories(
        times, cost, config.exact * check_cost, fixed_cost
    )
    # With large rounding noise the result is unreliable anyway, so it is returned early.
    limit = xp.where(state.rounding_noise > UNUSABLE_ROUNDING_NOISE, 16, _MAX_STEPS_PER_DRAW)
    count = xp.maximum(xp.minimum(count, limit // steps), 1)
    return state.enter(Stage.DONE, num_trajectories=count.astype(xp.int32))


def _update_slow_window(
    runner: ChainRunner,
    state: AdaptationState,
    window: Window,
    is_stationary: Any,
    step_size_growth: Any,
) -> AdaptationState:
    xp, config, previous = get_namespace(state.positions), runner.config, state
    estimate = estimators.estimate_mass_matrix(state.mass_matrix, window)
    change = estimators.measure_change(state.mass_matrix, estimate)
    divergence = estimators.measure_fisher_divergence(state.mass_matrix, window)
    failure_rate = window.compute_rate("num_divergent") + window.compute_rate("num_outside")
    is_gaussian = (divergence < _MAX_FISHER_DIVERGENCE) & (failure_rate == 0)
    is_gaussian &= (state.window_index > 1) | (state.stage == Stage.TERMINAL_BUFFER)
    times = choose_branch(
        is_gaussian | (window.num_draws < 4),
        lambda: trajectory_length.GAUSSIAN_TIMES,
        lambda: trajectory_length.estimate_autocorrelation_times(window),
    )
    is_terminal = state.stage == Stage.TERMINAL_BUFFER
    is_confirmed = is_gaussian | (change < xp.where(is_terminal, _MODERATE_CHANGE, _SMALL_CHANGE))
    is_confirmed |= is_terminal & (state.window_index > 1)
    is_stable = is_stationary & (is_confirmed | (change < _MODERATE_CHANGE))
    length, first_terminal = window.stop * window.thin, _MAX_SLOW_WINDOWS - _MAX_TERMINAL_WINDOWS
    required = _count_required_trajectories(runner, state, xp.maximum(*times))
    is_resolved = is_stable & (length * _WINDOW_GROWTH > required) | (length > 2 * required)
    is_late = (is_resolved | is_terminal) & is_stationary
    state = _adapt_to_failures(runner, state, window, is_late, times.of_values)
    is_done = is_stationary & is_confirmed & (length > 0.6 * required)
    is_done &= state.step_size_jitter <= previous.step_size_jitter
    is_done &= abs(state.target_accept_prob - previous.target_accept_prob) < 0.01
    # A step size that grew in the window lengthened its trajectories towards half a period. Those
    # keep each deviation from the mean, as the final trajectories will not.
    has_overshot = step_size_growth > _MAX_STEP_SIZE_GROWTH
    is_done &= ~has_overshot | (times.of_deviations < trajectory_length.MAX_TIMES.of_deviations)
    is_done &= is_terminal | (state.max_length < 0.99 * previous.max_num_steps)
    is_ready = (
        is_resolved
        | is_gaussian
        | is_terminal & is_confirmed
        | (state.window_index >= first_terminal)
    )
    is_done |= state.window_index >= _MAX_SLOW_WINDOWS
    is_done |= (state.rounding_noise > UNUSABLE_ROUNDING_NOISE) & (state.window_index > 3)
    growth = xp.where(change > _LARGE_CHANGE, 1.15, _WINDOW_GROWTH)
    if config.num_warmup is not None:
        is_done = count_remaining_trajectories(config, state, 1) < 2
        is_ready, growth = count_remaining_trajectories(config, state, 0.75) < length / 2, 1.7
        required = length = xp.where(is_ready, config.num_warmup, length)

    mass_matrix = choose_tree(
        is_done & (is_terminal | (state.window_index > 1)), state.mass_matrix, estimate
    )
    # The step size was adapted to the old mass matrix, so it moves by at most its change.
    reach = xp.where(is_done, 0, xp.maximum(xp.log(change / _MODERATE_CHANGE), 0))
    # Such trajectories also end with a smaller energy error, so about half of the growth is real.
    log_step_size = xp.median(state.log_step_size) - xp.log(xp.clip(step_size_growth, 1, 1.4)) / 2
    guess = guess_log_step_size(config.size)
    log_step_size = xp.clip(guess, log_step_size - reach, log_step_size + reach)
    terminal_length = xp.where(is_gaussian, required, xp.clip(required, length / 2, 4 * length))
    state = state._replace(
        stage=xp.where(is_ready, Stage.TERMINAL_BUFFER, Stage.SLOW_WINDOW),
        window_index=xp.maximum(state.window_index, is_ready * first_terminal),
        mass_matrix=mass_matrix,
        log_step_size=xp.full_like(state.log_step_size, log_step_size),
        learning_rate=xp.where(change > _MODERATE_CHANGE, 2.0, 1.0),
        window_length=xp.ceil(xp.where(is_ready, terminal_length, growth * length)),
    )
    lengths = choose_branch(
        is_gaussian,
        lambda: trajectory_length.GAUSSIAN_LENGTHS,
        lambda: trajectory_length.estimate_lengths(mass_matrix, window),
    )
    state = set_lengths(config, state, lengths)
    return choose_branch(is_done, lambda: _finish(runner, state, times), lambda: state)


def restart_slow_windows(config: WarmupConfig, state: AdaptationState) -> AdaptationState:
    """After the coordinates have changed, earlier windows say nothing about the step size."""
    xp, defaults = get_namespace(state.positions), AdaptationState._field_defaults
    names = "min_length", "max_length", "step_size_jitter", "max_num_steps", "num_trajectories"
    return state.enter(
        Stage.SLOW_WINDOW,
        window_length=count_window_length(config, _FIRST_SLOW_DRAWS),
        learning_rate=2.0,
        log_step_size=xp.full_like(state.log_step_size, guess_log_step_size(config.size) - 0.5),
        **{name: defaults[name] for name in names},
    )


def can_restart(config: WarmupConfig, state: AdaptationState) -> Any:
    """Whether enough of a given `num_warmup` remains."""
    return count_remaining_trajectories(config, state, 0.5) > 0


def _update_bijector(
    runner: ChainRunner, state: AdaptationState, window: Window, is_initial: Any, is_stationary: Any
) -> AdaptationState:
    """The sites are frozen early, so that the later windows fit the mass matrix to them."""
    config, count = runner.config, count_tail_updates(state)
    is_allowed = can_restart(config, state) | is_initial
    is_early = (state.stage == Stage.SLOW_WINDOW) & (
        (state.window_index < 2 + config.is_warm_start) | ~is_stationary
    )
    is_early |= state.stage == Stage.INITIAL_BUFFER
    state = run_if(
        is_allowed & ~is_initial & is_stationary, lambda x: update_tails(runner, x, window), state
    )
    state = choose_tree(
        count_tail_updates(state) > count, restart_slow_windows(config, state), state
    )
    if state.bijector is None or state.bijector.effects is None:
        return state
    return run_if(is_allowed & is_early, lambda x: update_effects(runner, x, window), state)


def run_adaptation_window(
    runner: ChainRunner, state: AdaptationState
) -> tuple[AdaptationState, Window]:
    """One window of any stage from `INITIAL_BUFFER` to `TERMINAL_BUFFER`."""
    xp, config = get_namespace(state.positions), runner.config
    is_initial = xp.asarray(state.stage == Stage.INITIAL_BUFFER)
    remaining = xp.maximum(count_remaining_trajectories(config, state, 1), _MIN_WINDOW_LENGTH)
    length = xp.where(is_initial, state.window_length, xp.minimum(state.window_length, remaining))
    first_log_step_size = state.log_step_size
    state, window = run_window(runner, state, length)
    step_size_growth = xp.exp((state.log_step_size - first_log_step_size).mean())

    descending_share = window.find_descending_chains().mean()
    is_descending = descending_share > 0.02
    index = state.window_index
    # Many chains give a pooled mass matrix early, with which the remaining ones descend faster.
    is_level = descending_share <= (0.25 if config.num_chains >= MANY_CHAINS else 0)
    is_last = (index >= _MIN_INITIAL_WINDOWS) & is_level | (index >= _MAX_INITIAL_WINDOWS)
    counts, is_full_batch = (
        state.relocation_counts,
        runner.get_target(state).surrogate.is_full_batch,
    )
    if is_full_batch:
        state = relocate_chains(runner, state, window, ~is_initial | is_last | (index % 12 == 0))
    is_relocated = (state.relocation_counts != counts).any()
    is_stationary = ~is_descending & ~is_relocated
    # Divergences on the way to a region say nothing about that region.
    state = choose_tree(is_stationary, state, state._replace(step_size_jitter=_MIN_JITTER))
    restarted = state._replace(stage=Stage.SLOW_WINDOW, window_index=_MAX_SLOW_WINDOWS // 2)
    state = choose_tree(is_relocated & (state.stage == Stage.TERMINAL_BUFFER), restarted, state)
    state = choose_branch(
        is_initial,
        lambda: _update_initial_buffer(config, state, window, is_last),
        lambda: _update_slow_window(runner, state, window, is_stationary, step_size_growth),
    )
    if not is_full_batch:
        return state, window
    state = update_baseline(runner, state, window)
    if not config.is_local:
        state = _update_bijector(runner, state, window, is_initial, is_stationary)
    has_collapsed = state.log_step_size[0] < guess_log_step_size(config.size) - 3
    is_suspect = has_collapsed & ~is_initial | (state.rounding_noise > MAX_ROUNDING_NOISE)
    is_due = is_suspect | (state.stage == Stage.DONE)
    return run_if(is_due, lambda x: measure_rounding_noise(runner, x), state), window


def apply_steps_per_draw(config: WarmupConfig, state: AdaptationState) -> AdaptationState:
    """Divide a given `steps_per_draw` among whole trajectories."""
    if not (steps := config.steps_per_draw):
        return state
    xp, mean_steps = get_namespace(state.positions), estimate_mean_steps(config, state)
    count = xp.maximum(xp.round(steps / mean_steps), 1)
    length = steps / count
    shortened = state._replace(min_length=length, max_length=length, max_num_steps=length // 1)
    state = choose_tree(length > 0.7 * mean_steps, state, shortened)
    return state._replace(num_trajectories=count.astype(xp.int32))
