"""Copies of a session may lag, and may hear of changes in any order, but never give a wrong history."""

import random

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from kvrelay.decode_node.session_store import DOUBT_SECONDS, MergeResult, SessionStore
from kvrelay.protocol import sessions as tombstones
from kvrelay.protocol.directory import Lease
from kvrelay.protocol.sampling_params import MediaPiece
from kvrelay.protocol.sessions import (
    CLOSE_SECONDS,
    NO_SURVIVOR,
    TOKEN,
    HistoryQuery,
    Session,
    SessionTurn,
    SyncSession,
    TombstoneEvidence,
    TurnTree,
)

EMPTY = Session(1, 60)


def packed(*tokens):
    return np.array(tokens, TOKEN).tobytes()


def put(store, now, session=EMPTY, name="s", **fields):
    return store.put(SyncSession(0, name, session, session.idle_seconds, **fields), session, now)


def doubt(store, now):
    return store.summaries(["s"], now)["s"].doubt


def test_copies_that_have_grown_apart_merge_alike_in_any_order():
    checked = 0
    for seed in range(100):
        rng, copies, truths = random.Random(seed), [TurnTree.of(EMPTY) for _ in range(3)], {}
        for token in range(30):
            copy, name = rng.choice(copies), str(rng.randrange(60))  # so some names race
            if rng.random() < 0.3:
                copy.apply(copy.plan(rng.choice(copies).session()))
            turns = copy.session().turns
            parent = rng.choice([None, *turns])
            context = truths[turns[parent]][: rng.randint(0, 12)] if parent else []
            if rng.random() < 0.1 and parent:
                copy.apply(copy.plan(replace(EMPTY, removed=frozenset([parent]))))
            else:
                truths[turn := SessionTurn(parent, len(context), packed(token), packed(-token))] = [
                    *context,
                    token,
                    -token,
                ]
                copy.apply(copy.plan(replace(EMPTY, turns={name: turn})))
        sessions = [copy.session() for copy in copies]
        merged, other = TurnTree.of(*sessions), TurnTree.of(*rng.sample(sessions, 3), sessions[0])
        assert (merged.session(), merged.summary(0)) == (other.session(), other.summary(0))
        turns = merged.session().turns
        assert merged.tokens == 2 * len(turns)
        assert [copy.summary(0) == merged.summary(0) for copy in copies] == [
            each == merged.session() for each in sessions
        ]
        for name, turn in turns.items():
            for cached, known in [(None, []), *((rid, truths[each]) for rid, each in turns.items())]:
                excerpt = merged.excerpt(HistoryQuery(name, cached=(cached, merged.digest_of(cached))))
                assert packed(*known[: excerpt.cached_tokens]) + excerpt.rest == packed(*truths[turn])
            checked += 1
    assert checked > 500


def test_a_change_is_not_merged_under_another_turn_of_the_same_name():
    store, (ours, theirs) = (
        SessionStore(),
        (replace(EMPTY, turns={"a": SessionTurn(None, 0, packed(n), b"")}) for n in (1, 2)),
    )
    change = replace(EMPTY, turns={"b": SessionTurn("a", 1, b"", b"")})
    assert put(store, 0, change, parent=("a", TurnTree.of(ours).digest_of("a"))) == MergeResult.REFUSED
    put(store, 0, ours)
    merges = [put(store, 0, change, parent=("a", TurnTree.of(each).digest_of("a"))) for each in (theirs, ours)]
    assert merges == [MergeResult.REFUSED, MergeResult.DONE]


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize(
    ("as_of", "is_new", "merge"),
    [
        (99, True, MergeResult.REFUSED),
        (101, True, MergeResult.DONE),
        (101, False, MergeResult.REFUSED),  # the close may not yet have reached the node that it was read from
        (101 + CLOSE_SECONDS, False, MergeResult.DONE),
    ],
)
def test_a_late_copy_does_not_bring_a_closed_session_back(as_of, is_new, merge, is_forgotten, monkeypatch):
    monkeypatch.setattr(tombstones, "MAX_TOMBSTONES", 1)
    store = SessionStore()
    store.tombstones.add(["s", "t"] if is_forgotten else ["s"], NO_SURVIVOR, 100)
    assert put(store, 1000, as_of=as_of, is_new=is_new) == merge


