"""Eigenvalues of many symmetric tridiagonal matrices at once, with no LAPACK call."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.loops import align_size, cast_varying_like, materialize_tree
from jaxsample.spd._linalg.products import max_rows

Pair = tuple[Array, Array]

_RADIUS = 2.5  # scaled to this, the minors of a Hermite matrix stay within float32's range
_EVEN_ROUNDS, _SINGLE_ROUNDS, _MAX_DOUBLE_ROUNDS = 22, 25, 32
_ROUNDS_PER_CHECK = 4
_ISOLATION = 32  # a root's gap over its error, from which three Newton steps reach float64
_MAX_UNSEGMENTED_SIZE, _SEGMENT_SIZE = 64, 32
_RESCALED_ROWS = 4


def _get_word_type(x: Array) -> type[np.integer]:
    return np.dtype(f"uint{jnp.finfo(x.dtype).bits}").type


def _compute_rescaling_factor(a: Array, b: Array) -> Array:
    """A power of two near 1 / max(|a|, |b|), from the bits, which costs less than a division."""
    limits, word = jnp.finfo(a.dtype), _get_word_type(a)
    ones = 2**limits.nexp - 1
    bits = lax.bitcast_convert_type(jnp.maximum(abs(a), abs(b)), word) & word(ones << limits.nmant)
    return lax.bitcast_convert_type(word((ones - 1) << limits.nmant) - bits, a.dtype)


def _scan_in_segments[State](
    advance_segment: Callable[[State, Array, Array], State],
    state: State,
    diagonal: Array,
    links: Array,
) -> State:
    """In one piece, a long recurrence would leave the floats' range and not vectorize."""
    # The padding is a diagonal block, with eigenvalues above all the others.
    padding = [(0, -len(diagonal) % _SEGMENT_SIZE), (0, 0), (0, 0)]
    rows = jnp.pad(diagonal, padding, constant_values=2 * _RADIUS), jnp.pad(links, padding)
    rows = jax.tree.map(lambda x: x.reshape(-1, _SEGMENT_SIZE, *x.shape[1:]), rows)
    start = cast_varying_like(state, diagonal, links)
    return lax.scan(lambda state, part: (advance_segment(state, *part), None), start, rows)[0]


def _count_below(diagonal: Array, links: Array, x: Array, rescales: bool) -> Array:
    """The number of eigenvalues below x: the changes of sign among the leading minors of T − x."""
    word, bits = _get_word_type(x), jnp.finfo(x.dtype).bits

    def advance(previous: Array, minor: Array, diagonal: Array, links: Array) -> tuple[Array, ...]:
        below, signs = jnp.zeros(x.shape, word), jnp.zeros(x.shape, word)
        for k, (entry, link) in enumerate(zip(diagonal, links, strict=True), 1):
            previous, minor = minor, (entry - x) * minor - link * previous
            signs = signs << word(1) | lax.bitcast_convert_type(minor, word) >> word(bits - 1)
            if k % (bits - 1) == 0 or k == len(diagonal):
                changes = (signs ^ signs >> word(1)) & word(2 ** ((k - 1) % (bits - 1) + 1) - 1)
                below += lax.population_count(changes)
            if rescales and k % _RESCALED_ROWS == 0:
                scale = _compute_rescaling_factor(previous, minor)
                previous, minor = previous * scale, minor * scale
        return previous, minor, below

    def advance_segment(state: Array, diagonal: Array, links: Array) -> Array:
        # Only the minors' ratio matters. As one complex number, the state takes one kernel.
        previous, minor = jnp.clip(state.real, -1, 1), 1 / jnp.maximum(abs(state.real), 1)
        previous, minor, below = advance(previous, minor, diagonal, links)
        return lax.complex(previous / minor, state.imag + below.astype(np.int32).astype(x.dtype))

    zeros = jnp.zeros_like(x)
    if len(diagonal) <= _MAX_UNSEGMENTED_SIZE:
        return advance(zeros, zeros + 1, diagonal, links)[2]
    return _scan_in_segments(advance_segment, lax.complex(zeros, zeros), diagonal, links).imag


def _compute_newton_step(diagonal: Array, links: Array, x: Array) -> Array:
    """det(T − x) over its slope, in float64."""

    def advance(minors: Pair, slopes: Pair, diagonal: Array, links: Array) -> tuple[Pair, Pair]:
        for entry, link in zip(diagonal, links, strict=True):
            shift = entry - x
            slopes = slopes[1], shift * slopes[1] - link * slopes[0] - minors[1]
            minors = minors[1], shift * minors[1] - link * minors[0]
        return minors, slopes

    def advance_segment(state: Pair, diagonal: Array, links: Array) -> Pair:
        scale = _compute_rescaling_factor(state[0].real, state[0].imag)
        minors, slopes = ((pair.real * scale, pair.imag * scale) for pair in state)
        minors, slopes = advance(minors, slopes, diagonal, links)
        return lax.complex(*minors), lax.complex(*slopes)

    zeros = jnp.zeros_like(x)
    if len(diagonal) <= _MAX_UNSEGMENTED_SIZE:
        minors, slopes = advance((zeros, zeros + 1), (zeros, zeros), diagonal, links)
        return minors[1] / slopes[1]
    start = lax.complex(zeros, zeros + 1), lax.complex(zeros, zeros)
    end = _scan_in_segments(advance_segment, start, diagonal, links)
    return end[0].imag / end[1].imag


