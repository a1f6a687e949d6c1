"""Full and low-rank covariances of tangent coordinates, and their normal distributions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.spd._engine.arrays import Tensor, get_namespace, map_lapack
from jaxsample.spd._linalg.cholesky import (
    compute_factor_and_inverse,
    factorize_matrices,
    is_hermitian,
)
from jaxsample.spd._linalg.products import get_diagonal, matmul, multiply_rows_by_matrices

NEGATIVE_TOLERANCE = 1e-5  # of a covariance's largest eigenvalue


class LowRank(NamedTuple):
    """The covariance diag(diagonal) + factor @ factorᵀ, which is never formed.

    Args:
        diagonal: Positive variances, of shape `(..., D)`.
        factor: Of shape `(..., D, rank)`, or None for a diagonal covariance.

    Examples:
        >>> cov = js.spd.LowRank(np.full(3, 0.1), np.ones((3, 1)))
        >>> js.spd.wrapped_log_prob(np.eye(2), np.eye(2), cov).shape
        ()
    """

    diagonal: Tensor
    factor: Tensor = None


type Covariance = Tensor | LowRank


class Precision(NamedTuple):
    """What a density needs of a covariance. Fields that its form does not use are None."""

    whitener: Tensor | None  # L⁻ᵀ, of a full covariance
    scale: Tensor | None  # of the coordinates, to unit diagonal part
    factor: Tensor | None  # after that scaling
    scores: Tensor | None  # the map from a scaled vector to its factors' most likely values
    log_det: Tensor


def get_batch_shape(cov: Covariance) -> tuple[int, ...]:
    return cov.diagonal.shape[:-1] if isinstance(cov, LowRank) else cov.shape[:-2]


def get_dimension(cov: Covariance) -> int:
    return (cov.diagonal if isinstance(cov, LowRank) else cov).shape[-1]


def compute_total_variance(cov: Covariance) -> Tensor:
    if not isinstance(cov, LowRank):
        return get_diagonal(cov).sum(-1)
    return cov.diagonal.sum(-1) + (0 if cov.factor is None else (cov.factor**2).sum((-2, -1)))


def _scale_coordinates(t: Tensor, scale: Tensor) -> Tensor:
    t, scale = get_namespace(t, scale).broadcast_arrays(t, scale)
    return t * scale


def compute_precision(cov: Covariance) -> Precision:
    """It is NaN unless the covariance is positive definite."""
    if not isinstance(cov, LowRank):
        factors = factorize_matrices(cov)
        return Precision(factors.inverse.mT, None, None, None, factors.log_det)
    xp, scale = get_namespace(cov.diagonal), cov.diagonal**-0.5
    log_det = xp.log(cov.diagonal).sum(-1)
    if cov.factor is None:
        return Precision(None, scale, None, None, log_det)
    factor, rank = cov.factor * scale[..., None], cov.factor.shape[-1]
    gram = matmul(factor.mT, factor)
    gram = gram.reshape(-1, rank, rank) + xp.eye(rank, dtype=gram.dtype)[None]
    root, inverse = (
        x.reshape(*log_det.shape, rank, rank) for x in compute_factor_and_inverse(gram)
    )
    scores = matmul(factor, matmul(inverse.mT, inverse))
    return Precision(None, scale, factor, scores, log_det + 2 * xp.log(get_diagonal(root)).sum(-1))


def compute_normal_log_density(t: Tensor, precision: Precision) -> Tensor:
    """log N(t; 0, cov), for leading axes that broadcast."""
    if precision.whitener is not None:
        square = (multiply_rows_by_matrices(t, precision.whitener) ** 2).sum(-1)
    elif precision.factor is None:
        square = (_scale_coordinates(t, precision.scale) ** 2).sum(-1)
    else:  # Woodbury's identity, in a form that does not cancel
        scores = multiply_rows_by_matrices(
            scaled := _scale_coordinates(t, precision.scale), precision.scores
        )
        residual = scaled - multiply_rows_by_matrices(scores, precision.factor.mT)
        square = (residual**2).sum(-1) + (scores**2).sum(-1)
    log_det = get_namespace(square).broadcast_to(precision.log_det, square.shape)
    return -(square + log_det + t.shape[-1] * float(np.log(2 * np.pi))) / 2


def _compute_cholesky(cov: Array) -> Array:
    keep = jnp.where(is_hermitian(cov), 1, jnp.nan).astype(cov.dtype)
    return map_lapack(jnp.linalg.cholesky, cov) * keep[:, None, None]


@jax.custom_jvp
def _factorize_semidefinite(cov: Array) -> Array:
    """Cholesky's is many times faster to find, but a singular covariance has none."""

    def factorize_singular() -> Array:
        values, vectors = map_lapack(jnp.linalg.eigh, cov)
        is_valid = is_hermitian(cov) & (values[:, 0] >= -NEGATIVE_TOLERANCE * values[:, -1])
        roots = jnp.where(is_valid[:, None], jnp.sqrt(jnp.maximum(values, 0)), jnp.nan)
        return jnp.where(is_found[:, None, None], factor, vectors * roots[:, None])

    factor = _compute_cholesky(cov)
    is_found = jnp.isfinite(factor[:, -1, -1])
    return lax.cond(is_found.all(), lambda: factor, factorize_singular)


_factorize_semidefinite.defjvp(
    lambda cov, change: (_factorize_semidefinite(*cov), jax.jvp(_compute_cholesky, cov, change)[1])
)


def get_noise_size(cov: Covariance) -> int:
    has_factor = isinstance(cov, LowRank) and cov.factor is not None
    return get_dimension(cov) + (cov.factor.shape[-1] if has_factor else 0)


def correlate_noise(z: Array, cov: Covariance) -> Array:
    """Turn `get_noise_size(cov)` standard normals into a vector with this covariance."""
    size = get_dimension(cov)
    if not isinstance(cov, LowRank):
        return multiply_rows_by_matrices(
            z, _factorize_semidefinite(cov.reshape(-1, size, size)).reshape(cov.shape).mT
        )
    t = _scale_coordinates(z[..., :size], jnp.sqrt(cov.diagonal))
    return t if cov.factor is None else t + multiply_rows_by_matrices(z[..., size:], cov.factor.mT)
