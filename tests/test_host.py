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
