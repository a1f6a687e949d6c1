"""The Gibbs posterior π(θ) ∝ prior(θ) · exp(−(λ/n) Σ lᵢ(θ)), and checks on its parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample._core.backend import use_full_precision
from jaxsample._core.checks import check_scalar
from jaxsample._core.footprint import Footprint
from jaxsample._core.meshes import cast_to_current_mesh
from jaxsample._core.snapshots import Snapshot, snapshot_function
from jaxsample.posterior.model.data import Dataset, as_dataset, count_examples
from jaxsample.posterior.model.inputs import Params, check_data

LossFn = Callable[[Any, Any], Any]
LogPrior = Callable[[Any], Any]


class Model(NamedTuple):
    loss_fn: LossFn
    data: Any
    inverse_temperature: Array
    log_prior: LogPrior | None

    @property
    def n(self) -> int:
        return count_examples(self.data)

    @property
    def dataset(self) -> Dataset:
        return as_dataset(self.data)

    def take_snapshot(self, params: Params) -> Model:
        """The model with what its functions compute now, traced for the types of `params`."""
        return self._replace(
            loss_fn=snapshot_example_function(self.loss_fn, params, self.dataset),
            log_prior=snapshot_function(self.log_prior, params, trace_integers=True),
        )

    def sized(self, params: Params, copies: int = 1) -> Dataset:
        """The data, for passes that hold up to `copies` gradients of each row at once."""
        data = self.dataset
        return data.sized(Footprint.of(self.loss_fn, params, data.rows, True), copies)

    @property
    def weight(self) -> Array:
        """λ/n, the weight of one example's loss."""
        return self.inverse_temperature / self.n

    def losses(self, params: Params, examples: Any) -> Array:
        with use_full_precision():
            loss_fn, params = cast_to_current_mesh((self.loss_fn, params))
            losses = jax.vmap(loss_fn, (None, 0))(params, examples)
        if not isinstance(losses, Array) or losses.ndim != 1 or jnp.iscomplexobj(losses):
            shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", losses)
            raise ValueError(
                f"loss_fn must return one real scalar for one example, got {shapes}. Sum or "
                "squeeze its result."
            )
        return losses.astype(jnp.promote_types(losses.dtype, jnp.float32))

    def prior_energy(self, params: Params) -> Array:
        with use_full_precision():
            value = 0.0 if self.log_prior is None else self.log_prior(params)
        if np.shape(value) != ():
            raise ValueError(
                f"log_prior must return a scalar, got shape {np.shape(value)}. Sum it."
            )
        return -jnp.asarray(value) * 1.0


def as_tree_function(name: str, function: Any) -> Any:
    """Wrap a callable as a pytree. A `Partial`'s arguments stay traced, so they can change."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r}.")
    return function if isinstance(function, Partial | Snapshot) else Partial(function)


def snapshot_example_function(function: Any, params: Params, data: Dataset) -> Any:
    """Snapshot `function(params, example)`, for one example of `data`."""
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), data.rows)
    return snapshot_function(function, params, example, trace_integers=True)


def convert_positive_scalar(name: str, value: Any) -> Array:
    return jax.device_put(check_scalar(name, value, above=0))


def make_model(loss_fn: LossFn, data: Any, inverse_temperature: Any, log_prior: Any) -> Model:
    data = check_data(data)
    temperature = count_examples(data) if inverse_temperature is None else inverse_temperature
    return Model(
        as_tree_function("loss_fn", loss_fn),
        data,
        convert_positive_scalar("inverse_temperature", temperature),
        None if log_prior is None else as_tree_function("log_prior", log_prior),
    )
