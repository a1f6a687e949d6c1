"""Every draw's predictions for a few inputs at a time: from weights, or as a run stored them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxsample._core.backend import use_full_precision
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.footprint import Footprint
from jaxsample.posterior.model.data import as_dataset
from jaxsample.posterior.model.inputs import check_data
from jaxsample.posterior.model.model import as_tree_function, snapshot_example_function
from jaxsample.posterior.validation.integers import check_integer_operations

Predict = Callable[[Any, Any], Any]
Block = dict[str, np.ndarray]  # by function, in float64: (all draws, some inputs, ...)

_BLOCK_ENTRIES = 2**22
_MAX_INPUTS_PER_BLOCK = 2048


@bounded_jit
def _predict_all(functions: dict[str, Predict], draws: Any, inputs: Any) -> dict[str, Array]:
    def predict_one_draw(params: Any) -> dict[str, Array]:
        return {name: jax.vmap(f, (None, 0))(params, inputs) for name, f in functions.items()}

    with use_full_precision():
        return lax.map(predict_one_draw, draws)


def get_chain_and_draw_counts(draws: Any) -> tuple[int, int]:
    shapes = {np.shape(leaf)[:2] for leaf in jax.tree.leaves(draws)}
    if len(shapes) != 1 or len(leading_shape := shapes.pop()) < 2 or 0 in leading_shape:
        raise ValueError(
            "draws must have leaves of shape (chains, draws, ...), as result.draws has."
        )
    return leading_shape[0], leading_shape[1]


def _split_into_windows(total: int, max_size: int) -> Iterator[tuple[slice, int]]:
    """Slices of one length, so that one shape compiles, each with its overlap with the previous."""
    size = math.ceil(total / math.ceil(total / max(max_size, 1)))
    for start in range(0, total, size):
        overlap = max(0, start + size - total)
        yield slice(start - overlap, start - overlap + size), overlap


def _take_rows(tree: Any, rows: slice | int) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _predict_blocks(
    functions: Mapping[str, Any], draws: Any, inputs: Any, label: str
) -> Iterator[Block]:
    count, inputs = (
        math.prod(get_chain_and_draw_counts(draws)),
        as_dataset(check_data(inputs, label)),
    )
    draws = jax.tree.map(lambda leaf: np.reshape(np.asarray(leaf), (count, *leaf.shape[2:])), draws)
    functions = {
        name: snapshot_example_function(
            as_tree_function(name, function), _take_rows(draws, 0), inputs
        )
        for name, function in functions.items()
    }
    for name, function in functions.items():
        check_integer_operations(function, _take_rows(draws, 0), inputs, label, name)
    shapes = _predict_all.trace(
        functions, _take_rows(draws, slice(1)), inputs.take(np.arange(1))
    ).out_info
    for name, shape in shapes.items():
        if not hasattr(shape, "shape"):
            raise ValueError(f"{name} must return one array, got a {type(shape).__name__}.")
    width = max(1, sum(shape.size for shape in shapes.values()))
    max_input_count = min(_BLOCK_ENTRIES // (count * width), _MAX_INPUTS_PER_BLOCK)
    for function in functions.values():
        sized = inputs.sized(
            Footprint.of(function, _take_rows(draws, 0), inputs.rows), len(functions)
        )
        max_input_count = sized.limit_row_count(min(max_input_count, inputs.n))
    max_draw_count = _BLOCK_ENTRIES * count // max(1, sum(x.size for x in jax.tree.leaves(draws)))
    for rows, input_overlap in _split_into_windows(inputs.n, max_input_count):
        block = inputs.take(np.arange(rows.start, rows.stop))
        parts = [
            (
                jax.device_get(_predict_all(functions, _take_rows(draws, draw_slice), block)),
                draw_overlap,
            )
            for draw_slice, draw_overlap in _split_into_windows(count, max_draw_count)
        ]
        yield {
            name: np.concatenate(
                [part[name][draw_overlap:, input_overlap:] for part, draw_overlap in parts],
                dtype=float,
            )
            for name in functions
        }


def _slice_blocks(name: str, stored: Any) -> Iterator[Block]:
    if np.ndim(stored) < 3 or not np.size(stored):
        raise ValueError(
            f"With {name}=None, draws must be one array of shape (chains, draws, inputs, ...) that "
            f"transform returned, got {jax.tree.map(np.shape, stored)}."
        )
    stored = np.asarray(stored)
    step = max(1, _BLOCK_ENTRIES * stored.shape[2] // stored.size)
    for start in range(0, stored.shape[2], step):
        yield {name: np.concatenate(stored[:, :, start : start + step], dtype=float)}


def generate_prediction_blocks(
    functions: Mapping[str, Predict | None], draws: Any, inputs: Any, label: str = "inputs"
) -> Iterator[Block]:
    """If the first function is None, `draws` are its values."""
    (name, first), *others = functions.items()
    if first is not None:
        return _predict_blocks(functions, draws, inputs, label)
    if others or inputs is not None:
        unused = f"a function for {others[0][0]}" if others else label
        raise ValueError(f"With {name}=None, draws are its values. Leave out {unused}.")
    return _slice_blocks(name, draws)


def concatenate_summaries(parts: Iterable[Any]) -> Any:
    """One summary from those of the blocks."""
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
