import asyncio
import random
from unittest.mock import AsyncMock

import msgspec
import pytest

from kvrelay.bootstrap import client
from kvrelay.bootstrap import server as listings
from kvrelay.bootstrap.server import BootstrapServer, DirectoryChangeLog
from kvrelay.bootstrap.store import MemoryStore
from kvrelay.net.auth import NO_AUTH
from kvrelay.net.http import serving
from kvrelay.net.ports import bind
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import Directory
from tests.support.bootstrap import node


def test_a_client_ends_up_with_the_directory_however_far_behind_it_was(monkeypatch):
    monkeypatch.setattr(listings, "_REMEMBERED_VERSIONS", 8)
    rng, store, nodes = random.Random(0), MemoryStore(), [node(str(n)) for n in range(5)]  # few, so versions recur
    server, copies, kinds = DirectoryChangeLog(store), [None] * 6, set()

    async def run():
        for _ in range(1000):
            each = rng.choice(nodes)
            await (store.put(each) if rng.random() < 0.5 else store.remove(each.incarnation))
            known = copies[index := rng.randrange(len(copies))]
            listing = server.since(known and known.version)
            copies[index] = listing.applied_to(known)
            assert sorted(copies[index].nodes, key=id) == sorted(store.records.values(), key=id)
            kinds.add((known is None, listing.left is None))

    asyncio.run(run())
    assert kinds == {(True, True), (False, True), (False, False)}


def test_a_watcher_is_sent_each_record_once(monkeypatch):
    sent, encode, store, heard = [], msgspec.json.encode, MemoryStore(), asyncio.Queue()
    monkeypatch.setattr(msgspec.json, "encode", lambda listing: sent.extend(listing.nodes) or encode(listing))
    nodes = [node(str(n)) for n in range(20)]

    async def run():
        async with asyncio.timeout(30), serving(BootstrapServer(store, NO_AUTH).app, listener := bind("127.0.0.1", 0)):
            watcher = client.BootstrapClient(f"127.0.0.1:{listener.getsockname()[1]}")
            watching = asyncio.create_task(watcher.watch(heard.put_nowait))
            for each in nodes:
                await heard.get()
                await store.put(each)
            await heard.get()
            await store.replace_desired_state(DesiredState(1, pause="abort"))
            assert list((await heard.get()).values()) == nodes and watcher.desired_state.pause
            watching.cancel()

    asyncio.run(run())
    assert sent == nodes


def test_a_watcher_sleeps_longer_after_a_change_the_more_nodes_there_are(monkeypatch):
    nodes, sleeps = tuple(node(str(n)) for n in range(400)), []
    answers = [(Directory(str(size), nodes[:size], True, 1), False) for size in (4, 4, 400)]

    async def sleep(seconds):
        sleeps.append(seconds)

    monkeypatch.setattr(client, "_poll", AsyncMock(side_effect=answers))
    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(StopAsyncIteration):  # the answers have run out
        asyncio.run(client.BootstrapClient("127.0.0.1:1").watch(len))
    assert sleeps == [0.004, 0.4]
