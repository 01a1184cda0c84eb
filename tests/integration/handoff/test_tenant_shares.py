"""How tenants share a pair of nodes. Time is counted in the tokens that the steps compute, so nothing here is timed."""

import random
from collections import Counter
from itertools import count

import pytest

from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Submit
from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions
from tests.support.fake_nodes import SLOTS, FakeNodePair
from tests.support.fakes import VOCAB, answer

STEP_TOKENS = 64
SECONDS_PER_TOKEN = 1e-3


class Tenants:
    """Clients of a pair whose steps last as long as their tokens take. Without `hands_off`, a node does both phases."""

    def __init__(self, hands_off=True, pages=400, **options):
        self.pair = FakeNodePair(pages, pages, step_tokens=STEP_TOKENS, **options)
        self.sent, self._hands_off = {}, hands_off
        self._rooms, self._rng = count(1), random.Random(0)
        self._flood = {}  # each open room's arguments, with which it is sent again once it has finished

    def send(self, tenant, length, new_tokens=1, weight=1.0, priority=0, request=0):
        room, prompt = next(self._rooms), self._rng.choices(range(VOCAB), k=length)
        options = SequenceOptions(length, salt=tenant, tenant=tenant, weight=weight)
        prefill = "prefill" if self._hands_off else None
        self.sent[room] = Submit(
            room, prompt, SamplingParams(new_tokens), prefill, priority, False, options, request=request
        )
        self.pair.decode.inbox.append(Received("router", self.sent[room]))
        return room

    def flood(self, clients, *arguments):
        self._flood |= {self.send(*arguments): arguments for _ in range(clients)}

    def turn(self):
        pair = self.pair
        steps = [node.device.steps[0] for node in (pair.decode, pair.prefill) if node.device.steps]
        pair.now += SECONDS_PER_TOKEN * max([1, *(sum(len(span.tokens) for span in plan) for plan in steps)])
        pair.run(1)
        for node in (pair.decode, pair.prefill) * 4:  # messages and writes take no time, and a second step is launched
            pair.step(node, finish=False)
            while pair.writes:
                pair.land()
        for room in self._flood.keys() & pair.finished.keys():
            self.flood(1, *self._flood.pop(room))

    def run_for(self, seconds):
        end = self.pair.now + seconds
        while self.pair.now < end:
            self.turn()

    def ttft(self, *arguments, **options):
        room, began = self.send(*arguments, **options), self.pair.now
        while not self.pair.tokens[room]:
            assert room not in self.pair.refused and self.pair.now < began + 60
            self.turn()
        return self.pair.now - began

    def prefill_steps(self, turns):
        """The tokens of the steps that the prefill node has in flight, after each turn."""
        for _ in range(turns):
            self.turn()
            yield from (sum(len(span.tokens) for span in plan) for plan in self.pair.prefill.device.steps)

    def finished(self):
        return Counter(self.sent[room].options.tenant for room in self.pair.finished)


@pytest.mark.parametrize("hands_off", [True, False], ids=["split", "colocated"])
@pytest.mark.parametrize(("length", "new_tokens"), [(100, 1), (400, 1), (40, 30)], ids=["prompts", "long", "answers"])
def test_a_flood_at_most_doubles_another_tenants_ttft(hands_off, length, new_tokens):
    tenants = Tenants(hands_off, pages=800)
    alone = tenants.ttft("light", 64)
    tenants.flood(40, "heavy", length, new_tokens)
    tenants.run_for(1)
    for _ in range(3):
        tenants.run_for(1.03)
        assert tenants.ttft("light", 64) <= 2 * alone
    assert tenants.ttft("heavy", 64) > 5 * alone


@pytest.mark.parametrize("hands_off", [True, False], ids=["split", "colocated"])
@pytest.mark.parametrize("length", [8, 200])
@pytest.mark.parametrize("idle_seconds", [0, 300])
def test_a_short_prompt_is_protected_from_a_floods_start_and_after_a_pause(hands_off, length, idle_seconds):
    tenants = Tenants(hands_off, pages=800)
    alone = min(tenants.ttft("light", 8) for _ in range(30))  # so it has used far more than the flood has
    tenants.pair.now += idle_seconds
    tenants.flood(6, "heavy", length)
    for _ in range(5):
        tenants.run_for(0.03)
        assert tenants.ttft("light", 8) <= 2 * alone


