"""Stochastic gradient HMC (Chen, Fox and Guestrin, 2014) that tunes itself as it runs.

The mass matrix whitens the gradient noise, as in pSMILE (Sommer et al., 2026). The steps run in
segments of about 16, and only between them does the sampler adapt and refresh the momentum. The
first steps of a chain are those of the optimizer SOAP, which differs only in its coefficients.
"""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.checks import check_key
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.loops import align_size, cast_varying_like
from jaxsample._core.pytree import Leaf, pytree, replace_unchecked, static
from jaxsample._core.random import (
    Seeds,
    convert_key_to_seed,
    derive_stream_seed,
    offset_seed,
    prevent_hoisting,
    sample_normal,
)
from jaxsample.posterior.model.inputs import check_params
from jaxsample.posterior.model.inspection import check_indices
from jaxsample.posterior.model.layout import Layout, join_pieces
from jaxsample.posterior.model.model import Model, Params
from jaxsample.posterior.stochastic import minibatches
from jaxsample.posterior.stochastic.preconditioner import (
    Preconditioner,
    RotatedAxes,
    init_preconditioner,
    rotate,
    update_bases,
    update_moments,
)
from jaxsample.posterior.stochastic.streaming import StreamedDataset

SEGMENT_LENGTH = 16
TARGET_TEMPERATURE = 1.1
_STEPS_PER_BASIS = 256
# Optimization.
_FIT_MOMENTUM, _FIT_RAMP_SHARE, _FIT_MEMORY_STEPS = 0.85, 0.05, 100
_FIT_VARIANCE_FLOOR, _FIT_NORM_RATE = 1e-6, 0.3
_WEIGHT_SCALE_RANGE, _RELATIVE_WEIGHT_SCALE_RANGE = (0.01, 1.0), (0.5, 2.0)
# Sampling. The preconditioner averages over a share of the steps so far, so adaptation diminishes.
_MIN_MEMORY_STEPS, _MEMORY_SHARE, _MAX_NORM = 400, 0.1, 3.0
_RAMP_STEPS = 512
_FRICTION, _MOMENTUM_LIFETIME_RANGE = 0.1, (32, 400)
_MAX_STEP_SIZE, _STEP_SIZE_GAIN, _GAIN_DECAY_STEPS = 0.25, 0.15, 20_000
# An inactive ReLU has no gradient but can activate, so this share of a leaf's mean is added.
_CURVATURE_FLOOR = 0.01
_LOG_BACKOFF, _LOG_RECOVERY = 0.2, 0.02  # after a segment that is not finite, and after any other
_PRIOR_PROBE_SIZE = 0.01


@pytree
class SGHMCState:
    """One chain of `SGHMC`. Its parameters are `position`."""

    flat_position: Leaf
    momentum: Leaf  # in whitened coordinates
    preconditioner: Preconditioner
    prior_precisions: Leaf  # one for each leaf
    center: Leaf  # the position at the end of optimization
    log_step_size: Leaf
    log_rate_factor: Leaf  # of the optimizer
    log_density: Leaf  # the mean of the minibatch estimates in the last segment
    offset_seed: Leaf
    cursor: Leaf
    step_count: Leaf  # of calls to `step`
    chain_index: Leaf
    layout: Layout

    @property
    def position(self) -> Params:
        return self.layout.tree(self.flat_position)


class SGHMCInfo(NamedTuple):
    """Means over the steps of one draw, and counts."""

    is_accepted: Array  # always true, as there is no test
    acceptance_rate: Array  # the share of steps in segments that stayed finite
    batch_size: Array
    num_nonfinite: Array  # segments
    n_steps: Array
    step_size: Array
    clipped_share: Array
    kinetic_temperature: Array
    configurational_temperature: Array


class _Coefficients(NamedTuple):
    """A step is θ += Q(drift · p), and then p = decay · p − kick · scales · clip(Qᵀ∇U)."""

    drift: Array
    decay: Leaf
    kick: Leaf
    scales: Array
    scale_learning_rate: Leaf  # at which `scales` follow the gradients within a segment
    norm_weights: Leaf  # of the squared entries, in the norm that clipping limits


