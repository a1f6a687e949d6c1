"""Standardize a hierarchy's effects, given all other parameters h.

The prior's energy is quadratic in the effects x, with the Hessian H(h) and the gradient b(h) at 0.
The likelihood's is approximated by ½ uᵀ diag(c(h)) u − d(h)ᵀu, where u = L(h) x adds multiples of
its ancestors to each effect. With Q = H + Lᵀ diag(c) L and a triangular V for which VᵀQV = diag(p),

    x = V (Vᵀ(Lᵀd − b) / p + z / √p),        log |∂x/∂z| = −½ Σ log p.

This is a bijection whatever c, d and L are. It is the non-centered form where c is 0, and the
centered form where c is large. A Student-t or Laplace prior is expanded at its location, not at 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.backend import compute_product
from jaxsample._core.dispatch import get_namespace
from jaxsample._core.pytree import Leaf, pytree, static
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.model.model import Model

GAUSSIAN, ZERO_LOCATION = -2, -1  # in `Hierarchy.locations`
_MAX_EXPONENT = 30.0
# Powers and absolute values have no higher derivatives at the location itself.
_ABSOLUTE_OFFSET, _RELATIVE_OFFSET = 1e-10, 1e-6


@pytree
class Hierarchy:
    """Which coordinates are effects. Indices count the entries of the selected leaves.

    Effects are eliminated in rounds. Q connects no two effects of one round, and it
    connects an effect to at most one effect of each later round: its ancestor.

    Attributes:
        rounds: Shape `(entries,)`. −1 marks an entry that is no effect.
        ancestors: Shape `(rounds − 1, entries)`. An entry without one has its own index.
        locations: Shape `(entries,)`, or None if every effect is Gaussian. For other symmetric
            distributions, the flat coordinate that is the location, or `ZERO_LOCATION`.
        groups: Shape `(entries,)`. Effects of one group share their scale in the likelihood.
        colors: Shape `(entries,)`. Finite differences separate effects of different colors.
        global_indices: The flat coordinates on which c and d depend.
        local_indices: Shape `(locals, entries)`. The flat coordinates of each effect's own scales
            in the loss, or −1.
        is_multiplier: Shape `(groups, globals)`. Whether the loss multiplies the two.
        selected_leaves: By leaf of `params`, whether it has any effect.
        num_probes: A power of 2 above every color.
    """

    rounds: Leaf
    ancestors: Leaf
    locations: Leaf
    groups: Leaf
    colors: Leaf
    global_indices: Leaf
    local_indices: Leaf
    is_multiplier: Leaf
    selected_leaves: tuple[bool, ...] = static()
    num_probes: int = static()

    @property
    def num_evaluations(self) -> int:
        """Of the gradient, in one estimate of the sites."""
        num_groups, num_globals = self.is_multiplier.shape
        return 1 + self.num_probes + 2 * num_globals * (1 + num_groups)

    def build_group_masks(self) -> Any:
        """Shape `(groups, entries)`, with 1 for each group's effects."""
        indices = np.arange(len(self.is_multiplier))[:, None]
        return 1.0 * ((self.groups == indices) & (self.rounds >= 0))

    def gather_ancestors(self, values: Any) -> Any:
        """From `(..., entries)` to `(..., rounds − 1, entries)`."""
        return get_namespace(values, self).take(values, self.ancestors, -1, mode="clip")

    def add_ancestors(self, couplings: Any, values: Any) -> Any:
        """L · `values`, where `couplings` are L's entries for the ancestors."""
        return values + (couplings * self.gather_ancestors(values)).sum(-2)

    def add_descendants(self, couplings: Any, values: Any) -> Any:
        """Lᵀ · `values`."""
        terms, index = couplings * values[..., None, :], (..., self.ancestors)
        if get_namespace(terms, self) is jnp:
            return jnp.asarray(values).at[index].add(terms, mode="clip")
        np.add.at(values := values.copy(), index, terms)
        return values

    def list_coordinates(self, layout: Layout) -> np.ndarray:
        """The flat index of each entry."""
        return self.select_entries(layout.pieces(np.arange(layout.size)), np)

    def embed_entries(self, layout: Layout, entries: Any) -> Any:
        """From entries on the last axis to flat coordinates. Other leaves get 0."""
        coordinates = self.list_coordinates(layout)
        indices = np.full(layout.size, len(coordinates))
        indices[coordinates] = np.arange(len(coordinates))
        widths = [(0, 0)] * (entries.ndim - 1) + [(0, 1)]
        return get_namespace(entries).pad(entries, widths)[..., indices]

    def select_entries(self, pieces: list[Any], xp: Any = jnp) -> Any:
        pairs = zip(pieces, self.selected_leaves, strict=True)
        return xp.concatenate([piece.ravel() for piece, is_selected in pairs if is_selected])

    def replace_entries(self, pieces: list[Any], entries: Array) -> list[Any]:
        replaced, start = list(pieces), 0
        for index in np.flatnonzero(self.selected_leaves):
            size = pieces[index].size
            replaced[index] = entries[start : start + size].reshape(pieces[index].shape)
            start += size
        return replaced


