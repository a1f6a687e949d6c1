"""The lock that the one job that may write to a checkpoint directory holds."""

import errno
import os
from pathlib import Path
from typing import Any

from jaxsample._core.extras import import_extra
from jaxsample.chains.checkpoint.formats import CheckpointError

LOCK_FILE, _MARKER_FILE = ".lock", ".lock-marker"
_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL


def create_in_use_error(directory: Path, remedy: str = "") -> CheckpointError:
    return CheckpointError(
        f"The checkpoint directory {directory} is in use: another job holds its lock. Wait for "
        f"that job or end it, or give this one its own directory.{remedy}"
    )


def acquire_lock(directory: Path) -> Any:
    """An object with `release()`, or None for a read-only directory, which needs no lock.

    The system releases `flock` however the process ends. Where the file system lacks it, a marker
    file names the holder, and only a job on the same host can tell that the holder has died.
    """
    filelock, remedy = import_extra("filelock", "checkpoint"), ""
    try:
        try:
            return filelock.FileLock(directory / LOCK_FILE, fallback_to_soft=False).acquire(0).lock
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        marker = directory / _MARKER_FILE
        remedy = f" This file system has no flock, so if that job has died, delete {marker}."
        return filelock.SoftFileLock(marker).acquire(0).lock
    except filelock.Timeout:
        raise create_in_use_error(directory, remedy) from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS) or os.access(directory, os.W_OK):
            raise
        return None
