"""`kvrelay bench` as a user runs it, against mock servers."""

import json
import re
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from kvrelay.bench import workloads
from kvrelay.bench.conversations import Traffic
from kvrelay.bench.shapes import SHAPES
from kvrelay.cli import app
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.planner import DEFAULT_PROFILE
from tests.support.cluster import arguments, eventually, free_port
from tests.support.mock_server import MockServer

SMALL = {"requests": 6, "prompt_tokens": 20, "output_tokens": 8}
LENIENT = {"target_ttft": 1e9, "target_tpot": 1e9}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvrelay.cli.bench.configure_logging", lambda _: None)  # logging is process-wide


def bench(**flags):
    run = CliRunner().invoke(app, ["bench", *arguments(**flags)], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run.output


def saved(name="run.json"):
    with open(name) as file:
        return json.load(file)


@pytest.mark.parametrize("suffix", ["", "/v1/", "/v1/chat/completions"])
def test_the_model_is_found_however_the_url_is_written(suffix):
    with MockServer(api_key="secret").running() as server:
        bench(url=server.url + suffix, api_key="secret\r\n", json="run.json", **SMALL)
    assert [body["model"] for body in server.bodies] == ["mock"] * 7
    assert "secret" not in json.dumps(saved())


@pytest.mark.parametrize("form", ["ids", "text", "chat"])
def test_a_closed_loop_keeps_its_concurrency(form):
    with MockServer(together=3).running() as server:
        bench(url=server.url, concurrency=3, prompt_format=form, json="run.json", **SMALL, **LENIENT)
    [load] = saved()["loads"]
    assert server.most_under_way == 3
    assert [(each["output_tokens"], each["chunks"]) for each in load["outcomes"]] == [(8, 8)] * 6
    assert load["goodput"] == {"requests_per_s": load["requests_per_s"], "share": 1}


def test_an_open_loop_does_not_wait_for_answers():
    with MockServer(together=6).running() as server:
        bench(url=server.url, rate=1000, **SMALL)
    assert server.most_under_way == 6


def test_a_seed_repeats_the_prompts_and_no_point_of_a_sweep_does():
    def prompts(seed):
        with MockServer().running() as server:
            bench(url=server.url, concurrency="1,1", seed=seed, **SMALL)
        return [body["prompt"] for body in server.bodies]

    assert prompts(1) == prompts(1)
    assert len({prompt[:40] for prompt in prompts(1) + prompts(2)}) == 26


def test_a_trace_and_a_sharegpt_file_reach_the_server(tmp_path):
    lines = [{"timestamp": at, "input_length": 600, "output_length": 3, "hash_ids": [0, at]} for at in (1000, 2000)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    turns = [{"from": "human", "value": "Why? \ud83d"}, {"from": "gpt", "value": "Because."}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    with MockServer().running() as server:
        bench(url=server.url, trace="trace.jsonl", speedup=100, prompt_format="ids")
        bench(url=server.url, sharegpt="chats.json", requests=1, prompt_format="chat")
    _, first, second, _, chat = server.bodies
    assert first["prompt"][:512] == second["prompt"][:512]
    assert first["prompt"][512:] != second["prompt"][512:]
    assert (len(first["prompt"]), first["max_tokens"]) == (600, 3)
    assert (chat["messages"], chat["max_tokens"]) == ([{"role": "user", "content": "Why? ?"}], 2)


@pytest.mark.parametrize(
    ("quirk", "tokens", "note"),
    [({}, 8, "a chunk held 4.00 tokens"), ({"usage": False}, 2, "the server reports no usage")],
)
def test_several_tokens_in_a_chunk_are_counted_and_reported(quirk, tokens, note):
    with MockServer(tokens_per_chunk=4, **quirk).running() as server:
        assert note in bench(url=server.url, json="run.json", **SMALL)
    assert {each["output_tokens"] for each in saved()["loads"][0]["outcomes"]} == {tokens}


def test_failures_are_counted_by_cause_and_fail_the_command():
    faults = {1: "full", 2: "full", 3: "error event", 4: "hang up", 5: "no finish"}
    with MockServer(faults=faults).running() as server, pytest.raises(StartupError, match="5 of 6 requests failed"):
        bench(url=server.url, concurrency=1, json="run.json", **SMALL, **LENIENT)
    [load] = saved()["loads"]
    assert {cause.partition(":")[0]: count for cause, count in load["failures"].items()} == {
        "HTTP 429": 2,
        "in the stream": 1,
        "ClientPayloadError": 1,
        "the reply was not a whole stream of tokens": 1,
    }
    assert load["goodput"]["share"] == 1 / 6


def test_a_server_that_never_answers_times_out():
    with MockServer(together=99).running() as server, pytest.raises(StartupError, match="TimeoutError"):
        server.bodies.append({})  # so that the trial is held too
        bench(url=server.url, model="mock", timeout=0.05)


def test_one_trial_request_detects_a_strict_server_and_extra_body_suits_it():
    with MockServer(takes_ids=False, refuses=("ignore_eos",)).running() as server:
        with pytest.raises(StartupError, match=r"HTTP 400: not understood.*--extra-body"):
            bench(url=server.url, **SMALL)
        assert len(server.bodies) == 1
        bench(url=server.url, extra_body='{"ignore_eos": null, "temperature": 0.5}', **SMALL)
    assert server.bodies[-1]["temperature"] == 0.5


def test_a_server_that_cannot_be_used_gives_one_line():
    with MockServer(models=("a", "b"), api_key="secret").running() as server:
        with pytest.raises(StartupError, match=r"HTTP 401.*--api-key"):
            bench(url=server.url)
        with pytest.raises(StartupError, match=r"choose a --model.*a, b"):
            bench(url=server.url, api_key="secret")
        bench(url=server.url, api_key="secret", model="b", **SMALL)
    assert server.bodies[-1]["model"] == "b"
    with pytest.raises(StartupError, match="no list of models"):
        bench(url=f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"url": "127.0.0.1:1", "step_tokens": 8}, "--step-tokens does not apply with --url"),
        ({"url": "127.0.0.1:1", "workloads": "single,json128"}, "json128 does not apply with --url"),
        ({"url": "127.0.0.1:1", "workloads": "transfer"}, "transfer does not apply with --url"),
        ({"url": "127.0.0.1:1", "workloads": "single", "rate": 1}, "--workloads does not apply with --rate"),
        ({"workloads": "single", "timeout": 1}, "--workloads does not apply with --timeout"),
        ({"url": "127.0.0.1:1", "repeats": 1}, "--repeats does not apply with --url"),
        ({"write_shape": "folder"}, "--write-shape needs --shape"),
        ({"write_shape": "folder", "shape": "llama-8b", "rate": 1}, "--rate does not apply with --write-shape"),
        ({"api_key": "k"}, "--api-key does not apply without --url"),
        ({"url": "127.0.0.1:1", "api_key": "a\nb"}, "--api-key takes one line"),
        ({"workloads": ",", "device": "cpu"}, "there is no workload"),
        ({"rate": 1, "repeats": 2}, "--repeats does not apply with --rate"),
        ({"rate": 1, "concurrency": 2}, "--concurrency does not apply with --rate"),
        ({"trace": "t", "prompt_tokens": 2}, "--prompt-tokens does not apply with --trace"),
        ({"sharegpt": "s", "prompt_format": "ids"}, "ids does not apply with --sharegpt"),
        ({"speedup": 2}, "--speedup needs --trace"),
        ({"workloads": "single", "target_gap": 5}, "--target-gap does not apply"),
        ({"workloads": "transfer", "decode": 2}, "--decode does not apply with --workloads transfer"),
        ({"workloads": "transfer", "kv_checksum": True}, "--kv-checksum does not apply with --workloads transfer"),
        ({"workloads": "control", "transformers": True}, "--transformers does not apply with --workloads control"),
        ({"workloads": "steps", "json": "a.json", "prefill": 2}, "--prefill does not apply to a profile"),
        ({"workloads": "router", "shape": "llama-8b"}, "--shape does not apply to mock nodes"),
        ({"compare": "a.json", "json": "b.json"}, "--json does not apply with --compare"),
        ({"compare": "a.json"}, "cannot read a.json"),
        ({"rate": "1,nan"}, "--rate takes"),
        ({"concurrency": "1.5"}, "--concurrency takes"),
        ({"output_tokens": "9-3"}, "--output-tokens takes"),
        ({"extra_body": "[]"}, "--extra-body takes a JSON object"),
        ({"json": "missing/run.json"}, "cannot write missing/run.json"),
        ({"json": f"{__file__}/run.json", "url": "127.0.0.1:1"}, "cannot write"),
        ({"plot": "run.txt"}, "--plot takes"),
    ],
)
def test_a_bad_flag_is_named_before_anything_starts(flags, message):
    with pytest.raises(StartupError, match=message):
        bench(**flags)


