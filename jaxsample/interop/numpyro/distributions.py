"""Both Gaussians as NumPyro distributions over SPD and HPD matrices."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample import spd
from jaxsample._core.extras import import_extra
from jaxsample.spd._inputs import (
    Numbers,
    as_matrices,
    broadcast_batch_shapes,
    check_positive_definite,
    check_sigma,
)
from jaxsample.spd._linalg.coordinates import get_beta
from jaxsample.spd._linalg.covariance import get_batch_shape
from jaxsample.spd._linalg.products import get_diagonal
from jaxsample.spd.wrapped import as_covariance, check_covariance

import_extra("numpyro", "numpyro")

from numpyro.distributions import Distribution, constraints  # noqa: E402
from numpyro.distributions.util import validate_sample  # noqa: E402

from jaxsample.interop.numpyro.supports import (  # noqa: E402
    hermitian_positive_definite,
    symmetric_positive_definite,
)


def _convert_loc(loc: Numbers) -> Array:
    """In the precision of the rest of the model, which is JAX's."""
    loc = as_matrices("loc", loc)
    loc = loc.astype(jax.dtypes.canonicalize_dtype(loc.dtype))
    check_positive_definite("loc", loc)
    return loc


class _MatrixDistribution(Distribution):
    """As NumPyro expects, `log_prob` is against the flat measure on the lower triangle of X.

    The Riemannian volume is 2^(β n(n−1)/4) · det(X)^(−1 − β(n−1)/2) times that measure.
    """

    loc: Array

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:
        is_real = get_beta(self.loc) == 1
        return symmetric_positive_definite if is_real else hermitian_positive_definite

    def _compute_riemannian_log_prob(self, value: Array) -> Array:
        raise NotImplementedError

    @validate_sample
    def log_prob(self, value: Numbers) -> Array:
        value = as_matrices("value", value)
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
        n, beta = self.event_shape[-1], get_beta(self.loc)
        if beta < get_beta(value):
            raise ValueError("The value is complex, so loc must be complex too.")
        log_det = 2 * jnp.log(get_diagonal(jnp.linalg.cholesky(value))).sum(-1)
        log_volume = beta * n * (n - 1) / 4 * np.log(2) - (1 + beta * (n - 1) / 2) * log_det
        density = self._compute_riemannian_log_prob(value)
        return density + jnp.broadcast_to(log_volume, density.shape).astype(density.dtype)


class RiemannianGaussian(_MatrixDistribution):
    """exp(−d²(X, loc) / 2σ²) / Z, for use as a prior, as a likelihood or in a guide.

    Draws are reparameterized in `loc` alone. A guide that learns `sigma` raises an error; use a
    `WrappedGaussian` there.

    Args:
        loc: The mean, of shape `(..., n, n)`, real or complex.
        sigma: σ, which broadcasts with the leading axes of `loc`.
        validate_args: As for NumPyro's own distributions.

    Examples:
        >>> from jaxsample.interop.numpyro import RiemannianGaussian
        >>> prior = RiemannianGaussian(np.eye(2), np.array([0.5, 1.0]))
        >>> prior.batch_shape, prior.event_shape
        ((2,), (2, 2))
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "loc": constraints.dependent(is_discrete=False, event_dim=2),
        "sigma": constraints.positive,
    }
    reparametrized_params: ClassVar[list[str]] = ["loc"]

    def __init__(self, loc: Numbers, sigma: Numbers, *, validate_args: bool | None = None) -> None:
        self.loc = _convert_loc(loc)
        self.sigma = check_sigma(sigma, self.loc.dtype)
        batch_shape = broadcast_batch_shapes(loc=self.loc.shape[:-2], sigma=self.sigma.shape)
        super().__init__(batch_shape, self.loc.shape[-2:], validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return spd.sample_gaussian(key, self.loc, self.sigma, (*sample_shape, *self.batch_shape))

    def _compute_riemannian_log_prob(self, value: Array) -> Array:
        return spd.log_prob(value, self.loc, self.sigma)


class WrappedGaussian(_MatrixDistribution):
    """The distribution of `spd.sample_wrapped`, for use as a prior, as a likelihood or in a guide.

    Draws are reparameterized in both arguments.

    Args:
        loc: The mean, of shape `(..., n, n)`, real or complex.
        cov: The covariance of the tangent coordinates: of shape `(..., D, D)`, one vector of
            variances, or a `spd.LowRank`.
        validate_args: As for NumPyro's own distributions.

    Examples:
        >>> from jaxsample.interop.numpyro import WrappedGaussian
        >>> WrappedGaussian(np.eye(2), np.full(3, 0.1)).event_shape
        (2, 2)
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "loc": constraints.dependent(is_discrete=False, event_dim=2),
        "cov": constraints.dependent(is_discrete=False, event_dim=2),
    }
    reparametrized_params: ClassVar[list[str]] = ["loc", "cov"]

    def __init__(self, loc: Numbers, cov: Numbers, *, validate_args: bool | None = None) -> None:
        self.loc = _convert_loc(loc)
        self.cov = as_covariance(cov, self.loc.shape[-1], self.loc.dtype)
        check_covariance(self.cov, is_definite=True)
        batch_shape = broadcast_batch_shapes(loc=self.loc.shape[:-2], cov=get_batch_shape(self.cov))
        super().__init__(batch_shape, self.loc.shape[-2:], validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return spd.sample_wrapped(key, self.loc, self.cov, (*sample_shape, *self.batch_shape))

    def _compute_riemannian_log_prob(self, value: Array) -> Array:
        return spd.wrapped_log_prob(value, self.loc, self.cov)
