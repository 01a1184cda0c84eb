import os
from types import SimpleNamespace

import pytest

from kvrelay import host


@pytest.mark.parametrize(("quota", "cores"), [("max 100000\n", 64), ("250000 100000\n", 3), ("10000 100000\n", 1)])
def test_a_container_s_cpu_limit_counts(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert host.cores() == cores


@pytest.mark.parametrize(("limit", "free"), [("max", 5000), (1000, 650), (9000, 5000)])
def test_what_a_container_has_taken_of_its_memory_is_not_free(limit, free, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 50\nanon_thp 200\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert host.free_memory() == free


@pytest.mark.parametrize(("limit", "total"), [("max", 8000), (1000, 1000), (9000, 8000)])
def test_a_container_s_limit_is_all_of_its_memory(limit, total, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8000))
    assert host.total_memory() == total


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Makes a host of 64 cores and 5,000 free bytes, from the text of /proc/self/cgroup and the cgroups' files."""

    def make(memberships, files):
        for name, text in (files | {"memberships": memberships}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    return make


def version_1(folder, cores=None, limit=2**63 - 4096, stat=""):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": -1 if cores is None else int(cores * 50_000),
        f"cpu/{folder}/cpu.cfs_period_us": 50_000,
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.stat": f"rss 1\nshmem 1\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 50\n{stat}",
    }


def version_2(folder, cores=None, limit="max", taken=350):
    return {
        f"{folder}/cpu.max": f"{'max' if cores is None else cores * 100_000} 100000",
        f"{folder}/memory.max": limit,
        f"{folder}/memory.stat": f"anon {taken}\nfile 600\nshmem 0",
    }


IN_VERSION_1 = "5:cpuset:/\n4:memory:/pods/ours\n1:cpu,cpuacct:/pods/ours\n0::/"
LAYOUTS = {
    "v1, no limits": (IN_VERSION_1, version_1(".") | version_1("pods/ours"), 64, 5000),
    "v1, a container that sees only its own": (IN_VERSION_1, version_1(".", 2.5, 1000), 3, 650),
    "v1, a job on the host": (IN_VERSION_1, version_1(".") | version_1("pods/ours", 2, 1000), 2, 650),
    "v1, a tighter parent": (IN_VERSION_1, version_1("pods", 2, 1000) | version_1("pods/ours", 8, 4000), 2, 650),
    "v1, a group within a container": (IN_VERSION_1, version_1(".", 8, 4000) | version_1("ours", 2, 1000), 2, 650),
    "v1, a parent out of view": (IN_VERSION_1, version_1(".", stat="hierarchical_memory_limit 1000"), 64, 650),
    "v2, a job on the host": ("0::/slice/job", version_2("slice") | version_2("slice/job", 2, 1000), 2, 650),
    "v2, a sibling's limits": ("0::/slice/job", version_2("slice/other", 2, 9) | version_2("slice/job"), 64, 5000),
    "v2, a parent that siblings fill": (
        "0::/slice/job",
        version_2("slice", 2, 4000, taken=3900) | version_2("slice/job", 8, 1000),
        2,
        100,
    ),
    "v2, throttled above memory.high": ("0::/job", version_2("job") | {"job/memory.high": 1000}, 64, 650),
    "v2, over its limit": ("0::/", version_2(".", limit=300), 64, 0),
    "no cgroups": ("0::/", {}, 64, 5000),
}


@pytest.mark.parametrize(("memberships", "files", "cores", "free"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_of_the_cgroup_and_its_ancestors_counts(memberships, files, cores, free, cgroups):
    cgroups(memberships, files)
    assert (host.cores(), host.free_memory()) == (cores, free)
