"""What the jaxpr of a loss shows: its cost, and whether it has hidden layers.

Costs are counted and never timed, so that a key always gives the same draws. Their unit is a
nanosecond on a nominal CPU core, and they only have to be right within a small factor.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxsample._core.jaxprs import Path, iterate_equations, join_fields, propagate_facts
from jaxsample.posterior.model.model import Model, Params

_CALL_COST, _TRIP_COST = 25.0, 3.0
_ARITHMETIC_COST, _MULTIPLY_ADD_COST, _SPECIAL_FUNCTION_COST = 0.08, 0.05, 1.0
_GRADIENT_FACTOR = 2.5
_MIN_NETWORK_SIZE = 8

_CONTRACTIONS = {"dot_general", "conv_general_dilated"}
_INDEXING = {"gather", "dynamic_slice"}
_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "slice", "transpose"}
_SMOOTH_ACTIVATIONS = {"tanh", "logistic", "erf", "erfc", "sin", "cos", "log1p"}
# A select is an activation only through its predicate, which compares a pre-activation.
_ACTIVATIONS = _SMOOTH_ACTIVATIONS | {"max", "lt", "le", "gt", "ge"}
_SLOW = _SMOOTH_ACTIVATIONS | {"exp", "expm1", "log", "pow", "gather", "cumsum"}
_VERY_SLOW = {"lgamma", "digamma", "cholesky", "triangular_solve", "lu", "eigh", "sort"}


class Structure(NamedTuple):
    fixed: float  # the cost of what all examples share, with the prior
    per_row: float
    is_network: bool
    dtype: np.dtype  # of the energy
    layer_leaves: tuple[bool, ...] = ()  # by leaf of params: whether it is a layer's weight or bias
    indexes_params: bool = False  # whether examples select parameters, as group labels do

    def forward(self, rows: float) -> float:
        return self.fixed + rows * self.per_row

    def gradient(self, rows: float) -> float:
        return _GRADIENT_FACTOR * self.forward(rows)


class _Dependence(NamedTuple):
    """What a value was computed from."""

    leaves: frozenset[int] = frozenset()  # of params
    has_data: bool = False
    has_activation: bool = False
    is_layer_output: bool = False  # weights contracted with an activation, plus any offsets

    @property
    def is_weight(self) -> bool:
        return bool(self.leaves) and not self.has_data


def _count_entries(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _estimate_cost(equation: Any) -> float:
    name = equation.primitive.name
    size = max(map(_count_entries, equation.outvars), default=0)
    if name == "dot_general":
        axes = equation.params["dimension_numbers"][0][0]
        return _MULTIPLY_ADD_COST * size * math.prod(equation.invars[0].aval.shape[k] for k in axes)
    if name == "conv_general_dilated":
        kernel, spec = equation.invars[1], equation.params["dimension_numbers"].rhs_spec
        return 3 * _MULTIPLY_ADD_COST * size * _count_entries(kernel) / kernel.aval.shape[spec[0]]
    if name.startswith("reduce"):
        size = _count_entries(equation.invars[0])
    if name in _VERY_SLOW:
        return 8 * _SPECIAL_FUNCTION_COST * size
    if name in _VIEWS:
        return 0
    return size * (_SPECIAL_FUNCTION_COST if name in _SLOW else _ARITHMETIC_COST)


def _is_activation(equation: JaxprEqn) -> bool:
    """softmax and logsumexp take a maximum with -inf, which is the identity."""
    return equation.primitive.name in _ACTIVATIONS and not any(
        isinstance(atom, Literal) and np.isinf(atom.val).any() for atom in equation.invars
    )


class _DependenceAnalysis:
    """A scalar leaf is a scale or a frequency and not part of a layer, unless it is a bias."""

    def __init__(self, leaf_sizes: list[int]) -> None:
        self._array_leaves = {index for index, size in enumerate(leaf_sizes) if size > 1}
        self.dependences: dict[Path, _Dependence] = {}
        self.layer_leaves: set[int] = set()
        self.indexes_params = False

    def apply_rule(
        self, equation: JaxprEqn, operands: list[_Dependence], path: Path
    ) -> list[_Dependence]:
        name = equation.primitive.name
        output = self.dependences[path] = reduce(join_fields, operands, _Dependence())
        weights = [operand.leaves for operand in operands if operand.is_weight]
        if name in _INDEXING and operands[0].is_weight and output.has_data:
            self.indexes_params = True
        if name in _CONTRACTIONS and weights and output.has_activation:
            self.layer_leaves |= output.leaves & self._array_leaves
            return [output._replace(is_layer_output=True)]
        if name in ("add", "sub") and output.is_layer_output:
            self.layer_leaves.update(*weights)
        elif name not in _VIEWS:
            output = output._replace(is_layer_output=False)
        if _is_activation(equation) and output.has_data and output.leaves & self._array_leaves:
            output = output._replace(has_activation=True)
        return [output] * len(equation.outvars)


def trace_model(model: Model, params: Params) -> Jaxpr:
    """From the leaves of `params` and of one example, to its loss and the prior's energy."""
    example = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), model.dataset.rows
    )
    return jax.make_jaxpr(lambda x, row: (model.losses(x, row), model.prior_energy(x)))(
        params, example
    )


def analyze_structure(jaxpr: Jaxpr, sizes: list[int]) -> Structure:
    """Of `trace_model`, where `sizes` are those of the leaves of the parameters.

    A network contracts weights with an activation of other weights and the data.
    """
    columns = jaxpr.in_avals[len(sizes) :]
    inputs = [_Dependence(frozenset({index})) for index in range(len(sizes))]
    inputs += [_Dependence(has_data=True)] * len(columns)
    analysis = _DependenceAnalysis(sizes)
    propagate_facts(jaxpr, inputs, analysis.apply_rule, lambda _: _Dependence(), join_fields)

    fixed, per_row = 0.0, _ARITHMETIC_COST * sum(column.size for column in columns)
    for equation, path, trip_count in iterate_equations(jaxpr):
        dependence = analysis.dependences.get(path, _Dependence())
        if dependence == _Dependence():  # XLA hoists work on constants out of the loops
            continue
        if equation.primitive.name not in _VIEWS:
            fixed += _CALL_COST + _TRIP_COST * (trip_count - 1)
        if dependence.has_data:
            per_row += trip_count * _estimate_cost(equation)
        else:
            fixed += trip_count * _estimate_cost(equation)
    is_network = bool(analysis.layer_leaves) and sum(sizes) >= _MIN_NETWORK_SIZE
    layer_leaves = tuple(index in analysis.layer_leaves for index in range(len(sizes)))
    dtype = jaxpr.out_avals[0].dtype
    return Structure(fixed, per_row, is_network, dtype, layer_leaves, analysis.indexes_params)
