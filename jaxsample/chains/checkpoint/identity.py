"""What makes two calls the same run, so that a checkpoint never resumes another one.

Arrays and settings are facts, which must be equal. Functions have no stable name, so they are
identified by their outputs: a fingerprint holds them at the chains' positions, and on rays from
there far into the tails. A resumed call must compute the same, to within rounding error.
The points and their summaries are part of the stored format.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.backend import use_full_precision
from jaxsample.chains.checkpoint import keys
from jaxsample.chains.checkpoint.formats import Arrays

_MAX_CHAINS = _NUM_DRAWS = 4
_RADII = (4, 1, 16, 1 / 4, 64, 1 / 16, 2, 8, 32, 1 / 2, 1 / 8)  # in standard deviations
_MAX_SUMS = 64
_MAX_ENTRIES = 2**26  # over all the points of one probe
_MIN_POINTS = 24
_NUM_JITTERS = 6
# A jitter moves a point by these fractions of a standard deviation, and units in the last place.
_JITTER_SD, _JITTER_ULPS = 1e-3, 4
_JITTER_FACTOR, _ROUNDING_ULPS = 8, 64


class Probe(NamedTuple):
    """`compute(position, index)` gives arrays; `index` numbers the point, and may seed a key."""

    compute: Callable[[Any, int], Any]
    num_points: int = 32
    # It gives the move of a Markov step, which rounding may turn from accepted to rejected.
    is_move: bool = False
    subject: Any = None  # the model or sampler, which a migration evaluates in other ways


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _get_epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def list_floats(state: Any) -> list[Any]:
    """A state's floats. A node with a `total` splits one number in a way that rounding may flip."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: is_inexact(getattr(node, "total", None)))
    return list(filter(is_inexact, (getattr(node, "total", node) for node in nodes)))


