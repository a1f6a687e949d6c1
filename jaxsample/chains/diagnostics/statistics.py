"""Rank-normalized split R-hat, and bulk and tail ESS.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). ArviZ gives the same figures,
but takes seconds to import and goes entry by entry. Many short chains get the nested R-hat of
Margossian et al. (arXiv 2110.13017), on the same normal scores.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

MIN_DRAWS = 4
NUM_SUPERCHAINS = 16  # chain k belongs to superchain k mod 16
_MIN_NESTED_CHAINS, _MAX_NESTED_DRAWS = 32, 99
_BLOCK_VALUES = 2**17
_MAX_THREADS = 16
_DIRECT_LAGS = 24  # chains that mix well need no more, and are spared a Fourier transform
_TAIL = 0.05
_SHORT_TIE = 1 / 512  # of all draws. The order within a shorter tie changes no figure by 0.1%.


class Statistics(NamedTuple):
    """Each is shaped like one draw. NaN marks a constant. Too few draws, or draws that are not
    finite, give an infinite R-hat and an ESS of 0.
    """

    r_hat: Any
    ess: Any
    tail_ess: Any


@lru_cache(2)
def _build_score_table(count: int) -> np.ndarray:
    """The normal scores of ranks 1, 1½, 2 and so on."""
    return ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4)).astype(np.float32)


def _compute_normal_scores(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of int64 `keys`, which it overwrites: the scores, and the flat sorting order.

    Each key's last bits make way for its index, since sorting is far faster than argsort.
    """
    rows, count = keys.shape
    width, table = count.bit_length(), _build_score_table(count)
    keys &= -1 << width
    keys |= np.arange(count)
    keys.sort()
    order = keys & ((1 << width) - 1)
    order += count * np.arange(rows)[:, None]
    scores = np.empty(keys.shape, np.float32)
    scores.ravel()[order] = table[::2]
    stride = int(count * _SHORT_TIE) + 1
    tied = np.flatnonzero(
        ((keys[:, stride::stride] ^ keys[:, :-stride:stride]) >> width == 0).any(1)
    )
    if len(tied):
        values = keys[tied] >> width
        starts = np.flatnonzero(np.diff(values, prepend=values[:, :1] - 1))
        lengths = np.diff(starts, append=values.size)
        shared = table[2 * (starts % count) + lengths - 1]
        scores.ravel()[order[tied].ravel()] = np.repeat(shared, lengths)
    return scores, order