class _Segment(NamedTuple):
    position: Array
    momentum: Array
    squares: Array  # of the rotated and clipped gradient, summed
    gradient: Array  # the last one
    cursor: Array
    sums: Array  # over the finite steps: 1, the energy, the virial, clipping and the log norm
    ends_finite: Leaf


def _average_leaves(layout: Layout, flat: Array) -> Array:
    return jnp.stack([x.sum() / max(x.size, 1) for x in layout.pieces(flat)])


def _broadcast_leaves(layout: Layout, values: Any) -> Array:
    """A flat vector with one of `values` in all entries of each leaf."""
    return join_pieces([jnp.full(shape, values[k]) for k, shape in enumerate(layout.shapes)])


@pytree
class SGHMC:
    """A `Sampler` whose step is one draw of `sample_posterior(..., exact=False)` for a network.

    A chain from `init` optimizes for `num_fit_steps` gradient steps before it samples.

    Attributes:
        model: Of flat parameters.
        layout: Of the parameters.
        steps_per_draw: Minibatch gradients in one step.
        num_fit_steps: The gradient steps of optimization.
        learning_rate: Of the optimizer, relative to the root mean square of each leaf.
        noise_ratio: The variance of a minibatch gradient over that of the full gradient.
        cycle_length: The minibatches in one pass over the data, or over one block of a stream.
        rotated_axes: By leaf, the axes that the preconditioner rotates.
        is_weight: By leaf, whether the prior acts on it during optimization.
        is_frozen: By leaf, whether optimization leaves it unchanged.
    """

    model: Model
    layout: Layout
    steps_per_draw: Leaf
    num_fit_steps: Leaf
    learning_rate: Leaf
    noise_ratio: Leaf
    cycle_length: int = static()
    rotated_axes: RotatedAxes = static()
    is_weight: tuple[bool, ...] = static()
    is_frozen: tuple[bool, ...] = static()

    info_fields: ClassVar = SGHMCInfo._fields
    modes: ClassVar = None  # it makes no jumps between modes

    @property
    def batch_size(self) -> float:
        """The mean number of rows in a minibatch."""
        data = self.model.dataset
        rows = data.block_size if isinstance(data, StreamedDataset) else data.n
        return rows / self.cycle_length

    @property
    def steps_per_block(self) -> int | None:
        """The calls of `advance` that read one block of streamed data. None if it is resident."""
        if not isinstance(self.model.data, StreamedDataset):
            return None
        return max(1, self.cycle_length // int(self.steps_per_draw))

    def load_block(self, index: int) -> SGHMC:
        """This sampler on one block of its streamed data, whose indices early passes check."""
        data = self.model.data
        model = data.load_block(self.model, index)
        if index * data.block_size < 2 * data.n:
            check_indices(model, np.zeros(self.layout.size, self.layout.dtype))
        return replace_unchecked(self, model=model)

    def init(self, position: Params, key: Array, chain_index: Any = 0) -> SGHMCState:
        """The state at `position`, before optimization."""
        seed = convert_key_to_seed(check_key(key))
        return self.init_chain(check_params(position), seed, chain_index)

    def init_chain(self, position: Params, seed: Array, chain_index: Array) -> SGHMCState:
        layout, dtype = self.layout, self.layout.dtype
        flat = layout.flat(position, jnp)
        # Both add little heat: one as independent noise would, and one as errors that cancel over
        # a short cycle.
        step_size = jnp.maximum(0.015 * self.noise_ratio**-0.5, 0.3 / (self.noise_ratio + 2))
        state = SGHMCState(
            flat_position=flat,
            momentum=jnp.zeros_like(flat),
            preconditioner=init_preconditioner(layout, self.rotated_axes),
            prior_precisions=np.zeros(len(layout.shapes), dtype),
            center=flat,
            log_step_size=jnp.log(step_size).astype(dtype),
            log_rate_factor=dtype.type(0),
            log_density=dtype.type(np.nan),
            offset_seed=seed,
            cursor=np.uint32(0),
            step_count=np.int32(0),
            chain_index=jnp.int32(chain_index),
            layout=layout,
        )
        return cast_varying_like(jax.tree.map(jnp.asarray, state), seed, flat, self)

    def step(self, key: Array, state: SGHMCState) -> tuple[SGHMCState, SGHMCInfo]:
        """One draw of one chain."""
        return _step(self, check_key(key), state)

    def observe(self, state: SGHMCState) -> tuple[dict[str, Array], None]:
        return {"lp": state.log_density}, None

    def _compute_fit_coefficients(self, state: SGHMCState, time: Array) -> _Coefficients:
        variances, squares = state.preconditioner.variances, state.flat_position**2
        ramp_steps = jnp.maximum(_FIT_RAMP_SHARE * self.num_fit_steps, _FIT_MEMORY_STEPS)
        progress = jnp.minimum(time / ramp_steps, 1 - time / self.num_fit_steps)
        rate = self.learning_rate * progress * jnp.exp(state.log_rate_factor)
        limits = (x * squares.mean() ** 0.5 for x in _RELATIVE_WEIGHT_SCALE_RANGE)
        scales = jnp.clip(_average_leaves(self.layout, squares) ** 0.5, *limits)
        rates = jnp.where(np.array(self.is_frozen), 0, rate * scales.clip(*_WEIGHT_SCALE_RANGE))
        return _Coefficients(
            drift=_broadcast_leaves(self.layout, rates),
            decay=_FIT_MOMENTUM,
            kick=1 - _FIT_MOMENTUM,
            scales=lax.rsqrt(variances + _FIT_VARIANCE_FLOOR * variances.mean() + 1e-20),
            scale_learning_rate=1 / _FIT_MEMORY_STEPS,
            norm_weights=1.0,
        )

    def _compute_sampling_coefficients(self, state: SGHMCState, age: Array) -> _Coefficients:
        """The mass matrix is the posterior's curvature, as the gradients' variances imply it."""
        curvatures = state.preconditioner.variances / self.noise_ratio
        means = jnp.maximum(_average_leaves(self.layout, curvatures), 1e-3 * curvatures.mean())
        added = _CURVATURE_FLOOR * means + jnp.maximum(state.prior_precisions, 1e-12)
        scales = lax.rsqrt(curvatures + _broadcast_leaves(self.layout, added))
        # The curvature can grow a hundredfold between the mode and the typical set.
        step_size = jnp.exp(state.log_step_size) * jnp.minimum(
            (age + SEGMENT_LENGTH) / _RAMP_STEPS, 1
        )
        return _Coefficients(step_size * scales, 1.0, step_size, scales, 0.0, scales**2)

    def _evaluate_prior(self, position: Array) -> tuple[Array, Array]:
        energy, gradient = jax.value_and_grad(self.model.prior_energy)(self.layout.pieces(position))
        return energy, join_pieces(gradient)

    def _integrate(
        self, state: SGHMCState, coefficients: _Coefficients, is_fit: Array, length: Array
    ) -> _Segment:
        drift, decay, kick, scales, scale_learning_rate, norm_weights = coefficients
        layout, (variances, _, bases) = self.layout, state.preconditioner
        # Near a mode the variances are tiny, and clipping to them would remove the prior's force.
        # A whitened gradient has a mean square of at least 1 in equilibrium.
        minimum = jnp.where(is_fit, 1e-30, layout.size)
        typical_squared_norm = jnp.maximum((variances * norm_weights).sum(), minimum)
        offsets = minibatches.sample_offsets(
            self.model, self.cycle_length, prevent_hoisting(state.offset_seed)
        )

        def take_step(index: Array, segment: _Segment) -> _Segment:
            position = segment.position + rotate(layout, bases, drift * segment.momentum, True)
            energy, pieces = minibatches.estimate_likelihood(
                self.model, layout.pieces(position), self.cycle_length, segment.cursor, offsets
            )
            gradient, (prior, prior_gradient) = join_pieces(pieces), self._evaluate_prior(position)
            # The joint mode of a hierarchical prior is a spike at a scale of 0.
            is_informed = _broadcast_leaves(layout, self.is_weight) & (gradient != 0)
            gradient += jnp.where(is_informed | ~is_fit, prior_gradient, 0)
            largest = jnp.nan_to_num(abs(gradient), nan=np.inf, posinf=np.inf).max()
            is_finite = jnp.isfinite(energy + prior + largest)
            virial = ((position - state.center) * gradient).sum()
            # An outlier's gradient may be finite while its square is not.
            gradient = jnp.where(is_finite, gradient / (largest + 1e-30), 0)
            rotated = rotate(layout, bases, gradient)
            norm = jnp.sqrt((rotated**2 * norm_weights).sum() / typical_squared_norm)
            norm = jnp.where(norm > 0, norm, 1)
            factor = jnp.where(is_fit, 1 / norm, jnp.minimum(_MAX_NORM / norm, largest))
            squares = segment.squares + (factor * rotated) ** 2
            change = scale_learning_rate * (squares * scales**2 - index)
            force = factor * rotated * scales * lax.rsqrt(1 + change)
            log_norm = jnp.where(largest > 0, jnp.log(norm) + jnp.log(largest), 0)
            terms = jnp.stack([1, energy + prior, virial, factor < largest, log_norm])
            return _Segment(
                position,
                decay * segment.momentum - kick * force,
                squares,
                gradient,
                minibatches.advance_cursor(segment.cursor, self.cycle_length),
                segment.sums + jnp.where(is_finite, terms, 0).astype(layout.dtype),
                is_finite,
            )

        zeros, sums = jnp.zeros_like(state.momentum), jnp.zeros(5, layout.dtype)
        first = _Segment(
            state.flat_position, state.momentum, zeros, zeros, state.cursor, sums, np.True_
        )
        return lax.fori_loop(np.int32(0), length, take_step, cast_varying_like(first, state))

    def _estimate_prior_precisions(self, position: Array, noise: Array) -> Array:
        """The mean curvature of the prior in each leaf, by Hutchinson's estimator."""
        moved = position + _PRIOR_PROBE_SIZE * noise
        change = self._evaluate_prior(moved)[1] - self._evaluate_prior(position)[1]
        products = jnp.nan_to_num(change * noise / _PRIOR_PROBE_SIZE, posinf=0, neginf=0)
        return _average_leaves(self.layout, products)

    def _run_segment(
        self, seed: Array, state: SGHMCState, time: Array, length: Array
    ) -> tuple[SGHMCState, Array]:
        """`time` counts the gradient steps so far. The array holds sums for `SGHMCInfo`."""
        layout, dtype = self.layout, self.layout.dtype
        steps, age = length.astype(dtype), (time - self.num_fit_steps).astype(dtype)
        is_fit = age < 0
        coefficients = jax.tree.map(
            lambda fit, sampling: jnp.where(is_fit, fit, sampling).astype(dtype),
            self._compute_fit_coefficients(state, time),
            self._compute_sampling_coefficients(state, age),
        )
        segment = self._integrate(state, coefficients, is_fit, length)
        finite_count, energy, virial, clipped_count, log_norm = segment.sums
        # The optimizer may skip a minibatch. Otherwise the whole segment is reverted.
        is_finite = segment.ends_finite & (is_fit | (finite_count == steps))
        position = jnp.where(is_finite, segment.position, state.flat_position)
        momentum, squares, gradient = (jnp.where(is_finite, x, 0) for x in segment[1:4])

        noise_count = 2 * align_size(-(-layout.size // 2))
        noise = sample_normal(prevent_hoisting(seed), noise_count, dtype)[: layout.size]
        memory = jnp.maximum(_MIN_MEMORY_STEPS, _MEMORY_SHARE * age)
        memory = jnp.minimum(memory, 2 * SEGMENT_LENGTH + age / 2)
        memory = jnp.where(is_fit, _FIT_MEMORY_STEPS, memory)
        is_first = jnp.isnan(state.log_density)
        weight = is_finite * jnp.where(is_first, 1, steps / memory)
        variances, *matrices = update_moments(
            layout, state.preconditioner, squares / steps, gradient, weight
        )
        # The optimizer normalizes each gradient, so the variances follow its norm separately.
        log_factor = 2 * log_norm / steps * jnp.where(is_first, 1, _FIT_NORM_RATE)
        variances *= jnp.exp(jnp.where(is_fit & is_finite, log_factor, 0))
        precisions = self._estimate_prior_precisions(position, noise)

        step_size = jnp.exp(state.log_step_size)
        lifetime = jnp.clip(1 / (_FRICTION * step_size), *_MOMENTUM_LIFETIME_RANGE)
        # Each coordinate counts by the share of its curvature that the data contributes.
        shares = state.preconditioner.variances * coefficients.scales**2
        shares /= shares.sum() + 1e-30
        temperature, sd = (shares * momentum**2).sum(), jnp.sqrt(2 * (shares**2).sum())
        error = (TARGET_TEMPERATURE - temperature) / jnp.maximum(TARGET_TEMPERATURE - 1, 2 * sd)
        gain = _STEP_SIZE_GAIN * steps / lifetime / (1 + jnp.maximum(age, 0) / _GAIN_DECAY_STEPS)
        change = jnp.where(is_finite, gain * jnp.clip(error, -4, 1), -_LOG_BACKOFF) * ~is_fit
        rate_change = jnp.where(is_finite, _LOG_RECOVERY, -_LOG_BACKOFF).astype(dtype)

        # A mode lacks the potential energy of a typical draw, so sampling starts with twice the
        # kinetic energy.
        is_last_fit = is_fit & (age + steps >= 0)
        kept = jnp.where(is_fit, 1, jnp.exp(-steps / lifetime)) * (is_finite & ~is_last_fit)
        added = jnp.where(is_fit, 2**0.5 * is_last_fit, jnp.sqrt(1 - kept**2)).astype(dtype)
        state = replace_unchecked(
            state,
            flat_position=position,
            momentum=kept * momentum + added * noise,
            preconditioner=Preconditioner(variances, *matrices),
            prior_precisions=(1 - weight) * state.prior_precisions + weight * precisions,
            center=jnp.where(is_fit, position, state.center),
            log_step_size=jnp.minimum(state.log_step_size + change, math.log(_MAX_STEP_SIZE)),
            log_rate_factor=jnp.minimum(state.log_rate_factor + rate_change, 0),
            log_density=jnp.where(is_finite, -energy / finite_count, state.log_density),
            cursor=segment.cursor,
        )
        sums = jnp.stack([steps, clipped_count, steps * temperature, virial / layout.size])
        return state, jnp.append(jnp.where(is_finite, sums, 0), finite_count < steps).astype(
            jnp.float32
        )

    def advance(
        self, seeds: Seeds, state: SGHMCState, step_index: Array
    ) -> tuple[SGHMCState, SGHMCInfo]:
        if isinstance(self.model.data, StreamedDataset):
            raise ValueError("Streamed data needs the host loop. Use the result's extend_draws.")
        total = self.steps_per_draw
        num_segments = jnp.maximum((total + SEGMENT_LENGTH // 2) // SEGMENT_LENGTH, 1)
        basis_period = jnp.maximum(_STEPS_PER_BASIS * num_segments // total, 1)

        def run_segment(index: Array, carry: tuple[SGHMCState, Array]) -> tuple[SGHMCState, Array]:
            state, sums = carry
            short_length, long_count = jnp.divmod(total, num_segments)
            start = index * short_length + jnp.minimum(index, long_count)
            state, new_sums = self._run_segment(
                offset_seed(seeds.own, leapfrog=index),
                state,
                state.step_count.astype(jnp.float32) * total + start,
                short_length + (index < long_count),
            )
            # All chains share `step_index`, so under vmap this remains a branch.
            count = step_index * num_segments + index
            preconditioner, momentum = lax.cond(
                (count % basis_period == 0) | (count & (count - 1) == 0),
                partial(update_bases, self.layout),
                lambda *unchanged: unchanged,
                state.preconditioner,
                state.momentum,
            )
            state = replace_unchecked(state, preconditioner=preconditioner, momentum=momentum)
            return state, sums + new_sums

        first = cast_varying_like((state, jnp.zeros(5, jnp.float32)), state, seeds.own)
        state, sums = lax.fori_loop(np.int32(0), num_segments, run_segment, first)
        info = SGHMCInfo(
            jnp.asarray(True),
            sums[0] / total,
            jnp.float32(self.batch_size),
            sums[4],
            jnp.asarray(total),
            jnp.exp(state.log_step_size),
            *(sums[1:4] / jnp.maximum(sums[0], 1)),
        )
        return replace_unchecked(state, step_count=state.step_count + 1), info


@bounded_jit
def _step(sampler: SGHMC, key: Array, state: SGHMCState) -> tuple[SGHMCState, SGHMCInfo]:
    seed = derive_stream_seed(convert_key_to_seed(key), 1)
    return sampler.advance(Seeds(seed, seed), state, state.step_count)
