"""Write an algorithm once, for NumPy arrays on the host and for JAX's under a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core import loops
from jaxsample._core.backend import is_accelerator

type Tensor = Any  # a NumPy or JAX array
type Namespace = Any  # numpy or jax.numpy


def is_numpy(*trees: object) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def get_namespace(*arrays: Tensor) -> Namespace:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def materialize(array: Tensor) -> Tensor:
    return loops.materialize_tree(array) if isinstance(array, jax.Array) else array


def select_branch[Tree](condition: Tensor, if_true: Tree, if_false: Tree) -> Tree:
    if is_numpy(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def while_loop[Tree](
    should_continue: Callable[[Tree], Tensor],
    step: Callable[[Tree], Tree],
    state: Tree,
    *inputs: object,
) -> Tree:
    """`inputs` are the arrays that `step` reads."""
    if not is_numpy(state, inputs):
        return lax.while_loop(should_continue, step, loops.cast_varying_like(state, state, inputs))
    while should_continue(state):
        state = step(state)
    return state


def iterate_fixed_point(step: Callable[[Tensor], Tensor], times: int, state: Tensor) -> Tensor:
    """Iterate to a positive fixed point. Unlike `while_loop`, this has a reverse derivative."""
    if not is_numpy(state):
        return lax.fori_loop(0, times, lambda _, state: step(state), state)
    for _ in range(times):
        previous, state = state, step(state)
        if np.all(abs(state - previous) <= 2 * np.spacing(state)):
            break
    return state


def map_lapack[Tree](function: Callable[[Tensor], Tree], stack: Tensor) -> Tree:
    """Apply a LAPACK routine. A batched call on each of several CPU devices can deadlock XLA."""
    if is_numpy(stack) or is_accelerator() or len(stack) == 1:
        return function(stack)
    return lax.map(function, stack)
