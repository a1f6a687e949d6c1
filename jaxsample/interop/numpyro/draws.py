"""Functions of one draw, applied to many."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxsample._core.checks import check_memory, is_traced
from jaxsample._core.compilation import bounded_jit, jit_unoptimized


def check_outputs_fit(what: str, function: Partial, params: Any, count: int, remedy: str) -> None:
    leaves = jax.tree.leaves(jax.eval_shape(function, params))
    check_memory(what, count * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves), remedy)


@jit_unoptimized
def _map_in_parallel(function: Partial, draws: Any) -> Any:
    return jax.vmap(function)(draws)


@bounded_jit
def _map_sequentially(function: Partial, draws: Any) -> Any:
    return jax.lax.map(function, draws)


def map_draws(function: Partial, draws: Any) -> Any:
    """One compiled call, for leaves of shape (chains, draws, ...)."""
    if is_traced(function, draws):
        return jax.vmap(jax.vmap(function))(draws)
    shape = jax.tree.leaves(draws)[0].shape[:2]
    pooled = jax.tree.map(lambda x: x.reshape(shape[0] * shape[1], *x.shape[2:]), draws)
    # A function that reads large data takes one draw at a time, to bound its intermediates.
    outputs = (_map_sequentially if jax.tree.leaves(function) else _map_in_parallel)(
        function, pooled
    )
    return jax.tree.map(lambda x: np.asarray(x).reshape(shape + x.shape[1:]), outputs)
