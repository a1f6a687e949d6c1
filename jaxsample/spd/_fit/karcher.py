"""The weighted Karcher mean by Newton's method, and its implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample.spd._engine.arrays import (
    Tensor,
    get_namespace,
    is_numpy,
    materialize,
    select_branch,
    while_loop,
)
from jaxsample.spd._engine.blocks import BlockPlan, Blocks, plan_blocks, split_weighted, sum_blocks
from jaxsample.spd._linalg.cholesky import factorize_stack
from jaxsample.spd._linalg.coordinates import from_coordinates
from jaxsample.spd._linalg.hyperbolic import compute_pair_gaps, x_coth_x
from jaxsample.spd._linalg.logarithm import compute_log_coordinates
from jaxsample.spd._linalg.products import (
    adjoint,
    compose_from_eigenpairs,
    get_diagonal,
    hermitian_part,
    matmul,
    squared_modulus,
)
from jaxsample.spd._linalg.whitening import Whitening, compute_whitened_spectrum, compute_whitening

_MAX_NEWTON_STEPS = 60
_MAX_CONVERGENCE_CONSTANT = (
    0.1  # of the error after a step, over the square of the gradient before it
)
_MAX_CG_STEPS = 12
_TYPICAL_PASS_COUNT = 4  # the cost of a fit, in evaluations of the distances
_MAX_DERIVATIVE_CG_STEPS = 100
_ACCURACY = {32: 1e-6, 64: 1e-11}  # of the mean, as a distance, by the float's bits


class _NewtonState(NamedTuple):
    factor: Tensor  # of the best mean so far
    step: Tensor  # from that mean, in its whitened tangent space
    gradient_norm: Tensor
    mean_square: Tensor  # of the distances, predicted at the end of the step
    is_done: Tensor
    num_steps: Tensor


class _ConjugateGradientState(NamedTuple):
    solution: Tensor
    residual: Tensor
    direction: Tensor
    num_steps: Tensor


def _compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum()


def _compute_norm(x: Tensor) -> Tensor:
    return get_namespace(x).sqrt(squared_modulus(x).sum())


def _solve_conjugate_gradients(
    operator: Callable[[Tensor], Tensor], b: Tensor, tolerance: Tensor, max_steps: int
) -> Tensor:
    """Iterate until the residual is below `tolerance`. It also takes NumPy arrays."""

    def descend(state: _ConjugateGradientState) -> _ConjugateGradientState:
        image, square = (
            operator(state.direction),
            _compute_inner_product(state.residual, state.residual),
        )
        length = (square / _compute_inner_product(state.direction, image)).astype(b.dtype)
        residual = state.residual - length * image
        direction = (
            residual
            + (_compute_inner_product(residual, residual) / square).astype(b.dtype)
            * state.direction
        )
        solution = state.solution + length * state.direction
        return _ConjugateGradientState(solution, residual, direction, state.num_steps + 1)

    def should_continue(state: _ConjugateGradientState) -> Tensor:
        return (_compute_norm(state.residual) > tolerance) & (state.num_steps < max_steps)

    return while_loop(
        should_continue, descend, _ConjugateGradientState(0 * b, b, b, np.int32(0))
    ).solution


def apply_tangent_step(factor: Tensor, step: Tensor) -> Tensor:
    """The mean at the end of a whitened tangent step."""
    xp = get_namespace(factor, step)
    values, vectors = xp.linalg.eigh(step)
    return hermitian_part(compose_from_eigenpairs(matmul(factor, vectors), xp.exp(values)))


def _sum_in_standard_basis(rows: Tensor, scaled_rows: Tensor) -> Tensor:
    """Σ V · R over a block, as one product, from the rows of Vᴴ."""
    n = rows.shape[-1]
    if is_numpy(rows):  # one tall product would start BLAS threads inside the block's thread
        return matmul(adjoint(rows), scaled_rows).sum(0)
    return matmul(adjoint(rows.reshape(-1, n)), scaled_rows.reshape(-1, n))


def _compute_gradient_terms(
    block: tuple[Tensor, Tensor], whitening: Whitening
) -> tuple[Tensor, Tensor]:
    (x, weights), xp = block, get_namespace(*block)
    logs, vectors = compute_whitened_spectrum(x, whitening, with_vectors=True)
    rows, weighted_logs = materialize(adjoint(vectors)), weights[:, None] * materialize(logs)
    curvature = weights[:, None, None] * x_coth_x(compute_pair_gaps(materialize(logs)), xp)
    direction = _sum_in_standard_basis(rows, weighted_logs.astype(x.dtype)[:, :, None] * rows)
    return (direction, (weighted_logs * logs).sum()), (rows, vectors, curvature)


def _apply_hessian(block: tuple[Tensor, ...], v: Tensor) -> tuple[Tensor, None]:
    rows, vectors, curvature = block
    rotated = matmul(matmul(rows, v[None]), vectors)
    return _sum_in_standard_basis(rows, matmul(curvature.astype(v.dtype) * rotated, rows)), None


def _compute_newton_step(
    sample: Blocks, plan: BlockPlan, whitening: Whitening, accuracy: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the step, the traceless gradient's norm and the predicted mean of d².

    The eigendecomposition that gives the gradient gives the Hessian too. Solving with it costs
    only matrix products, and saves most of the decompositions that gradient descent needs.
    """
    (direction, squares), parts = sum_blocks(_compute_gradient_terms, sample, whitening, plan=plan)
    xp, direction = get_namespace(direction), hermitian_part(direction)
    # The determinant is a flat direction, in which one step is exact.
    flat = get_diagonal(direction).mean() * xp.eye(plan.n, dtype=direction.dtype)
    norm = _compute_norm(direction - flat)
    step = flat + _solve_conjugate_gradients(
        lambda v: sum_blocks(_apply_hessian, parts, v, plan=plan)[0],
        direction - flat,
        xp.maximum(norm * xp.minimum(norm / 100, 0.1), accuracy / 4),
        _MAX_CG_STEPS,
    )
    return step, norm, squares - _compute_inner_product(step, direction)


