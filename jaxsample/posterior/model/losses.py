"""Predefined losses and priors, and the paper's two risks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsample._core.checks import check_scalar, is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.meshes import replicate_array
from jaxsample.posterior.model.data import Dataset, Shard, sum_data
from jaxsample.posterior.model.inputs import check_params
from jaxsample.posterior.model.inspection import (
    check_finite_result,
    check_indices,
    compute_mean_loss,
)
from jaxsample.posterior.model.model import (
    LogPrior,
    LossFn,
    Model,
    Params,
    as_tree_function,
    convert_positive_scalar,
    make_model,
)
from jaxsample.posterior.surrogate.batches import check_rho

Predict = Callable[[Any, Any], Any]


def _compute_residuals(predict: Predict, params: Params, example: Any) -> Array:
    x, y = example
    prediction = predict(params, x)
    if jnp.size(prediction) != jnp.size(y):
        raise ValueError(
            f"predict gave shape {jnp.shape(prediction)} for a target of shape {jnp.shape(y)}."
        )
    return jnp.reshape(prediction, jnp.shape(y)) - y


# Pickled losses and priors refer to `_squared`, `_gaussian`, `_gaussian_prior` and `_box_prior`.
def _squared(predict: Predict, params: Params, example: Any) -> Array:
    return jnp.sum(_compute_residuals(predict, params, example) ** 2)


def _gaussian(predict: Predict, scale: Array, params: Params, example: Any) -> Array:
    z = _compute_residuals(predict, params, example) / scale
    return jnp.sum(z**2 / 2 + jnp.log(scale) + math.log(2 * math.pi) / 2)


def squared_loss(predict: Predict) -> LossFn:
    """|predict(params, x) − y|², for examples `(x, y)`.

    Args:
        predict: `predict(params, x)` has as many entries as one `y`.

    Returns:
        A `loss_fn`.

    Examples:
        >>> float(js.posterior.squared_loss(lambda w, x: w * x)(2.0, (3.0, 4.0)))
        4.0
    """
    return Partial(_squared, as_tree_function("predict", predict))


def gaussian_loss(predict: Predict, noise_scale: ArrayLike) -> LossFn:
    """−log N(y | predict(params, x), noise_scale²), for examples `(x, y)`.

    Args:
        predict: `predict(params, x)` has as many entries as one `y`.
        noise_scale: A positive scalar.

    Returns:
        A `loss_fn`, with its constants.

    Examples:
        >>> round(float(js.posterior.gaussian_loss(lambda w, x: w * x, 1.0)(2.0, (3.0, 6.0))), 3)
        0.919
    """
    scale = convert_positive_scalar("noise_scale", noise_scale)
    return Partial(_gaussian, as_tree_function("predict", predict), scale)


def _gaussian_prior(scale: Array, params: Params) -> Array:
    return -optax.tree.sum(jax.tree.map(lambda leaf: jnp.square(leaf / scale), params)) / 2


def _box_prior(low: Array, high: Array, params: Params) -> Array:
    flat = ravel_pytree(params)[0]
    return jnp.where(((low <= flat) & (flat <= high)).all(), 0.0, -jnp.inf)


def compute_omitted_log_constant(log_prior: LogPrior, size: int) -> float:
    """What normalizes a predefined prior on `size` parameters. It is 0 for any other function."""
    if not isinstance(log_prior, Partial):
        return 0.0
    if log_prior.func is _gaussian_prior:
        return -size * math.log(float(log_prior.args[0]) * math.sqrt(2 * math.pi))
    if log_prior.func is _box_prior:
        low, high = (np.asarray(x, float) for x in log_prior.args)
        return -float(np.log(np.broadcast_to(high - low, size)).sum())
    return 0.0


def gaussian_prior(scale: ArrayLike = 1.0) -> LogPrior:
    """The log density of N(0, scale²) on every weight, up to a constant.

    Args:
        scale: A positive scalar.

    Returns:
        A `log_prior`.

    Examples:
        >>> float(js.posterior.gaussian_prior(2.0)({"w": np.array([2.0, 2.0])}))
        -1.0
    """
    return Partial(_gaussian_prior, convert_positive_scalar("scale", scale))


def box_prior(low: ArrayLike, high: ArrayLike) -> LogPrior:
    """Uniform on [low, high] for every weight: 0 inside, and −inf outside.

    Args:
        low, high: Scalars, or vectors over the flattened parameters.

    Returns:
        A `log_prior`.

    Examples:
        >>> float(js.posterior.box_prior(-1, 1)(np.array([0.5, 2.0])))
        -inf
    """
    if not is_traced(low, high) and not jnp.all(jnp.less(low, high)):
        raise ValueError(f"low must be below high, got {low} and {high}.")
    return Partial(_box_prior, jnp.asarray(low), jnp.asarray(high))


@bounded_jit
def _compute_batch_loss(model: Model, params: Params, batch: Array) -> Array:
    if batch.shape != (model.n,) or batch.dtype != bool:
        raise ValueError(
            f"batch must be a boolean mask of shape ({model.n},), got {batch.dtype} of shape "
            f"{batch.shape}. Draw it with bernoulli_batch."
        )
    data = model.sized(params)

    def sum_shard(shard: Shard) -> Array:
        indices = jnp.arange(max(data.sizes))
        is_selected = (indices < shard.size) & batch.at[shard.first + indices].get(mode="clip")
        # Unselected rows repeat a selected one, so that a NaN in them cannot reach the gradient.
        rows = jnp.where(is_selected, indices, is_selected.argmax())
        shard_params = jax.tree.map(
            lambda x: jnp.where(is_selected.any(), x, jax.lax.stop_gradient(x)), params
        )

        def sum_block(block: tuple[Array, Array], is_counted: Array) -> Array:
            losses = model.losses(shard_params, jax.tree.map(lambda x: x[block[0]], shard.rows))
            return jnp.where(block[1] & is_counted, losses, 0).sum()

        selection = Dataset((rows, is_selected), footprint=data.footprint)
        return sum_data(sum_block, selection, shard_params, model)

    return data.reduce(sum_shard) / model.n


def corrected_risk(
    loss_fn: LossFn,
    params: Params,
    data: Any,
    batch: ArrayLike,
    *,
    inverse_temperature: ArrayLike,
    rho: ArrayLike,
    zeta: ArrayLike,
) -> Array:
    """L(θ, B) = (1/n) Σ_{i∈B} lᵢ(θ) + ζ · (log ρ / λ) · |B|, for the mask `batch`.

    Args:
        loss_fn, params, data: As in `sample_posterior`.
        batch: A boolean mask of shape `(n,)`.
        inverse_temperature, rho, zeta: λ, ρ and ζ.

    Returns:
        A scalar, which can be differentiated in `params`.

    Examples:
        >>> y, batch = np.array([1.0, 3.0]), np.array([True, False])
        >>> settings = {"inverse_temperature": 2, "rho": 0.5, "zeta": 0}
        >>> float(js.posterior.corrected_risk(jnp.multiply, 4.0, y, batch, **settings))
        2.0
    """
    model = make_model(loss_fn, data, inverse_temperature, None).take_snapshot(params)
    penalty = check_scalar("zeta", zeta) * jnp.log(check_rho(rho)) / model.inverse_temperature
    batch = replicate_array(jnp.asarray(batch))
    return _compute_batch_loss(model, params, batch) + penalty * jnp.sum(batch, dtype=float)


def uncorrected_risk(
    loss_fn: LossFn, params: Params, data: Any, batch: ArrayLike, *, rho: ArrayLike
) -> Array:
    """sMALA's risk, (1/nρ) Σ_{i∈B} lᵢ(θ), for the mask `batch`.

    Args:
        loss_fn, params, data: As in `sample_posterior`.
        batch: A boolean mask of shape `(n,)`.
        rho: ρ.

    Returns:
        A scalar, which can be differentiated in `params`.

    Examples:
        >>> y, batch = np.array([1.0, 3.0]), np.array([True, False])
        >>> float(js.posterior.uncorrected_risk(jnp.multiply, 4.0, y, batch, rho=0.5))
        4.0
    """
    model = make_model(loss_fn, data, None, None).take_snapshot(params)
    return _compute_batch_loss(model, params, replicate_array(jnp.asarray(batch))) / check_rho(rho)


def balanced_zeta(
    loss_fn: LossFn, params: Params, data: Any, *, inverse_temperature: ArrayLike, rho: ArrayLike
) -> Array:
    """ζ = −λ · (mean loss) / (n log ρ), which keeps accepted batches near nρ. It is 0 at ρ = 1.

    Args:
        loss_fn, params, data: As in `sample_posterior`.
        inverse_temperature, rho: λ and ρ.

    Returns:
        A scalar.

    Examples:
        >>> settings = {"inverse_temperature": 2, "rho": np.exp(-1)}
        >>> round(float(js.posterior.balanced_zeta(jnp.multiply, 4.0, np.ones(2), **settings)), 3)
        4.0
    """
    params = check_params(params)
    model = make_model(loss_fn, data, inverse_temperature, None).take_snapshot(params)
    check_indices(model, params)
    mean_loss = check_finite_result(compute_mean_loss(model, params)[0], model, params)
    log_rho = jnp.log(check_rho(rho))
    return -model.weight * mean_loss / jnp.where(log_rho < 0, log_rho, -jnp.inf)
