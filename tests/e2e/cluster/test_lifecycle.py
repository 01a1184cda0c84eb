"""Starting, stopping and dying."""

import os
import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from tests.support import models
from tests.support.cluster import (
    Client,
    Component,
    assert_fails_with_one_line,
    cluster,
    events,
    eventually,
    free_port,
    generate_body,
    have_ended,
    run_command,
)
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy


@pytest.mark.parametrize("command", ["up", "router", "bootstrap", "prefill", "decode"])
def test_a_busy_port(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails_with_one_line(run_command(command, port=port), f"port {port}: Address already in use")


@pytest.mark.parametrize("command", ["up", "router", "decode"])
def test_a_missing_model(command, tmp_path):
    assert_fails_with_one_line(run_command(command, port=0, model=tmp_path / "absent"), "absent")


def test_a_hub_name_that_is_not_to_be_had(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("KVRELAY_MODEL", "nobody/nothing")
    assert_fails_with_one_line(run_command("up", port=0), "'nobody/nothing'")


def test_too_little_memory(tiny):
    assert_fails_with_one_line(run_command("up", port=0, model=tiny, kv_tokens=10**12), "too little memory")


def test_status_shows_each_node_or_says_that_no_router_answers(split):
    rows = [line.split()[:2] for line in run_command("status", url=f"127.0.0.1:{split.port}/").stdout.splitlines()]
    assert rows == [["node", "state"], ["decode-0", "ready"], ["prefill-0", "ready"]]
    assert_fails_with_one_line(run_command("status", url=f"127.0.0.1:{free_port()}"), "no kvrelay router answers")


def test_components_are_separate_processes_and_only_nodes_load_torch(split):
    children = psutil.Process(split.up.process.pid).children()
    with_torch = {child.pid for child in children if any("libtorch" in area.path for area in child.memory_maps())}
    assert len(children) == 4
    assert with_torch == {pid for node in split.nodes().values() for pid in node["pids"]}
    assert split.call("/cluster")[1]["bootstrap"]["pid"] in {child.pid for child in children} - with_torch


def test_every_node_gets_work_and_sigterm_lets_streams_finish(tiny, reference):
    with cluster(tiny, prefill=2, decode=2, workers=2) as client:
        prompts = [fresh_prompt(50) for _ in range(20)]
        assert client.generate_at_once(prompts, 20) == [greedy(reference, prompt, 20) for prompt in prompts]
        client.assert_clean()
        assert [node["kv_bytes_sent"] + node["kv_bytes_received"] > 0 for node in client.nodes().values()] == [True] * 4

        children = psutil.Process(client.up.process.pid).children(recursive=True)
        with client.open("/generate", generate_body(prompts[0], 300) | {"stream": True}) as stream:
            client.up.process.terminate()
            assert events(stream.read())[-1]["output_ids"] == greedy(reference, prompts[0], 300)
        assert client.up.process.wait(60) == 0
        assert have_ended(children)
        assert "Traceback" not in client.up.output()


@pytest.mark.long
def test_nodes_that_leave_or_die_in_mid_stream_cost_no_token(tiny, reference):
    prompts = [fresh_prompt(150) for _ in range(12)]
    with cluster(tiny, prefill=2, decode=2, step_tokens=16) as client:
        with client.open("/generate", generate_body(prompts, 150) | {"stream": True}) as stream:
            os.kill(client.pids["prefill-0"][0], signal.SIGTERM)
            os.kill(client.pids["decode-1"][0], signal.SIGKILL)
            answers = {event["index"]: event["output_ids"] for event in events(stream.read())}
        assert answers == {index: greedy(reference, prompt, 150) for index, prompt in enumerate(prompts)}
        assert client.call("/cluster")[1]["retries"] >= 6


def test_components_that_die_are_restarted_and_none_outlives_up(tiny, reference):
    def kill(name):
        [pid] = client.nodes()[name]["pids"]
        os.kill(pid, signal.SIGKILL)
        return lambda: (node := client.nodes().get(name)) and node["pids"] != [pid] and node["state"] == "ready"

    def assert_served_by_a_handoff():
        received = client.total("kv_bytes_received")
        assert client.generate(prompt := fresh_prompt(40), 9)["output_ids"] == greedy(reference, prompt, 9)
        assert client.total("kv_bytes_received") > received

    with cluster(tiny) as client:
        # A frozen writer keeps a cancelled room in quarantine, and its death ends that.
        os.kill(client.nodes()["prefill-0"]["pids"][0], signal.SIGSTOP)
        with client.abandon("/generate", generate_body(fresh_prompt(40), 1)):
            eventually(lambda: client.nodes()["decode-0"]["sequences"])
        eventually(lambda: client.nodes()["decode-0"]["pages"]["quarantined"] == 3)
        eventually(kill("prefill-0"), seconds=200)
        client.note_pids()
        client.assert_clean()
        assert_served_by_a_handoff()

        with client.open("/generate", generate_body([[1], [2]], 2000) | {"stream": True}) as stream:
            is_back = kill("decode-0")
            assert events(stream.read())[-1]["error"]["code"] == 503
        assert (client.status("/ready"), client.status("/health")) == (503, 200)
        eventually(is_back, seconds=200)
        assert_served_by_a_handoff()

        os.kill(bootstrap := client.call("/cluster")[1]["bootstrap"]["pid"], signal.SIGKILL)
        while client.call("/cluster")[1]["bootstrap"]["pid"] in (bootstrap, None):
            assert_served_by_a_handoff()
        assert_served_by_a_handoff()

        children = psutil.Process(client.up.process.pid).children()
        client.up.process.kill()
        eventually(lambda: have_ended(children))


def test_components_join_in_any_order_and_only_compatible_nodes_pair(tiny, reference, tmp_path):
    other_model = models.random_model(seed=1)
    client, port = Client(free_port(), admin_key="sesame"), free_port()
    joining = {"model": tiny, "bootstrap": f"localhost:{port}"}
    node = joining | {"dtype": "float32", "kv_tokens": 4096, "max_sequences": 8, "threads": 1, "local_prefill_below": 0}
    other = node | {"model": models.save(other_model, tmp_path)}
    with ExitStack() as stack:
        decode = stack.enter_context(Component("decode", node_id="d", **node))
        stack.enter_context(Component("prefill", node_id="small", **node | {"kv_tokens": 512}))
        router = stack.enter_context(Component("router", port=client.port, admin_key="sesame", **joining))
        eventually(lambda: client.status("/health") == 200)
        assert (client.status("/ready"), client.call("/generate", {"text": "a"})[0]) == (503, 503)

        stack.enter_context(Component("bootstrap", port=port))
        eventually(lambda: [node["state"] for node in client.nodes().values()] == ["ready"] * 2, seconds=200)
        assert Client(client.port).status("/cluster") == 401
        for length in (500, 600):  # the second is too long for the prefill node
            assert client.generate(prompt := fresh_prompt(length), 9)["output_ids"] == greedy(reference, prompt, 9)
        assert client.nodes()["d"]["prompt_tokens_computed"] == 600

        stack.enter_context(Component("prefill", node_id="other-p", **other))
        stack.enter_context(Component("decode", node_id="other-d", **other))
        eventually(lambda: [node["state"] for node in client.nodes().values()] == ["ready"] * 4, seconds=200)
        prompts = [fresh_prompt(40) for _ in range(8)]
        for prompt, answer in zip(prompts, client.generate_at_once(prompts, 9), strict=True):
            assert answer in (greedy(reference, prompt, 9), greedy(other_model, prompt, 9))
        assert client.nodes()["other-d"]["kv_bytes_received"] == client.nodes()["other-p"]["kv_bytes_sent"] > 0
        eventually(lambda: "has other weights than most nodes" in router.output())

        decode.process.terminate()
        assert decode.process.wait(60) == 0
        eventually(lambda: "d" not in client.nodes())


@pytest.mark.parametrize("command", ["router", "bootstrap", "prefill", "decode"])
def test_an_open_address_without_a_secret(command):
    with private_network():
        assert_fails_with_one_line(run_command(command, host="0.0.0.0", port=0), "--cluster-secret, or --insecure")


@pytest.mark.parametrize("flags", [{"advertise_host": "10.77.0.1"}, {"tp": 2, "dist_init_addr": "0.0.0.0:29500"}])
def test_a_node_s_other_addresses_need_the_secret_too(flags):
    with private_network():
        assert_fails_with_one_line(run_command("decode", **flags), "--cluster-secret, or --insecure")


@pytest.mark.parametrize("command", ["up", "decode"])
def test_a_fault_that_does_not_exist(command, monkeypatch):
    monkeypatch.setenv("KVRELAY_FAULTS", "write_delay=1,explode=1")
    assert_fails_with_one_line(run_command(command, port=0), "not 'explode=1'")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"silence_seconds": "inf"}, "--silence-seconds must be a finite number"),
        ({"admin_key": "\n"}, "--admin-key is blank"),
        ({"api_key": " "}, "--api-key is blank"),
    ],
)
def test_a_value_that_would_switch_a_guard_off(flags, cause):
    assert_fails_with_one_line(run_command("up", port=0, **flags), cause)


