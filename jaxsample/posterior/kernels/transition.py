"""The csMALA transition, which proposes θ′ ~ N(θ + u, s²I + stretch² · uuᵀ).

The drift u is −γ∇L or an optax update. With a mass matrix, all of this holds in its coordinates z.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from optax.tree import add, sub

from jaxsample._core.loops import materialize_tree
from jaxsample._core.pytree import Leaf
from jaxsample.posterior.kernels.acceptance import accept_proposal
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.momentum import sample_noise
from jaxsample.posterior.model.model import Params
from jaxsample.posterior.surrogate.energy import EnergyValue, Evaluation

_SMALL_LEAF = 2**12


class CsMALAState(NamedTuple):
    """A chain between two steps.

    Attributes:
        position: The parameters.
        energy: λL on the accepted batch, with the prior.
        gradient: Of that energy.
        batch_size: Of that batch.
        optimizer_state: Of an optax drift.
    """

    position: Params
    energy: EnergyValue
    gradient: Params
    batch_size: Leaf
    optimizer_state: Leaf = None


class CsMALAInfo(NamedTuple):
    """What happened in one step.

    Attributes:
        is_accepted: Whether the chain moved.
        acceptance_rate: The probability with which the proposal was accepted.
        batch_size: Of the state that is returned.
        is_nonfinite: The proposal's loss or gradient was not finite, so it was rejected.
        is_outside: The proposal left the prior's support, so it was rejected.
    """

    is_accepted: Array
    acceptance_rate: Array
    batch_size: Array
    is_nonfinite: Array
    is_outside: Array


def _split_like(flat: Array, tree: Params) -> Params:
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([leaf.size for leaf in leaves])
    return jax.tree.unflatten(
        structure,
        (
            flat[end - leaf.size : end].reshape(leaf.shape).astype(leaf.dtype)
            for leaf, end in zip(leaves, ends, strict=True)
        ),
    )


def _group_leaves(tree: Params) -> list[list[Array]]:
    """The leaves in order, with neighbors of one dtype together if they are small."""
    runs = itertools.groupby(
        enumerate(jax.tree.leaves(tree)),
        lambda item: str(item[1].dtype) if item[1].size <= _SMALL_LEAF else item[0],
    )
    return [[leaf for _, leaf in run] for _, run in runs]


def _pack_leaves(tree: Params) -> list[Array]:
    """Each leaf costs several kernels, but copying a large one would cost more."""
    return [ravel_pytree(run)[0] for run in _group_leaves(tree)]


def _unpack_leaves(packed: list[Array], like: Params) -> Params:
    runs = [_split_like(flat, run) for flat, run in zip(packed, _group_leaves(like), strict=True)]
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(runs))


def _scale_tree(scalar: Array, tree: Params) -> Params:
    return jax.tree.map(lambda leaf: scalar.astype(leaf.dtype) * leaf, tree)


def _get_working_dtype(tree: Params) -> Any:
    return np.float64 if any(x.dtype == np.float64 for x in jax.tree.leaves(tree)) else np.float32


def _compute_inner_product(a: Params, b: Params) -> Array:
    dtype = _get_working_dtype(a)
    # A stored product is one temporary. vdot, or a bare sum, would store each factor.
    products = jax.tree.map(
        lambda x, y: materialize_tree(x.astype(dtype) * y.astype(dtype)).sum(), a, b
    )
    return optax.tree.sum(products)


class Proposal(NamedTuple):
    inverse_temperature: Leaf
    step_size: Leaf
    noise_scale: Leaf = None
    stretch: Leaf = None
    mass_matrix: MassMatrix | None = None  # over the flattened parameters
    optimizer: optax.GradientTransformation | None = None
    keep_adapting: bool = False

    def _precondition(self, tree: Params, transpose: bool = False) -> Params:
        if self.mass_matrix is None:
            return tree
        if self.mass_matrix.kind == "diagonal":  # joining large leaves would copy them
            return jax.tree.map(jnp.multiply, _split_like(self.mass_matrix.scales, tree), tree)
        flat = ravel_pytree(tree)[0]
        mass_matrix = jax.tree.map(lambda x: jnp.asarray(x, flat.dtype), self.mass_matrix)
        return _split_like(
            (mass_matrix.apply_transposed if transpose else mass_matrix.apply)(flat), tree
        )

    def compute_drift(
        self, position: Params, gradient: Params, optimizer_state: Any
    ) -> tuple[Params, Any]:
        """The drift, and the optimizer's state once it has seen this gradient."""
        gradient = self._precondition(gradient, transpose=True)
        if self.optimizer is None:
            return _scale_tree(-self.step_size / self.inverse_temperature, gradient), None
        gradient = _scale_tree(1 / self.inverse_temperature, gradient)
        update, learned = self.optimizer.update(gradient, optimizer_state, position)
        return optax.tree.cast_like(update, gradient), learned

    @property
    def _scale(self) -> Array:
        if self.noise_scale is not None:
            return self.noise_scale
        return jnp.sqrt(2 * self.step_size / self.inverse_temperature)

    def _compute_stretch_term(self, noise: Params, kick: Params) -> Any:
        """What the stretch adds to the log density −|noise|²/2."""
        if self.stretch is None:
            return 0
        length_square = self.stretch**2 * _compute_inner_product(kick, kick)
        along = self.stretch * _compute_inner_product(kick, noise)
        return (along**2 / (1 + length_square) - jnp.log1p(length_square)) / 2

    def compute_log_proposal_ratio(
        self, noise: Params, kick: Params, momentum: Params, last_kick: Params
    ) -> Array:
        """log(q(reverse) / q(forward)). Without a stretch, it is the kinetic energy lost."""
        lost = _compute_inner_product(sub(noise, momentum), add(noise, momentum)) / 2
        return (
            lost
            + self._compute_stretch_term(momentum, last_kick)
            - self._compute_stretch_term(noise, kick)
        )

    def run_transition(
        self, seed: Array, state: CsMALAState, evaluate: Callable[[Params], Evaluation]
    ) -> tuple[CsMALAState, CsMALAInfo]:
        """Propose, evaluate on a fresh minibatch, and accept or reject."""
        drift, learned = self.compute_drift(state.position, state.gradient, state.optimizer_state)
        kick = _scale_tree(1 / self._scale, _pack_leaves(drift))
        (noise, slice_variable), pair = sample_noise(
            seed, optax.tree.size(kick), _get_working_dtype(drift)
        )
        noise = _split_like(noise, kick)
        if self.stretch is not None:
            noise = add(noise, _scale_tree(self.stretch * pair.real, kick))
        move = materialize_tree(add(noise, kick))
        shift = self._precondition(_scale_tree(self._scale, move))
        position = add(state.position, _unpack_leaves(shift, state.gradient))
        new, last_kick = evaluate(position), kick
        if not self.keep_adapting:
            drift = self.compute_drift(position, new.gradient, state.optimizer_state)[0]
            last_kick = _scale_tree(1 / self._scale, _pack_leaves(drift))
        increase = new.energy.minus(state.energy)
        correction = self.compute_log_proposal_ratio(
            sub(move, kick), kick, add(move, last_kick), last_kick
        )
        is_finite = jnp.isfinite(new.energy.rest) & jnp.isfinite(correction)
        accepted, is_accepted, probability = accept_proposal(
            jnp.where(is_finite, correction.astype(increase.dtype) - increase, -jnp.inf),
            slice_variable,
            (position, new.energy.recenter(), new.gradient, new.batch_size),
            state[:4],
        )
        state = CsMALAState(*accepted, learned if self.keep_adapting else state.optimizer_state)
        is_nonfinite = ~is_finite & ~new.is_outside
        info = CsMALAInfo(is_accepted, probability, state.batch_size, is_nonfinite, new.is_outside)
        return state, info

    def learn(self, state: CsMALAState) -> CsMALAState:
        """Show the optimizer the current gradient. This breaks invariance, so it is for warmup."""
        if self.keep_adapting:
            return state
        learned = self.compute_drift(state.position, state.gradient, state.optimizer_state)[1]
        return state._replace(optimizer_state=learned)


def mask_invalid(is_valid: Array, position: Params) -> Params:
    return jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), position)
