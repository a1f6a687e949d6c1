"""Series that vectorize, where XLA's CPU backend would call the C library for each number."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ONE_BITS, _ROOT_HALF_BITS = np.array([1, 0.5**0.5]).view(np.int64)


def evaluate_polynomial(coefficients: Iterable[Any], x: Any) -> Any:
    """Lowest order first. Estrin's scheme has shorter chains of dependence than Horner's."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def compute_sine_and_cosine(x: Array) -> tuple[Array, Array]:
    """For |x| ≤ π/2, by Taylor's series."""
    orders = range(11 if x.dtype == jnp.float64 else 7)
    odd, even = ([(-1) ** k / math.factorial(2 * k + p) for k in orders] for p in (1, 0))
    return x * evaluate_polynomial(odd, x * x), evaluate_polynomial(even, x * x)


@jax.custom_jvp
def compute_positive_log(x: Array) -> Array:
    """log x for finite x > 0, and otherwise not finite. In float64, it is an artanh's series."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = lax.shift_right_logical(bits + (_ONE_BITS - _ROOT_HALF_BITS), np.int64(52)) - 1023
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), x.dtype)  # from √½ to √2
    s = (mantissa - 1) * (1 / (mantissa + 1))  # XLA would store a quotient that is read twice
    series = s * evaluate_polynomial([2 / (2 * k + 1) for k in range(10)], s * s)
    value = exponent.astype(jnp.int32).astype(x.dtype) * math.log(2) + series
    return jnp.where((x > 0) & (x < np.inf), value, jnp.nan)


compute_positive_log.defjvp(
    lambda primals, tangents: (compute_positive_log(*primals), tangents[0] / primals[0])
)
