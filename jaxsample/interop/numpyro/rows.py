"""A model's likelihood as a loss for each row of its plate, and the check that it is one."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample._core.checks import is_traced
from jaxsample.interop.numpyro import sites
from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.graph import Graph
from jaxsample.interop.numpyro.sites import Layout, Plate, Values
from jaxsample.interop.numpyro.tracing import TracedModel

_PROBE_TOLERANCE = 1e-3  # of a row's loss, relative
_DRAW_TOLERANCE = 1e-2  # the same in the posterior, where residuals are small and rounding shows
_MAX_LOG_WEIGHT = 0.05


class Likelihood(NamedTuple):
    loss_fn: Partial
    data: Any


def _stack_rows(leaf: Any, size: int) -> Array | None:
    """An argument with an axis for the plate, as a stack of arguments with one row each."""
    if (
        size not in getattr(leaf, "shape", ())
        or np.ma.isMaskedArray(leaf)
        or hasattr(leaf, "columns")
    ):
        return None
    leaf = leaf if isinstance(leaf, Array) else np.asarray(leaf)
    if getattr(leaf.dtype, "kind", "V") not in "biufc":
        return None
    axis = leaf.shape.index(size)
    order = axis, *(other for other in range(leaf.ndim) if other != axis)
    rows = leaf.transpose(order) if axis else leaf
    return jax.device_put(rows.reshape(size, *leaf.shape[:axis], 1, *leaf.shape[axis + 1 :]))


def _compute_row_loss(
    call: ModelCall, layout: Layout, indices: list[int], params: Values, *row: Array
) -> Array:
    """The model's likelihood when the leaves of its arguments at `indices` hold one row."""
    assert layout.plate
    leaves, structure = jax.tree.flatten((call.args, call.kwargs))
    replaced = dict(enumerate(leaves)) | dict(zip(indices, row, strict=True))
    args, kwargs = jax.tree.unflatten(structure, replaced.values())
    plate, call = layout.plate, call._replace(args=args, kwargs=kwargs)
    evaluation = sites.evaluate_model(call, layout, params, plate.name)
    terms = [sites.sum_within_rows(evaluation, name, plate) for name in layout.likelihood]
    if any(len(term) > 1 for term in terms):
        raise ValueError("some of the plate's data is not among the model's array arguments")
    # A plate that was told its full size scales one row up to that.
    size = evaluation.trace[plate.name]["args"][0] if plate.name in evaluation.trace else 1
    return -sites.sum_terms(terms) if size == 1 else sites.sum_terms(terms) / -size


def _trace_rows(model: TracedModel, plate: Plate) -> Likelihood:
    leaves = jax.tree.leaves((model.call.args, model.call.kwargs))
    stacks = {index: _stack_rows(leaf, plate.size) for index, leaf in enumerate(leaves)}
    columns = {index: stack for index, stack in stacks.items() if stack is not None}
    row = [jax.eval_shape(lambda x: x[0], x) for x in columns.values()]
    loss = partial(_compute_row_loss, model.call, model.layout, list(columns))
    loss_fn, data = Graph(loss, model.layout.params, *row).build_row_function([*columns.values()])
    if not data:
        raise ValueError("none of the model's array arguments holds the plate's data")
    return Likelihood(loss_fn, data)


def split_rows(model: TracedModel) -> tuple[Likelihood | None, str | None]:
    """A candidate that `do_rows_agree` must confirm, or the reason why there is none."""
    layout, plate = model.layout, model.layout.plate
    if plate is None and layout.enumeration:
        return None, f"the discrete site {layout.enumeration.discrete_sites[0]!r} couples the rows"
    if plate is None:
        return None, "no plate holds the observations"
    if layout.local:
        return None, f"plate {plate.name!r} holds the latent site {layout.local[0]!r}"
    try:
        return _trace_rows(model, plate), None
    except Exception as error:  # it ran on all the rows, so the split caused any failure
        cause = str(error).partition("\n")[0]
        return None, f"the model does not run on one row of plate {plate.name!r} ({cause})"


def _compute_whole_loss(loss: Partial, params: Values, _: Array) -> Array:
    return loss(params)


def join_rows(model: TracedModel) -> Likelihood:
    """All the data as one example."""
    loss = model.graph.build_function(model.outputs.loss, precompute=True)
    return Likelihood(Partial(_compute_whole_loss, loss), np.zeros(1))


def do_rows_agree(row_terms: Values, losses: Any, in_posterior: bool) -> Any:
    """Compare each row's loss with the terms of the model's own log density on all the data."""
    xp: Any = jnp if is_traced(row_terms, losses) else np
    expected = -xp.stack(list(row_terms.values())).sum(0, dtype=None if xp is jnp else float)
    sizes = xp.where(xp.isfinite(expected), abs(expected), 0)
    tolerance = _DRAW_TOLERANCE if in_posterior else _PROBE_TOLERANCE
    floor = tolerance * (1 + xp.median(sizes))
    is_close = xp.allclose(losses, expected, tolerance, floor, equal_nan=True)
    if not in_posterior:
        return is_close
    rounding = 4 * np.finfo(losses.dtype).eps * sizes.sum()
    return is_close & (abs(xp.sum(losses - expected)) <= _MAX_LOG_WEIGHT + rounding)
