"""Writers that are late, frozen or killed, on each backend: no page is reused under them, and none is lost."""

import os
import signal

import psutil
import pytest

from tests.support.cluster import Client, cluster, eventually, frozen, generate_body
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy

BACKENDS = ["local", "mooncake", "nixl"]
FLAGS = {"kv_tokens": 512, "reserved_decode_tokens": 0, "silence_seconds": 3}


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


def pages(client):
    return client.nodes()["decode-0"]["pages"]


def await_computed(client, tokens):
    """The prefill node is now committed to its writes, which are delayed."""
    eventually(lambda: client.nodes()["prefill-0"]["prompt_tokens_computed"] == tokens)


@pytest.mark.parametrize(
    "transfer", [BACKENDS[0], *(pytest.param(each, marks=pytest.mark.long) for each in BACKENDS[1:])]
)
def test_a_writer_that_is_frozen_and_resumes_and_one_that_is_killed(tiny, reference, transfer):
    with cluster(tiny, transfer=transfer, faults="write_delay=2", **FLAGS) as client:
        [writer], liveness = client.pids["prefill-0"], Client(int(client.nodes()["decode-0"]["url"].rpartition(":")[2]))
        with client.abandon("/generate", generate_body(fresh_prompt(96), 1)):
            await_computed(client, 96)
            os.kill(writer, signal.SIGSTOP)
        eventually(lambda: "prefill-0" not in client.nodes())
        # This takes every page but those, and stays in the cache while the old write lands.
        prompt = fresh_prompt(400)
        answer = greedy(reference, prompt, 16)
        assert (client.generate(prompt, 16)["output_ids"], pages(client)["quarantined"]) == (answer, 6)
        os.kill(writer, signal.SIGCONT)
        eventually(lambda: "prefill-0" in client.nodes())
        client.assert_clean()
        assert client.total("kv_bytes_sent") > client.total("kv_bytes_received") == 0
        assert client.generate(prompt, 16)["output_ids"] == answer

        with client.abandon("/generate", generate_body(fresh_prompt(96), 1)):
            await_computed(client, 96 + 16 + 96)  # it has fetched all but the last page of that prompt
        eventually(lambda: pages(client)["quarantined"] == 6)
        os.kill(writer, signal.SIGKILL)
        while pages(client)["quarantined"]:
            assert liveness.status("/health") == 200
        client.await_successor("prefill-0")
        before, prompt = client.total("kv_bytes_received"), fresh_prompt(40)
        assert client.generate(prompt, 9)["output_ids"] == greedy(reference, prompt, 9)
        assert client.total("kv_bytes_received") > before
        client.assert_clean()


def test_past_the_limit_the_node_starts_afresh_and_the_late_write_does_no_harm(tiny, reference):
    with cluster(tiny, faults="write_delay=2", quarantine_seconds=1, **FLAGS) as client:
        with client.abandon("/generate", generate_body(fresh_prompt(200), 1)):
            await_computed(client, 200)
            os.kill(client.pids["prefill-0"][0], signal.SIGSTOP)
        client.await_successor("decode-0")
        assert "13 of 32 pages and 1 of 32 slots are stuck in quarantine" in client.up.output()
        prompt = fresh_prompt(490)
        assert client.generate(prompt, 9)["output_ids"] == greedy(reference, prompt, 9)
        os.kill(client.pids["prefill-0"][0], signal.SIGCONT)
        eventually(lambda: "prefill-0" in client.nodes())
        client.assert_clean()
        assert client.generate(prompt, 9)["output_ids"] == greedy(reference, prompt, 9)


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["mooncake"])
def test_a_write_that_times_out_keeps_its_pages_until_its_writer_has_exited(tiny, reference, transfer, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")
    with cluster(tiny, transfer=transfer, faults="write_delay=2", **FLAGS) as client:
        with client.abandon("/generate", generate_body(fresh_prompt(96), 1)):
            await_computed(client, 96)
            with frozen(client.pids["decode-0"][0]):
                eventually(lambda: "a write failed" in client.up.output())
        eventually(lambda: client.status("/ready") == 200)
        assert client.generate(prompt := fresh_prompt(200), 9)["output_ids"] == greedy(reference, prompt, 9)
        assert pages(client)["quarantined"] == 6
        os.kill(client.pids["prefill-0"][0], signal.SIGTERM)
        client.await_successor("prefill-0")
        client.assert_clean()


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["mooncake", "nixl"])
def test_open_sockets_stay_bounded_over_5000_requests(tiny, transfer):
    def sockets():
        return sum(len(child.net_connections()) for child in psutil.Process(client.up.process.pid).children())

    with cluster(tiny, transfer=transfer) as client:
        counts = []
        for _ in range(250):
            client.generate_at_once([fresh_prompt(8) for _ in range(20)], 1)
            counts.append(sockets())
        print("open sockets:", counts[0], "to", max(counts))
        assert max(counts) < counts[0] + 25  # the router may not yet have closed its clients'
        client.assert_no_fallback()
