"""Nodes change their role under load, and keep their processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest

from tests.support.cluster import change_role, cluster, eventually
from tests.support.collector import collector
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy
from tests.support.router_harness import scrape


@contextmanager
def under_load(client, reference):
    done = threading.Event()

    def ask():
        answers = []
        while not done.wait(0.1):
            answers.append((prompt := fresh_prompt(40), client.generate(prompt, 6)["output_ids"]))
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
