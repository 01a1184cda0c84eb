"""What this host, or this container, has to give."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    quota, period = _cgroup("cpu.max") or ("max", "")
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota == "max" else min(allowed, math.ceil(int(quota) / int(period)))


def free_memory() -> int:
    """In bytes. Cached files count as free, in a container as on the host."""
    available = psutil.virtual_memory().available
    [limit], stat = _cgroup("memory.max") or ["max"], _cgroup("memory.stat")
    if limit == "max":
        return available
    taken = sum(int(size) for kind, size in zip(stat[::2], stat[1::2], strict=True) if kind in ("anon", "shmem"))
    return max(0, min(available, int(limit) - taken))


def _cgroup(name: str) -> list[str]:
    """The words in one of the container's files. Outside a container there are none."""
    path = _CGROUP / name
    return path.read_text().split() if path.exists() else []
