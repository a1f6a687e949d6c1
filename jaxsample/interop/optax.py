"""The Metropolis-Hastings kernel as an optax transformation, for an ordinary training loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxsample._core.checks import check_count, check_key, convert_position, is_traced
from jaxsample._core.loops import select_tree
from jaxsample._core.random import convert_key_to_seed, offset_seed
from jaxsample.posterior.kernels.csmala import snapshot_optimizer
from jaxsample.posterior.kernels.drifts import check_frozen_drift
from jaxsample.posterior.kernels.transition import CsMALAState, Proposal, mask_invalid
from jaxsample.posterior.model.model import convert_positive_scalar
from jaxsample.posterior.surrogate.energy import EnergyValue, Evaluation

__all__ = ["metropolis"]


class MetropolisState(NamedTuple):
    seed: Array
    step: Array
    optimizer_state: Any
    is_accepted: Array
    position: Any  # where the last update leads


def _has_arrived(state: MetropolisState, params: Any) -> Array:
    def is_near(expected: Array, found: Array) -> Array:
        rounding = 4 * jnp.finfo(expected.dtype).eps * abs(expected).max(initial=0)
        return (abs(found - expected) <= rounding).all()

    leaves = jax.tree.leaves(jax.tree.map(is_near, state.position, params))
    return (state.step == 0) | jnp.array(leaves).all()


def metropolis(
    key: Array,
    optimizer: optax.GradientTransformation,
    *,
    inverse_temperature: Any,
    noise_scale: Any,
    stretch: Any = None,
    num_warmup: int = 1000,
    keep_adapting: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Turn `optimizer` into a sampler of exp(−inverse_temperature · loss).

    Call it as optax's line searches are called, with any further keywords going to `value_fn`:

        updates, state = sampler.update(
            grads, state, params, value=loss, grad=grads, value_fn=loss_fn
        )

    The optimizer's state is frozen after `num_warmup` updates. From then on the parameters are
    exact draws, provided that `value_fn` is the same function at every update.

    Clipping and other transformations belong inside `optimizer`. The sampler takes the loss and
    its gradient from `value_fn`, so one chained before it has no effect. One chained after it, or
    any other change to the parameters, is refused: by an error, or under jit by NaN updates.

    Args:
        key: One random key.
        optimizer: An optax transformation whose update is the proposal's drift.
        inverse_temperature: The factor of the loss: the number of examples, for a mean loss.
        noise_scale: The standard deviation of the proposal's noise.
        stretch: Adds stretch² · uuᵀ to the noise's covariance, for the drift u.
        num_warmup: Updates before the optimizer's state is frozen.
        keep_adapting: Never freezes it, which biases the chain.

    Returns:
        An optax transformation, whose updates are shaped like the parameters.

    Examples:
        >>> import optax
        >>> from jaxsample.interop.optax import metropolis
        >>> sampler = metropolis(
        ...     jax.random.key(0), optax.sgd(0.1), inverse_temperature=1, noise_scale=0.5
        ... )
        >>> params, loss_fn = jnp.ones(2), lambda w: w @ w / 2
        >>> loss, grads = jax.value_and_grad(loss_fn)(params)
        >>> state = sampler.init(params)
        >>> sampler.update(grads, state, params, value=loss, value_fn=loss_fn)[0].shape
        (2,)
    """
    seed, num_warmup = (
        convert_key_to_seed(check_key(key)),
        check_count("num_warmup", num_warmup, minimum=0),
    )
    temperature = convert_positive_scalar("inverse_temperature", inverse_temperature)
    proposal = Proposal(
        temperature,
        step_size=jnp.asarray(jnp.nan),  # the optimizer and noise_scale leave it no role
        noise_scale=convert_positive_scalar("noise_scale", noise_scale),
        stretch=None if stretch is None else jnp.asarray(stretch),
        optimizer=optimizer,
        keep_adapting=keep_adapting,
    )

    def init(params: Any) -> MetropolisState:
        snapshot = snapshot_optimizer(optimizer, params)
        position = jax.tree.map(jnp.zeros_like, convert_position(params))
        if not keep_adapting:
            with jax.ensure_compile_time_eval():  # so that it can raise under jit
                like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), position)
                check_frozen_drift(snapshot, like, num_warmup)
        return MetropolisState(
            seed, jnp.int32(0), optimizer.init(params), jnp.asarray(False), position
        )

    def as_evaluation(value: Array, grads: Any) -> Evaluation:
        energy = EnergyValue(jnp.zeros_like(value), jnp.int32(0), temperature * value)
        return Evaluation(
            energy, optax.tree.scale(temperature, grads), energy.size, value == jnp.inf
        )

    def update(
        grads: Any,
        state: MetropolisState,
        params: Any = None,
        *,
        value: Array | None = None,
        grad: Any = None,
        value_fn: Callable[..., Array],
        **extra: Any,
    ) -> tuple[Any, MetropolisState]:
        if params is None:
            raise ValueError("metropolis needs the parameters: call update(grads, state, params).")
        has_arrived = _has_arrived(state, params)
        if not is_traced(has_arrived) and not has_arrived:
            raise ValueError(
                "The parameters are not where the last update of metropolis led, so they are no "
                "draws. Put it last in optax.chain, with other transformations inside its "
                "optimizer. To move the parameters yourself, call init again."
            )

        def evaluate(position: Any) -> Evaluation:
            return as_evaluation(*jax.value_and_grad(value_fn)(position, **extra))

        # Both directions of a move need the same gradient, and `grads` may have been transformed.
        here = CsMALAState(params, *evaluate(params)[:3], state.optimizer_state)
        moved, info = proposal.run_transition(
            offset_seed(state.seed, 0, state.step), here, evaluate
        )
        learned = select_tree(
            state.step < num_warmup, proposal.learn(moved).optimizer_state, moved.optimizer_state
        )
        updates = mask_invalid(has_arrived, optax.tree.sub(moved.position, params))
        position = optax.apply_updates(convert_position(params), updates)
        return updates, MetropolisState(
            state.seed, state.step + 1, learned, info.is_accepted, position
        )

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
