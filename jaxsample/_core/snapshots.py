"""Snapshots of users' functions: what they compute now, with their globals and closures.

`jax.jit` identifies a function by its identity, and so misses a changed global or an array that
was changed in place. Each public call therefore traces its functions once, and uses the traces.
"""

import pickle
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from jaxsample._core.backend import use_full_precision
from jaxsample._core.products import order_products
from jaxsample._core.programs import (
    Program,
    Tree,
    compute_signature,
    copy_if_mutable,
    map_constants,
)
from jaxsample._core.pytree import pytree, static


def _get_type_key(tree: Tree) -> Hashable:
    """What must be equal for a jaxpr that was traced for one tree to accept another."""
    leaves, structure = jax.tree.flatten(tree)
    types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
    return structure, *(
        (
            x.shape,
            x.dtype,
            getattr(x.manual_axis_type, "varying", None) or None,
            x.sharding if x.sharding and any(x.sharding.spec) else None,
        )
        for x in types
    )


def _get_unsharded_type(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def list_constants(jaxpr: Jaxpr) -> list[Any]:
    constants: list[Any] = []

    def collect(value: Any) -> Any:
        constants.append(value)
        return value

    map_constants(collect, jaxpr)
    return constants


def describe_outline(jaxpr: Jaxpr) -> tuple[list[str], list[str]]:
    """Equal in any process for programs that differ only in the values of their constants."""
    constants = [f"{type(x).__name__}{np.shape(x)}" for x in list_constants(jaxpr)]
    return [equation.primitive.name for equation in jaxpr.eqns], constants


class _Source(NamedTuple):
    """A callable pytree without its array leaves, and how it was first traced."""

    structure: Any
    static_leaves: tuple[Any, ...]  # None for each array
    types: tuple[Any, ...]  # of the array leaves, and of each argument
    has_x64: bool
    mesh: Any

    def build_function(self, arrays: list[Any]) -> Callable[..., Tree]:
        remaining = iter(arrays)
        return self.structure.unflatten(
            next(remaining) if x is None else x for x in self.static_leaves
        )

    def trace(self, *inputs: Tree) -> tuple[Jaxpr, Any, list[Any]]:
        """The jaxpr, its output structure, and the closed-over tracers, which it takes first."""

        def call(arrays: list[Any], *args: Tree) -> Tree:
            return self.build_function(arrays)(*args)

        with use_full_precision():
            jaxpr, outputs = jax.make_jaxpr(call, return_shape=True)(*inputs)
        # The first argument after the function's own arrays holds the parameters.
        start, stop = (len(jax.tree.leaves(inputs[:count])) for count in (1, 2))
        jaxpr = order_products(jaxpr, [start <= k < stop for k in range(len(jaxpr.invars))])
        constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        tracers = {v: x for v, x in constants.items() if isinstance(x, jax.core.Tracer)}
        if tracers:
            concrete = {v: x for v, x in constants.items() if v not in tracers}
            jaxpr = jaxpr.replace(
                constvars=list(concrete),
                consts=list(concrete.values()),
                invars=[*tracers, *jaxpr.invars],
            )
        return jaxpr, jax.tree.structure(outputs), list(tracers.values())

    def trace_again(self) -> tuple[Jaxpr, Any]:
        with jax.enable_x64(self.has_x64), use_abstract_mesh(self.mesh):
            return self.trace(*self.types)[:2]


class _TracedFunction(Program):
    """A program that can be traced again from its source: for other types, or after pickling."""

    def __init__(self, jaxpr: Jaxpr, structure: Any, source: _Source) -> None:
        self._source, self._type_key = source, _get_type_key(source.types)
        self._variants: dict[Hashable, Program] = {}
        self._accepts_any_mesh = source.mesh.empty and all(
            x.aval.sharding.mesh.empty for x in jaxpr.all_invars if hasattr(x.aval, "sharding")
        )
        super().__init__(jaxpr, structure, (self._type_key, source.mesh))

    def specialize(self, *inputs: Tree) -> Program:
        type_key, mesh = _get_type_key(inputs), get_abstract_mesh()
        if type_key == self._type_key and (self._accepts_any_mesh or mesh == self._source.mesh):
            return self
        if (type_key, mesh) not in self._variants:
            then, now = self.jaxpr, self._source.trace_again()[0]
            if compute_signature(list_constants(then)) != compute_signature(
                list_constants(now)
            ) or describe_outline(then) != describe_outline(now):
                raise ValueError(
                    "A function of this sampler must be traced for other shapes, dtypes or "
                    "shardings, but a global or an array that it reads has changed since the "
                    "sampler was initialized. Restore that value, or initialize a new sampler."
                )
            self._variants[type_key, mesh] = Program(*self._source.trace(*inputs)[:2])
        return self._variants[type_key, mesh]

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the source is, with the constants of the snapshot."""
        outline = describe_outline(self.jaxpr)
        if outline != describe_outline(self._source.trace_again()[0]):
            raise pickle.PicklingError("The function's control flow changed after its snapshot.")
        constants = [
            np.asarray(x) if isinstance(x, np.ndarray) else x for x in list_constants(self.jaxpr)
        ]
        return _restore_function, (tuple(self._source), outline, constants)


def restore_constants(jaxpr: Jaxpr, constants: list[Any]) -> Jaxpr:
    """Give a new trace the `list_constants` of an earlier one with the same outline."""
    remaining = iter(constants)

    def restore_constant(current: Any) -> Any:
        if not isinstance(current, np.ndarray):
            return next(remaining)
        restored = current.copy()  # keeps JAX's subclass, which records a weak type
        restored[...] = next(remaining)
        return restored

    return map_constants(restore_constant, jaxpr)


def _restore_function(fields: tuple[Any, ...], outline: Any, constants: list[Any]) -> Program:
    """Pickled results refer to this name."""
    source = _Source(*fields)
    jaxpr, structure = source.trace_again()
    if describe_outline(jaxpr) == outline:  # another version of JAX may trace it differently
        jaxpr = restore_constants(jaxpr, constants)
    return _TracedFunction(jaxpr, structure, source)


@pytree
class Snapshot:
    """A callable pytree. Snapshots that compute the same have the same structure.

    Attributes:
        arrays: The function's own array leaves, such as a `Partial`'s arguments, in their order.
        tracers: The values of enclosing transformations that the function closes over.
        program: The trace, with copies of all other constants.
    """

    arrays: list[Any]
    tracers: list[Any]
    program: _TracedFunction = static()

    def __call__(self, *args: Tree) -> Tree:
        return self.program.specialize(self.arrays, *args)(self.tracers, self.arrays, *args)

    def get_function(self) -> Callable[..., Tree]:
        """The function that was traced, with the snapshot's own array leaves."""
        return self.program._source.build_function(self.arrays)

    def _get_identity(self) -> Hashable:
        return self.program, *map(id, self.arrays + self.tracers)

    def __eq__(self, other: object) -> bool:
        """For a snapshot in a static field."""
        return isinstance(other, Snapshot) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())


