"""Warmup's state in a checkpoint. The stored names are part of the format."""

from typing import Any

import numpy as np

from jaxsample.chains.checkpoint import Arrays
from jaxsample.chains.checkpoint.formats import number_leaves, read_fields, write_fields
from jaxsample.posterior.adaptation.state import AdaptationState, OptimizerState, Stage
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.planning.subsampling import SubsamplingConfig

_PREFIX = "warmup_"
_STORED_NAMES: dict[Any, dict[str, str]] = {
    AdaptationState: {
        "positions": "positions",
        "log_step_size": "log_step",
        "baseline_position": "baseline_at",
        "relocation_counts": "relocation_counts",
        "stage": "phase",
        "window_index": "index",
        "window_length": "draws",
        "step_index": "clock",
        "gradient_count": "spent",
        "evaluation_count": "evaluation_count",
        "learning_rate": "gain",
        "target_accept_prob": "acceptance",
        "min_length": "shortest",
        "max_length": "longest",
        "step_size_jitter": "spread",
        "max_num_steps": "most_steps",
        "num_trajectories": "trajectories",
        "refresh_probability": "renewal",
        "rounding_noise": "roughness",
        "relocation_attempts": "relocation_attempts",
        "has_minor_modes": "has_minor_modes",
    },
    MassMatrix: {
        "scales": "metric_scales",
        "dense": "metric_dense",
        "eigenvectors": "metric_axes",
        "gains": "metric_gains",
    },
    OptimizerState: {"is_trained": "is_trained"},
    SubsamplingConfig: {
        "anchors": "recipe_anchors",
        "points": "recipe_points",
        "centers": "recipe_centres",
        "gradient": "recipe_gradient",
        "curvature": "recipe_curvature",
        "whitener": "recipe_whitener",
        "gathered_rows": "recipe_hits",
        "is_weighted": "recipe_is_weighted",
    },
}
# Format 2 lacks this key. Its chains' states and its unfinished warmups are of another algorithm.
_ADAPTS_EACH_CHAIN = "warmup_adapts_each_chain"
_FALLBACK_COUNT = "warmup_retreats"
_OPTIMIZER_LEAF_PREFIX = "warmup_optimizer"
_FORMAT_2_NETWORK_JITTER = 0.8


def is_current_format(saved: Arrays) -> bool:
    return _ADAPTS_EACH_CHAIN in saved


def serialize_warmup(
    state: AdaptationState,
    subsampling: SubsamplingConfig | None,
    adapts_each_chain: bool,
    fallback_count: int,
) -> Arrays:
    arrays: dict[str, Any] = {
        _ADAPTS_EACH_CHAIN: adapts_each_chain,
        _FALLBACK_COUNT: fallback_count,
    }
    for record in filter(None, (state, state.mass_matrix, state.optimizer_state, subsampling)):
        arrays |= write_fields(record, _STORED_NAMES[type(record)], _PREFIX)
    if state.optimizer_state:
        arrays |= number_leaves(state.optimizer_state.leaves, _OPTIMIZER_LEAF_PREFIX)
    return {name: np.asarray(x) for name, x in arrays.items()}


def deserialize_warmup(
    saved: Arrays, initial: AdaptationState
) -> tuple[AdaptationState, SubsamplingConfig | None, bool, int] | None:
    """The arguments of `serialize_warmup`, or None if warmup has to start again."""
    if not is_current_format(saved) and saved.get("warmup_phase") != Stage.DONE:
        return None

    fields, mass_matrix, optimizer, subsampling = (
        read_fields(saved, names, _PREFIX) for names in _STORED_NAMES.values()
    )
    count = sum(name.startswith(_OPTIMIZER_LEAF_PREFIX) for name in saved)
    leaves = [saved[f"{_OPTIMIZER_LEAF_PREFIX}{index}"] for index in range(count)]
    state = initial._replace(
        **fields,
        mass_matrix=MassMatrix(**mass_matrix),
        optimizer_state=OptimizerState(**optimizer, leaves=leaves) if optimizer else None,
    )
    adapts_each_chain = saved.get(
        _ADAPTS_EACH_CHAIN, state.step_size_jitter == _FORMAT_2_NETWORK_JITTER
    )
    return (
        state,
        SubsamplingConfig(**subsampling) if subsampling else None,
        bool(adapts_each_chain),
        int(saved.get(_FALLBACK_COUNT, 0)),
    )
