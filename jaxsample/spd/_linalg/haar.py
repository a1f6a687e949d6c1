"""Haar-distributed eigenvectors as a product of Householder reflections (Stewart, 1980).

The product is Haar up to a phase for each column, which U diag(λ) Uᴴ does not see.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsample._core.loops import align_size, cast_varying_like, materialize_tree
from jaxsample._core.math import compute_sine_and_cosine
from jaxsample._core.random import sample_normal, sample_uniform_pairs
from jaxsample.spd._linalg.products import matmul, reflect_rows, squared_modulus, sum_rows

_MAX_ELEMENTWISE = 24
MIN_LARGE_SIZE = 200
_LARGE_STAGES = 3


def is_small(n: int) -> bool:
    """Whether arithmetic across lanes beats matrix products.

    If so, n vectors for each lane have shape (vector, n, lanes), and otherwise (lanes, n, vector).
    """
    return n <= _MAX_ELEMENTWISE


def _sample_reflectors(seeds: Array, n: int, dtype: DTypeLike) -> Array:
    """Vectors v of shape (n − 1, n, lanes). I − v[k] v[k]ᴴ takes axis k to a uniform direction."""
    k, column = np.arange(n - 1, dtype=np.int32), np.arange(n, dtype=np.int32)
    count, heads = n * (n + 1) // 2 - 1, k * n - k * (k - 1) // 2
    if n < MIN_LARGE_SIZE:
        normals = sample_normal(seeds, count, dtype)
    else:  # the one lane's entries must fill the vector unit
        normals = sample_normal(seeds[0], 2 * align_size(count // 2 + 1), dtype)[:, None]
    # As a constant, a large index table would take seconds to compile.
    ahead = (np if is_small(n) else jnp).asarray(column)[None] - k[:, None]
    x = materialize_tree(jnp.where(ahead[..., None] >= 0, normals[heads[:, None] + ahead], 0))
    squares = squared_modulus(x)
    norm = jnp.sqrt(sum_rows(squares.swapaxes(0, 1)) if n < MIN_LARGE_SIZE else squares.sum(1))
    head = jnp.sqrt(squared_modulus(normals[heads]))
    scale = lax.rsqrt(norm * (norm + head))
    head_scale, scale = materialize_tree((scale * (1 + norm / head), scale))
    is_head = ahead[..., None] == 0
    return materialize_tree(
        x * jnp.where(is_head, head_scale[:, None], scale[:, None]).astype(dtype)
    )


def _rotate_pair(seeds: Array, columns: Array) -> Array:
    """Up to its phase, the first column is an angle, or a phase and a uniform squared modulus."""
    pair = materialize_tree(sample_uniform_pairs(seeds, 1, columns.real.dtype))
    sine, cosine = compute_sine_and_cosine(jnp.pi * (pair.real - 0.5))
    if jnp.iscomplexobj(columns):
        a = jnp.sqrt(pair.imag).astype(columns.dtype)
        b = lax.complex(cosine, sine) ** 2 * jnp.sqrt(1 - pair.imag)
    else:
        a, b = cosine, sine
    a, b = materialize_tree((a, b))
    first, second = columns
    return jnp.stack([first * a + second * b, second * a.conj() - first * b.conj()])


def _reflect_panel(matrix: Array, v: Array) -> tuple[Array, None]:
    """By the compact WY form, I − Vᵀ (I + N)⁻¹ V. Materialized layouts keep the products fast."""
    rows, columns = materialize_tree((v.transpose(2, 0, 1), v.transpose(2, 1, 0)))
    # N is nilpotent, so its inverse is (I − N)(I + N²)(I + N⁴)..., which needs no LAPACK call.
    power = materialize_tree(-jnp.triu(matmul(rows, columns), 1))
    inverse = jnp.eye(len(v), dtype=v.dtype)[None] + power
    for _ in range(len(v).bit_length() - 2):
        power = matmul(power, power)
        inverse += matmul(inverse, power)
    return matrix - matmul(matmul(matrix, columns), matmul(inverse, rows)), None


def _get_panel_size(n: int) -> int:
    return 16 if n < MIN_LARGE_SIZE else 32 if n < 512 else 64


def _reflect_in_panels(v: Array, matrix: Array) -> Array:
    size = _get_panel_size(matrix.shape[1])
    panels = jnp.pad(v, [(0, -len(v) % size), (0, 0), (0, 0)]).reshape(-1, size, *v.shape[1:])
    start = jnp.broadcast_to(matrix, (v.shape[-1], *matrix.shape[1:]))
    return lax.scan(_reflect_panel, cast_varying_like(start, v), panels)[0]


def _rotate_large(v: Array, factor: Array) -> Array:
    _, n, lanes = v.shape
    if jnp.iscomplexobj(v):
        # One complex reflection is two real ones, along v and iv, in twice the dimension.
        parts = jnp.concatenate([v.real, v.imag, -v.imag, v.real], 1).reshape(-1, 2 * n, lanes)
        both = _reflect_in_panels(parts, jnp.concatenate([factor.real, factor.imag], -1))
        return lax.complex(both[..., :n], both[..., n:])
    # Reflection k leaves the first k columns alone, so each stage finalizes some.
    count = (
        n
        if n < MIN_LARGE_SIZE
        else -(-n // (_LARGE_STAGES * _get_panel_size(n))) * _get_panel_size(n)
    )
    done: list[Array] = []
    for first in range(0, n - 1, count):
        factor = _reflect_in_panels(v[first : first + count, first:], factor)
        done, factor = [*done, factor[..., :count]], factor[..., count:]
    return jnp.concatenate([*done, factor], -1)


def apply_haar_rotation(seeds: Array, factor: Array) -> Array:
    """The columns of factor · U, for a `factor` of shape (lanes or 1, n, n)."""
    n = factor.shape[-1]
    if n >= MIN_LARGE_SIZE:  # with one lane at a time, the entries fill the vector unit
        each = lax.map(lambda seed: _sample_reflectors(seed[None], n, factor.dtype)[..., 0], seeds)
        return _rotate_large(each.transpose(1, 2, 0), factor)
    if not is_small(n):
        return _rotate_large(_sample_reflectors(seeds, n, factor.dtype), factor)
    columns = jnp.broadcast_to(factor.T, (n, n, len(seeds)))
    if n > 2:
        return reflect_rows(columns, _sample_reflectors(seeds, n, factor.dtype))
    return _rotate_pair(seeds, columns) if n == 2 else columns


def convert_to_matrix_layout(vectors: Array) -> Array:
    return vectors.T if is_small(vectors.shape[1]) else vectors