class Sites(NamedTuple):
    """The likelihood's approximation. With (α, β, γ) = `slopes` · (globals − `anchor`),

        c = `precisions` · exp(α + 2t),        d = (`shifts` + γ) · exp(β + t),

    where t = Σ `local_rates` · (locals − `local_anchor`). The loss scales an effect by
    s = exp(α − β + t), so L's entry for an ancestor is `couplings` · s(ancestor) / s(effect).

    Attributes:
        precisions, shifts: Shape `(entries,)`.
        couplings: The shape of `Hierarchy.ancestors`.
        slopes: Shape `(3 · entries, globals)`.
        anchor: Shape `(globals,)`.
        local_rates, local_anchor: Shape `(locals, entries)`.
        is_enabled: False makes the map the identity, with the same executable.
    """

    precisions: Leaf
    shifts: Leaf
    couplings: Leaf
    slopes: Leaf
    anchor: Leaf
    local_rates: Leaf
    local_anchor: Leaf
    is_enabled: Leaf

    def evaluate(self, hierarchy: Hierarchy, position: Array) -> tuple[Array, Array, Array]:
        """c, d and L's entries for the ancestors. XLA removes the terms whose arrays are empty."""
        offsets = position[hierarchy.global_indices] - self.anchor
        terms = compute_product(self.slopes, offsets).reshape(3, -1)
        local_offsets = position[hierarchy.local_indices] - self.local_anchor
        local = (self.local_rates * jnp.where(hierarchy.local_indices < 0, 0, local_offsets)).sum(0)
        log_scales = terms[0] - terms[1] + local
        log_ratios = hierarchy.gather_ancestors(log_scales) - log_scales
        exponents = terms[0] + 2 * local, terms[1] + local, log_ratios
        factors = [jnp.exp(jnp.minimum(x, _MAX_EXPONENT)) for x in exponents]
        shifts = (self.shifts + terms[2]) * factors[1]
        return self.precisions * factors[0], shifts, self.couplings * factors[2]


class _Round(NamedTuple):
    """The columns of V for one round. Their supports are disjoint, so one vector holds them."""

    is_member: Array
    ancestors: Array | None  # None for the first round, whose columns are unit vectors
    columns: Array
    precisions: Any = None  # p, and 1 outside the round
    means: Any = None

    def project(self, vector: Array) -> Array:
        """Vᵀ · vector, at the members."""
        products = self.columns * vector
        if self.ancestors is not None:
            products = jnp.zeros_like(products).at[self.ancestors].add(products, mode="clip")
        return jnp.where(self.is_member, products, 0)

    def expand(self, coefficients: Array) -> Array:
        """V · coefficients, which are read at the members."""
        coefficients = jnp.where(self.is_member, coefficients, 0)
        if self.ancestors is not None:
            coefficients = coefficients.at[self.ancestors].get(mode="clip")
        return self.columns * coefficients


