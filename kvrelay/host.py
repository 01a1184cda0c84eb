"""The CPU cores and memory available to this process, within any cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _words(group / "cpu.max") or version_1 or ("max", "")
        if quota.isdecimal():  # no limit is "max", or -1 in version 1
            allowed = min(allowed, math.ceil(int(quota) / int(period)))
    return allowed


def free_memory() -> int:
    """Free bytes. The page cache counts as free, in a container as on the host."""
    return max(0, min([psutil.virtual_memory().available, *(limit - taken for limit, taken in _cgroup_memory())]))


def total_memory() -> int:
    """The bytes that the host has, or the lowest limit of this process's cgroups."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())])


def has_gpu_device_file() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Each memory limit on this process, with the bytes that count against it and cannot be reclaimed."""
    for group in _cgroups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        limits = [word for name in ("max", "high", "limit_in_bytes") for word in _words(group / f"memory.{name}")]
        limits.append(stat.get("hierarchical_memory_limit", "max"))  # cgroup v1: includes hidden ancestors
        kinds = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        taken = sum(int(stat.get(kind, 0)) for kind in kinds)
        yield from ((int(limit), taken) for limit in limits if limit.isdecimal())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, any of which may set a limit."""
    memberships = (
        [line.split(":", 2) for line in _MEMBERSHIPS.read_text().splitlines()] if _MEMBERSHIPS.exists() else []
    )
    paths = {name: path for _, names, path in memberships for name in names.split(",")}
    # Version 1 has a tree for each controller. Version 2 has one for all, which is listed without a name.
    is_version_1 = (_CGROUP / controller).is_dir() and not (_CGROUP / "cgroup.controllers").exists()
    root, name = (_CGROUP / controller, controller) if is_version_1 else (_CGROUP, "")
    parts = [part for part in paths.get(name, "").split("/") if part not in ("", "..")]
    while parts and not root.joinpath(*parts).is_dir():  # a container may have only the end of its path mounted
        parts.pop(0)
    return (root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
