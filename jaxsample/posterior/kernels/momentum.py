"""Momentum refresh."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsample._core.loops import align_size, select_tree
from jaxsample._core.random import (
    offset_seed,
    prevent_hoisting,
    sample_normal_pairs,
    unpack_pairs,
)


class Momentum(NamedTuple):
    """A momentum in whitened coordinates, and the acceptance threshold that is drawn with it.

    A kernel that keeps both over several trajectories reverses direction only where one long
    trajectory would have been rejected (Neal, arXiv 2001.11950).

    Attributes:
        value: Shape `(d,)`.
        slice_variable: The permitted increase of the total energy. Infinity forces a refresh.
    """

    value: Any
    slice_variable: Any


def sample_noise(seed: Array, size: int, dtype: DTypeLike) -> tuple[Momentum, Array]:
    """A fresh momentum, and a further pair of normals as one complex number."""
    seed = prevent_hoisting(offset_seed(seed, 1))
    pairs = sample_normal_pairs(seed, align_size(size // 2 + 3), dtype)
    # |z|²/2 is a standard exponential draw.
    return Momentum(unpack_pairs(pairs[:-2], size), abs(pairs[-1]) ** 2 / 2), pairs[-2]


def refresh_momentum(seed: Array, momentum: Momentum, probability: Array) -> Momentum:
    """A fresh momentum with `probability`, and otherwise `momentum`."""
    fresh, pair = sample_noise(seed, len(momentum.value), momentum.value.dtype)
    is_kept = (abs(pair) ** 2 / 2 < -jnp.log(probability)) & jnp.isfinite(momentum.slice_variable)
    return select_tree(is_kept, momentum, fresh)
