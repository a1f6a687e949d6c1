"""The checks of `sample_posterior`'s data, for the arrays that a NumPyro model passes to JAX."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from jax.tree_util import Partial

from jaxsample._core.checks import is_traced
from jaxsample.interop.numpyro.arguments import ModelCall, copy_arguments, list_arrays
from jaxsample.interop.numpyro.sites import Values
from jaxsample.interop.numpyro.tracing import TracedModel
from jaxsample.posterior.validation.arrays import cast_to_jax_dtype, move_longest_axis_first
from jaxsample.posterior.validation.integers import check_integer_operations

_MIN_DATA_SIZE = 8  # a smaller constant, such as the indices [0, -1], may be part of the code
_MIN_SUSPECT_OFFSET = 2**12  # of a column's mean, in units of its spread
_MIN_SUSPECT_INTEGER = 2**20
_SAMPLE_ROW_COUNT = 256


def _is_numeric(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iufc" and array.ndim and array.size


def list_numeric_arguments(call: ModelCall) -> dict[str, np.ndarray]:
    arrays = list_arrays(call).items()
    converted = {name: np.asarray(x) if hasattr(x, "to_numpy") else x for name, x in arrays}
    return {name: np.asarray(x) for name, x in converted.items() if _is_numeric(x)}


def _find_data(model: TracedModel, outputs: Any) -> dict[str, tuple[Var, np.ndarray]]:
    """The arrays that `outputs` read, named after the arguments that they equal."""
    arguments, data = list_numeric_arguments(model.call), dict[str, Any]()
    shapes = {x.shape for x in arguments.values()}
    shapes.update(atom.aval.shape for atom in model.outputs.observations.values())
    for var, constant in model.graph.find_constants(outputs).items():
        if is_traced(constant) or not _is_numeric(constant):
            continue
        array = np.asarray(constant)
        if array.size < _MIN_DATA_SIZE and array.shape not in shapes:
            continue
        with np.errstate(all="ignore"):
            names = [
                name
                for name, x in arguments.items()
                if x.shape == array.shape
                and np.can_cast(x.dtype, array.dtype, "same_kind")
                and np.array_equal(x.astype(array.dtype, copy=False), array, equal_nan=True)
            ]
        name = names[0] if names else f"an array of shape {array.shape} in the model"
        while name in data:
            name += "'"
        data[name] = var, array
    return data


def _may_have_lost_precision(array: np.ndarray) -> bool:
    """For an array that JAX has already cast to 32 bits. It errs on the side of True."""
    if array.dtype.kind in "iu":
        return max(int(array.max()), -int(array.min())) > _MIN_SUSPECT_INTEGER
    rows = move_longest_axis_first(array)
    sample = abs(rows[:: 1 + len(rows) // _SAMPLE_ROW_COUNT]).astype(float)
    low, high = np.quantile(np.nan_to_num(sample, posinf=0), [0.1, 0.9], axis=0)
    is_offset = high > _MIN_SUSPECT_OFFSET * np.where(high > low, high - low, 1)
    return bool(is_offset.any() or np.isinf(array).any())


def _check_casts(arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    for name, array in arrays:
        rows = move_longest_axis_first(array)
        cast_to_jax_dtype(name if array.shape == rows.shape else f"{name}.T", rows, rows)


def check_precision(model: TracedModel) -> None:
    """Reject what JAX would wrap or round on its way to 32 bits.

    A model may center its timestamps in NumPy, so the arguments alone do not decide. If they or the
    graph's constants give cause, a second trace with 64 bits shows what really reaches JAX.
    """
    if jax.enable_x64.value:
        return
    try:
        _check_casts(list_numeric_arguments(model.call).items())
    except ValueError:
        arrays = list_numeric_arguments(model.call)
    else:
        arrays, constants = {}, model.graph.jaxpr.consts
        if not any(
            _may_have_lost_precision(np.asarray(x))
            for x in constants
            if _is_numeric(x) and not is_traced(x)
        ):
            return
    with jax.enable_x64(True), suppress(Exception):  # it ran before, so it requires 32 bits
        wide = TracedModel(copy_arguments(model.call))
        data = _find_data(wide, (wide.outputs.terms, wide.outputs.values))
        arrays = {name: array for name, (_, array) in data.items()}
    _check_casts(arrays.items())


def check_indices_and_overflow(model: TracedModel, params: Values) -> None:
    """On the whole model, since a row's loss gets indices that are already normalized."""
    if model.has_tracers:
        return
    if model.call.key_axes:  # the check runs on the host, where nothing varies by device
        model = TracedModel(model.call._replace(key_axes=frozenset()))
    if not (data := _find_data(model, model.outputs.terms)):
        return
    inputs = [*model.graph.params, *(data[name][0] for name in sorted(data))]
    function = Partial(model.graph.slice(inputs, model.outputs.terms))
    example = {name: array[None] for name, (_, array) in data.items()}
    with jax.core.eval_context():  # concrete data is checked under jit too
        check_integer_operations(function, params, example, "", "the model")
