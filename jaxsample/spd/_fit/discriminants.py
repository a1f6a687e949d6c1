"""Gaussian discriminants with several degrees of covariance sharing and shrinkage.

The linear ones share one covariance between the classes. The quadratic ones interpolate between
that and each class's own, as in regularized discriminant analysis (Friedman, 1989).
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from jaxsample.spd._fit.features import PrincipalComponents, fit_principal_components
from jaxsample.spd._linalg.cholesky import compute_factor_and_inverse
from jaxsample.spd._linalg.coordinates import from_coordinates, to_coordinates
from jaxsample.spd._linalg.products import compose_from_eigenpairs, get_diagonal

_RIDGES = (0.003, 0.03, 0.3, 3.0)  # relative to the typical variance
_SHRINKAGE_POWERS = (0, 1, 2)
_QUADRATIC_RIDGES = (0.003, 0.03)
_POOLED_SHARES = (0.2, 0.7)
_MAX_QUADRATIC_RANK = 64
_DEGREES_OF_FREEDOM = 5


class Features(NamedTuple):
    tangents: np.ndarray  # (rows, bands * coordinates)
    log_variances: np.ndarray  # (rows, bands * n)


class _ClassMoments(NamedTuple):
    center: np.ndarray
    means: np.ndarray  # (classes, features), relative to `center`
    residuals: np.ndarray
    pooled: PrincipalComponents
    typical_variance: float


class LinearDiscriminants(NamedTuple):
    coefficients: np.ndarray  # (discriminants, classes, features)
    intercepts: np.ndarray

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.coefficients.mT + self.intercepts[:, None]


class QuadraticDiscriminants(NamedTuple):
    """Student-t log densities on the leading principal components. Outliers stay uncertain."""

    axes: np.ndarray  # (features, rank)
    means: np.ndarray  # (classes, rank)
    inverse_factors: np.ndarray  # (discriminants, classes, rank, rank)

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        deviations = features @ self.axes - self.means[:, None]
        squares = np.stack([((deviations @ w.mT) ** 2).sum(-1).T for w in self.inverse_factors])
        exponent = (self.axes.shape[1] + _DEGREES_OF_FREEDOM) / 2
        log_scales = np.log(get_diagonal(self.inverse_factors)).sum(-1)
        return log_scales[:, None] - exponent * np.log1p(squares / _DEGREES_OF_FREEDOM)


class Discriminants(NamedTuple):
    tangent: LinearDiscriminants
    log_variance: LinearDiscriminants
    quadratic: QuadraticDiscriminants

    def compute_scores(self, features: Features) -> np.ndarray:
        """Log likelihoods up to a term for each row, of shape (discriminants, rows, classes)."""
        scores = (
            self.tangent.compute_scores(features.tangents),
            self.log_variance.compute_scores(features.log_variances),
            self.quadratic.compute_scores(features.tangents),
        )
        return np.concatenate(scores)


def _compute_class_moments(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> _ClassMoments:
    memberships = (labels == np.arange(labels.max() + 1)[:, None]) * weights
    means = memberships @ features / memberships.sum(1, keepdims=True)
    residuals, center = features - means[labels], means.mean(0)
    pooled = fit_principal_components(residuals, weights)
    variances = pooled.variances if pooled.variances.size else np.ones(1)
    typical_variance = (variances**2).sum() / variances.sum()
    return _ClassMoments(center, means - center, residuals, pooled, typical_variance)


def _shrink_entries(means: np.ndarray) -> np.ndarray:
    """One copy of `means` for each of `_SHRINKAGE_POWERS`, along a new first axis."""
    return np.stack([means * abs(means) ** power for power in _SHRINKAGE_POWERS])


def _shrink_eigenvalues(means: np.ndarray, band_count: int, n: int) -> np.ndarray:
    values, vectors = np.linalg.eigh(from_coordinates(means.reshape(len(means), band_count, -1), n))
    shrunk = compose_from_eigenpairs(vectors, _shrink_entries(values))
    return to_coordinates(shrunk).reshape(-1, *means.shape)


def _fit_linear(moments: _ClassMoments, shrunk_means: np.ndarray) -> LinearDiscriminants:
    """Classes often differ in a few sources or channels, and `shrunk_means` suppress the others."""
    squared_norms = np.maximum((shrunk_means**2).sum(-1, keepdims=True), np.finfo(float).tiny)
    means = shrunk_means * ((shrunk_means * moments.means).sum(-1, keepdims=True) / squared_norms)
    ridges = np.multiply(_RIDGES, moments.typical_variance)
    coefficients = np.stack([moments.pooled.solve(means, ridge) for ridge in ridges])
    intercepts = -(coefficients * (moments.center + means / 2)).sum(-1)
    return LinearDiscriminants(np.concatenate(coefficients), np.concatenate(intercepts))


def _fit_quadratic(
    moments: _ClassMoments, labels: np.ndarray, weights: np.ndarray
) -> QuadraticDiscriminants:
    axes = moments.pooled.axes[:, -_MAX_QUADRATIC_RANK:].copy()
    variances = moments.pooled.variances[-_MAX_QUADRATIC_RANK:]
    projected = moments.residuals @ axes
    members = [labels == label for label in range(len(moments.means))]
    own = np.stack(
        [(projected[m].T * weights[m]) @ projected[m] / weights[m].sum() for m in members]
    )
    inverse_factors = []
    for share, ridge in product(_POOLED_SHARES, _QUADRATIC_RIDGES):
        shared = np.diag(share * variances + ridge * moments.typical_variance)
        inverse_factors.append(compute_factor_and_inverse((1 - share) * own + shared)[1])
    means = (moments.center + moments.means) @ axes
    return QuadraticDiscriminants(axes, means, np.stack(inverse_factors))


def fit_discriminants(
    features: Features, labels: np.ndarray, weights: np.ndarray, n: int
) -> Discriminants:
    """Fit to features of `n` x `n` matrices. Every label up to the largest must occur."""
    tangent, log_variance = (_compute_class_moments(part, labels, weights) for part in features)
    band_count = features.log_variances.shape[1] // n
    return Discriminants(
        _fit_linear(tangent, _shrink_eigenvalues(tangent.means, band_count, n)),
        _fit_linear(log_variance, _shrink_entries(log_variance.means)),
        _fit_quadratic(tangent, labels, weights),
    )
