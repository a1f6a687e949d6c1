"""Checks that an optax transformation can serve as a drift."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxsample._core.checks import is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample.posterior.model.inputs import Params


def check_optimizer(optimizer: optax.GradientTransformation, params: Params) -> None:
    """A drift must follow from the position and its gradient, so that the move can be reversed."""
    try:
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), params)
    except TypeError as error:
        if "required keyword" not in str(error):
            raise
        raise TypeError(
            "optimizer needs the loss as well as its gradient, as line searches such as that of "
            "optax.lbfgs do, but a drift is given only the gradient. Use a fixed learning rate, as "
            "in optax.adam(1e-3) or optax.lbfgs(1e-3, linesearch=None)."
        ) from error


@partial(bounded_jit, static_argnames="optimizer")
def _has_drift_after(optimizer: optax.GradientTransformation, params: Params, count: Any) -> Array:
    def update(_: Any, carry: Any) -> Any:
        return optimizer.update(ones, carry[1], ones)

    ones = jax.tree.map(jnp.ones_like, params)
    first = update(0, (ones, optimizer.init(ones)))
    last = lax.fori_loop(0, count, update, first)[0]
    return jnp.array([(leaf != 0).any() for leaf in jax.tree.leaves(last)]).any()


def check_frozen_drift(
    optimizer: optax.GradientTransformation, params: Params, num_warmup: int
) -> None:
    """Raise for a schedule that is 0 when warmup ends, because it would stay 0."""
    moves = _has_drift_after(optimizer, params, num_warmup)
    if not is_traced(moves) and not moves:
        raise ValueError(
            f"optimizer is frozen after num_warmup = {num_warmup} steps, and its update is then 0, "
            "so the chain would have no drift. Use a constant learning rate, or a num_warmup at "
            "which its schedule is above 0."
        )
