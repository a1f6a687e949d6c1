"""Predictions of a classifier."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr, softmax

from jaxsample.posterior.predictions.blocks import (
    Predict,
    concatenate_summaries,
    generate_prediction_blocks,
)
from jaxsample.posterior.predictions.regression import Uncertainty


class Classes(NamedTuple):
    """Predicted classes.

    Attributes:
        probabilities: The mean over the draws, for each input and class.
        uncertainty: As entropies, in nats; the epistemic part is the mutual information.
    """

    probabilities: np.ndarray
    uncertainty: Uncertainty


def _summarize_logits(logits: np.ndarray) -> Classes:
    logits = logits[..., None] if logits.ndim == 2 else logits
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    by_draw = softmax(logits, -1)
    mean = by_draw.mean(0)
    total, aleatoric = entr(mean).sum(-1), entr(by_draw).sum(-1).mean(0)
    return Classes(mean, Uncertainty(total, aleatoric, np.maximum(total - aleatoric, 0)))


def class_probabilities(predict: Predict | None, draws: Any, inputs: Any = None) -> Classes:
    """The mean over draws of softmax(logits), and how much of its entropy more data could remove.

    Args:
        predict: Gives the logits for one input, with classes on the last axis. A single logit is
            that of class 1 against class 0. With None, `draws` are the logits, of shape
            `(chains, draws, inputs, ...)`.
        draws: A pytree with leaves of shape `(chains, draws, ...)`.
        inputs: A pytree with one row for each input.

    Returns:
        `probabilities` of shape `(inputs, ..., classes)`, and `uncertainty` with `total`,
        `aleatoric` and `epistemic` entropies of shape `(inputs, ...)`.

    Examples:
        >>> draws, inputs = np.ones((4, 10)), np.zeros(1)
        >>> js.posterior.class_probabilities(lambda w, x: w * x, draws, inputs).probabilities
        array([[0.5, 0.5]])
    """
    blocks = generate_prediction_blocks({"predict": predict}, draws, inputs)
    return concatenate_summaries(_summarize_logits(block["predict"]) for block in blocks)
