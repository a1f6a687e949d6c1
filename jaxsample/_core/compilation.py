"""`jax.jit` for programs that take a user's functions among their arguments."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, update_wrapper, wraps
from typing import Any

import jax
import numpy as np

from jaxsample._core.meshes import call_on_automatic_axes

UNOPTIMIZED = {"xla_backend_optimization_level": 0}
_MAX_UNOPTIMIZED_SIZE = 10**6
_MAX_MODELS = 8


class BoundedJit[Result]:
    def __init__(
        self, function: Callable[..., Result], options: dict[str, Any], gives_columns: bool
    ) -> None:
        @lru_cache(_MAX_MODELS)
        def jitted(model: Hashable) -> Any:
            # JAX keeps programs for as long as their function lives, so each model gets its own.
            @wraps(function)
            def program(*args: Any, **kwargs: Any) -> Result:
                return call_on_automatic_axes(function, args, kwargs, gives_columns)

            return jax.jit(program, **options)

        self._jitted, self._lock = jitted, threading.Lock()
        update_wrapper(self, function)

    def _get_jitted(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        with self._lock:  # threads that missed together would each compile a program
            return self._jitted((structure, *filter(callable, leaves)))

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        return self._get_jitted(args, kwargs)(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_jitted(args, kwargs).lower(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_jitted(args, kwargs).trace(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]


def bounded_jit[Result](
    function: Callable[..., Result],
    *,
    static_argnames: str | Sequence[str] = (),
    gives_columns: bool = False,
    **options: Any,
) -> BoundedJit[Result]:
    """`jax.jit` that keeps the programs of the last few models only.

    A model is the arguments' tree structure, which holds the functions in it, with any functions
    that are static arguments. `jax.jit` itself keeps thousands, at tens of megabytes each.
    With `gives_columns`, results have a row for each example, and stay sharded as the data is.
    """
    return BoundedJit(function, {"static_argnames": static_argnames, **options}, gives_columns)


def jit_unoptimized[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`bounded_jit` for a program that runs a few times: on small arrays it is not optimized."""
    unoptimized, optimized = (
        bounded_jit(function, compiler_options=UNOPTIMIZED),
        bounded_jit(function),
    )

    def call(*args: Any) -> Result:
        entries = sum(np.size(leaf) for leaf in jax.tree.leaves(args))
        return (unoptimized if entries < _MAX_UNOPTIMIZED_SIZE else optimized)(*args)

    return call
