"""The parameters of a mixture's components, from weighted sums of their tangent vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._fit import shrinkage
from jaxsample.spd._fit.features import compute_tangent_features, scale_to_effective_count
from jaxsample.spd._fit.karcher import compute_karcher_mean
from jaxsample.spd._fit.shrinkage import Moments
from jaxsample.spd._linalg.coordinates import get_beta
from jaxsample.spd._linalg.covariance import Covariance
from jaxsample.spd._spectrum.normalizer import solve_for_sigma

_MIN_FLOOR = 1e-6  # of the pooled variance
_ACCURACY = 1e-4  # of a class's mean, which its sampling error far exceeds


class ComponentConfig(NamedTuple):
    is_wrapped: bool
    rank: int | None  # of the covariances; the Riemannian Gaussian needs only variances, so 0
    shrinkage: float | None


class Components(NamedTuple):
    """`weights` has a row for each component, and the other fields one for each of its bands."""

    weights: Tensor
    means: Tensor
    scales: Tensor  # covariances, or σ for the Riemannian Gaussian
    bases: Tensor | None  # of low-rank covariances


def stack_trees(rows: Sequence[Tensor]) -> Tensor:
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)


def estimate_scales(
    sums: Sequence[Moments], bases: Sequence[Tensor], means: np.ndarray, model: ComponentConfig
) -> Covariance:
    """Add a fraction of the pooled variance to each component, so that none can collapse."""
    counts = np.array([part.total for part in sums])
    squares = np.array([part.variances.sum() for part in sums])
    dimension = len(sums[0].variances)
    pooled = squares.sum() / counts.sum() / dimension
    floors = (
        pooled * np.maximum(np.maximum(counts, 1) ** -3, _MIN_FLOOR) + np.finfo(means.dtype).eps
    )
    if not model.is_wrapped:
        return solve_for_sigma(
            squares / counts + dimension * floors, means.shape[-1], get_beta(means)
        )
    rows = zip(sums, bases, floors, strict=True)
    return stack_trees(
        [
            shrinkage.estimate_covariance(s, basis, model.shrinkage, floor)
            for s, basis, floor in rows
        ]
    )


def fit_groups(
    groups: Sequence[tuple[np.ndarray, np.ndarray]], model: ComponentConfig
) -> Components:
    """One component for each group of matrices or filter banks, with positive weights."""
    means, sums, bases = [], [], []
    for x, weights in groups:
        counts = scale_to_effective_count(weights)
        for band in x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(0, 1):
            means.append(compute_karcher_mean(band, weights / weights.sum(), _ACCURACY)[0])
            t = compute_tangent_features(band, means[-1])
            bases.append(shrinkage.find_principal_basis(t, counts, model.rank))
            sums.append(shrinkage.compute_moments(t, counts, bases[-1]))
    totals = np.array([weights.sum() for _, weights in groups])
    scales = estimate_scales(sums, bases, np.stack(means), model)
    return Components(totals / totals.sum(), np.stack(means), scales, stack_trees(bases))
