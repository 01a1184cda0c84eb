"""Real sockets between a node's publisher and a router's index, or a consumer that knows only SGLang's format."""

import asyncio
import errno
import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import zmq

from kvrelay.net import sockets
from kvrelay.net import sockets as sockets_module
from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.events_config import KvEventsConfig
from kvrelay.node import kv_events as node_events
from kvrelay.node.kv_events import KvEventPublisher
from kvrelay.protocol.directory import EventsAddress
from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.pages import CacheChange, PageKeyChain, hashes
from kvrelay.router import links
from kvrelay.router.routing.roster import NodeRegistry
from kvrelay.settings import TrustSettings
from tests.support.cluster import eventually, free_port
from tests.support.fakes import PAGE, record

TRUST = ClusterAuth.from_settings(TrustSettings("secret"))


def keys(first, pages=3):
    return PageKeyChain(list(range(first, first + pages * PAGE)), PAGE).keys(pages)


def tell(node, kind, pages, tier="GPU"):
    """As a batch of its own."""
    number = node._routers._next
    node.publish([CacheChange(kind, tier, pages)])
    eventually(lambda: node._routers._next > number)


@pytest.fixture
def start_node(monkeypatch):
    monkeypatch.setattr(node_events, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(node_events, "ROUTER_BUFFER_BATCHES", 4)
    with ExitStack() as stack:
        yield lambda **config: stack.enter_context(
            closing(KvEventPublisher(TRUST, "127.0.0.1", KvEventsConfig.parse(json.dumps(config))))
        )


class Router:
    def __init__(self, trust=TRUST):
        self.registry = NodeRegistry(SimpleNamespace(dial=id, hang_up=id, send=lambda *_: None))
        self.subscriber = links.KvEventSubscriber(self.registry, trust)

    def follow(self, name, node):
        address = EventsAddress(*(f"tcp://127.0.0.1:{port}" for port in node.ports))
        self.registry.follow({name: msgspec.structs.replace(record(name, "prefill"), events=address)})
        self.subscriber.subscribe_to_new_nodes()

    async def learns(self, name, pool, host=()):
        cache, wanted = self.registry.nodes[name].cache, [{h for k in each for h in hashes(k)} for each in (pool, host)]
        async with asyncio.timeout(30):
            while [set(cache.pool), set(cache.host)] != wanted:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    def forget_all(self):
        self.registry.follow({})
        for _ in range(20):
            self.registry.probe()
            self.subscriber.tick()

    def close(self):
        self.forget_all()
        assert (self.registry.index.pages, self.subscriber._feeds) == (0, {})


@pytest.mark.parametrize("missed", [1, 3, 9])  # the last is beyond the buffer
def test_a_router_makes_up_for_lost_batches_even_if_none_follows(start_node, monkeypatch, missed):
    async def scenario():
        with closing(Router()) as router:
            router.follow("n", node := start_node())
            tell(node, "stored", keys(0))
            await router.learns("n", [keys(0)])
            with monkeypatch.context() as patch:
                patch.setattr(node._routers, "live", SimpleNamespace(send_multipart=id))
                tell(node, "removed", keys(0)[1:])
                for n in range(1, missed):
                    tell(node, "stored", keys(n), "CPU_PINNED")
            await router.learns("n", [keys(0)[:1]], map(keys, range(1, missed)))
            node.publish_cleared()
            await router.learns("n", [])

    asyncio.run(scenario())


def test_a_new_router_learns_all_from_a_snapshot_and_follows_a_node_that_starts_again(start_node):
    async def scenario():
        node, many = start_node(), [keys(n, 3000) for n in range(6)]
        for each in many:
            tell(node, "stored", each)
        with closing(Router()) as router:
            router.follow("old", node)
            await router.learns("old", many)
            router.forget_all()
            router.follow("new", node := start_node())
            tell(node, "stored", keys(7))
            await router.learns("new", [keys(7)])

    asyncio.run(scenario())


def test_a_replay_that_is_never_answered_is_asked_for_again(start_node, monkeypatch):
    async def scenario():
        node, asked = start_node(), []
        tell(node, "stored", keys(0))
        with closing(Router()) as router:
            with monkeypatch.context() as patch:
                patch.setattr(
                    node._routers, "serve_replay", lambda: asked.append(node._routers.replays.recv_multipart())
                )
                router.follow("n", node)
                eventually(lambda: asked)
            for _ in range(links.SILENT_TICKS + 1):
                router.subscriber.tick()
            await router.learns("n", [keys(0)])

    asyncio.run(scenario())


def test_a_feed_comes_back_after_a_batch_that_was_too_large(start_node, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_MESSAGE_BYTES", 4096)

    async def scenario():
        with closing(Router()) as router:
            router.follow("n", node := start_node())
            tell(node, "stored", keys(0))
            await router.learns("n", [keys(0)])
            feed = router.subscriber._feeds["n"]
            with feed._live.get_monitor_socket(zmq.EVENT_DISCONNECTED) as breaks:
                eventually(lambda: tell(node, "removed", keys(1, 1000)) or breaks.poll(50))
                feed._live.disable_monitor()
            for _ in range(5):  # so that the replay is a snapshot, without the large batch
                tell(node, "stored", keys(7))
            while feed.has_news():
                feed.take_one()
            for _ in range(links.SILENT_TICKS + 1):
                router.subscriber.tick()
            await router.learns("n", [keys(0), keys(7)])

    asyncio.run(scenario())


def test_without_the_secret_nothing_is_heard(start_node):
    async def scenario():
        with closing(Router(NO_AUTH)) as stranger, closing(Router()) as router:
            stranger.follow("n", node := start_node())
            router.follow("n", node)
            for n in range(3):
                tell(node, "stored", keys(n))
                await router.learns("n", map(keys, range(n + 1)))
            assert stranger.registry.index.pages == 0

    asyncio.run(scenario())


def test_a_node_lists_no_more_of_a_tier_than_its_bound(start_node, monkeypatch):
    async def scenario():
        monkeypatch.setattr(node_events, "MAX_LISTED_PAGES", 5000)
        with closing(Router()) as router:
            router.follow("n", node := start_node())
            tell(node, "stored", keys(0, 6000))
            await router.learns("n", [keys(0, 6000)[4096:]])

    asyncio.run(scenario())


@pytest.fixture
def dial():
    def socket_to(kind, endpoint, binds=False):
        socket = stack.enter_context(context.socket(kind))
        socket.rcvtimeo, socket.linger = 30_000, 0
        (socket.bind if binds else socket.connect)(endpoint.replace("*", "127.0.0.1"))
        return socket

    with zmq.Context() as context, ExitStack() as stack:
        yield socket_to


@pytest.mark.parametrize("host", ["*", "127.0.0.1"])  # a node binds the first, and dials the second
def test_an_outside_consumer_gets_sglangs_frames_live_and_replayed(start_node, dial, tmp_path, host):
    endpoint, replay = f"tcp://{host}:{free_port()}", f"ipc://{tmp_path}/r"
    node = start_node(
        publisher="zmq", endpoint=endpoint, replay_endpoint=replay, topic="kv", buffer_steps=3.0, hwm=None
    )
    live = dial(zmq.SUB, endpoint, binds=host != "*")
    live.subscribe("kv")
    eventually(lambda: node.publish_cleared() or live.poll(50))
    tell(node, "stored", np.concatenate([keys(0, 2), keys(50)[2:]]), "CPU_PINNED")
    tell(node, "removed", keys(0, 2)[1:])
    heard = [live.recv_multipart()]
    while b"BlockRemoved" not in heard[-1][2]:
        heard.append(live.recv_multipart())

    assert {topic for topic, _, _ in heard} == {b"kv"}
    numbers = [int.from_bytes(number, "big") for _, number, _ in heard]
    assert numbers == list(range(numbers[0], numbers[0] + len(heard))) and len(heard[0][1]) == 8
    batches = [msgspec.msgpack.decode(payload) for _, _, payload in heard]
    assert {(type(ts), rank) for ts, _, rank in batches} == {(float, 0)}
    a, b = hashes(keys(0, 2)).tolist(), hashes(keys(50)).tolist()
    stored = {"type": "BlockStored", "block_size": PAGE, "lora_id": None, "medium": "CPU_PINNED"}
    assert [event for _, events, _ in batches for event in events][-4:] == [
        {"type": "AllBlocksCleared"},
        stored | {"block_hashes": a, "parent_block_hash": None, "token_ids": list(range(8))},
        stored | {"block_hashes": b[2:], "parent_block_hash": b[1], "token_ids": [58, 59, 60, 61]},
        {"type": "BlockRemoved", "block_hashes": a[1:], "medium": "GPU"},
    ]

    asker, end = dial(zmq.DEALER, replay), [b"", b"\xff" * 8, b""]
    asker.send_multipart([b"no request"])
    for first, expected in ((heard[-2][1], heard[-2:]), (b"\xff" * 8, [])):
        asker.send_multipart([b"", first])
        assert list(iter(asker.recv_multipart, end)) == [[b"", *frames[1:]] for frames in expected]
    asker.send_multipart([b"", bytes(8)])
    assert len(list(iter(asker.recv_multipart, end))) == min(3, numbers[-1] + 1)


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("zmq", "JSON"),
        ('{"publisher": "kafka"}', "publisher"),
        ('{"format": "dynamo"}', "format"),
        ('{"hwm": -1}', "hwm"),
        ('{"colour": 1}', "colour"),
        ('{"publisher": "zmq", "endpoint": "inproc://a"}', "`endpoint`"),
        ('{"publisher": "zmq", "replay_endpoint": "tcp://*:99999"}', "`replay_endpoint`"),
        ('{"publisher": "zmq", "endpoint": "tcp://0.0.0.0:5557"}', "token ids"),
        ('{"publisher": "zmq", "replay_endpoint": "tcp://*:5558"}', "2 or more apart"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(typed, named):
    with pytest.raises(OperatorError, match=named):
        KvEventsConfig.parse(typed).resolved("127.0.0.1").for_nodes(2)


def test_the_index_recovers_from_a_shortage_of_descriptors(start_node, monkeypatch):
    node, real, failures = start_node(), sockets_module.new_socket, iter([True, False, True, True])

    def scarce(*arguments, **options):
        if next(failures, False):
            raise zmq.ZMQError(errno.EMFILE)
        return real(*arguments, **options)

    async def run():
        with closing(Router()) as router:
            router.follow("p", node)
            router.subscriber.tick()
            await router.learns("p", [keys(0)])

    monkeypatch.setattr(links, "new_socket", scarce)
    tell(node, "stored", keys(0))
    asyncio.run(run())
    assert next(failures, None) is None
