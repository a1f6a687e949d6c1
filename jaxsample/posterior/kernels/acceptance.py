"""The Metropolis-Hastings test, which every kernel shares."""

import jax.numpy as jnp
from jax import Array

from jaxsample._core.loops import select_tree


def accept_proposal[State](
    log_ratio: Array, slice_variable: Array, proposed: State, current: State
) -> tuple[State, Array, Array]:
    """Accept `proposed` with probability min(1, exp(`log_ratio`)). NaN rejects.

    Args:
        log_ratio: Of the target densities, with the proposal densities.
        slice_variable: A standard exponential draw.
        proposed, current: Pytrees of one structure.

    Returns:
        The next state, whether it is `proposed`, and the acceptance probability.

    Examples:
        >>> state, _, _ = js.posterior.accept_proposal(jnp.array(-1.0), jnp.array(2.0), 7, 3)
        >>> int(state)
        7
    """
    is_accepted = -slice_variable.astype(log_ratio.dtype) < log_ratio
    probability = jnp.exp(jnp.minimum(log_ratio, 0))
    return select_tree(is_accepted, proposed, current), is_accepted, probability
