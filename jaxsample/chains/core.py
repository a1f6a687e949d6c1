"""The pure chain runner: a loop over steps, vmap over chains and shard_map over devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxsample._core.backend import use_full_precision
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.footprint import declare_vmap_lanes
from jaxsample._core.loops import cast_varying_like, scale_for_backend
from jaxsample._core.meshes import RowSplit
from jaxsample._core.pytree import pytree, static
from jaxsample._core.random import Seeds, convert_key_to_seed, derive_stream_seed, offset_seed
from jaxsample.base import SeededSampler

_GROUP_ENTRIES = 2**17
_SMALL_LEAF = 2**10


class _Opaque:
    """Holds a mutable object. It equals no other holder, so no stale trace is reused."""

    def __init__(self, value: Any) -> None:
        self.value = value


@pytree
class PartitionedTree:
    """Any object as an argument of jit: arrays and floats are traced, and the rest is static."""

    arrays: list[Any]
    others: tuple[Any, ...] = static()
    structure: Any = static()
    rows: RowSplit | None = None  # of any sharded data in it

    @staticmethod
    def of(value: Any) -> PartitionedTree:
        leaves, structure = jax.tree.flatten(value)
        arrays = [
            x if isinstance(x, Array | np.ndarray | np.generic | float) else None for x in leaves
        ]
        others = tuple(
            None if array is not None else x if _is_immutable(x) else _Opaque(x)
            for x, array in zip(leaves, arrays, strict=True)
        )
        return PartitionedTree(arrays, others, structure, RowSplit.find(value))

    def unpack(self) -> Any:
        return self.structure.unflatten(
            array if other is None else other.value if isinstance(other, _Opaque) else other
            for array, other in zip(self.arrays, self.others, strict=True)
        )


def _is_immutable(leaf: Any) -> bool:
    """Functions count as immutable, as they do for jax.jit."""
    return isinstance(leaf, int | str | partial) or hasattr(leaf, "__name__")


@pytree
class Sums:
    """Named scalars along the last axis of one array, which takes one kernel to update."""

    values: Any
    names: tuple[str, ...] = static()

    @staticmethod
    def of(scalars: dict[str, Any]) -> Sums:
        names = tuple(sorted(scalars))
        values = [jnp.asarray(scalars[name], jnp.float32) for name in names]
        return Sums(jnp.stack(values) if names else jnp.zeros(0, jnp.float32), names)

    def by_name(self) -> dict[str, Any]:
        return {name: self.values[..., index] for index, name in enumerate(self.names)}


@pytree
class RaveledTree:
    """A pytree as one vector for each dtype. Each array that a loop fills costs a kernel."""

    vectors: dict[str, Any]
    structure: Any = static()
    leaves: tuple[jax.ShapeDtypeStruct, ...] = static()

    @staticmethod
    def of(tree: Any) -> RaveledTree:
        arrays, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        groups: dict[str, list[Array]] = {}
        for index, x in enumerate(arrays):
            groups.setdefault(_get_group_name(index, x), []).append(x.ravel())
        leaves = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        return RaveledTree({k: jnp.concatenate(x) for k, x in groups.items()}, structure, leaves)

    def unpack(self) -> Any:
        """Leading axes are kept."""
        ends, arrays = dict.fromkeys(self.vectors, 0), []
        for index, leaf in enumerate(self.leaves):
            name = _get_group_name(index, leaf)
            vector, ends[name] = self.vectors[name], ends[name] + leaf.size
            part = vector[..., ends[name] - leaf.size : ends[name]]
            arrays.append(part.reshape(vector.shape[:-1] + leaf.shape))
        return self.structure.unflatten(arrays)


def _get_group_name(index: int, leaf: Any) -> str:
    """A large leaf stays alone, since joining it would copy it."""
    return str(leaf.dtype) if leaf.size <= _SMALL_LEAF else str(index)


class ShardMapSpecs(NamedTuple):
    """How the chains, and each array of their program, lie on a mesh."""

    mesh: Mesh
    chains: PartitionSpec
    program: tuple[PartitionSpec, ...]


class Carry(NamedTuple):
    state: Any
    sums: Sums  # of `info`'s scalars since the last draw, so thinning hides nothing


class ChunkOutput(NamedTuple):
    draws: Any
    stats: Sums  # means over a draw's steps
    record: Any  # for warmup


class StepRange(NamedTuple):
    """Steps `start` to `stop`. A draw is kept every `thin` steps, counted from step `origin`."""

    start: Any
    stop: Any
    origin: Any
    thin: Any

    @property
    def draws(self) -> slice:
        return slice(*((step - self.origin) // self.thin for step in (self.start, self.stop)))


def _derive_chain_key(key: Array, chain: Array) -> Array:
    """A chain folds 0 into its key for `init`, and t + 1 for step t."""
    return jax.random.fold_in(key, chain)


def _collect_scalars(info: Any) -> Sums:
    fields = info._asdict() if hasattr(info, "_asdict") else getattr(info, "__dict__", info)
    return Sums.of(
        {
            name: value
            for name, value in (fields.items() if isinstance(fields, dict) else ())
            if isinstance(value, Array | int | float)
            and not jnp.ndim(value)
            and jnp.isrealobj(value)
        }
    )


def _map_chains(function: Callable[..., Any], *args: Any) -> Any:
    """vmap, in groups whose states stay in the cache together."""
    count = len(args[0])
    # A single chain is faster without vmap, which would turn its branches into selects.
    if count == 1:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))
    limit = scale_for_backend(_GROUP_ENTRIES) * count // optax.tree.size(args)
    if count <= limit:
        with declare_vmap_lanes(count):
            return jax.vmap(function)(*args)
    size = max((size for size in range(2, limit + 1) if count % size == 0), default=1)
    with declare_vmap_lanes(size):
        return lax.map(lambda row: function(*row), args, batch_size=size if size > 1 else None)


def _map_devices(
    function: Callable[..., Any], grid: ShardMapSpecs | None, shared: Any, *args: Any
) -> Any:
    """`shared` starts with the program."""
    if grid is None:
        return function(shared, *args)
    program = jax.tree.unflatten(jax.tree.structure(shared[0]), grid.program)
    specs = (program, *[PartitionSpec()] * len(shared[1:])), *[grid.chains] * len(args)
    return jax.shard_map(
        function, mesh=grid.mesh, in_specs=specs, out_specs=grid.chains, check_vma=False
    )(shared, *args)


def _derive_seeds(key: Array, chain: Array) -> Seeds:
    return Seeds(*(derive_stream_seed(convert_key_to_seed(key), x) for x in (chain + 1, 0)))


def _build_step(sampler: Any, key: Array, chain: Array) -> Callable[[Array, Any], tuple[Any, Any]]:
    """One chain's step, as a function of the step's index and the state."""
    if not isinstance(sampler, SeededSampler):
        chain_key = _derive_chain_key(key, chain)
        return lambda index, state: sampler.step(jax.random.fold_in(chain_key, index + 1), state)
    seeds = _derive_seeds(key, chain)
    return lambda index, state: sampler.advance(
        Seeds(*(offset_seed(seed, step=index) for seed in seeds)), state, index
    )


def _collect_output(
    sampler: Any, transform: Any, carry: Carry, thin: Any, has_record: bool = True
) -> ChunkOutput:
    state, means = carry.state, carry.sums.values / jnp.asarray(thin, jnp.float32)
    draw = state.position if transform is None else transform(state.position)
    if not isinstance(sampler, SeededSampler):
        return ChunkOutput(draw, Sums(means, carry.sums.names), None)
    scalars, record = sampler.observe(state)
    own = Sums.of(scalars)
    stats = Sums(jnp.concatenate([means, own.values]), carry.sums.names + own.names)
    return ChunkOutput(draw, stats, record if has_record else None)


@partial(bounded_jit, static_argnames="grid")
@use_full_precision()
def init_chains(
    program: PartitionedTree,
    key: Array,
    positions: Any,
    chains: Array,
    grid: ShardMapSpecs | None = None,
) -> Carry:
    """`program` packs `(sampler, transform)`. `positions` has one row for each of `chains`."""

    def run_on_device(
        shared: tuple[PartitionedTree, Array], chains: Array, positions: Any
    ) -> Carry:
        (sampler, _), key = shared[0].unpack(), shared[1]

        def init(chain: Array, position: Any) -> Carry:
            if isinstance(sampler, SeededSampler):
                seed = offset_seed(_derive_seeds(key, chain).own, step=np.int32(-1))
                sums = Sums.of(dict.fromkeys(sampler.info_fields, 0))
                return Carry(sampler.init_chain(position, seed, chain), sums)

            def step(state: Any) -> tuple[Any, Sums]:
                state, info = sampler.step(key, state)
                return state, _collect_scalars(info)

            state = sampler.init(position, jax.random.fold_in(_derive_chain_key(key, chain), 0))
            stepped, sums = jax.eval_shape(step, state)
            # A loop's carry must start with the dtypes that a step gives it.
            state = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, stepped)
            return Carry(state, jax.tree.map(jnp.zeros_like, sums))

        return _map_chains(init, chains, positions)

    return _map_devices(run_on_device, grid, (program, key), chains, positions)


@use_full_precision()
def infer_output_shapes(program: PartitionedTree, carry: Carry) -> ChunkOutput:
    """Shapes of what one draw of every chain keeps."""

    def draw_shapes(program: PartitionedTree, carry: Carry) -> ChunkOutput:
        sampler, transform = program.unpack()
        return jax.vmap(lambda row: _collect_output(sampler, transform, row, 1))(carry)

    return jax.eval_shape(draw_shapes, program, carry)


@use_full_precision()
def _advance_chains(
    program: PartitionedTree,
    key: Array,
    carry: Carry,
    chains: Array,
    steps: StepRange,
    capacity: int,
    is_learning: bool = False,
    grid: ShardMapSpecs | None = None,
    has_record: bool = False,
) -> tuple[Carry, RaveledTree]:
    """Run a range of steps. Its draws' `ChunkOutput` fills the front of (chains, capacity, ...).

    The range is traced, so chunks of any length share one compilation and give the same draws.
    """

    def advance_chain(
        shared: tuple[PartitionedTree, Array, StepRange], chain: Array, carry: Carry
    ) -> Any:
        program, key, steps = shared
        sampler, transform = program.unpack()
        take_step = _build_step(sampler, key, chain)

        @jax.jit  # shares one trace between eval_shape and the loop
        def collect_output(carry: Carry) -> RaveledTree:
            return RaveledTree.of(
                _collect_output(sampler, transform, carry, steps.thin, has_record)
            )

        def step(index: Array, carry: Carry) -> Carry:
            state, info = take_step(index, carry.state)
            sums = jax.tree.map(jnp.add, carry.sums, _collect_scalars(info))
            return Carry(sampler.learn(state) if is_learning else state, sums)

        def run_until_next_draw(loop: tuple[Any, Any, Carry, RaveledTree]) -> Any:
            start, slot, carry, out = loop
            next_draw_step = start + steps.thin - lax.rem(start - steps.origin, steps.thin)
            carry = lax.fori_loop(start, jnp.minimum(next_draw_step, steps.stop), step, carry)
            # An unfinished draw is written after the finished ones, where the caller ignores it.
            put = partial(
                lax.dynamic_update_index_in_dim, index=slot, axis=0, allow_negative_indices=False
            )
            out = jax.tree.map(put, out, collect_output(carry))
            sums = jax.tree.map(lambda x: jnp.where(next_draw_step <= steps.stop, 0, x), carry.sums)
            return next_draw_step, slot + 1, carry._replace(sums=sums), out

        shapes = jax.eval_shape(collect_output, carry)
        out = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes)
        loop = steps.start, np.int32(0), *cast_varying_like((carry, out), program, key, carry)
        return lax.while_loop(lambda loop: loop[0] < steps.stop, run_until_next_draw, loop)[2:]

    def run_on_device(
        shared: tuple[PartitionedTree, Array, StepRange], chains: Array, carry: Carry
    ) -> Any:
        return _map_chains(partial(advance_chain, shared), chains, carry)

    steps = StepRange(*(jnp.asarray(x, jnp.int32) for x in steps))
    return _map_devices(run_on_device, grid, (program, key, steps), chains, carry)


_STATIC_ARGUMENTS = "capacity", "is_learning", "grid", "has_record"
advance_chains = bounded_jit(_advance_chains, static_argnames=_STATIC_ARGUMENTS)
advance_chains_in_place = bounded_jit(
    _advance_chains, static_argnames=_STATIC_ARGUMENTS, donate_argnames="carry"
)
