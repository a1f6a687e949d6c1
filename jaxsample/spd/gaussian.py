"""The Riemannian Gaussian, exp(−d²(X, mean) / 2σ²) / Z: its draws and its density."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.backend import is_accelerator
from jaxsample._core.checks import check_key, is_traced
from jaxsample._core.random import sample_normal
from jaxsample.spd._engine.arrays import Tensor, get_namespace
from jaxsample.spd._engine.compile_policy import count_threads
from jaxsample.spd._engine.dispatch import convert_output, dispatch_call, is_staging, run_compiled
from jaxsample.spd._engine.lanes import Parameter
from jaxsample.spd._engine.threads import fill_on_threads, run_single_threaded
from jaxsample.spd._inputs import (
    Numbers,
    as_matrices,
    broadcast_batch_shapes,
    canonicalize_precision,
    check_beta,
    check_dimension,
    check_pair,
    check_positive_definite,
    check_resolution,
    check_sigma,
    compute_and_validate,
    is_real_valued,
    make_sigma_prototype,
    raise_for_indefinite,
    translate_linalg_errors,
)
from jaxsample.spd._linalg.cholesky import factorize_matrices
from jaxsample.spd._linalg.coordinates import count_coordinates, get_beta
from jaxsample.spd._linalg.dense import (
    FactoredMean,
    compute_weighted_gram,
    count_nan_matrices,
    factorize_mean,
    factorize_mean_block,
    is_definite_after_rounding,
    prepare_mean,
)
from jaxsample.spd._linalg.haar import apply_haar_rotation, convert_to_matrix_layout
from jaxsample.spd._linalg.products import adjoint, matmul
from jaxsample.spd._spectrum import draws
from jaxsample.spd._spectrum.draws import Devices, DrawConfig, Shape, Streams
from jaxsample.spd._spectrum.normalizer import compute_log_z
from jaxsample.spd.geometry import compute_squared_distance

_MIN_SPLIT_ENTRIES, _MAX_CHUNK_ENTRIES = 2**19, 2**22


class Factored(NamedTuple):
    """X = F diag(exp(log_eigenvalues)) Fᴴ, with F = mean_factor @ eigenvectors.

    Attributes:
        log_eigenvalues: Of mean⁻¹X, in random order, with the shape `(*shape, n)`.
        eigenvectors: Haar-distributed columns, of shape `(*shape, n, n)`.
        mean_factor: The mean's Cholesky factor.
    """

    log_eigenvalues: Array
    eigenvectors: Array
    mean_factor: Array


def _compute_rms_distance(sigma: Tensor, mean: Tensor) -> Tensor:
    """The root mean square of d, for small σ."""
    return sigma * count_coordinates(mean.shape[-1], get_beta(mean)) ** 0.5


def _compute_max_sigma(n: int, beta: int, dtype: np.dtype) -> float:
    """Above this σ no draw stays definite after rounding, so its methods need not compile.

    The width of r exceeds β(n − 1)σ² on average, with a standard deviation of at most √2 σ.
    """
    growth, held = beta * (n - 1), math.log(n / np.finfo(dtype).eps)
    return (3.5 + (3.5**2 + growth * held) ** 0.5) / growth if growth else math.inf


def _build_matrices(streams: Streams, r: Array, sigma: Array, *fields: Array) -> Array:
    factored_mean = FactoredMean(*fields)
    x = compute_weighted_gram(
        apply_haar_rotation(streams(draws.ROTATION_STREAM), factored_mean.factor), r
    )
    is_kept = is_definite_after_rounding(x, r[:, 0], r[:, -1], factored_mean)
    is_kept &= _compute_rms_distance(sigma, x) >= factored_mean.min_distance
    return jnp.where(is_kept[:, None, None], x, jnp.nan)


def _sample_around_factors(
    config: DrawConfig,
    key: Array,
    sigma: Array,
    factored_mean: FactoredMean,
    first_lane: Tensor = 0,
) -> Array:
    fields = (Parameter(field, factored_mean.batch_shape) for field in factored_mean)
    return draws.draw_in_blocks(config, _build_matrices, key, sigma, *fields, first_lane=first_lane)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sample_around_mean(config: DrawConfig, key: Array, sigma: Array, mean: Array) -> Array:
    if mean.shape[:-2] != config.shape:
        return _sample_around_factors(config, key, sigma, factorize_mean(mean))

    def finish(streams: Streams, r: Array, sigma: Array, mean: Array) -> Array:
        """Each draw has its own mean, so factor it while it is in the cache."""
        return _build_matrices(streams, r, sigma, *factorize_mean_block(mean, mean.dtype, False))

    return draws.draw_in_blocks(config, finish, key, sigma, Parameter(mean, config.shape))


@_sample_around_mean.defjvp
def _compute_draw_jvp(
    config: DrawConfig, primals: tuple[Array, Array, Array], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """X = L N Lᴴ, where N does not depend on the mean, so dX = B X + X Bᴴ with B = dL L⁻¹."""
    x = _sample_around_mean(config, *primals)
    factors, change = jax.jvp(factorize_matrices, primals[2:], tangents[2:])
    half = matmul(x, adjoint(matmul(change.factor, factors.inverse)))
    return x, half + adjoint(half)


def sample_matrices(
    key: Array, sigma: Array, mean: Array | FactoredMean, config: DrawConfig
) -> tuple[Array, Array]:
    if isinstance(mean, FactoredMean):
        x = _sample_around_factors(config, key, sigma, mean)
    else:
        x = _sample_around_mean(config, key, sigma, mean)
    return x, count_nan_matrices(x)


def _should_split(key: Array, sigma: Tensor, mean: Tensor, config: DrawConfig) -> bool:
    """Whether this is a large eager call on a CPU, around one mean, with no requested placement."""
    count = math.prod(config.shape)
    if count * config.n**2 < _MIN_SPLIT_ENTRIES or not 1 < count_threads() <= count:
        return False
    if (
        is_traced(key, sigma)
        or sigma.ndim
        or not isinstance(mean, FactoredMean)
        or mean.batch_shape
    ):
        return False
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    has_placement = config.devices or has_mesh or getattr(key, "committed", False)
    return not (has_placement or is_accelerator() or is_staging())


def _sample_chunk(
    key: Array, sigma: Array, mean: FactoredMean, first_lane: Array, config: DrawConfig
) -> Array:
    return _sample_around_factors(config, key, sigma, mean, first_lane)


def _sample_on_threads(
    key: Array, sigma: Tensor, mean: FactoredMean, config: DrawConfig
) -> np.ndarray:
    count, n = math.prod(config.shape), config.n
    chunk_count = -(-count * n**2 // (_MAX_CHUNK_ENTRIES * count_threads())) * count_threads()
    chunk_size = -(-count // chunk_count)
    chunk_config = config._replace(shape=(chunk_size,))

    def sample_rows(start: int) -> np.ndarray:
        arguments = key, sigma, mean, np.int32(start)
        return np.asarray(run_single_threaded(_sample_chunk, *arguments, config=chunk_config))

    x = fill_on_threads(sample_rows, chunk_size, (count, n, n), mean.factor.dtype)
    return x.reshape(*config.shape, n, n)


def _sample_factors(
    key: Array, sigma: Array, mean: Array | FactoredMean, config: DrawConfig
) -> Factored:
    factor = factorize_mean(mean).factor

    def to_factors(streams: Streams, r: Array, _: Array) -> tuple[Array, Array]:
        identity = jnp.eye(config.n, dtype=factor.dtype)[None]
        vectors = convert_to_matrix_layout(
            apply_haar_rotation(streams(draws.ROTATION_STREAM), identity)
        )
        phases = jnp.sign(sample_normal(streams(draws.PHASE_STREAM), config.n, factor.dtype)).T
        return draws.shuffle_rows(streams, r), vectors * phases[:, None]

    r, vectors = draws.draw_in_blocks(config, to_factors, key, sigma)
    return Factored(r, vectors, factor)


def _check_draw_arguments(
    key: Array, mean: Numbers, sigma: Numbers, shape: Shape, method: str, devices: Devices
) -> tuple[Tensor, Tensor, Tensor | FactoredMean, DrawConfig]:
    mean = canonicalize_precision(as_matrices("mean", mean), check_key(key), sigma, stages=True)
    n, beta = mean.shape[-1], get_beta(mean)
    with translate_linalg_errors(mean=mean):
        factored_mean = prepare_mean(mean, mean.dtype)
    sigma = check_sigma(sigma, mean.dtype, beta * n)
    size = n * n * mean.dtype.itemsize
    config = draws.make_draw_config(
        n, beta, sigma, shape, method, devices, size, mean=mean.shape[:-2]
    )
    return mean, draws.forbid_sigma_derivative(sigma), factored_mean, config


def check_dense_arguments(
    key: Array, mean: Numbers, sigma: Numbers, shape: Shape, method: str, devices: Devices = None
) -> tuple[Tensor, Tensor, Tensor | FactoredMean, DrawConfig]:
    """Validate the arguments of `sample_matrices`."""
    mean, sigma, factored_mean, config = _check_draw_arguments(
        key, mean, sigma, shape, method, devices
    )
    max_sigma = _compute_max_sigma(config.n, config.beta, mean.dtype)
    if not is_traced(sigma) and sigma.max(initial=0) > max_sigma and math.prod(config.shape):
        raise_for_invalid_draws(
            mean, sigma, int(np.broadcast_to(sigma > max_sigma, config.shape).sum())
        )
    return (
        mean,
        sigma,
        factored_mean,
        config._replace(routes=config.routes.truncate_above(max_sigma)),
    )


def sample_gaussian(
    key: Array,
    mean: Numbers,
    sigma: Numbers,
    shape: Shape = (),
    *,
    method: str = "auto",
    devices: Devices = None,
) -> Array:
    """Independent matrices with density exp(−d²(X, mean) / 2σ²) / Z.

    They are differentiable in the mean. A matrix that the dtype cannot represent raises an error,
    or is NaN under a trace.

    Args:
        key: A JAX random key.
        mean: Of shape `(..., n, n)`. A real one gives SPD matrices and a complex one HPD matrices.
        sigma: σ, a scalar or an array.
        shape: The number of draws, or their shape. It broadcasts with the leading axes of `mean`
            and with `sigma`.
        method: "auto", "rejection" or "slice".
        devices: Devices to shard the draws over, which leaves their values unchanged.

    Returns:
        Matrices of shape `(*shape, n, n)`, in the precision of the mean.

    Examples:
        >>> js.sample_gaussian(jax.random.key(0), [[2, 1], [1, 3]], 0.5, shape=4).shape
        (4, 2, 2)
    """
    mean, sigma, factored_mean, config = check_dense_arguments(
        key, mean, sigma, shape, method, devices
    )
    x: Tensor
    if _should_split(key, sigma, factored_mean, config):
        x = _sample_on_threads(key, sigma, factored_mean, config)
        invalid_count = count_nan_matrices(x)
    else:
        x, invalid_count = run_compiled(sample_matrices, key, sigma, factored_mean, config=config)
    if is_traced(invalid_count) and factored_mean is mean:
        check_positive_definite("mean", mean)
    elif not is_traced(invalid_count) and int(invalid_count):
        raise_for_invalid_draws(mean, sigma, int(invalid_count))
    return convert_output(x)


def raise_for_invalid_draws(mean: Tensor, sigma: Tensor, invalid_count: int) -> None:
    check_positive_definite("mean", mean)
    minimum = factorize_mean(np.asarray(mean)).min_distance
    check_resolution("sigma", _compute_rms_distance(sigma, mean), minimum, mean.dtype)
    raise_for_indefinite(
        mean.dtype, invalid_count, "Use the factored form, jaxsample.spd.sample_factored"
    )


def sample_factored(
    key: Array,
    mean: Numbers,
    sigma: Numbers,
    shape: Shape = (),
    *,
    method: str = "auto",
    devices: Devices = None,
) -> Factored:
    """The draws of `sample_gaussian` as factors, which represent wider spreads than matrices.

    Args:
        key: A JAX random key.
        mean: Of shape `(..., n, n)`, real or complex.
        sigma: σ, a scalar or an array.
        shape: The number of draws, or their shape, as in `sample_gaussian`.
        method: "auto", "rejection" or "slice".
        devices: Devices to shard the draws over.

    Returns:
        `log_eigenvalues` of shape `(*shape, n)`, `eigenvectors` of shape `(*shape, n, n)`, and the
        Cholesky factor `mean_factor`, shaped like the mean.

    Examples:
        >>> r, vectors, factor = js.spd.sample_factored(jax.random.key(0), jnp.eye(2), 8.0, 4)
        >>> r.shape, vectors.shape
        ((4, 2), (4, 2, 2))
    """
    mean, sigma, factored_mean, config = _check_draw_arguments(
        key, mean, sigma, shape, method, devices
    )
    out = run_compiled(_sample_factors, key, sigma, factored_mean, config=config)
    if factored_mean is mean:
        compute_and_validate(lambda: out.mean_factor, mean=mean)
    return convert_output(out)


def log_normalizer(n: int, sigma: Numbers, *, beta: int = 1) -> Array:
    """log Z, where Z = ∫ exp(−d²(X, M) / 2σ²) over the affine-invariant volume.

    It is differentiable in `sigma`, and E[d²] = σ³ · ∂log Z/∂σ.

    Args:
        n: The size of the matrices.
        sigma: σ, a scalar or an array.
        beta: 1 for real matrices and 2 for complex ones.

    Returns:
        An array with the shape and the precision of `sigma`.

    Examples:
        >>> round(float(js.spd.log_normalizer(1, 1.0)), 4)  # log √(2π)
        0.9189
    """
    scale = check_sigma(sigma, make_sigma_prototype(sigma).dtype)
    return convert_output(
        dispatch_call(compute_log_z, 0, scale, n=check_dimension(n), beta=check_beta(beta))
    )


def _compute_log_density(squares: Tensor, sigma: Tensor, n: int, beta: int) -> Tensor:
    xp = get_namespace(squares, sigma)
    squares, variance, log_total = xp.broadcast_arrays(
        squares, sigma**2, compute_log_z(sigma, n, beta)
    )
    return -squares / (2 * variance) - log_total


def _compute_log_prob(x: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
    squares, n = compute_squared_distance(x, mean), x.shape[-1]
    log_probs = _compute_log_density(squares, sigma, n, get_beta(mean))
    if get_beta(x) <= get_beta(mean):
        return log_probs
    xp = get_namespace(log_probs)
    is_real = xp.broadcast_to(is_real_valued(x), log_probs.shape)
    return xp.where(is_real, log_probs, _compute_log_density(squares, sigma, n, beta=2))


def log_prob(x: Numbers, mean: Numbers, sigma: Numbers) -> Array:
    """−d²(x, mean) / 2σ² − log Z, against the Riemannian volume.

    It is the HPD density if `mean` has a complex dtype or `x` a nonzero imaginary part.

    Args:
        x: Positive-definite matrices, of shape `(..., n, n)`.
        mean: Of shape `(..., n, n)`. For N matrices against K means, pass `x[:, None]`.
        sigma: σ, a scalar or an array. It broadcasts with the leading axes of both.

    Returns:
        One value for each combination.

    Examples:
        >>> x, means = np.stack([np.eye(2)] * 5), np.stack([np.eye(2), 2 * np.eye(2)])
        >>> js.spd.log_prob(x[:, None], means, [0.5, 1.0]).shape
        (5, 2)
    """
    x, mean, batch_shape = check_pair(sigma, x=x, mean=mean)
    sigma = check_sigma(sigma, np.promote_types(x.dtype, mean.dtype))
    broadcast_batch_shapes(matrices=batch_shape, sigma=sigma.shape)
    return convert_output(
        compute_and_validate(
            lambda: dispatch_call(_compute_log_prob, math.prod(batch_shape), x, mean, sigma),
            x=x,
            mean=mean,
        )
    )
