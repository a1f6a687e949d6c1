"""Attach custom derivatives, or raise where automatic differentiation would be wrong."""

from collections.abc import Callable
from functools import wraps
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsample._core.checks import is_traced
from jaxsample.spd._engine.arrays import is_numpy


def _raise_type_error(*_: object, message: str) -> NoReturn:
    raise TypeError(message)


_identity = Primitive("not_differentiable")
_identity.def_impl(lambda x, message: x)
_identity.def_abstract_eval(lambda x, message: x)
mlir.register_lowering(_identity, lambda context, x, message: [x])
batching.defvectorized(_identity)
ad.primitive_jvps[_identity] = _raise_type_error


def forbid_derivative[Tree](tree: Tree, message: str) -> Tree:
    """The same values, whose derivative raises `message`."""
    return jax.tree.map(lambda x: _identity.bind(x, message=message) if is_traced(x) else x, tree)


def use_derivatives_of[Tree](
    differentiable: Callable[..., Tree],
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """Give a fast function the derivatives of a slower one that computes the same."""

    def decorate(fast: Callable[..., Tree]) -> Callable[..., Tree]:
        joined = jax.custom_jvp(fast)
        joined.defjvp(lambda primals, tangents: jax.jvp(differentiable, primals, tangents))
        return wraps(fast)(lambda *arguments: (fast if is_numpy(arguments) else joined)(*arguments))

    return decorate
