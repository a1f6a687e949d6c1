"""One leaf as users hold it, turned into a NumPy array of the same values, or rejected."""

import numbers
from typing import Any

import jax
import numpy as np

X64_REMEDY = 'or turn on 64 bits with jax.config.update("jax_enable_x64", True)'
_MAX_ROUNDING = 1e-3  # of a column's spread
_MIN_RELATIVE_SPREAD = 1e-14  # a column that varies by less, for its size, is a constant
_LARGE_MAGNITUDE = 2**16
_SAMPLE_ROWS, _SAMPLE_VALUES = 2048, 2**20


def is_data_frame(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "columns")


def list_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The labels and columns of a pandas or polars frame, or of an Arrow table."""
    if hasattr(frame, "iloc"):  # its labels may repeat
        return list(frame.items())
    return [(label, frame[label]) for label in getattr(frame, "column_names", frame.columns)]


def _reject_missing(name: str, missing: np.ndarray, how: str) -> None:
    if missing.any():
        rows = np.flatnonzero(np.reshape(missing, (len(missing) if missing.ndim else 1, -1)).any(1))
        raise ValueError(
            f"{name} has {how} on {len(rows):,} rows, first on row {rows[0]}. JAX has no missing "
            "values. Drop those rows, or fill them and pass the mask as a leaf of its own."
        )


def _convert_objects(name: str, array: np.ndarray) -> np.ndarray:
    """pandas gives objects for mixed and nullable columns."""
    kinds = set(map(type, array.flat))
    if non_numeric := [kind for kind in kinds if not issubclass(kind, numbers.Number | np.bool_)]:
        example = next(repr(x) for x in array.flat if type(x) in non_numeric).splitlines()[0]
        raise ValueError(
            f"{name} must hold numbers, but it holds {example:.60}. Drop or fill missing values, "
            "encode text as numbers (pandas.factorize, get_dummies), turn times into numbers near "
            "0, and make sparse matrices dense."
        )
    values = np.array(array.tolist())
    return values.astype(float) if values.dtype == object else values


def convert_to_numpy(name: str, leaf: Any) -> np.ndarray:
    if is_data_frame(leaf):
        columns = [
            convert_to_numpy(f"{name}[{label!r}]", column) for label, column in list_columns(leaf)
        ]
        return np.stack(columns, 1) if columns else np.zeros(leaf.shape)
    if isinstance(leaf, np.ma.MaskedArray) and not leaf.dtype.names:
        _reject_missing(name, np.ma.getmaskarray(leaf), "entries under a NumPy mask")
    if hasattr(leaf, "isna") and not isinstance(leaf.dtype, np.dtype):  # nullable, or categories
        _reject_missing(name, np.asarray(leaf.isna()), "missing values")
    if hasattr(leaf, "is_null"):  # polars and Arrow
        _reject_missing(name, np.asarray(leaf.is_null()), "missing values")
    array = np.asarray(leaf)
    if array.dtype.kind in "mM":
        raise ValueError(
            f"{name} holds times ({array.dtype}), which JAX has no type for. Turn them into "
            'numbers near 0, as with (t - t.min()) / np.timedelta64(1, "D").'
        )
    if array.dtype.names:
        raise ValueError(
            f"{name} is a record array. Pass a dict of its fields {array.dtype.names}."
        )
    return _convert_objects(name, array) if array.dtype.kind in "OSUT" else array


def _format_column_name(name: str, leaf: Any, shape: tuple[int, ...], column: int) -> str:
    if is_data_frame(leaf):
        return f"{name}[{list_columns(leaf)[column][0]!r}]"
    index = ", ".join(map(str, np.unravel_index(column, shape[1:]))) if shape[1:] else ""
    return f"{name}[:, {index}]" if index else name


def move_longest_axis_first(array: np.ndarray) -> np.ndarray:
    """For an array that is not known to have its rows on the first axis."""
    return np.moveaxis(array, int(np.argmax(array.shape)), 0)


def loses_precision(columns: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether rounding is large beside the differences between a column's values."""
    columns = np.where(np.isfinite(columns), columns, np.nan)
    counts = np.maximum(np.isfinite(columns).sum(0), 1)

    def compute_rms(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.nansum(abs(values) ** 2, 0) / counts)

    rounded = np.where(abs(columns) < np.finfo(dtype).tiny, 0, columns.astype(dtype))  # XLA flushes
    magnitude, spread = compute_rms(columns), compute_rms(columns - np.nansum(columns, 0) / counts)
    # A 0 that stands for "unknown" would inflate the spread of timestamps.
    for column in np.flatnonzero(magnitude > _LARGE_MAGNITUDE):
        low, high = np.nanquantile(columns[:, column].real, [0.1, 0.9])
        spread[column] = min(spread[column], high - low or np.inf)
    spread = np.where(spread > _MIN_RELATIVE_SPREAD * magnitude, spread, magnitude)
    # Tiny values beside ordinary ones, as in the tails of a basis function, lose nothing.
    is_lost = (
        np.nanmax(magnitude, initial=0) < 1 / _LARGE_MAGNITUDE
        or magnitude > np.finfo(dtype).tiny / _MAX_ROUNDING
    )
    return (compute_rms(rounded - columns) > _MAX_ROUNDING * spread) & is_lost


def _check_resolution(name: str, leaf: Any, array: np.ndarray, dtype: np.dtype) -> None:
    columns = array.reshape(len(array), -1)
    rows = int(np.clip(_SAMPLE_VALUES // columns.shape[1], 8, _SAMPLE_ROWS))
    for column in np.flatnonzero(loses_precision(columns[:: 1 + len(array) // rows], dtype)):
        if loses_precision(values := columns[:, column, None], dtype).all():
            raise ValueError(
                f"{_format_column_name(name, leaf, array.shape, int(column))} runs from "
                f"{np.nanmin(values):.12g} to {np.nanmax(values):.12g}, and {dtype} cannot tell "
                f"such values apart. Center and scale it in NumPy first, {X64_REMEDY}. If the "
                f"rounding does no harm, cast it to {dtype} yourself."
            )


def cast_to_jax_dtype(name: str, leaf: Any, array: np.ndarray, has_rows: bool = True) -> np.ndarray:
    """`array`, which came from `leaf`, in the dtype that JAX would silently cast it to."""
    widest = (
        {"f": np.float64, "c": np.complex128}.get(array.dtype.kind) if array.itemsize > 8 else None
    )
    dtype = jax.dtypes.canonicalize_dtype(widest or array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if dtype.itemsize == array.itemsize or not array.size:
        return cast
    is_lost = cast != array if dtype.kind in "iu" else np.isinf(cast)
    if is_lost.any() and (is_lost := is_lost & np.isfinite(array)).any():
        first = int(is_lost.argmax())
        if has_rows:
            name = _format_column_name(name, leaf, array.shape, first % array[0].size)
        raise ValueError(
            f"{name} holds {array.flat[first]}, which does not fit in {dtype}. Center and scale it "
            f"in NumPy first, {X64_REMEDY}."
        )
    if has_rows and dtype in (np.float32, np.complex64):
        _check_resolution(name, leaf, array, dtype)
    return cast
