"""Format 1 runs of `sample_posterior`, which tuned a preconditioned MALA."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._core.compilation import bounded_jit
from jaxsample.chains.checkpoint import identity, keys
from jaxsample.chains.checkpoint.formats import Arrays, Record
from jaxsample.chains.checkpoint.identity import flatten_tree, unflatten_point
from jaxsample.chains.checkpoint.migrations.version1_sampler import matches_magnitudes

_BLOCK_ROWS = 4096
_FINISHED_PHASE = 6
_MAX_INTEGRATION_STEPS = 64


@bounded_jit
def _evaluate_losses(model: Any, params: Any, examples: Any) -> tuple[Array, Any]:
    losses, pull_back = jax.vjp(lambda x: model.losses(x, examples), params)
    return losses, pull_back(jnp.ones_like(losses))[0]


@bounded_jit
def _evaluate_prior(model: Any, params: Any) -> tuple[Array, Any]:
    return jax.value_and_grad(model.prior_energy)(params)


def _compute_loss_gradient(model: Any, params: Any) -> np.ndarray:
    """Of the sum of all losses, flat."""
    blocks = np.split(np.arange(model.n), range(_BLOCK_ROWS, model.n, _BLOCK_ROWS))
    gradients = (_evaluate_losses(model, params, model.dataset.take(rows))[1] for rows in blocks)
    return np.sum([flatten_tree(x) for x in gradients], 0)


def matches_model(
    call: Any, probe: list[float], saved: Arrays, positions: Any, extremes: list[Any]
) -> bool:
    """Compare what format 1 recorded: about 1,000 losses and the prior, at the initial position
    and near it; the losses' gradient at the mode; and, on all the data, a chain's gradient.
    """
    model, params = call.probes[keys.LOSS_PROBE].subject, call.position
    start = flatten_tree(params)
    nearby = unflatten_point(start + 0.01 * np.cos(np.arange(len(start))), params)
    examples = model.dataset.take(np.arange(0, model.n, 1 + model.n // 1000))
    outputs = [
        (_evaluate_losses(model, x, examples)[0], _evaluate_prior(model, x)[0])
        for x in (params, nearby)
    ]
    if not matches_magnitudes(
        (outputs, call.probes[keys.TRANSFORM_PROBE].compute(nearby, 0)), probe
    ):
        return False
    spread = np.linalg.norm(saved["fit_factor"].reshape(len(start), -1), axis=1)
    dtype = np.result_type(*jax.tree.leaves(params))

    def matches(stored: np.ndarray, compute: Callable[[Any], np.ndarray], position: Any) -> bool:
        summary = identity.summarize_outputs(stored)[0]
        return identity.matches_summary(
            summary, lambda x: compute(x).astype(dtype), position, spread
        )

    def compute_energy_gradient(position: Any) -> np.ndarray:
        prior_gradient = flatten_tree(_evaluate_prior(model, position)[1])
        return float(model.weight) * _compute_loss_gradient(model, position) + prior_gradient

    mode, last = (
        unflatten_point(saved["fit_anchor"], params),
        jax.tree.map(lambda x: x[0], positions),
    )
    if not matches(saved["fit_gradient"], lambda x: _compute_loss_gradient(model, x), mode):
        return False
    if saved["is_frozen"] and saved["tuning_rho"] == 1:
        count = len(jax.tree.leaves(params))  # a state began with the position and three scalars
        gradient = flatten_tree([saved[f"chains{count + 3 + index}"][0] for index in range(count)])
        if not matches(gradient, compute_energy_gradient, last):
            return False
    return all(
        jnp.isfinite(_evaluate_prior(model, x)[0] + _evaluate_losses(model, x, examples)[0].sum())
        for x in (last, *extremes)
    )


def convert_state(saved: Arrays, facts: Record, positions: Any) -> Arrays:
    """A finished warmup for the default kernel on all the data, or none if it was unfinished."""
    retained = {key: x for key, x in saved.items() if key.startswith(("witness_", "sums_"))}
    if not saved["is_frozen"]:
        return retained
    flat = np.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(positions)], 1)
    factor, chain_count = saved["tuning_factor"], len(flat)
    if factor.ndim == 2:
        metric = {"metric_scales": np.ones_like(flat), "metric_dense": factor[None]}
    else:
        metric = {"metric_scales": np.tile(factor, (chain_count, 1))}
    # MALA is one leapfrog step of √(2γ/λ). Trajectories of several steps need a smaller one.
    step_size = 0.6 * math.sqrt(2 * math.exp(saved["tuning_log_step"]))
    shortest, longest = np.clip(np.array([1.0, 2.2]) / step_size, 1, _MAX_INTEGRATION_STEPS)
    warmup = {
        **metric,
        "phase": _FINISHED_PHASE,
        "positions": flat,
        "baseline_at": flat[0],
        "log_step": np.full(chain_count, math.log(step_size)),
        "shortest": shortest,
        "longest": longest,
        "spread": 0.3,
        "most_steps": _MAX_INTEGRATION_STEPS,
        "renewal": 1.0,
        "trajectories": max(1, round(2 * (facts[keys.STEPS_PER_DRAW] or 0) / (shortest + longest))),
    }
    return (
        retained | {f"warmup_{key}": np.asarray(x) for key, x in warmup.items()} | {"chains0": flat}
    )
