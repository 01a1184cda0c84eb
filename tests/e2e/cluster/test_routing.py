"""Two prefill nodes behind a router with two workers."""

import json

import msgspec
import pytest
import zmq

from kvrelay.router.routing.ranking import FEWEST_HANDOFFS
from tests.support.cluster import Client, Component, cluster, eventually, free_port, frozen, generate_body
from tests.support.models import fresh_prompt, greedy

SECRET = "between us"


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    config = json.dumps({"publisher": "zmq", "endpoint": f"ipc://{folder}/e", "replay_endpoint": f"ipc://{folder}/r"})
    with cluster(tiny, prefill=2, workers=2, cluster_secret=SECRET, kv_events_config=config) as client:
        client.folder = folder
        yield client
        client.assert_clean()
        client.assert_no_fallback()


def computed(client, prompt, **fields):
    """By the prefill nodes that had anything to do."""
    before = client.nodes()
    client.post("/generate", generate_body(prompt, 2) | fields)
    grown = {
        name: node["prompt_tokens_computed"] - before[name]["prompt_tokens_computed"]
        for name, node in client.nodes().items()
    }
    return {name: tokens for name, tokens in grown.items() if tokens}


def await_index(client):
    """Each call may reach either worker."""
    eventually(
        lambda: all(n["indexed_pages"] == n["pages"]["cached"] for _ in range(8) for n in client.nodes().values())
    )


def flush(client, method="POST"):
    with client.open("/flush_cache", method=method) as reply:
        return reply.status, reply.read().decode()


def test_a_repeated_prefix_goes_to_the_node_that_has_it_also_through_a_later_router(client, tiny, reference):
    prefixes = [fresh_prompt(160) for _ in range(6)]
    homes = [next(iter(computed(client, [*prefix, 1]))) for prefix in prefixes]
    assert set(homes) == {"prefill-0", "prefill-1"}

    later, bootstrap = Client(free_port()), client.call("/cluster")[1]["bootstrap"]["url"]
    with Component("router", model=tiny, port=later.port, bootstrap=bootstrap, cluster_secret=SECRET, wait_for_nodes=3):
        eventually(lambda: later.status("/ready") == 200)
        for router in (client, later):
            await_index(router)
            for prefix, home in sorted(zip(prefixes, homes, strict=True), key=lambda pair: pair[1]):
                assert computed(router, prefix + fresh_prompt(5)) == {home: 5}
        assert later.generate(prefixes[0], 5)["output_ids"] == greedy(reference, prefixes[0], 5)


def test_a_tenant_finds_its_own_pages_and_nobody_elses(client):
    prompt, tenants = fresh_prompt(65), [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    for expected in (65, 1):
        assert [sum(computed(client, prompt, **tenant).values()) for tenant in tenants] == [expected] * 4
        await_index(client)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_flush_empties_every_node_and_every_workers_index(client, method):
    computed(client, prompt := fresh_prompt(65))
    status, text = flush(client, method)
    assert (status, text.splitlines()[0]) == (200, "Cache flushed.")
    assert {node["pages"]["cached"] for node in client.nodes().values()} == {0}
    await_index(client)
    assert sum(computed(client, prompt).values()) == 65


def test_an_outside_consumer_replays_a_prompts_tokens_from_the_third_node(client):
    def replayed():
        asker.send_multipart([b"", bytes(8)])
        batches = iter(lambda: asker.recv_multipart()[2], b"")
        return [event.get("token_ids") for batch in batches for event in msgspec.msgpack.decode(batch)[1]]

    computed(client, prompt := fresh_prompt(33))
    with zmq.Context() as context, context.socket(zmq.DEALER) as asker:
        asker.rcvtimeo, asker.linger = 30_000, 0
        asker.connect(f"ipc://{client.folder}/r.2")
        eventually(lambda: prompt[:32] in replayed())


@pytest.mark.long
def test_a_flush_names_the_node_that_does_not_answer(client):
    with frozen(client.pids["prefill-1"][0]):
        status, text = flush(client)
    assert (status, text.split(": ")[1]) == (503, "prefill-1\n")
    eventually(lambda: all(len(client.nodes()) == 3 for _ in range(8)))


@pytest.mark.long
def test_by_default_the_first_prompt_crosses_and_a_cached_one_comes_to_stay_local(tiny, reference):
    client, prompt = Client(free_port()), fresh_prompt(17)
    with Component("up", model=tiny, port=client.port, dtype="float32", kv_tokens=4096, threads=1):
        eventually(lambda: client.status("/ready") == 200, seconds=300)
        client.generate(prompt, 2)
        assert [node["prompt_tokens_computed"] for node in client.nodes().values()] == [0, 17]
        for _ in range(FEWEST_HANDOFFS):
            client.generate(fresh_prompt(1000), 2)
        eventually(lambda: "decode-0" in computed(client, prompt), seconds=10)
        assert client.generate(prompt, 5)["output_ids"] == greedy(reference, prompt, 5)
        assert client.total("fallbacks") == 0
