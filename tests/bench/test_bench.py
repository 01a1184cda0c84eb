import re
import subprocess

import pytest

from kvrelay.bench import workloads
from tests.support.cluster import KVRELAY, arguments
from tests.support.models import random_model, save


def test_each_figure_follows_from_the_times():
    def seconds(lengths):
        return 2 + 0.01 * (max(new for _, new in lengths) - 1)

    figures = [workload.measure(seconds) for workload in workloads.named("batch32, prefill,short16")]
    assert figures == pytest.approx([10, 16 * 4096 / 2, 16 * 64 / 2.63])


def test_a_run_prints_each_figure_beside_its_limit(tmp_path):
    save(random_model(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    flags = arguments(model=tmp_path, load_format="dummy", workloads="single,short16", repeats=1, kv_tokens=8192)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert re.search(r"single +ms a step +[\d.]+ \(.*\) +[\d.]+ +\d+%", run.stdout)
    assert re.search(r"decode-0: .*\n  computed 0 prompt tokens", run.stdout)


def test_the_transfer_benchmark_verifies_and_reports_both_pools(tmp_path):
    save(random_model(), tmp_path)
    flags = arguments(model=tmp_path, workloads="transfer", transfer="nixl", decode_tp=2, repeats=1)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert re.findall(r"1 to 2 +(\w+) +[\d.]+ +[\d.]+ +[\d.]+ +\d+%", run.stdout) == ["fresh", "aged"]
