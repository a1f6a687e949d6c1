"""Batched products and sums at full precision, in the forms that XLA runs fastest."""

import math
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core import loops
from jaxsample._core.backend import is_accelerator
from jaxsample.spd._engine.arrays import Tensor, get_namespace, is_numpy, materialize

_SLOW_SIZES = range(4, 8)  # too large for XLA's inline product, and too small for its library
_MAX_UNROLLED_ROWS = 24


def adjoint(x: Tensor) -> Tensor:
    return x.conj().mT


def hermitian_part(x: Tensor) -> Tensor:
    return (x + adjoint(x)) / 2


def squared_modulus(x: Tensor) -> Tensor:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x


def compute_squared_norm(x: Tensor) -> Tensor:
    """Of each matrix of a stack. XLA's library is slow to sum so few entries."""
    if is_numpy(x) or x.shape[-1] >= _SLOW_SIZES.start:
        return squared_modulus(x).sum((1, 2))
    return reduce(jnp.add, squared_modulus(x).reshape(len(x), x.shape[-1] ** 2).T)


def get_diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1).real


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        # NumPy's loop for strided operands is several times slower than a copy and BLAS.
        return np.ascontiguousarray(a) @ np.ascontiguousarray(b) if a.ndim > 2 else a @ b
    if jnp.iscomplexobj(a) and jnp.iscomplexobj(b):
        # XLA's real products are fast enough to win even four against one.
        p, q, r, s = a.real, a.imag, b.real, b.imag
        return lax.complex(matmul(p, r) - matmul(q, s), matmul(p, s) + matmul(q, r))
    is_tiny = (
        a.shape[-2:] == b.shape[-2:] and a.shape[-1] < _SLOW_SIZES.start and not is_accelerator()
    )
    if a.ndim > 2 and 2 <= b.ndim <= a.ndim and math.prod(b.shape[:-2]) == 1 and not is_tiny:
        # One tall product beats many small ones.
        tall = matmul(a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]))
        return tall.reshape(*a.shape[:-1], b.shape[-1])
    if is_tiny:
        a, b = jnp.broadcast_arrays(a, b)
    if a.ndim == b.ndim > 2 and a.shape[-1] in _SLOW_SIZES and not is_accelerator():
        return reduce(jnp.add, (a[..., k, None] * b[..., None, k, :] for k in range(a.shape[-1])))
    return jnp.matmul(*_promote_ranks(a, b), precision="highest")


def _promote_ranks(*arrays: Tensor) -> list[Tensor]:
    rank = max(x.ndim for x in arrays)
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) for x in arrays]


def hermitian_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product that is known to be Hermitian. It comes out so to the last bit."""
    if is_numpy(a, b) or not jnp.iscomplexobj(a):
        return hermitian_part(matmul(a, b))
    # The real part is symmetric and the imaginary part is skew, so their sum holds both.
    z = matmul(a.real + a.imag, b.real) + matmul(a.real - a.imag, b.imag)
    return lax.complex((z + z.mT) / 2, (z - z.mT) / 2)


def apply_congruence(a: Tensor, x: Tensor) -> Tensor:
    """A X Aᴴ for Hermitian X. With A on the right twice, a single A makes two large products."""
    return matmul(materialize(adjoint(matmul(x, adjoint(a)))), adjoint(a))


def compose_from_eigenpairs(vectors: Tensor, values: Tensor) -> Tensor:
    """V diag(values) Vᴴ, to rounding."""
    return matmul(
        vectors * values[..., None, :].astype(vectors.dtype), materialize(adjoint(vectors))
    )


def multiply_rows_by_matrices(vectors: Tensor, matrices: Tensor) -> Tensor:
    """v M for leading axes that broadcast. The vectors that share an M make one product."""
    xp, batch_shape = (
        get_namespace(vectors, matrices),
        np.broadcast_shapes(vectors.shape[:-1], matrices.shape[:-2]),
    )
    own = (1,) * (len(batch_shape) + 2 - matrices.ndim) + matrices.shape[:-2]
    order = sorted(range(len(batch_shape)), key=lambda axis: own[axis] == 1)
    rows = xp.broadcast_to(vectors, (*batch_shape, vectors.shape[-1])).transpose(*order, -1)
    count, shared = (
        math.prod(own),
        math.prod(s for s, o in zip(batch_shape, own, strict=True) if o == 1),
    )
    out = matmul(
        rows.reshape(count, shared, rows.shape[-1]), matrices.reshape(count, *matrices.shape[-2:])
    )
    return out.reshape(*rows.shape[:-1], out.shape[-1]).transpose(*np.argsort(order), -1)


# Unrolled, a short reduction over the first axis fuses with its neighbors and vectorizes.
def sum_rows(x: Array) -> Array:
    if len(x) <= _MAX_UNROLLED_ROWS:
        return reduce(jnp.add, x)
    return jnp.tensordot(jnp.ones(len(x), x.dtype), x, 1, precision="highest")


def max_rows(x: Tensor) -> Tensor:
    return reduce(get_namespace(x).maximum, x) if len(x) <= _MAX_UNROLLED_ROWS else x.max(0)


def combine_rows(x: Array, weights: Array) -> Array:
    """Σₖ x[k] · weights[k], for shapes (k, n, lanes) and (k, lanes)."""
    return materialize(reduce(jnp.add, map(jnp.multiply, x, weights[:, None], strict=True)))


def reflect_rows(rows: Array, reflectors: Array) -> Array:
    """Mix the first axis of `rows`, of shape (n, n, lanes), by each reflector in turn."""

    def reflect(rows: Array, v: Array) -> tuple[Array, None]:
        return rows - combine_rows(rows, v)[None] * v[:, None].conj(), None

    return lax.scan(reflect, loops.cast_varying_like(rows, reflectors), reflectors)[0]
