"""Find the equations in which integers from the data may give a wrong value without an error.

JAX clamps, wraps or drops an index that is out of range, wraps arithmetic that overflows, and
rounds a large integer that becomes a float. Interval analysis clears most equations from the
extremes of the data alone, so that nothing has to be compiled for them.
"""

import itertools
import math
import operator
import os
from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxsample._core.checks import is_traced
from jaxsample._core.jaxprs import Path, filter_variables, iterate_equations, propagate_facts

_LIBRARY_DIRECTORIES = jax.__path__[0], PurePath(__file__).parents[2] / "spd"
_MAX_EXACT_IN_FLOAT32 = 2**24
_BINARY: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
}
_SUMS = {"reduce_sum", "cumsum", "reduce_window_sum", "dot_general", "conv_general_dilated"}
_MAY_OVERFLOW = _SUMS | {
    *("add", "sub", "mul", "div", "neg", "abs", "square", "integer_pow", "shift_left"),
    *("reduce_prod", "cumprod", "scatter-add", "convert_element_type"),
}
_KEEP_FIRST_OPERAND = {
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "dynamic_slice", "rev"),
    *("split", "unstack", "copy", "stop_gradient", "convert_element_type"),
    *("reduce_max", "reduce_min"),
}


class Kind(Enum):
    READ = auto()  # or a slice update; both clamp the index
    WRITE = auto()  # or a one-hot code; both drop what is out of range
    BRANCH = auto()
    OVERFLOW = auto()
    ROUNDING = auto()


class Hazard(NamedTuple):
    path: Path
    kind: Kind
    sources: frozenset[int]  # indices of the data leaves that reach it
    operands: range  # indices of the operands whose values are recorded
    sizes: tuple[int, ...]  # how many indices are valid on each axis; for ROUNDING, the shape
    dtype: np.dtype  # of those operands, or of a result that overflows

    @property
    def record_length(self) -> int:
        return math.prod(self.sizes) if self.kind is Kind.ROUNDING else len(self.sizes)


class Interval(NamedTuple):
    """The data leaves on which a value depends, and bounds on it if it is an integer."""

    sources: frozenset[int] = frozenset()
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def is_integer(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.integer)


def _get_dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)


def _get_shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _bound_constant(constant: Any) -> Interval:
    if is_traced(constant) or not is_integer(getattr(constant, "dtype", None)):
        return Interval(low=constant, high=constant) if isinstance(constant, int) else Interval()
    values = np.asarray(constant)
    return Interval(low=int(values.min()), high=int(values.max())) if values.size else Interval()


def _widen_intervals(first: Interval, second: Interval) -> Interval:
    return first if first == second else Interval(first.sources | second.sources)


def _list_exact_extremes(equation: JaxprEqn, operands: list[Interval]) -> Sequence[float]:
    """Values whose range holds the result in unbounded arithmetic. Empty if there is no rule."""
    name, params = equation.primitive.name, equation.params
    if name == "iota":
        return 0, params["shape"][params["dimension"]] - 1
    if name == "clamp":
        return operands[0].low, operands[2].high
    if name in _KEEP_FIRST_OPERAND or (
        name == "gather" and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    ):
        operands = operands[:1]
    ends = [(operand.low, operand.high) for operand in operands]
    if not ends or not all(math.isfinite(operand.magnitude) for operand in operands):
        return ()
    if name in _KEEP_FIRST_OPERAND or (name == "gather" and len(operands) == 1):
        return ends[0]
    if name in _BINARY:
        return list(itertools.starmap(_BINARY[name], itertools.product(*ends)))
    if name in ("select_n", "concatenate", "stack", "pad"):
        return list(itertools.chain(*ends[name == "select_n" :]))
    if name in ("neg", "abs"):
        return 0, *(-end if name == "neg" else abs(end) for end in ends[0])
    if name in ("square", "integer_pow"):
        return 0, *(end ** params.get("y", 2) for end in ends[0])
    if name == "rem" and operands[1].low > 0:
        limit = operands[1].high - 1
        return -limit if operands[0].low < 0 else 0, limit
    if name == "div" and operands[1].low > 0:
        return 0, *ends[0]
    if name in _SUMS:
        term_count = min(math.prod(_get_shape(atom)) for atom in equation.invars)
        return 0, *(term_count * math.prod(factors) for factors in itertools.product(*ends))
    return ()


