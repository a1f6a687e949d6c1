"""Control variates Tᵢ(θ) ≈ lᵢ(θ), whose sum over all the data is cheap."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsample._core.backend import compute_product
from jaxsample._core.checks import is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.pytree import pytree, static
from jaxsample.posterior.model.data import Shard, map_data, sum_data
from jaxsample.posterior.model.inputs import check_params
from jaxsample.posterior.model.inspection import (
    check_finite_result,
    check_indices,
    compute_mean_loss,
)
from jaxsample.posterior.model.model import LossFn, Model, Params, make_model

KINDS = ("constant", "taylor0", "taylor1", "taylor2")
_ORDERS = {"taylor1": 1, "taylor2": 2}
MAX_QUADRATIC = 256  # parameters; the Hessian of "taylor2" costs a pass over the data for each


def compute_taylor_terms(
    model: Model, anchor: Params, params: Params, examples: Any, order: int
) -> list[Array]:
    """Each example's Taylor terms up to `order`. Nested jvp forms no per-example gradient."""
    delta = optax.tree.sub(params, anchor)

    def derivatives(order: int, point: Params) -> list[Array]:
        if order == 0:
            return [model.losses(point, examples)]
        lower, higher = jax.jvp(partial(derivatives, order - 1), (point,), (delta,))
        return [*lower, higher[-1] / order]

    return derivatives(order, anchor)


@pytree
class ControlVariate:
    """Build one with `control_variate`. Fields that `kind` does not need are None."""

    kind: str = static()
    mean_loss: Any = None
    anchor: Params = None
    gradient: Any = None  # of Σ lᵢ at the anchor, flat
    # The Hessian of Σ lᵢ is Wᵀ · curvature · W. With a W that whitens, float32 holds it well.
    curvature: Any = None
    whitener: Any = None
    losses: Any = None  # each loss at the anchor, or on average: every Tᵢ, if those are constants

    def residuals(self, model: Model, params: Params, examples: Any, known: Any) -> Array:
        """lᵢ − Tᵢ. `known` holds these examples' rows of `losses`."""
        residuals = model.losses(params, examples)
        if self.gradient is None:
            fixed = self.mean_loss if known is None else known
            return residuals - jnp.asarray(fixed, residuals.dtype)
        for term in compute_taylor_terms(model, self.anchor, params, examples, _ORDERS[self.kind]):
            residuals -= term
        return residuals

    def total(self, params: Params) -> Array:
        """Σ Tᵢ, up to a constant."""
        if self.gradient is None:
            return jnp.asarray(0.0)
        delta = ravel_pytree(optax.tree.sub(params, self.anchor))[0]
        total = compute_product(self.gradient, delta)
        if self.curvature is None:
            return total
        z = compute_product(self.whitener, delta)
        return total + compute_product(z, compute_product(self.curvature, z)) / 2


class Expansion(NamedTuple):
    """Of the losses' sum, or of the prior's energy."""

    value: Any
    gradient: Any  # flat
    curvature: Any  # basisᵀ · Hessian · basis; None without a basis


def _expand(function: Any, anchor: Params, basis: Array | None) -> Expansion:
    flat, unravel = ravel_pytree(anchor)
    slope = jax.value_and_grad(lambda x: function(unravel(x)))
    if basis is None:
        return Expansion(*slope(flat), None)
    along = jax.vmap(lambda v: jax.jvp(slope, (flat,), (v,)), 1, (None, 0))
    (value, gradient), (_, products) = along(basis)
    return Expansion(value, gradient, products)


def count_hessian_passes(size: int) -> int:
    return 4 * size


@bounded_jit
def expand_energy(
    model: Model, anchor: Params, basis: Array | None, level: Any = 0.0, stride: Any = 1
) -> tuple[Expansion, Expansion, Array]:
    """Of Σ(lᵢ − level) over every `stride`-th block, and of the prior; and the rows summed."""

    def block_sum(examples: Any, is_counted: Array) -> tuple[Expansion, Array]:
        def total(params: Params) -> Array:
            return jnp.where(is_counted, model.losses(params, examples) - level, 0).sum()

        return _expand(total, anchor, basis), jnp.sum(is_counted)

    def in_basis(part: Expansion) -> Expansion:
        return (
            part
            if basis is None
            else part._replace(curvature=compute_product(part.curvature, basis))
        )

    passes = 1 if basis is None else count_hessian_passes(len(basis))
    losses, count = sum_data(
        block_sum, model.sized(anchor, passes), anchor, passes=passes, stride=stride
    )
    return in_basis(losses), in_basis(_expand(model.prior_energy, anchor, basis)), count


@partial(bounded_jit, gives_columns=True)
def compute_all_losses(model: Model, params: Params) -> Array:
    return map_data(partial(model.losses, params), model.sized(params), params, model.loss_fn)


def _sum_traced_losses(model: Model, losses: Array) -> Array:
    def sum_shard(shard: Shard) -> Array:
        return jnp.where(jnp.arange(len(shard.rows[1])) < shard.size, shard.rows[1], 0).sum()

    return model.weight * model.dataset.beside(losses).reduce(sum_shard)


def sum_losses(model: Model, losses: Array) -> Any:
    """(λ/n) Σ `losses`, which has a row for each example. The host compiles nothing for it."""
    if is_traced(model, losses):
        return _sum_traced_losses(model, losses)
    sums = [np.sum(x.rows[: x.size], dtype=float) for x in model.dataset.on_host(losses)]
    return float(model.inverse_temperature) / model.n * model.dataset.gather(sums).sum()


def compute_baseline(model: Model, params: Params) -> tuple[Array, Any]:
    """Each example's loss, and their contribution to the energy."""
    losses = compute_all_losses(model, params)
    return losses, sum_losses(model, losses)


def control_variate(kind: str, loss_fn: LossFn, anchor: Params, data: Any) -> ControlVariate:
    """Approximate each loss by the mean loss at `anchor`, or by its Taylor expansion there.

    Args:
        kind: "constant", "taylor0", "taylor1" or, for up to 256 parameters, "taylor2".
        loss_fn, data: Those of the kernel that will use it.
        anchor: Parameters near the posterior's bulk.

    Returns:
        The `control_variate` of a `CsMALA` with `zeta=0`.

    Examples:
        >>> float(js.posterior.control_variate("constant", jnp.multiply, 4.0, np.ones(2)).mean_loss)
        4.0
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}.")
    model, anchor = make_model(loss_fn, data, None, None), check_params(anchor)
    model = model.take_snapshot(anchor)
    check_indices(model, anchor)
    if kind in ("constant", "taylor0"):
        (mean_loss,) = check_finite_result(compute_mean_loss(model, anchor), model, anchor)
        if kind == "constant":
            return ControlVariate(kind, mean_loss=mean_loss)
        return ControlVariate(kind, anchor=anchor, losses=compute_all_losses(model, anchor))
    flat = ravel_pytree(anchor)[0]
    if kind == "taylor2" and len(flat) > MAX_QUADRATIC:
        raise ValueError(
            f'"taylor2" is for up to {MAX_QUADRATIC} parameters, got {len(flat)}. Use "taylor1".'
        )
    basis = jnp.eye(len(flat), dtype=flat.dtype) if kind == "taylor2" else None
    expansion = expand_energy(model, anchor, basis)[0]
    _, gradient, curvature = check_finite_result(expansion, model, anchor)
    return ControlVariate(kind, None, anchor, gradient, curvature, basis)
