"""Treat every draw as a lane with its own random stream, in bulk, under vmap and across devices.

A call is a *group* of `count` lanes that share a seed. vmap would run each group's loops until the
slowest ends, so its groups are merged into one pool of lanes instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, PartitionSpec

from jaxsample._core.random import offset_seed
from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._engine.blocks import broadcast_index


def _take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather_by_lane(values: Array, lanes: Array, count: int) -> Array:
    """Look up each lane's group. A value that all groups share keeps its axis of length 1."""
    return values if len(values) == 1 else _take(values, lanes // count)


def derive_lane_seeds(seeds: Array, lanes: Array, count: int, stream: Tensor) -> Array:
    return offset_seed(
        gather_by_lane(seeds, lanes, count), lanes % count if len(seeds) > 1 else lanes, stream
    )


class Parameter(NamedTuple):
    """Values whose leading axes `own` broadcast to the call's shape."""

    values: Array  # (groups or 1, rows, ...) inside a pool
    own: tuple[int, ...]


class LanePool(NamedTuple):
    seeds: Array  # (groups, 4)
    size: int  # of a group
    first: Array  # the global index of this device's first lane
    shape: tuple[int, ...]

    def derive_seeds(self, lanes: Array, stream: Tensor) -> Array:
        return derive_lane_seeds(self.seeds, lanes, self.size, stream)

    def look_up(self, parameter: Parameter, lanes: Array) -> Array:
        groups, rows, *core = parameter.values.shape
        if rows == 1:
            return gather_by_lane(parameter.values[:, 0], lanes, self.size)
        position = lanes % self.size if len(self.seeds) > 1 else lanes
        position = jnp.minimum(position + self.first, math.prod(self.shape) - 1)
        index = broadcast_index(position, parameter.own, self.shape)
        index = index + lanes // self.size * rows if groups > 1 else index
        return _take(parameter.values.reshape(-1, *core), index)


def _pool_under_vmap[Tree](draw: Callable[..., Tree]) -> Callable[..., Tree]:
    pooled = custom_vmap(draw)

    @pooled.def_vmap
    def merge_groups(size: int, is_batched: list[bool], *args: Array) -> tuple[Tree, Any]:
        groups, kept = args[0].shape[is_batched[0]], max(size, 1)

        def merge(arg: Array, batched: bool) -> Array:
            row = arg.shape[1 + batched :]
            if not size:  # an empty vmap draws one group, for its shape
                return jnp.zeros((groups, *row), arg.dtype)
            return jnp.broadcast_to(arg, (size, groups, *row)).reshape(size * groups, *row)

        parameters = [
            merge(arg, batched) if batched or len(arg) > 1 else arg
            for arg, batched in zip(args[1:], is_batched[1:], strict=True)
        ]
        out = pooled(merge(args[0], is_batched[0]), *parameters)
        out = jax.tree.map(lambda x: x.reshape(kept, len(x) // kept, *x.shape[1:])[:size], out)
        return out, jax.tree.map(lambda _: True, out)

    return pooled


def _get_mesh(devices: tuple[jax.Device, ...]) -> Any:
    """shard_map must use the mesh that the user has set, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return Mesh(np.array(devices), ("draws",))
    if mesh.size != len(devices):
        raise ValueError(
            f"Under jax.set_mesh, devices must be the mesh's {mesh.size}, got {len(devices)}."
        )
    return mesh


def draw_lanes[Tree](
    draw: Callable[..., Tree],
    seed: Array,
    parameters: Sequence[Parameter],
    shape: tuple[int, ...],
    devices: tuple[jax.Device, ...] | None,
) -> Tree:
    """Call `draw(pool, *parameters)`, which gives a row for each lane of each group."""
    total = math.prod(shape)
    count = max(1, -(-total // len(devices or [None])))

    def flatten(values: Array, own: tuple[int, ...]) -> Array:
        core = values.shape[len(own) :]
        return values.reshape(1, -1, *core) if total else jnp.zeros((1, 1, *core), values.dtype)

    def draw_groups(seeds: Array, first: Array, *values: Array) -> Tree:
        pool = LanePool(seeds, count, first[0], shape)
        return draw(
            pool, *map(Parameter, values, (parameter.own for parameter in parameters), strict=True)
        )

    def draw_on_device(first: Array, seed: Array, *values: Array) -> Tree:
        return _pool_under_vmap(draw_groups)(offset_seed(seed, first)[None], first[None], *values)

    values = [flatten(*parameter) for parameter in parameters]
    if devices:
        mesh = _get_mesh(devices)
        out = jax.shard_map(
            lambda *args: draw_on_device(count * jax.lax.axis_index(mesh.axis_names), *args),
            mesh=mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(mesh.axis_names),
            check_vma=False,
        )(seed, *values)
    else:
        out = draw_on_device(jnp.int32(0), seed, *values)
    return jax.tree.map(lambda x: x[:total].reshape((*shape, *x.shape[1:])), out)
