"""Nodes and ranks that drain, freeze or crawl, while every client gets its answer."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import cluster, events, eventually, frozen, generate_body
from tests.support.models import fresh_prompt, greedy


@pytest.fixture(scope="module")
def four_nodes(tiny):
    """Each pool fits one prompt of 200 tokens."""
    flags = {"kv_tokens": 256, "reserved_decode_tokens": 0, "faults": "write_delay=0.1,step_delay=0.01"}
    with cluster(tiny, prefill=2, decode=2, drain_seconds=2, **flags) as client:
        yield client


@pytest.fixture
def four(four_nodes):
    yield four_nodes
    four_nodes.assert_clean()


def count(client, what):
    return client.call("/cluster")[1][what]


def busy(client, role):
    nodes = [node for node in client.nodes().values() if node["role"] == role and node["sequences"]]
    return nodes[0]["id"] if nodes else None


def test_pools_that_fit_one_prompt_do_not_deadlock(four, reference):
    prompts = [fresh_prompt(length) for length in (200, 140, 150, 200) * 3]
    assert four.generate_at_once(prompts, 8) == [greedy(reference, prompt, 8) for prompt in prompts]
    assert all(node["kv_bytes_sent"] + node["kv_bytes_received"] for node in four.nodes().values())
    four.assert_no_fallback()


def test_a_prefill_node_that_is_told_to_stop_finishes_its_transfers_and_exits_with_0(four, reference):
    prompts = [fresh_prompt(30) for _ in range(20)]
    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(four.generate_at_once, prompts, 8)
        name = eventually(lambda: busy(four, "prefill"))
        os.kill(four.pids[name][0], signal.SIGTERM)
        assert answers.result() == [greedy(reference, prompt, 8) for prompt in prompts]
    four.await_successor(name)
    assert f"{name} exited with 0" in four.up.output()


@pytest.mark.parametrize("event", ["drain", "freeze"])
def test_a_sampled_stream_moves_with_no_token_lost_repeated_or_changed(four, event):
    prompt, moves = fresh_prompt(5), count(four, "moves")
    options = {"temperature": 1.0, "seed": 5}
    with four.open("/generate", generate_body(prompt, 250, **options) | {"stream": True}) as stream:
        name = busy(four, "decode")
        if event == "drain":
            with four.open(f"/cluster/nodes/{name}/drain", b"") as reply:
                assert (reply.status, json.load(reply)["state"]) == (200, "draining")
            seen = events(stream.read())
            four.await_successor(name)
            assert f"{name} exited with 0" in four.up.output()
        else:
            with frozen(four.pids[name][0]):
                seen = events(stream.read())
            eventually(lambda: name in four.nodes())
    whole = four.generate(prompt, 250, **options)["output_ids"]
    assert all(event["output_ids"] == whole[: len(event["output_ids"])] for event in seen)
    assert (len(seen[-1]["output_ids"]), count(four, "moves")) == (250, moves + 1)
    assert four.call("/cluster/nodes/nobody/drain", b"")[0] == 404


def test_a_rank_that_is_late_changes_nothing_and_one_that_freezes_ends_its_node(tiny, reference):
    flags = {"max_sequences": 2, "faults": "write_delay=0.02@1", "watchdog_seconds": 8, "silence_seconds": 3}
    with cluster(tiny, prefill_tp=2, tp_backend="gloo", **flags) as client:
        prompts = [fresh_prompt(20 + n % 30) for n in range(100)]
        assert client.generate_at_once(prompts, 3) == [greedy(reference, prompt, 3) for prompt in prompts]
        client.assert_no_fallback()

        with frozen(client.pids["prefill-0"][1]):
            assert client.generate(prompt := fresh_prompt(40), 9)["output_ids"] == greedy(reference, prompt, 9)
            eventually(lambda: "has been stuck for 8 s (--watchdog-seconds)" in client.up.output())
            eventually(lambda: client.nodes()["decode-0"]["pages"]["quarantined"] == 0)


def test_a_step_that_outlasts_the_silence_is_no_death_but_one_that_outlasts_the_watchdog_is(tiny, reference):
    with cluster(tiny, faults="step_delay=4", silence_seconds=3) as client:
        assert client.generate(prompt := fresh_prompt(40), 1)["output_ids"] == greedy(reference, prompt, 1)
        client.assert_no_fallback()
    with cluster(tiny, prefill=0, faults="step_delay=600", watchdog_seconds=2) as client:
        assert client.call("/generate", generate_body([1], 1))[0] == 503
        eventually(lambda: "has been stuck for 2 s" in client.up.output())


def test_every_named_fault_is_survived(tiny, reference, monkeypatch):
    names = ("fail_job", "fail_write", "fail_slot", "fail_check", "corrupt")
    monkeypatch.setenv("KVRELAY_FAULTS", ",".join([*(f"{name}=0.1" for name in names), "lose_message=0.05"]))
    monkeypatch.setenv("KVRELAY_FAULT_SEED", "1")
    causes = [f"injected fault: {name}" for name in names[:4]] + ["match their checksum", "prefill node broke"]
    with cluster(tiny, kv_checksum=True) as client:

        def have_all_struck():
            assert client.generate(prompt := fresh_prompt(40), 3)["output_ids"] == greedy(reference, prompt, 3)
            return all(cause in client.up.output() for cause in causes)

        eventually(have_all_struck, seconds=200)
        client.assert_clean()
