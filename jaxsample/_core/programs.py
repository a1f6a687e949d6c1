"""Jaxprs as functions that compare by what they compute, so that they can key a jit cache."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var

type Tree = Any

_JAX_SOURCE = f" at {jax.__path__[0]}{os.sep}"


def _hash_array(array: np.ndarray | Array) -> Hashable:
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return id(array)
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    values = np.ravel(np.asarray(jax.random.key_data(array) if is_key else array))
    return array.shape, array.dtype, hashlib.sha256(values.view(np.uint8).data).digest()


class _SignatureBuilder:
    def __init__(self) -> None:
        self.has_custom_derivative = False

    def visit(self, part: Any) -> Any:
        if isinstance(part, Jaxpr):
            return self._visit_jaxpr(part)
        if isinstance(part, tuple | list):
            return type(part), *map(self.visit, part)
        if isinstance(part, np.ndarray | Array):
            return _hash_array(part)
        if source := getattr(getattr(part, "debug_info", None), "func_src_info", None):
            # Each trace wraps a derivative rule in a new object.
            self.has_custom_derivative |= _JAX_SOURCE not in source
            return source
        if hasattr(part, "callback_func"):
            return self.visit(part.callback_func), part.in_tree
        if isinstance(part, FunctionType):  # a callback, which reads its variables when it runs
            variables = [cell.cell_contents for cell in part.__closure__ or ()]
            defaults = *(part.__defaults__ or ()), *(part.__kwdefaults__ or {}).values()
            return part.__code__, *map(id, (part.__globals__, *variables, *defaults))
        return type(part), part if isinstance(part, Hashable) else id(part)

    def _visit_jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        indices: dict[Var, int] = {}

        def visit_atoms(atoms: Sequence[Any]) -> Hashable:
            return tuple(
                (x.aval, indices.setdefault(x, len(indices)))
                if isinstance(x, Var)
                else (x.aval, np.asarray(x.val).tobytes())
                for x in atoms
            )

        inputs = visit_atoms([*jaxpr.constvars, *jaxpr.invars]), self.visit(jaxpr.consts)
        equations = tuple(
            (
                equation.primitive,
                visit_atoms([*equation.invars, *equation.outvars]),
                # `out_trees` is a closure that each trace of a custom_vjp creates.
                self.visit([item for item in equation.params.items() if item[0] != "out_trees"]),
            )
            for equation in jaxpr.eqns
        )
        return inputs, equations, visit_atoms(jaxpr.outvars)


def _trace_gradient(jaxpr: Jaxpr) -> Jaxpr:
    def evaluate(*inputs: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *inputs)

    def pull_back(*inputs: Any) -> Any:
        def evaluate_floats(floats: dict[int, Any]) -> list[Any]:
            outputs = evaluate(*(floats.get(index, x) for index, x in enumerate(inputs)))
            return [x for x in outputs if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]

        floats = {i: x for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.inexact)}
        outputs, vjp = jax.vjp(evaluate_floats, floats)
        return vjp(outputs)

    return jax.make_jaxpr(pull_back)(*jaxpr.in_avals)


def compute_signature(part: Any) -> Hashable:
    """Equal for jaxprs, arrays and sequences of them that compute the same values and gradients."""
    builder = _SignatureBuilder()
    signature = builder.visit(part)
    if builder.has_custom_derivative and isinstance(part, Jaxpr):
        with suppress(Exception):  # if the gradient cannot be traced, no cached program holds it
            return signature, builder.visit(_trace_gradient(part))
    return signature


def map_constants(function: Callable[[Any], Any], part: Any) -> Any:
    """Replace each constant and literal of a jaxpr by `function(value)`, in a fixed order."""
    if type(part) is tuple:
        return tuple(map_constants(function, x) for x in part)
    if not isinstance(part, Jaxpr):
        return part

    def map_atoms(atoms: Sequence[Any]) -> list[Any]:
        return [Literal(function(x.val), x.aval) if isinstance(x, Literal) else x for x in atoms]

    def map_equation(equation: Any) -> Any:
        params = equation.params
        # JAX caches the transformations of a jitted function by the identity of its jaxpr.
        if equation.primitive.name != "jit" or params["jaxpr"].consts:
            params = {name: map_constants(function, x) for name, x in params.items()}
        return equation.replace(invars=map_atoms(equation.invars), params=params)

    return part.replace(
        consts=[function(x) for x in part.consts],
        eqns=[map_equation(equation) for equation in part.eqns],
        outvars=map_atoms(part.outvars),
        debug_info=part.debug_info,
    )


def copy_if_mutable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


@dataclasses.dataclass(eq=False)
class _Token:
    """One object for all equal signatures: jit compares its cache key on every call."""


_tokens: WeakValueDictionary[Hashable, _Token] = WeakValueDictionary()


class Program:
    """`program(*trees)` evaluates `jaxpr` on their leaves, and returns a tree of `structure`.

    It copies the NumPy constants of `jaxpr`. Drop the original: while a jaxpr holds the float32
    conversion of a float64 array, JAX reuses that conversion even if the array has changed.
    Programs are equal if their signatures and `metadata` are.
    """

    def __init__(self, jaxpr: Jaxpr, structure: Any, metadata: Hashable = None) -> None:
        self.jaxpr, self.structure = map_constants(copy_if_mutable, jaxpr), structure
        signature = compute_signature(self.jaxpr), structure, metadata
        self._token = _tokens.setdefault(signature, _Token())

    def __call__(self, *trees: Tree) -> Tree:
        values = jax.core.eval_jaxpr(self.jaxpr, self.jaxpr.consts, *jax.tree.leaves(trees))
        return self.structure.unflatten(values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._token is other._token

    def __hash__(self) -> int:
        return id(self._token)
