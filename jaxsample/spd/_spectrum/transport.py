"""Independence Metropolis chains, for the spreads at which both envelopes accept too little.

A proposal is a traceless Hermite spectrum sent through a smooth increasing map T and centered
again. The Hermite spectrum supplies the repulsion between neighbors, and T the overall shape.
"""

import math
from functools import cache, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import eigvalsh_tridiagonal
from scipy.optimize import nnls

from jaxsample._core.loops import align_size, cast_varying_like, materialize_tree
from jaxsample._core.math import compute_positive_log
from jaxsample._core.random import offset_seed
from jaxsample.spd._engine.arrays import Namespace, Tensor
from jaxsample.spd._linalg.products import sum_rows
from jaxsample.spd._spectrum.density import compute_half_gaps, compute_pair_coth
from jaxsample.spd._spectrum.hermite import draw_hermite
from jaxsample.spd._spectrum.tables import Table, make_sigma_grid

# The weights' spread depends on β·n·σ² and hardly on n. Above this value, slice chains are used.
MAX_COUPLING = 52.0
_MIN_COUPLING = 1.0
_FIT_POINTS, _FIT_ROWS = 512, 256
_MAX_LISTED_PAIRS = 64
_SHIFTS = 4  # that share a logarithm
_NEUTRAL_GAP = 1.0
# Terms h / (1 + (h²/width)^p)^(1/2p), as (log₂ p, width). Large n needs all six.
_SOFT_CLIPS = ((0, 0.3), (0, 0.7), (0, 1.5), (1, 0.7), (1, 1.4), (2, 1.3))


def _evaluate_basis(h: Tensor, beta: int, xp: Namespace) -> tuple[list[Tensor], list[Tensor]]:
    """Increasing terms and their derivatives. T/σ is h plus a non-negative mix of them.

    So T is invertible, and the proposal's tails are no lighter than the target's Gaussian ones.
    """
    square = h * h / (2 * beta * len(h))  # 1 at the edge of the semicircle
    values, slopes = [h], [xp.ones_like(h)]
    for doublings, width in _SOFT_CLIPS:
        base = 1 + (square / width) ** (2**doublings)
        shrink = base**-0.5
        for _ in range(doublings):
            shrink = xp.sqrt(shrink)
        values.append(h * shrink)
        slopes.append(shrink / base)
    return values, slopes


