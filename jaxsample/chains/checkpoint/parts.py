"""One part of a directory: an Orbax checkpoint of arrays, synced to the disk and checksummed."""

import hashlib
import io
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsample._core.extras import import_extra
from jaxsample.chains.checkpoint.formats import (
    VERSION,
    Arrays,
    Record,
    deserialize_record,
    serialize_record,
)

# A copy of the part's record in the manifest, so that the part outlives a damaged manifest.
_RECORD_FILE = "part.json"
_PENDING_WRITE_SECONDS = 0.5  # Orbax raises the first error without waiting for its other writes


def create_checkpointer() -> Any:
    orbax = import_extra("orbax.checkpoint", "checkpoint")
    # Each process acts alone here, so Orbax must not wait for the others.
    index = jax.process_index()
    options = orbax.options.MultiprocessingOptions(
        primary_host=index, active_processes={index}, barrier_sync_key_prefix=f"jaxsample{index}"
    )
    handler = orbax.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return orbax.Checkpointer(handler, multiprocessing_options=options)


def _call_orbax(method: Callable[..., Any], part: Path, *args: Any, **kwargs: Any) -> Any:
    """Call it in another thread, since it unsets its thread's event loop, and through a symbolic
    link, since it reads a path as a glob pattern and as a URL.
    """
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as pool:
        if os.name == "posix":  # Windows reserves symbolic links for administrators
            link = Path(temporary, "checkpoint")
            link.symlink_to(part.parent)
            part = link / part.name
        return pool.submit(method, part, *args, **kwargs).result()


@contextmanager
def _discard_output_on_error() -> Iterator[None]:
    """For a failed write, Orbax logs and TensorStore prints a traceback for each array."""

    def is_below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    logger.addFilter(is_below_error)
    sys.unraisablehook = sys.__unraisablehook__
    try:
        with redirect_stderr(io.StringIO()) as output:
            try:
                yield
            except ValueError, OSError:
                time.sleep(_PENDING_WRITE_SECONDS)
                raise
    finally:
        logger.removeFilter(is_below_error)
        sys.unraisablehook = hook
    if output.getvalue() and sys.stderr:
        sys.stderr.write(output.getvalue())


def sync_paths(*paths: Path) -> None:
    """Wait until these files, and the entries of these directories, are on the disk."""
    for path in paths:
        if os.name == "posix" or path.is_file():  # Windows cannot open a directory
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def list_files(part: Path) -> list[str]:
    files = [x for x in sorted(part.rglob("*")) if x.is_file() and not x.name.startswith(".")]
    return [file.relative_to(part).as_posix() for file in files]


def compute_checksum(part: Path, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with (part / name).open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def write_part(checkpointer: Any, part: Path, arrays: Arrays, **details: Any) -> Record:
    # Orbax rejects empty arrays, so only the record holds their shapes and dtypes.
    nonempty = {key: np.asarray(x) for key, x in arrays.items() if np.size(x)}
    empty = {key: [list(x.shape), x.dtype.name] for key, x in arrays.items() if key not in nonempty}
    with _discard_output_on_error():
        _call_orbax(checkpointer.save, part, nonempty, force=True)
    (part / "commit_success.txt").write_text("Committed.")  # Orbax's text holds an absolute path
    files = list_files(part)
    checksum = compute_checksum(part, files)
    record = {"name": part.name, "files": files, "sha256": checksum, "empty": empty, **details}
    (part / _RECORD_FILE).write_bytes(serialize_record(record))
    sync_paths(*part.rglob("*"), part)
    return record


def read_record(part: Path) -> Record | None:
    file = part / _RECORD_FILE
    stored = deserialize_record(file.read_bytes()) if file.is_file() else None
    return stored[1] if stored and stored[0] <= VERSION else None


def read_part(checkpointer: Any, directory: Path, record: Record) -> Arrays | None:
    """None if the part is missing or damaged. Files that its record does not list are ignored."""
    part = directory / record["name"]
    try:
        if compute_checksum(part, record["files"]) != record["sha256"]:
            return None
    except OSError:
        return None
    empty = {key: np.empty(*layout) for key, layout in record["empty"].items()}
    return {**_call_orbax(checkpointer.restore, part), **empty}
