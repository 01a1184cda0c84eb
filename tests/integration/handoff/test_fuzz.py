"""Whatever a peer sends, it is dropped or it is handled: no part crashes, and none leaks."""

import logging
import random
from collections import Counter
from itertools import count
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.peers import PeerTracker
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, FirstTokens, PeerJoined, PeerLeft, Received
from kvrelay.protocol.messages import (
    Abort,
    AbortByRid,
    Cancel,
    Fetch,
    NodeReport,
    Prefill,
    Refused,
    RoomClosed,
    RoomFailed,
    SequenceUpdate,
    SequenceUpdates,
    Submit,
)
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.sessions import (
    HistoryQuery,
    ListReplicas,
    RevalidateReplicas,
    Session,
    SessionTurn,
    SyncSession,
    SyncSessionReply,
    TombstoneEvidence,
)
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.roster import NodeRegistry
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.transfer.layout import SlotHeader, byte_ranges, route_heads
from tests.support.fake_nodes import SLOTS, FakeNodePair
from tests.support.fakes import PAGE, VOCAB, record
from tests.support.fuzz import damaged, scrambled

REPORT = NodeReport(False, 1, 1, PageCounts(4, 1, 1, 1, 1), Counters())
SESSION = Session(
    1, 1.0, turns={"a": SessionTurn(None, 0, bytes(8), bytes(4)), "b": SessionTurn("a", 3, bytes(4), b"")}
)

pytestmark = pytest.mark.parametrize("seeds", [40, pytest.param(1500, marks=pytest.mark.long)])


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR)


def through_the_wire(message, rng, tally):
    """The message as it is decoded after some damage, if it still is one."""
    fields = msgspec.msgpack.decode(Envelopes("peer").wrap("us", message))
    for _ in range(rng.choice([0, 1, 1, 2])):
        fields[3] = damaged(fields[3], rng)
    data = msgspec.msgpack.encode(fields)
    events = Envelopes("us").open("peer", scrambled(data, rng) if rng.random() < 0.2 else data)
    tally["dropped" if not events else "whole" if events[-1].message == message else "changed"] += 1
    return [event.message for event in events[-1:]]


def test_nodes(seeds):
    tally = Counter()
    for seed in range(seeds):
        rng, pair = random.Random(seed), FakeNodePair(capacity=6, reserved_tokens=seed % 9)
        for _ in range(200):
            room, tokens = rng.randint(1, 8), rng.choices(range(VOCAB), k=6)
            sampling = SamplingParams(3, 0.5, 0.5, 2, 1, frozenset([3]))
            node, sender, message = rng.choice(
                [
                    (pair.decode, "router", Submit(room, tokens, sampling, "prefill")),
                    (pair.decode, "router", Abort(room)),
                    (pair.decode, "prefill", RoomFailed(room, "why")),
                    (pair.decode, "prefill", RoomClosed(room, True)),
                    (pair.prefill, "decode", Prefill(room, tokens, sampling, 0, [3, 4], 1)),
                    (pair.prefill, "decode", Cancel(room)),
                ]
            )
            node = rng.choice([node] * 9 + [pair.decode, pair.prefill])
            node.inbox += [Received(sender, each) for each in through_the_wire(message, rng, tally)]
            pair.run(rng.choice([0, 1]), land=rng.random() < 0.5)
            if rng.random() < 0.3:
                odd = [rng.choice([0, 5, -1, VOCAB, 2**31 - 1]) for _ in range(2)]
                pair.decode.slots.write(rng.randrange(SLOTS), 0, SlotHeader(room, 6, odd[0]), FirstTokens(odd[1:]))
            pair.now += 0.01
        pair.decode.inbox += [Disconnected("router"), PeerLeft("prefill", exited=False)]
        pair.now += 2
        pair.run()
        pair.assert_clean()
        assert all(0 <= token < VOCAB for tokens in pair.tokens.values() for token in tokens)
    assert min(tally["dropped"], tally["changed"]) > 20 * seeds, tally


def test_fetches(seeds):
    """Prompts share a prefix that the prefill node keeps losing. A node with `--no-kv-fetch` is asked all the same."""
    tally, fetched = Counter(), 0
    for seed in range(seeds):
        rng, pair = random.Random(seed), FakeNodePair(fetches=seed % 4 > 0)
        prefix = rng.choices(range(VOCAB), k=3 * PAGE)
        for room in range(1, 21):
            pair.submit(room, prefix + rng.choices(range(VOCAB), k=2))
            pair.prefill.scheduler.flush()
            fetch = Fetch(room + 100, room, 0, [3, 4], {}, 1, NodeReconciler().kv_digest, False, False)
            job = Prefill(room + 200, prefix, SamplingParams(1), 0, [3, 4, 5], 1)
            pair.step(pair.decode)
            for each in through_the_wire(rng.choice([fetch, fetch, job, Cancel(room + 99)]), rng, tally):
                pair.decode.inbox.append(Received("prefill", each))
            pair.run(rng.choice([1, 8]), land=rng.random() < 0.8)
            pair.now += 0.01
        pair.now += 2
        pair.run(200)
        pair.assert_clean()
        assert pair.finished.keys() | pair.refused.keys() == set(range(1, 21))
        fetched += pair.prefill.scheduler.counters.fetched_tokens
    assert min(tally["dropped"], tally["changed"], fetched) > 2 * seeds, tally


