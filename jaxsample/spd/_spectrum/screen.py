"""Reject most failing Hermite candidates in O(n) each, before their eigenvalues cost O(n²).

A cubic that lies above `log_sinhc` bounds the density by sums of powers of the gaps, and those
follow from traces of the tridiagonal matrix. The draws are those of plain rejection.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.loops import cast_varying_like, materialize_tree, select_tree
from jaxsample._core.random import offset_seed
from jaxsample.spd._linalg.hyperbolic import log_sinhc
from jaxsample.spd._linalg.products import sum_rows
from jaxsample.spd._spectrum import envelopes
from jaxsample.spd._spectrum.density import count_pairs
from jaxsample.spd._spectrum.hermite import HermiteMatrix, draw_matrix
from jaxsample.spd._spectrum.tables import make_full_grid

_MIN_FOUND_FRACTION = 0.8  # waiting for the last lanes costs more than the wasted eigensolves
_MAX_ATTEMPTS = 256
_ROUNDING_MARGIN = 1e-5


class _ScreenState(NamedTuple):
    tries: Array
    matrix: HermiteMatrix  # each lane's first that passes, or else its last
    is_found: Array
    skipped: Array


@cache
def find_sigma_at_rate(n: int, beta: int, rate: float) -> float:
    """Where the Hermite envelope's acceptance falls below `rate`."""
    sigmas = make_full_grid(n)
    is_below = envelopes.compute_hermite_log_acceptance(n, sigmas, beta) < np.log(rate)
    return float(sigmas[is_below.argmax()])


@cache
def _fit_bounding_cubic(n: int, beta: int) -> list[float]:
    """Coefficients, lowest order first, of a cubic that touches `log_sinhc` at two nodes.

    The fourth derivative of `log_sinhc` is negative, so the cubic lies above it for any nodes.
    These suit the gaps where one candidate in ten is accepted.
    """
    deviation = envelopes.find_best_tangent(n, np.array([find_sigma_at_rate(n, beta, 0.1)]), beta)
    nodes, orders = deviation**2 * [0.25, 2], np.arange(4)
    powers = nodes[:, None] ** orders
    rows = np.r_[powers, orders * powers / nodes[:, None]]
    values = np.r_[log_sinhc(nodes, np), envelopes.compute_tangent_slope(np.sqrt(nodes))]
    return np.linalg.solve(rows, values).tolist()


def _compute_even_traces(diagonal: Array, off_square: Array) -> list[Array]:
    """Of T², T⁴ and T⁶, as the sums of squares of the bands of T, T² and T³."""
    n = len(diagonal)
    a, e = materialize_tree(
        (jnp.pad(diagonal, [(1, 2), (0, 0)]), jnp.pad(off_square, [(1, 3), (0, 0)]))
    )
    # Entry k of these is k − 1 rows further down.
    a, e = ([x[k : k + n] for k in range(4)] for x in (a, e))
    first, pair = a[1] ** 2 + e[0] + e[1], a[1] + a[2]
    rows = (
        first,
        first**2 + 2 * e[1] * (pair**2 + e[2]),
        (a[1] * first + e[0] * (a[0] + a[1]) + e[1] * pair) ** 2
        + 2 * e[1] * ((first + a[2] * pair + e[2]) ** 2 + e[2] * ((pair + a[3]) ** 2 + e[3])),
    )
    return [sum_rows(row) for row in rows]


def compute_log_ratio_bound(matrix: HermiteMatrix, sigma: Array, n: int, beta: int) -> Array:
    """At least the log acceptance ratio of the matrix's candidate."""
    intercept, slope = envelopes.compute_tangent_line(sigma, n, beta)
    unit = envelopes.compute_hermite_scale(sigma, slope, n, beta)[0] ** 2 / 4
    p2, p4, p6 = _compute_even_traces(matrix.diagonal, matrix.off_square)
    # Over the pairs, of the gaps' powers 0, 2, 4 and 6. The last leaves out a small −10 (tr T³)².
    sums = count_pairs(n), n * p2, n * p4 + 3 * p2**2, n * p6 + 15 * p2 * p4
    terms = [c * unit**k * sums[k] for k, c in enumerate(_fit_bounding_cubic(n, beta))]
    envelope = slope[0] * unit * sums[1] + n * n / 4 * intercept[0]
    return beta * (sum(terms) - (1 - _ROUNDING_MARGIN) * envelope)


def draw_screened_candidates(seeds: Array, sigma: Array, n: int, beta: int) -> tuple[Array, ...]:
    """Candidates from each lane's next attempt that passes, and how many it skipped."""

    @jax.jit  # shares one trace between eval_shape and the loop
    def draw(tries: Array) -> HermiteMatrix:
        return draw_matrix(offset_seed(seeds, 0, tries), n, beta, sigma.dtype)

    def try_next(search: _ScreenState) -> _ScreenState:
        matrix, is_found = draw(search.tries), search.is_found
        return _ScreenState(
            search.tries + 1,
            select_tree(is_found, search.matrix, matrix),
            is_found | (matrix.log_uniform < compute_log_ratio_bound(matrix, sigma, n, beta)),
            jnp.where(is_found, search.skipped, search.tries),
        )

    def should_continue(search: _ScreenState) -> Array:
        return (search.is_found.mean() < _MIN_FOUND_FRACTION) & (search.tries < _MAX_ATTEMPTS)

    zero, lanes = jnp.int32(0), len(seeds)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, zero))
    start = _ScreenState(zero, blank, jnp.zeros(lanes, bool), jnp.zeros(lanes, jnp.int32))
    end = lax.while_loop(should_continue, try_next, cast_varying_like(start, seeds, sigma))
    return *envelopes.accept_or_reject_hermite(end.matrix.solve(), sigma, n, beta), end.skipped
