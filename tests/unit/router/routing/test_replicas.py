"""Routing among the replicas of data-parallel nodes, which fail and restart together."""

from itertools import count

import pytest
from msgspec.structs import replace

from kvrelay.protocol.directory import Replica
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Drain, Refused
from kvrelay.router.routing.dispatcher import Dispatcher
from tests.support.routing import new_sequence, pairing_of, report


def dispatcher_of(**replicas):
    """Node `dA` has the replicas `dA0`, `dA1` and so on. Those of each later node are busier."""
    places = {f"{node}{rank}": Replica(node, rank) for node, size in replicas.items() for rank in range(size)}
    registry = pairing_of(**{name: {} for name in places}).registry
    for name, node in registry.nodes.items():
        node.record, load = replace(node.record, replica=places[name]), [*replicas].index(places[name].node)
        node.note(report(sequences=10 * load, queued_tokens=10_000 * load))
    return Dispatcher(registry, "t", 4, count(1).__next__)


def test_a_sequence_leaves_a_dying_node_before_its_other_replicas_are_known_to_have_gone():
    dispatcher, events = dispatcher_of(dA=8, dB=1), []
    dispatcher.submit(sequence := new_sequence(10, 1), events.append)
    while not events and (replica := sequence.attempt_records[-1].decode) != "dB0":
        dispatcher.handle(Disconnected(replica))
    assert (events, [attempt.decode[:2] for attempt in sequence.attempt_records]) == ([], ["dA", "dB"])


def test_a_failed_hand_off_is_tried_again_from_another_node():
    dispatcher = dispatcher_of(dA=1, pA=8, pB=1)
    dispatcher.submit(sequence := new_sequence(100, 1), print)
    dispatcher.handle(Received("dA0", Refused(1, "the prefill node has gone", 502)))
    assert [attempt.prefill[:2] for attempt in sequence.attempt_records] == ["pA", "pB"]


@pytest.mark.parametrize(
    ("nodes", "sequences", "is_restarted"), [({"dA": 2}, 1, False), ({"dA": 2}, 0, True), ({"dA": 2, "dB": 2}, 1, True)]
)
def test_the_only_node_restarts_once_all_its_replicas_are_idle(nodes, sequences, is_restarted):
    dispatcher, sent = dispatcher_of(**nodes), []
    dispatcher.registry.wire.send = lambda *message: sent.append(message)
    for _ in range(20):
        for name in dispatcher.registry.nodes:
            own = report(sequences=sequences * (name == "dA1"))
            dispatcher.handle(Received(name, replace(own, needs_restart=name == "dA0")))
        dispatcher.tick()
    assert (("dA0", Drain(only_if_needed=True)) in sent) == is_restarted
