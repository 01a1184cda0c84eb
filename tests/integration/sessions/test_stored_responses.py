"""Stored responses on simulated routers and nodes, which share their RPCs with sessions."""

import asyncio
import random

import pytest

from kvrelay.decode_node import response_store
from kvrelay.decode_node.response_store import ResponseStore
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.stored_responses import MAX_RESPONSE_BYTES, GetResponse, PutResponses, ResponseWrite
from kvrelay.router.openai.responses import store
from kvrelay.router.openai.responses.store import WHOLE
from tests.integration.sessions.cluster import Node, simulate, status_of

ID, PARTS = f"resp_{'a' * 40}", [b"result", b"settings", b"item"]


def write(router, name=ID, parts=PARTS):
    return router.start(router.responses.write(name, parts))


def read(router, name=ID, reserve=lambda size: None):
    return router.start(router.responses.read(name, WHOLE, "it", reserve))


def delete(router):
    return router.start(router.responses.delete(ID, "it"))


def holders(cluster):
    get = GetResponse(0, cluster.routers[0].responses.scoped_id(ID), 1, 0)
    return [node for node in cluster.nodes if node.rpc_handler._responses.serve(get, node.clock()).is_stored]


@pytest.mark.parametrize("seed", range(3))
def test_any_router_reads_it_at_once_and_after_restarts_until_both_nodes_are_gone(seed):
    async def scenario(cluster):
        writer, other = cluster.routers
        assert await write(writer)
        assert await read(other) == PARTS
        first, second = holders(cluster)
        writer.kill()
        cluster.restart_bootstrap()
        first.kill()
        assert await read(other) == PARTS
        *_, fresh = await cluster.add(nodes=8, routers=1)
        assert await read(fresh) == PARTS
        second.kill()
        assert await status_of(read(fresh)) == 503
        await asyncio.sleep(30)
        assert await status_of(read(fresh)) == 404

    simulate(scenario, nodes=4, routers=2, seed=seed)


def test_it_expires_and_frees_its_memory():
    async def scenario(cluster):
        [router], [node] = cluster.routers, cluster.nodes
        await write(router)
        await asyncio.sleep(590)
        assert await read(router) == PARTS
        await asyncio.sleep(25)
        assert (await status_of(read(router)), node.rpc_handler._responses.held_bytes) == (404, 0)

    simulate(scenario, nodes=1)


def test_a_holder_that_misses_a_deletion_does_not_bring_the_response_back():
    async def scenario(cluster):
        [router] = cluster.routers
        await write(router)
        frozen, other = holders(cluster)
        frozen.freeze()
        await asyncio.sleep(30)
        assert await status_of(delete(router)) == 200
        frozen.held_back.clear()  # the messages that it has not read are lost
        frozen.resume()
        frozen.start(frozen._run())
        other.kill()
        await asyncio.sleep(30)
        assert holders(cluster) == [frozen]
        assert (await status_of(read(router)), holders(cluster)) == (404, [])

    simulate(scenario, nodes=4)


def test_a_deletion_that_a_node_does_not_confirm_says_so():
    async def scenario(cluster):
        [router] = cluster.routers
        await write(router)
        [bystander] = set(cluster.nodes) - set(holders(cluster))
        bystander.freeze()
        assert (await status_of(delete(router)), holders(cluster)) == (503, [])
        await asyncio.sleep(30)
        assert await status_of(delete(router)) == 404

    simulate(scenario, nodes=3)


def test_a_write_goes_on_to_other_nodes_and_says_if_it_has_failed(monkeypatch, caplog):
    async def scenario(cluster):
        [router] = cluster.routers
        for view in router.responses._preferred_nodes(ID, 2):
            cluster.incarnations[view.name].freeze()
        assert await write(router)
        assert await read(router) == PARTS
        monkeypatch.setattr(store, "MAX_RESPONSE_BYTES", 5)
        assert not await write(router, f"resp_{'b' * 40}")
        monkeypatch.undo()
        for node in cluster.nodes:
            node.freeze()
        assert [await write(router, f"resp_{digit * 40}") for digit in "cd"] == [False, False]

    simulate(scenario, nodes=3)
    assert caplog.text.count("responses are not being stored") == 1


