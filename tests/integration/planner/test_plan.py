"""`kvrelay plan` as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kvrelay
from kvrelay.bench.results import BenchResults, write_json
from kvrelay.bench.settings import SloTargets
from kvrelay.cli import app
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.replay import ClusterLayout
from tests.support.cluster import KVRELAY, arguments
from tests.support.models import random_model, save
from tests.support.profiles import PROFILE, chats

LINES = [
    json.dumps({"timestamp": 1000 * at, "input_length": prompt, "output_length": new, "hash_ids": blocks})
    for prompt, new, at, blocks in ((r.prompt_tokens, r.output_tokens, r.at, r.blocks) for r in chats(20, 0.5))
]
SMALL = {"trace": "trace.jsonl", "profile": "profile.json", "gpus": 3}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvrelay.cli.plan.configure_logging", lambda _: None)  # logging is process-wide
    Path("trace.jsonl").write_text("\n".join(LINES))
    write_json(BenchResults(SloTargets(), profile=PROFILE), Path("profile.json"))


def plan(*more, **flags):
    run = CliRunner().invoke(app, ["plan", *more, *arguments(**flags, json="plan.json")], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run.output, json.loads(Path("plan.json").read_text())


def test_it_recommends_the_layout_with_the_most_goodput_and_says_that_it_is_simulated():
    output, saved = plan(**SMALL, seconds=3, loads="0.5,0.95", plot="plan.svg")
    peak = max(saved["colocated"] + saved["split"], key=lambda run: run["goodput_per_s"])
    assert saved["simulated"] and saved["recommended"] == peak["layout"] and peak["goodput_per_s"] > 0
    assert {run["layout"]["prefill"] for run in saved["searched"]} == {0, 1, 2}
    assert "SIMULATED" in output and f"Recommended: --prefill {peak['layout']['prefill']} --decode" in output
    assert "Simulated: 3 GPUs" in Path("plan.svg").read_text()


@pytest.mark.long
def test_data_parallel_nodes_are_split_whole():
    flags = SMALL | {"gpus": 6, "decode_dp": 2, "seconds": 2, "loads": 0.5, "step_tokens": 1024}
    output, saved = plan(**flags, exchange_us=5)
    assert {run["layout"]["prefill"] for run in saved["searched"]} == {2, 4}
    assert re.search(r"Recommended: --prefill (0 --decode 3|2 --decode 2|4 --decode 1) .*--decode-dp 2", output)
    with pytest.raises(StartupError, match="5 GPUs do not make whole nodes of --decode-dp 2"):
        plan(**flags, prefill=1)


def test_nodes_of_unequal_sizes_need_not_make_a_colocated_cluster():
    flags = SMALL | {"prefill_pp": 2, "decode_dp": 3, "seconds": 2, "loads": 0.5}
    _, saved = plan(**flags | {"gpus": 5})
    assert [(run["layout"]["prefill"], run["layout"]["decode"]) for run in saved["split"] + saved["colocated"]] == [
        (2, 3)
    ]
    with pytest.raises(StartupError, match="6 GPUs do not make prefill nodes of 2 and decode nodes of 3"):
        plan(**flags | {"gpus": 6})


def test_nodes_with_stages_are_split_whole():
    flags = SMALL | {"gpus": 5, "prefill_pp": 2, "seconds": 2, "loads": 0.5, "step_tokens": 1024}
    _, saved = plan(**flags)
    assert {run["layout"]["prefill"] for run in saved["searched"]} == {2, 4}
    assert ClusterLayout(4, 1, prefill_pp=2).flags == "--prefill 2 --decode 1 --prefill-pp 2"
    with pytest.raises(StartupError, match="--prefill 3 leaves none of --gpus 5"):
        plan(**flags, prefill=3)


def test_an_itl_target_adds_shared_nodes_and_automatic_roles_and_counts_against_large_chunks():
    output, saved = plan("--shed", **SMALL, seconds=4, loads=0.7, prefill=1, step_tokens=1024, target_itl=30)
    [chunked], [shared], [automatic] = (saved[curve] for curve in ("colocated", "shared", "automatic"))
    assert shared["gap_ms"]["p99"] <= 30 < chunked["gap_ms"]["p99"] and automatic["layout"]["auto_roles"]
    assert chunked["goodput_per_s"] < shared["goodput_per_s"]
    assert re.search("Recommended: .* --target-itl 30 --target-ttft 1000", output)


def test_links_are_no_faster_than_a_networks_unless_they_are_said_to_be():
    flags = {"trace": "trace.jsonl", "gpus": 2, "prefill": 1}
    plans = (
        plan("--as-recorded", **flags, **more)[1] for more in ({}, {"link_speed": 50}, {"profile": "profile.json"})
    )
    assert [saved["profile"]["link"]["bytes_per_second"] for saved in plans] == [25e9, 50e9, 1e9]


def test_targets_that_nothing_meets_get_no_recommendation():
    output, saved = plan(**SMALL, seconds=2, loads=0.5, prefill=1, step_tokens=256, target_ttft=0.1, target_tpot=0)
    assert saved["recommended"] is None and not saved["searched"] and "No request met" in output


def test_crlf_a_byte_order_mark_and_blank_lines_change_nothing():
    flags = {"trace": "trace.jsonl", "gpus": 3, "prefill": 2, "pairing": "cost,random"}  # and the default profile
    clean = plan("--as-recorded", **flags)
    Path("trace.jsonl").write_bytes(("\ufeff\r\n" + "\r\n  \r\n".join(LINES) + "\r\n\r\n").encode())
    assert plan("--as-recorded", **flags) == clean
    assert [run["requests"] for run in clean[1]["replayed"]] == [20, 20] and clean[1]["lru_hit_rate"] > 0.2


def test_a_name_that_the_terminal_cannot_show_stops_nothing():
    Path("profile.json").write_text(Path("profile.json").read_text().replace(PROFILE.source, "Zoë's card"), "utf-8")
    command = [*KVRELAY, "plan", "--as-recorded", *arguments(**SMALL, prefill=1)]
    run = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert run.returncode == 0 and "Zo?'s card" in run.stdout, run.stderr


def test_the_policy_in_the_contributors_guide_needs_only_its_file():
    package = Path(kvrelay.__file__).parent
    grammar_handle = (package.parent / "CONTRIBUTING.md").read_text().partition("## Adding a routing policy")[2]
    shutil.copytree(package, "kvrelay")
    Path("kvrelay/router/policies/roomiest.py").write_text(re.search(r"```python\n(.*?)```", grammar_handle, re.S)[1])

    def run(*words):
        command, env = [sys.executable, "-m", "kvrelay", *words], os.environ | {"PYTHONPATH": ".", "COLUMNS": "200"}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

    played = run("plan", "--as-recorded", *arguments(**SMALL, prefill=1, pairing="roomiest", json="plan.json"))
    assert played.returncode == 0, played.stderr
    [saved] = json.loads(Path("plan.json").read_text())["replayed"]
    assert (saved["layout"]["pairing"], saved["requests"], saved["refused"]) == ("roomiest", 20, 0)
    refused = run("router", "--pairing", "best")
    assert refused.returncode and re.search("'best'.*'cost'.*'roomiest'", refused.stderr)


@pytest.mark.parametrize("bad", ['{"timestamp": 1', '{"timestamp": 1, "input_length": 0, "output_length": 1}', "oops"])
def test_a_bad_line_is_named_by_number(bad):
    Path("trace.jsonl").write_bytes("\r\n".join(["\ufeff" + LINES[0], "", LINES[1], bad, LINES[2]]).encode())
    with pytest.raises(StartupError, match=r"trace\.jsonl, line 4: "):
        plan(**SMALL)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpus": 1}, "--gpus 2"),
        ({"prefill": 3}, "leaves none"),
        ({"pairing": "best"}, "--pairing takes cost"),
        ({"pairing": "cost,random"}, "--as-recorded"),
        ({"loads": "80"}, "--loads are shares"),
        ({"check": "profile.json"}, "does not apply with --check"),
        ({"shed": True, "target_ttft": 0}, "--shed does not apply"),
        ({"profile": "absent.json"}, "absent.json"),
        ({"plot": "plan.txt"}, "--plot takes"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(flags, words):
    with pytest.raises(StartupError, match=words):
        plan(**SMALL | flags)


@pytest.mark.long
@pytest.mark.parametrize("layout", [{}, {"target_itl": 40}, {"prefill": 1}], ids=["colocated", "shared", "split"])
def test_a_real_run_whose_steps_are_mostly_a_known_delay_is_predicted(tmp_path, layout):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 16}
    save(random_model(vocab_size=8000, **shape), tmp_path / "model")
    node = {"kv_tokens": 40_960, "max_sequences": 64, "step_tokens": 128, "threads": 1, "faults": "step_delay=0.025"}
    flags = arguments(model="model", workloads="simulator", json="real.json", **node, **layout)
    run = subprocess.run([*KVRELAY, "bench", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    output, differences = plan(check="real.json")
    assert re.search(r"first token, p50, ms +[\d.,]+ +[\d.,]+ +[+-][\d.]+%", output)
    differences = [each for each in differences if "p99" not in each["name"]]  # which a busy host decides
    assert [each["simulated"] for each in differences] == pytest.approx([d["measured"] for d in differences], rel=0.5)
