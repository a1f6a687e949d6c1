"""How many rows a function can take at once, from XLA's memory analysis and the device's limit."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import jax
from jax.sharding import AbstractMesh, use_abstract_mesh

from jaxsample._core.backend import is_accelerator
from jaxsample._core.checks import is_traced
from jaxsample._core.jaxprs import iterate_equations

_NOMINAL_BYTES = 8e9  # for a device that reports no limit
_BLOCK_MEMORY_FRACTION = 1 / 4  # the rest is for the data, the chains and fragmentation
_PROBE_ROWS = 32
# Weights times the entries of an example. Below it, a CPU's short blocks always fit.
_MIN_CPU_WORK = 2**20

_lane_count = jax.make_user_context(1)  # jit tells traces apart by it


def declare_vmap_lanes(count: int) -> AbstractContextManager:
    """What is traced inside will run `count` times at once, as under vmap."""
    return _lane_count(_lane_count.value * count) if is_accelerator() else nullcontext()


def get_device_bytes() -> float:
    """Its limit, and not what is free now, so that the same call always rounds alike."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _NOMINAL_BYTES)


def _sum_intermediate_bytes(jaxpr: Any) -> int:
    """The bytes of every intermediate value, as if none were fused away or freed."""
    return sum(
        var.aval.size * var.aval.dtype.itemsize  # type: ignore[attr-defined]
        for equation, _, _ in iterate_equations(jaxpr)
        for var in equation.outvars
        if hasattr(var.aval, "dtype")
    )


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The shapes in `function(params, example)`, whose `function` is a pytree."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    with_gradient: bool

    @staticmethod
    def of(
        function: Callable[[Any, Any], Any], params: Any, rows: Any, with_gradient: bool = False
    ) -> Footprint | None:
        """None where memory is no concern."""
        weights = sum(getattr(x, "size", 1) for x in jax.tree.leaves(params))
        entries = sum(x.size // len(x) for x in jax.tree.leaves(rows))
        if not is_accelerator() and weights * entries < _MIN_CPU_WORK:
            return None
        shared = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype),
            (function, params),
        )
        block = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((_PROBE_ROWS, *x.shape[1:]), x.dtype), rows
        )
        leaves, structure = jax.tree.flatten((*shared, block))
        return Footprint(structure, tuple(leaves), with_gradient)

    def limit_row_count(self, requested_count: int, copies: int = 1) -> int:
        """`requested_count`, or the largest power of two that fits."""
        available_bytes = _BLOCK_MEMORY_FRACTION * get_device_bytes() / (copies * _lane_count.value)
        if requested_count * _estimate_row_bytes(self, False) <= available_bytes:
            return requested_count
        fitting = int(available_bytes / max(_estimate_row_bytes(self, True), 1))
        return (
            requested_count if requested_count <= fitting else 2 ** max(fitting.bit_length() - 1, 0)
        )


@lru_cache(16)
def _estimate_row_bytes(footprint: Footprint, uses_xla: bool) -> float:
    def block(function: Any, params: Any, rows: Any) -> Any:
        def outputs(params: Any) -> Any:
            return jax.vmap(function, (None, 0))(params, rows)

        if not footprint.with_gradient:
            return outputs(params)
        values, pull_back = jax.vjp(outputs, params)
        return values, pull_back(values)

    arguments = footprint.structure.unflatten(footprint.leaves)
    with use_abstract_mesh(AbstractMesh((), ())):
        traced = jax.jit(block).trace(*arguments)
        # A function that closes over the tracers of an outer program cannot compile on its own.
        can_compile = uses_xla and not is_traced(traced.jaxpr.consts)
        analysis = traced.lower().compile().memory_analysis() if can_compile else None
    if analysis is None:
        return _sum_intermediate_bytes(traced.jaxpr.jaxpr) / _PROBE_ROWS
    gathered = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments[2]))
    return (analysis.temp_size_in_bytes + analysis.output_size_in_bytes + gathered) / _PROBE_ROWS
