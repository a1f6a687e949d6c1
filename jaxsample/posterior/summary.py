"""The table that a printed result shows: a row of estimates and diagnostics for each entry."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from jaxsample.chains.diagnostics import Statistics

_HEADER = ("", "mean", "sd", "5%", "95%", "ESS", "tail ESS", "R-hat")
_MAX_ROW_COUNT = 30
_MAX_LEAF_COUNT = 15
_MAX_DIGIT_COUNT = 9


def _select_entries(statistics: Statistics, count: int) -> list[int]:
    """Flat indices of a leaf's first entries, and of those with the worst R-hat and ESS."""
    r_hat, ess = np.ravel(statistics.r_hat), np.ravel(np.fmin(statistics.ess, statistics.tail_ess))
    worst = np.nan_to_num(r_hat, nan=0).argmax(), np.nan_to_num(ess, nan=np.inf).argmin()
    ranked = dict.fromkeys([*map(int, worst), *range(min(count, r_hat.size))])
    return sorted(itertools.islice(ranked, count))


def _format_row(label: str, draws: np.ndarray, r_hat: float, *sizes: float) -> tuple[str, ...]:
    draws = np.asarray(draws, complex if np.iscomplexobj(draws) else float)
    with np.errstate(all="ignore"):  # draws that are not finite
        mean, sd = draws.mean(), draws.std()
        # Enough digits to resolve a tenth of the sd.
        digits = np.nan_to_num(np.ceil(np.log10(abs(mean) / sd)) + 2, posinf=0, neginf=0)
        digits = int(np.clip(digits, 3, _MAX_DIGIT_COUNT))
        interval = ["", ""]
        if not np.iscomplexobj(draws):
            interval = [f"{x:.{digits}g}" for x in np.quantile(draws, [0.05, 0.95])]
    diagnostics = [*(f"{size:.0f}" for size in sizes), f"{r_hat:.3f}"]
    if math.isnan(r_hat):  # a constant
        diagnostics = [""] * len(diagnostics)
    return label, f"{mean:.{digits}g}", f"{sd:.3g}", *interval, *diagnostics


def _list_leaf_rows(name: str, draws: Any, statistics: Statistics, count: int) -> list[tuple]:
    shape, rows = draws.shape[2:], []
    for flat_index in _select_entries(statistics, count):
        index = np.unravel_index(flat_index, shape)
        label = f"{name}[{', '.join(map(str, index))}]" if shape else name
        figures = (float(np.asarray(x)[index]) for x in statistics)
        rows.append(_format_row(label, np.asarray(draws)[:, :, *index], *figures))
    if omitted_count := math.prod(shape) - len(rows):
        rows.append((f"{name}: {omitted_count:,} more",))
    return rows


def format_summary_table(draws: Any, statistics: Statistics) -> str:
    """For draws with leaves of shape `(chains, draws, ...)`, and statistics shaped like one draw.

    A large model is shortened. The entries with the worst diagnostics always stay.
    """
    by_leaf = zip(jax.tree.leaves_with_path(draws), *map(jax.tree.leaves, statistics), strict=True)
    leaves = [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "theta", leaf, Statistics(*rest))
        for (path, leaf), *rest in by_leaf
        if leaf.size
    ]
    omitted_count = max(len(leaves) - _MAX_LEAF_COUNT, 0)
    r_hats = [np.nan_to_num(figures.r_hat, nan=0).max() for _, _, figures in leaves]
    leaves = [leaves[index] for index in sorted(np.argsort(r_hats, stable=True)[omitted_count:])]
    sizes = np.array([math.prod(leaf.shape[2:]) for _, leaf, _ in leaves])
    count = max(
        n for n in range(2, _MAX_ROW_COUNT + 1) if np.minimum(sizes, n).sum() <= _MAX_ROW_COUNT
    )
    rows: list[tuple] = [_HEADER]
    for leaf in leaves:
        rows += _list_leaf_rows(*leaf, count)
    widths = [max(map(len, column)) for column in zip(*(x for x in rows if x[1:]), strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=False)])
        for label, *cells in rows
    ]
    lines += [f"and {omitted_count:,} more arrays"] * bool(omitted_count)
    return "\n".join(f"  {line}".rstrip() for line in lines)
