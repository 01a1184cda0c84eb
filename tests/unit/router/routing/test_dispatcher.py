"""Sequences that wait through a pause, are under way before an update, or are declined."""

from collections import Counter
from itertools import count

import pytest
from msgspec.structs import replace

from kvrelay.protocol.desired_state import NodeStatus
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Refused
from kvrelay.protocol.sessions import ReplicaList
from kvrelay.router.routing.dispatcher import Dispatcher
from tests.support.routing import new_sequence, pairing_of, report


def paused(nodes, waiting):
    dispatcher = Dispatcher(pairing_of(**{name: {} for name in nodes}).registry, "t", 4, count(1).__next__)
    for name in nodes:
        dispatcher.handle(Received(name, replace(report(), status=NodeStatus("paused"))))
    sequences = [new_sequence(10, 1) for _ in range(waiting)]
    for each in sequences:
        dispatcher.submit(each, print)
    return dispatcher, lambda: Counter(attempt.decode for each in sequences for attempt in each.attempt_records)


def test_waiting_sequences_are_spread_though_nodes_report_one_by_one():
    dispatcher, placed = paused(nodes := ["d1", "p1", "d2", "p2", "d3", "d4"], 100)
    for name in nodes:
        dispatcher.handle(Received(name, report()))
    assert placed() == {"d1": 25, "d2": 25, "d3": 25, "d4": 25}


def test_none_waits_beyond_the_next_tick_for_a_node_that_stays_closed():
    dispatcher, placed = paused(["d1", "d2"], 10)
    dispatcher.handle(Received("d1", report()))
    dispatcher.tick()
    assert placed() == {"d1": 10}


def test_a_node_that_answers_for_its_sessions_but_no_probe_loses_its_sequences():
    dispatcher = Dispatcher(pairing_of(d1={}, d2={}).registry, "t", 4, count(1).__next__)
    dispatcher.submit(sequence := new_sequence(10, 1), print)
    for _ in range(50):
        dispatcher.tick()
        dispatcher.handle(Received("d1", ReplicaList(0, {})))
        dispatcher.handle(Received("d2", report()))
    assert [attempt.decode for attempt in sequence.attempt_records] == ["d1", "d2"]


def test_a_node_that_is_finishing_takes_a_failed_attempt_again_but_nothing_new():
    dispatcher = Dispatcher(pairing_of(d1={}, p1={}).registry, "t", 4, count(1).__next__)
    dispatcher.submit(old := new_sequence(10, 1), print)
    dispatcher.handle(Received("d1", replace(report(), status=NodeStatus("updating", is_finishing=True))))
    dispatcher.submit(new := new_sequence(10, 1), print)
    dispatcher.handle(Received("d1", Refused(old.attempt_records[0].room, "the hand-off failed", 502)))
    assert (len(old.attempt_records), len(new.attempt_records)) == (2, 0)


@pytest.mark.parametrize(
    ("needs_restart", "asked", "answers"), [(False, ["d1", "d2", "d1"], []), (True, ["d1", "d2"], [503])]
)
def test_a_leaving_node_is_asked_again_only_after_a_healthy_report(needs_restart, asked, answers):
    now, news = count(1), []
    dispatcher = Dispatcher(pairing_of(d1={}, d2={}).registry, "t", 4, count(1).__next__, lambda: next(now) / 100)
    dispatcher.handle(Received("d2", report(sequences=1)))
    dispatcher.submit(ours := new_sequence(10, 1), news.append)
    dispatcher.handle(Received("d1", Refused(1, "stuck", 503)))
    dispatcher.handle(Received("d1", replace(report(), needs_restart=needs_restart)))
    dispatcher.handle(Received("d2", Refused(2, "stuck", 503)))
    assert ([attempt.decode for attempt in ours.attempt_records], [each.status for each in news]) == (
        asked,
        answers,
    )
