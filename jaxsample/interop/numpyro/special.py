"""A compact log-beta function, to replace JAX's in NumPyro's distributions.

JAX's handles negative arguments and is accurate to the last bit. It has over a thousand equations,
and its derivatives take tens of seconds to compile.
"""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_DISTRIBUTIONS_DIRECTORY = os.path.join("numpyro", "distributions")


def _compute_stirling_remainder(x: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π for any x > 0, from the series at x + shift."""
    shift, term_count = (10, 7) if x.dtype == np.float64 else (3, 4)
    shifted, series = x + shift, _STIRLING_COEFFICIENTS[term_count - 1]
    inverse = 1 / shifted
    for coefficient in reversed(_STIRLING_COEFFICIENTS[: term_count - 1]):
        series = coefficient + series * inverse * inverse  # type: ignore[assignment]
    ratios = [1 - offset * inverse for offset in range(1, shift)]
    recurrence = (x + 0.5) * jnp.log1p(shift / x) - shift
    return series * inverse + recurrence - jnp.log(math.prod(ratios[1:], start=ratios[0]))


def compute_log_beta(a: Array, b: Array) -> Array:
    """For positive arguments. The large terms of the three log Γ cancel analytically."""
    total = a + b
    remainders = (
        _compute_stirling_remainder(a)
        + _compute_stirling_remainder(b)
        - _compute_stirling_remainder(total)
    )
    leading = (a - 0.5) * jnp.log1p(b / a) + (b - 0.5) * jnp.log1p(a / b)
    return (math.log(2 * math.pi) - jnp.log(total)) / 2 - leading + remainders


_compute_log_beta_jit = jax.jit(compute_log_beta)  # one jaxpr for each type


def _is_log_beta_of_distribution(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit" or equation.params["name"] != "_betaln":
        return False
    frames = getattr(equation.source_info.traceback, "frames", ())
    return any(_DISTRIBUTIONS_DIRECTORY in frame.file_name for frame in frames)


def replace_log_beta(part: Any) -> Any:
    """Rewrite a jaxpr, or a tuple of them. What holds no log-beta is returned as it is."""
    if type(part) is tuple:
        parts = tuple(map(replace_log_beta, part))
        return part if all(new is old for new, old in zip(parts, part, strict=True)) else parts
    if not isinstance(part, Jaxpr):
        return part

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        if _is_log_beta_of_distribution(equation):
            compact = _compute_log_beta_jit.trace(*equation.params["jaxpr"].in_avals).jaxpr
            return equation.replace(params=equation.params | {"jaxpr": compact})
        values = tuple(equation.params.values())
        if (rewritten := replace_log_beta(values)) is values:
            return equation
        return equation.replace(params=dict(zip(equation.params, rewritten, strict=True)))

    equations = list(map(rewrite, part.eqns))
    is_unchanged = all(new is old for new, old in zip(equations, part.eqns, strict=True))
    return part if is_unchanged else part.replace(eqns=equations)
