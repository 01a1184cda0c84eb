"""`kvrelay check`, rehearsed on a CPU."""

import json
import subprocess

import pytest

from kvrelay.bench.layouts import LayoutCheck, ParallelLayout, layouts_for
from kvrelay.bench.workloads import Workload
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.settings import NodeSettings
from tests.support.cluster import KVRELAY, arguments, assert_fails_with_one_line, run_command
from tests.support.families import MOE_FAMILIES
from tests.support.models import random_model, save


@pytest.fixture
def folder(tmp_path):
    return save(random_model(**MOE_FAMILIES["qwen3"]), tmp_path / "model")


def test_eight_gpus_get_each_kind_of_parallelism_alone_combined_and_handed_off(folder):
    names = [*map(str, layouts_for(8, read_config(folder)))]
    assert names[:4] == ["TP 1", "TP 2", "TP 4", "TP 8"]
    assert {"PP 8", "DP 8", "PP 2, TP 4", "DP 2, TP 4", "TP 4 to TP 4", "PP 4 to DP 4"} <= set(names)


@pytest.mark.long
def test_every_layout_that_fits_is_compared_and_timed(folder, tmp_path):
    flags = arguments(model=folder, device="cpu", ranks=2, threads=1, json=tmp_path / "out.json")
    flags += arguments(spare_experts=2, rebalance_steps=5)  # only the data-parallel layout gets these
    run = subprocess.run([*KVRELAY, "check", *flags], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    verdicts = {each["layout"]: each["verdict"] for each in results}
    assert verdicts == {"TP 1": "reference"} | dict.fromkeys(["TP 2", "PP 2", "DP 2", "TP 1 to TP 1"], "ok")
    assert all(each["speeds"]["short16"] > 0 for each in results)
    assert "experts: the busiest rank" in run.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("faults", "verdict", "cause"),
    [
        ({"faults": "corrupt=1"}, "FAILED", "logprobs differ"),
        ({"faults": "fail_check=1"}, "FAILED", "failed_handoffs"),
        ({"memory": 0.001}, "skipped", "too little memory"),
    ],
)
def test_wrong_kv_and_failed_hand_offs_fail_a_layout_and_a_lack_of_memory_skips_it(folder, faults, verdict, cause):
    node = NodeSettings(model=str(folder), device="cpu", threads=1, **faults)
    checker, one = LayoutCheck(node, read_config(folder), workloads=[], repeats=1), ParallelConfig()
    checker.run(ParallelLayout(None, one))
    result = checker.run(ParallelLayout(one, one))
    assert (result.verdict, cause in result.cause) == (verdict, True), result


@pytest.mark.long
def test_a_layout_whose_pool_cannot_hold_the_longest_request_is_skipped(folder):
    node = NodeSettings(model=str(folder), device="cpu", threads=1, kv_tokens=128)
    checker = LayoutCheck(node, read_config(folder), [Workload("long", "ms", [(200, 1)])], repeats=1)
    result = checker.run(ParallelLayout(None, ParallelConfig()))
    assert (result.verdict, "a sequence of 201 tokens, with KV for 128" in result.cause) == ("skipped", True), result


def test_one_device_is_refused_with_the_way_to_rehearse(folder):
    assert_fails_with_one_line(run_command("check", model=folder, device="cpu"), "--ranks 4 --tp-backend gloo")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"spare_experts": 2}, "to a model without experts"), ({"target_itl": 20}, "--target-itl does not apply")],
)
def test_a_flag_that_would_fail_layouts_or_reach_none_is_refused(tmp_path, flags, cause):
    dense = save(random_model(), tmp_path)
    assert_fails_with_one_line(run_command("check", model=dense, device="cpu", ranks=2, **flags), cause)