@pytest.mark.parametrize(
    ("length", "clients", "idle_seconds", "step"),
    [(16, 40, 0, 16), (1, 40, 0, 2), (100, 40, 0, 64), (16, 40, 601, 64), (16, 2, 0, 64)],
    ids=["short prompts", "the floor", "long prompts", "long idle", "no flood"],
)
def test_a_tenants_steps_are_only_as_short_as_another_needs(length, clients, idle_seconds, step):
    tenants = Tenants(pages=800)
    tenants.ttft("light", length)
    tenants.pair.now += idle_seconds
    tenants.flood(clients, "heavy", 100)
    tenants.run_for(0.2)
    assert max(tenants.prefill_steps(10)) == step


def test_tenants_that_all_flood_get_whole_steps(monkeypatch):
    monkeypatch.setattr("tests.support.fake_nodes.SLOTS", 64)
    tenants = Tenants(pages=800)
    for name in "ab":
        tenants.flood(20, name, 32)
    tenants.run_for(0.2)
    assert set(tenants.prefill_steps(10)) == {STEP_TOKENS}


@pytest.mark.parametrize("hands_off", [True, False], ids=["split", "colocated"])
def test_two_floods_get_prefill_by_their_weights(hands_off, monkeypatch):
    monkeypatch.setattr("tests.support.fake_nodes.SLOTS", 32)  # so that more prompts wait than the steps in flight have
    tenants = Tenants(hands_off)
    tenants.flood(10, "a", 50, 1, 3.0)
    tenants.flood(40, "b", 50, 1, 1.0)
    tenants.run_for(8)
    assert tenants.finished()["a"] / tenants.finished()["b"] == pytest.approx(3, rel=0.25)


def test_two_floods_hold_a_decode_node_by_their_weights():
    tenants = Tenants()
    tenants.flood(40, "b", 4, 300, 1.0)
    tenants.run_for(0.5)
    tenants.flood(10, "a", 4, 300, 3.0)
    tenants.run_for(0.5)
    running = Counter(sequence.options.tenant for sequence in tenants.pair.decode.scheduler.running)
    assert running == {"a": SLOTS * 3 / 4, "b": SLOTS / 4}


def test_a_full_queue_takes_another_tenant_and_refuses_the_flood():
    tenants = Tenants(capacity=12)
    flood = [tenants.send("heavy", 8, 200) for _ in range(30)]
    tenants.ttft("light", 8)
    assert set(tenants.pair.refused) == set(flood[12:])


def test_many_low_priorities_do_not_keep_a_tenants_sequences_from_being_preempted():
    tenants = Tenants()
    for priority in range(SLOTS):
        tenants.send("heavy", 4, 100, priority=-priority)
    tenants.run_for(0.1)
    tenants.ttft("light", 4)
    assert not tenants.finished()["heavy"]


def test_a_tenants_own_requests_take_turns_while_another_tenant_is_there():
    tenants = Tenants()
    tenants.flood(4, "other", 20, 5)
    for _ in range(60):
        tenants.send("team", 20, 5, request=7)
    tenants.ttft("team", 20)
    assert tenants.finished()["team"] < 15


@pytest.mark.parametrize("seed", range(10))
def test_every_tenant_gets_its_answers_whatever_the_pressure(seed):
    rng = random.Random(seed)
    tenants = Tenants(hands_off=seed % 2, pages=rng.choice([20, 60]))
    for _ in range(40):
        name, request = rng.choice("aaabc"), rng.choice([0, 0, 1, 2])
        weight, priority = {"a": 1, "b": 0.001, "c": 1000}[name], 0 if request else rng.choice([0, 0, -1, 1])
        tenants.send(name, rng.randint(1, 40), rng.randint(1, 30), weight, priority, request * 1000 * ord(name))
        tenants.run_for(rng.choice([0, 0, 0.02]))
    while len(tenants.pair.finished) < len(tenants.sent):
        assert tenants.pair.now < 20
        tenants.turn()
    assert tenants.pair.tokens == {room: answer(each.prompt, each.sampling) for room, each in tenants.sent.items()}
    tenants.pair.run()
    tenants.pair.assert_clean()
