"""Find factors that the data nests, such as classes within schools, where the loss adds both.

The likelihood then constrains only the sum of an effect and its ancestors. The prior's Hessian does
not show this, so the levels come from the loss's derivatives on each example.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsample._core.compilation import jit_unoptimized
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.reparameterization.elimination import MAX_ROUNDS, Elimination

_MAX_ROWS, _MAX_ENTRIES = 2**18, 2**24  # of the data that is probed
_LEVEL_TOLERANCE = 0.1
_UNREAD = -1


@jit_unoptimized
def _differentiate_losses(model: Model, position: Array, directions: Array) -> Array:
    """Shape `(directions, examples)`."""

    def differentiate(direction: Array) -> Array:
        return jax.jvp(lambda x: model.losses(x, model.data), (position,), (direction,))[1]

    return jax.lax.map(differentiate, directions)


def _find_levels(model: Model, start: Any, factors: list[np.ndarray]) -> dict[int, np.ndarray]:
    """By factor, the level that each example reads. Omits a factor if an example reads several."""
    data, directions = model.dataset, np.zeros((len(factors), 2, len(start)), start.dtype)
    row_size = sum(np.prod(leaf.shape[1:], dtype=int) for leaf in jax.tree.leaves(data.rows))
    examples = data.spaced(int(np.clip(_MAX_ENTRIES // row_size, 1, _MAX_ROWS)))
    for pair, coordinates in zip(directions, factors, strict=True):
        pair[0, coordinates], pair[1, coordinates] = 1, np.arange(len(coordinates))
    position = start + np.random.default_rng(0).uniform(0.01, 0.1, len(start)).astype(start.dtype)
    derivatives = _differentiate_losses(
        model._replace(data=examples, log_prior=None), position, directions.reshape(-1, len(start))
    )
    levels = {}
    for index, (plain, weighted) in enumerate(np.reshape(derivatives, (len(factors), 2, -1))):
        is_read = np.isfinite(plain + weighted) & (plain != 0)
        ratios = np.divide(weighted, plain, out=np.full_like(plain, _UNREAD), where=is_read)
        rounded = ratios.round().clip(_UNREAD, len(factors[index]) - 1)
        if is_read.any() and (abs(ratios - rounded) < _LEVEL_TOLERANCE).all():
            levels[index] = rounded.astype(int)
    return levels


def _list_nested_pairs(inner: np.ndarray, outer: np.ndarray) -> np.ndarray | None:
    """Rows of inner and outer levels. None unless each inner level has one outer level."""
    is_read = (inner != _UNREAD) & (outer != _UNREAD)
    inner, outer, parents = inner[is_read], outer[is_read], np.full(inner.max() + 1, _UNREAD)
    parents[inner] = outer
    children = np.flatnonzero(parents != _UNREAD)
    is_nested = len(children) and (parents[inner] == outer).all()
    return np.stack([children, parents[children]]) if is_nested else None


def find_nested_factors(
    model: Model, start: Any, elimination: Elimination, groups: np.ndarray
) -> Elimination:
    """Move the effects of each enclosing factor to a later round. All must be in round 0."""
    factors = [np.flatnonzero((groups == x) & (elimination.rounds == 0)) for x in np.unique(groups)]
    factors = sorted(filter(len, factors), key=len, reverse=True)
    levels = _find_levels(model, start, factors)
    rounds, parents = elimination.rounds.copy(), np.arange(len(start))
    for index, inner in levels.items():
        depth, size = rounds[factors[index][0]] + 1, len(factors[index])
        # Equally large factors may be correlated slopes, whose coupling is not log-linear.
        for outer in (x for x in levels if len(factors[x]) < size and depth < MAX_ROUNDS):
            if (pairs := _list_nested_pairs(inner, levels[outer])) is not None:
                parents[factors[index][pairs[0]]] = factors[outer][pairs[1]]
                rounds[factors[outer]] = np.maximum(rounds[factors[outer]], depth)
                break
    reached, own = parents, np.arange(len(start))
    ancestors = np.tile(own, (rounds.max(), 1))
    for index, row in enumerate(ancestors, 1):
        row[:] = np.where(rounds[reached] == index, reached, own)
        reached = np.where(rounds[reached] == index, parents[reached], reached)
    return elimination._replace(rounds=rounds, ancestors=ancestors)
