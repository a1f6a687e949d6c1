"""The supports of the matrix distributions, and their maps from real vectors."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import constraints, transforms

from jaxsample.spd._linalg.cholesky import factorize_matrices
from jaxsample.spd._linalg.products import adjoint, get_diagonal, hermitian_matmul


class _HermitianPositiveDefinite(constraints.ParameterFreeConstraint):
    event_dim = 2

    def __call__(self, x: Array) -> Array:
        return jnp.isfinite(factorize_matrices(lax.stop_gradient(jnp.asarray(x))).condition)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(
            jnp.eye(prototype.shape[-1], dtype=prototype.dtype), prototype.shape
        )


class _SymmetricPositiveDefinite(constraints.ParameterFreeConstraint):
    """NumPyro's `positive_definite`, under a type that has another bijection."""

    event_dim = 2

    def __call__(self, x: Array) -> Array:
        return constraints.positive_definite(x)

    def feasible_like(self, prototype: Array) -> Array:
        return constraints.positive_definite.feasible_like(prototype)


hermitian_positive_definite = _HermitianPositiveDefinite()
symmetric_positive_definite = _SymmetricPositiveDefinite()


class _FromCholesky(transforms.ParameterFreeTransform):
    """X = L Lᴴ, from n² reals laid out as a square.

    Its diagonal is log L's, and the real and imaginary parts of the rest lie below and above.
    """

    domain = constraints.real_vector
    codomain = hermitian_positive_definite

    def __call__(self, x: Array) -> Array:
        square = x.reshape(self.forward_shape(x.shape))
        is_diagonal = np.eye(square.shape[-1], dtype=bool)
        real = jnp.tril(square, -1) + is_diagonal * jnp.exp(get_diagonal(square))[..., None]
        factor = lax.complex(real, jnp.tril(square.mT, -1))
        return hermitian_matmul(factor, adjoint(factor))

    def _inverse(self, y: Array) -> Array:
        factor = jnp.linalg.cholesky(y)
        logs = np.eye(y.shape[-1], dtype=bool) * jnp.log(get_diagonal(factor))[..., None]
        square = jnp.tril(factor.real, -1) + logs + jnp.triu(factor.imag.mT, 1)
        return square.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        n = y.shape[-1]
        return n * math.log(2) + (x[..., :: n + 1] * 2 * np.arange(n, 0, -1)).sum(-1)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:-1], math.isqrt(shape[-1]), math.isqrt(shape[-1])

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:-2], shape[-1] ** 2


class _ScaleRows(transforms.ParameterFreeTransform):
    """Multiplies each row of a Cholesky factor, given as a vector, by its diagonal entry.

    Off-diagonal coordinates are then free of units, and a change of units only shifts the others.
    """

    domain = codomain = constraints.real_vector

    def _locate_diagonals(self, size: int) -> np.ndarray:
        """For each entry, the index of the logarithm of its row's diagonal entry."""
        raise NotImplementedError

    def _get_log_scales(self, x: Array) -> Array:
        diagonals = self._locate_diagonals(x.shape[-1])
        return jnp.where(diagonals == np.arange(len(diagonals)), 0, x[..., diagonals])

    def __call__(self, x: Array) -> Array:
        return x * jnp.exp(self._get_log_scales(x))

    def _inverse(self, y: Array) -> Array:
        return y * jnp.exp(-self._get_log_scales(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return self._get_log_scales(x).sum(-1)


class _ScaleRealRows(_ScaleRows):
    def _locate_diagonals(self, size: int) -> np.ndarray:
        n = math.isqrt(2 * size)
        return size - n + np.r_[np.tril_indices(n, -1)[0], np.arange(n)]


class _ScaleComplexRows(_ScaleRows):
    def _locate_diagonals(self, size: int) -> np.ndarray:
        n = math.isqrt(size)
        return (n + 1) * np.indices((n, n)).max(0).ravel()


def has_row_scaling(bijection: transforms.Transform) -> bool:
    return isinstance(getattr(bijection, "parts", [None])[0], _ScaleRows)


transforms.biject_to.register(
    _HermitianPositiveDefinite,
    lambda _: transforms.ComposeTransform([_ScaleComplexRows(), _FromCholesky()]),
)
transforms.biject_to.register(
    _SymmetricPositiveDefinite,
    lambda _: transforms.ComposeTransform(
        [_ScaleRealRows(), transforms.biject_to(constraints.positive_definite)]
    ),
)
