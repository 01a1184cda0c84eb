"""Copies of a session may lag, and may hear of changes in any order, but never give a wrong history."""

import random
from functools import reduce

import numpy as np
from msgspec.structs import replace

from kvrelay.decode_node.shelf import Shelf
from kvrelay.protocol.sessions import TOKEN, Session, Turn


def packed(*tokens):
    return np.array(tokens, TOKEN).tobytes()


def test_copies_that_have_grown_apart_merge_alike_in_any_order():
    checked = 0
    for seed in range(100):
        draw, copies, truths = random.Random(seed), [Session(1, 60)] * 3, {}
        for token in range(30):
            at, name = draw.randrange(3), str(draw.randrange(60))  # so some names race
            copy = copies[at].merged(draw.choice(copies)) if draw.random() < 0.3 else copies[at]
            parent = draw.choice([None, *copy.turns])
            context = copy.history(parent, True)[: draw.randint(1, 9)] if parent else []
            if draw.random() < 0.1 and parent:
                copy = copy.merged(replace(copy, removed=frozenset([parent])))
            elif name not in copy.names:
                turn = Turn(parent, len(context), packed(token), packed(token))
                copy, truths[turn] = copy.merged(replace(copy, turns=copy.turns | {name: turn})), [*context, token]
            copies[at] = copy
        merged = reduce(Session.merged, copies)
        assert merged == reduce(Session.merged, draw.sample(copies, 3)) == merged.merged(copies[0])
        for name, turn in merged.turns.items():
            assert merged.history(name, with_output=False) == truths[turn]
            checked += 1
    assert checked > 500


def test_a_late_copy_brings_back_neither_a_closed_session_nor_an_earlier_one():
    shelf, old, new = Shelf(), Session(1, 60, turns={"a": Turn(None, 0, packed(1), b"")}), Session(2, 60)
    for session, left in [(old, old), (old.closed(), old.closed()), (old, old.closed()), (new, new), (old, new)]:
        shelf.put("s", session, 60, now=0)
        assert shelf.get("s", now=0)[0] == left


def test_sessions_of_one_id_do_not_share_their_time():
    shelf, old, new = Shelf(), Session(1, 600), Session(2, 60)
    for session, left in [(old, 600), (new, 60), (old, 60)]:
        shelf.put("s", session, session.idle_seconds, now=0)
        assert shelf.get("s", now=0)[1] == left


def test_a_session_expires_unless_it_is_used():
    shelf, session = Shelf(), Session(1, 60)
    for name, used in [("idle", 60), ("used", 50)]:
        shelf.put(name, session, 60, now=0)
        shelf.renew(name, used)
    shelf.sweep(61)
    assert ([*shelf.opened], shelf.get("used", 61), shelf.get("used", 110)) == (["used"], (session, 49), (None, 0))
