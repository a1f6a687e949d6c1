"""Build dense matrices from factors, and make sure that rounding left them positive definite."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.loops import (
    cast_varying_like,
    compute_block_size,
    materialize_tree,
    scale_for_backend,
)
from jaxsample.spd._engine.arrays import Tensor, get_namespace, is_numpy, map_lapack
from jaxsample.spd._engine.blocks import is_lane_vectorizable, map_matrices, map_rows
from jaxsample.spd._linalg.cholesky import compute_factor_and_inverse, factorize_stack
from jaxsample.spd._linalg.coordinates import from_coordinates
from jaxsample.spd._linalg.exponential import compute_exponential, compute_gram
from jaxsample.spd._linalg.haar import MIN_LARGE_SIZE, is_small
from jaxsample.spd._linalg.products import adjoint, get_diagonal, hermitian_matmul, matmul, max_rows
from jaxsample.spd._linalg.roots import symmetrize_factors

_BLOCK_ENTRIES, _LARGE_BLOCK_ENTRIES = 2**17, 2**20
_MAX_CACHED_BYTES = 2**20
_MAX_HOST_MEANS = 256
_NOISE_MARGIN = 20  # rounding then adds well under 1% to E[d²]


class FactoredMean(NamedTuple):
    """Means, and the range of draws around them that their dtype can represent."""

    factor: Tensor
    max_width: Tensor  # of max r − min r, beyond which a draw needs checking
    max_size: Tensor  # of |r|, likewise
    min_distance: Tensor  # below this root mean square, rounding changes the distribution

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.max_width.shape


def compute_matrix_block_size(total: int, n: int) -> int:
    if n >= MIN_LARGE_SIZE:
        largest = max(_LARGE_BLOCK_ENTRIES, scale_for_backend(_BLOCK_ENTRIES)) // n**2
        return -(-total // -(-total // largest))
    size = compute_block_size(total, max(16, _BLOCK_ENTRIES // n**2))
    # Transposing a block whose rows are a large power of two apart thrashes the cache.
    return size if size % 128 else min(total, size + 16)


def factorize_mean_block(mean: Tensor, dtype: np.dtype, is_symmetric: bool) -> FactoredMean:
    """X ⪰ e^(min r) M and diag X ≤ e^(max r) diag M bound the correlation matrix of a draw."""
    xp, limits, factors = get_namespace(mean), np.finfo(dtype), factorize_stack(mean, dtype)
    noise = limits.eps * factors.condition
    scales = max_rows(abs(xp.log(get_diagonal(mean))).T).astype(limits.dtype)
    return FactoredMean(
        (symmetrize_factors(factors) if is_symmetric else factors).factor,
        -xp.log(8 * noise),
        np.log(limits.eps / limits.tiny) - scales,
        _NOISE_MARGIN * noise,
    )


def factorize_mean(
    mean: Tensor, dtype: np.dtype | None = None, is_symmetric: bool = False
) -> FactoredMean:
    """With M^½ for its factor if `is_symmetric`, and otherwise Cholesky's. NaN if not valid."""
    if isinstance(mean, FactoredMean):
        return mean
    return map_matrices(
        factorize_mean_block, mean, dtype=dtype or mean.dtype, is_symmetric=is_symmetric
    )


def _factorize_valid_mean(mean: np.ndarray, dtype: np.dtype, is_symmetric: bool) -> FactoredMean:
    with np.errstate(all="ignore"):
        factored_mean = factorize_mean(mean, dtype, is_symmetric)
    if not np.isfinite(factored_mean.factor).all():
        raise np.linalg.LinAlgError
    return factored_mean


@lru_cache(maxsize=16)
def _factorize_cached_mean(
    entries: bytes, own: np.dtype, shape: tuple[int, ...], *options: Tensor
) -> FactoredMean:
    return _factorize_valid_mean(np.frombuffer(entries, own).reshape(shape), *options)


def prepare_mean(
    mean: Tensor, dtype: np.dtype, is_symmetric: bool = False
) -> Tensor | FactoredMean:
    """Factor a few concrete means on the host, which leaves XLA a dozen fewer kernels to build.

    Small ones are cached, because in a loop of small calls this would cost more than the draws.
    """
    if not is_numpy(mean) or not 0 < mean.size // mean.shape[-1] ** 2 < _MAX_HOST_MEANS:
        return mean
    if mean.nbytes > _MAX_CACHED_BYTES:
        return _factorize_valid_mean(mean, dtype, is_symmetric)
    return _factorize_cached_mean(mean.tobytes(), mean.dtype, mean.shape, dtype, is_symmetric)


def compute_weighted_gram(vectors: Array, r: Array) -> Array:
    """V diag(eʳ) Vᴴ, Hermitian to the last bit."""
    if not is_small(r.shape[1]):
        scaled = vectors * materialize_tree(jnp.exp(r))[:, None].astype(vectors.dtype)
        return hermitian_matmul(scaled, materialize_tree(adjoint(vectors)))
    roots = jnp.exp(r.T / 2).astype(vectors.dtype)
    columns = materialize_tree(vectors * materialize_tree(roots)[:, None])
    first, *rest = (column[:, None] * column[None].conj() for column in columns)
    x = materialize_tree(sum(rest, first)).transpose(2, 0, 1)
    return (x + adjoint(x)) / 2


def is_definite_after_rounding(
    x: Array, low: Array, high: Array, factored_mean: FactoredMean
) -> Array:
    """False for each matrix whose smallest eigenvalue is below the rounding error.

    `low` and `high` bound each matrix's log-eigenvalues.
    """

    def is_definite(x: Array) -> Array:
        shrink = 2 * jnp.finfo(x.dtype).eps * jnp.eye(x.shape[-1], dtype=x.dtype)
        # An overflow turns to NaN here, and any NaN reaches the last pivot.
        x = x - x * shrink[None]
        if is_lane_vectorizable(x):
            factor = compute_factor_and_inverse(x)[0]
        else:
            factor = map_lapack(partial(lax.linalg.cholesky, symmetrize_input=False), x)
        return jnp.isfinite(factor[:, -1, -1])

    is_safe = (high - low < factored_mean.max_width) & (
        jnp.maximum(high, -low) < factored_mean.max_size
    )
    return lax.cond(
        is_safe.all(), lambda x: cast_varying_like(is_safe, x), is_definite, lax.stop_gradient(x)
    )


@jax.checkpoint  # a block's powers are cheaper to compute again than to keep
def _compute_block_exp_map(t: Array, factored_mean: FactoredMean) -> Array:
    root = factored_mean.factor
    half, bound = compute_exponential(from_coordinates(t / 2, root.shape[-1]).astype(root.dtype))
    x = compute_gram(matmul(half, adjoint(root)))
    is_kept = is_definite_after_rounding(x, -2 * bound, 2 * bound, factored_mean)
    return x * jnp.where(is_kept, 1, jnp.nan).astype(x.dtype)[:, None, None]


def compute_exp_map(t: Array, factored_mean: FactoredMean) -> Array:
    """M^½ expm(T) M^½ with broadcasting, and NaN where the dtype cannot represent it."""
    n = factored_mean.factor.shape[-1]
    return map_rows(
        _compute_block_exp_map, n, (t, t.shape[:-1]), (factored_mean, factored_mean.batch_shape)
    )


def count_nan_matrices(x: Tensor) -> Tensor:
    corner = x[..., 0, 0]
    return (corner != corner).sum()