def snapshot_function(
    function: Callable[..., Tree] | None, *args: Tree, trace_integers: bool = False
) -> Any:
    """Trace `function` for the shapes and dtypes of `args`. None and snapshots are returned.

    If `function` is a pytree, its arrays and floats remain leaves, so new values compile nothing.
    With `trace_integers`, so do its Python integers.
    """
    if function is None or isinstance(function, Snapshot):
        return function
    leaves, structure = jax.tree.flatten(function)
    dynamic = (Array, np.ndarray, np.generic, float, *[int] * trace_integers)
    arrays = [copy_if_mutable(x) for x in leaves if isinstance(x, dynamic)]
    source = _Source(
        structure,
        tuple(None if isinstance(x, dynamic) else x for x in leaves),
        jax.tree.map(_get_unsharded_type, (arrays, *args)),
        jax.enable_x64.value,
        get_abstract_mesh(),
    )
    jaxpr, output_structure, tracers = source.trace(*source.types)
    return Snapshot(arrays, tracers, _TracedFunction(jaxpr, output_structure, source))


def snapshot_kernels(tree: Tree, position: Tree, *, refresh: bool) -> Tree:
    """Replace each node of `tree` that has a `get_snapshot(position, refresh)` by its result."""

    def is_kernel(node: Any) -> bool:
        return hasattr(node, "get_snapshot")

    return jax.tree.map(
        lambda node: node.get_snapshot(position, refresh) if is_kernel(node) else node,
        tree,
        is_leaf=is_kernel,
    )
