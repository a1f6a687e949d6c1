"""Array code and control flow that run in NumPy on concrete values, and in JAX under a trace.

Code that is written against these functions compiles nothing when the host runs it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.backend import is_accelerator
from jaxsample._core.checks import is_traced
from jaxsample._core.loops import cast_varying_like


def get_namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(trees)) else np


def fetch_tree[Tree](tree: Tree) -> Tree:
    """Concrete JAX arrays as NumPy arrays. A traced tree is unchanged."""
    return tree if is_traced(tree) else jax.device_get(tree)


def choose_tree[Tree](condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    """Select between two computed trees by a scalar `condition`."""
    if not is_traced(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def choose_branch[Tree](
    condition: Any, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
) -> Tree:
    """Like `choose_tree`, but a concrete `condition` computes only its own branch."""
    if not is_traced(condition):
        return if_true() if condition else if_false()
    return choose_tree(condition, if_true(), if_false())


def run_while[Carry](
    condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop` if `carry` holds a tracer. The carry keeps its dtypes there."""
    if not is_traced(carry):
        while condition(carry):
            carry = body(carry)
        return carry
    first = cast_varying_like(jax.tree.map(jnp.asarray, carry), carry)

    def step(carry: Carry) -> Carry:
        typed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), body(carry), first)
        return cast_varying_like(typed, first)

    return lax.while_loop(condition, step, first)


def run_for[Carry](count: int, body: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    """`carry = body(index, carry)`, `count` times. Under a trace, XLA compiles `body` once."""
    return run_while(lambda x: x[0] < count, lambda x: (x[0] + 1, body(*x)), (0, carry))[1]


def run_if[Carry](condition: Any, update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`update(carry)` if `condition`. Unlike `lax.cond`, vmap skips it when no lane needs it."""
    return run_while(lambda x: x[0], lambda x: (False, update(x[1])), (condition, carry))[1]


def call_linalg(name: str, matrices: Any) -> Any:
    """`linalg.<name>` of a stack. XLA's batched CPU kernels can deadlock under `pmap`."""
    xp = get_namespace(matrices)
    function = getattr(xp.linalg, name)
    if xp is np:
        return function(np.nan_to_num(matrices, posinf=0, neginf=0))
    if is_accelerator():
        return function(matrices)
    mapped: Any = jax.custom_batching.sequential_vmap(lambda matrix: function(matrix))
    for _ in matrices.shape[2:]:
        mapped = jax.vmap(mapped)
    return mapped(matrices)