class HierarchyMap(NamedTuple):
    hierarchy: Hierarchy
    sites: Sites

    @staticmethod
    def build_identity(hierarchy: Hierarchy) -> HierarchyMap:
        size, count = len(hierarchy.rounds), len(hierarchy.global_indices)
        zeros = np.zeros(size)
        slopes, anchor = np.zeros((3 * size, count)), np.zeros(count)
        couplings, by_local = (
            np.zeros(x.shape) for x in (hierarchy.ancestors, hierarchy.local_indices)
        )
        sites = Sites(zeros, zeros, couplings, slopes, anchor, by_local, by_local, np.False_)
        return HierarchyMap(hierarchy, sites)

    def _find_origin(self, position: Array) -> Any:
        """The effects' values at which the prior is expanded."""
        if (indices := self.hierarchy.locations) is None:
            return _ABSOLUTE_OFFSET
        locations = jnp.where(indices < 0, 0, position[indices])
        return locations + (_ABSOLUTE_OFFSET + _RELATIVE_OFFSET * abs(locations))

    def _factorize(self, model: Model, layout: Layout, position: Array) -> list[_Round]:
        """By Gram-Schmidt in Q's inner product. A Schur complement would cancel in float32."""
        # A disabled map passes no derivative on, not even NaN.
        position = jnp.where(self.sites.is_enabled, position, jax.lax.stop_gradient(position))
        hierarchy, pieces = self.hierarchy, layout.pieces(position)
        rounds = jnp.where(self.sites.is_enabled, hierarchy.rounds, -1)
        origin = self._find_origin(position)
        gradient, apply_hessian = jax.linearize(
            jax.grad(lambda x: model.prior_energy(hierarchy.replace_entries(pieces, x))),
            jnp.where(rounds < 0, hierarchy.select_entries(pieces), origin),
        )
        precisions, shifts, couplings = self.sites.evaluate(hierarchy, position)
        of_slope: Any = 0.0
        if hierarchy.locations is not None:  # a Laplace prior has a slope there, and no curvature
            is_gaussian = hierarchy.locations == GAUSSIAN
            of_slope = jnp.where(is_gaussian, 0, gradient) ** 2 / 2
            of_origin = apply_hessian(jnp.where(is_gaussian, 0, origin)) + of_slope * origin
            gradient = jnp.where(is_gaussian, gradient, -of_origin)
        residual = jnp.where(rounds < 0, 0, hierarchy.add_descendants(couplings, shifts) - gradient)

        def apply_precision(vector: Array) -> Array:
            weighted = precisions * hierarchy.add_ancestors(couplings, vector)
            of_likelihood = hierarchy.add_descendants(couplings, weighted)
            return jnp.where(
                rounds < 0, 0, apply_hessian(vector) + of_slope * vector + of_likelihood
            )

        factors: list[_Round] = []
        for index, ancestors in enumerate([None, *hierarchy.ancestors]):
            is_member = rounds == index
            columns = is_member.astype(position.dtype)
            image = apply_precision(columns)
            for earlier in factors:
                columns -= earlier.expand(earlier.project(image) / earlier.precisions)
            factor = _Round(is_member, ancestors, columns)
            pivots = factor.project(apply_precision(columns) if factors else image)
            shift = factor.project(residual)
            is_valid = (pivots > 0) & jnp.isfinite(pivots + shift)  # h may be outside the support
            pivots = jnp.where(is_valid, pivots, 1)
            means = jnp.where(is_valid, shift, 0) / pivots
            factors.append(factor._replace(precisions=pivots, means=means))
        return factors

    def _assemble(self, pieces: list[Array], factors: list[_Round], effects: Any) -> list[Array]:
        is_effect = sum(factor.is_member for factor in factors) > 0
        entries = jnp.where(is_effect, effects, self.hierarchy.select_entries(pieces))
        return self.hierarchy.replace_entries(pieces, entries)

    def apply(self, model: Model, layout: Layout, position: Array) -> tuple[list[Array], Array]:
        """The `Layout.pieces` of x, and log |∂x/∂z|."""
        factors, pieces = self._factorize(model, layout, position), layout.pieces(position)
        standardized = self.hierarchy.select_entries(pieces)
        logs = [jnp.log(factor.precisions) for factor in factors]
        effects = sum(
            factor.expand(factor.means + standardized * jax.lax.rsqrt(factor.precisions))
            for factor in factors
        )
        return self._assemble(pieces, factors, effects), -jnp.sum(sum(logs)) / 2

    def invert(self, model: Model, layout: Layout, position: Array) -> list[Array]:
        """The `Layout.pieces` of z."""
        factors, pieces = self._factorize(model, layout, position), layout.pieces(position)
        remainder = self.hierarchy.select_entries(pieces)
        standardized = jnp.zeros_like(remainder)
        for factor in reversed(factors):
            scaled = (remainder - factor.means) * jnp.sqrt(factor.precisions)
            standardized = jnp.where(factor.is_member, scaled, standardized)
            remainder -= factor.expand(remainder)
        return self._assemble(pieces, factors, standardized)
