"""The matrix exponential by products alone, so that it has derivatives of every order."""

import itertools
import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample.spd._linalg.products import (
    adjoint,
    hermitian_matmul,
    hermitian_part,
    matmul,
    squared_modulus,
)

_TAYLOR_RADIUS = 1.0  # within it, 12 terms reach float32's rounding and 20 reach float64's


# With the tangent on the left of every product, the reverse derivative has only fast products too.
@jax.custom_jvp
def _multiply_commuting(a: Array, b: Array) -> Array:
    """Of two polynomials in one Hermitian matrix."""
    return matmul(a, b)


@_multiply_commuting.defjvp
def _compute_product_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    return _multiply_commuting(a, b), hermitian_part(matmul(da, b) + matmul(db, a))


@jax.custom_jvp
def compute_gram(a: Array) -> Array:
    """Aᴴ A, Hermitian to the last bit."""
    return hermitian_matmul(_materialize_adjoint(a), a)


compute_gram.defjvp(
    lambda a, da: (compute_gram(*a), 2 * hermitian_part(matmul(adjoint(da[0]), a[0])))
)


@jax.custom_jvp
def _square_matrices(a: Array) -> Array:
    return matmul(a, a)


_square_matrices.defjvp(
    lambda a, da: (_square_matrices(*a), 2 * hermitian_part(matmul(da[0], a[0])))
)


def _materialize_adjoint(t: Array) -> Array:
    """XLA cannot fuse through this. Unlike `materialize`, it covers the reverse derivative too."""
    return lax.cond(lax.optimization_barrier(jnp.asarray(True)), adjoint, jnp.zeros_like, t)


def compute_exponential(t: Array) -> tuple[Array, Array]:
    """exp(T) of a Hermitian stack by Taylor's series and squaring, and a bound on each |T|."""
    is_double, limit = jnp.finfo(t.dtype).bits == 64, jnp.finfo(t.dtype).maxexp
    t = _materialize_adjoint(t)
    square = _square_matrices(t)
    powers = [jnp.eye(t.shape[-1], dtype=t.dtype)[None], t, square, _multiply_commuting(square, t)]
    fourth = _square_matrices(square)
    bound = squared_modulus(lax.stop_gradient(fourth)).sum((1, 2)) ** (1 / 8)
    # One matrix that is out of range must not reduce the accuracy of the others.
    largest = jnp.where(bound < limit, bound, 0).max(initial=0)
    halvings = jnp.ceil(jnp.log2(largest / _TAYLOR_RADIUS)).clip(0)

    def sum_terms(first: int) -> Array:
        scales = (2 ** (-halvings * k) / float(math.factorial(k)) for k in itertools.count(first))
        return reduce(
            jnp.add, (p * s.astype(t.dtype) for p, s in zip(powers, scales, strict=False))
        )

    series = sum_terms(16 if is_double else 8)
    for first in (12, 8, 4, 0) if is_double else (4, 0):
        series = sum_terms(first) + _multiply_commuting(fourth, series)
    series = jnp.where((bound < limit)[:, None, None], series, jnp.nan)

    def square_if_needed(x: Array, index: Array) -> tuple[Array, None]:
        return lax.cond(index < halvings, _square_matrices, lambda x: x, x), None

    return lax.scan(square_if_needed, series, jnp.arange(math.log2(limit), dtype=halvings.dtype))[
        0
    ], bound
