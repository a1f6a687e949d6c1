"""Hyperbolic functions of the half gaps between log-eigenvalues."""

import jax.numpy as jnp
import numpy as np
from scipy.special import zeta

from jaxsample._core.math import compute_positive_log, evaluate_polynomial
from jaxsample.spd._engine.arrays import Namespace, Tensor

_ORDERS = np.arange(1, 12)
_SINHC_SERIES = (-zeta(2 * _ORDERS) / _ORDERS * (-(np.pi**-2)) ** _ORDERS).tolist()
_SLOPE_SERIES = (_ORDERS * _SINHC_SERIES).tolist()
_SERIES_LIMIT = 0.25


def _evaluate_branches(square: Tensor, series: list[float], xp: Namespace) -> tuple[Tensor, ...]:
    """Return where the series in x² is accurate, its sum there, and x elsewhere."""
    is_small = square < _SERIES_LIMIT
    small = xp.where(is_small, square, 0)
    total = evaluate_polynomial(series[: 5 if square.dtype.itemsize == 4 else None], small)
    return is_small, total, xp.sqrt(xp.where(is_small, 1, square))


def log_sinhc(square: Tensor, xp: Namespace = jnp) -> Tensor:
    """log(sinh x / x) as a function of x², in which it is concave."""
    is_small, series, x = _evaluate_branches(square, _SINHC_SERIES, xp)
    log = (compute_positive_log if xp is jnp else xp.log)((1 - xp.exp(-2 * x)) / (2 * x))
    return xp.where(is_small, square * series, x + log)


def log_sinhc_slope(square: Tensor, xp: Namespace = jnp) -> Tensor:
    """Against x², which is (x coth x − 1) / 2x²."""
    is_small, series, x = _evaluate_branches(square, _SLOPE_SERIES, xp)
    decay = xp.exp(-2 * x)
    return xp.where(is_small, series, ((1 + decay) / (1 - decay) - 1 / x) / (2 * x))


def x_coth_x(x: Tensor, xp: Namespace = jnp) -> Tensor:
    x = abs(x) + 1e-12
    return x / xp.tanh(x)


def compute_pair_gaps(r: Tensor) -> Tensor:
    """(rᵢ − rⱼ) / 2 for all i and j, along the last axis."""
    return (r[..., :, None] - r[..., None, :]) / 2