@pytest.mark.parametrize(
    "quirk",
    [
        {},
        {"usage_fields": {"prompt_tokens_details": None}},
        {"usage_fields": {"prompt_tokens_details": {"cached_tokens": 1}}},
        {"usage_per_choice": True},
    ],
)
def test_named_workloads_measure_any_server(quirk):
    with MockServer(api_key="secret", tokens_per_chunk=64, **quirk).running() as server:
        for name in ("a.json", "b.json"):
            bench(url=server.url, api_key="secret", workloads="first,rollouts", repeats=1, json=name)
    assert {(each["model"], len(each["prompt"]), each.get("n")) for each in server.bodies} == {
        ("mock", 700, None),
        ("mock", 4096, 16),
    }
    assert len({str(each["prompt"][:16]) for each in server.bodies}) == len(server.bodies)
    assert re.findall(r"(first|rollouts) +([ab]) ", bench(compare="a.json,b.json")) == [
        (name, run) for name in ("first", "rollouts") for run in "ab"
    ]


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ({"usage": False}, "a reply ended without usage"),
        ({"faults": {0: "error event"}}, "^first: a request failed: in the stream: .*the node died"),
        ({"usage_fields": {"completion_tokens": 0}}, "a request for 1 tokens got 0"),
        ({"usage_fields": {"prompt_tokens_details": {"cached_tokens": 16}}}, "came from the server's cache"),
    ],
)
def test_a_named_workload_does_not_count_work_that_was_not_done(quirk, message):
    with MockServer(**quirk).running() as server, pytest.raises(StartupError, match=message):
        bench(url=server.url, workloads="first")


