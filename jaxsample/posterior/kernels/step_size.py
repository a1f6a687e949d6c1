"""Step size adaptation inside the compiled loop, by the Robbins-Monro rule with Kesten's gains.

The gain decreases only when the error changes sign, so a distant step size is found quickly.
The state is one vector, which is one kernel to update: (log step size, sign changes, last error).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

_GAIN_DECAY, _REFERENCE_REJECTION_RATE = 0.7, 0.05
_LOG_STEP_SIZE_RANGE = -25.0, 20.0


class StepSizeTarget(NamedTuple):
    accept_prob: Any
    learning_rate: Any  # 0 freezes the step size


def init_step_size(step_size: Array) -> Array:
    return jnp.pad(jnp.log(step_size).astype(jnp.float32)[None], (0, 2))


def update_step_size(state: Array, accept_prob: Array, target: StepSizeTarget) -> Array:
    error = (accept_prob - target.accept_prob).astype(jnp.float32)
    sign_changes = state[1] + (error * state[2] < 0)
    # Near an acceptance probability of 1, the error is proportional to the rejection rate.
    scaled = jnp.maximum(
        error * jnp.maximum(1, _REFERENCE_REJECTION_RATE / (1 - target.accept_prob)), -1
    )
    log_step_size = state[0] + target.learning_rate * scaled * (1 + sign_changes) ** -_GAIN_DECAY
    log_step_size = jnp.clip(log_step_size, *_LOG_STEP_SIZE_RANGE).astype(jnp.float32)
    return jnp.stack([log_step_size, sign_changes, error])
