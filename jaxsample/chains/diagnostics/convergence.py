"""Convergence of all the entries of a draw, with the worst of them by name."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import chdtri

from jaxsample.chains.diagnostics.statistics import (
    NUM_SUPERCHAINS,
    Statistics,
    statistics,
    uses_nested_r_hat,
)

_AMPLE_ESS_PER_CHAIN, _AMPLE_POOLED_ESS, _MAX_AUTOCORRELATION_TIME = 100, 400, 8
_FALSE_ALARM_RATE = 0.01
_MIN_R_HAT_LIMIT = 1.01
_NUM_NAMED = 5


class Entry(NamedTuple):
    path: str  # such as "effects[1]"
    r_hat: float
    ess: float
    tail_ess: float

    def __str__(self) -> str:
        tail = "" if math.isnan(self.tail_ess) else f", tail ESS {self.tail_ess:.0f}"
        return f"{self.path} (R-hat {self.r_hat:.3f}, ESS {self.ess:.0f}{tail})"


class Diagnosis(NamedTuple):
    statistics: Statistics  # of every entry
    num_entries: int
    num_failing: int
    num_constant: int  # they neither pass nor fail
    worst: tuple[Entry, ...]  # the few that are nearest to a limit, or furthest past it
    max_r_hat: float  # this and the next two are NaN if every entry is constant
    min_ess: float
    min_tail_ess: float
    r_hat_limit: float
    ess_limit: float  # for the bulk and the tails
    is_nested: bool = False  # whether R-hat compares superchains

    @property
    def is_converged(self) -> bool:
        return not self.num_failing and self.num_constant < self.num_entries

    @property
    def failing(self) -> tuple[Entry, ...]:
        """The worst few of the entries that are past a limit."""
        return self.worst[: self.num_failing]

    def __str__(self) -> str:
        if self.num_constant == self.num_entries:
            return "Every entry of the draws is constant."
        limits = f"R-hat {self.r_hat_limit:.3f}, ESS {self.ess_limit:.0f}"
        if self.is_converged:
            return f"No entry of {self.num_entries:,} is past the limits ({limits})."
        return (
            f"{self.num_failing:,} of {self.num_entries:,} entries are past the limits ({limits}). "
            f"The worst: {', '.join(map(str, self.failing[:3]))}."
        )


def compute_limits(num_chains: int, num_draws: int, num_entries: int) -> tuple[float, float]:
    """The largest R-hat and the smallest ESS that pass.

    The worst of many estimates is far from the truth. So both allow for the chi-squared scatter of
    the group means in a stationary run. That run has 100 effective draws a chain, or for many
    chains 400 in all and at least one for every 8 draws.
    """
    pooled_ess = max(_AMPLE_POOLED_ESS, num_chains * num_draws / _MAX_AUTOCORRELATION_TIME)
    ample_ess, num_groups = min(_AMPLE_ESS_PER_CHAIN * num_chains, pooled_ess), 2 * num_chains
    if uses_nested_r_hat(num_chains, num_draws):
        ample_ess, num_groups = _AMPLE_POOLED_ESS, NUM_SUPERCHAINS

    def compute_excess(count: int) -> float:
        """Of R-hat² over 1. Each entry has a figure for location, and one for scale."""
        scatter = chdtri(num_groups - 1, _FALSE_ALARM_RATE / (2 * count)) / (num_groups - 1)
        return float(scatter) * num_groups / ample_ess

    worst = compute_excess(max(num_entries, 1))
    return max(math.sqrt(1 + worst), _MIN_R_HAT_LIMIT), ample_ess / 2 * compute_excess(1) / worst


def format_entry_path(tree: Any, index: int, root: str) -> str:
    """The name of one entry of the flattened tree. `root` stands in where the tree has no name."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if index < np.size(leaf):
            names = [jax.tree_util.keystr((key,), simple=True) for key in path]
            name = "".join(f"[{x}]" if x.isdigit() else f".{x}" for x in names)
            indices = list(map(int, np.unravel_index(index, np.shape(leaf))))
            return (name[1:] if name.startswith(".") else root + name) + (
                str(indices) if indices else ""
            )
        index -= np.size(leaf)
    raise IndexError(index)


def diagnose(draws: Any, root: str = "draws") -> Diagnosis:
    """Judge every entry by its R-hat and its bulk and tail ESS.

    Args:
        draws: A pytree with leaves of shape `(chains, draws, ...)`.
        root: The name of a tree that is a bare array or a list.

    Returns:
        The figures, whether they pass, and the worst entries. Its `str` is a sentence.

    Examples:
        >>> effects = np.random.default_rng(0).normal(size=(4, 1000, 3))
        >>> effects[0, :, 1] += 2
        >>> diagnosis = js.chains.diagnose({"effects": effects})
        >>> diagnosis.is_converged, [entry.path for entry in diagnosis.failing]
        (False, ['effects[1]'])
    """
    found = statistics(draws)
    r_hat, ess, tail = (np.concatenate([x.ravel() for x in jax.tree.leaves(t)]) for t in found)
    varying = np.flatnonzero(~np.isnan(ess))
    shape = np.shape(jax.tree.leaves(draws)[0])[:2]
    r_hat_limit, ess_limit = compute_limits(shape[0], shape[1], len(varying))
    with np.errstate(divide="ignore"):
        limit_ratio = np.fmax((r_hat - 1) / (r_hat_limit - 1), ess_limit / np.fmin(ess, tail))[
            varying
        ]
    worst = tuple(
        Entry(format_entry_path(found.ess, i, root), float(r_hat[i]), float(ess[i]), float(tail[i]))
        for i in varying[np.argsort(-limit_ratio, kind="stable")[:_NUM_NAMED]]
    )
    return Diagnosis(
        found,
        num_entries=len(ess),
        num_failing=int((limit_ratio > 1).sum()),
        num_constant=len(ess) - len(varying),
        worst=worst,
        max_r_hat=float(np.fmax.reduce(r_hat, initial=np.nan)),
        min_ess=float(np.fmin.reduce(ess, initial=np.nan)),
        min_tail_ess=float(np.fmin.reduce(tail, initial=np.nan)),
        r_hat_limit=r_hat_limit,
        ess_limit=ess_limit,
        is_nested=uses_nested_r_hat(*shape),
    )
