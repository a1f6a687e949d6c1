"""Decide which parts of a `Bijector` a model may need. That fixes the shapes of its arrays."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxsample.posterior.adaptation.state import WarmupConfig
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.planning.subsampling import NO_HESSIAN_ERRORS
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.reparameterization.dataflow import Dataflow, Source
from jaxsample.posterior.reparameterization.elimination import (
    MAX_ROUNDS,
    Elimination,
    find_effects,
)
from jaxsample.posterior.reparameterization.hierarchy import GAUSSIAN, Hierarchy, HierarchyMap
from jaxsample.posterior.reparameterization.nesting import find_nested_factors
from jaxsample.posterior.reparameterization.tails import TailMap

_MAX_GLOBALS, _MAX_GROUPS, _MAX_COLORS = 32, 16, 63


class BijectorPlan(NamedTuple):
    """The host adds parts when warmup shows a need, and compiles again. A trace cannot."""

    initial: Bijector | None = None
    deferred: HierarchyMap | None = None  # of non-centered effects, which need it with much data


def _list_coordinates(sources: Any) -> list[np.ndarray]:
    """Of each distinct range, the smallest first."""
    ranges = sorted({(x.size, x.start) for x in sources})
    return [np.arange(start, start + size) for size, start in ranges]


def _label_columns(layout: Layout) -> np.ndarray:
    """Each coordinate's index on the short axis of a matrix of effects, and otherwise 0."""
    labels = []
    for shape in layout.shapes:
        has_columns = len(shape) > 1 and min(shape) <= MAX_ROUNDS
        axis = len(shape) - 1 - np.argmin(shape[::-1]) if has_columns else None
        labels.append(np.indices(shape)[axis] if has_columns else np.zeros(shape, int))
    return np.concatenate([label.ravel() for label in labels])


def _assign_groups(rounds: np.ndarray, sources: frozenset[Source], columns: Any) -> np.ndarray:
    """Effects that share a round, a source and a column. All others are in group 0."""
    ranges, groups = np.zeros_like(rounds), np.zeros_like(rounds)
    for index, coordinates in enumerate(reversed(_list_coordinates(sources))):
        ranges[coordinates] = index
    keys = ((ranges * MAX_ROUNDS + rounds) * MAX_ROUNDS + columns)[rounds >= 0]
    groups[rounds >= 0] = np.unique(keys, return_inverse=True)[1] % _MAX_GROUPS
    return groups


def _assign_colors(rounds: np.ndarray, groups: np.ndarray, loss: Dataflow) -> np.ndarray:
    """From 1. Groups share no color, and effects share one only if their group is large.

    An effect that the loss does not read gets 0.
    """
    is_read = np.zeros(len(rounds), bool)
    for source in loss.sources:
        is_read[source.coordinates] = rounds[source.coordinates] >= 0
    sizes, colors, first = np.bincount(groups[is_read]), np.zeros_like(groups), 1
    width = max(x for x in range(1, _MAX_COLORS + 1) if np.minimum(sizes, x).sum() <= _MAX_COLORS)
    for group, size in enumerate(sizes):
        colors[(groups == group) & is_read] = first + np.arange(size) % width
        first += min(int(size), width)
    return colors


def _list_local_scales(rounds: np.ndarray, loss: Dataflow) -> np.ndarray:
    """As `Hierarchy.local_indices`, but with a column for each flat coordinate."""
    pairs = sorted(
        (x, y)
        for x, y in loss.scalings
        if x.size == y.size and rounds[x.start] >= 0 > rounds[y.coordinates].max()
    )
    indices = np.full((len(pairs), len(rounds)), -1)
    for row, (source, multiplier) in zip(indices, pairs, strict=True):
        row[source.coordinates] = np.arange(multiplier.start, multiplier.stop)
    return indices


def _choose_globals(rounds: np.ndarray, loss: Dataflow, local_indices: np.ndarray) -> np.ndarray:
    """Coordinates of the loss that are no effects or local scales, from the smallest sources."""
    chosen = np.zeros(0, int)
    for coordinates in _list_coordinates(loss.sources):
        trial = np.union1d(
            chosen, np.setdiff1d(coordinates[rounds[coordinates] < 0], local_indices)
        )
        chosen = trial if len(trial) <= _MAX_GLOBALS else chosen
    return chosen


def _build_hierarchy(
    layout: Layout,
    elimination: Elimination,
    loss: Dataflow,
    prior: Dataflow,
    find_nesting: Callable[[Elimination, np.ndarray], Elimination] | None,
) -> Hierarchy | None:
    (rounds, ancestors, locations), is_scaled = elimination, np.zeros(layout.size, bool)
    for source, _ in loss.scalings:
        is_scaled[source.coordinates] = True
    is_free = rounds < 0
    for source in prior.coupled | {multiplier for _, multiplier in loss.scalings}:
        is_free[source.coordinates] = False
    rounds = np.where(is_scaled & is_free, 0, rounds)
    if (rounds < 0).all():
        return None
    groups = _assign_groups(
        rounds, loss.sources | prior.coupled, _label_columns(layout) * is_scaled
    )
    if find_nesting and rounds.max() == 0 and groups.any():
        with suppress(*NO_HESSIAN_ERRORS):
            rounds, ancestors, _ = find_nesting(elimination._replace(rounds=rounds), groups)
    colors, local_indices = _assign_colors(rounds, groups, loss), _list_local_scales(rounds, loss)
    global_indices = _choose_globals(rounds, loss, local_indices)
    is_multiplier = np.zeros((groups.max() + 1, layout.size), bool)
    for source, multiplier in loss.scalings:
        members = np.unique(groups[source.coordinates][rounds[source.coordinates] >= 0])
        is_multiplier[members, multiplier.coordinates] = True
    selected = tuple(bool((piece >= 0).any()) for piece in layout.pieces(rounds))
    is_entry = np.repeat(selected, [piece.size for piece in layout.pieces(rounds)])
    ancestors = (np.cumsum(is_entry) - 1)[ancestors]
    rounds, ancestors, groups, colors, local_indices = (
        x[..., is_entry].astype(np.int32)
        for x in (rounds, ancestors, groups, colors, local_indices)
    )
    return Hierarchy(
        rounds,
        ancestors,
        None if (locations == GAUSSIAN).all() else locations[is_entry].astype(np.int32),
        groups,
        colors,
        global_indices.astype(np.int32),
        local_indices,
        is_multiplier[:, global_indices],
        selected,
        1 << int(colors.max()).bit_length(),
    )


def plan_bijector(
    model: Model, config: WarmupConfig, start: Any, loss: Dataflow, prior: Dataflow, is_traced: bool
) -> BijectorPlan:
    """`model` and `start` are flat. Every part begins as the identity."""
    layout, elimination = config.layout, Elimination.build_empty(config.size)
    if prior.coupled:
        with suppress(*NO_HESSIAN_ERRORS):
            elimination = find_effects(model, start, _list_coordinates(prior.coupled))
    has_known_levels = config.structure.indexes_params and not is_traced
    find_nesting = partial(find_nested_factors, model, start) if has_known_levels else None
    hierarchy = _build_hierarchy(layout, elimination, loss, prior, find_nesting)
    effects = HierarchyMap.build_identity(hierarchy) if hierarchy else None
    if not is_traced and (elimination.rounds < 0).all():
        return BijectorPlan(deferred=effects)
    may_have_tails = is_traced and (loss.has_logarithm or prior.has_logarithm)
    tails = TailMap.build_identity(layout.size) if may_have_tails else None
    return BijectorPlan(Bijector(effects, tails) if effects or tails else None)
