"""Decide whether to use minibatches, and with which control variate."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.posterior.adaptation.mass_matrix import get_first
from jaxsample.posterior.adaptation.state import AdaptationState, Target, WarmupConfig
from jaxsample.posterior.adaptation.window import Window
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.planning import batch_design, costs
from jaxsample.posterior.planning.batch_design import NUM_POINTS, BatchDesign, Residuals
from jaxsample.posterior.surrogate.batches import choose_block_size
from jaxsample.posterior.surrogate.control_variates import (
    MAX_QUADRATIC,
    ControlVariate,
    expand_energy,
    sum_losses,
)
from jaxsample.posterior.surrogate.energy import Surrogate

# What JAX raises for a loss that has a gradient but no forward or second derivative.
NO_HESSIAN_ERRORS = TypeError, ValueError, NotImplementedError

_MIN_GAIN = 4e5  # for each draw, to repay the compilation of the minibatch executables
_SETUP_COST = 1e6  # a draw's share of compilation, which a rejection wastes too
_MIN_CHECK_ACCEPTANCE = 0.4
_NUM_ANCHORS = 4


class SubsamplingConfig(NamedTuple):
    """Enough to rebuild the minibatch design, whose tables are as long as the data."""

    anchors: np.ndarray  # the control variate's constants are the mean losses at these
    points: np.ndarray  # residuals are measured at these,
    centers: np.ndarray  # and beyond them as seen from these
    gradient: np.ndarray | None = None  # of a Taylor control variate, at the only anchor
    curvature: np.ndarray | None = None
    whitener: np.ndarray | None = None
    gathered_rows: float = 0.0  # in a step, on average
    is_weighted: bool = False

    @property
    def kind(self) -> str:
        if self.gradient is None:
            return "average"
        return "taylor1" if self.curvature is None else "taylor2"

    def build_variate(self, dtype: np.dtype, losses: Any = None) -> ControlVariate:
        if self.gradient is None:
            return ControlVariate("average", losses=losses)
        parts = self.anchors[0], self.gradient, self.curvature, self.whitener
        anchor, gradient, curvature, whitener = jax.tree.map(lambda x: x.astype(dtype), parts)
        return ControlVariate(self.kind, None, anchor, gradient, curvature, whitener, losses)


class Subsampling(NamedTuple):
    config: SubsamplingConfig
    residuals: Residuals

    @property
    def design(self) -> BatchDesign:
        return batch_design.evaluate_design(self.residuals, *self.config[-2:])


def measure_subsampling(
    model: Model, dtype: np.dtype, config: SubsamplingConfig, strata: Any = None
) -> Subsampling:
    variate, anchors = config.build_variate(dtype), config.anchors.astype(dtype)
    residuals = batch_design.measure_residuals(model, variate, anchors, *config[1:3], strata)
    return Subsampling(config, residuals)


def compile_taylor_residuals(model: Model, config: WarmupConfig) -> None:
    """The executable that `measure_subsampling` will need for a second-order control variate."""
    dtype, square = config.layout.dtype, np.zeros((config.size, config.size))
    points = np.zeros((NUM_POINTS, config.size), dtype)
    variate = SubsamplingConfig(points, points, points, points[0], square, square).build_variate(
        dtype
    )
    groups = batch_design.group_points(points, points).astype(dtype)
    batch_design.compute_residual_columns.lower(model, variate, points[:1], groups).compile()


def build_minibatch_target(model: Model, config: WarmupConfig, subsampling: Subsampling) -> Target:
    (options, residuals), design = subsampling, subsampling.design
    surrogate = Surrogate(
        model,
        config.structure.dtype.type(design.rho),
        None,
        options.build_variate(config.layout.dtype, residuals.losses),
        batch_design.build_inclusion(model.dataset, residuals, design),
        block_size=choose_block_size(options.gathered_rows / len(residuals.counts)),
    )
    return Target(
        surrogate,
        sum_losses(model, residuals.losses),
        costs.estimate_batch_step_cost(config, options.gathered_rows, options.kind),
        *costs.plan_checks(config, model, design),
        costs.allows_joint_check(design),
        design.max_accept_prob,
    )


def could_gain(model: Model, config: WarmupConfig, steps_per_draw: float) -> bool:
    """Whether even the smallest useful minibatch would repay the compilation that plans it."""
    saving = costs.estimate_step_cost(config, model.n)
    saving -= costs.estimate_batch_step_cost(config, 100, "taylor2")
    return steps_per_draw * saving > 1.1 * _MIN_GAIN


def _select_points(window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Late draws, from each chain in turn, and the means of their chains."""
    chains = np.arange(NUM_POINTS) % len(window.positions)
    draws = window.start + np.linspace(0.4, 1, NUM_POINTS) * (window.num_draws - 1)
    return window.positions[chains, draws.astype(int)], window.average(window.positions)[chains]