@pytest.mark.long
def test_a_node_of_another_architecture_is_shown_and_never_answers(tiny, reference, tmp_path):
    client, port = Client(free_port()), free_port()
    joining = {"model": tiny, "bootstrap": f"localhost:{port}"}
    node = joining | {"dtype": "float32", "kv_tokens": 4096, "threads": 1}
    with ExitStack() as stack:
        stack.enter_context(Component("bootstrap", port=port))
        stack.enter_context(Component("router", port=client.port, **joining))
        other = models.save(models.random_model("qwen3"), tmp_path)
        stack.enter_context(Component("decode", node_id="other", **node | {"model": other}))
        shown = eventually(lambda: client.status("/health") == 200 and client.nodes().get("other"), seconds=200)
        assert (shown["state"], "qwen3" in shown["failure"], client.status("/ready")) == ("other_model", True, 503)
        status, reply = client.call("/generate", {"text": "a"})
        assert (status, "another model" in reply["message"]) == (503, True)

        stack.enter_context(Component("decode", node_id="own", **node))
        eventually(lambda: client.status("/ready") == 200, seconds=200)
        prompts = [fresh_prompt(40) for _ in range(8)]
        assert client.generate_at_once(prompts, 9) == [greedy(reference, prompt, 9) for prompt in prompts]
        updated = client.post("/update_weights_from_disk", {"model_path": str(tiny), "weight_version": "2"})
        assert [each["id"] for each in updated["nodes"]] == ["own"]
        assert client.nodes()["other"]["prompt_tokens_computed"] == 0
