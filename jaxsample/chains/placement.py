"""Where the chains run: on one device, or padded and sharded over several, on any hosts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, get_abstract_mesh

from jaxsample._core.checks import check_devices
from jaxsample._core.meshes import RowSplit, count_shards, unset_mesh
from jaxsample.chains.core import ShardMapSpecs
from jaxsample.chains.result import warn


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_keys(tree: Any) -> Any:
    """Typed keys become their raw data, which NumPy can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def wrap_keys(tree: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.random.wrap_key_data(x, dtype=y.dtype) if _is_key(y) else x, tree, like
    )


def make_key_portable(key: jax.Array) -> jax.Array:
    """Under vmap, rbg keys all draw from the first one, so draws would depend on the devices."""
    if "rbg" not in str(jax.random.key_impl(key)):
        return key
    words = jax.random.key_data(key)
    first = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(first, words[2]), words[3])


def _uses_context_mesh(devices: Sequence[Any] | None, rows: RowSplit | None) -> bool:
    """A function may close over an array on explicit axes, which works only under their mesh."""
    return bool(get_abstract_mesh().explicit_axes) and devices is None and rows is None


def use_chain_mesh(devices: Sequence[Any] | None, rows: RowSplit | None) -> AbstractContextManager:
    """The context in which a `Placement` is made and used."""
    return nullcontext() if _uses_context_mesh(devices, rows) else unset_mesh()


class Placement:
    """With data that is split by `rows`, the chains take the other axes of its mesh."""

    def __init__(
        self, num_chains: int, devices: Sequence[Any] | None, rows: RowSplit | None = None
    ) -> None:
        requested = check_devices(devices)
        if rows:
            mesh, axes = rows.mesh, tuple(x for x in rows.mesh.axis_names if x not in rows.axes)
            if requested and set(requested) != set(mesh.devices.flat):
                warn("`devices` is not used: chains run on the mesh that the data is sharded over.")
        elif _uses_context_mesh(devices, rows):
            mesh, axes = jax.sharding.get_mesh(), ()
        else:
            mesh, axes = Mesh(requested or jax.devices(), ("chains",)), ("chains",)
            # Every process must hold a shard. On one host, surplus devices stay idle.
            if not mesh.is_multi_process:
                per_device = -(-num_chains // mesh.size)
                mesh = Mesh(mesh.devices[: -(-num_chains // per_device)], axes)
        self.devices, self.is_multihost = tuple(mesh.devices.flat), mesh.is_multi_process
        self.rows, self.mesh = rows, mesh if mesh.size > 1 or mesh.explicit_axes else None
        self._chain_spec, shard_count = PartitionSpec(axes or None), count_shards(mesh, axes)
        self.local_devices = [x for x in self.devices if x.process_index == jax.process_index()]
        self.num_chains = num_chains
        self._replicas: dict[int, tuple[Any, Any]] = {}
        self.chains = np.arange(-(-num_chains // shard_count) * shard_count, dtype=np.int32)
        self.is_leader = (
            not self.is_multihost or self.devices[0].process_index == jax.process_index()
        )

    def _get_spec(self, leaf: Any) -> PartitionSpec:
        return self.rows.spec if self.rows and self.rows.holds(leaf) else PartitionSpec()

    def grid(self, program: Any) -> ShardMapSpecs | None:
        if self.mesh is None or self.mesh.explicit_axes:
            return None
        return ShardMapSpecs(
            self.mesh, self._chain_spec, tuple(map(self._get_spec, jax.tree.leaves(program)))
        )

    def _replicate_leaf(self, leaf: Any) -> Any:
        return leaf if self._get_spec(leaf) else self._put(leaf, PartitionSpec())

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        if self.mesh is None:
            return jax.device_put(tree, self.devices[0])
        sharding = NamedSharding(self.mesh, spec)
        # Every host holds the whole value, so each fills its own shards.
        placed = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            jax.tree.map(np.asarray, unwrap_keys(tree)),
        )
        return wrap_keys(placed, tree)

    def replicate(self, tree: Any) -> Any:
        """Sharded rows stay where they are. What the last call placed is not sent again."""
        previous = self._replicas
        self._replicas = {
            id(leaf): previous.get(id(leaf)) or (leaf, self._replicate_leaf(leaf))
            for leaf in jax.tree.leaves(tree)
        }
        return jax.tree.map(lambda leaf: self._replicas[id(leaf)][1], tree)

    def pad(self, tree: Any) -> Any:
        """Repeat the last chain's row for the chains that only fill a device."""
        count = len(self.chains)
        return jax.tree.map(
            lambda x: x if len(x) == count else x[np.minimum(self.chains, len(x) - 1)], tree
        )

    def split(self, tree: Any) -> Any:
        return self._put(self.pad(tree), self._chain_spec)

    def trim(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x[: self.num_chains], tree)

    def to_host(self, tree: Any) -> Any:
        tree = unwrap_keys(tree)
        if self.is_multihost:
            tree = multihost_utils.process_allgather(tree, tiled=True)
        return self.trim(jax.tree.map(np.asarray, tree))

    def gather(self, *numbers: int) -> np.ndarray:
        """Every host's numbers, one row each. No host returns before all have called."""
        if not self.is_multihost:
            return np.array([numbers])
        return multihost_utils.process_allgather(np.array(numbers, np.int32))

    def on_any_host(self, flag: bool) -> bool:
        return bool(self.gather(flag).any())
