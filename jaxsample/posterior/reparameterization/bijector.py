"""The map from the sampler's coordinates z to the model's own flat coordinates x."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.dispatch import get_namespace
from jaxsample._core.pytree import Leaf, replace_unchecked
from jaxsample.posterior.model.layout import Layout, join_pieces
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.reparameterization.hierarchy import HierarchyMap
from jaxsample.posterior.reparameterization.tails import TailMap
from jaxsample.posterior.surrogate.energy import Evaluation, Surrogate


class ModelPoint(NamedTuple):
    """A point of the sampler, in the model's coordinates."""

    position: Leaf
    likelihood_gradient: Leaf  # of the likelihood's energy
    log_jacobian: Leaf  # log |∂x/∂z|


class Bijector(NamedTuple):
    """x = effects(tails(z)). Either part may be None. `model` takes flat parameters."""

    effects: HierarchyMap | None = None
    tails: TailMap | None = None

    @property
    def is_identity(self) -> bool:
        """For concrete arrays."""
        has_effects = self.effects is not None and self.effects.sites.is_enabled
        return not (has_effects or (self.tails is not None and self.tails.is_heavy.any()))

    def disable(self) -> Bijector:
        """The identity, with the same shapes."""
        return Bijector(
            self.effects and HierarchyMap.build_identity(self.effects.hierarchy),
            self.tails and TailMap.build_identity(len(self.tails.centers)),
        )

    def cast(self, dtype: np.dtype) -> Bijector:
        def cast_leaf(leaf: Any) -> Any:
            is_float = jnp.issubdtype(leaf.dtype, np.floating)
            return get_namespace(leaf).asarray(leaf, dtype if is_float else None)

        return jax.tree.map(cast_leaf, self)

    def _apply(self, model: Model, layout: Layout, position: Array) -> tuple[list[Array], Any]:
        log_jacobian = 0.0
        if self.tails is not None:
            position, log_jacobian = self.tails.apply(position)
        if self.effects is None:
            return layout.pieces(position), log_jacobian
        pieces, of_effects = self.effects.apply(model, layout, position)
        return pieces, log_jacobian + of_effects

    def apply(self, model: Model, layout: Layout, position: Array) -> tuple[Array, Array]:
        """x, and log |∂x/∂z|."""
        pieces, log_jacobian = self._apply(model, layout, position)
        return join_pieces(pieces), log_jacobian

    def invert(self, model: Model, layout: Layout, position: Array) -> Array:
        if self.effects is not None:
            position = join_pieces(self.effects.invert(model, layout, position))
        return position if self.tails is None else self.tails.invert(position)

    def evaluate(
        self, surrogate: Surrogate, layout: Layout, position: Array, seed: Array
    ) -> tuple[Evaluation, ModelPoint]:
        """The energy of z and its gradient. The map runs once, however many blocks the data has."""
        model = surrogate.model

        def apply_with_prior(position: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            pieces, log_jacobian = self._apply(model, layout, position)
            prior = model.prior_energy(pieces)
            return (join_pieces(pieces), prior - log_jacobian), (prior, log_jacobian)

        (mapped, energy), pull_back, (prior, log_jacobian) = jax.vjp(
            apply_with_prior, position, has_aux=True
        )
        likelihood = replace_unchecked(surrogate, model=model._replace(log_prior=None))
        found = likelihood.evaluate(mapped, seed, likelihood.make_zero_level(mapped))
        (gradient,) = pull_back((found.gradient, jnp.ones_like(energy)))
        rest = found.energy.rest
        total = found.energy._replace(rest=rest + energy.astype(rest.dtype))
        point = ModelPoint(mapped, found.gradient, log_jacobian.astype(rest.dtype))
        return Evaluation(total, gradient, found.batch_size, prior == np.inf), point