def _sample_fitting_spectra(n: int, beta: int) -> np.ndarray:
    """A few fixed Hermite spectra to fit T on."""
    rng, count = np.random.default_rng(0), max(2, _FIT_POINTS // n)
    off_diagonals = np.sqrt(rng.gamma(beta * np.arange(1, n) / 2, size=(count, n - 1)))
    h = np.stack([eigvalsh_tridiagonal(rng.normal(size=n), off) for off in off_diagonals], 1)
    return h - h.mean(0)


@cache
def _build_map_table(n: int, beta: int) -> Table:
    """Coefficients of T/σ that make the log weight flat: least squares on its gradient."""
    h, rows = _sample_fitting_spectra(n, beta), np.arange(0, n, -(-n // _FIT_ROWS))
    values, slopes = (
        np.stack(terms).T for terms in _evaluate_basis(h, beta, np)
    )  # (spectra, n, terms)
    bends = (np.stack(_evaluate_basis(h + 1e-6, beta, np)[1]).T - slopes)[:, rows] / 1e-6
    values, slopes = values - values.mean(1, keepdims=True), slopes[:, rows]
    proposal_score = beta * 1e-6 / 2 * compute_pair_coth(1e-6 * h.T, rows).sum(-1) - h.T[:, rows]
    identity = np.eye(values.shape[-1])[0]

    def run_gauss_newton_step(mix: np.ndarray, sigma: float) -> np.ndarray:
        """A step of Gauss and Newton."""
        r, slope, bend = (sigma * x @ (identity + mix)[:, None] for x in (values, slopes, bends))
        coth = compute_pair_coth(r[..., 0], rows)
        score = beta / 2 * coth.sum(-1, keepdims=True) - r[:, rows] / sigma**2
        coupling = beta / 4 * np.maximum(coth**2 - 1, 0)
        gradient = (
            coupling @ values - (coupling.sum(-1, keepdims=True) + sigma**-2) * values[:, rows]
        )
        error = slope * score + bend / slope - proposal_score[..., None]
        jacobian = sigma * (slopes * (score - bend / slope**2) + slope * gradient + bends / slope)
        error, jacobian = (np.vstack(x - x.mean(1, keepdims=True)) for x in (error, jacobian))
        return nnls(jacobian, jacobian @ mix - error[:, 0])[0]

    sigmas = make_sigma_grid(*np.sqrt(np.array([_MIN_COUPLING, MAX_COUPLING]) / (beta * n)))
    mix, columns = 0 * identity, []
    for sigma in sigmas:
        mix = run_gauss_newton_step(
            run_gauss_newton_step(mix, sigma), sigma
        )  # from the fit at the σ before
        columns.append(identity + mix)
    return Table(sigmas, np.stack(columns, 1))


def _compute_log_gap_ratio(pairs: list[tuple[Array, Array]]) -> Array:
    """Σ log(sinh x / before), over half gaps x and those before the map, in one logarithm."""
    tanhs = [jnp.tanh(x) for x, _ in pairs]
    below = [(1 + tanh) * before for tanh, (_, before) in zip(tanhs, pairs, strict=True)]
    ratio = reduce(jnp.multiply, tanhs) / reduce(jnp.multiply, below)
    return sum((x for x, _ in pairs), compute_positive_log(ratio))


def _compute_log_gap_ratios(r: Array, before: Array) -> Array:
    """Rows that add up to the sum over the pairs."""
    n = len(r)
    if n <= _MAX_LISTED_PAIRS:
        return sum_rows(
            _compute_log_gap_ratio([(compute_half_gaps(r), compute_half_gaps(before))])
        )[None]
    # Large matrices come in few lanes, so pair each entry with those ahead of it on a circle.
    index = np.arange(align_size(n), dtype=np.int32)[None]
    circles = materialize_tree([jnp.tile(x.T / 2, (1, 2)) for x in (r, before)])

    def compute_shifted_gaps(shift: Array) -> tuple[Array, Array]:
        is_used = (index < n) & ((2 * shift < n) | ((2 * shift == n) & (index < shift)))
        x, old = (
            abs(lax.dynamic_slice_in_dim(c, shift, index.size, 1) - c[:, : index.size])
            for c in circles
        )
        return jnp.where(is_used, x, _NEUTRAL_GAP), jnp.where(is_used, old, math.sinh(_NEUTRAL_GAP))

    def add(step: Array, total: Array) -> Array:
        return total + _compute_log_gap_ratio(
            [compute_shifted_gaps(step * _SHIFTS + k + 1) for k in range(_SHIFTS)]
        )

    start = cast_varying_like(jnp.zeros((r.shape[1], index.size), r.dtype), r)
    return lax.fori_loop(0, -(-(n // 2) // _SHIFTS), add, start).T


def _sum_compensated(rows: Array) -> Array:
    """As a whole number and the rest: for large n, one float32 would round the weights off."""
    whole = jnp.round(rows)
    return jnp.stack([sum_rows(whole), sum_rows(rows - whole)])


def apply_transport(h: Array, sigma: Array, beta: int) -> tuple[Array, Array]:
    """Map traceless Hermite spectra to proposals; give them and log(density / proposal).

    That logarithm is the sum of two rows.
    """
    n = len(h)
    coefficients = _build_map_table(n, beta).interpolate(sigma)[:, None]
    mapped, slope = (
        sum(c * term for c, term in zip(coefficients, terms, strict=True))
        for terms in _evaluate_basis(h, beta, jnp)
    )
    mapped, slope = materialize_tree((mapped, slope))
    scaled = mapped - sum_rows(mapped)[None] / n
    r = sigma[None] * scaled
    # Between the two traceless planes, the map's Jacobian is ∏T′ · mean(1/T′).
    singles = (h * h - scaled * scaled) / 2 + jnp.log(slope)
    rows = (
        beta * _compute_log_gap_ratios(*materialize_tree((r, sigma[None] * h))),
        singles,
        jnp.log(sum_rows(1 / slope))[None],
    )
    return r, _sum_compensated(materialize_tree(jnp.concatenate(rows)))


def count_required_steps(n: int, sigma: Tensor, beta: int, xp: Namespace = jnp) -> Tensor:
    """Proposals for each draw; `benchmarks/convergence.py` measures the margin."""
    coupling = beta * n * sigma**2
    return xp.ceil(4 + coupling**2 / 50).astype(xp.int32)


def run_transport_chains(seeds: Array, sigma: Array, n: int, beta: int) -> tuple[Array, Array]:
    """Run one chain for each seed, and return the end points."""
    steps = count_required_steps(n, sigma, beta)

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        draw = draw_hermite(offset_seed(seeds, 0, index), n, beta, sigma.dtype)
        r, log_weight = apply_transport(draw.traceless, sigma, beta)
        log_ratio = (log_weight - state[1]).sum(0)
        is_accepted = (index < steps) & jnp.isfinite(log_weight[1]) & (draw.log_uniform < log_ratio)
        return (
            jnp.where(is_accepted[None], r + sigma[None] * draw.mean, state[0]),
            jnp.where(is_accepted[None], log_weight, state[1]),
        )

    lanes = len(seeds)
    start = jnp.full((n, lanes), jnp.nan, sigma.dtype), jnp.full((2, lanes), -jnp.inf, sigma.dtype)
    r, _ = lax.fori_loop(0, steps.max(), step, cast_varying_like(start, seeds, sigma))
    return r, jnp.ones(lanes, bool)
