"""Data whose rows are sharded over a mesh. Devices exchange only sums, and no rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec, get_abstract_mesh

from jaxsample._core.compilation import bounded_jit
from jaxsample._core.meshes import RowSplit
from jaxsample._core.pytree import pytree
from jaxsample.posterior.model.data import Dataset, Shard, count_examples

# Each shard has 2²⁰ of the 2³² streams of a batch, and float32 sums this many digits exactly.
MAX_SHARDS = _DIGIT = 2**12
_DIGIT_BITS = np.array([0, 12, 24], np.int32)


def _psum[Tree](tree: Tree, axes: tuple[str, ...]) -> Tree:
    """One collective for all leaves, since each costs a round trip. Integers are sent as digits."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    are_floats = [jnp.issubdtype(x.dtype, jnp.floating) for x in leaves]
    parts = [
        x.ravel() if is_float else (x.reshape(-1, 1) >> _DIGIT_BITS[None]).ravel() % _DIGIT
        for x, is_float in zip(leaves, are_floats, strict=True)
    ]
    dtype = jnp.result_type(jnp.float32, *parts)
    total = lax.psum(jnp.concatenate([part.astype(dtype) for part in parts]), axes)
    sums = jnp.split(total, np.cumsum([part.size for part in parts[:-1]], dtype=int))

    def restore_leaf(like: Array, is_float: bool, part: Array) -> Array:
        if not is_float:
            part = (part.astype(like.dtype).reshape(-1, 3) << _DIGIT_BITS[None]).sum(1)
        return part.astype(like.dtype).reshape(like.shape)

    return jax.tree.unflatten(structure, map(restore_leaf, leaves, are_floats, sums, strict=True))


@pytree
class ShardedDataset(Dataset):
    """Make one with `shard_rows`. The leaves of `rows` are global arrays, with any padding."""

    split: RowSplit

    @property
    def n(self) -> int:
        return sum(self.split.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.split.sizes

    @property
    def one_shard(self) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.split.length, *x.shape[1:]), x.dtype), self.rows
        )

    def _map_shards[Tree](self, function: Callable[[Shard], Tree], out_spec: PartitionSpec) -> Tree:
        split, context = self.split, get_abstract_mesh()

        def run_on_device(rows: Any) -> Tree:
            if count_examples(rows) != split.length:
                raise ValueError(
                    f"Under shard_map, sharded data needs the spec {split.spec}, which gives each "
                    f"device {split.length} rows. It has {count_examples(rows)}."
                )
            number, is_even = lax.axis_index(split.axes), len(set(split.sizes)) == 1
            size = split.length if is_even else jnp.asarray(split.sizes, jnp.int32)[number]
            return function(Shard(rows, size, number, jnp.asarray(split.starts)[number]))

        if set(split.axes) <= set(context.manual_axes):  # the chains' loop is one shard_map
            return run_on_device(self.rows)
        # With check_vma=False, a gradient stays local until `_psum` sums it with the rest.
        return jax.shard_map(
            run_on_device, mesh=split.mesh, in_specs=split.spec, out_specs=out_spec, check_vma=False
        )(self.rows)

    def reduce[Tree](self, function: Callable[[Shard], Tree]) -> Tree:
        return self._map_shards(lambda x: _psum(function(x), self.split.axes), PartitionSpec())

    def map[Tree](self, function: Callable[[Shard], Tree]) -> Tree:
        return self._map_shards(function, self.split.spec)

    def on_host(self, columns: Any) -> list[Shard]:
        split, (leaves, structure) = self.split, jax.tree.flatten(columns)
        parts = [split.own_parts(leaf) for leaf in leaves]
        return [
            Shard(
                jax.tree.unflatten(structure, [x[i] for x in parts]),
                split.sizes[k],
                k,
                int(split.starts[k]),
            )
            for i, k in enumerate(split.own_numbers)
        ]

    def from_host(self, shards: list[Any]) -> Any:
        return jax.tree.map(lambda *parts: self.split.join(parts), *shards)

    def gather(self, values: list[Any]) -> np.ndarray:
        return self.split.gather(values)

    def take(self, indices: np.ndarray) -> Any:
        return jax.device_get(_take_rows(self, indices.astype(np.int32)))


@bounded_jit
def _take_rows(data: ShardedDataset, indices: Array) -> Any:
    def take_local_rows(shard: Shard) -> Any:
        local_indices = indices - shard.first
        is_local = (local_indices >= 0) & (local_indices < shard.size)

        def sum_contributions(x: Array) -> Array:
            rows = jnp.where(is_local.reshape(-1, *[1] * (x.ndim - 1)), x[local_indices], False)
            return lax.psum(rows, data.split.axes).astype(x.dtype)

        return jax.tree.map(sum_contributions, shard.rows)

    return data._map_shards(take_local_rows, PartitionSpec())