def test_writes_share_messages_and_a_silent_node_delays_none_that_go_elsewhere():
    async def scenario(cluster):
        [router], names = cluster.routers, [f"resp_{at:040x}" for at in range(200)]
        frozen = cluster.nodes[0]
        places = [{view.record.incarnation for view in router.responses._preferred_nodes(name, 2)} for name in names]
        frozen.freeze()
        writes = [write(router, name, [name.encode()]) for name in names]
        ended, _ = await asyncio.wait(writes, timeout=store.WRITE_SECONDS / 2)
        assert 80 < len(ended) == sum(frozen.record.incarnation not in each for each in places) < 120
        assert sum(isinstance(message, PutResponses) for _, message in router.asked) == 4
        assert all(await asyncio.gather(*writes))
        frozen.resume()
        assert await asyncio.gather(*(read(router, name) for name in names)) == [[name.encode()] for name in names]

    simulate(scenario, nodes=4)


def test_a_large_response_is_fetched_from_one_node_and_only_once_there_is_room():
    def refuse(size):
        raise RequestError("no room", 429)

    async def scenario(cluster):
        [router], large, sizes = cluster.routers, [bytes(2**17), b"a"], []
        await write(router, parts=large)

        def fetches():
            return [node for node, each in router.asked if isinstance(each, GetResponse) and each.max_bytes > 2**17]

        assert (await status_of(read(router, reserve=refuse)), fetches()) == (429, [])
        assert (await read(router, reserve=sizes.append), sizes) == (large, [2**17 + 1])
        [first] = fetches()
        assert await read(router, reserve=lambda size: first.kill()) == large
        [other] = set(holders(cluster)) - {first}
        assert await status_of(read(router, reserve=lambda size: other.freeze())) == 503

    simulate(scenario, nodes=3)


def test_a_node_of_an_earlier_release_gets_none_of_the_messages(monkeypatch):
    async def scenario(cluster):
        [router] = cluster.routers
        assert (await write(router), await status_of(read(router))) == (False, 404)
        [upgraded] = await cluster.add(nodes=1)
        upgraded.stores_responses = True
        await asyncio.sleep(3)
        assert (await write(router), await read(router), await status_of(delete(router))) == (True, PARTS, 200)
        assert {node for node, message in router.asked if isinstance(message, PutResponses | GetResponse)} == {upgraded}

    monkeypatch.setattr(Node, "stores_responses", False)
    simulate(scenario)


def test_a_node_shares_equal_parts_and_gives_a_response_whole_or_not_at_all(monkeypatch):
    node, turns = ResponseStore(), [bytes([turn]) * 10_000 for turn in range(40)]

    def get(name, now):
        return node.serve(GetResponse(0, name, WHOLE, MAX_RESPONSE_BYTES), now)

    def put(name, seconds, parts, now):
        node.serve(PutResponses(0, [ResponseWrite(name, seconds, parts)]), now)
        return get(name, now)

    for turn in range(40):
        put(str(turn), 9, turns[: turn + 1], 0)
    assert node.held_bytes < 1.2 * sum(map(len, turns))

    monkeypatch.setattr(response_store, "MAX_BYTES", 100_000)
    monkeypatch.setattr(response_store, "MAX_RESPONSES", 8)
    rng, written = random.Random(0), {}
    for now in range(500):
        written[name := f"new {now}"] = rng.choices(turns, k=rng.randint(1, 3))
        assert put(name, rng.uniform(5, 20), written[name], now).is_stored
        recent = [*written][-12:]
        if rng.random() < 0.2:  # a deletion, and a write that arrives after it
            for parts in ([], written[name := rng.choice(recent)]):
                assert put(name, 20, parts, now).is_deleted
            written[name] = []
        assert node.held_bytes <= 100_000 and len(node) <= 8
        assert all(get(each, now).parts in (written[each], []) for each in recent)
    node.sweep(1000)
    assert (node.held_bytes, len(node)) == (0, 0)
