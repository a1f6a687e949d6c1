"""Design minibatches: their size, and each example's inclusion probability.

Examples are grouped in strata by the size of their residual (λ/n)(lᵢ − Tᵢ) over the posterior.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.compilation import bounded_jit
from jaxsample._core.dispatch import get_namespace
from jaxsample.posterior.model.data import Dataset, map_data
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.surrogate.batches import Inclusion
from jaxsample.posterior.surrogate.control_variates import ControlVariate

NUM_POINTS = 16
_TAIL_FACTOR = 2.5  # tail probes lie this many times as far from the center as the chains do
_STRATUM_SIZES = 2.0 ** np.arange(-48, 16, 0.5)  # of the strata
_SLOTS_PER_ROW = 4
_HOST_ROWS = 2**16  # at a time, so that NumPy's temporaries do not grow with the data
_MAX_HAZARD = 12.0  # such a row misses one batch in 160,000
_MIN_BATCH = 24
_MAX_NOISE = {True: 1.0, False: 0.02}  # with checks, and without
_MIN_TAIL_MARGIN = 4.0  # so that a design stays valid at other points
MAX_USABLE_NOISE = 5.0  # about a tenth of even the shortest steps are then accepted


class Residuals(NamedTuple):
    """`counts`, `squares` and `depths` have the shape (shards, strata)."""

    counts: np.ndarray
    squares: np.ndarray  # summed, at points that did not determine the strata
    depths: np.ndarray  # how far below 0 any one falls, out in the tails too
    strata: list[np.ndarray]  # of each row of this process's shards
    losses: Array  # the control variate's
    length: int  # of a shard, with its padding


class BatchDesign(NamedTuple):
    gathered_rows: float  # the mean number of rows that a step gathers
    rho: float
    slots: np.ndarray | None  # for a row of each stratum; None for equal probabilities
    noise: float  # the variance of a batch's energy
    tail_margin: float  # the factor by which the tails could be deeper, and still be reached

    @property
    def max_accept_prob(self) -> float:
        """The acceptance probability of an infinitely small step, given this noise."""
        return math.erfc(math.sqrt(self.noise) / 2)

    @property
    def is_usable(self) -> bool:
        return bool(is_within_limits(self.noise, self.tail_margin))


@bounded_jit
def compute_residual_columns(
    model: Model, variate: ControlVariate, anchors: Array, points: Array
) -> Any:
    """`points` has three groups: for the strata, for the noise, and in the tails."""

    def block(examples: Any) -> tuple[Array, Array, Array, Array]:
        constants = jax.vmap(model.losses, (0, None))(anchors, examples).mean(0)
        residual = jax.vmap(jax.vmap(lambda x: variate.residuals(model, x, examples, constants)))
        first, second, tails = model.weight * residual(points)
        depths = jnp.where(tails < 0, -tails, 0).max(0)
        return (first**2).mean(0), (second**2).mean(0), depths, constants

    passes = points.shape[0] * points.shape[1]
    return map_data(block, model.sized(anchors[0], passes), anchors[0], passes=passes)


def group_points(points: Any, centers: Any) -> Any:
    """Half of `points` for the strata, half for the noise, and as many in the tails."""
    xp, signs = get_namespace(points), np.resize([[1], [1], [-1]], (len(points), 1))
    tails = centers + _TAIL_FACTOR * (points - centers) * signs
    return xp.stack([*xp.split(points, 2), tails[: len(points) // 2]])


def measure_residuals(
    model: Model,
    variate: ControlVariate,
    anchors: np.ndarray,
    points: np.ndarray,
    centers: np.ndarray,
    given_strata: list[np.ndarray] | None = None,
) -> Residuals:
    """The variate's constants are the mean losses at `anchors`, which must not be `points`."""
    groups = group_points(points, centers).astype(anchors.dtype)
    *sizes, losses = compute_residual_columns(model, variate, anchors, groups)
    strata: list[np.ndarray] = []
    tables = []
    for index, shard in enumerate(model.dataset.on_host(sizes)):
        own = given_strata[index] if given_strata else np.empty(shard.size, np.uint8)
        table = np.zeros((3, len(_STRATUM_SIZES)))
        for start in range(0, shard.size, _HOST_ROWS):
            rows = slice(start, min(start + _HOST_ROWS, shard.size))
            first, second, depths = (
                np.nan_to_num(x[rows], nan=1e12, posinf=1e12) for x in shard.rows
            )
            if not given_strata:
                size = np.maximum(np.sqrt(first) + depths / 8, _STRATUM_SIZES[0])
                own[rows] = np.minimum(
                    2 * np.log2(size / _STRATUM_SIZES[0]), len(_STRATUM_SIZES) - 1
                )
            table[:2] += [np.bincount(own[rows], x, len(_STRATUM_SIZES)) for x in (None, second)]
            np.maximum.at(table[2], own[rows], depths.astype(float))
        strata.append(own)
        tables.append(table)
    counts, squares, depths = model.dataset.gather(tables).swapaxes(0, 1)
    return Residuals(counts, squares, depths, strata, losses, max(model.dataset.sizes))


