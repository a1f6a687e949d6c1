"""Each example's log-likelihood under each draw, for cross-validation."""

from typing import Any

import jax
import numpy as np

from jaxsample._core.checks import check_memory
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.predictions.blocks import (
    generate_prediction_blocks,
    get_chain_and_draw_counts,
)


def compute_log_likelihoods(model: Model, draws: Any) -> np.ndarray:
    """−(λ/n) · loss, with the shape (chains, draws, examples), filled block by block."""
    chains, count = get_chain_and_draw_counts(draws)
    dtype = np.result_type(np.float32, *(x.dtype for x in jax.tree.leaves(draws)))
    check_memory(
        f"The log-likelihoods of {model.n:,} examples under {chains * count:,} draws",
        dtype.itemsize * chains * count * model.n,
        "Keep fewer draws, with a larger `thin`, or score held-out data with "
        "posterior.log_predictive_density.",
    )
    out, start = np.empty((chains * count, model.n), dtype), 0
    weight = float(model.inverse_temperature) / model.n
    for block in generate_prediction_blocks(
        {"loss_fn": model.loss_fn}, draws, model.dataset, "data"
    ):
        losses = block["loss_fn"]
        out[:, start : start + losses.shape[1]] = -weight * losses
        start += losses.shape[1]
    return out.reshape(chains, count, model.n)
