"""Approximate the likelihood of a hierarchy's effects, by finite differences of its gradient.

The differences come from the sampler's own executable, so the loss needs no second derivative. They
do not depend on how well the chains have mixed.
"""

from functools import partial
from typing import Any

import numpy as np

from jaxsample._core.dispatch import call_linalg, get_namespace
from jaxsample.posterior.adaptation.state import AdaptationState, ChainRunner
from jaxsample.posterior.adaptation.window import Window, extract_energy
from jaxsample.posterior.reparameterization.hierarchy import Hierarchy, HierarchyMap, Sites

_GLOBAL_STEP = 0.3  # in posterior standard deviations
_MIN_RELATIVE_STEP = 1e-4  # so that float32 resolves it


def _evaluate_gradients(runner: ChainRunner, state: AdaptationState, positions: Any) -> Any:
    """The likelihood's, at `positions` in the model's coordinates. NaN where it is not finite."""
    assert state.bijector is not None
    states = runner.init_states(state._replace(bijector=state.bijector.disable()), positions)
    xp, gradients = get_namespace(positions), states.point.info.model_point.likelihood_gradient
    is_finite = xp.isfinite(extract_energy(states)[0])
    return xp.where(is_finite[:, None], gradients.astype(float), xp.nan)


def _build_sign_patterns(hierarchy: Hierarchy) -> Any:
    """Rows of a Hadamard matrix. Effects of different colors have orthogonal columns."""
    xp, rows = get_namespace(hierarchy), np.arange(hierarchy.num_probes, dtype=np.int32)
    return 1 - 2 * (xp.bitwise_count(rows[:, None] & hierarchy.colors) % 2).astype(float)


def _clear_nonfinite(values: Any) -> Any:
    return get_namespace(values).nan_to_num(values, posinf=0, neginf=0)


def _estimate_rates(hierarchy: Hierarchy, products: Any, gradients: Any) -> tuple[Any, Any]:
    """The derivatives of the log scale of effects, in each global and in each local.

    If the loss reads an effect x only as x · exp(rate · h), then ∂/∂h = Σ rate · x · ∂/∂x at every
    point. Rows of `products` have x · ∂/∂x, and those of `gradients` all the flat coordinates.
    """
    xp, is_used = get_namespace(gradients), hierarchy.is_multiplier.T
    products, gradients = (_clear_nonfinite(x - x[:1]) for x in (products, gradients))
    sums = products @ hierarchy.build_group_masks().T
    norms = xp.linalg.norm(sums, axis=0) + 1e-30
    designs = (sums / norms).T * is_used[:, :, None]
    inverses = call_linalg("inv", designs @ designs.mT + 1e-5 * np.eye(is_used.shape[1]))
    by_group = (inverses @ designs @ gradients.T[hierarchy.global_indices, :, None])[..., 0] / norms
    by_local = (gradients[:, hierarchy.local_indices] * products[:, None]).sum(0)
    by_local = _clear_nonfinite(by_local / (products**2).sum(0)) * (hierarchy.local_indices >= 0)
    return by_group @ hierarchy.build_group_masks(), by_local


def _estimate_curvature(hierarchy: Hierarchy, changes: Any, patterns: Any, steps: Any) -> Any:
    """c and L's couplings. Rows of `changes` are the gradient's, over `patterns` · `steps`."""
    xp, inverse_steps = get_namespace(changes), _clear_nonfinite(patterns / steps)
    diagonal = xp.maximum((changes * inverse_steps).mean(0), 0)
    cross_terms = (changes[:, None] * hierarchy.gather_ancestors(inverse_steps)).mean(0)
    is_coupled = (hierarchy.rounds == 0) & (hierarchy.gather_ancestors(hierarchy.rounds) > 0)
    couplings = _clear_nonfinite(cross_terms / diagonal) * is_coupled
    return xp.maximum(hierarchy.add_descendants(-(couplings**2), diagonal), 0), couplings