def test_a_late_open_does_not_undo_the_tombstone_of_a_later_close():
    store = SessionStore()
    store.tombstones.add(["s"], NO_SURVIVOR, 100)
    store.tombstones.add(["s"], EMPTY.opened, 101, as_of=99)
    assert put(store, 102, as_of=101.5) == MergeResult.REFUSED


def test_one_session_neither_replaces_nor_closes_another_of_its_id():
    store, other = SessionStore(), Session(2, 600)
    put(store, 0)
    assert [put(store, 0, each) for each in (other, replace(other, is_closed=True))] == [MergeResult.REFUSED] * 2
    assert store.summaries(None, 0) == {"s": TurnTree.of(EMPTY).summary(60)}


def test_a_copy_is_in_doubt_from_the_end_of_a_lease_until_there_is_evidence_for_all_that_time():
    store = SessionStore()
    store.follow(lease := Lease("a", 0, 5), 0)
    put(store, 1, as_of=1)
    store.follow(lease := lease.renewed(4, 9), 4)
    assert (doubt(store, 8), doubt(store, 10)) == (None, 1)
    store.follow(lease, 19)
    store.follow(lease.renewed(20, 50), 20)
    for clock, seconds, left in [(19, 100, 12), (21, 11, 12), (21, 12, None)]:
        store.revalidate(clock, TombstoneEvidence(seconds, {}), 21)
        assert doubt(store, 21) == left


def test_a_copy_that_was_read_before_the_lease_began_is_dropped_unless_there_is_evidence():
    store = SessionStore()
    store.follow(Lease("a", 10, 50), 10)
    put(store, 11, as_of=9)
    for now, copies in [(12, 1), (12 + DOUBT_SECONDS, 0)]:
        store.revalidate(now, TombstoneEvidence(1, {}), now)
        assert len(store) == copies


def test_a_session_expires_unless_it_is_used():
    store = SessionStore()
    for name, used in [("idle", 60), ("used", 50)]:
        put(store, 0, name=name)
        store.renew(name, used)
    store.sweep(61)
    assert (len(store), store.summaries(None, 61)["used"].seconds, store.get("used", 110)) == (1, 49, None)


def test_a_history_has_the_media_of_the_tokens_that_it_keeps_and_counts_their_bytes():
    first, second, third = (MediaPiece(at, 2, bytes(32), False, memoryview(bytes(at + 1))) for at in (0, 2, 3))
    turns = {
        "a": SessionTurn(None, 0, packed(9, 9, 9, 9), packed(1), (first, second)),
        "b": SessionTurn("a", 2, packed(2, 9, 9), packed(3), (third,)),
    }
    tree = TurnTree.of(msgpack.decode(msgpack.encode(replace(EMPTY, turns=turns)), type=Session))
    assert tree.excerpt(HistoryQuery("b")).media == [first, third]
    assert tree.excerpt(HistoryQuery("b", cached=("a", tree.digest_of("a")))).media == [third]
    assert (tree.summary(0).media_bytes, tree.excerpt(HistoryQuery("a", replace=True)).replaced_media_bytes) == (8, 4)
    tree.apply(tree.plan(replace(EMPTY, removed=frozenset("b"))))
    assert tree.summary(0).media_bytes == 4


def test_a_turn_without_media_has_the_digest_that_earlier_releases_give_it():
    tree = TurnTree.of(replace(EMPTY, turns={"a": SessionTurn(None, 0, packed(1), b"")}))
    assert tree.digest_of("a") == xxh3_64_intdigest(msgpack.encode([0, [None, 0, packed(1), b""]]))
