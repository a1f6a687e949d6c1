"""Runs that began in format 1: verify the resuming call, and convert the state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample._core.backend import use_full_precision
from jaxsample.chains.checkpoint import identity, keys
from jaxsample.chains.checkpoint.digests import Digest, compute_digest, compute_row_digest
from jaxsample.chains.checkpoint.formats import Arrays, Record, number_leaves
from jaxsample.chains.checkpoint.identity import Probe, Region
from jaxsample.chains.checkpoint.migrations import version1_posterior, version1_sampler
from jaxsample.chains.checkpoint.probes import init_state
from jaxsample.chains.checkpoint.saver import Saver
from jaxsample.chains.placement import wrap_keys

_MAX_EXTREMES = 32


class ResumingCall(NamedTuple):
    probes: Mapping[str, Probe]
    position: Any  # the initial one
    transform: Any
    key: Any
    start_chains: Callable[[], Any]  # returns their `Carry`


def select_digest(manifest: Record) -> Digest:
    """The one that the stored facts were computed with."""
    is_current = keys.DIGEST_KIND in manifest.get("facts", [keys.DIGEST_KIND])
    return compute_row_digest if is_current else compute_digest


def _read_draws(saver: Saver) -> list[np.ndarray]:
    """The leaves of all draws. Resuming reports a damaged part later."""
    parts = filter(None, map(saver.directory.read_draws_part, saver.directory.manifest["draws"]))
    return [np.concatenate(x, 1) for x in zip(*(part.draws for part in parts), strict=True)]


def _find_extremes(leaves: list[np.ndarray], position: Any) -> list[Any]:
    """The draws that reach furthest in some coordinate."""
    indices: set[tuple[int, int]] = set()
    for leaf in filter(np.size, leaves):
        columns = leaf.reshape(leaf.shape[0] * leaf.shape[1], -1).real
        rows = np.r_[columns.argmin(0), columns.argmax(0)]
        sizes = abs(np.r_[columns.min(0), columns.max(0)])
        indices |= {divmod(row, leaf.shape[1]) for row in rows[np.argsort(sizes)[-_MAX_EXTREMES:]]}
    return [
        jax.tree.unflatten(jax.tree.structure(position), (x[i] for x in leaves)) for i in indices
    ]


def _has_transform_changed(call: ResumingCall, positions: Any, draws: list[np.ndarray]) -> bool:
    """The last draw must be that of `positions`."""
    spread = Region.from_positions(jax.tree.map(lambda x: x[:, None], positions)).spread
    stored = identity.summarize_outputs([x[0, -1] for x in draws])[0]
    position, probe = jax.tree.map(lambda x: x[0], positions), call.probes[keys.TRANSFORM_PROBE]
    return not identity.matches_summary(stored, lambda x: probe.compute(x, 0), position, spread)


def _name_sums(saved: Arrays, manifest: Record, start_chains: Callable[[], Any] | None) -> Arrays:
    """The sums for an unfinished draw were the last leaves, in the order of their names."""
    if manifest["draws"]:
        names = manifest["draws"][-1]["outline"]["list"].get("1", {}).get("dict", {})
    else:
        names = start_chains().sums.names if start_chains else ()
    first = sum(name.startswith("chains") for name in saved) - len(names)
    return {f"sums_{name}": saved[f"chains{first + i}"] for i, name in enumerate(sorted(names))}


@use_full_precision()
def migrate_state(saver: Saver, saved: Arrays, call: ResumingCall) -> Arrays:
    """The state in the current format. A state that already has it is returned as it is.

    Raises `CheckpointError` for an edited model, unless the state has a fingerprint to show that.
    """
    manifest, step = saver.directory.manifest, saver.directory.step
    is_posterior, facts = "is_frozen" in saved, manifest["facts"]
    if "probe" not in manifest and not is_posterior:
        return saved
    like = call.position
    if not is_posterior:
        sampler, key = call.probes[keys.INIT_PROBE].subject
        like = init_state(sampler, call.position, key, 0)
    leaves = [saved[name] for name in number_leaves(like, "chains")]
    state = wrap_keys(jax.tree.unflatten(jax.tree.structure(like), leaves), like)
    positions = state if is_posterior else state.position

    def find_changes() -> list[str]:
        draws, probe = _read_draws(saver), manifest["probe"]
        is_at_draw = draws and (step - facts[keys.NUM_WARMUP_STEPS]) % facts[keys.THIN] == 0
        if is_at_draw and _has_transform_changed(call, positions, draws):
            return [keys.TRANSFORM_PROBE]
        extremes = [] if call.transform else _find_extremes(draws, call.position)
        if is_posterior:
            is_same = version1_posterior.matches_model(call, probe, saved, positions, extremes)
        else:
            is_same = version1_sampler.matches_model(call, probe, state, step, extremes)
        return [] if is_same else ["the model, the sampler's settings or the transform"]

    if "probe" in manifest:
        saver.reject_differences(find_changes)
        saved = saved | _name_sums(saved, manifest, None if is_posterior else call.start_chains)
    return version1_posterior.convert_state(saved, facts, positions) if is_posterior else saved
