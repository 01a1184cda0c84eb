"""The choice of a layout, and what routers do when a pool's nodes come and go."""

from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import AssignRole, RefusalStatus
from kvrelay.protocol.stats import Speeds, Utilization
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.role_balancer import Demand, RoleCounts, _demand, _History
from kvrelay.router.routing.roster import NodeRegistry
from tests.support.fakes import record
from tests.support.routing import names, new_sequence, report


@pytest.mark.parametrize(
    ("demand", "nodes", "layout"),
    [
        (Demand(0.5, 0.5), 1, RoleCounts(0, 1, 0)),
        (Demand(1, 1), 2, RoleCounts(1, 0, 1)),
        (Demand(0.1, 1.5), 2, RoleCounts(0, 2, 0)),  # a prefill node would be mostly idle
        (Demand(1.4, 1.4), 3, RoleCounts(1, 1, 1)),
        (Demand(9, 7), 16, RoleCounts(9, 0, 7)),
        (Demand(9, 7), 64, RoleCounts(36, 0, 28)),
    ],
)
def test_the_layout_with_the_least_pressure_is_chosen(demand, nodes, layout):
    assert demand.best_layout(nodes) == layout


@pytest.mark.parametrize(
    ("new", "prefill"),
    [(RoleCounts(4, 0, 6), 4), (RoleCounts(2, 1, 7), 3), (RoleCounts(1, 0, 9), 3), (RoleCounts(0, 10, 0), 3)],
)
def test_only_nodes_that_turn_to_prefill_add_their_conversations_to_the_demand(new, prefill):
    assert Demand(3, 5, turns=1).after_change(RoleCounts(2, 0, 8), new) == Demand(prefill, 5, turns=1)


def test_a_long_average_does_not_choose_a_layout_that_the_present_demand_gains_nothing_by():
    """The long average has too little decode demand, as the cluster has only just filled up."""
    history, shared = _History([Demand(1.7, 12.6), Demand(1.5, 11.3), Demand(1.6, 6.4)], 60), RoleCounts(0, 16, 0)
    assert history.better_layout(shared, unchanged_seconds=60) is None


@pytest.mark.parametrize(("unchanged_seconds", "layout"), [(20, None), (45, RoleCounts(9, 1, 6))])
def test_a_small_gain_is_taken_only_once_the_layout_has_stood_for_the_longest_window(unchanged_seconds, layout):
    assert _History([Demand(5.5, 4.1)] * 3, 60).better_layout(RoleCounts(8, 1, 7), unchanged_seconds) == layout


@pytest.mark.parametrize(
    ("old", "held", "gains"),
    [(RoleCounts(3, 0, 13), 0, True), (RoleCounts(3, 0, 13), 3, False), (RoleCounts(0, 16, 0), 3, True)],
)
def test_a_split_gives_up_no_decode_node_that_held_sequences_would_need(old, held, gains):
    assert Demand(3.3, 11, held=held).gains_by_change(old, RoleCounts(4, 0, 12), 0.02) == gains


def pool_of(**roles):
    sent = []
    registry = NodeRegistry(SimpleNamespace(dial=id, hang_up=id, send=lambda *message: sent.append(message)))
    registry.follow({name: replace(record(name, "decode"), prefills_for_peers=True) for name in roles})
    dispatcher = Dispatcher(registry, "t", 4, count(1).__next__)
    for name, role in roles.items():
        assign(dispatcher, name, role, 1)
    return dispatcher, sent


def assign(dispatcher, node, role, number):
    dispatcher.handle(Received(node, replace(report(), assignment=AssignRole(role, number))))


def test_work_under_way_is_counted_in_its_own_unit_across_a_change():
    dispatcher, _ = pool_of(a="decode", b="prefill")
    first = dispatcher.pairing.pair(new_sequence(100, 1))
    assign(dispatcher, "b", "decode", 2)
    assign(dispatcher, "a", "prefill", 2)
    second = dispatcher.pairing.pair(new_sequence(30, 1))
    a, b = dispatcher.registry.nodes.values()
    assert (names(first), names(second), a.load, b.load) == (("a", "b"), ("b", "a"), 30, 1)
    first.ended()
    second.ended()
    assert (a.own_sequences, a.own_tokens, b.own_sequences, b.own_tokens) == (0, 0, 0, 0)


@pytest.mark.parametrize(("share", "demand"), [(1.0, 3.0), (0.25, 0.75)])
def test_a_prefill_nodes_queue_counts_without_the_time_that_its_last_streams_take(share, demand):
    """The queue takes 20 s at the speed that the node has beside its streams."""
    dispatcher, _ = pool_of(a="decode", b="prefill")
    node = dispatcher.registry.nodes["b"]
    node.note(replace(node.report, queued_tokens=20_000, speeds=Speeds(0, 0.001), utilization=Utilization(share)))
    node.ranking.measure()
    assert _demand([node], held_share=0).prefill == demand


def test_a_shared_node_computes_its_own_prompts():
    dispatcher, _ = pool_of(a="shared", b="prefill")
    assert names(dispatcher.pairing.pair(new_sequence(100, 1))) == ("a", None)


@pytest.mark.parametrize("declined", [{"a": 503}, {"a": 503, "b": RefusalStatus.QUARANTINED}])
def test_a_prefill_node_decodes_what_every_other_node_has_declined(declined):
    dispatcher, _ = pool_of(a="decode", b="prefill")
    assert names(dispatcher.pairing.pair(new_sequence(100, 1, declined=declined))) == ("b", None)


def test_a_prefill_node_takes_over_at_once_from_the_last_node_that_decoded():
    dispatcher, sent = pool_of(a="decode", b="prefill")
    dispatcher.submit(routed := new_sequence(100, 1), print)
    dispatcher.handle(Disconnected("a"))
    assert [(each.decode, each.prefill) for each in routed.attempt_records] == [("a", "b"), ("b", None)]
    dispatcher.tick()
    assert ("b", AssignRole("shared", 2)) in sent
