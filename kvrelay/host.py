"""What this host, or this container, has to give."""

import math
import os
from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores() -> int:
    quota, period = _CGROUP_QUOTA.read_text().split() if _CGROUP_QUOTA.exists() else ("max", "")
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota == "max" else min(allowed, math.ceil(int(quota) / int(period)))


def free_memory() -> int:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))
