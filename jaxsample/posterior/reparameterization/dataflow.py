"""What a model's jaxpr shows about hierarchies and heavy tails. It compiles nothing."""

import itertools
from functools import reduce
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxsample._core.jaxprs import Path, join_fields, propagate_facts

_SELECTIONS = {"slice", "split", "unstack", "dynamic_slice", "gather"}
_REARRANGEMENTS = _SELECTIONS | {
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "copy", "pvary", "neg"),
    *("convert_element_type", "concatenate", "stack", "pad", "select_n"),
}
_PRODUCTS = {"mul", "dot_general", "div", "triangular_solve", "custom_linear_solve"}
_SUMS = {"add", "add_any", "sub", "reduce_sum", "cumsum", "scatter-add"}
_POLYNOMIALS = _SUMS | {"scatter", "dynamic_update_slice", "square", "integer_pow", "pow", "abs"}
_MIN_SCALED_SIZE = 3


class Source(NamedTuple):
    """Flat coordinates from `start` to `stop`. `path` tells apart other selections from them."""

    start: int
    stop: int
    path: Path = ()

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def coordinates(self) -> slice:
        return slice(self.start, self.stop)


class Dataflow(NamedTuple):
    """How a value was computed from the parameters.

    Attributes:
        sources: All that it depends on.
        polynomial: Those that reach it through sums, products and powers alone.
        linear: Those of which it is a linear function, with no constant term.
        exponential: Those that would be polynomial in its logarithm.
        saturating: Those that were added to something after a nonlinear function.
        coupled: Those that were polynomial in a factor of a product with other sources.
        scalings: Pairs of an array of parameters and a source by which it was multiplied.
        has_logarithm: Whether the logarithm of a polynomial was taken, as a heavy tail needs.
    """

    sources: frozenset[Source] = frozenset()
    polynomial: frozenset[Source] = frozenset()
    linear: frozenset[Source] = frozenset()
    exponential: frozenset[Source] = frozenset()
    saturating: frozenset[Source] = frozenset()
    coupled: frozenset[Source] = frozenset()
    scalings: frozenset[tuple[Source, Source]] = frozenset()
    has_logarithm: bool = False


def _start_from(source: Source) -> Dataflow:
    sources = frozenset({source})
    return Dataflow(sources, sources, sources)


def _select_sources(equation: JaxprEqn, source: Source, path: Path) -> list[Source]:
    """One for each output. A static slice of a vector's coordinates has a range of its own."""
    name, parameters = equation.primitive.name, equation.params
    is_vector = not source.path and equation.invars[0].aval.shape == (source.size,)  # type: ignore[attr-defined]
    if is_vector and name == "slice" and parameters["strides"] in (None, (1,)):
        bounds = [*parameters["start_indices"], *parameters["limit_indices"]]
    elif is_vector and name in ("split", "unstack"):
        bounds = [0, *itertools.accumulate(parameters.get("sizes", [1] * source.size))]
    else:
        return [source._replace(path=(*path, k)) for k in range(len(equation.outvars))]
    return [Source(source.start + a, source.start + b) for a, b in itertools.pairwise(bounds)]


def _is_uniform_scale(array: Source, multiplier: Dataflow, entry_count: int) -> bool:
    """Whether `multiplier` scales the entries of `array` alike, or each by a local scale.

    A Gaussian process's factor or a regularized horseshoe's slab does neither.
    """
    largest = max(x.size for x in multiplier.sources)
    if entry_count < array.size:
        return largest < array.size and not multiplier.polynomial  # which could change sign
    is_monomial = multiplier.sources <= multiplier.exponential - multiplier.saturating
    is_local = largest == array.size and not any(x.path for x in {array, *multiplier.sources})
    return is_monomial and entry_count == array.size and (is_local or largest < array.size)


def _multiply(equation: JaxprEqn, operands: list[Dataflow], output: Dataflow) -> Dataflow:
    numerators = operands[:1] if equation.primitive.name == "div" else operands
    coupled, scalings = set(output.coupled), set(output.scalings)
    linear: set[Source] = set()
    sizes = [x.aval.size for x in equation.invars]  # type: ignore[attr-defined]
    for index, factor in enumerate(numerators):
        other = reduce(join_fields, operands[:index] + operands[index + 1 :], Dataflow())
        entry_count = max(sizes[:index] + sizes[index + 1 :], default=1)
        if other.sources - factor.sources:
            coupled |= factor.polynomial
        for array in factor.linear - other.sources:
            if not other.sources or _is_uniform_scale(array, other, entry_count):
                linear.add(array)
                scalings |= {(array, x) for x in other.sources if array.size >= _MIN_SCALED_SIZE}
            else:
                scalings -= {pair for pair in scalings if pair[0] == array}
    return output._replace(
        polynomial=frozenset().union(*(x.polynomial for x in numerators)),
        linear=frozenset(linear),
        coupled=frozenset(coupled),
        scalings=frozenset(scalings),
    )


def _apply_function(name: str, argument: Dataflow) -> Dataflow:
    empty: frozenset[Source] = frozenset()
    output = argument._replace(linear=empty, exponential=empty)
    if name in ("log", "log1p"):
        return output._replace(
            polynomial=argument.polynomial | (argument.exponential if name == "log" else empty),
            has_logarithm=argument.has_logarithm or bool(argument.polynomial),
        )
    if name in _SUMS:
        return output._replace(saturating=output.saturating | (output.sources - output.polynomial))
    if name in _POLYNOMIALS:
        return output
    return output._replace(
        polynomial=empty, exponential=argument.polynomial if name == "exp" else empty
    )


def _apply_rule(equation: JaxprEqn, operands: list[Dataflow], path: Path) -> list[Dataflow]:
    name, output = equation.primitive.name, reduce(join_fields, operands, Dataflow())
    if name in _SELECTIONS and len(output.sources) == 1 and output.linear:
        (source,) = output.sources
        return [_start_from(x) for x in _select_sources(equation, source, path)]
    if name in _PRODUCTS:
        output = _multiply(equation, operands, output)
    elif name not in _REARRANGEMENTS:
        output = _apply_function(name, output)
    return [output] * len(equation.outvars)


def trace_dataflow(jaxpr: Jaxpr, leaf_sizes: list[int]) -> list[Dataflow]:
    """Of each output of `jaxpr`, whose first inputs are the leaves of the parameters."""
    bounds = itertools.pairwise([0, *itertools.accumulate(leaf_sizes)])
    inputs = [_start_from(Source(*pair)) for pair in bounds]
    inputs += [Dataflow()] * (len(jaxpr.invars) - len(inputs))
    return propagate_facts(jaxpr, inputs, _apply_rule, lambda _: Dataflow(), join_fields)
