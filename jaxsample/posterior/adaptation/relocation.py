"""Restart chains that are trapped in a region without posterior mass.

A high energy is no evidence of that: the chain may be far along a ridge, or in a wide mode. So
Newton's method finds the mode of its region, and a Laplace approximation there gives the mass.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample._core.dispatch import call_linalg, get_namespace, run_for, run_if, run_while
from jaxsample.posterior.adaptation.mass_matrix import MAX_DENSE_SIZE, estimate_chain_scales
from jaxsample.posterior.adaptation.state import AdaptationState, ChainRunner
from jaxsample.posterior.adaptation.window import Window, evaluate_energy

MIN_LOG_MASS_RATIO = 10.0  # to the best region, below which a region counts as empty
_MAX_ATTEMPTS, _MAX_NEWTON_STEPS, _MAX_BACKTRACKS, _MAX_STALLS = 5, 12, 5, 3
_DIFFERENCE_STEP = 0.1  # in whitened coordinates


class _Region(NamedTuple):
    """A Laplace approximation for each chain."""

    position: Any
    energy: Any
    factor: Any  # A, where AAᵀ is the covariance
    log_volume: Any  # log det A
    is_pending: Any
    decrease: Any  # of the energy, in the last step
    stall_counts: Any
    iteration: Any = 0
    evaluation_count: Any = 0


def _take_newton_step(
    runner: ChainRunner, state: AdaptationState, is_free: Any, region: _Region
) -> _Region:
    """The Hessian is a finite difference in the last step's coordinates, so float32 suffices."""
    xp, (position, _, factor, *_) = get_namespace(region.position), region
    size = factor.shape[1]

    def add_column(index: Any, carry: Any) -> Any:
        """The last index has no offset, so its energy and gradient are those at `position`."""
        is_column = xp.arange(size) == index
        offset = _DIFFERENCE_STEP * (factor * is_column).sum(2)
        energy, gradient = evaluate_energy(runner, state, position + offset)
        return xp.where(is_column, gradient[:, :, None], carry[0]), energy, gradient

    first = xp.zeros_like(factor), region.energy, position
    gradients, energy, gradient = run_for(size + 1, add_column, first)
    hessian = factor.mT @ (gradients - gradient[:, :, None]) / _DIFFERENCE_STEP
    is_finite = region.is_pending & xp.isfinite(hessian).all((1, 2))
    hessian = xp.where(is_finite[:, None, None], (hessian + hessian.mT) / 2, xp.eye(size))
    values, vectors = call_linalg("eigh", hessian)
    log_sds = -xp.log(xp.maximum(abs(values), 1e-4)) / 2
    factor = factor @ (vectors * xp.exp(log_sds)[:, None])
    step = -(factor @ (factor.mT @ gradient[:, :, None]))[:, :, 0]

    def backtrack(carry: Any) -> Any:
        index, is_searching, best, best_energy = carry
        trial = position + step * 0.25**index
        trial_energy = evaluate_energy(runner, state, trial)[0]
        is_lower = is_searching & (trial_energy < energy)
        best = xp.where(is_lower[:, None], trial, best)
        return (
            index + 1,
            is_searching & ~is_lower,
            best,
            xp.where(is_lower, trial_energy, best_energy),
        )

    search = 0, region.is_pending & is_free, position, energy
    search = run_while(lambda x: (x[0] < _MAX_BACKTRACKS) & x[1].any(), backtrack, search)
    count, _, position, new_energy = search
    decrease = energy - new_energy
    stall_counts = xp.where(decrease < 0.5, region.stall_counts + 1, 0)
    is_stable = is_finite & (abs(log_sds).max(1) < np.log(3))
    is_pending = region.is_pending & (stall_counts < xp.where(is_stable, 1, _MAX_STALLS))
    log_volume = region.log_volume + log_sds.sum(1)
    counts = region.iteration + 1, region.evaluation_count + 1 + size + count
    return _Region(
        position, new_energy, factor, log_volume, is_pending, decrease, stall_counts, *counts
    )


def find_outlier_chains(window: Window, scales: Any) -> tuple[Any, Any, Any]:
    """Which chains have a far higher energy than the best, that chain, and all mean energies.

    A spike has a low energy but no volume, so each chain's `scales` count too.
    """
    xp, energies = get_namespace(scales), window.split()[1].average(window.energies)
    free_energies = energies - xp.log(scales).sum(1)
    best = xp.argmin(free_energies)
    excess = xp.minimum(free_energies - free_energies[best], energies - energies[best])
    return excess > MIN_LOG_MASS_RATIO + 0.75 * scales.shape[1], best, energies


def relocate_chains(
    runner: ChainRunner, state: AdaptationState, window: Window, is_allowed: Any
) -> AdaptationState:
    """Copy another chain over each outlier whose region is empty, or is that of the best chain."""
    xp, (num_chains, size) = get_namespace(state.positions), state.positions.shape
    if size > MAX_DENSE_SIZE or num_chains == 1:
        return state
    scales = estimate_chain_scales(state.mass_matrix, window)
    is_outlier, best, energies = find_outlier_chains(window, scales)
    index = xp.arange(num_chains)

    def relocate(state: AdaptationState) -> AdaptationState:
        first = _Region(
            state.positions.astype(float),
            energies,
            scales[:, :, None] * xp.eye(size),
            xp.log(scales).sum(1),
            is_outlier | (index == best),
            0 * energies,
            0 * index,
        )
        # The best chain does not descend, because a hierarchical model's mode can be a spike.
        region = run_while(
            lambda x: (x.iteration < _MAX_NEWTON_STEPS) & (x.is_pending & is_outlier).any(),
            lambda x: _take_newton_step(runner, state, is_outlier, x),
            first,
        )
        reference = energies[best] - size / 2 - region.log_volume[best]
        # A search that has not ended is given as many further steps, at its last rate.
        energy_bounds = region.energy - _MAX_NEWTON_STEPS * region.decrease
        is_empty = energy_bounds - region.log_volume > reference + MIN_LOG_MASS_RATIO
        offsets = (
            call_linalg("inv", region.factor[best]) @ (region.position - region.position[best]).T
        )
        is_connected = (offsets**2).sum(0) < 25 + 4 * size
        is_moved = is_outlier & (is_empty | is_connected)
        is_moved &= xp.isfinite(reference)
        donors = xp.argsort(is_outlier, stable=True)[index % (~is_outlier).sum()]
        sources = xp.where(is_moved, donors, index)
        copied = state.positions, state.mass_matrix.scales, state.log_step_size
        positions, chain_scales, log_step_size = jax.tree.map(lambda x: x[sources], copied)
        return state._replace(
            positions=positions,
            mass_matrix=state.mass_matrix._replace(scales=chain_scales),
            log_step_size=log_step_size,
            relocation_counts=state.relocation_counts + is_moved,
            evaluation_count=state.evaluation_count + region.evaluation_count,
            relocation_attempts=state.relocation_attempts + 1,
            has_minor_modes=state.has_minor_modes
            | (is_moved & ~is_connected & ~region.is_pending).any(),
        )

    is_allowed &= ~window.find_descending_chains()[best] & (
        state.relocation_attempts < _MAX_ATTEMPTS
    )
    return run_if(is_allowed & is_outlier.any(), relocate, state)
