"""Probes of any sampler and transform, through `init` and `step` alone."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsample._core.backend import use_full_precision
from jaxsample._core.compilation import bounded_jit
from jaxsample.chains.checkpoint import keys
from jaxsample.chains.checkpoint.digests import compute_digest
from jaxsample.chains.checkpoint.identity import Probe, is_inexact, list_floats
from jaxsample.chains.core import PartitionedTree

_NUM_MOVES = 12


@bounded_jit
def init_state(sampler: PartitionedTree, position: Any, key: Array, index: Any) -> Any:
    return sampler.unpack().init(position, jax.random.fold_in(key, index))


@bounded_jit
def step_state(sampler: PartitionedTree, state: Any, key: Array, index: Any) -> Any:
    return sampler.unpack().step(jax.random.fold_in(key, index), state)[0]


extract_floats = bounded_jit(list_floats)


@bounded_jit
def _call(function: PartitionedTree, position: Any) -> Any:
    return function.unpack()(position)


def _return_unchanged(position: Any) -> Any:
    return position


@use_full_precision()
def infer_draw_shapes(transform: Any, position: Any) -> Any:
    return jax.eval_shape(lambda x: (transform or _return_unchanged)(x), position)


def compute_position_facts(transform: Any, position: Any) -> dict[str, str]:
    zeros = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), infer_draw_shapes(transform, position)
    )
    return {
        keys.POSITION_DIGEST: compute_digest(position),
        keys.SHAPES_DIGEST: compute_digest(zeros),
    }


def create_transform_probe(transform: Any) -> dict[str, Probe]:
    partitioned = PartitionedTree.of(transform or _return_unchanged)
    return {keys.TRANSFORM_PROBE: Probe(lambda position, _: _call(partitioned, position))}


def create_sampler_probes(sampler: Any, key: Array) -> dict[str, Probe]:
    """`init` shows the log density and its gradient, and a step shows the settings."""
    partitioned = PartitionedTree.of(sampler)

    def evaluate_init(position: Any, index: int) -> Any:
        return extract_floats(init_state(partitioned, position, key, index))

    def evaluate_step(position: Any, index: int) -> Any:
        moved = step_state(
            partitioned, init_state(partitioned, position, key, index), key, index + 1
        ).position
        pairs = zip(*map(jax.tree.leaves, (moved, position)), strict=True)
        return [np.asarray(new) - old for new, old in pairs if is_inexact(old)]

    return {
        keys.INIT_PROBE: Probe(evaluate_init, 54, subject=(partitioned, key)),
        keys.STEP_PROBE: Probe(evaluate_step, _NUM_MOVES, is_move=True),
    }
