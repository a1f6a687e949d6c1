"""Hamiltonian Monte Carlo on the surrogate, with a fresh minibatch for each leapfrog step."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.loops import cast_varying_like
from jaxsample._core.pytree import Leaf, pytree, static
from jaxsample._core.random import Seeds, convert_key_to_seed, mix_uniform, offset_seed
from jaxsample.posterior.kernels.acceptance import accept_proposal
from jaxsample.posterior.kernels.integrators import (
    DIVERGENCE_THRESHOLD,
    Point,
    integrate_trajectory,
)
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.momentum import Momentum, refresh_momentum, sample_noise
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.model.model import Params
from jaxsample.posterior.reparameterization.bijector import Bijector, ModelPoint
from jaxsample.posterior.surrogate.energy import Surrogate, Weight

SMALL_STEP_SHARE = 0.25  # of trajectories; divergences among these indicate bias


class TrajectoryDistribution(NamedTuple):
    """The random length and step size of a trajectory. u is uniform on (0, 1).

    Attributes:
        min_length, max_length: Lengths are uniform between these, in units of the step size.
        step_size_jitter: The step size is multiplied by exp(−jitter · u²).
        length_exponent: The length is multiplied by this power of that factor.
        max_num_steps: The limit on leapfrog steps.
        rare_jitter: The step size is also multiplied by exp(−rare_jitter · u¹⁶).
    """

    min_length: Leaf
    max_length: Leaf
    step_size_jitter: Leaf
    length_exponent: Leaf
    max_num_steps: Leaf
    rare_jitter: Leaf

    def sample(self, seed: Array) -> tuple[Array, Array, Array]:
        """The number of steps, the factor of the step size, and whether that factor is small."""
        u, v = mix_uniform(seed, 0), mix_uniform(seed, 1)
        log_factor = -self.step_size_jitter * u**2 - self.rare_jitter * u**16
        length = self.min_length + (self.max_length - self.min_length) * v
        length *= jnp.exp(self.length_exponent * log_factor)
        count = jnp.clip(jnp.ceil(length * jnp.exp(-log_factor)), 1, self.max_num_steps)
        factor = jnp.minimum(length / count, jnp.exp(log_factor))
        return count.astype(jnp.int32), factor, u > 1 - SMALL_STEP_SHARE


class HMCParameters(NamedTuple):
    """What warmup tunes.

    Attributes:
        step_size: In whitened coordinates.
        mass_matrix: Over the flat parameters.
        trajectory: The distribution of lengths and step size factors.
        refresh_probability: Of the momentum. None refreshes it for every trajectory.
        energy_error_scale: The share of the energy error that the test counts. None means 1.
            Only results that 0.1.0 pickled with `exact=False` have less.
    """

    step_size: Leaf
    mass_matrix: MassMatrix
    trajectory: TrajectoryDistribution
    refresh_probability: Leaf = None
    energy_error_scale: Leaf = None


class BatchInfo(NamedTuple):
    batch_size: Leaf  # None on all the data
    is_outside: Leaf
    model_point: ModelPoint | None = None  # with a bijector


@pytree
class HMCState:
    point: Point
    kinetic_energy: Leaf
    layout: Layout
    momentum: Momentum | None = None  # if it persists

    @property
    def model_position(self) -> Leaf:
        """Flat, and in the model's coordinates even if a bijector gives `point` others."""
        return (self.point.info.model_point or self.point).position

    @property
    def log_jacobian(self) -> Leaf:
        """What the bijector adds to the log density."""
        return getattr(self.point.info.model_point, "log_jacobian", 0.0)

    @property
    def position(self) -> Params:
        return self.layout.tree(self.model_position)


class HMCInfo(NamedTuple):
    is_accepted: Array
    acceptance_rate: Array
    batch_size: Leaf
    is_nonfinite: Array
    is_outside: Array
    is_divergent: Array
    is_divergent_at_small_step: Array
    num_steps: Array


