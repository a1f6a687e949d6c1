"""Rows that are split over a mesh, and programs that must not see the mesh that a user has set."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import (
    AxisType,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
    use_abstract_mesh,
)

_NO_MESH = jax.sharding.AbstractMesh((), ())


def unset_mesh() -> AbstractContextManager:
    """For host code, which places its own arrays. It cannot be used under jit."""
    return nullcontext() if get_abstract_mesh().empty else jax.set_mesh(None)


def replicate_array(leaf: Any) -> Any:
    """An array whose type says that it is sharded cannot be sliced, or handed to just any code."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return leaf
    mesh = sharding.mesh if isinstance(leaf, jax.core.Tracer) else leaf.sharding.mesh
    return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))


def make_axes_automatic(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _reshard_to_mesh(tree: Any, mesh: Any) -> Any:
    def cast(leaf: Any) -> Any:
        is_other = isinstance(leaf, Array) and jax.typeof(leaf).sharding.mesh not in (
            mesh,
            _NO_MESH,
        )
        return (
            jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec())) if is_other else leaf
        )

    return jax.tree.map(cast, tree)


def cast_to_current_mesh(tree: Any) -> Any:
    """What shard_map closes over keeps its outer type, which `jnp.zeros_like` and others reject."""
    context = get_abstract_mesh()
    return (
        _reshard_to_mesh(tree, context)
        if context.are_all_axes_manual and not context.empty
        else tree
    )


def find_row_axes(leaf: Any) -> tuple[Any, tuple[str, ...]] | None:
    """The mesh, made automatic, and its axes that split the rows. Tracers show explicit ones."""
    if not isinstance(leaf, Array):
        return None
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    if not isinstance(sharding, NamedSharding) or not (sharding.spec and sharding.spec[0]):
        return None
    axes = tuple(jax.tree.leaves(sharding.spec[0]))
    return (
        (make_axes_automatic(sharding.mesh), axes)
        if count_shards(sharding.mesh, axes) > 1
        else None
    )


def count_shards(mesh: Any, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RowSplit:
    """Shard k holds `sizes[k]` real rows, and is padded to the length of the longest."""

    mesh: Any
    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def find(tree: Any) -> RowSplit | None:
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, RowSplit))
        return next((node for node in nodes if isinstance(node, RowSplit)), None)

    @property
    def length(self) -> int:
        return max(self.sizes)

    @property
    def starts(self) -> np.ndarray:
        """Each shard's first row, counted without padding."""
        return np.cumsum((0, *self.sizes[:-1]), dtype=np.int32)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    @property
    def _shard_by_device(self) -> dict[Any, int]:
        """The number of the shard on each of this process's devices."""
        indices = self.sharding.addressable_devices_indices_map((len(self.sizes),))
        return {device: index[0].start or 0 for device, index in indices.items()}  # type: ignore[index]

    @property
    def own_numbers(self) -> list[int]:
        return sorted(set(self._shard_by_device.values()))

    def holds(self, leaf: Any) -> bool:
        return find_row_axes(leaf) == (self.mesh, self.axes)

    def adopt(self, array: Array) -> Array:
        """The same shards under this mesh, without a copy."""
        pieces = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, self.sharding, pieces)

    def own_parts(self, array: Array) -> list[np.ndarray]:
        """This process's shards, in the order of `own_numbers`."""
        shard_by_device = self._shard_by_device
        parts = {shard_by_device[shard.device]: shard.data for shard in array.addressable_shards}
        return [np.asarray(parts[number]) for number in sorted(parts)]

    def join(self, parts: Any) -> Array:
        """The inverse of `own_parts`. An iterator keeps only one part on the host at a time."""
        pieces = [
            jax.device_put(part, device, may_alias=False).block_until_ready()
            for number, part in zip(self.own_numbers, parts, strict=True)
            for device, shard_index in self._shard_by_device.items()
            if shard_index == number
        ]
        shape = len(self.sizes) * len(pieces[0]), *pieces[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self.sharding, pieces)

    def gather(self, values: Sequence[Any]) -> np.ndarray:
        """One small array from every shard. They are sent as bytes, which preserves 64 bits."""
        own = np.stack(values)
        if not self.mesh.is_multi_process:
            return own
        with unset_mesh():
            sent = self.join(own.reshape(len(own), 1, -1).view(np.uint8))
            received = multihost_utils.process_allgather(sent, tiled=True)
        return np.array(received).view(own.dtype).reshape(-1, *own.shape[1:])


def call_on_automatic_axes(
    function: Callable[..., Any], args: Any, kwargs: Any, gives_columns: bool = False
) -> Any:
    """Trace `function`. Passes over sharded rows close over values, as explicit axes forbid.

    Results go back to the caller's mesh, replicated, unless they are columns of the data.
    """
    split, context = RowSplit.find((args, kwargs)), get_abstract_mesh()
    if split is None or context.manual_axes:
        return function(*args, **kwargs)
    mesh = split.mesh.abstract_mesh
    try:
        with use_abstract_mesh(mesh):
            args, kwargs = _reshard_to_mesh((args, kwargs), mesh)
            results = function(*args, **kwargs)
    except (NotImplementedError, ValueError) as error:
        if "Explicit" not in str(error):
            raise
        raise TypeError(
            "With sharded data, a function cannot close over an array on a mesh with explicit "
            "axes. Make it a NumPy array, or bind it with jax.tree_util.Partial."
        ) from error
    return results if context.empty or gives_columns else _reshard_to_mesh(results, context)
