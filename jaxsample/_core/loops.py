"""Loop helpers that both samplers share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample._core.backend import is_accelerator

_ACCELERATOR_BLOCK_FACTOR = 256
_ALIGNMENT = 16


def align_size(size: int) -> int:
    """XLA's CPU loops vectorize only if they split evenly over threads: odd sizes cost up to 6x."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def scale_for_backend(cpu_size: int) -> int:
    """A size that fits a CPU's cache would leave an accelerator idle."""
    return cpu_size * (_ACCELERATOR_BLOCK_FACTOR if is_accelerator() else 1)


def compute_block_size(total: int, cpu_size: int) -> int:
    """Split `total` evenly into blocks that suit the backend."""
    blocks = -(-total // scale_for_backend(cpu_size))
    return total if blocks == 1 else min(total, align_size(-(-total // blocks)))


@jax.custom_jvp
def materialize_tree[Tree](tree: Tree) -> Tree:
    """Compute `tree` once, into memory.

    XLA on CPU fuses through optimization barriers, and so repeats a costly producer, often in
    scalar code, inside each loop that reads it. It cannot fuse through a loop that never runs.
    """
    if is_accelerator():
        return lax.optimization_barrier(tree)
    never = lax.optimization_barrier(jnp.asarray(False))
    body = partial(jax.tree.map, lax.optimization_barrier)
    return lax.while_loop(lambda carry: carry[0], body, (never, tree))[1]


materialize_tree.defjvp(lambda primals, tangents: (materialize_tree(primals[0]), tangents[0]))


def cast_varying_like[Tree](tree: Tree, *inputs: Any) -> Tree:
    """Return `tree`, typed under shard_map as varying over every axis that `inputs` vary over.

    Loop carries must start with that type.
    """
    return cast_varying(tree, get_varying_axes(inputs))


def cast_varying[Tree](tree: Tree, axes: frozenset[str]) -> Tree:
    def cast(leaf: Any) -> Any:
        missing = tuple(axes - get_varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def get_varying_axes(tree: Any) -> frozenset[str]:
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in tracers))


def select_tree[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def map_blocks[Tree](compute: Callable[[Array], Tree], total: int, size: int, *inputs: Any) -> Tree:
    """Join `compute(start)`, each `size` rows long, into `total` rows, without padding.

    The last block overlaps the one before it. `inputs` are the arrays that `compute` reads.
    """
    if size == total:
        return compute(jnp.int32(0))

    def write(index: Array, out: Tree) -> Tree:
        start = jnp.minimum(index * size, total - size).astype(jnp.int32)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            out,
            compute(start),
        )

    compute = jax.jit(compute)  # shares one trace between eval_shape and the loop
    out = jax.tree.map(
        lambda part: jnp.zeros((total, *part.shape[1:]), part.dtype),
        jax.eval_shape(compute, jnp.int32(0)),
    )
    return lax.fori_loop(0, -(-total // size), write, cast_varying_like(out, inputs))