def list_candidates(
    model: Model, config: WarmupConfig, state: AdaptationState, window: Window
) -> list[SubsamplingConfig]:
    """The control variates that are worth measuring. Their anchors need not be a mode."""
    points, index, dtype = _select_points(window), np.arange(_NUM_ANCHORS), config.layout.dtype
    draws = window.start + index * window.num_draws // 16
    average = SubsamplingConfig(window.positions[index % config.num_chains, draws], *points)
    is_quadratic = config.size <= MAX_QUADRATIC
    # The noise of a first-order residual is about size² over the minibatch size.
    if config.structure.is_network or not (is_quadratic or config.size**2 < model.n):
        return [average]
    anchor, basis = window.average(window.positions).mean(0).astype(dtype), None
    if is_quadratic:
        basis = get_first(state.mass_matrix).apply(np.eye(config.size)).T.astype(dtype)
    try:
        sums = jax.device_get(
            expand_energy(model, anchor, basis, dtype.type(0), np.int32(1))[0][1:]
        )
    except NO_HESSIAN_ERRORS:
        return [average]
    if not all(np.isfinite(part).all() for part in jax.tree.leaves(sums)):
        return [average]
    whitener = None if basis is None else np.linalg.inv(basis.astype(float))
    taylor = SubsamplingConfig(anchor[None], *points, sums[0], sums[1], whitener)
    return [taylor] if is_quadratic and config.rho is None else [taylor, average]


def choose_subsampling(
    model: Model, config: WarmupConfig, candidates: list[SubsamplingConfig], steps_per_draw: float
) -> Subsampling | None:
    """The cheapest independent draw, or None for all the data. An unusable `rho` raises."""

    def estimate_cost(candidate: Subsampling, design: BatchDesign) -> float:
        step = costs.estimate_batch_step_cost(config, design.gathered_rows, candidate.config.kind)
        cost = steps_per_draw * step + config.exact * costs.plan_checks(config, model, design).cost
        # Noise wastes trajectories, and then checks.
        return (_SETUP_COST + cost) * (2 / max(design.max_accept_prob, 1e-3) - 1) ** 2 - _SETUP_COST

    automatic, requested, noise = [], [], np.inf
    for options in candidates:
        try:
            candidate = measure_subsampling(model, config.layout.dtype, options)
        except NO_HESSIAN_ERRORS:
            continue
        residuals, cost = candidate.residuals, partial(estimate_cost, candidate)
        if design := batch_design.find_cheapest_design(residuals, cost, config.exact):
            automatic.append((candidate, design))
        if config.rho:
            design = batch_design.find_design_at(residuals, config.rho)
            requested += [(candidate, design)] * design.is_usable
            noise = min(noise, design.noise)
            if design.is_usable and design.noise < 0.1:
                break
    limit = steps_per_draw * costs.estimate_step_cost(config, model.n) - _MIN_GAIN
    pairs = requested or [pair for pair in automatic if estimate_cost(*pair) < limit]
    pair = min(pairs, key=lambda pair: estimate_cost(*pair), default=None)
    if config.rho and not requested:
        raise ValueError(
            f"The chain cannot move at rho = {config.rho:g}: the minibatch energy variance is "
            f"{noise:.2g} (limit {batch_design.MAX_USABLE_NOISE:g}), or rare examples would keep "
            f"it out of the tails. rho = {pair[1].rho if pair else 1:.3g} works, and so does "
            'rho="auto".'
        )
    if pair is None:
        return None
    (options, residuals), design = pair
    is_weighted = design.slots is not None
    return Subsampling(
        options._replace(gathered_rows=design.gathered_rows, is_weighted=is_weighted), residuals
    )


def remains_valid(model: Model, dtype: np.dtype, subsampling: Subsampling, window: Window) -> bool:
    """Whether the design still serves where the chains have moved since it was chosen."""
    minimum = _MIN_CHECK_ACCEPTANCE * subsampling.design.max_accept_prob
    if window.compute_rate("is_accepted") < minimum:
        return False
    points, centers = _select_points(window)
    options = subsampling.config._replace(points=points, centers=centers)
    design = measure_subsampling(model, dtype, options, subsampling.residuals.strata).design
    # Among many rows, some have larger residuals at new points by chance.
    return design._replace(tail_margin=3 * design.tail_margin).is_usable