def _compute_moments(series: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (entries, chains, draws): the centered series, and variances within and over chains."""
    _, chains, count = series.shape
    means = series.mean(2)
    centered = series - means[..., None]
    within = np.vecdot(centered, centered).sum(1, dtype=float) / (chains * (count - 1))
    return centered, within, within * (1 - 1 / count) + means.var(1, ddof=1, dtype=float)


def _compute_ess(centered: np.ndarray, within: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    entries, chains, count = centered.shape
    total, last, active = np.zeros(entries), np.full(entries, np.inf), np.arange(entries)

    def add_pairs(covariances: np.ndarray, first_lag: int) -> np.ndarray:
        correlations = 1 - (within[active] - covariances / (chains * count)) / overall[active]
        if not first_lag:
            correlations[0] = 1
        pairs = np.minimum(correlations[::2] + correlations[1::2], last[active]).clip(0)
        pairs = np.minimum.accumulate(pairs)
        total[active], last[active] = total[active] + pairs.sum(0), pairs[-1]
        return pairs[-1] > 0

    end, lag = count // 2 * 2, 0
    while len(active) and lag < end:
        if lag < _DIRECT_LAGS:
            lags = range(lag, min(lag + 6, end))
            sums = [np.vecdot(centered[..., k:], centered[..., : count - k]).sum(1) for k in lags]
        else:
            power = abs(np.fft.rfft(centered, 2 * count)) ** 2
            sums = list(np.fft.irfft(power.sum(1)).T[lag:end])
        is_active = add_pairs(np.array(sums), lag)
        active, centered, lag = active[is_active], centered[is_active], lag + len(sums)
    return chains * count / np.maximum(2 * total - 1, 1 / np.log10(chains * count))


def uses_nested_r_hat(num_chains: int, num_draws: int) -> bool:
    return num_chains >= _MIN_NESTED_CHAINS and num_draws <= _MAX_NESTED_DRAWS


def _compute_variance_ratio(scores: np.ndarray, is_nested: bool) -> np.ndarray:
    """R-hat², from the scores of half chains: (entries, 2 · chains, draws)."""
    if is_nested:
        groups = np.tile(np.arange(scores.shape[1] // 2) % NUM_SUPERCHAINS, 2)
        parts = [scores[:, groups == k].reshape(len(scores), -1) for k in range(NUM_SUPERCHAINS)]
        within = np.mean([x.var(1, ddof=1, dtype=float) for x in parts], 0)
        total = within + np.var([x.mean(1) for x in parts], 0, ddof=1, dtype=float)
    else:
        _, within, total = _compute_moments(scores)
    return np.where(
        total > 1e-9, total / within, np.nan
    )  # rounding leaves equal scores some variance


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _diagnose_block(pieces: list[np.ndarray]) -> np.ndarray:
    """Pieces of shape (chains, draws, entries) give a result of shape (3, all their entries)."""
    (chains, draws, _), half = pieces[0].shape, pieces[0].shape[1] // 2
    block = np.concatenate(pieces, 2, dtype=np.result_type(np.float32, *pieces))
    shape, count = (block.shape[2], 2 * chains, half), 2 * chains * half
    values = np.empty(shape)
    values[:, :chains], values[:, chains:] = (
        block[:, start : start + half].transpose(2, 0, 1) for start in (0, draws - half)
    )
    values = values.reshape(-1, count)
    values -= np.median(values[:, :: max(1, count // 5)], 1, keepdims=True)  # keeps the last bits
    values += 0.0  # −0 has other bits than 0
    bits = values.view(np.int64)
    scores, order = _compute_normal_scores(bits ^ ((bits >> 63) & np.iinfo(np.int64).max))
    ranks = [0, count // 2 - 1, count // 2, -1, *(int(p * (count - 1)) for p in (_TAIL, 1 - _TAIL))]
    minimum, below, above, maximum, *quantiles = values.ravel()[order[:, ranks].T][..., None]

    bulk = _compute_moments(scores.reshape(shape))
    tails = [
        _compute_ess(*_compute_moments((values <= q).astype(np.float32).reshape(shape)))
        for q in quantiles
    ]
    values -= (below + above) / 2
    folded = _compute_normal_scores(np.abs(values, out=values).view(np.int64))[0]
    is_nested = uses_nested_r_hat(chains, draws)
    variance_ratios = [
        _compute_variance_ratio(x.reshape(shape), is_nested) for x in (scores, folded)
    ]
    found = np.array([np.sqrt(np.fmax(*variance_ratios)), _compute_ess(*bulk), np.fmin(*tails)])
    found[:, (minimum == maximum).ravel()] = np.nan
    found[:, ~np.isfinite(maximum - minimum).ravel()] = [[np.inf], [0], [0]]
    return found


def _iterate_blocks(columns: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Large leaves are cut, and small ones joined."""
    width = max(1, _BLOCK_VALUES // (columns[0].shape[0] * columns[0].shape[1]))
    block: list[np.ndarray] = []
    for leaf in columns:
        for start in range(0, leaf.shape[2], width):
            block.append(leaf[:, :, start : start + width])
            if sum(piece.shape[2] for piece in block) >= width:
                yield block
                block = []
    if block:
        yield block


def _diagnose_columns(columns: list[np.ndarray]) -> np.ndarray:
    if columns[0].shape[1] < MIN_DRAWS:
        return np.repeat([[np.inf], [0], [0]], sum(leaf.shape[2] for leaf in columns), 1)
    blocks = list(_iterate_blocks(columns))
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        found = (pool.map if len(blocks) > 1 else map)(_diagnose_block, blocks)
        return np.concatenate([np.zeros((3, 0)), *found], 1)


def statistics(draws: Any) -> Statistics:
    """R-hat, bulk ESS and tail ESS of every entry, from one pass.

    Args:
        draws: A pytree with leaves of shape `(chains, draws, ...)`. A complex entry gets the worse
            figures of its two parts.

    Returns:
        Three pytrees with leaves of shape `(...)`.

    Examples:
        >>> draws = {"w": np.random.default_rng(0).normal(size=(4, 1000, 3))}
        >>> bool(js.chains.diagnostics.statistics(draws).r_hat["w"].max() < 1.01)
        True
    """
    leaves, structure = jax.tree.flatten(draws)
    leaves = [np.asarray(leaf) for leaf in leaves]
    leads = {leaf.shape[:2] for leaf in leaves}
    if len(leads) != 1 or len(lead := leads.pop()) < 2 or not lead[0]:
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(f"draws must have leaves of shape (chains, draws, ...), got {shapes}.")
    parts = [(x.real, x.imag) if np.iscomplexobj(x) else (x,) for x in leaves]
    columns = [x.reshape(*lead, np.prod(x.shape[2:], dtype=int)) for part in parts for x in part]
    found = iter(np.split(_diagnose_columns(columns), np.cumsum([x.shape[2] for x in columns]), 1))
    by_leaf = []
    for leaf, part in zip(leaves, parts, strict=True):
        figures = np.array([next(found) for _ in part])
        worst = np.fmax.reduce(figures[:, 0]), *np.fmin.reduce(figures[:, 1:])
        by_leaf.append([x.reshape(leaf.shape[2:]) for x in worst])
    return Statistics(*(jax.tree.unflatten(structure, x) for x in zip(*by_leaf, strict=True)))


def r_hat(draws: Any) -> Any:
    """The worse of the figures for location and for scale. See `statistics`."""
    return statistics(draws).r_hat


def ess(draws: Any) -> Any:
    """The effective sample size of the bulk. See `statistics`."""
    return statistics(draws).ess


def tail_ess(draws: Any) -> Any:
    """The smaller effective sample size of the 5% and 95% quantiles. See `statistics`."""
    return statistics(draws).tail_ess
