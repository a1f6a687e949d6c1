"""Hashes of a run's arrays. They are part of the stored format."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxsample._core.meshes import RowSplit
from jaxsample.chains.checkpoint.formats import CheckpointError
from jaxsample.chains.placement import unwrap_keys

Digest = Callable[[Any], str]

_BLOCK_WORDS = 2**16


class _Leaf:
    """An array as this process's ranges of rows, each with the number of its first."""

    def __init__(self, leaf: Any, split: RowSplit | None) -> None:
        self.split = split if split and split.holds(leaf) else None
        if self.split is None:
            array = np.asarray(unwrap_keys(leaf))
            self.header = f"{array.dtype.name}{array.shape}".encode()
            self.row_ranges = [(0, np.atleast_1d(array))]
            return
        parts, numbers = self.split.own_parts(leaf), self.split.own_numbers
        is_padded = len(parts[0]) == self.split.length  # a table may have rows of its own
        sizes = self.split.sizes if is_padded else (len(parts[0]),) * len(self.split.sizes)
        self.header = f"{leaf.dtype.name}{(sum(sizes), *leaf.shape[1:])}".encode()
        self.row_ranges = [
            (sum(sizes[:k]), x[: sizes[k]]) for k, x in zip(numbers, parts, strict=True)
        ]


def _list_leaves(tree: Any) -> Iterator[_Leaf]:
    split = RowSplit.find(tree)
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array | np.ndarray | np.number | int | float):
            yield _Leaf(leaf, split)


def compute_digest(tree: Any) -> str:
    """SHA-256 of the shapes, dtypes and values of every numeric leaf, which one process holds."""
    digest = hashlib.sha256()
    for leaf in _list_leaves(tree):
        if leaf.split and leaf.split.mesh.is_multi_process:
            raise CheckpointError(
                "This checkpoint has format 1, and resumes only where each process "
                "is given all the data. Pass it unsharded, or use a new directory."
            )
        digest.update(leaf.header)
        for _, rows in leaf.row_ranges:
            digest.update(rows.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _mix_bits(words: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64 (Steele, Lea and Flood, 2014)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def _sum_row_hashes(first: int, rows: np.ndarray) -> np.ndarray:
    """Of each row with its number, modulo 2⁶⁴."""
    total = np.zeros(1, np.uint64)
    if not rows.size:
        return total
    word = np.dtype(f"u{min(rows.itemsize, 4)}")
    width = rows[:1].nbytes // word.itemsize
    factors = _mix_bits(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    step = max(1, _BLOCK_WORDS // width)
    for start in range(0, len(rows), step):
        words = rows[start : start + step].ravel().view(word).reshape(-1, width)
        numbers = np.arange(len(words), dtype=np.uint64) + np.uint64(first + start + 1)
        total += _mix_bits(words.astype(np.uint64) @ factors + _mix_bits(numbers)).sum()
    return total


def compute_row_digest(tree: Any) -> str:
    """The same for any sharding of the rows. A shard sends only 8 bytes for each leaf."""
    digest = hashlib.sha256()
    for leaf in _list_leaves(tree):
        sums = [_sum_row_hashes(*run) for run in leaf.row_ranges]
        total = (leaf.split.gather(sums) if leaf.split else np.stack(sums)).sum()
        digest.update(leaf.header + str(total).encode())
    return digest.hexdigest()
