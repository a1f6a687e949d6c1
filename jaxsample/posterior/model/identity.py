"""What a checkpoint records of a posterior, whatever samples it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxsample._core.compilation import bounded_jit
from jaxsample.chains.checkpoint import keys
from jaxsample.chains.checkpoint.digests import Digest
from jaxsample.chains.checkpoint.identity import Probe
from jaxsample.chains.checkpoint.probes import compute_position_facts
from jaxsample.posterior.model.data import map_data
from jaxsample.posterior.model.model import Model, Params

Transform = Callable[[Any], Any] | None

_GROUPS = 32
_PRIOR_POINTS = 512


@bounded_jit
def _compute_losses(model: Model, params: Params) -> Array:
    return map_data(partial(model.losses, params), model.sized(params), params)


def _sum_losses_by_group(model: Model, params: Params) -> np.ndarray:
    """Of interleaved groups of rows, however they are sharded. Each sign has its own sums, whose
    size then bounds the rounding error.
    """
    losses, tables = _compute_losses(model, params), []
    for shard in model.dataset.on_host(losses):
        before = int(shard.first) % _GROUPS
        ends = before, -(before + int(shard.size)) % _GROUPS
        groups = np.pad(shard.rows[: shard.size], ends).reshape(-1, _GROUPS)
        tables.append([side(groups, 0).sum(0, dtype=float) for side in (np.maximum, np.minimum)])
    with np.errstate(over="ignore"):
        return model.dataset.gather(tables).sum(0).astype(losses.dtype)


@bounded_jit
def _compute_prior_energy(model: Model, params: Params) -> Array:
    return model.prior_energy(params)


def compute_model_facts(
    model: Model, params: Params, transform: Transform, digest: Digest
) -> dict[str, str]:
    return {keys.MODEL_DIGEST: digest(model), **compute_position_facts(transform, params)}


def create_model_probes(model: Model) -> dict[str, Probe]:
    """Losses and the prior are compared separately, so that a large sum hides no change."""
    return {
        keys.LOSS_PROBE: Probe(
            lambda params, _: _sum_losses_by_group(model, params), subject=model
        ),
        keys.PRIOR_PROBE: Probe(
            lambda params, _: _compute_prior_energy(model, params), _PRIOR_POINTS
        ),
    }
