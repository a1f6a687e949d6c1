"""Checks of the model at its initial position."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from jaxsample._core.backend import use_full_precision
from jaxsample._core.checks import is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.loops import compute_block_size
from jaxsample._core.meshes import cast_to_current_mesh
from jaxsample.posterior.model.data import Shard, sum_data
from jaxsample.posterior.model.model import Model, Params
from jaxsample.posterior.validation.integers import check_integer_operations

_BLOCK_ROWS = 1024


class _FinitenessReport(NamedTuple):
    mean_loss: Array
    prior_energy: Array
    nonfinite_loss_count: Array
    # Whether each leaf of the gradient is finite.
    loss_gradient: Params
    prior_gradient: Params


@bounded_jit
def _inspect_rows(model: Model, params: Params, start: Any, stop: Any) -> _FinitenessReport:
    data = model.sized(params)
    dtype = jax.eval_shape(model.losses, params, data.one_shard).dtype

    def inspect_shard(shard: Shard) -> Any:
        shard_params = cast_to_current_mesh(params)
        size = data.limit_row_count(compute_block_size(max(data.sizes), _BLOCK_ROWS))
        first, last = (jnp.clip(row - shard.first, 0, shard.size) for row in (start, stop))

        def add_block(index: Array, totals: Any) -> Any:
            rows = first + index * size + lax.iota(np.int32, size)
            # Padding rows repeat one in the range: masked, a row beyond it could still spread NaN.
            examples = jax.tree.map(lambda x: x[jnp.minimum(rows, last - 1)], shard.rows)

            def sum_losses(params: Params) -> tuple[Array, Array]:
                losses = jnp.where(rows < last, model.losses(params, examples), 0)
                return losses.sum(), (~jnp.isfinite(losses)).sum(dtype=np.int32)

            return jax.tree.map(
                jnp.add, totals, jax.value_and_grad(sum_losses, has_aux=True)(shard_params)
            )

        zero = (jnp.zeros((), dtype), np.int32(0)), jax.tree.map(jnp.zeros_like, shard_params)
        return lax.fori_loop(0, -((first - last) // size), add_block, zero)

    (total, nonfinite_count), gradient = data.reduce(inspect_shard)
    prior, prior_gradient = jax.value_and_grad(model.prior_energy)(params)
    are_finite = jax.tree.map(lambda x: jnp.isfinite(x).all(), (gradient, prior_gradient))
    return _FinitenessReport(total / model.n, prior, nonfinite_count, *are_finite)


@bounded_jit
def compute_mean_loss(model: Model, params: Params) -> tuple[Array]:
    """The mean loss. Samplers are built from it, and their checkpoints hash its exact value."""

    def sum_block(examples: Any, is_counted: Array) -> Array:
        return jnp.where(is_counted, model.losses(params, examples), 0).sum()

    return (sum_data(sum_block, model.sized(params), params, model.loss_fn) / model.n,)


@use_full_precision()
def check_indices(model: Model, params: Params) -> None:
    """Reject data that the loss uses as indices out of range. Without any, nothing compiles."""
    check_integer_operations(model.loss_fn, params, model.data, "data", "loss_fn")


def _is_finite(array: Any) -> bool:
    return bool(np.isfinite(array).all())


def _list_nonfinite_leaves(are_finite: Any, name: str) -> str:
    leaves = jax.tree.leaves_with_path(are_finite)
    return ", ".join([name + keystr(path) for path, is_finite in leaves if not is_finite][:3])


def _find_first_nonfinite_row(model: Model, params: Params, by_loss: bool) -> int | None:
    """By bisection. None if every row is finite, so that only their sum overflows."""

    def has_nonfinite_row(start: int, stop: int) -> bool:
        report = _inspect_rows(model, params, np.int32(start), np.int32(stop))
        return bool(
            report.nonfinite_loss_count
            if by_loss
            else _list_nonfinite_leaves(report.loss_gradient, "params")
        )

    start, stop = 0, model.n
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if has_nonfinite_row(start, middle) else (middle, stop)
    return start if has_nonfinite_row(start, stop) else None


def _describe_row(model: Model, row: int) -> str:
    are_finite = jax.tree.map(_is_finite, model.dataset.take(np.array([row])))
    leaves = _list_nonfinite_leaves(are_finite, "data")
    row = model.dataset.get_source_row(row)
    return f"row {row}, where {leaves} holds NaN or infinity" if leaves else f"row {row}"


def check_finite_start(model: Model, params: Params) -> None:
    """Raise an error that names what is not finite at `params`. If everything is, return."""
    if is_traced(model, params):
        return
    if leaves := _list_nonfinite_leaves(jax.tree.map(_is_finite, params), "params"):
        raise ValueError(
            f"The starting parameters must be finite, but {leaves} holds NaN or infinity."
        )
    report = _inspect_rows(model, params, np.int32(0), np.int32(model.n))
    if is_traced(report):
        return
    if report.nonfinite_loss_count:
        row = _describe_row(model, _find_first_nonfinite_row(model, params, by_loss=True) or 0)
        raise ValueError(
            f"loss_fn is not finite at the start, on {int(report.nonfinite_loss_count)} of "
            f"{model.n} examples, first on {row}. Drop or correct those rows, or start from other "
            "parameters."
        )
    if not np.isfinite(float(report.prior_energy)):
        raise ValueError(
            f"log_prior is not finite at the start ({-float(report.prior_energy)}). Start inside "
            "the prior's support."
        )
    if leaves := _list_nonfinite_leaves(report.prior_gradient, "params"):
        raise ValueError(
            f"log_prior is finite at the start, but its gradient is not finite in {leaves}. Look "
            "for sqrt, log or a norm at 0, or start from other parameters."
        )
    leaves = _list_nonfinite_leaves(report.loss_gradient, "params")
    if leaves and (first := _find_first_nonfinite_row(model, params, by_loss=False)) is not None:
        raise ValueError(
            f"loss_fn is finite at the start, but its gradient is not finite in {leaves}, first on "
            f"{_describe_row(model, first)}. jnp.where passes on a NaN from the branch that it "
            "does not take, so give that branch safe inputs too. Or look for sqrt, log or a norm "
            "at 0, and start from other parameters."
        )
    if leaves or not np.isfinite(float(report.mean_loss)):
        raise ValueError(
            "Each loss and gradient is finite at the start, but their sum overflows. Scale the "
            "data, or start nearer to a good fit."
        )


def check_finite_result[Tree](result: Tree, model: Model, params: Params) -> Tree:
    """Return `result`, or name the cause if it is not finite. It was computed at `params`."""
    if not is_traced(result) and not all(map(_is_finite, jax.tree.leaves(result))):
        check_finite_start(model, params)
    return result


def check_start(model: Model, params: Params) -> None:
    check_indices(model, params)
    check_finite_start(model, params)