@pytree
class HMC:
    """A `Kernel`. It is reversible unless the momentum persists, which needs all the data."""

    surrogate: Surrogate  # of flat parameters
    layout: Layout
    parameters: HMCParameters
    checks_with_batch: bool = static(default=False)
    bijector: Bijector | None = None  # from the coordinates of the states to the surrogate's

    @property
    def is_reversible(self) -> bool:
        return self.parameters.refresh_probability is None

    def map_position(self, position: Array) -> tuple[Array, Leaf]:
        """A state's flat position in the surrogate's coordinates, and the log Jacobian."""
        if self.bijector is None:
            return position, 0.0
        return self.bijector.apply(self.surrogate.model, self.layout, position)

    def flatten_params(self, params: Params) -> Array:
        """The flat position of a state at `params`."""
        flat = self.layout.flat(params, jnp)
        if self.bijector is None:
            return flat
        return self.bijector.invert(self.surrogate.model, self.layout, flat)

    def _evaluate(self, position: Array, seed: Array) -> Point:
        surrogate, model_point = self.surrogate, None
        if self.bijector is None:
            found = surrogate.evaluate(position, seed, surrogate.make_zero_level(position))
        else:
            found, model_point = self.bijector.evaluate(surrogate, self.layout, position, seed)
        size = None if surrogate.is_full_batch else found.batch_size
        info = BatchInfo(size, found.is_outside, model_point)
        return Point(position, found.energy.rest, found.gradient, info)

    def init(self, position: Params, key: Array) -> HMCState:
        return self.init_flat(self.flatten_params(position), convert_key_to_seed(key))

    def init_flat(self, position: Array, seed: Array) -> HMCState:
        point = self._evaluate(cast_varying_like(position, seed, self), seed)
        momentum = None
        if not self.is_reversible:
            momentum = Momentum(jnp.zeros_like(position), np.array(np.inf, position.dtype))
        state = HMCState(point, jnp.zeros_like(point.energy), self.layout, momentum)
        return cast_varying_like(state, point)

    def step(self, key: Array, state: HMCState) -> tuple[HMCState, HMCInfo]:
        return self.advance(Seeds(*[convert_key_to_seed(key)] * 2), state)

    def advance(self, seeds: Seeds, state: HMCState) -> tuple[HMCState, HMCInfo]:
        """One trajectory."""
        step_size, mass_matrix, trajectory, refresh_probability, error_scale = self.parameters
        start, dtype = state.point, state.point.position.dtype
        num_steps, factor, is_small = trajectory.sample(seeds.shared)
        if state.momentum is None:
            momentum = sample_noise(seeds.own, len(start.position), dtype)[0]
        else:
            momentum = refresh_momentum(seeds.own, state.momentum, refresh_probability)
        end, end_momentum, count = integrate_trajectory(
            lambda x, index: self._evaluate(x, offset_seed(seeds.own, leapfrog=index)),
            start,
            momentum.value,
            mass_matrix,
            (step_size * factor).astype(dtype),
            num_steps,
        )
        kinetic_loss = ((momentum.value - end_momentum) * (momentum.value + end_momentum)).sum() / 2
        log_ratio = start.energy - end.energy + kinetic_loss.astype(end.energy.dtype)
        is_finite, is_outside = jnp.isfinite(log_ratio), end.info.is_outside
        log_ratio = jnp.where(is_finite & (count == num_steps), log_ratio, -jnp.inf)
        is_divergent = ~is_outside & (log_ratio < -DIVERGENCE_THRESHOLD)
        if error_scale is not None:
            log_ratio *= error_scale.astype(log_ratio.dtype)
        slice_variable = momentum.slice_variable
        (point, momentum), is_accepted, probability = accept_proposal(
            log_ratio,
            slice_variable,
            (end, Momentum(end_momentum, (slice_variable + log_ratio).astype(dtype))),
            (start, Momentum(-momentum.value, slice_variable)),
        )
        kinetic_energy = ((momentum.value**2).sum() / 2).astype(point.energy.dtype)
        batch_size = point.info.batch_size
        info = HMCInfo(
            is_accepted,
            probability,
            np.int32(self.surrogate.model.n) if batch_size is None else batch_size,
            ~is_finite & ~is_outside,
            is_outside,
            is_divergent,
            is_divergent & is_small,
            count,
        )
        return HMCState(point, kinetic_energy, self.layout, state.momentum and momentum), info

    def compute_log_weight(self, state: HMCState) -> Array:
        return self.compute_weight(state).log_weight

    def compute_weight(self, state: HMCState, passes: int = 1) -> Weight:
        """The log weight and the log density. `passes` states share the pass over the data."""
        point = state.point
        if self.surrogate.is_full_batch:
            return Weight(jnp.zeros_like(point.energy), -point.energy)
        position, log_jacobian = state.model_position, state.log_jacobian
        if self.checks_with_batch:
            energy = point.energy + log_jacobian
            weight = self.surrogate.compute_joint_weight(position, energy, passes)
        else:
            weight = self.surrogate.compute_weight(position)
        return weight._replace(log_density=weight.log_density + log_jacobian)
