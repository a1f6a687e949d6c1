"""Expectation-maximization for mixtures of Riemannian or wrapped Gaussians.

A step decomposes each matrix once for each component. That gives its density, and also the sums
from which the means take one damped step towards their Karcher means. The data are filter
banks of shape (rows, bands, n, n), whose bands are independent within a component.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.cluster.vq import vq

from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._engine.blocks import (
    BlockPlan,
    Blocks,
    make_fixed_plan,
    split_weighted,
    sum_blocks,
)
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._fit import shrinkage
from jaxsample.spd._fit.components import (
    ComponentConfig,
    Components,
    estimate_scales,
    fit_groups,
    stack_trees,
)
from jaxsample.spd._fit.features import (
    compute_tangent_features,
    fit_base_points,
    scale_to_effective_count,
)
from jaxsample.spd._fit.karcher import apply_tangent_step
from jaxsample.spd._fit.shrinkage import Moments
from jaxsample.spd._linalg.coordinates import from_coordinates, get_beta
from jaxsample.spd._linalg.covariance import compute_normal_log_density, compute_precision
from jaxsample.spd._linalg.hyperbolic import x_coth_x
from jaxsample.spd._linalg.logarithm import compute_block_logarithm, compute_log_volume
from jaxsample.spd._linalg.products import matmul
from jaxsample.spd._linalg.whitening import Whitening, compute_whitening
from jaxsample.spd._spectrum.normalizer import compute_log_z

_MAX_BLOCK_SIZE = 448  # so that 1,000 matrices fill at least two threads
_START_ENTRIES, _MAX_START_MATRICES, _START_PER_COMPONENT = 2**21, 2048, 40
_LLOYD_STEPS = 20
_K_MEANS_RUNS = 2  # for each restart, which takes the run of least inertia
_TRIAL_STEPS = 12  # for each restart, before only the best continues
_MIN_COMPONENT_COUNT = 1e-3  # a component with a lower effective count is empty


class EMState(NamedTuple):
    components: Components
    log_likelihood: float  # the mean over the matrices, before the last step
    num_steps: int
    is_converged: bool


class _SufficientStatistics(NamedTuple):
    moments: Moments
    gradient: Tensor  # of the tangent vectors
    curvature: Tensor  # of a bound on the Hessian of d²/2
    log_likelihood: Tensor


def _run_e_step(
    block: tuple[Array, Array],
    whitenings: Whitening,
    offsets: Array,
    precisions: Tensor,
    bases: Array | None,
    is_wrapped: bool,
) -> tuple[_SufficientStatistics, None]:
    x, weights = block
    band_count = x.shape[1]
    bands = jnp.arange(len(whitenings.matrix), dtype=jnp.int32) % band_count

    def evaluate_component(row: tuple[Whitening, Tensor, Array]) -> tuple[Array, Array, Array]:
        t, spectrum = compute_block_logarithm(
            x[:, row[2]], jax.tree.map(lambda part: part[None], row[0])
        )
        if is_wrapped:
            density = compute_normal_log_density(t, row[1]) - compute_log_volume(spectrum)
        else:
            density = -(spectrum.logs**2).sum(1) * row[1] / 2
        return t, density, x_coth_x((spectrum.logs[:, -1] - spectrum.logs[:, 0]) / 2)

    t, densities, curvatures = lax.map(evaluate_component, (whitenings, precisions, bands))
    joint = densities.reshape(-1, band_count, len(x)).sum(1) + offsets[:, None]
    totals = jax.nn.logsumexp(joint, 0)
    shares = jnp.repeat(jnp.exp(joint - totals[None]) * weights[None], band_count, 0)
    moments = jax.vmap(shrinkage.compute_moments)(t, shares, bases)
    gradient = matmul(shares[:, None], t)[:, 0]
    return _SufficientStatistics(
        moments, gradient, (shares * curvatures).sum(1), (weights * totals).sum()
    ), None


def run_em_step(
    sample: Blocks, plan: BlockPlan, state: Components, model: ComponentConfig
) -> tuple[Components, float]:
    """The next components, and the mean log-likelihood of these."""
    n, whitenings = plan.n, compute_whitening(state.means, state.means.dtype, is_symmetric=True)
    offsets, band_count = np.log(state.weights), len(state.means) // len(state.weights)
    if model.is_wrapped:
        precisions = compute_precision(state.scales)
    else:
        log_normalizers = compute_log_z(state.scales, n, get_beta(state.means)).reshape(
            -1, band_count
        )
        precisions, offsets = state.scales**-2, offsets - log_normalizers.sum(1)
    shared = whitenings, offsets, precisions, state.bases
    sums, _ = sum_blocks(_run_e_step, sample, *shared, plan=plan, is_wrapped=model.is_wrapped)
    if not np.isfinite(sums.log_likelihood):
        raise np.linalg.LinAlgError
    counts = sums.moments.total
    # The Hessian lies between 1 and its bound, and their mean is the best single step length.
    lengths = np.where(
        counts < _MIN_COMPONENT_COUNT, 0, 2 / (counts + sums.curvature + _MIN_COMPONENT_COUNT**2)
    )
    steps = from_coordinates(sums.gradient * lengths[:, None], n)
    means = apply_tangent_step(np.linalg.inv(whitenings.matrix), steps)
    rows = [jax.tree.map(itemgetter(k), (sums.moments, state.bases)) for k in range(len(counts))]
    moments = [
        part if part.total >= _MIN_COMPONENT_COUNT else _make_singleton_moments(part)
        for part, _ in rows
    ]
    bases = [basis for _, basis in rows]
    counts = counts[::band_count]
    following = Components(
        np.maximum(counts, _MIN_COMPONENT_COUNT**2) / counts.sum(),
        means,
        estimate_scales(moments, bases, means, model),
        stack_trees(list(map(shrinkage.update_basis, moments, bases, strict=True))),
    )
    return following, float(sums.log_likelihood / counts.sum())


def _make_singleton_moments(like: Moments) -> Moments:
    """An empty component keeps its mean and takes the pooled variance, with negligible weight."""
    one = np.ones_like(like.total)
    return jax.tree.map(np.zeros_like, like)._replace(total=one, total_square=one)


def _run_k_means(
    rng: np.random.Generator, t: Tensor, weights: np.ndarray, count: int
) -> np.ndarray:
    """Centroids from greedy k-means++ and Lloyd's steps. SciPy's own fails on repeated points."""
    centers = t[rng.choice(len(t), 1, p=weights / weights.sum())]
    for _ in range(count - 1):
        squares = vq(t, centers)[1].astype(float) ** 2 + np.finfo(float).tiny
        scores = weights * squares
        drawn = t[rng.choice(len(t), 2 + int(np.log(count)), p=scores / scores.sum())]
        left = [weights @ np.minimum(squares, ((t - point) ** 2).sum(1)) for point in drawn]
        centers = np.r_[centers, drawn[[np.argmin(left)]]]
    for _ in range(_LLOYD_STEPS):
        members = (vq(t, centers)[0] == np.arange(count)[:, None]) * weights
        sizes = members.sum(1, keepdims=True)
        previous, centers = centers, np.where(sizes, members @ t / sizes, centers).astype(t.dtype)
        if np.array_equal(previous, centers):
            break
    return centers


def initialize_components(
    rng: np.random.Generator,
    x: np.ndarray,
    weights: np.ndarray,
    count: int,
    model: ComponentConfig,
    num_restarts: int,
) -> list[Components]:
    """Cluster a subsample in one tangent space, and fit a component to each cluster."""
    size = max(_START_PER_COMPONENT * count, min(_MAX_START_MATRICES, _START_ENTRIES // x[0].size))
    rows = rng.permutation(len(x))[:size]
    x, weights = x[rows], weights[rows]
    t = compute_tangent_features(x, fit_base_points(x, weights))

    def initialize_restart() -> Components:
        runs = [
            vq(t, _run_k_means(rng, t, weights.astype(float), count)) for _ in range(_K_MEANS_RUNS)
        ]
        labels = min(runs, key=lambda run: weights @ run[1] ** 2)[0]
        indices = [np.flatnonzero(labels == k) for k in range(count)]
        indices = [own if len(own) else rng.integers(len(x), size=1) for own in indices]
        return fit_groups([(x[own], weights[own]) for own in indices], model)

    return [initialize_restart() for _ in range(num_restarts)]


def split_into_blocks(x: np.ndarray, weights: np.ndarray) -> tuple[Blocks, BlockPlan]:
    plan = make_fixed_plan(x.shape[-1], _MAX_BLOCK_SIZE)
    return split_weighted(x, scale_to_effective_count(weights), plan), plan


@override_compilation(False)  # only the E step compiles, once for any number of matrices
def run_em(
    rng: np.random.Generator,
    x: np.ndarray,
    weights: np.ndarray,
    count: int,
    model: ComponentConfig,
    num_restarts: int,
    max_steps: int,
    tolerance: float,
) -> EMState:
    sample, plan = split_into_blocks(x, weights)

    def run_until(state: EMState, last_step: int) -> EMState:
        while state.num_steps < last_step and not state.is_converged:
            components, log_likelihood = run_em_step(sample, plan, state.components, model)
            is_converged = abs(log_likelihood - state.log_likelihood) < tolerance
            state = EMState(components, log_likelihood, state.num_steps + 1, is_converged)
        return state

    trials = [
        run_until(EMState(start, -np.inf, 0, False), min(_TRIAL_STEPS, max_steps))
        for start in initialize_components(
            rng, x, weights, count, model, num_restarts if count > 1 else 1
        )
    ]
    return run_until(max(trials, key=lambda trial: trial.log_likelihood), max_steps)
