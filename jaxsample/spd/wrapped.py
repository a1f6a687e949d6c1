"""The wrapped Gaussian: a normal tangent vector, mapped to the manifold at the mean."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.checks import check_key, check_shape, is_traced
from jaxsample._core.loops import map_blocks, materialize_tree
from jaxsample._core.random import convert_key_to_seed, offset_seed, sample_normal
from jaxsample.spd._engine.arrays import Tensor, get_namespace
from jaxsample.spd._engine.dispatch import convert_output, dispatch_call, run_compiled
from jaxsample.spd._inputs import (
    Numbers,
    as_matrices,
    as_reals,
    broadcast_batch_shapes,
    canonicalize_precision,
    check_finite,
    check_hermitian,
    check_output_size,
    check_pair,
    check_positive_definite,
    check_resolution,
    compute_and_validate,
    get_real_dtype,
    match_field,
    raise_for_indefinite,
    translate_linalg_errors,
)
from jaxsample.spd._linalg import covariance
from jaxsample.spd._linalg.cholesky import is_hermitian
from jaxsample.spd._linalg.coordinates import count_coordinates, get_beta
from jaxsample.spd._linalg.covariance import Covariance, LowRank
from jaxsample.spd._linalg.dense import (
    FactoredMean,
    compute_exp_map,
    compute_matrix_block_size,
    count_nan_matrices,
    factorize_mean,
    prepare_mean,
)
from jaxsample.spd._linalg.logarithm import compute_tangents
from jaxsample.spd._linalg.products import get_diagonal
from jaxsample.spd._linalg.whitening import compute_whitening
from jaxsample.spd._spectrum.draws import Shape

_VARIANCES_HINT = "For a batch of variances of shape (batch, D), pass spd.LowRank(variances)."


def as_covariance(cov: Numbers, n: int, dtype: np.dtype, name: str = "cov") -> Covariance:
    """Check the shape of `cov`. `check_covariance` checks its values, which is expensive."""
    size, real = count_coordinates(n, get_beta(np.empty(0, dtype))), get_real_dtype(dtype)
    if not isinstance(cov, LowRank) and (cov := as_reals(name, cov)).ndim == 0:
        cov = get_namespace(cov).broadcast_to(cov, (size,))
    if not isinstance(cov, LowRank) and cov.ndim != 1:
        if cov.shape[-2:] != (size, size):
            raise ValueError(
                f"{name} must have shape {(size, size)} for {dtype} matrices of shape {(n, n)}, or "
                f"be a scalar, a vector of {size} variances or a LowRank, got shape {cov.shape}. "
                + _VARIANCES_HINT
            )
        return cov if cov.dtype == real else cov.astype(real)
    parts = cov if isinstance(cov, LowRank) else LowRank(cov)
    diagonal = as_reals(name, parts.diagonal).astype(real)
    factor: Tensor = None if parts.factor is None else as_reals(name, parts.factor).astype(real)
    if diagonal.shape[-1:] != (size,) or (factor is not None and factor.shape[-2:-1] != (size,)):
        raise ValueError(
            f"{name} must have a diagonal of shape (..., {size}) and a factor of shape "
            f"(..., {size}, rank) for {dtype} matrices of shape {(n, n)}, got "
            f"{np.shape(diagonal)} and {np.shape(factor)}."
        )
    if factor is None or not factor.shape[-1]:
        return LowRank(diagonal)
    batch_shape = broadcast_batch_shapes(diagonal=diagonal.shape[:-1], factor=factor.shape[:-2])
    return LowRank(
        get_namespace(diagonal).broadcast_to(diagonal, (*batch_shape, size)),
        get_namespace(factor).broadcast_to(factor, (*batch_shape, *factor.shape[-2:])),
    )


def check_covariance(cov: Covariance, *, is_definite: bool, name: str = "cov") -> None:
    """Check concrete values. A density needs a definite covariance, and a draw does not."""
    for part in jax.tree.leaves(cov):
        check_finite(name, part)
    if isinstance(cov, LowRank) and not is_traced(cov.diagonal):
        minimum = np.min(cov.diagonal, initial=1)
        if minimum < 0 or (is_definite and minimum == 0):
            raise ValueError(f"{name} must have a positive diagonal, but it holds {minimum:.3g}.")
    elif is_traced(cov):
        return
    elif np.min(cov, initial=1) > 0 and not is_hermitian(np.asarray(cov)).all():
        raise ValueError(
            f"{name} must be symmetric, since its shape is {np.shape(cov)}. {_VARIANCES_HINT}"
        )
    elif is_definite:
        check_positive_definite(name, cov)
    else:
        check_hermitian(name, full := np.asarray(cov))
        values = np.linalg.eigvalsh(full)
        if (values[..., 0] < -covariance.NEGATIVE_TOLERANCE * values[..., -1]).any():
            raise ValueError(
                f"{name} must be positive semi-definite, but has the eigenvalue {values.min():.3g}."
            )


def _reject_variance_table(cov: Covariance) -> Covariance:
    """D rows of D constant variances are also a symmetric matrix, positive and of rank one."""
    if isinstance(cov, LowRank) or cov.shape[-1] == 1:
        return cov
    values = cov if is_traced(cov) else np.asarray(cov)
    xp, variances = get_namespace(values), get_diagonal(values)
    rank_one = xp.sqrt(abs(variances[..., None] * variances[..., None, :]))
    tolerance = 8 * np.finfo(cov.dtype).eps * rank_one
    is_ambiguous = (abs(values - rank_one) < tolerance).all((-2, -1), keepdims=True)
    if is_traced(cov):
        return cov * xp.where(is_ambiguous, np.nan, 1).astype(cov.dtype)
    if is_ambiguous.any():
        raise ValueError(
            f"cov of shape {cov.shape} is read as a full covariance, which is singular, of rank 1. "
            f"{_VARIANCES_HINT} For a rank-1 covariance, pass spd.LowRank(zeros, factor)."
        )
    return cov


def sample_standard_noise(key: Array, cov: Covariance, shape: tuple[int, ...]) -> Array:
    """The normals that `correlate_noise` takes, from a stream for each draw."""
    total, width, seed = (
        max(1, math.prod(shape)),
        covariance.get_noise_size(cov),
        convert_key_to_seed(key),
    )
    size = compute_matrix_block_size(total, math.isqrt(2 * width))

    def sample_block(start: Array) -> Array:
        seeds = offset_seed(seed, start + jnp.arange(size, dtype=jnp.int32))
        return materialize_tree(sample_normal(seeds, width, jax.tree.leaves(cov)[0].dtype).T)

    return map_blocks(sample_block, total, size, seed)[: math.prod(shape)].reshape(*shape, width)


def mask_unresolved(t: Array, cov: Covariance, factored_mean: FactoredMean) -> Array:
    variance, minimum = jnp.broadcast_arrays(
        covariance.compute_total_variance(cov), factored_mean.min_distance
    )
    keep = jnp.where((variance > 0) & (variance < minimum**2), jnp.nan, 1).astype(t.dtype)
    return t * jnp.broadcast_to(keep, t.shape[:-1])[..., None]


def sample_wrapped_matrices(
    key: Array, mean: Array | FactoredMean, cov: Covariance, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    factored_mean = factorize_mean(mean, is_symmetric=True)
    t = covariance.correlate_noise(sample_standard_noise(key, cov, shape), cov)
    x = compute_exp_map(mask_unresolved(t, cov, factored_mean), factored_mean)
    return x, count_nan_matrices(x)


def raise_for_invalid_wrapped_draws(
    mean: Tensor, cov: Covariance, invalid_count: int, name: str = "cov"
) -> None:
    check_positive_definite("mean", mean)
    check_covariance(cov, is_definite=False, name=name)
    minimum = factorize_mean(np.asarray(mean)).min_distance
    check_resolution(name, np.sqrt(covariance.compute_total_variance(cov)), minimum, mean.dtype)
    raise_for_indefinite(mean.dtype, invalid_count, f"Scale {name} down")


def sample_wrapped(key: Array, mean: Numbers, cov: Numbers, shape: Shape = ()) -> Array:
    """Draw M^½ expm(T) M^½, where T's coordinates, those of `log_map`, are N(0, cov).

    The draws are differentiable in the mean and in a positive-definite covariance.

    Args:
        key: A JAX random key.
        mean: M, of shape `(..., n, n)`, real or complex.
        cov: Of shape `(..., D, D)`, with D = n(n+1)/2 for a real mean and n² for a complex one. It
            may also be a scalar variance, one vector of D variances, or a `LowRank`, which is the
            form for a batch of variances.
        shape: The number of draws, or their shape. It broadcasts with the leading axes of `mean`
            and `cov`.

    Returns:
        Matrices of shape `(*shape, n, n)`, in the precision of the mean.

    Examples:
        >>> js.spd.sample_wrapped(jax.random.key(0), jnp.eye(2), 0.1 * jnp.eye(3), 4).shape
        (4, 2, 2)
    """
    mean = canonicalize_precision(as_matrices("mean", mean), check_key(key), cov, stages=True)
    n = mean.shape[-1]
    cov = _reject_variance_table(as_covariance(cov, n, mean.dtype))
    batch_shapes = {
        "shape": check_shape(shape),
        "mean": mean.shape[:-2],
        "cov": covariance.get_batch_shape(cov),
    }
    shape = broadcast_batch_shapes(**batch_shapes)
    check_output_size(math.prod(shape), n * n * mean.dtype.itemsize)
    with translate_linalg_errors(mean=mean):
        factored_mean = prepare_mean(mean, mean.dtype, is_symmetric=True)
    x, invalid_count = run_compiled(sample_wrapped_matrices, key, factored_mean, cov, shape=shape)
    if is_traced(invalid_count):
        check_positive_definite("mean", mean)
        check_covariance(cov, is_definite=False)
    elif int(invalid_count):
        raise_for_invalid_wrapped_draws(mean, cov, int(invalid_count))
    return convert_output(x)


def _compute_wrapped_log_prob(x: Tensor, mean: Tensor, cov: Covariance) -> Tensor:
    whitening = compute_whitening(mean, np.promote_types(x.dtype, mean.dtype), is_symmetric=True)
    t, log_volume = compute_tangents(x, whitening)
    flat = covariance.compute_normal_log_density(t, covariance.compute_precision(cov))
    return flat - get_namespace(flat).broadcast_to(log_volume, flat.shape)


def wrapped_log_prob(x: Numbers, mean: Numbers, cov: Numbers) -> Array:
    """The normalized log density of `sample_wrapped`, against the Riemannian volume.

    It is log N(t; 0, cov) − β Σ_{i<j} log(sinh xᵢⱼ / xᵢⱼ), where t = `log_map(x, mean)` and xᵢⱼ
    is half the gap between two of T's eigenvalues. It is comparable with `log_prob`.

    Args:
        x: Positive-definite matrices, of shape `(..., n, n)`.
        mean: Of shape `(..., n, n)`. For N matrices against K means, pass `x[:, None]`.
        cov: A positive-definite covariance, in any form that `sample_wrapped` takes.

    Returns:
        One value for each combination of the leading axes, which broadcast.

    Examples:
        >>> round(float(js.spd.wrapped_log_prob(np.eye(2), np.eye(2), np.eye(3))), 4)
        -2.7568
    """
    x, mean, batch_shape = check_pair(cov, x=x, mean=mean)
    entries = as_reals("cov", cov.diagonal if isinstance(cov, LowRank) else cov)
    if entries.shape[-1:] != (x.shape[-1] ** 2,):
        x = match_field("x", x, mean)  # `cov` has no coordinates for an imaginary part
    cov = as_covariance(cov, x.shape[-1], np.promote_types(x.dtype, mean.dtype))
    count = math.prod(
        broadcast_batch_shapes(matrices=batch_shape, cov=covariance.get_batch_shape(cov))
    )
    check_output_size(count, x.shape[-1] ** 2 * x.dtype.itemsize, "tangent vectors")
    if isinstance(cov, LowRank):
        check_covariance(cov, is_definite=True)
    named = {"x": x, "mean": mean} | ({} if isinstance(cov, LowRank) else {"cov": cov})
    return convert_output(
        compute_and_validate(
            lambda: dispatch_call(_compute_wrapped_log_prob, count, x, mean, cov), **named
        )
    )
