"""Nodes change their role under load, and keep their processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from operator import itemgetter

import pytest

from tests.support.cluster import change_role, cluster, eventually, generate_body
from tests.support.collector import collector
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy
from tests.support.router_harness import scrape


@contextmanager
def under_load(client, reference, prompt_tokens=40):
    done = threading.Event()

    def ask():
        answers = []
        while not done.wait(0.1):
            answers.append((prompt := fresh_prompt(prompt_tokens), client.generate(prompt, 6)["output_ids"]))
        return answers

    with ThreadPoolExecutor(3) as threads:
        askers = [threads.submit(ask) for _ in range(3)]
        try:
            yield
        finally:
            done.set()
    for prompt, answer in (each for asker in askers for each in asker.result()):
        assert answer == greedy(reference, prompt, 6)


def await_kv(client, sender, receiver):
    for name, counter in ((sender, "kv_bytes_sent"), (receiver, "kv_bytes_received")):
        before = client.nodes()[name][counter]
        eventually(lambda: client.nodes()[name][counter] > before)  # noqa: B023


@pytest.mark.parametrize(
    "flags",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ({"prefill_tp": 2}, {"transfer": "mooncake"}, {"transfer": "nixl"})
        ),
    ],
    ids=["local", "tp2", "mooncake", "nixl"],
)
def test_two_nodes_swap_their_roles_and_swap_back(tiny, reference, flags, tmp_path):
    observed = {"log_format": "json", "log_requests": True, "dump_requests_folder": tmp_path}
    network = private_network() if "transfer" in flags else nullcontext()  # Mooncake listens on every interface
    with network, collector() as traces, cluster(tiny, otlp_endpoint=traces.url, **observed, **flags) as client:
        with under_load(client, reference):
            await_kv(client, "prefill-0", "decode-0")
            for decode, prefill in (("prefill-0", "decode-0"), ("decode-0", "prefill-0")):
                assert client.call(f"/cluster/nodes/{prefill}/role", {"role": "prefill"})[0] == 409
                change_role(client, decode, "decode")
                change_role(client, prefill, "prefill")
                await_kv(client, prefill, decode)
        client.assert_clean()
        assert "Traceback" not in client.up.output()
        assert_all_was_observed(client, traces, tmp_path)


def assert_all_was_observed(client, traces, dumps):
    """Here, as a cluster of its own would cost the suite as much again."""
    served = scrape(client)["num_requests_total{200}"]
    client.up.process.terminate()
    assert client.up.process.wait() == 0
    lines = [json.loads(line) for line in client.up.output().splitlines() if line.startswith("{")]
    assert {line["part"] for line in lines} >= {"up", "router", "prefill-0", "decode-0"}
    logged = sorted(line["request_id"] for line in lines if line["message"] == "a request ended")
    dumped = [json.loads(line)["request_id"] for file in dumps.iterdir() for line in file.read_bytes().splitlines()]
    traced = [span.attributes["kvrelay.request_id"] for span in traces.spans if span.service == "kvrelay-router"]
    assert (len(logged), sorted(dumped), sorted(traced)) == (served, logged, logged)


@pytest.mark.long
def test_nodes_with_automatic_roles_split_under_long_prompts_and_keep_their_caches(tiny, reference):
    """Steps are slowed down, so that a few clients are a full load on any machine."""

    def roles():
        return [node["assigned_role"] for node in client.nodes().values()]

    with cluster(tiny, nodes=3, step_tokens=16, faults="step_delay=0.05", kv_tokens=65_536) as client:
        assert roles() == ["shared"] * 3
        prompts = [fresh_prompt(100) for _ in range(3)]
        client.generate_at_once(prompts, 2)
        with under_load(client, reference, prompt_tokens=200):
            await_kv(client, "node-0", "node-2")
        assert (roles()[0], roles()[2]) == ("prefill", "decode")
        assert [client.generate(prompt, 1)["meta_info"]["cached_tokens"] for prompt in prompts] == [96] * 3
        assert client.post("/cluster/nodes/node-0/role", {"role": "shared"})["assigned_role"] == "shared"
        assert client.call("/cluster")[1]["retries"] == 0
        client.assert_clean()


@pytest.mark.long
def test_a_conversation_moves_off_a_full_node_with_its_kv(tiny, reference):
    """The first turn fills half of its node, and is still being answered when the second branches off it."""
    first = fresh_prompt(256)
    second = first + fresh_prompt(20)
    flags = {"kv_tokens": 512, "step_tokens": 8, "target_ttft": 60_000, "faults": "step_delay=0.1"}
    with cluster(tiny, nodes=2, target_itl=1000, **flags) as client:
        with client.abandon("/generate", generate_body(first, 200)):
            eventually(lambda: client.total("tokens_generated"))
            assert client.generate(second, 8)["output_ids"] == greedy(reference, second, 8)
        client.assert_clean()
        receiver, holder = sorted(client.nodes().values(), key=itemgetter("prompt_tokens_computed"))
        assert (holder["prompt_tokens_computed"], receiver["prompt_tokens_computed"]) == (len(second), 0)
        assert holder["kv_bytes_sent"] == receiver["kv_bytes_received"] > 0
        assert (receiver["tokens_generated"], client.call("/cluster")[1]["retries"]) == (8, 0)