def _compute_slot_hazard(residuals: Residuals, gathered_rows: float) -> float:
    return gathered_rows / (_SLOTS_PER_ROW * residuals.length * len(residuals.counts))


def _allocate_slots(residuals: Residuals, hazard: float) -> np.ndarray:
    """Slots in proportion to size, from one to enough for nearly every batch, that fill a shard."""

    def count_slots(log_scale: np.ndarray) -> np.ndarray:
        return np.clip(np.round(2**log_scale * _STRATUM_SIZES), 1, math.ceil(_MAX_HAZARD / hazard))

    low, width = np.full((len(residuals.counts), 1), -20.0), 128.0
    for _ in range(14):
        width /= 2
        used = (count_slots(low + width) * residuals.counts).sum(1, keepdims=True)
        low = np.where(used <= _SLOTS_PER_ROW * residuals.length, low + width, low)
    return count_slots(low)


def measure_design(rho: Any, squares: Any, depths: Any) -> tuple[Any, Any]:
    """The `noise` and `tail_margin` of a `BatchDesign`, for rows or strata at `rho`.

    Where one example's eᵢ is far below log ρᵢ, the surrogate's mass lies on rare minibatches that
    hold it. The chain then never enters that region, and no diagnostic of its draws can tell.
    """
    xp = get_namespace(rho, squares)
    tail_ratio = xp.where(rho > 0.999, 0, depths / rho / (2 - xp.log(rho))).max()
    return ((1 / rho - 1) * squares).sum(), 1 / (tail_ratio + 1e-30)


def is_within_limits(noise: Any, tail_margin: Any) -> Any:
    return (tail_margin > 1) & (noise < MAX_USABLE_NOISE)


def evaluate_design(residuals: Residuals, gathered_rows: float, is_weighted: bool) -> BatchDesign:
    n, hazard = residuals.counts.sum(), _compute_slot_hazard(residuals, gathered_rows)
    slots = _allocate_slots(residuals, hazard) if is_weighted else None
    rho = (
        np.full_like(residuals.counts, gathered_rows / n)
        if slots is None
        else -np.expm1(-hazard * slots)
    )
    mean_rho = float((rho * residuals.counts).sum() / n)
    noise, tail_margin = measure_design(rho, residuals.squares, residuals.depths)
    return BatchDesign(gathered_rows, mean_rho, slots, float(noise), tail_margin)


def _prefer_uniform(uniform: BatchDesign, weighted: BatchDesign) -> BatchDesign:
    """Equal probabilities need no table, so they stay unless weights clearly do better."""
    is_enough = uniform.tail_margin > _MIN_TAIL_MARGIN and uniform.noise < max(
        1e-5, 1.5 * weighted.noise
    )
    return uniform if is_enough or weighted.tail_margin < min(1, uniform.tail_margin) else weighted


def find_design_at(residuals: Residuals, rho: float) -> BatchDesign:
    """The batches whose mean inclusion probability is `rho`."""
    gathered_rows = uniform_rows = rho * residuals.counts.sum()
    for _ in range(12):  # a row that is hit twice counts once
        weighted = evaluate_design(residuals, gathered_rows, True)
        gathered_rows *= rho / weighted.rho
    return _prefer_uniform(evaluate_design(residuals, uniform_rows, False), weighted)


def find_cheapest_design(
    residuals: Residuals, cost: Callable[[BatchDesign], float], exact: bool
) -> BatchDesign | None:
    """Among the designs whose noise is within the limit, if there are any."""
    sizes = _MIN_BATCH * 2 ** np.arange(31.0)  # coarse, so that another key seldom compiles again
    options = (
        _prefer_uniform(
            evaluate_design(residuals, gathered_rows, False),
            evaluate_design(residuals, gathered_rows, True),
        )
        for gathered_rows in sizes[sizes < residuals.counts.sum() / 3]
    )
    valid = [x for x in options if x.tail_margin > _MIN_TAIL_MARGIN and x.noise < _MAX_NOISE[exact]]
    return min(valid, key=cost, default=None)


def build_inclusion(data: Dataset, residuals: Residuals, design: BatchDesign) -> Inclusion | None:
    if design.slots is None:
        return None
    hazard, dtype, shards = (
        _compute_slot_hazard(residuals, design.gathered_rows),
        residuals.losses.dtype,
        [],
    )
    for shard, strata in zip(data.on_host(()), residuals.strata, strict=True):
        slots = design.slots[shard.number].astype(np.int32)
        probabilities = np.ones(residuals.length, dtype)
        probabilities[: len(strata)] = (-np.expm1(-hazard * slots)).astype(dtype)[strata]
        owned = np.repeat(np.arange(len(strata), dtype=np.int32), slots[strata])
        padding = _SLOTS_PER_ROW * residuals.length - len(owned)
        owners = np.pad(owned, (0, padding), constant_values=-1)
        shards.append(Inclusion(probabilities, owners, np.array([-math.expm1(-hazard)], dtype)))
    return data.from_host(shards)
