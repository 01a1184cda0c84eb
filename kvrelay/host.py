"""What this host, or this container, has to give."""

import os
from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def free_memory() -> int:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))
