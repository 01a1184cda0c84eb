import math

import pytest
from msgspec.structs import replace

from kvrelay.protocol import envelopes
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Abort, NodeReport, Probe
from kvrelay.protocol.stats import Counters, PageCounts, TransferHistogram


def test_a_lost_message_is_told_once_at_each_end_and_cannot_arrive_late():
    here, there = Envelopes("here"), Envelopes("there")
    first, late, third = (here.wrap("there", Abort(room)) for room in (1, 2, 3))
    assert there.open("here", first) == [Received("here", Abort(1))]
    assert there.open("here", third) == [Disconnected("here"), Received("here", Abort(3))]
    assert there.open("here", late) == there.open("here", third) == []

    assert here.open("there", there.wrap("here", Probe())) == [Disconnected("there"), Received("there", Probe())]
    assert here.open("there", there.wrap("here", Probe())) == [Received("there", Probe())]
    assert there.open("here", here.wrap("there", Probe())) == [Received("here", Probe())]


def test_only_the_peer_that_has_been_silent_longest_is_forgotten(monkeypatch):
    monkeypatch.setattr(envelopes, "MAX_PEERS", 2)
    node, senders = Envelopes("node"), {name: Envelopes(name) for name in "abc"}
    heard = [len(node.open(name, senders[name].wrap("node", Probe()))) for name in "abacab"]
    assert heard == [1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0])
def test_a_report_whose_figures_are_no_amounts_is_dropped(value):
    sound = NodeReport(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters())
    reports = [
        sound,
        replace(sound, transfers=TransferHistogram(seconds=value)),
        replace(sound, tokens_per_second=value),
    ]
    opened = [Envelopes("us").open("peer", Envelopes("peer").wrap("us", each)) for each in reports]
    assert opened == [[Received("peer", sound)], [], []]