def _sum_normalized_matrices(block: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], None]:
    (x, weights), xp = block, get_namespace(*block)
    scales = xp.log(get_diagonal(x)).mean(-1)
    shares = (weights * xp.exp(-scales)).astype(x.dtype)
    total = matmul(shares[None], x.reshape(len(x), -1)).reshape(x.shape[1:])
    return (total, (weights * scales).sum()), None


def _compute_initial_mean(sample: Blocks, plan: BlockPlan) -> Tensor:
    """The arithmetic mean of the matrices at a common scale, rescaled to their mean log scale."""
    (total, log_scale), _ = sum_blocks(
        _sum_normalized_matrices, sample, plan=plan._replace(is_jitted=False)
    )
    xp = get_namespace(total)
    return hermitian_part(total) * xp.exp(log_scale - xp.log(get_diagonal(total)).mean())


def _solve_karcher_mean(
    accuracy: float | None, x: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    xp = get_namespace(x, weights)
    plan = plan_blocks(
        len(x), x.shape[-1], (x, weights), (_compute_gradient_terms, x.dtype), _TYPICAL_PASS_COUNT
    )
    sample = split_weighted(x, weights, plan)
    accuracy = accuracy or _ACCURACY[np.finfo(x.dtype).bits]

    def iterate(search: _NewtonState) -> _NewtonState:
        factors = factorize_stack(apply_tangent_step(search.factor, search.step)[None])
        whitening = Whitening(factors.inverse, factors.condition, factors.log_det)
        step, norm, mean_square = _compute_newton_step(sample, plan, whitening, accuracy)
        # Convergence is quadratic, at a rate that the last step shows, so this one needs no check.
        observed_constant = xp.minimum(
            10 * norm / search.gradient_norm**2, _MAX_CONVERGENCE_CONSTANT
        )
        is_done = (
            xp.where(search.num_steps > 0, observed_constant, _MAX_CONVERGENCE_CONSTANT) * norm**2
            < accuracy
        )
        num_steps = search.num_steps + 1
        moved = _NewtonState(factors.factor[0], step, norm, mean_square, is_done, num_steps)
        # No progress from a short step means that rounding error dominates.
        is_stalled = ~(_compute_norm(search.step) > 0.03)
        halved = search._replace(step=search.step / 2, is_done=is_stalled, num_steps=num_steps)
        return select_branch(
            norm < search.gradient_norm * xp.where(is_stalled, 0.5, 1), moved, halved
        )

    factor = xp.linalg.cholesky(_compute_initial_mean(sample, plan))
    infinity = xp.asarray(np.inf, weights.dtype)
    start = _NewtonState(factor, xp.zeros_like(factor), infinity, infinity, np.False_, np.int32(0))
    end = while_loop(
        lambda search: ~search.is_done & (search.num_steps < _MAX_NEWTON_STEPS), iterate, start
    )
    is_found = end.is_done & xp.isfinite(end.mean_square)
    mean = xp.where(is_found, apply_tangent_step(end.factor, end.step), np.nan)
    return mean, xp.where(is_found, end.mean_square, np.nan)


_solve_with_implicit_jvp = jax.custom_jvp(_solve_karcher_mean, nondiff_argnums=(0,))


@_solve_with_implicit_jvp.defjvp
def _compute_implicit_jvp(
    accuracy: float | None, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The weighted sum of the tangent vectors stays zero."""
    mean, _ = out = _solve_with_implicit_jvp(accuracy, *primals)
    factor, n = jnp.linalg.cholesky(mean), len(mean)

    def compute_sums(x: Array, weights: Array, mean: Array) -> tuple[Array, Array]:
        t = compute_log_coordinates(x, compute_whitening(mean, mean.dtype, is_symmetric=False))
        return matmul(weights[None], t)[0], (weights * (t**2).sum(-1)).sum()

    def convert_to_mean_tangent(v: Array) -> Array:
        return matmul(matmul(factor, from_coordinates(v, n).astype(mean.dtype)), adjoint(factor))

    linear = jax.linearize(compute_sums, *primals, mean)[1]
    gradient, mean_square = linear(*tangents, jnp.zeros_like(mean))
    zero_tangents, eps = jax.tree.map(jnp.zeros_like, primals), jnp.finfo(mean.dtype).eps
    step = lax.custom_linear_solve(
        lambda v: -linear(*zero_tangents, convert_to_mean_tangent(v))[0],
        gradient,
        lambda hessian, b: _solve_conjugate_gradients(
            hessian, b, 10 * eps * _compute_norm(b), _MAX_DERIVATIVE_CG_STEPS
        ),
        symmetric=True,
    )
    return out, (convert_to_mean_tangent(step), mean_square)


def compute_karcher_mean(
    x: Tensor, weights: Tensor, accuracy: float | None = None
) -> tuple[Tensor, Tensor]:
    """The mean, and the mean of d² from it, for weights that sum to 1."""
    return (_solve_karcher_mean if is_numpy(x, weights) else _solve_with_implicit_jvp)(
        accuracy, x, weights
    )