def _has_default_fill_value(equation: JaxprEqn) -> bool:
    fill, dtype = equation.params["fill_value"], _get_dtype(equation.outvars[0])
    if is_integer(dtype):
        return fill in (None, jnp.iinfo(dtype).min or jnp.iinfo(dtype).max)
    return fill is None or fill is True or fill != fill


def _describe_indexing(equation: JaxprEqn) -> tuple[Kind, range, list[int]] | None:
    """Which operands are indices, and how many values each may take. A chosen mode is respected."""
    name, params = equation.primitive.name, equation.params
    shapes = list(map(_get_shape, equation.invars))
    if name in ("dynamic_slice", "dynamic_update_slice"):
        window = params.get("slice_sizes") or shapes[1]
        sizes = [size - width + 1 for size, width in zip(shapes[0], window, strict=True)]
        return Kind.READ, range(len(shapes) - len(sizes), len(shapes)), sizes
    if name == "gather" and params["mode"] != lax.GatherScatterMode.CLIP:
        axes, window = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        if _has_default_fill_value(equation):
            return Kind.READ, range(1, 2), [shapes[0][axis] - window[axis] + 1 for axis in axes]
    if name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        return Kind.WRITE, range(1, 2), [shapes[0][axis] for axis in axes]
    if _is_one_hot(equation):
        class_count = math.prod(_get_shape(equation.outvars[0])) // max(math.prod(shapes[0]), 1)
        return Kind.WRITE, range(1), [class_count]
    if name == "select_n" and is_integer(_get_dtype(equation.invars[0])):
        return Kind.BRANCH, range(1), [len(shapes) - 1]
    return None


