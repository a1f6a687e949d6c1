"""A NumPyro model with its arguments, and conversions of those arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsample._core.checks import is_traced
from jaxsample.posterior.validation.arrays import convert_to_numpy, is_data_frame, list_columns
from jaxsample.posterior.validation.hazards import is_integer


class ModelCall(NamedTuple):
    model: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    fixed_params: bool | Collection[str] = False
    key_axes: frozenset[str] = frozenset()  # of a shard_map, over which the random key varies


def _list_argument_names(call: ModelCall) -> list[str]:
    names = []
    with suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(call.model).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return names + [f"model_args[{index}]" for index in range(len(names), len(call.args))]


def map_arrays(function: Callable[[str, Any], Any], call: ModelCall) -> ModelCall:
    """Replace each concrete array, series or frame in the arguments by `function(name, array)`."""

    def map_argument(name: str, argument: Any) -> Any:
        def map_leaf(path: Any, leaf: Any) -> Any:
            is_array = isinstance(getattr(leaf, "shape", None), tuple) and not is_traced(leaf)
            return function(name + jax.tree_util.keystr(path), leaf) if is_array else leaf

        if type(argument) is dict:  # JAX would sort the keys, and the model may iterate over them
            return {key: map_argument(f"{name}[{key!r}]", x) for key, x in argument.items()}
        return jax.tree.map_with_path(map_leaf, argument)

    args = tuple(map(map_argument, _list_argument_names(call), call.args, strict=False))
    return call._replace(args=args, kwargs={k: map_argument(k, x) for k, x in call.kwargs.items()})


def list_arrays(call: ModelCall) -> dict[str, Any]:
    """The concrete arrays and series in the arguments by name, with each column of a frame."""
    arrays: dict[str, Any] = {}

    def collect(name: str, leaf: Any) -> Any:
        if is_data_frame(leaf):
            arrays.update({f"{name}[{label!r}]": x for label, x in list_columns(leaf)})
        else:
            arrays[name] = leaf
        return leaf

    map_arrays(collect, call)
    return arrays


def _copy_array(name: str, leaf: Any) -> Any:
    if np.ma.isMaskedArray(leaf):
        convert_to_numpy(name, leaf)  # raises if entries are masked, since JAX would unmask them
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.copy() if hasattr(leaf, "iloc") else leaf


def copy_arguments(call: ModelCall) -> ModelCall:
    """Later changes in place must reach neither the result nor JAX's cache of conversions."""
    return map_arrays(_copy_array, call)


def convert_arguments(call: ModelCall) -> ModelCall:
    """Series and frames become NumPy arrays. Text, dates and missing values raise by name."""
    return map_arrays(
        lambda name, x: x if isinstance(x, Array) else convert_to_numpy(name, x), call
    )


def _can_widen(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    widest_itemsize = 4 if isinstance(leaf, Array) else 8
    return isinstance(dtype, np.dtype) and is_integer(dtype) and dtype.itemsize < widest_itemsize


def widen_integers(call: ModelCall) -> ModelCall | None:
    """The call with wide integers, in which NumPy cannot overflow. None if it has no others."""

    def widen(_: str, leaf: Any) -> Any:
        if hasattr(leaf, "iloc") and is_data_frame(leaf):
            return leaf.astype({label: int for label, x in leaf.items() if _can_widen(x)})
        return leaf.astype(int) if _can_widen(leaf) else leaf

    return map_arrays(widen, call) if any(map(_can_widen, list_arrays(call).values())) else None
