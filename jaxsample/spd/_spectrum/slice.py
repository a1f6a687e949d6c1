"""Coordinate-wise slice sampling (Neal, 2003) of the log-eigenvalues."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample._core.loops import cast_varying_like
from jaxsample._core.random import offset_seed, sample_normal, sample_uniform
from jaxsample.spd._spectrum.density import compute_log_repulsion
from jaxsample.spd._spectrum.tables import build_mode_table, compute_mode_scale

_WIDTH = 2.0  # in σ; between its neighbors a coordinate's standard deviation is at most σ
_MAX_WIDTHS = 4  # Neal's m
_TRIES_PER_ROUND = 8
_MAX_ROUNDS = 12


class SliceInfo(NamedTuple):
    """The counts of one sweep.

    Attributes:
        num_exhausted: Coordinates left unchanged because shrinkage reached its iteration cap.
        num_evaluations: Of the conditional density, each O(n).
    """

    num_exhausted: Array
    num_evaluations: Array


def _compute_log_density_change(
    points: Array, r: Array, index: Array, sigma: Array, beta: int
) -> Array:
    """The change in log density when r[index] moves to each of `points`."""
    here = r[index]
    new, old = abs(points[:, None] - r[None]) / 2, abs(here - r[None]) / 2
    terms = new - old + compute_log_repulsion(new) - compute_log_repulsion(old)
    repulsion = jnp.where(jnp.arange(len(r))[None] == index, 0, terms).sum(1)
    return beta * repulsion - (points - here) / sigma * ((points + here) / sigma) / 2


def _update_coordinate(
    r: Array, index: Array, uniforms: Array, seed: Array, sigma: Array, beta: int
) -> tuple[Array, Array, Array]:
    """Return the new value, whether it was found, and the rounds of shrinkage used.

    Neither loop of Neal's needs the density to know which point it would try next. So each tries
    several in one vectorized evaluation, and keeps the point at which Neal's would have stopped.
    """
    here, level = r[index], jnp.log(uniforms[0])

    def is_inside(points: Array) -> Array:
        return _compute_log_density_change(points, r, index, sigma, beta) > level

    grid = jnp.arange(_MAX_WIDTHS + 1, dtype=r.dtype) - _MAX_WIDTHS * uniforms[1]
    edges = here + _WIDTH * sigma * grid
    is_outside = ~is_inside(edges)
    low = jnp.where(is_outside & (grid < 0), edges, edges[0]).max()
    high = jnp.where(is_outside & (grid >= 0), edges, edges[-1]).min()

    def shrink(carry: Any) -> Any:
        rounds, low, high, _, _ = carry
        points = []
        for fraction in sample_uniform(
            offset_seed(seed, 1 + index * _MAX_ROUNDS + rounds), _TRIES_PER_ROUND, r.dtype
        ):
            point = low + fraction * (high - low)
            low, high = jnp.where(point < here, point, low), jnp.where(point < here, high, point)
            points.append(point)
        tries = jnp.stack(points)
        inside = is_inside(tries)
        return rounds + 1, low, high, tries[inside.argmax()], inside.any()

    rounds, _, _, value, is_found = lax.while_loop(
        lambda carry: ~carry[4] & (carry[0] < _MAX_ROUNDS),
        shrink,
        cast_varying_like((jnp.int32(0), low, high, here, jnp.asarray(False)), low),
    )
    return jnp.where(is_found, value, here), is_found, rounds


def run_sweep(seed: Array, r: Array, sigma: Array, beta: int) -> tuple[Array, SliceInfo]:
    n = len(r)
    uniforms = sample_uniform(seed, 2 * n, r.dtype).reshape(n, 2)

    def update(r: Array, index: Array) -> tuple[Array, Any]:
        value, is_found, rounds = _update_coordinate(r, index, uniforms[index], seed, sigma, beta)
        return r.at[index].set(value), (is_found, rounds)

    r, (is_found, rounds) = lax.scan(
        update, cast_varying_like(r, seed, sigma), jnp.arange(n, dtype=jnp.int32)
    )
    evaluations = n * (_MAX_WIDTHS + 1) + _TRIES_PER_ROUND * rounds.sum()
    return r, SliceInfo((~is_found).sum(), evaluations)


def count_required_sweeps(n: int, sigma: Array, beta: int) -> Array:
    """Sweeps from the mode to equilibrium; `benchmarks/convergence.py` measures the margin."""
    relaxation = 1 / (1 / n + beta * sigma**2 / 4)
    return jnp.ceil(24 + 2 * relaxation).astype(jnp.int32)


def run_slice_chains(seeds: Array, sigma: Array, n: int, beta: int) -> tuple[Array, Array]:
    """Run one chain for each seed, from the mode, and return the sorted end points."""
    sigma = jnp.broadcast_to(sigma, len(seeds))
    start = build_mode_table(n, beta).interpolate(sigma) * compute_mode_scale(sigma)[None]
    start += sigma[None] / n**0.5 * sample_normal(seeds, 1, sigma.dtype)

    def run_chain(seed: Array, r: Array, sigma: Array) -> Array:
        length = count_required_sweeps(n, sigma, beta)
        return lax.fori_loop(
            0,
            length,
            lambda step, r: run_sweep(offset_seed(seed, 0, step + 1), r, sigma, beta)[0],
            r,
        )

    ends = jax.vmap(run_chain, (0, 1, 0), 1)(seeds, start, sigma)
    return jnp.sort(ends, axis=0), jnp.ones(len(seeds), bool)
