"""Evaluate a jaxpr, and record the values that reach its hazards."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxsample._core.jaxprs import (
    Path,
    bind_equation,
    get_loop_layout,
    get_subjaxprs,
    is_call,
    walk_jaxpr,
)
from jaxsample.posterior.validation.hazards import Hazard, Kind, find_index_normalizations

# For each hazard, the least and the greatest value of each record. An overflow is recorded as 1.
type Ranges = list[tuple[Array, Array]]


def _evaluate_in_float(equation: JaxprEqn, operands: Sequence[Any]) -> Array:
    name, params = equation.primitive.name, equation.params
    floats = [jnp.asarray(operand).astype(np.float32) for operand in operands]
    if name == "convert_element_type":
        return floats[0]
    if name == "shift_left":
        return floats[0] * 2 ** floats[1]
    if name == "scatter-add":
        numbers, mode = params["dimension_numbers"], params["mode"]
        return lax.scatter_add(floats[0], operands[1], floats[2], numbers, mode=mode)
    inferred = dict.fromkeys(params.keys() & {"preferred_element_type", "out_dtype"})
    return equation.primitive.bind(*floats, **params | inferred)


def _detect_overflow(equation: JaxprEqn, operands: list[Any], result: Array) -> tuple[Array, Array]:
    """Where `result` is wrong, and another value with the sign of the true result."""
    limits, true_value = jnp.iinfo(result.dtype), _evaluate_in_float(equation, operands)
    tolerance = 1 + limits.max / 1024  # for truncation, and for rounding in float32
    is_wrong = ~(abs(result.astype(np.float32) - true_value) <= tolerance)
    low, high = (np.array(limit // 2, result.dtype) for limit in (limits.min, limits.max))
    return is_wrong, jnp.where(true_value < 0, low, high)


def _perturb_read(equation: JaxprEqn, operands: list[Any], output: Array, amount: Array) -> Array:
    if equation.primitive.name == "gather":  # only some of its entries may be out of range
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": False}
        table = jnp.ones(jnp.shape(operands[0]), bool)
        is_valid = equation.primitive.bind(table, operands[1], **equation.params | fill)
    else:
        is_valid = False
    is_float = jnp.issubdtype(output.dtype, jnp.inexact)
    perturbed = jnp.nan_to_num(output) + amount if is_float else amount
    return jnp.where(is_valid, output, perturbed.astype(output.dtype))


class InstrumentedJaxpr:
    """Negative indices are not normalized, so that they show in the records.

    Given a `perturbation` of 0 or 1, the values that the hazards get wrong depend on it. If no
    output does, then the function masks those values.
    """

    def __init__(self, jaxpr: Jaxpr, hazards: Sequence[Hazard], perturbation: Any = None) -> None:
        self._jaxpr, self._hazards, self._perturbation = jaxpr, hazards, perturbation
        self._normalizations = find_index_normalizations(jaxpr)

    def evaluate(self, inputs: Sequence[Any]) -> tuple[list[Any], Ranges]:
        def create_empty_range(hazard: Hazard) -> tuple[Array, Array]:
            limits, fill = jnp.iinfo(hazard.dtype), partial(jnp.full, hazard.record_length)
            return fill(hazard.dtype.type(limits.max)), fill(hazard.dtype.type(limits.min))

        return self._walk(self._jaxpr, inputs, list(map(create_empty_range, self._hazards)), ())

    def _walk(
        self, jaxpr: Jaxpr, inputs: Sequence[Any], ranges: Ranges, outer: Path
    ) -> tuple[list[Any], Ranges]:
        ranges = list(ranges)

        def apply_equation(equation: JaxprEqn, operands: list[Any], path: Path) -> list[Any]:
            if self._normalizations.intersection(equation.outvars):
                return operands[1:2]
            if any(hazard.path[:-1][: len(path)] == path for hazard in self._hazards):
                outputs, ranges[:] = self._enter(equation, operands, ranges, path)
                return outputs
            outputs = bind_equation(equation, operands)
            for index, hazard in enumerate(self._hazards):
                if hazard.path == path:
                    outputs[0], records = self._record(hazard, equation, operands, outputs[0])
                    low, high = ranges[index]
                    ranges[index] = (
                        jnp.concatenate([low[None], records]).min(0),
                        jnp.concatenate([high[None], records]).max(0),
                    )
            return outputs

        return walk_jaxpr(jaxpr, inputs, apply_equation, path=outer), ranges

    def _record(
        self, hazard: Hazard, equation: JaxprEqn, operands: list[Any], output: Array
    ) -> tuple[Array, Array]:
        """The output, perturbed on request, and records of shape `(count, record_length)`."""
        is_perturbed = self._perturbation is not None
        if hazard.kind is Kind.OVERFLOW:
            is_wrong, substitute = _detect_overflow(equation, operands, output)
            if is_perturbed:
                output = jnp.where(is_wrong & (self._perturbation > 0), substitute, output)
            return output, is_wrong.any().astype(hazard.dtype).reshape(1, 1)
        columns = [jnp.asarray(operands[index]).astype(hazard.dtype) for index in hazard.operands]
        records = jnp.stack(columns, -1).reshape(-1, hazard.record_length)
        if is_perturbed:
            is_invalid = (records < 0) | (records >= np.array(hazard.sizes, np.float32))
            if hazard.kind is Kind.BRANCH:
                is_invalid = is_invalid.reshape(columns[0].shape)
            else:
                is_invalid = is_invalid.any()
            perturbed = _perturb_read(equation, operands, output, self._perturbation)
            output = jnp.where(is_invalid, perturbed, output)
        return output, records

    def _enter(
        self, equation: JaxprEqn, operands: list[Any], ranges: Ranges, path: Path
    ) -> tuple[list[Any], Ranges]:
        def walk_body(index: int, inputs: Sequence[Any], ranges: Ranges) -> Any:
            return self._walk(bodies[index], inputs, ranges, (*path, index))

        bodies = get_subjaxprs(equation)
        if is_call(equation):
            return walk_body(0, operands, ranges)
        if equation.primitive.name == "cond":
            branches = [partial(walk_body, index, operands[1:]) for index in range(len(bodies))]
            return lax.switch(operands[0], branches, ranges)
        layout = get_loop_layout(equation)
        initial = operands[layout.carry]

        def step(state: Any, scanned: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
            inputs = [*operands[layout.constants], *state[0], *scanned]
            outputs, ranges = walk_body(layout.body_index, inputs, state[1])
            return (outputs[: len(initial)], ranges), outputs[len(initial) :]

        if equation.primitive.name == "scan":
            options = {name: equation.params[name] for name in ("length", "reverse")}
            scanned = operands[layout.carry.stop :]
            (carry, ranges), stacked = lax.scan(step, (initial, ranges), scanned, **options)
            return [*carry, *stacked], ranges

        constants = operands[: layout.constants.start]

        def should_continue(state: Any) -> Array:
            return jax.core.eval_jaxpr(bodies[0], bodies[0].consts, *constants, *state[0])[0]

        carry, ranges = lax.while_loop(should_continue, lambda x: step(x)[0], (initial, ranges))
        return carry, walk_body(0, [*constants, *carry], ranges)[1]
