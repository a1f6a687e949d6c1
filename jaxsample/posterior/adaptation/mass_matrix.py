"""Estimate a mass matrix from draws and their gradients.

The estimate minimizes the Fisher divergence (Seyboldt, Carlson and Carpenter, arXiv 2603.18845):
its inverse is the geometric mean of Cov(θ) and Cov(gradient)⁻¹. For a Gaussian that is exact, even
before the chains have mixed.
"""

from typing import Any

import jax
import numpy as np

from jaxsample._core.dispatch import call_linalg, choose_branch, get_namespace, run_for
from jaxsample.posterior.adaptation.window import Window
from jaxsample.posterior.kernels.mass_matrix import MassMatrix

MAX_DENSE_SIZE = 256  # beyond this, warmup has too few draws for a covariance
_MAX_RANK, _MAX_LOW_RANK_ENTRIES = 48, 2**21
_MIN_EIGENVALUE_RATIO = 1.35  # directions that are closer to 1 keep the diagonal
_MAX_GRAM_ROWS = 384
_MAX_SCALE_CHANGE, _MAX_FLAT_SCALE = 1e3, 1e6


def build_diagonal(scales: Any) -> MassMatrix:
    """All mass matrices of a run have the same parts, so that they share one executable."""
    xp, size = get_namespace(scales), scales.shape[1]
    if size <= MAX_DENSE_SIZE:
        return MassMatrix(scales, xp.eye(size, dtype=scales.dtype)[None])
    if not (rank := min(_MAX_RANK, _MAX_LOW_RANK_ENTRIES // size)):
        return MassMatrix(scales)
    zeros = xp.zeros((1, rank, size), scales.dtype)
    return MassMatrix(scales, None, zeros, zeros[..., 0])


def get_first(mass_matrix: MassMatrix) -> MassMatrix:
    """Without the leading axis."""
    return jax.tree.map(lambda x: x[0], mass_matrix)


def _estimate_scales(
    variances: Any, gradient_variances: Any, previous: Any, is_bounded: Any
) -> Any:
    """Bounded and flat coordinates use the positions alone."""
    xp = get_namespace(variances)
    by_position = xp.minimum(xp.sqrt(variances) * xp.where(is_bounded, 1, 3), _MAX_FLAT_SCALE)
    scales = (variances / gradient_variances) ** 0.25
    scales = xp.where(is_bounded | (gradient_variances == 0), by_position, scales)
    # A coordinate that rounding held fixed, while others moved, needs a larger step.
    fallback = previous * xp.where((variances > 0).any(-1, keepdims=True), 10, 1)
    scales = xp.where(xp.isfinite(scales) & (variances > 0), scales, fallback)
    return xp.clip(scales, previous / _MAX_SCALE_CHANGE, previous * _MAX_SCALE_CHANGE)


def estimate_chain_scales(mass_matrix: MassMatrix, window: Window) -> Any:
    """A diagonal for each chain, with the shape (chains, d)."""
    variances = map(window.compute_variances, (window.positions, window.gradients))
    return _estimate_scales(next(variances), next(variances), mass_matrix.scales, False)


def _compute_power(matrix: Any, exponent: float) -> Any:
    values, vectors = call_linalg("eigh", matrix)
    floor = 4 * np.finfo(matrix.dtype).eps * values[-1]
    return (vectors * get_namespace(matrix).maximum(values, floor) ** exponent) @ vectors.T


def _factor_geometric_mean(covariance: Any, gradient_covariance: Any, ridge: Any) -> Any:
    """F, where FFᵀ is the mean of `covariance` and `gradient_covariance`⁻¹, with shrinkage."""
    xp = get_namespace(covariance)
    diagonal = xp.sqrt(xp.diag(covariance) * xp.diag(gradient_covariance))
    added = xp.diag(xp.where(diagonal > 0, ridge * diagonal, 1))
    root = _compute_power(covariance + added, 0.5)
    return root @ _compute_power(root @ (gradient_covariance + added) @ root, -0.25)


def _estimate_dense(z: Any, g: Any, factor: Any, count: Any) -> Any:
    """Each pass works in the coordinates of the one before, so any conditioning is resolved."""

    def refine(_: Any, factor: Any) -> Any:
        positions, gradients = z @ call_linalg("inv", factor).T, g @ factor
        covariances = positions.T @ positions / count, gradients.T @ gradients / count
        return factor @ _factor_geometric_mean(*covariances, 0.5 * len(factor) / count)

    return run_for(2, refine, factor)


def _estimate_low_rank(z: Any, g: Any, previous: Any, count: Any) -> tuple[Any, Any]:
    """Eigenvectors and gains, within the span of the leading combinations of draws.

    Gradient − position is 0 in the directions that the diagonal already fits, so its principal
    components select the combinations.
    """
    xp, rank, stride = get_namespace(z), len(previous), -(-len(z) // _MAX_GRAM_ROWS)
    subsets, width = (z[::stride], g[::stride]), min(rank // 2 + 8, len(z) // 8) or 1
    residuals = subsets[1] - subsets[0]
    weights = call_linalg("eigh", residuals @ residuals.T)[1][:, -2 * width :].T
    span = xp.vstack([weights @ subsets[0], weights @ subsets[1], previous])
    span /= xp.linalg.norm(span, axis=1, keepdims=True) + 1e-30
    values, vectors = call_linalg("eigh", span @ span.T)
    is_independent = values > np.finfo(span.dtype).eps ** 0.5
    basis = (vectors * is_independent * xp.where(is_independent, values, 1) ** -0.5).T @ span
    z, g, ridge = z @ basis.T, g @ basis.T, 0.02 * is_independent.sum() / count
    factor = _factor_geometric_mean(z.T @ z / count, g.T @ g / count, ridge)
    variances, vectors = call_linalg("eigh", factor @ factor.T)
    log_sds = xp.log(xp.clip(variances, 1e-8, 1e8)) / 2
    chosen = xp.argsort(-abs(log_sds))[:rank]
    is_kept = abs(log_sds[chosen]) > np.log(_MIN_EIGENVALUE_RATIO)
    return (vectors[:, chosen] * is_kept).T @ basis, xp.expm1(log_sds[chosen]) * is_kept


def center_draws(window: Window) -> tuple[Any, Any, Any]:
    """The centered positions and gradients of all chains as rows, and their degrees of freedom."""
    num_chains, _, size = window.positions.shape
    x, g = (window.center(y).reshape(-1, size) for y in (window.positions, window.gradients))
    return x, g, num_chains * get_namespace(x).maximum(window.num_draws - 1, 1)


def estimate_mass_matrix(previous: MassMatrix, window: Window) -> MassMatrix:
    """One mass matrix from the draws of all chains."""
    x, g, count = center_draws(window)
    xp, is_bounded = get_namespace(x), window.has_support_violations()
    old = xp.median(previous.scales, axis=0)
    scales = _estimate_scales((x * x).sum(0) / count, (g * g).sum(0) / count, old, is_bounded)
    diagonal = build_diagonal(xp.broadcast_to(scales, previous.scales.shape))
    z, g = x / scales, g * scales

    def add_dense() -> MassMatrix:
        identity = diagonal.dense[0]
        is_identity = (previous.dense[0] == identity).all()
        start = xp.where(is_identity, identity, previous.dense[0] * (old / scales)[:, None])
        dense = choose_branch(
            is_bounded | ~g.any(0).all(),
            lambda: _compute_power((z.T @ z + len(identity) * identity) / count, 0.5),
            lambda: _estimate_dense(z, g, start, count),
        )
        return diagonal._replace(dense=dense[None])

    def add_low_rank() -> MassMatrix:
        vectors, gains = _estimate_low_rank(z, g, previous.eigenvectors[0], count)
        return diagonal._replace(eigenvectors=vectors[None], gains=gains[None])

    is_usable = x.any(0).all() & xp.isfinite(g).all()
    if previous.dense is not None:
        return choose_branch(is_usable, add_dense, lambda: diagonal)
    if previous.eigenvectors is None:
        return diagonal
    return choose_branch(is_usable & ~is_bounded, add_low_rank, lambda: diagonal)


def measure_change(previous: MassMatrix, current: MassMatrix) -> Any:
    """The largest factor by which `current` rescales a step of `previous`."""
    previous, current, xp = get_first(previous), get_first(current), get_namespace(current)
    if previous.dense is not None:
        relative = previous.apply_inverse(current.apply(xp.eye(len(previous.dense))))
        ratios = abs(call_linalg("eigvalsh", relative @ relative.T))
        return xp.exp(abs(xp.log(ratios)).max() / 2)
    ratios = current.compute_variances() / previous.compute_variances()
    return xp.exp(0.35 * abs(xp.log(ratios)).max())  # the largest of many is partly noise


def measure_fisher_divergence(mass_matrix: MassMatrix, window: Window) -> Any:
    """The largest mean square of gradient − position, over the whitened coordinates.

    It is 0 only for a Gaussian posterior whose covariance is the inverse of `mass_matrix`.
    """
    (x, g, count), first = center_draws(window), get_first(mass_matrix)
    z = first.apply_inverse(x)
    variances = get_namespace(z).minimum((z * z).sum(0), count)  # a fixed chain proves nothing
    return (((first.apply_transposed(g) - z) ** 2).sum(0) / variances).max()
