"""The log-eigenvalues r of a Riemannian Gaussian draw, on their own.

p(r) ∝ exp(−|r|² / 2σ²) · ∏_{i<j} sinh(|rᵢ − rⱼ| / 2)^β, with β = 1 (real) or 2 (complex).
"""

import jax.numpy as jnp
from jax import Array

from jaxsample._core.checks import check_key, is_traced
from jaxsample._core.random import convert_key_to_seed
from jaxsample.spd._engine.derivatives import forbid_derivative
from jaxsample.spd._engine.dispatch import convert_output, run_compiled
from jaxsample.spd._inputs import (
    Numbers,
    as_floats,
    canonicalize_precision,
    check_beta,
    check_dimension,
    check_finite,
    check_scalar_sigma,
    check_sigma,
    make_sigma_prototype,
    mask_invalid_sigma,
)
from jaxsample.spd._spectrum.draws import (
    Devices,
    DrawConfig,
    Shape,
    draw_in_blocks,
    forbid_sigma_derivative,
    make_draw_config,
    shuffle_rows,
)
from jaxsample.spd._spectrum.plan import SamplingPlan, make_sampling_plan
from jaxsample.spd._spectrum.slice import SliceInfo, run_sweep

_NO_SWEEP_DERIVATIVE = (
    "A slice sweep has no derivative, because comparisons of the density choose its result. Pass r "
    "and sigma through jax.lax.stop_gradient, and use a score-function estimator, as under "
    '"Derivatives" in docs/matrices.md.'
)


def _sample_r(key: Array, sigma: Array, config: DrawConfig) -> Array:
    return draw_in_blocks(config, shuffle_rows, key, sigma)


def sample_r(
    key: Array,
    n: int,
    sigma: Numbers,
    shape: Shape = (),
    *,
    beta: int = 1,
    method: str = "auto",
    devices: Devices = None,
) -> Array:
    """Independent log-eigenvalues of Riemannian Gaussian matrices, in random order.

    Args:
        key: A JAX random key.
        n: The size of the matrices.
        sigma: σ, a scalar or an array that broadcasts with `shape`.
        shape: The number of draws, or their shape.
        beta: 1 for real matrices and 2 for complex ones.
        method: "auto", "rejection" or "slice".
        devices: Devices to shard the draws over, which leaves their values unchanged.

    Returns:
        An array of shape `(*shape, n)`, in the precision of `sigma`.

    Examples:
        >>> js.spd.sample_r(jax.random.key(0), 2, 0.5, shape=5).shape
        (5, 2)
    """
    n, beta, key = check_dimension(n), check_beta(beta), check_key(key)
    scale = check_sigma(
        sigma, canonicalize_precision(make_sigma_prototype(sigma), key, stages=True).dtype, beta * n
    )
    config = make_draw_config(n, beta, scale, shape, method, devices, n * scale.dtype.itemsize)
    return convert_output(
        run_compiled(_sample_r, key, forbid_sigma_derivative(scale), config=config)
    )


def rejection_r2(key: Array, sigma: Numbers, shape: Shape = (), *, beta: int = 1) -> Array:
    """Exact, independent log-eigenvalues of 2 x 2 matrices.

    Candidates come from the Hermite envelope for small `sigma`, and from the published shifted
    Gaussian for large `sigma`. At least 70% are accepted.

    Args:
        key: A JAX random key.
        sigma: σ, a scalar or an array that broadcasts with `shape`.
        shape: The number of draws, or their shape.
        beta: 1 for real matrices and 2 for complex ones.

    Returns:
        An array of shape `(*shape, 2)`.

    Examples:
        >>> js.rejection_r2(jax.random.key(0), 0.5, shape=5).shape
        (5, 2)
    """
    return sample_r(key, 2, sigma, shape, beta=beta, method="rejection")


def _slice_r(key: Array, r: Array, sigma: Array, beta: int) -> tuple[Array, SliceInfo]:
    sigma = mask_invalid_sigma(sigma, beta * len(r))
    moved, info = run_sweep(convert_key_to_seed(key), r, sigma, beta)
    return jnp.where(jnp.isfinite(r).all() & jnp.isfinite(sigma), moved, jnp.nan), info


def slice_r(key: Array, r: Numbers, sigma: Numbers, *, beta: int = 1) -> tuple[Array, SliceInfo]:
    """One sweep of coordinate-wise slice sampling, which leaves p(r) invariant.

    Args:
        key: A JAX random key.
        r: The log-eigenvalues, of shape `(n,)`. Use `jax.vmap` for several chains.
        sigma: σ, a scalar.
        beta: 1 for real matrices and 2 for complex ones.

    Returns:
        The new `r`, and a `SliceInfo` with `num_exhausted` and `num_evaluations`.

    Examples:
        >>> r, info = js.slice_r(jax.random.key(0), jnp.arange(3.0), 1.0)
        >>> r.shape, int(info.num_exhausted)
        ((3,), 0)
    """
    r, beta, key = as_floats("r", r), check_beta(beta), check_key(key)
    if r.ndim != 1 or jnp.iscomplexobj(r):
        raise ValueError(
            f"r must be a real vector, got {r.dtype} of shape {r.shape}. Use jax.vmap for several."
        )
    r = canonicalize_precision(r, key, sigma, stages=True)
    check_finite("r", r)
    sigma = check_scalar_sigma(sigma, r.dtype, beta * check_dimension(len(r)))
    r, sigma = forbid_derivative((r, sigma), _NO_SWEEP_DERIVATIVE)
    return convert_output(run_compiled(_slice_r, key, r, sigma, beta=beta))


def sampling_plan(n: int, sigma: Numbers, *, beta: int = 1) -> SamplingPlan:
    """Say how `method="auto"` draws.

    Args:
        n: The size of the matrices.
        sigma: σ, a concrete scalar.
        beta: 1 for real matrices and 2 for complex ones.

    Returns:
        The `method`, whether it is `exact`, and the better `envelope` with its `acceptance`.

    Examples:
        >>> js.spd.sampling_plan(16, 0.25).method
        'rejection'
    """
    if is_traced(sigma):
        raise TypeError("sampling_plan needs a concrete sigma. Call it outside jit and vmap.")
    return make_sampling_plan(
        check_dimension(n), float(check_scalar_sigma(sigma, float)), check_beta(beta)
    )
