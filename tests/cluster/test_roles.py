"""Nodes change their role under load, and keep their processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.cluster import cluster, eventually
from tests.support.models import fresh_prompt, greedy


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


def change(client, name, role):
    assert client.call(f"/cluster/nodes/{name}/role", {"role": role})[0] in (200, 202)
    eventually(lambda: (node := client.nodes().get(name)) and (node["role"], node["state"]) == (role, "ready"))


def await_kv(client, sender, receiver):
    """A new incarnation counts from 0."""
    eventually(lambda: (nodes := client.nodes())[sender]["kv_bytes_sent"] and nodes[receiver]["kv_bytes_received"])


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
def test_two_nodes_swap_their_roles_and_swap_back(tiny, reference, flags):
    with cluster(tiny, **flags) as client:
        with under_load(client, reference):
            await_kv(client, "prefill-0", "decode-0")
            for decode, prefill in (("prefill-0", "decode-0"), ("decode-0", "prefill-0")):
                assert client.call(f"/cluster/nodes/{prefill}/role", {"role": "prefill"})[0] == 409
                change(client, decode, "decode")
                change(client, prefill, "prefill")
                await_kv(client, prefill, decode)
        client.assert_clean()
        assert "Traceback" not in client.up.output()
