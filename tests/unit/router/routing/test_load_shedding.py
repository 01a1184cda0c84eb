"""Which sequences a router with a TTFT target refuses. A prompt token takes 1 ms here, and the target is 1 s."""

from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvrelay.protocol.desired_state import NodeStatus
from kvrelay.protocol.events import Received
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.protocol.stats import Speeds, Utilization
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.ranking import Rates
from tests.support.routing import new_sequence, pairing_of, report


class Router:
    def __init__(self, *nodes, target=1.0):
        registry = pairing_of(**{name: {"max_tokens": 10_000} for name in nodes}).registry
        self.time = SimpleNamespace(now=0.0)
        self.dispatcher = Dispatcher(registry, "t", 4, count(1).__next__, lambda: self.time.now, target_ttft=target)
        for name in nodes:
            self.tell(name)
        self.dispatcher.tick()

    def tell(self, node, token_seconds=0.001, **fields):
        self.dispatcher.handle(Received(node, replace(report(), speeds=Speeds(prefill_token=token_seconds), **fields)))

    def submit(self, tokens, **fields):
        """A function that tells the sequence's decode node, or the status of its refusal, or None while it waits."""
        routed, events = new_sequence(tokens, 5, **fields), []
        self.dispatcher.submit(routed, events.append)
        return lambda: events[0].status if events else next((each.decode for each in routed.attempt_records), None)


@pytest.mark.parametrize("nodes", [("d", "p"), ("d",)])
@pytest.mark.parametrize(("queued", "tokens", "outcome"), [(500, 100, "d"), (500, 600, 429), (100, 5000, "d")])
def test_a_prompt_is_refused_if_the_queue_is_what_makes_it_late(nodes, queued, tokens, outcome):
    router = Router(*nodes)
    router.tell(nodes[-1], queued_tokens=queued)
    assert router.submit(tokens)() == outcome


@pytest.mark.parametrize(("decode", "outcome"), [(0.0, "d"), (0.5, 429)])
def test_a_prefill_node_that_still_has_streams_is_judged_by_its_own_speed(decode, outcome):
    router = Router("d", "p")
    router.tell("p", token_seconds=0.003, queued_tokens=300, utilization=Utilization(1 - decode, decode))
    assert router.submit(100)() == outcome


def test_a_prefill_node_is_judged_by_its_own_speed_until_its_kind_has_been_measured():
    router = Router("d", "p")
    router.dispatcher.registry.nodes["p"].ranking.rates = Rates()  # as when a pool has just split
    assert [router.submit(500)() for _ in range(2)] == ["d", 429]


def test_a_routers_own_prompt_counts_without_the_cached_tokens_that_a_report_includes():
    router = Router("d")
    router.submit(600)
    [node] = router.dispatcher.registry.nodes.values()
    node.local_tokens = 10  # as if the rest were cached
    router.tell("d", queued_tokens=600)
    assert router.submit(600)() == "d"


def test_a_burst_is_cut_off_before_any_report_shows_it():
    router = Router("d", "p")
    assert [router.submit(200)() for _ in range(6)] == ["d"] * 4 + [429] * 2


def test_a_batch_is_served_or_shed_as_a_whole():
    router = Router("d", "p")
    assert {router.submit(200, request=1)() for _ in range(6)} == {"d"}
    router.dispatcher.tick()
    assert [router.submit(200, request=request)() for request in (2, 2, 1)] == [429, 429, "d"]


@pytest.mark.parametrize(("target", "fields"), [(None, {}), (1.0, {"priority": 1}), (1.0, {"delivered": [1]})])
def test_nothing_is_shed_without_a_target_nor_what_is_urgent_or_under_way(target, fields):
    router = Router("d", "p", target=target)
    router.tell("p", queued_tokens=10**6)
    router.tell("d", sequences=9, utilization=Utilization(spare_tokens=-1))
    assert router.submit(100, **fields)() == "d"


def test_a_tenant_is_not_shed_for_the_flood_of_another():
    router = Router("d", "p")
    flood, other = (SequenceOptions(200, tenant=name) for name in ("flood", "other"))
    for _ in range(4):
        router.submit(200, options=flood)
    router.dispatcher.tick()
    assert (router.submit(200, options=flood)(), router.submit(200, options=other)()) == (429, "d")


def test_a_sequence_waits_for_room_within_the_itl_target_for_most_of_the_ttft_target():
    router = Router("d1", "d2")
    for node in ("d1", "d2"):
        router.tell(node, sequences=9, utilization=Utilization(spare_tokens=50))
    first, second = router.submit(100), router.submit(100)
    assert (first(), second()) == (None, None)
    router.tell("d2", sequences=9, utilization=Utilization(spare_tokens=150))
    router.dispatcher.tick()
    assert (first(), second()) == ("d2", None)
    router.time.now = 0.8
    router.dispatcher.tick()
    assert second() == 429


def test_the_wait_through_a_pause_does_not_count():
    router = Router("d")
    router.tell("d", status=NodeStatus("paused"))
    outcome = router.submit(100)
    router.time.now = 60
    router.dispatcher.tick()
    router.tell("d")
    assert outcome() == "d"