def test_the_router(seeds):
    tally = Counter()
    for seed in range(seeds):
        rng, rooms, heard = random.Random(seed), count(1), Counter()
        wire = SimpleNamespace(dial=id, hang_up=id, send=lambda node, message: sendable(message))
        dispatcher = Dispatcher(NodeRegistry(wire), "t", 4, rooms.__next__)
        dispatcher.registry.follow(
            {"d": record("d", "decode"), "e": record("e", "decode"), "p": record("p", "prefill")}
        )
        sequences = []
        for _ in range(200):
            if rng.random() < 0.2:
                sequences.append(routed := RoutedSequence([1, 2], SamplingParams(4)))
                dispatcher.submit(routed, lambda news, heard=heard: heard.update([type(news)]))
            room = max(1, next(rooms) - rng.randint(1, 6))
            message = rng.choice(
                [REPORT, Refused(room, "why", 502), *[SequenceUpdates([SequenceUpdate(room, [5], 0, None)])] * 3]
            )
            for each in through_the_wire(message, rng, tally):
                dispatcher.handle(Received(rng.choice("ddep?"), each))
            if rng.random() < 0.1:
                dispatcher.tick()
        dispatcher.refuse_all("the end")
        assert heard[Refused] and all(len(routed.delivered) <= 4 for routed in sequences)
        assert [node.own_load for node in dispatcher.registry.nodes.values()] == [0, 0, 0]
    assert min(tally["dropped"], tally["changed"]) > 20 * seeds, tally


def test_session_rpcs(seeds):
    tally = Counter()
    for seed in range(seeds):
        rng, rpc_handler = random.Random(seed), RpcHandler()
        for now in range(200):
            reads = [
                SyncSession(1, "s"),
                *(SyncSession(1, "s", query=HistoryQuery(rid, True, ["c"], ("a", 1))) for rid in "ab"),
            ]
            others = [
                AbortByRid("r"),
                ListReplicas(1, ["t"], 1, 1.0, 1.0, True),
                RevalidateReplicas(1.0, TombstoneEvidence(1.0, {1: {2}})),
            ]
            message = rng.choice(
                [*[SyncSession(1, "s", SESSION, 1.0, query=HistoryQuery("b"), as_of=1.0)] * 4, *reads, *others]
            )
            for each in through_the_wire(message, rng, tally):
                for answer in rpc_handler.serve(Received("router", each), ["router", "other"], now / 3):
                    sendable(answer.message)
                    if isinstance(answer.message, SyncSessionReply) and (excerpt := answer.message.excerpt):
                        tally["histories"] += bool(excerpt.rest)
            rpc_handler.advance(now / 3)
    assert min(tally["dropped"], tally["changed"], tally["histories"]) > 10 * seeds, tally


def sendable(message):
    assert Envelopes("us").open("peer", Envelopes("peer").wrap("us", message)) == [Received("peer", message)]


def test_directory_records(seeds):
    own, joined, rng = record("p", "prefill"), 0, random.Random(0)
    fields = msgspec.to_builtins(msgspec.structs.replace(record("d", "decode"), incarnation="0" * 16))
    for _ in range(seeds * 200):
        data = msgspec.json.encode(damaged(fields, rng) if rng.random() < 0.5 else fields | damaged_ranks(fields, rng))
        try:
            peer = msgspec.json.decode(scrambled(data, rng) if rng.random() < 0.2 else data, type=NodeRecord)
        except (ValueError, RecursionError):  # what the bootstrap server answers with 400
            continue
        events = []
        PeerTracker(own, lambda endpoint: {b"d": False}[endpoint], events.append).update({peer.incarnation: peer})
        if events:
            joined += 1
            assert events == [PeerJoined(peer)]
            [ours], theirs = own.ranks[0].stores, [rank.stores[0] for rank in peer.ranks]
            last_page = np.array([(0, theirs[0].bands[0][0].pages - 1, 1)])
            for _, rank, _, heads in route_heads([ours.heads], [store.heads for store in theirs]):
                [region] = theirs[rank].bands[0][heads]
                [(_, start, size)] = byte_ranges(last_page, ours.bands[0], [region]).tolist()
                assert start + size == region.address + region.pages * region.page_bytes
    assert joined > 10 * seeds


def damaged_ranks(fields, rng):
    return {"ranks": damaged(fields["ranks"], rng)}
