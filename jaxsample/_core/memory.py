"""How many more bytes this process may take, on the host and on its devices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller that /proc names: the files of limit and usage, and the cache that can be freed.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def _read_cgroup_available_bytes() -> Iterator[int]:
    """Containers and Slurm set these. A limit on any ancestor binds too."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        (limit, usage, caches), own_group = _GROUP_FILES[controller], Path(name.lstrip("/"))
        for group in (_GROUPS / controller / part for part in (own_group, *own_group.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield left + sum(int(stats.get(cache, 0)) for cache in caches)


def _read_ulimit_available_bytes() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size


def _read_device_available_bytes(device: Any) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


def get_available_memory(devices: Sequence[Any] = ()) -> tuple[float, str]:
    """The bytes left for an array on the host, or spread evenly over `devices`, and the limit."""
    if devices and devices[0].platform != "cpu":
        return len(devices) * min(map(_read_device_available_bytes, devices)), "on the devices"
    return min(
        [
            (psutil.virtual_memory().available, "on this machine"),
            *((left, "under the container's limit") for left in _read_cgroup_available_bytes()),
            *((left, "under ulimit") for left in _read_ulimit_available_bytes()),
        ]
    )