def _generate_signs(size: int, seed: int) -> np.ndarray:
    """A fixed pattern of ±1. NumPy's generators may change their streams."""
    bits = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(size // 8 + 1), np.uint8)
    return 1 - 2 * np.unpackbits(bits)[:size].astype(np.int8)


class Region(NamedTuple):
    """Where the chains are, in flat coordinates."""

    anchors: np.ndarray  # (points, size): positions that they visited
    corners: np.ndarray  # (2, size): the least and the greatest value of each coordinate
    spread: np.ndarray  # (size,)

    @staticmethod
    def from_positions(*visits: Any) -> Region:
        """Each of `visits` is a tree of positions with leaves of shape (chains, draws, ...)."""
        rows, corners = [], []
        for tree in visits:
            leaves = jax.tree.leaves(tree)
            draw_indices = np.linspace(0, leaves[0].shape[1] - 1, _NUM_DRAWS).astype(int)
            chains = np.arange(_MAX_CHAINS) % len(leaves[0])
            rows += [
                flatten_tree([x[pair] for x in leaves])
                for pair in sorted({*zip(chains, draw_indices, strict=True)})
            ]
            corners += [flatten_tree([end(x, (0, 1)) for x in leaves]) for end in (np.min, np.max)]
        anchors, ends = np.array(rows), np.array([np.min(corners, 0), np.max(corners, 0)])
        with np.errstate(invalid="ignore"):
            spread = np.maximum(anchors.std(0), abs(ends[1] - ends[0]) / 8)
        return Region(anchors, ends, np.where(spread > 0, spread, 1e-2 * (abs(anchors[0]) + 0.1)))

    def generate_points(self) -> Iterator[np.ndarray]:
        """The most informative come first."""
        size = len(self.spread)
        yield from (*self.anchors, *self.corners)
        for index, radius in enumerate(_RADII):
            yield self.corners[0] - radius * self.spread
            yield self.corners[1] + radius * self.spread
            ray = radius * self.spread * _generate_signs(size, index)
            yield from (self.anchors[index % len(self.anchors)] + sign * ray for sign in (1, -1))
        # One coordinate at a time, so that a boundary in another cannot hide a change.
        for radius, entry, side in itertools.product(_RADII, range(size), (0, 1)):
            point = self.anchors[0].copy()
            point[entry] = self.corners[side, entry] + (2 * side - 1) * radius * self.spread[entry]
            yield point


def flatten_tree(tree: Any) -> np.ndarray:
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    return np.concatenate(
        [x.ravel().astype(complex if np.iscomplexobj(x) else float) for x in leaves]
    )


def unflatten_point(point: np.ndarray, like: Any, replace_all: bool = False) -> Any:
    """Integer and boolean leaves keep the values of `like`, unless `replace_all` is set."""
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(point, np.cumsum([x.size for x in leaves])[:-1])
    return jax.tree.unflatten(
        structure,
        (
            (piece if np.iscomplexobj(x) else piece.real).astype(x.dtype).reshape(x.shape)
            if replace_all or is_inexact(x)
            else x
            for piece, x in zip(pieces, leaves, strict=True)
        ),
    )


def jitter_position(position: Any, spread: np.ndarray) -> Iterator[Any]:
    """Nearby positions, whose outputs differ by about the rounding error."""
    point = flatten_tree(position)
    ulps = flatten_tree(
        [abs(x) * _get_epsilon(x.dtype) if is_inexact(x) else x for x in jax.tree.leaves(position)]
    )
    for index in range(_NUM_JITTERS):
        signs = _generate_signs(len(point), -1 - index // 2) * (-1) ** index
        yield unflatten_point(point + signs * (_JITTER_ULPS * ulps + _JITTER_SD * spread), position)


def summarize_outputs(outputs: Any) -> tuple[np.ndarray, np.ndarray]:
    """A few sums of each array, NaN where they are not finite, and their rounding errors."""
    sums, errors = [np.zeros(0)], [np.zeros(0)]
    for leaf in map(np.asarray, jax.tree.leaves(outputs)):
        values = flatten_tree(leaf).view(float)
        groups = np.pad(values, (0, -len(values) % _MAX_SUMS)).reshape(-1, _MAX_SUMS)[
            :, : len(values)
        ]
        with np.errstate(invalid="ignore", over="ignore"):
            sums.append(groups.sum(0))
            errors.append(_ROUNDING_ULPS * _get_epsilon(leaf.dtype) * abs(groups).sum(0))
    whole = np.concatenate(sums)
    return np.where(np.isfinite(whole), whole, np.nan), np.concatenate(errors)


def compute_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between summaries: 0 where neither is finite, and infinite where only one is."""
    return np.where(np.isnan(a) == np.isnan(b), np.nan_to_num(abs(a - b)), np.inf)


def estimate_tolerance(
    compute: Callable[[Any], Any], position: Any, spread: np.ndarray
) -> np.ndarray:
    """How far the summary of `compute(position)` may be from another machine's."""
    value, error = summarize_outputs(compute(position))
    noise = [
        compute_distance(summarize_outputs(compute(x))[0], value)
        for x in jitter_position(position, spread)
    ]
    return np.where(np.isnan(value), 0, error) + _JITTER_FACTOR * np.max(noise, 0) + 1e-30


def matches_summary(
    stored: np.ndarray, compute: Callable[[Any], Any], position: Any, spread: np.ndarray
) -> bool:
    value, error = summarize_outputs(compute(position))
    if value.shape != stored.shape:
        return False
    gap = compute_distance(stored, value)
    is_near = (gap <= np.where(np.isnan(value), 0, error)).all()
    return bool(is_near or (gap <= estimate_tolerance(compute, position, spread)).all())


def _generate_positions(region: Region, like: Any, probe: Probe) -> Iterator[Any]:
    count = min(probe.num_points, max(_MIN_POINTS, _MAX_ENTRIES // len(region.spread)))
    points = itertools.cycle(region.anchors) if probe.is_move else region.generate_points()
    return (unflatten_point(point, like) for point in itertools.islice(points, count))


@use_full_precision()
def compute_model_fingerprint(probes: Mapping[str, Probe], region: Region, like: Any) -> Arrays:
    """`probes` are by stored key. `like` has the shapes and dtypes of one position."""
    fingerprint = {
        keys.REGION_ANCHORS: region.anchors,
        keys.REGION_CORNERS: region.corners,
        keys.REGION_SPREAD: region.spread,
    }
    like = unflatten_point(region.anchors[0], like, replace_all=True)
    for key, probe in probes.items():
        positions = enumerate(_generate_positions(region, like, probe))
        fingerprint[key] = np.array(
            [summarize_outputs(probe.compute(x, i))[0] for i, x in positions]
        )
    return fingerprint


def _has_changed(probe: Probe, stored: np.ndarray, region: Region, like: Any) -> bool:
    pairs = list(enumerate(zip(stored, _generate_positions(region, like, probe), strict=False)))

    def is_same(index: int, value: np.ndarray, position: Any) -> bool:
        return matches_summary(value, lambda x: probe.compute(x, index), position, region.spread)

    if not probe.is_move:
        return not all(is_same(index, *pair) for index, pair in pairs)
    matches = [
        is_same(index, value, position)
        for index, (value, position) in pairs
        if value.any() or summarize_outputs(probe.compute(position, index))[0].any()
    ]
    return len(matches) >= 3 and np.mean(matches).item() < 1 / 4


@use_full_precision()
def find_changed_probes(probes: Mapping[str, Probe], saved: Arrays, like: Any) -> list[str]:
    """The keys of the probes that contradict the saved fingerprint, or that it lacks."""
    if keys.REGION_ANCHORS not in saved:  # a migration has compared the model instead
        return []
    region = Region(
        anchors=saved[keys.REGION_ANCHORS],
        corners=saved[keys.REGION_CORNERS],
        spread=saved[keys.REGION_SPREAD],
    )
    like = unflatten_point(region.anchors[0], like, replace_all=True)
    return [
        key
        for key, probe in probes.items()
        if key not in saved or _has_changed(probe, saved[key], region, like)
    ]
