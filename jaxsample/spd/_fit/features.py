"""Tangent features of filter banks, their principal components and cross-validation folds.

A filter bank has shape `(rows, bands, n, n)`. Everything here runs in NumPy.
"""

from typing import NamedTuple

import numpy as np

from jaxsample.spd._fit.karcher import compute_karcher_mean
from jaxsample.spd._linalg.logarithm import compute_log_coordinates
from jaxsample.spd._linalg.whitening import compute_whitening

FOLD_COUNT = 5
_BASE_ACCURACY = 0.02  # a geodesic distance; any base point near the mean gives valid features
_RANK_TOLERANCE = 1e-10  # relative to the largest eigenvalue


class PrincipalComponents(NamedTuple):
    """The nonzero eigenvalues of a covariance in ascending order, and their eigenvectors."""

    variances: np.ndarray
    axes: np.ndarray  # (features, rank)

    def solve(self, rows: np.ndarray, ridge: float) -> np.ndarray:
        """Multiply `rows` by the inverse of the covariance plus `ridge` times the identity."""
        explained = (rows @ self.axes) * (self.variances / (self.variances + ridge))
        return (rows - explained @ self.axes.T) / ridge


def fit_principal_components(residuals: np.ndarray, weights: np.ndarray) -> PrincipalComponents:
    """Decompose the smaller of the covariance and the Gram matrix."""
    scaled = residuals * np.sqrt(weights / weights.sum())[:, None]
    is_wide = len(scaled) < scaled.shape[1]
    variances, vectors = np.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
    is_kept = variances > max(_RANK_TOLERANCE * variances[-1], _RANK_TOLERANCE**2)
    variances, vectors = variances[is_kept], vectors[:, is_kept]
    axes = scaled.T @ (vectors / np.sqrt(variances)) if is_wide else vectors
    return PrincipalComponents(variances, axes)


def fit_base_points(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The approximate Karcher mean of each band."""
    shares = weights / weights.sum()
    return np.stack(
        [compute_karcher_mean(band, shares, _BASE_ACCURACY)[0] for band in x.swapaxes(0, 1)]
    )


def compute_tangent_features(x: np.ndarray, base_points: np.ndarray) -> np.ndarray:
    """The concatenated tangent coordinates of all bands."""
    whitening = compute_whitening(base_points, base_points.dtype, is_symmetric=True)
    features = np.asarray(compute_log_coordinates(x, whitening)).reshape(len(x), -1)
    if not np.isfinite(features).all():
        raise np.linalg.LinAlgError
    return features


def scale_to_effective_count(weights: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that they sum to Kish's effective sample size."""
    return weights * (weights.sum() / (weights**2).sum())


def assign_folds(labels: np.ndarray) -> np.ndarray:
    """Interleaved folds for sorted `labels`. A class's only row gets -1, and is never held out."""
    return np.where(np.bincount(labels)[labels] > 1, np.arange(len(labels)) % FOLD_COUNT, -1)
