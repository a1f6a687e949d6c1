"""Order the operands of a model's products, so that vmap puts the chains on the leading axis.

A product's result has the free axes of its left operand first. Under vmap, `x @ w` therefore has
the shape (rows, chains), whose short last axis leaves most SIMD lanes of a CPU idle in all that
follows. `w @ x` has the same value, and the shape (chains, rows).
"""

import operator
from collections.abc import Sequence
from itertools import compress

from jax.extend.core import Jaxpr, JaxprEqn, Var


def _swap_operands(equation: JaxprEqn) -> JaxprEqn:
    contracted, batched = equation.params["dimension_numbers"]
    changes = {"dimension_numbers": (contracted[::-1], batched[::-1])}
    if isinstance(precision := equation.params["precision"], tuple):
        changes["precision"] = precision[::-1]
    return equation.replace(invars=equation.invars[::-1], params=equation.params | changes)


def _has_vector_on_right(equation: JaxprEqn) -> bool:
    """The right operand has no free axis, so a swap keeps the order of the result's axes."""
    (_, contracted), (_, batched) = equation.params["dimension_numbers"]
    return len(contracted) + len(batched) == equation.invars[1].aval.ndim  # type: ignore[attr-defined]


def order_products(jaxpr: Jaxpr, is_parameter: Sequence[bool]) -> Jaxpr:
    """Swap each product of data with a vector on its right that depends on the parameters.

    `is_parameter` has a flag for each input. If nothing changes, `jaxpr` itself is returned.
    """
    dependent, equations = set(compress(jaxpr.invars, is_parameter)), []
    for equation in jaxpr.eqns:
        flags = [isinstance(atom, Var) and atom in dependent for atom in equation.invars]
        if any(flags):
            dependent.update(equation.outvars)
        name, body = equation.primitive.name, equation.params.get("jaxpr")
        if name == "dot_general" and flags == [False, True] and _has_vector_on_right(equation):
            equation = _swap_operands(equation)
        elif name == "jit" and body and (ordered := order_products(body, flags)) is not body:
            equation = equation.replace(params=equation.params | {"jaxpr": ordered})
        equations.append(equation)
    if all(map(operator.is_, equations, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=equations, debug_info=jaxpr.debug_info)