def _is_one_hot(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "_one_hot"


def _is_opaque(equation: JaxprEqn) -> bool:
    """The integers inside a library's function of floats, such as its pivots, are not data."""
    if equation.primitive.name != "jit":
        return False
    source = equation.params["jaxpr"].debug_info.func_src_info
    return _is_one_hot(equation) or (
        any(f" at {directory}{os.sep}" in source for directory in _LIBRARY_DIRECTORIES)
        and not any(is_integer(_get_dtype(x)) for x in (*equation.invars, *equation.outvars))
    )


def find_index_normalizations(jaxpr: Jaxpr) -> set[Var]:
    """The results of `i + size if i < 0 else i`, with which JAX begins to index."""
    producers, results = {}, set()
    for equation, _, _ in iterate_equations(jaxpr):
        producers.update(dict.fromkeys(equation.outvars, equation))
        if equation.primitive.name != "select_n" or len(filter_variables(equation.invars)) != 3:
            continue
        test, _, total = map(producers.get, filter_variables(equation.invars))
        # For a NumPy index, NumPy evaluates the comparison, and the predicate is a constant.
        is_sign_test = not test or (
            test.primitive.name == "lt" and test.invars[0] is equation.invars[1]
        )
        if (
            is_sign_test
            and total
            and total.primitive.name == "add"
            and is_integer(_get_dtype(equation.outvars[0]))
            and equation.invars[1] in _list_aliases(total.invars[0], producers)
        ):
            results.add(equation.outvars[0])
    return results


def _list_aliases(atom: Any, producers: dict[Var, JaxprEqn]) -> list[Any]:
    """A weakly typed index is cast to its own dtype before the size is added."""
    producer = producers.get(atom) if isinstance(atom, Var) else None
    is_cast = producer and producer.primitive.name == "convert_element_type"
    return [atom, producer.invars[0]] if producer and is_cast else [atom]


class HazardAnalysis:
    """Of `jaxpr`, whose last inputs are data within the intervals `data`. It runs nothing.

    Attributes:
        hazards: What the intervals do not clear, in program order.
        constants: Each integer constant that meets integers from the data, with their sources.
    """

    def __init__(self, jaxpr: Jaxpr, data: Sequence[Interval]) -> None:
        self._hazards: dict[tuple[Path, Kind], Hazard] = {}
        self.constants: dict[int, frozenset[int]] = {}
        self._normalizations = find_index_normalizations(jaxpr)
        self._branch_indices = {
            var
            for equation, _, _ in iterate_equations(jaxpr)
            if equation.primitive.name in ("cond", "select_n")
            for var in filter_variables(equation.invars[:1])
        }
        inputs = [Interval()] * (len(jaxpr.invars) - len(data)) + list(data)
        propagate_facts(jaxpr, inputs, self._visit, _bound_constant, _widen_intervals, _is_opaque)
        self.hazards = tuple(self._hazards.values())

    def _add_hazard(self, hazard: Hazard) -> None:
        if hazard.sources:
            self._hazards[hazard.path, hazard.kind] = hazard

    def _check_indices(self, equation: JaxprEqn, operands: list[Interval], path: Path) -> None:
        indexing = _describe_indexing(equation)
        if equation.primitive.name == "clamp" and equation.outvars[0] in self._branch_indices:
            limit = equation.invars[2]  # lax.switch clamps its index to the last branch
            if isinstance(limit, Literal):
                indexing = Kind.BRANCH, range(1, 2), [int(limit.val) + 1]
        if not indexing:
            return
        kind, positions, sizes = indexing
        indices = [operands[position] for position in positions]
        limits = sizes if len(sizes) == len(indices) else [min(sizes, default=0)]
        pairs = zip(indices, limits, strict=True)
        if sizes and not all(index.is_within(0, size - 1) for index, size in pairs):
            sources = frozenset[int]().union(*(index.sources for index in indices))
            dtype = _get_dtype(equation.invars[positions[0]])
            dtype = dtype if is_integer(dtype) else np.dtype(np.int32)
            self._add_hazard(Hazard(path, kind, sources, positions, tuple(sizes), dtype))

    def _check_integers(self, equation: JaxprEqn, operands: list[Interval], path: Path) -> None:
        becomes_float32 = _get_dtype(equation.outvars[0]) == np.float32 and (
            equation.primitive.name in ("convert_element_type", "dot_general")
        )
        for position, (atom, operand) in enumerate(zip(equation.invars, operands, strict=True)):
            if not (operand.sources and is_integer(dtype := _get_dtype(atom))):
                continue
            for other in operands:
                is_constant = not other.sources and other.low == other.high
                if is_constant and other.is_within(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max):
                    self.constants[int(other.low)] = operand.sources
            if becomes_float32 and operand.magnitude > _MAX_EXACT_IN_FLOAT32:
                sizes, positions = _get_shape(atom), range(position, position + 1)
                self._add_hazard(
                    Hazard(path, Kind.ROUNDING, operand.sources, positions, sizes, dtype)
                )

    def _visit(self, equation: JaxprEqn, operands: list[Interval], path: Path) -> list[Interval]:
        if not equation.outvars:
            return []
        if equation.outvars[0] in self._normalizations:
            return operands[1:2]
        operands = list(map(_limit_to_dtype, operands, equation.invars, strict=True))
        sources = frozenset[int]().union(*(operand.sources for operand in operands))
        result, dtype = Interval(sources), _get_dtype(equation.outvars[0])
        if sources:
            self._check_indices(equation, operands, path)
            self._check_integers(equation, operands, path)
        if is_integer(dtype):
            if extremes := _list_exact_extremes(equation, operands):
                result = Interval(sources, min(extremes), max(extremes))
            if not result.is_within(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max):
                result = Interval(sources)
                if equation.primitive.name in _MAY_OVERFLOW:
                    self._add_hazard(Hazard(path, Kind.OVERFLOW, sources, range(0), (1,), dtype))
        return [result] * len(equation.outvars)


def _limit_to_dtype(interval: Interval, atom: Any) -> Interval:
    dtype = _get_dtype(atom)
    if dtype == np.bool_:
        return Interval(interval.sources, 0, 1)
    if is_integer(dtype) and math.isinf(interval.magnitude):
        return Interval(interval.sources, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return interval
