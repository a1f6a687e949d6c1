"""The leapfrog integrator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.backend import is_accelerator
from jaxsample._core.loops import cast_varying_like, select_tree
from jaxsample.posterior.kernels.mass_matrix import MassMatrix

DIVERGENCE_THRESHOLD = 1000.0  # of the energy error, as in Stan


class Point(NamedTuple):
    """A flat position with the potential energy and its gradient there.

    Attributes:
        position, gradient: Shape `(d,)`.
        energy: The negative log density, up to a constant.
        info: Any pytree that the evaluation reports.
    """

    position: Any
    energy: Any
    gradient: Any
    info: Any = None


def integrate_trajectory(
    evaluate: Callable[[Array, Array], Point],
    start: Point,
    momentum: Array,
    mass_matrix: MassMatrix,
    step_size: Array,
    num_steps: Array,
) -> tuple[Point, Array, Array]:
    """Take `num_steps` leapfrog steps, or fewer if the energy diverges.

    Args:
        evaluate: `evaluate(position, step_index)` may use a new minibatch for each index.
        start: The first point.
        momentum: In whitened coordinates, where it is standard normal.
        mass_matrix: Of one chain.
        step_size: In whitened coordinates.
        num_steps: At least 1. It may be traced.

    Returns:
        The last point, its momentum, and the number of steps taken. A trajectory with fewer than
        `num_steps` must be rejected.

    Examples:
        >>> evaluate = lambda x, _: js.posterior.Point(x, x @ x / 2, x)
        >>> start, identity = evaluate(jnp.ones(1), 0), js.posterior.MassMatrix()
        >>> end, _, _ = js.posterior.integrate_trajectory(
        ...     evaluate, start, jnp.zeros(1), identity, jnp.pi / 100, 100
        ... )
        >>> round(float(end.position[0]), 2)
        -1.0
    """
    # The kinetic energy is about d/2, and all of it may become potential energy.
    max_energy = start.energy + (DIVERGENCE_THRESHOLD + len(momentum))

    def take_step(carry: tuple[Array, Point, Array]) -> tuple[Array, Point, Array]:
        count, point, momentum = carry
        force = mass_matrix.apply_transposed(point.gradient)
        momentum -= jnp.where(count == 0, step_size / 2, step_size) * force
        position = point.position + mass_matrix.apply(step_size * momentum)
        return count + 1, cast_varying_like(evaluate(position, count), position), momentum

    def is_stable(carry: tuple[Array, Point, Array]) -> Array:
        return (carry[0] == 0) | (carry[1].energy < max_energy)

    def take_masked_step(_: Array, carry: Any) -> Any:
        return select_tree(is_stable(carry), take_step(carry), carry)

    carry: Any = cast_varying_like((np.int32(0), start, momentum), start, momentum)
    if is_accelerator():  # the trip count is then equal in all chains
        carry = lax.fori_loop(np.int32(0), num_steps, take_masked_step, carry)
    else:
        carry = lax.while_loop(lambda x: (x[0] < num_steps) & is_stable(x), take_step, carry)
    count, end, momentum = carry
    return end, momentum - step_size / 2 * mass_matrix.apply_transposed(end.gradient), count