def _find_roots(diagonal: Array, links: Array, rank: np.ndarray, is_evenly_spaced: bool) -> Array:
    """Each row of the first two broadcasts with `rank`, the indices of the sorted roots."""
    is_double = diagonal.dtype == jnp.float64
    coarse = [x.astype(jnp.float32) if is_evenly_spaced else x for x in (diagonal, links)]

    def bisect(_: Array, state: Pair) -> Pair:
        x, step = state[0], state[1] / 2
        below = _count_below(coarse[0], coarse[1], x, rescales=not (is_evenly_spaced or is_double))
        return jnp.where(below > rank.astype(below.dtype), x - step, x + step), step

    def has_unresolved_gaps(state: Pair) -> Array:
        x, step = state
        is_close = (x[1:] - x[:-1] < _ISOLATION * step).any()
        return is_close & (step > _RADIUS * 2.0**-_MAX_DOUBLE_ROUNDS)

    middles = jnp.zeros(np.broadcast_shapes(diagonal.shape[1:], rank.shape), coarse[0].dtype)
    rounds, radius = _EVEN_ROUNDS if is_evenly_spaced else _SINGLE_ROUNDS, _RADIUS
    if (
        len(diagonal) > _MAX_UNSEGMENTED_SIZE
    ):  # one round on a grid does the work of the first several
        rounds, radius = rounds + 1 - rank.size.bit_length(), _RADIUS / rank.size
        tops = middles + ((2 * rank + 2) * radius - _RADIUS).astype(middles.dtype)
        counts = materialize_tree(_count_below(coarse[0], coarse[1], tops, rescales=False))
        cells = jax.vmap(partial(jnp.searchsorted, v=rank[0].astype(middles.dtype), side="right"))
        middles = (2 * cells(counts).astype(middles.dtype) + 1) * radius - _RADIUS
    start = cast_varying_like((middles, jnp.asarray(radius, middles.dtype)), diagonal, links)
    if is_evenly_spaced or not is_double:
        roots, error = lax.fori_loop(0, rounds, bisect, start)
    else:
        roots, error = lax.while_loop(
            has_unresolved_gaps, partial(lax.fori_loop, 0, _ROUNDS_PER_CHECK, bisect), start
        )
    if not is_double:
        return roots

    def refine_root(_: Array, x: Array) -> Array:
        return x - jnp.clip(
            jnp.nan_to_num(_compute_newton_step(diagonal, links, x)), -4 * error, 4 * error
        )

    return lax.fori_loop(0, 2 if is_evenly_spaced else 3, refine_root, roots.astype(jnp.float64))


def compute_eigenvalues(
    diagonal: Array, off_square: Array, *, is_evenly_spaced: bool = True
) -> Array:
    """Ascending eigenvalues, from the diagonal (n, lanes) and squared off-diagonal (n−1, lanes).

    A spectrum that `is_evenly_spaced`, like a Hermite matrix's, is bisected in float32. Others
    cost more, and are accurate where their gaps exceed a millionth of the largest eigenvalue.
    """
    # Gershgorin's bound: a row's two off-diagonal entries sum to at most twice the larger.
    n, ends = len(diagonal), jnp.maximum(abs(diagonal[:-1]), abs(diagonal[1:]))
    scale = _RADIUS / max_rows(ends + 2 * jnp.sqrt(off_square))[None]
    diagonal, links = diagonal * scale, jnp.pad(off_square * scale**2, [(1, 0), (0, 0)])
    if not is_evenly_spaced:  # with a link of zero, two minors in a row could vanish
        diagonal, links = materialize_tree((diagonal, links + jnp.finfo(links.dtype).eps ** 2 / 16))
    if n <= _MAX_UNSEGMENTED_SIZE:
        return (
            _find_roots(diagonal[:, None], links[:, None], np.arange(n)[:, None], is_evenly_spaced)
            / scale
        )
    # Large matrices come in few lanes, so their eigenvalues fill the vector unit instead.
    roots = _find_roots(
        diagonal[..., None], links[..., None], np.arange(align_size(n))[None], is_evenly_spaced
    )
    return roots[:, :n].T / scale