def test_a_server_that_ignores_n_gets_no_figure():
    mock = MockServer(usage_fields={"completion_tokens": 2})
    with mock.running() as server, pytest.raises(StartupError, match=r"rollouts: a request for 32 tokens got 2.*`n`"):
        bench(url=server.url, workloads="rollouts")


def test_a_named_workload_s_request_times_out():
    with MockServer(together=99).running() as server, pytest.raises(StartupError, match=r"short16: .*TimeoutError"):
        bench(url=server.url, workloads="short16", timeout=0.2)


def test_conversations_take_turns_in_rotation_with_the_replies_in_their_history(monkeypatch):
    traffic = Traffic(4, concurrency=1, turns=2, new_input=(30, 30), output=(3, 3), opening=20, teams=2)
    agents = workloads.Workload("agents", "output tokens/s", traffic.last_requests(), traffic=traffic)
    monkeypatch.setattr(workloads, "OTHER_WORKLOADS", [agents])
    with MockServer().running() as server:
        bench(url=server.url, workloads="agents", repeats=1, json="run.json", plot="run.svg")
    prompts = [body["prompt"].split() for body in server.bodies[-8:]]
    assert [len(prompt) for prompt in prompts] == [50] * 4 + [agents.lengths[0][0]] * 4
    assert [prompt[:53] for prompt in prompts[4:]] == [prompt + ["word"] * 3 for prompt in prompts[:4]]
    assert prompts[0][:20] == prompts[2][:20] != prompts[1][:20] == prompts[3][:20]
    assert prompts[0] != prompts[2]
    [figure], [load] = saved()["figures"], saved()["loads"]
    assert figure["runs"]["server"][0] >= load["output_tokens_per_s"] == pytest.approx(24 / load["seconds"])

    with MockServer(faults={3: "full"}).running() as server, pytest.raises(StartupError, match="failed: HTTP 429"):
        bench(url=server.url, workloads="agents")


def test_a_workload_s_results_are_logged_and_saved_although_a_later_one_fails(monkeypatch, caplog):
    traffic = Traffic(2, concurrency=1, turns=1, new_input=(30, 30), output=(3, 3))
    documents = workloads.Workload("documents", "requests/s", traffic.last_requests(), traffic=traffic)
    monkeypatch.setattr(workloads, "OTHER_WORKLOADS", [documents])
    caplog.set_level("INFO")
    with MockServer(faults={4: "full"}).running() as server, pytest.raises(StartupError, match=r"single: .* 429"):
        bench(url=server.url, workloads="documents,single,short1", repeats=1, json="run.json")
    assert ([each["name"] for each in saved()["figures"]], saved()["interrupted"]) == (["documents"], True)
    assert re.findall(r"documents: (\w+) in ms: mean [\d.]+, p50 .* p99 ", caplog.text) == ["ITL", "TTFT"]


