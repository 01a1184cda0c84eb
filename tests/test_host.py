import os

import pytest

from kvrelay import host


@pytest.mark.parametrize(("quota", "cores"), [("max 100000\n", 64), ("250000 100000\n", 3), ("10000 100000\n", 1)])
def test_a_container_s_cpu_limit_counts(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "_CGROUP_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert host.cores() == cores
