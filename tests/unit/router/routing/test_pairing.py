import random
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvrelay.protocol.desired_state import NodeStatus, WeightsVersion
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import OPTIONS_REVISION, LogitsProcessorParams, OutputOptions, SequenceOptions
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.routing.routed_sequence import FailedPair
from tests.support.fakes import record
from tests.support.routing import names, new_sequence, pairing_of, report


def test_a_burst_is_spread_over_all_nodes_and_the_load_returns_to_zero():
    pairing = pairing_of(d1={}, d2={}, p1={}, p2={})
    pairs = [pairing.pair(new_sequence(100, 10)) for _ in range(20)]
    assert Counter(name for pair in pairs for name in names(pair)) == {"d1": 10, "d2": 10, "p1": 10, "p2": 10}

    pairs[0].prefilled()
    for pair in pairs:
        pair.ended()
    assert [node.own_load for node in pairing.nodes.values()] == [0, 0, 0, 0]


def test_prefill_load_is_tokens_and_decode_load_is_sequences():
    pairing = pairing_of(d1={}, d2={}, p1={}, p2={})
    picks = [names(pairing.pair(new_sequence(tokens, 1))) for tokens in (900, 10, 10, 10)]
    assert picks == [("d1", "p1"), ("d2", "p2"), ("d1", "p2"), ("d2", "p2")]


def test_other_routers_load_counts_and_our_own_is_not_counted_twice():
    pairing = pairing_of(d1={}, d2={})
    pairing.pair(new_sequence(1, 1))
    pairing.nodes["d1"].note(report(sequences=1))
    pairing.nodes["d2"].note(report(sequences=2))
    assert [names(pairing.pair(new_sequence(1, 1)))[0] for _ in range(2)] == ["d1", "d2"]


@pytest.mark.parametrize("unlike", [{"model": "x"}, {"kv_dtype": "float16"}, {"page_size": 8}, {"max_tokens": 100}])
def test_a_prefill_node_that_is_unlike_or_too_small_is_not_paired(unlike):
    assert names(pairing_of(d={}, p=unlike).pair(new_sequence(100, 1))) == ("d", None)


def test_nodes_pair_only_while_their_kv_scales_are_equal():
    pairing = pairing_of(d={}, p={})
    for name, partner in (("d", None), ("p", "p")):
        pairing.nodes[name].note(replace(report(), status=NodeStatus(kv_scales="scaled")))
        assert names(pairing.pair(new_sequence(100, 1))) == ("d", partner)


def test_a_long_sequence_goes_where_it_fits():
    pairing = pairing_of(d1={"max_tokens": 100}, d2={"max_tokens": 200})
    assert (pairing.decode_nodes().max_tokens, {names(pairing.pair(new_sequence(90, 11)))[0] for _ in range(3)}) == (
        200,
        {"d2"},
    )


def fall_silent(registry, name):
    while not registry.nodes[name].lost:
        for other in registry.nodes.keys() - {name}:
            registry.heard(registry.nodes[other])
        registry.probe()


@pytest.mark.parametrize(
    "leave", [fall_silent, lambda registry, name: registry.nodes[name].note(report(draining=True))]
)
def test_a_node_that_is_silent_or_draining_gets_nothing(leave):
    pairing = pairing_of(d={}, p={})
    leave(pairing.registry, "p")
    assert names(pairing.pair(new_sequence(1, 1))) == ("d", None)
    leave(pairing.registry, "d")
    with pytest.raises(RequestError, match="no decode node") as refusal:
        pairing.pair(new_sequence(1, 1))
    assert refusal.value.status == 503


@pytest.mark.parametrize(
    ("failures", "picks"),
    [
        ([("d1", None), ("d2", "p2")], {("d2", "p1")}),
        ([("d1", "p1")], {("d1", "p2"), ("d2", "p2")}),
        ([("d1", "p1"), ("d1", "p2"), ("d2", "p2")], {("d2", "p1")}),
        ([(d, p) for d in ("d1", "d2") for p in ("p1", "p2")], {("d1", None), ("d2", None)}),
    ],
)
def test_a_retry_takes_another_pair_and_at_last_none(failures, picks):
    pairing = pairing_of(d1={}, d2={}, p1={}, p2={})
    assert {
        names(pairing.pair(new_sequence(1, 1, failures=[FailedPair(*each) for each in failures]))) for _ in range(4)
    } == picks


def test_the_only_decode_node_is_tried_again_unless_it_has_declined():
    pairing = pairing_of(d={})
    assert names(pairing.pair(new_sequence(1, 1, failures=[FailedPair("d", None)]))) == ("d", None)
    for status in (429, 503):
        with pytest.raises(RequestError) as refusal:
            pairing.pair(new_sequence(1, 1, declined={"d": status}))
        assert refusal.value.status == status


def test_an_answer_that_has_begun_stays_with_its_model():
    pairing = pairing_of(d1={"model": "x"}, d2={}, p1={"model": "x"}, p2={})
    begun = new_sequence(1, 5, delivered=[7], fingerprint=pairing.nodes["d2"].record.fingerprint)
    assert {names(pairing.pair(begun)) for _ in range(3)} == {("d2", "p2")}


