"""The score of held-out data."""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from jaxsample.posterior.predictions.blocks import (
    Predict,
    concatenate_summaries,
    generate_prediction_blocks,
)


def log_predictive_density(loss_fn: Predict | None, draws: Any, data: Any = None) -> np.ndarray:
    """log of the mean over draws of exp(−loss), for each example. Its mean is the usual score.

    Args:
        loss_fn: The negative log-likelihood of one example, with its constants, as `gaussian_loss`
            gives it. With None, `draws` are the losses, of shape `(chains, draws, examples)`.
        draws: A pytree with leaves of shape `(chains, draws, ...)`.
        data: Held-out examples, with one row for each.

    Returns:
        An array of shape `(examples,)`.

    Examples:
        >>> loss = js.posterior.gaussian_loss(lambda w, x: w * x, noise_scale=1.0)
        >>> draws, data = np.ones((4, 10)), (np.ones(2), np.ones(2))
        >>> js.posterior.log_predictive_density(loss, draws, data).round(3)
        array([-0.919, -0.919])
    """

    def summarize_block(losses: np.ndarray) -> np.ndarray:
        if losses.ndim != 2:
            raise ValueError(
                f"loss_fn must give one scalar an example, got shape {losses.shape[2:]}. Sum it."
            )
        return logsumexp(-losses, 0) - np.log(len(losses))

    blocks = generate_prediction_blocks({"loss_fn": loss_fn}, draws, data, "data")
    return concatenate_summaries(summarize_block(block["loss_fn"]) for block in blocks)
