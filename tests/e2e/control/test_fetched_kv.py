"""No admin command, and no other cache salt, lets a prefill node fetch KV that a request must not see."""

import os
import signal

import pytest

from tests.support.cluster import cluster, generate_body
from tests.support.metrics import samples
from tests.support.models import fresh_prompt

pytestmark = pytest.mark.long


def split(client):
    """Gives a pool of two nodes a prefill node and a decode node."""
    for node, role in {"node-1": "decode", "node-0": "prefill"}.items():
        client.post(f"/cluster/nodes/{node}/role", {"role": role})


@pytest.fixture(scope="module", params=[{}, {"nodes": 2}], ids=["fixed roles", "pool"])
def running(request, versions):
    with cluster(versions.root / "default", weights_root=versions.root, **request.param) as client:
        yield client


@pytest.fixture
def client(running, versions):
    versions.load(running, "default")
    if "node-0" in running.nodes():
        split(running)
    yield running
    running.assert_clean()


def next_turn(client):
    """A prompt of which the prefill node has 48 tokens cached, and the decode node 80."""
    prompt = fresh_prompt(48)
    return prompt + client.generate(prompt, 33)["output_ids"] + fresh_prompt(5)


def test_only_the_same_cache_salt_gets_the_answers_kv(client, versions):
    prompt, before = next_turn(client), client.total("fetched_tokens")
    assert client.post("/generate", generate_body(prompt, 1) | {"cache_salt": "a"})["meta_info"]["cached_tokens"] == 0
    assert versions.assert_serves(client, "default", prompt) == 80
    assert client.total("fetched_tokens") - before == 32
    fetched = [sample.value for sample in samples(client.url) if sample.name == "kvrelay_fetched_tokens_total"]
    assert sum(fetched) == before + 32


def test_nothing_is_fetched_from_before_a_flush_or_an_update(client, versions):
    prompt = next_turn(client)
    client.open("/flush_cache", b"").close()
    assert versions.assert_serves(client, "default", prompt) == 0
    prompt = next_turn(client)
    versions.load(client, "one")
    assert versions.assert_serves(client, "one", prompt) == 0
    assert versions.assert_serves(client, "one", next_turn(client)) == 80


def test_updates_and_pauses_under_load(client, versions):
    with versions.under_load(client) as await_answers_of:
        for name, mode in [("one", "in_place"), ("two", "retract")]:
            versions.load(client, name)
            await_answers_of(name)
            client.post("/pause_generation", {"mode": mode})
            client.post("/continue_generation", {})
            await_answers_of(name)


def test_fetches_work_again_after_a_release_of_memory(client, versions):
    prompt = next_turn(client)
    client.post("/release_memory_occupation", {"tags": ["kv_cache"]})
    client.post("/resume_memory_occupation", {"tags": ["kv_cache"]})
    if "node-0" in client.nodes():
        split(client)
    assert versions.assert_serves(client, "default", prompt) == 0
    assert versions.assert_serves(client, "default", next_turn(client)) == 80


def test_a_pool_whose_last_decode_node_dies_fails_no_request(versions):
    with cluster(versions.root / "default", nodes=2) as client:
        split(client)
        with versions.under_load(client) as await_answers_of:
            await_answers_of("default")
            os.kill(client.pids["node-1"][0], signal.SIGKILL)
            await_answers_of("default")
        client.await_successor("node-1")
        client.assert_clean()
