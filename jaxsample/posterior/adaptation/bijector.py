"""Update the change of variables between windows. The chains keep their positions in the model."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxsample._core.checks import is_traced
from jaxsample._core.compilation import jit_unoptimized
from jaxsample._core.dispatch import choose_tree, fetch_tree, get_namespace, run_if
from jaxsample.posterior.adaptation import heavy_tails
from jaxsample.posterior.adaptation.mass_matrix import build_diagonal
from jaxsample.posterior.adaptation.sites import estimate_sites
from jaxsample.posterior.adaptation.state import AdaptationState, ChainRunner
from jaxsample.posterior.adaptation.window import Window, evaluate_energy
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.reparameterization.hierarchy import Hierarchy
from jaxsample.posterior.reparameterization.tails import TailMap

_MIN_PRECISION_RATIO = 4.0  # of an effect's posterior to its prior, above which centering pays
_MAX_TAIL_UPDATES = 4


@jit_unoptimized
def _apply_to_rows(bijector: Bijector, model: Model, layout: Layout, rows: Any) -> Any:
    return jax.vmap(partial(bijector.apply, model, layout))(rows)[0]


@jit_unoptimized
def _invert_rows(bijector: Bijector, model: Model, layout: Layout, rows: Any) -> Any:
    return jax.vmap(partial(bijector.invert, model, layout))(rows)


def _map_rows(function: Any, runner: ChainRunner, bijector: Bijector, rows: Any) -> Any:
    layout, model = runner.config.layout, runner.model._replace(loss_fn=None, data=None)  # type: ignore[arg-type]
    return fetch_tree(
        function(bijector.cast(layout.dtype), model, layout, rows.astype(layout.dtype))
    )


def map_to_model(runner: ChainRunner, bijector: Bijector | None, positions: Any) -> Any:
    """Rows of the sampler's coordinates, in those of the model."""
    if bijector is None or (not is_traced(bijector) and bijector.is_identity):
        return positions
    return _map_rows(_apply_to_rows, runner, bijector, positions)


def map_from_model(runner: ChainRunner, bijector: Bijector, positions: Any) -> Any:
    return _map_rows(_invert_rows, runner, bijector, positions)


def _reset_scales(state: AdaptationState, is_standardized: Any) -> AdaptationState:
    scales = get_namespace(state.positions).where(is_standardized, 1, state.mass_matrix.scales)
    return state._replace(mass_matrix=build_diagonal(scales))


def is_data_dominant(layout: Layout, hierarchy: Hierarchy, window: Window) -> bool:
    """Whether the likelihood determines some group of effects far better than their prior does."""
    entries, is_effect = hierarchy.list_coordinates(layout), hierarchy.rounds >= 0
    precisions = window.compute_variances(window.gradients).mean(0)[entries]
    prior_variances = window.average(window.positions**2).mean(0)[entries]
    counts, *sums = (
        np.bincount(hierarchy.groups, x * is_effect) for x in (1, precisions, prior_variances)
    )
    return bool((sums[0] * sums[1] > _MIN_PRECISION_RATIO * counts**2).any())


def update_effects(runner: ChainRunner, state: AdaptationState, window: Window) -> AdaptationState:
    assert state.bijector is not None and state.bijector.effects is not None
    xp, (hierarchy, previous) = get_namespace(state.positions), state.bijector.effects
    bijector = state.bijector._replace(effects=estimate_sites(runner, state, window))
    model_point = runner.init_states(state, state.positions).point.info.model_point
    positions = map_from_model(runner, bijector, model_point.position)
    updated = state._replace(
        positions=positions.astype(state.positions.dtype),
        bijector=bijector,
        evaluation_count=state.evaluation_count + hierarchy.num_evaluations / len(positions),
    )
    is_effect = hierarchy.embed_entries(runner.config.layout, hierarchy.rounds + 1) > 0
    updated = choose_tree(previous.is_enabled, updated, _reset_scales(updated, is_effect))
    # A prior may lack a finite third derivative where the map expands it.
    is_finite = xp.isfinite(evaluate_energy(runner, updated, updated.positions)[0]).all()
    return choose_tree(is_finite, updated, state)


def count_tail_updates(state: AdaptationState) -> Any:
    return getattr(state.bijector and state.bijector.tails, "update_count", 0)


def update_tails(runner: ChainRunner, state: AdaptationState, window: Window) -> AdaptationState:
    """Compress the heavy tails that `window` reveals."""
    bijector = state.bijector or Bijector()
    if bijector.tails is None and is_traced(state):
        return state
    previous = bijector.tails or TailMap.build_identity(runner.config.size)
    excursions, ratios = heavy_tails.measure_excursions(window, previous)

    def compress(is_heavy: Any, state: AdaptationState) -> AdaptationState:
        tails = heavy_tails.add_heavy_sides(previous, window, is_heavy)
        positions = tails.invert(previous.apply(state.positions)[0])
        return _reset_scales(state, is_heavy.any(0))._replace(
            positions=positions.astype(state.positions.dtype),
            bijector=bijector._replace(tails=tails),
        )

    def probe(state: AdaptationState) -> AdaptationState:
        is_heavy = heavy_tails.find_heavy_sides(runner, state, previous, excursions, ratios)
        return run_if(is_heavy.any(), partial(compress, is_heavy), state)

    is_nominated = (ratios > heavy_tails.MIN_EXCURSION).any()
    return run_if(is_nominated & (previous.update_count < _MAX_TAIL_UPDATES), probe, state)
