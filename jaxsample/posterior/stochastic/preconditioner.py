"""The covariance of minibatch gradients, as a diagonal in a Kronecker-factored eigenbasis.

Each axis of a weight array has its own basis: the eigenvectors of the gradients' second moments
along that axis. This is the approximation of EKFAC (George et al., 2018) and SOAP (Vyas et al.,
2024).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.dispatch import call_linalg
from jaxsample.posterior.model.layout import Layout, join_pieces

type AxisMatrices = list[dict[int, Any]]  # by leaf, and then by axis
type RotatedAxes = tuple[tuple[int, ...], ...]

_MIN_AXIS_LENGTH, _MAX_AXIS_LENGTH = 2, 512


class Preconditioner(NamedTuple):
    variances: Array  # the second moments of the rotated gradient, flat
    factors: AxisMatrices
    bases: AxisMatrices


def select_rotated_axes(shapes: Sequence[tuple[int, ...]], max_multiply_adds: float) -> RotatedAxes:
    """The axes whose rotations, forward and back, fit in the budget.

    Short axes come first. Among equal ones the leading axis does, which Flax uses for inputs.
    """
    candidates = sorted(
        (length, axis, index)
        for index, shape in enumerate(shapes)
        for axis, length in enumerate(shape)
        if _MIN_AXIS_LENGTH <= length <= _MAX_AXIS_LENGTH and length < math.prod(shape)
    )
    selected: list[list[int]] = [[] for _ in shapes]
    for length, axis, index in candidates:
        if (cost := 2 * length * math.prod(shapes[index])) <= max_multiply_adds:
            max_multiply_adds -= cost
            selected[index].append(axis)
    return tuple(tuple(sorted(axes)) for axes in selected)


def init_preconditioner(layout: Layout, rotated_axes: RotatedAxes) -> Preconditioner:
    bases = [
        {axis: np.eye(shape[axis], dtype=layout.dtype) for axis in axes}
        for shape, axes in zip(layout.shapes, rotated_axes, strict=True)
    ]
    variances: Any = np.ones(layout.size, layout.dtype)
    return Preconditioner(variances, jax.tree.map(np.zeros_like, bases), bases)


def _multiply_axis(leaf: Array, axis: int, matrix: Array, matrix_axis: int) -> Array:
    if axis == 0:  # this order of the operands needs no transposition
        return jnp.tensordot(matrix, leaf, (matrix_axis, 0))
    return jnp.moveaxis(jnp.tensordot(leaf, matrix, (axis, matrix_axis)), -1, axis)


def rotate(layout: Layout, bases: AxisMatrices, flat: Array, is_inverse: bool = False) -> Array:
    """The coordinates of `flat` in `bases`, or with `is_inverse` the vector with those."""

    def rotate_leaf(matrices: dict[int, Array], leaf: Array) -> Array:
        for axis, matrix in matrices.items():
            leaf = _multiply_axis(leaf, axis, matrix, int(is_inverse))
        return leaf

    return join_pieces(list(map(rotate_leaf, bases, layout.pieces(flat), strict=True)))


def update_moments(
    layout: Layout, preconditioner: Preconditioner, squares: Array, gradient: Array, weight: Array
) -> Preconditioner:
    """Give `weight` to the rotated `squares`, and half of it to the factors of `gradient`."""

    def update_factors(factors: dict[int, Array], leaf: Array) -> dict[int, Array]:
        def compute_factor(axis: int) -> Array:
            others = [other for other in range(leaf.ndim) if other != axis]
            return jnp.tensordot(leaf, leaf, (others, others))

        return {axis: x + weight / 2 * (compute_factor(axis) - x) for axis, x in factors.items()}

    # An outlier among the minibatches then counts no more than any other.
    pieces = layout.pieces(gradient / (jnp.linalg.norm(gradient) + 1e-30))
    return preconditioner._replace(
        variances=(1 - weight) * preconditioner.variances + weight * squares,
        factors=list(map(update_factors, preconditioner.factors, pieces, strict=True)),
    )


def update_bases(
    layout: Layout, preconditioner: Preconditioner, momentum: Array
) -> tuple[Preconditioner, Array]:
    """Take the eigenvectors of the factors, and express the variances and `momentum` in them."""
    variances, factors, previous = preconditioner
    bases = jax.tree.map(lambda factor: call_linalg("eigh", factor)[1], factors)
    changes = jax.tree.map(lambda old, new: old.T @ new, previous, bases)
    variances = rotate(layout, jax.tree.map(jnp.square, changes), variances)
    return Preconditioner(variances, factors, bases), rotate(layout, changes, momentum)