def test_ctrl_c_keeps_the_workloads_that_finished(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("kvrelay.bench.runner.measure_traffic", interrupt)
    with MockServer().running() as server, pytest.raises(StartupError, match="agents: interrupted"):
        bench(url=server.url, workloads="short1,agents", repeats=1, json="run.json")
    assert [each["name"] for each in saved()["figures"]] == ["short1"]


def test_a_shape_is_written_for_another_server_and_replaces_no_files():
    bench(shape="llama-8b", write_shape="new/folder")
    assert saved("new/folder/config.json")["architectures"] == ["LlamaForCausalLM"]
    tokenizer, chat = AutoTokenizer.from_pretrained("new/folder"), [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == "user:hi\nassistant:"
    assert [name for name, config in SHAPES.items() if "architectures" not in config] == []
    with pytest.raises(StartupError, match="new or empty folder"):
        bench(shape="llama-8b", write_shape="new")


def test_runs_are_compared_under_one_set_of_targets(tmp_path):
    with MockServer().running() as server:
        bench(url=server.url, concurrency="1,2", json="a.json", **SMALL, **LENIENT)
        bench(url=server.url, concurrency="1,2", json="b.json", target_ttft=0, **SMALL)

    def shares(**flags):
        return re.findall(r"concurrency (\d) +(\w) .* (\d+)% ", bench(compare="a.json,b.json", **flags))

    assert shares(plot="both.svg") == [("1", "a", "100"), ("1", "b", "100"), ("2", "a", "100"), ("2", "b", "100")]
    assert {share for *_, share in shares(target_ttft=0)} == {"0"}
    assert "within 1e+09 ms, then at most 1e+09 ms a token, no gap over 5" in bench(compare="a.json", target_gap=5)
    assert "within 1000 ms, then at most 1e+09 ms" in bench(compare="a.json", target_ttft=1000)
    assert "concurrent requests" in (tmp_path / "both.svg").read_text()

    (tmp_path / "b.json").write_text('{"format_version": 2}')
    with pytest.raises(StartupError, match="format version 2"):
        shares()
    (tmp_path / "b.json").write_bytes(DEFAULT_PROFILE.read_bytes())
    with pytest.raises(StartupError, match="b has nothing to compare"):
        shares()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 5, "output_length": 2}')
    with MockServer().running() as server:
        bench(url=server.url, trace="~/trace.jsonl", json="~/run.json")
    assert len(saved()["loads"]) == 1


def test_a_share_just_short_of_all_is_not_shown_as_all():
    with MockServer().running() as server:
        bench(url=server.url, requests=1, output_tokens=1, json="run.json", **LENIENT)
    results = saved()
    [good] = results["loads"][0]["outcomes"]
    results["loads"][0]["outcomes"] = [good] * 2999 + [good | {"error": "HTTP 429"}]
    with open("run.json", "w") as file:
        json.dump(results, file)
    assert " 99.9% " in bench(compare="run.json")


def test_an_interrupted_sweep_keeps_the_points_that_finished():
    interruptible = "import signal; signal.signal(2, signal.default_int_handler); from kvrelay.cli import main; main()"
    with MockServer().running() as server:
        flags = arguments(url=server.url, rate="1000,0.001", requests=2, output_tokens=2, json="run.json")
        with subprocess.Popen([sys.executable, "-c", interruptible, "bench", *flags], stderr=subprocess.PIPE) as run:
            eventually(lambda: len(server.bodies) == 4 or run.poll() is not None)
            run.send_signal(signal.SIGINT)
            assert run.communicate()[1].endswith(b"interrupted after rate 1000\n")
    assert ([load["level"] for load in saved()["loads"]], saved()["interrupted"], run.returncode) == ([1000], True, 1)


def test_a_url_needs_no_torch_and_only_a_plot_needs_matplotlib():
    without = "import sys; sys.modules.update(torch=None, matplotlib=None); from kvrelay.cli import main; main()"
    with MockServer().running() as server:
        command = [sys.executable, "-c", without, "bench", *arguments(url=server.url, **SMALL)]
        plain, plotted = (
            subprocess.run(command + more, capture_output=True, text=True) for more in ([], ["--plot=a.png"])
        )
    assert plain.returncode == 0, plain.stderr
    assert re.fullmatch(r"kvrelay: error: --plot needs `pip install 'kvrelay\[plot\]'`.*\n", plotted.stderr)
