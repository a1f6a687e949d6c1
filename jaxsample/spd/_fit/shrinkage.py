"""Estimate the covariance of tangent vectors from sufficient statistics.

A full estimate is Ledoit and Wolf's (2004). A low-rank one is Nyström's approximation on a basis
that subspace iteration improves, with the variances that it leaves out on the diagonal.
"""

from typing import NamedTuple

import numpy as np

from jaxsample.spd._engine.arrays import Tensor, get_namespace
from jaxsample.spd._linalg.cholesky import compute_factor_and_inverse
from jaxsample.spd._linalg.covariance import Covariance, LowRank
from jaxsample.spd._linalg.products import get_diagonal, hermitian_part, matmul

_SUBSPACE_STEPS = 4
_GOLDEN_ANGLE = 2.399963229728653


class Moments(NamedTuple):
    """Weighted sums over the vectors t."""

    total: Tensor  # of the weights w
    total_square: Tensor  # of w²
    fourth: Tensor  # of w |t|⁴
    entry_fourth: Tensor  # of w Σ tᵢ⁴
    variances: Tensor  # of w tᵢ²
    sketch: Tensor  # of w t tᵀ, times the basis if there is one


def compute_moments(t: Tensor, weights: Tensor, basis: Tensor | None) -> Moments:
    squares, weighted = t * t, weights[:, None] * t
    return Moments(
        weights.sum(),
        (weights**2).sum(),
        (weights * squares.sum(1) ** 2).sum(),
        (weights * (squares**2).sum(1)).sum(),
        matmul(weights[None], squares)[0],
        matmul(weighted.T, t if basis is None else matmul(t, basis)),
    )


def _make_pseudorandom_basis(dimension: int, rank: int, like: Tensor) -> Tensor:
    """Sinusoids of incommensurate frequencies, which replace a random basis."""
    xp = get_namespace(like)
    rows, columns = (xp.arange(1, size + 1, dtype=like.dtype) for size in (dimension, rank))
    return xp.sin(rows[:, None] * (columns[None] * _GOLDEN_ANGLE % np.pi)) / dimension**0.5


def _divide_by_root(a: Tensor, gram: Tensor) -> Tensor:
    """A G^-½, for a G that may be singular."""
    if not gram.size:
        return a
    xp, limits = get_namespace(a), np.finfo(a.dtype)
    jitter = 100 * limits.eps * get_diagonal(gram).sum() + limits.tiny**0.5
    padded = hermitian_part(gram) + jitter * xp.eye(len(gram), dtype=a.dtype)
    return matmul(a, compute_factor_and_inverse(padded[None])[1][0].T)


def _compute_nystrom_factor(sums: Moments, basis: Tensor) -> Tensor:
    sketch = sums.sketch / sums.total
    return _divide_by_root(sketch, matmul(basis.T, sketch))


def update_basis(sums: Moments, basis: Tensor | None) -> Tensor | None:
    if basis is None:
        return None
    factor = _compute_nystrom_factor(sums, basis)
    # A small multiple of the initial basis restores directions that earlier data lacked.
    return _divide_by_root(factor, matmul(factor.T, factor)) + 1e-3 * _make_pseudorandom_basis(
        len(basis), basis.shape[1], basis
    )


def compute_shrinkage_intensity(
    fourth: Tensor, square: Tensor, spread: Tensor, count: Tensor
) -> Tensor:
    """The estimate's variance over its squared distance from a multiple of the identity.

    The floor matters for a few vectors only: two opposite ones show no variance at all.
    """
    xp = get_namespace(square)
    is_spherical = spread <= 0
    ratio = (fourth - square) / count / xp.where(is_spherical, 1, spread)
    return xp.where(is_spherical, 1, xp.minimum(xp.maximum(ratio, count**-2), 1))


def estimate_covariance(
    sums: Moments, basis: Tensor | None, shrinkage: Tensor | None, floor: Tensor = 0
) -> Covariance:
    """Shrink by `shrinkage`, or by Ledoit and Wolf's rule if None. Add `floor` to the variances."""
    xp, count = get_namespace(sums.total), sums.total**2 / sums.total_square
    variances, fourth = sums.variances / sums.total, sums.fourth / sums.total
    size, level = len(variances), variances.mean()

    def choose_intensity(fourth: Tensor, square: Tensor) -> Tensor:
        automatic = compute_shrinkage_intensity(fourth, square, square - size * level**2, count)
        return automatic if shrinkage is None else shrinkage

    if basis is None:
        full = hermitian_part(sums.sketch) / sums.total
        weight = choose_intensity(fourth, (full**2).sum())
        return (1 - weight) * full + (weight * level + floor) * xp.eye(size, dtype=full.dtype)
    factor, rank = _compute_nystrom_factor(sums, basis), basis.shape[1]
    # The full estimate's squared norm, if what the factor leaves out is spread evenly.
    rest = (size * level - (factor**2).sum()) ** 2 * (1 / size + 1 / xp.maximum(count - rank, 1))
    kept = 1 - choose_intensity(fourth, (matmul(factor.T, factor) ** 2).sum() + rest)
    factor = factor * xp.where(kept > 0, xp.sqrt(xp.where(kept > 0, kept, 1)), 0)
    diagonal = xp.maximum(variances - (factor**2).sum(1), 0)
    weight = choose_intensity(sums.entry_fourth / sums.total, (variances**2).sum())
    diagonal = (1 - weight) * diagonal + weight * diagonal.mean() + floor
    return LowRank(diagonal, factor if rank else None)


def find_principal_basis(t: Tensor, weights: Tensor, rank: int | None) -> Tensor | None:
    basis = None if rank is None else _make_pseudorandom_basis(t.shape[1], rank, t)
    for _ in range(_SUBSPACE_STEPS if rank else 0):
        basis = update_basis(compute_moments(t, weights, basis), basis)
    return basis
