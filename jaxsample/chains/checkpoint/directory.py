"""A run's directory: its parts, and one manifest that says which of them are committed.

    manifest.json    the format version, the run's facts, and a SHA-256 of each part
    draws-<step>/    the draws since the previous save
    state-<step>/    the chains, their tuning and the model's fingerprint; only the newest is kept
    .lock            held by the job that may write

Replacing the manifest commits a save, so a kill at any moment leaves the last save intact.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample.chains.checkpoint import formats, keys, lock, parts
from jaxsample.chains.checkpoint.formats import Arrays, CheckpointError, Record
from jaxsample.chains.checkpoint.migrations.manifests import upgrade_manifest

DirectoryPath = str | os.PathLike[str]

MANIFEST = "manifest.json"
_CONSTRAINED = "constrained"  # the prefix of those arrays, and the key of their structure
_PART_NAME = re.compile(r"(draws|state)-\d+(\.orbax-checkpoint-tmp.*)?")
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # Path turns "gs://" into "gs:/"
# What file systems, file browsers and schedulers create in a directory.
_IGNORED_FILE_PATTERN = re.compile(
    r"[.$@#].*|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r?|__macosx|system volume information"
    r"|.*\.(log|out|err)",
    re.IGNORECASE,
)


class ConstrainedCheckpoint(NamedTuple):
    """A `checkpoint` argument for a run on unconstrained values.

    Each save also stores `constrain(draws)`, and `load` returns that. Both trees have leaves of
    shape (chains, draws, ...).
    """

    path: DirectoryPath
    constrain: Callable[[Any], Any]


class DrawsPart(NamedTuple):
    """Arrays of shape (chains, draws, ...)."""

    draws: list[np.ndarray]
    stats: Arrays
    constrained: list[np.ndarray]

    @property
    def draw_count(self) -> int:
        return next(iter([*self.draws, *self.stats.values()])).shape[1]


def _resolve_path(path: DirectoryPath) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"checkpoint must be the path of a directory, got {path!r}.")
    if _URL.match(os.fspath(path).replace(os.sep, "/")):
        raise CheckpointError(
            f"checkpoint must be a local or mounted directory, but {path} is a URL. A save needs a "
            "lock and an atomic rename. Use a disk, and copy the directory to the bucket later."
        )
    resolved = Path(os.path.expanduser(path)).resolve()
    if resolved.is_file():
        raise CheckpointError(f"checkpoint must be a directory, but {resolved} is a file.")
    return resolved


def _apply_to_padded(function: Callable[[Any], Any], draws: Any) -> Any:
    """Pad the draws' count to a power of two, so that few shapes compile."""
    count = jax.tree.leaves(draws)[0].shape[1]
    indices = np.minimum(np.arange(2 ** (count - 1).bit_length()), count - 1)
    outputs = function(jax.tree.map(lambda x: x[:, indices], draws))
    return jax.tree.map(lambda x: np.asarray(x)[:, :count], outputs)