def _estimate_responses(
    hierarchy: Hierarchy, precisions: Any, couplings: Any, moments: Any, probes: Any, gradients: Any
) -> tuple[Any, Any]:
    """How log c changes over a step of each global, and c times the change of each effect's mode.

    `gradients` has the shape (2, globals, 1 + groups, entries): at each global ± its step, and then
    with each group's row of `probes` added. `moments` has the effects' second moments.
    """
    xp, masks = get_namespace(gradients), hierarchy.build_group_masks()
    forms = ((gradients[:, :, 1:] - gradients[:, :, :1]) * probes).sum(3)
    log_ratios = _clear_nonfinite(xp.log(forms[0] / forms[1]) * (forms > 0).all(0)) @ masks / 2
    above, below = gradients[:, :, 0] * xp.exp(xp.stack([-log_ratios, log_ratios]))
    changes = hierarchy.add_descendants(-couplings, _clear_nonfinite((below - above) / 2))
    changes *= precisions > 0
    # Each crossed factor could absorb a change of the intercept, so only the best one does, with
    # the factors that are nested in it.
    roots = xp.vstack([hierarchy.groups, hierarchy.gather_ancestors(hierarchy.groups)])[-1]
    prior_precisions = _clear_nonfinite(masks.sum(1) / (masks @ moments)) @ masks
    gains = _clear_nonfinite(changes**2 / (precisions + prior_precisions))
    best = (gains @ (1.0 * (roots[:, None] == np.arange(len(masks))))).argmax(1)
    is_best = (roots == best[:, None]) & ~hierarchy.is_multiplier.any(0)[:, None]
    return log_ratios, changes * is_best


def estimate_sites(runner: ChainRunner, state: AdaptationState, window: Window) -> HierarchyMap:
    """At the mean of one typical chain, since the mean of all could lie between two modes."""
    assert state.bijector is not None and state.bijector.effects is not None
    (hierarchy, previous), xp = state.bijector.effects, get_namespace(state.positions)
    size, entries = runner.config.size, hierarchy.list_coordinates(runner.config.layout)
    late, draws = window.split()[1], window.to_model_coordinates().positions
    anchor = late.average(draws)[xp.argsort(late.average(late.energies))[(len(draws) - 1) // 2]]
    sds = xp.sqrt(window.compute_variances(draws).mean(0))
    floors = _MIN_RELATIVE_STEP * abs(anchor) + 1e-30
    steps = xp.maximum(xp.minimum(sds[entries], previous.precisions**-0.5), floors[entries])
    signs = xp.where(runner.sample_uniform(state, (1, len(entries)))[0] < 0, -1, 1)
    steps *= signs * (hierarchy.rounds >= 0)
    global_steps = xp.maximum(_GLOBAL_STEP * sds, floors)[hierarchy.global_indices]

    embed = partial(hierarchy.embed_entries, runner.config.layout)
    patterns = _build_sign_patterns(hierarchy)
    probes = steps * hierarchy.build_group_masks()
    shifts = global_steps[:, None] * (hierarchy.global_indices[:, None] == np.arange(size))
    grid = xp.stack([shifts, -shifts])[:, :, None] + embed(xp.pad(probes, ((1, 0), (0, 0))))
    points = anchor + embed(xp.pad(patterns * steps, ((1, 0), (0, 0))))
    gradients = _evaluate_gradients(
        runner, state, xp.vstack([points, anchor + grid.reshape(-1, size)])
    )
    gradients, on_grid = xp.split(gradients, [len(points)])
    on_grid = on_grid.reshape(grid.shape)[..., entries]

    center, gradient = anchor[entries], gradients[0, entries]
    changes = _clear_nonfinite(gradients[1:, entries] - gradient)
    precisions, couplings = _estimate_curvature(hierarchy, changes, patterns, steps)
    linear_terms = precisions * hierarchy.add_ancestors(couplings, center)
    linear_terms -= hierarchy.add_descendants(-couplings, gradient)
    linear_terms = _clear_nonfinite(linear_terms) * (precisions > 0)
    rates, local_rates = _estimate_rates(hierarchy, (points * gradients)[:, entries], gradients)
    moments = center**2 + sds[entries] ** 2
    log_slopes, mode_slopes = (
        x / global_steps[:, None]
        for x in _estimate_responses(hierarchy, precisions, couplings, moments, probes, on_grid)
    )
    sites = Sites(
        precisions,
        linear_terms,
        couplings,
        xp.hstack([log_slopes, log_slopes - rates, mode_slopes]).T,
        anchor[hierarchy.global_indices],
        local_rates,
        anchor[hierarchy.local_indices],
        np.True_,
    )
    return HierarchyMap(hierarchy, sites)
