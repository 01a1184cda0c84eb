import json
import re
import subprocess
from unittest.mock import patch

import pytest

from kvrelay.bench import workloads
from kvrelay.bench.conversations import Traffic
from kvrelay.bench.run import run_workloads
from kvrelay.bench.settings import SloTargets, WorkloadSettings
from kvrelay.settings import ClusterSettings, NodeSettings
from tests.support.cluster import KVRELAY, arguments
from tests.support.models import random_model, save


def test_each_measurement_follows_from_the_times():
    def seconds(lengths):
        return 2 + 0.01 * (max(new for _, new in lengths) - 1)

    names = "batch32, prefill,short16,second,rollouts"
    figures = [workload.measure(seconds) for workload in workloads.find_workloads(names)]
    assert figures == pytest.approx([10, 16 * 4096 / 2, 16 * 64 / 2.63, 2010, 256 * 256 / 4.55])


def test_a_run_prints_each_measurement_beside_its_limit(tmp_path):
    save(random_model(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    flags = arguments(model=tmp_path, load_format="dummy", workloads="single,short16", repeats=1, kv_tokens=8192)
    run = subprocess.run([*KVRELAY, "bench", *flags, f"--json={tmp_path}/run.json"], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert re.search(r"single +ms a step +[\d.]+ \(.*\) +[\d.]+ +\d+%", run.stdout)
    assert re.search(r"decode-0: .*\n  computed 0 prompt tokens", run.stdout)
    saved = json.loads((tmp_path / "run.json").read_text())
    assert [(each["name"], bool(each["limit"])) for each in saved["figures"]] == [("single", True), ("short16", False)]


def on_a_tiny_cluster(folder, **flags):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    save(random_model(max_position_embeddings=32_768, **shape), folder)
    flags = arguments(model=folder, kv_tokens=200_000, threads=1, json=folder / "run.json", **flags)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads((folder / "run.json").read_text())


@pytest.mark.long
def test_the_other_workloads_share_one_cluster(tmp_path):
    saved = on_a_tiny_cluster(tmp_path, workloads="sampled128,long1,second,interference", repeats=1)
    limits = {figure["name"]: bool(figure["limit"]) for figure in saved["figures"]}
    assert limits == {"sampled128": True, "long1": True, "second": False}
    decoders, long = saved["loads"]
    assert [each["output_tokens"] for each in decoders["outcomes"]] == [768] * 32
    assert {(each["prompt_tokens"], each["cached_tokens"]) for each in long["outcomes"]} == {(8192, 0)}


@pytest.mark.long
def test_the_control_benchmark_releases_resumes_and_updates(tmp_path):
    figures = on_a_tiny_cluster(tmp_path, workloads="control", repeats=2)["figures"]
    runs = {figure["name"]: len(figure["runs"]["kvrelay"]) for figure in figures}
    assert (runs["resume"], runs["update by IPC"], runs["single, at first"]) == (2, 2, 1)


@pytest.mark.long
def test_a_traces_prefixes_are_found_in_the_cache_at_each_point_anew(tmp_path):
    lines = [{"timestamp": n, "input_length": 700, "output_length": 2, "hash_ids": [0, n]} for n in (1, 2)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    saved = on_a_tiny_cluster(tmp_path, trace=tmp_path / "trace.jsonl", concurrency="1,1")
    assert [[each["cached_tokens"] for each in load["outcomes"]] for load in saved["loads"]] == [[0, 512]] * 2


@pytest.mark.long
def test_the_transfer_benchmark_verifies_and_reports_both_pools(tmp_path):
    save(random_model(), tmp_path)
    flags = arguments(model=tmp_path, workloads="transfer", transfer="nixl", decode_tp=2, repeats=1)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert re.findall(r"1 to 2 +(\w+) +[\d.]+ +[\d.]+ +[\d.]+ +\d+%", run.stdout) == ["fresh", "aged"]


@pytest.mark.long
def test_samples_and_conversations_are_measured_on_a_real_cluster(tmp_path):
    """The workloads are shrunk, as a CPU takes minutes for them."""
    traffic = Traffic(4, concurrency=2, turns=2, new_input=(20, 40), output=(3, 9), opening=100, teams=2)
    shrunk = [
        workloads.Workload("rollouts", "output tokens/s", [(64, 4)] * 2, {"n": 3, "temperature": 1}),
        workloads.Workload("agents", "output tokens/s", traffic.last_requests(), traffic=traffic),
        workloads.Workload("backlog", "prompt tokens/s", [(96, 1)] + [(32, 400)] * 2),
    ]
    node = NodeSettings(model=str(save(random_model(), tmp_path)), kv_tokens=8192, threads=1)
    with patch.object(workloads, "OTHER_WORKLOADS", shrunk):
        settings = WorkloadSettings("rollouts,agents,backlog", repeats=1)
        results = run_workloads(ClusterSettings(prefill=0), node, settings, SloTargets(), tmp_path)
    assert [figure.name for figure in results.figures] == ["rollouts", "agents", "backlog"]
    _, decoders, prompts = results.loads
    assert [load.name for load in results.loads] == ["agents", "backlog, decoders", "backlog, long prompts"]
    assert [len(decoders.outcomes), len(prompts.outcomes), decoders.failures] == [2, 6, {}]
    assert all(0 < outcome.output_tokens < 400 for outcome in decoders.outcomes)
    second_turns = sorted(results.loads[0].outcomes, key=lambda outcome: outcome.sent_ms)[4:]
    assert [outcome.cached_tokens >= 100 for outcome in second_turns] == [True] * 4