def test_an_answer_stays_with_its_weights_and_waits_only_for_nodes_that_will_be_back():
    pairing, old, new = pairing_of(d1={}, d2={}, p1={}, p2={}), WeightsVersion("old"), WeightsVersion("new")

    def stand(**statuses):
        for name, status in statuses.items():
            pairing.nodes[name].note(replace(report(), status=status))

    stand(
        d1=NodeStatus(weights=new),
        p1=NodeStatus(weights=new),
        d2=NodeStatus("updating", old, is_finishing=True),
        p2=NodeStatus(weights=old),
    )
    begun = new_sequence(1, 5, delivered=[7], weights=old)
    assert [names(pairing.pair(each)) for each in (new_sequence(1, 5), begun)] == [("d1", "p1"), ("d2", "p2")]
    stand(d2=NodeStatus("updating", old))  # it may be about to end its incarnation, which would cost an attempt
    assert pairing.pair(begun) is None
    stand(d1=NodeStatus("paused", new), d2=NodeStatus("out_of_service", None))
    assert pairing.pair(new_sequence(1, 5)) is None
    with pytest.raises(RequestError, match="the weights that began the answer"):
        pairing.pair(begun)


def test_whatever_happens_to_nodes_they_stay_ranked_as_if_sorted_afresh():
    rng, pairs = random.Random(0), []
    pairing = pairing_of(d={}, **{f"d{n}": {"max_tokens": 1000 + n} for n in range(12)})
    registry = pairing.registry
    for _ in range(3000):
        node = rng.choice(list(registry.nodes.values()))
        match rng.randrange(8):
            case 0:
                registry.probe()
            case 1:
                registry.lose(node, "is lost")
            case 2:
                node.note(report(sequences=rng.randrange(5), draining=node.name != "d" and rng.random() < 0.2))
            case 3 if pairs:
                pairs.pop(rng.randrange(len(pairs))).ended()
            case 4:
                pairs.append(pairing.pair(new_sequence(1, 1)))
            case _:
                registry.heard(node)
        registry.heard(registry.nodes["d"])
        nodes = [node for node in registry.nodes.values() if node.expected]
        nodes.sort(key=lambda node: (node.is_late, node.own_load + node.other_load, node.last_turn, node.name))
        ranking = pairing.decode_nodes()
        assert (list(ranking), ranking.capacity) == (nodes, 1000 * len(nodes))
        assert ranking.max_tokens == max(node.record.max_tokens for node in nodes)


def test_a_router_that_starts_compares_all_nodes_weights_once_and_names_the_odd_one(monkeypatch, caplog):
    registry, looks = NodeRegistry(SimpleNamespace(dial=id, send=lambda *_: None)), count()
    registry.follow({f"d{n}": record(f"d{n}", "decode") for n in range(100)})
    answering = NodeRegistry.answering.fget
    monkeypatch.setattr(NodeRegistry, "answering", property(lambda self: [next(looks), answering(self)][1]))
    for name, node in registry.nodes.items():
        registry.note(
            node, replace(report(), status=NodeStatus(weights=WeightsVersion("odd" if name == "d0" else "usual")))
        )
    registry.probe()
    assert next(looks) == 1 and [message.split()[0] for message in caplog.messages] == ["'d0'"]


def test_pairing_looks_at_no_more_nodes_when_there_are_many(monkeypatch):
    pairings = [pairing_of(**{f"{role}{n}": {} for role in "dp" for n in range(each)}) for each in (10, 200)]
    looks, expected = Counter(), NodeView.expected.fget
    for pairing in pairings:
        monkeypatch.setattr(NodeView, "expected", property(lambda node, p=pairing: looks.update([p]) or expected(node)))
        pairing.pair(new_sequence(10, 1)).ended()
    assert looks[pairings[0]] == looks[pairings[1]] > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"logits_params": LogitsProcessorParams(bad_words=[[1]])},
        {"logits_params": LogitsProcessorParams(allowed_mask=b"\1")},
        {"outputs": OutputOptions(prompt_from=1, ranks=True)},
    ],
)
def test_a_sequence_goes_only_to_nodes_whose_release_knows_its_options(fields):
    pairing = pairing_of(d1={}, d2={}, p1={}, p2={})

    def pairs(**options):
        return {names(pairing.pair(new_sequence(900, 1, options=SequenceOptions(900, **options)))) for _ in range(4)}

    with pytest.raises(RequestError, match="knows all of the request's options"):
        pairs(**fields)
    for upgraded, expected in ("d2", ("d2", None)), ("p2", ("d2", "p2")):
        pairing.nodes[upgraded].note(replace(report(), revision=OPTIONS_REVISION))
        assert pairs(**fields) == {expected}
    assert "d1" in {decode for decode, _ in pairs(logits_params=LogitsProcessorParams(bias={1: 1.0}))}
