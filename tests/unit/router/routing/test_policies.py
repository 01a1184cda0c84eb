from collections import Counter
from typing import get_args

import msgspec
import pytest

from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import Counters, PageCounts, Speeds, TransferHistogram
from kvrelay.router.routing import prefix_index
from kvrelay.router.routing.pairing import Pairing
from kvrelay.router.routing.routed_sequence import FailedPair, RoutedSequence
from kvrelay.settings import PairingPolicy
from tests.support.fakes import PAGE
from tests.support.routing import names, new_sequence, pairing_of, report

PROMPT = list(range(801))


def repeat(**history):
    return RoutedSequence(PROMPT, SamplingParams(1), **history)


def give(pairing, node, tokens, tier="GPU"):
    pairing.registry.index.store(node, tier, repeat().prefixes.hashed(PAGE)[: tokens // PAGE])


def tell(pairing, node, **fields):
    pairing.nodes[node].note(msgspec.structs.replace(pairing.nodes[node].report, **fields))


def measured(rule=None, **nodes):
    """A token takes 0.1 ms to compute, and a hand-off 5 ms."""
    pairing, transfers = pairing_of(**nodes), TransferHistogram()
    for seconds in [0.005, 0.015] * 5:
        transfers.add(seconds)
    for name, node in pairing.nodes.items():
        node.record = msgspec.structs.replace(node.record, local_prefill_below=rule)
        tell(pairing, name, speeds=Speeds(0.01, 1e-4), transfers=transfers, counters=Counters(kv_bytes_received=10**6))
    pairing.tick()
    return pairing


def test_the_deepest_prefix_among_hundreds_of_nodes_is_found_for_each_role():
    pairing = pairing_of(**{f"{role}{n}": {} for role in "dp" for n in range(200)})
    for role in "dp":
        for n in range(200):
            give(pairing, f"{role}{n}", {77: 800, 150: 400}.get(n, 40))
    assert names(pairing.pair(repeat())) == ("d77", "p77")


def test_a_higher_tier_wins_and_any_tier_beats_computing():
    pairing = pairing_of(d={}, p1={}, p2={}, p3={}, p4={})
    for node, tier in (("p2", "DISK"), ("p3", "CPU_PINNED"), ("p4", "GPU")):
        give(pairing, node, 800, tier)
        pair = pairing.pair(repeat())
        assert names(pair) == ("d", node)
        pair.ended()
        pairing.tick(), pairing.tick()


def test_a_burst_with_one_prefix_stays_together_until_its_queue_costs_more_than_a_copy():
    pairing = pairing_of(d={}, p1={}, p2={}, p3={})
    picks = [names(pairing.pair(RoutedSequence(PROMPT[:400] + [n] * 100, SamplingParams(1))))[1] for n in range(90)]
    assert set(picks[:10]) == {"p1"}
    assert min(Counter(picks).values()) > 20 and len(set(picks)) == 3


def test_groups_that_arrive_together_decode_together_while_the_load_stays_even():
    roomy = {name: {"max_tokens": 4000, "slots": 256} for name in ("d1", "d2", "d3", "d4", "p")}
    pairing, homes = measured(rule=0, **roomy), []
    for group in range(24):
        members = (RoutedSequence([group] * 2000, SamplingParams(1)) for _ in range(8))
        homes.append(Counter(names(pairing.pair(member))[0] for member in members))
    assert [len(each) for each in homes[8:]] == [1] * 16
    assert max(sum(homes, Counter()).values()) <= 48 + 8


def test_cached_tokens_are_no_load_even_when_the_node_reports_them_as_queued():
    pairing = pairing_of(d={}, p1={}, p2={})
    give(pairing, "p1", 800)
    pairing.pair(repeat())
    tell(pairing, "p1", queued_tokens=801)
    assert pairing.nodes["p1"].load == 1


def test_no_cache_draws_a_sequence_to_a_node_that_has_failed_or_declined_it_or_is_full():
    for history, sequences in (({"failures": [FailedPair("d1", None)]}, 0), ({"declined": {"d1": 429}}, 0), ({}, 1000)):
        pairing = pairing_of(d1={}, d2={})
        give(pairing, "d1", 800)
        pairing.nodes["d1"].note(report(sequences))
        assert names(pairing.pair(repeat(**history)))[0] == "d2"


def test_a_decode_node_with_free_pages_beats_one_with_fewer_sequences():
    pairing = pairing_of(d1={}, d2={}, p={})
    tell(pairing, "d1", sequences=1, pages=PageCounts(250, 5, 5, 240, 0))
    tell(pairing, "d2", sequences=5, pages=PageCounts(250, 100, 110, 40, 0))
    assert names(pairing.pair(new_sequence(800, 1)))[0] == "d2"


def test_nothing_is_prefilled_locally_until_a_handoff_has_been_measured():
    assert pairing_of(d={}, p={}).pair(new_sequence(5, 1)).local_below == 0


@pytest.mark.parametrize("others", [{}, {"p2": {}}])
@pytest.mark.parametrize(
    ("tokens", "queued", "streams", "is_local"),
    [(20, 0, 0, True), (900, 0, 0, False), (20, 0, 30, False), (900, 5000, 0, True), (900, 5000, 30, False)],
)
def test_a_local_prefill_must_save_more_than_it_costs_the_streams(others, tokens, queued, streams, is_local):
    pairing = measured(d={}, p1={}, **others)
    for name in pairing.nodes:
        tell(pairing, name, sequences=streams, queued_tokens=queued * (name != "d"))
    pair = pairing.pair(new_sequence(tokens, 1))
    assert (tokens < pair.local_below, pair.decode.local_tokens, pair.prefill.own_load) == (
        (True, tokens, 0) if is_local else (False, 0, tokens)
    )
    pair.ended()
    assert (pair.decode.local_tokens, pair.prefill.own_load, pair.prefill.own_prompt_tokens) == (0, 0, 0)


@pytest.mark.parametrize("slow_handoffs", [1, 10])
def test_a_slow_start_does_not_keep_long_prompts_on_the_decode_node(slow_handoffs):
    pairing, transfers = measured(d={}, p={}), TransferHistogram()
    for seconds in [2.0] * slow_handoffs + [0.001] * (slow_handoffs // 5):
        transfers.add(seconds)
    tell(pairing, "d", transfers=transfers, counters=Counters(kv_bytes_received=10), speeds=Speeds(0.01, 1e-6))
    pairing.tick()
    assert pairing.pair(new_sequence(900, 1)).local_below < 30


def fetching(seconds_a_token, **nodes):
    """The decode node has 700 tokens of the prompt."""
    pairing = measured(d={}, **nodes)
    for name in pairing.nodes:
        tell(pairing, name, fetches=True, speeds=Speeds(0.01, 1e-4, fetched_token=seconds_a_token))
    pairing.tick()
    give(pairing, "d", 700)
    return pairing


@pytest.mark.parametrize(("fetched_token", "is_local"), [(3e-5, False), (3e-4, True)], ids=["fast", "slow"])
def test_a_turn_is_fetched_or_computed_on_its_decode_node_whichever_is_cheaper(fetched_token, is_local):
    pairing = fetching(fetched_token, p={})
    tell(pairing, "d", sequences=5)
    pair = pairing.pair(repeat())
    assert (pair.decode.local_tokens, pair.prefill.own_load) == ((101, 0) if is_local else (0, 101))


@pytest.mark.parametrize(("fetches", "expected"), [(True, "p2"), (False, "p1")])
def test_an_idle_prefill_node_that_can_fetch_the_prefix_beats_a_busy_one_that_has_it(fetches, expected):
    pairing = fetching(1e-5, p1={}, p2={})
    give(pairing, "p1", 700)
    tell(pairing, "p1", queued_tokens=1000)
    tell(pairing, "p2", fetches=fetches)
    assert names(pairing.pair(repeat()))[1] == expected


def test_a_fixed_rule_is_expected_to_hold_whatever_the_costs():
    pairing = measured(rule=0, d={}, p={})
    assert pairing.pair(new_sequence(5, 1)).prefill.own_load == 5


@pytest.mark.parametrize(("policy", "nodes"), [("cost", ["d", "p"]), ("round_robin", ["d", "p1", "p2"])])
def test_a_prompt_is_not_hashed_where_that_cannot_change_the_choice(monkeypatch, policy, nodes):
    monkeypatch.delattr(prefix_index, "chain_of")
    pairing = Pairing(pairing_of(**{name: {} for name in nodes}).registry, "t", policy)
    assert pairing.pair(repeat()).prefill and not pairing.page_sizes()


def picks_of(policy):
    """p0 has the prompt, and a queue."""
    usual = pairing_of(d={}, p0={}, p1={}, p2={})
    give(usual, "p0", 800)
    tell(usual, "p0", queued_tokens=10**6)
    pairing = Pairing(usual.registry, "t", policy)
    return [names(pairing.pair(repeat()))[1] for _ in range(300)]


def test_the_other_policies_do_as_they_are_named():
    assert picks_of("round_robin") == ["p0", "p1", "p2"] * 100
    assert picks_of("random") != picks_of("round_robin") and 70 < picks_of("random").count("p0") < 130
    assert set(picks_of("power_of_two")) == {"p1", "p2"}


@pytest.mark.parametrize("policy", get_args(PairingPolicy))
def test_under_every_policy_a_node_that_is_full_or_late_comes_last(policy):
    usual = pairing_of(d1={}, d2={}, p1={}, p2={})
    usual.nodes["p1"].missed_probes = 2
    tell(usual, "p1", queued_tokens=0)
    tell(usual, "d1", sequences=1000)
    pairing = Pairing(usual.registry, "t", policy)
    assert {names(pairing.pair(repeat())) for _ in range(20)} == {("d2", "p2")}