class Directory:
    """Only `begin` and `save` write."""

    def __init__(self, path: DirectoryPath | ConstrainedCheckpoint) -> None:
        self._constrain: Callable[[Any], Any] | None = None
        if isinstance(path, ConstrainedCheckpoint):
            path, self._constrain = path
        self.path = _resolve_path(path)
        self.manifest: Record = {}
        self._checkpointer = parts.create_checkpointer()
        self._lock: Any = None

    @property
    def step(self) -> int:
        return self.manifest.get("step", 0)

    def _create_damage_error(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self.path} is damaged: {cause}. jaxsample.chains.load returns the "
            "intact draws. To resume, restore the directory from a copy, or use a new one."
        )

    def read_manifest(self) -> Record:
        """It is empty for a new directory."""
        if not (self.path / MANIFEST).exists():
            names = [entry.name for entry in self.path.glob("*")]
            if unknown := [x for x in names if not _IGNORED_FILE_PATTERN.fullmatch(x)]:
                raise CheckpointError(
                    f"The checkpoint directory {self.path} is not empty ({unknown[0]} is in it) "
                    f"and has no {MANIFEST}: it is damaged, or holds something else. Use a new or "
                    "empty directory. jaxsample.chains.load returns any intact draws."
                )
            return {}
        stored = formats.deserialize_record((self.path / MANIFEST).read_bytes())
        if stored is None:
            raise self._create_damage_error(f"{MANIFEST} is unreadable or fails its checksum")
        if stored[0] > formats.VERSION:
            raise CheckpointError(
                f"The checkpoint in {self.path} has format version {stored[0]}, and this jaxsample "
                f"reads up to version {formats.VERSION}. Upgrade jaxsample."
            )
        return upgrade_manifest(self.path, *stored)

    def release_lock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def open(self, is_writer: bool) -> None:
        """Only `begin` creates a lock file, so that a rejected call changes nothing."""
        if is_writer and (self.path / lock.LOCK_FILE).exists():
            self._lock = lock.acquire_lock(self.path)
        self.manifest = self.read_manifest()

    def begin(self, facts: Record, restart: bool = False) -> None:
        """Claim the directory. If a new one cannot be written, this fails before any sampling."""
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        parts.sync_paths(*(path.parent for path in missing))
        if not self._lock:
            self._lock = lock.acquire_lock(self.path)
            if self.read_manifest() != self.manifest:
                raise lock.create_in_use_error(self.path)
        assert not (restart and self.manifest.get("draws"))
        self._header = {"facts": facts, "thin": facts[keys.THIN]}
        if restart or not self.manifest:
            self._commit({**self._header, "step": 0, "num_draws": 0, "draws": []})

    def _commit(self, manifest: Record) -> None:
        draft = self.path / f".{MANIFEST}"
        draft.write_bytes(formats.serialize_record(manifest))
        parts.sync_paths(draft, self.path)
        draft.replace(self.path / MANIFEST)
        self.manifest = manifest
        parts.sync_paths(self.path)

    def _write(self, name: str, arrays: Arrays, **details: Any) -> Record:
        return parts.write_part(self._checkpointer, self.path / name, arrays, **details)

    def _write_draws(self, name: str, outputs: Any, first: int, stop: int) -> Record:
        draws, stats = jax.tree.map(lambda x: x[:, first:stop], outputs)
        stored = draws, {keys.encode_statistic(field): x for field, x in stats.items()}
        arrays, details = formats.number_leaves(stored), dict[str, Any].fromkeys([_CONSTRAINED])
        if self._constrain:
            constrained = _apply_to_padded(self._constrain, draws)
            arrays |= formats.number_leaves(constrained, _CONSTRAINED)
            details[_CONSTRAINED] = formats.encode_structure(constrained)
        details |= {"outline": formats.encode_structure(stored), "thin": self._header["thin"]}
        return self._write(name, arrays, first=first, **details)

    def save(self, step: int, state: Arrays, outputs: Any, num_draws: int) -> None:
        """`outputs` is `(draws, stats)`. Its draws from the last save's to `num_draws` are new."""
        if step == self.step:  # never overwrite the parts that the manifest names
            return
        count, records = self.manifest["num_draws"], self.manifest["draws"]
        try:
            if num_draws > count:
                if self._constrain and not all(x.get(_CONSTRAINED) for x in records):
                    count, records = 0, []  # one new part replaces those without these values
                record = self._write_draws(f"draws-{step:010}", outputs, count, num_draws)
                count, records = num_draws, [*records, record]
            contents = {"draws": records, "state": self._write(f"state-{step:010}", state)}
            self._commit({**self._header, "step": step, "num_draws": count, **contents})
        finally:
            self._delete_uncommitted_parts()

    def _delete_uncommitted_parts(self) -> None:
        manifest = self.read_manifest()  # Ctrl-C may have come between a commit and its assignment
        committed = {x["name"] for x in (*manifest["draws"], manifest.get("state")) if x}
        for entry in self.path.iterdir():
            if _PART_NAME.fullmatch(entry.name) and entry.name not in committed:
                shutil.rmtree(entry, ignore_errors=True)

    def read_state(self) -> Arrays:
        record = self.manifest["state"]
        if (arrays := parts.read_part(self._checkpointer, self.path, record)) is None:
            raise self._create_damage_error(f"{record['name']} is missing or altered")
        return arrays

    def read_draws_part(self, record: Record) -> DrawsPart | None:
        """None if the part is missing or damaged."""
        if (arrays := parts.read_part(self._checkpointer, self.path, record)) is None:
            return None

        def get_numbered(prefix: str) -> list[np.ndarray]:
            names = (f"{prefix}{index}" for index in range(len(arrays)))
            return [arrays[name] for name in names if name in arrays]

        leaves = get_numbered("")
        stats = formats.decode_structure(record["outline"]["list"].get("1", {}), leaves)
        stats = {keys.decode_statistic(name): x for name, x in stats.items()}
        return DrawsPart(leaves[: len(leaves) - len(stats)], stats, get_numbered(_CONSTRAINED))

    def read_draws(self, outputs: Any) -> None:
        """Fill `(draws, stats)` part by part, as far as they reach."""
        start = 0
        for record in self.manifest["draws"]:
            if (part := self.read_draws_part(record)) is None:
                raise self._create_damage_error(f"{record['name']} is missing or altered")
            start = copy_part(part, jax.tree.leaves(outputs[0]), outputs[1], start)


def copy_part(part: DrawsPart, draws: list[np.ndarray], stats: Arrays, start: int) -> int:
    """Copy `part` in from draw `start` on, and return its end. Statistics that it lacks are NaN."""
    stop = start + part.draw_count
    sources = *part.draws, *map(part.stats.get, stats)
    for source, whole in zip(sources, [*draws, *stats.values()], strict=True):
        target = whole[:, start:stop]
        target[...] = np.nan if source is None else source[:, : target.shape[1]]
    return stop
