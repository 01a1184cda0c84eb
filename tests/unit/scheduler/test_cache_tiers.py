"""The tiers' policy, on a fake device whose copies end when the test says."""

import random

import numpy as np
import pytest

from kvrelay.protocol.events import TaskOutcome
from kvrelay.protocol.pages import digests
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import MovingRate
from kvrelay.scheduler.scheduler import OwnershipSnapshot, audit
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.tier_copies import TierConfig
from tests.support.fakes import PAGE, FakeDevice, answer, make_scheduler

POLICIES = ["write_through", "selective", "write_back"]
FIRST, SECOND = [1] * 25, [2] * 25  # of which a pool of eight pages has room for one


class Node:
    def __init__(self, policy="write_through", pages=8, host_pages=32, storage=None, grows=False, **limits):
        plan = TierConfig(host_pages, policy, None if storage is None else "DISK", grows=grows)
        self.scheduler, self.device = make_scheduler(pages, tiers=plan, **limits), FakeDevice(pages)
        self.host, self.storage = np.full((host_pages, PAGE), -1, np.int32), storage
        self.copies, self.sequences, self.now = self.scheduler.tiers.copies.outbox, [], 0.0
        self.host_memory, self.grown = host_pages, 0  # the pages that the host can give, and has given
        self.told = {"GPU": set(), "CPU_PINNED": set(), "DISK": set()}

    def add(self, prompt, new_tokens=1):
        self.sequences.append(Sequence(1, "", list(prompt), SamplingParams(new_tokens), len(self.sequences)))
        self.scheduler.enqueue(self.sequences[-1])
        return self.sequences[-1]

    def step(self, finish=True):
        scheduler = self.scheduler
        if finish and self.device.steps:
            scheduler.process_result(self.device.finish_step())
        while scheduler.retracted:
            scheduler.enqueue(scheduler.retracted.pop())
        if len(self.device.steps) < 2 and (plan := scheduler.plan(self.now)):
            self.device.steps.append(plan)
        scheduler.tiers.advance(scheduler.waiting, self.now)
        audit(scheduler, OwnershipSnapshot([sequence for sequence in self.sequences if not sequence.ended], [], []))
        while scheduler.pool.changes:
            change = scheduler.pool.changes.pop(0)
            for tier, told in self.told.items():
                if change.kind == "cleared":
                    told.clear()
                elif change.tier == tier:
                    (told.update if change.kind == "stored" else told.difference_update)(digests(change.keys))

    def copy(self, index=0, share=1.0):
        """Beyond `share` of its pages it fails, and leaves rubbish."""
        copy, kv = self.copies.pop(index), self.device.kv
        done = len(copy.digests or copy.host)
        if copy.kind in ("count", "get"):
            done = next((at for at, name in enumerate(copy.digests) if name not in self.storage), done)
        done = int(done * share) if copy.digests or share == 1 else 0
        match copy.kind:
            case "load":
                kv[copy.pages.main] = self.host[copy.host] if done else -7
            case "save":
                self.host[copy.host] = kv[copy.pages.main] if done else -7
            case "get":
                self.host[copy.host] = [
                    self.storage[n] if at < done else [-7] * PAGE for at, n in enumerate(copy.digests)
                ]
            case "put":
                self.storage.update(zip(copy.digests[:done], self.host[copy.host], strict=False))
            case "grow" | "trim":
                self.host[copy.kept :], self.grown = -7, min(self.grown, copy.kept)
                self.grown += 4 * (copy.kind == "grow" and self.grown < self.host_memory)
                done = min(self.grown, self.host_memory)
            case "clear":
                self.storage.clear()
        self.scheduler.finish_copy(TaskOutcome(copy, pages=done), self.now)

    def run(self, prompt=None, new_tokens=1):
        """Returns the prompt's cached tokens."""
        sequence = prompt and self.add(prompt, new_tokens)
        for _ in range(300):
            self.step()
            while self.copies:
                self.copy()
            if all(each.ended for each in self.sequences) and not self.device.steps:
                self.step()
                assert all(
                    s.tokens[s.prompt_length :] == answer(s.tokens[: s.prompt_length], s.sampling)
                    for s in self.sequences
                )
                return sequence and sequence.cached_tokens
        raise AssertionError("it never ends")


@pytest.mark.parametrize(("policy", "hits"), [("write_through", 24), ("selective", 4), ("write_back", 24)])
def test_a_prefix_that_was_used_once_comes_back_unless_the_policy_is_selective(policy, hits):
    node = Node(policy)
    assert [node.run(prompt) for prompt in (FIRST, SECOND, FIRST)] == [0, 0, hits]
    assert [node.run(prompt) for prompt in (FIRST, SECOND, FIRST)][2] == 24


def test_write_back_saves_nothing_while_the_pool_has_room():
    node = Node("write_back", pages=64)
    node.run(FIRST)
    assert (len(node.told["GPU"]), node.told["CPU_PINNED"]) == (6, set())


def test_a_growing_host_cache_takes_memory_only_as_the_pool_fills_and_while_the_host_has_some():
    node, prompts = Node("write_back", pages=32, host_pages=64, grows=True), [[n] * 25 for n in range(12)]
    node.host_memory = 20
    node.run(prompts[0]), node.run(prompts[1])
    assert node.grown == 0
    for prompt in prompts[2:]:
        node.run(prompt)
    assert (node.grown, node.run(prompts[0])) == (20, 0)
    node.host_memory, node.now = 1000, 100
    for prompt in prompts:
        node.run(prompt)
    assert ([node.run(prompt) for prompt in prompts], node.grown) == ([24] * 12, 64)


def test_a_growing_host_cache_that_writes_through_has_room_for_the_first_prompt():
    node = Node("write_through", pages=32, host_pages=64, grows=True)
    node.run(FIRST)
    assert (len(node.told["CPU_PINNED"]), node.scheduler.tiers.host_tokens.used) == (6, 6 * PAGE)
    assert node.scheduler.tiers.host_tokens.total == node.grown * PAGE > 0


@pytest.mark.parametrize("seed", range(6))
def test_a_host_cache_that_shrinks_and_grows_during_copies_changes_no_answer(seed):
    node, rng = Node("write_back", pages=16, host_pages=40, grows=True), random.Random(seed)
    sizes = set()
    for _ in range(60):
        node.host_memory, node.now = rng.choice([0, 8, 20, 40, 40, 40]), node.now + 100
        node.add([rng.randrange(5)] * 25)
        for _ in range(6):
            node.step()
            if node.copies:
                node.copy(rng.randrange(len(node.copies)))
        sizes.add(node.grown)
    node.host_memory, node.now = 0, node.now + 100
    node.run(FIRST), node.run(SECOND)
    assert (len(sizes) > 2, node.grown, node.told["CPU_PINNED"]) == (True, 0, set())


def test_with_write_back_the_host_cache_adds_to_what_the_pool_holds():
    """Eight prompts fill more than either tier."""
    hits = {}
    for policy in ("write_back", "write_through"):
        node, prompts = Node(policy, pages=32, host_pages=36), [[n] * 25 for n in range(8)]
        hits[policy] = [node.run(prompt) for prompt in prompts * 3][-8:]
    assert hits["write_back"] == [24] * 8 != hits["write_through"]


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_paused_conversation_outlasts_later_prompts_that_were_used_once(policy):
    node, others = Node(policy, host_pages=32), [[n] * 25 for n in range(2, 10)]
    node.run(FIRST[:17]), node.run(FIRST)
    for prompt in others:
        node.run(prompt)
    assert (node.run(FIRST), node.run(others[0])) == (24, 0)


def test_others_are_computed_while_a_sequence_waits_for_its_pages():
    node = Node(pages=12)
    node.run(FIRST), node.run([3] * 45)
    loading, other = node.add(FIRST), node.add([4] * 5, 3)
    for _ in range(5):
        node.step()
    assert (loading.finish, other.finish, node.copies[0].kind) == (None, "length", "load")
    node.run()
    assert loading.cached_tokens == 24


def test_a_load_that_is_slower_than_computing_is_skipped_but_not_for_ever():
    node = Node()
    node.run(FIRST), node.run(SECOND)
    node.scheduler.step_times.prefill.add(1000, 1.0)
    node.scheduler.step_times.host.add(1000, 2.0)
    assert [node.run(prompt) for prompt in [FIRST, SECOND] * 8] == [4] * 15 + [24]


def test_a_retracted_sequence_resumes_from_the_host():
    node = Node("selective", pages=12)
    node.add([1] * 20, 28)
    node.run([2] * 20, 28)
    counters = node.scheduler.counters
    assert (counters.retractions, counters.prompt_tokens_computed, counters.host_hit_tokens) == (1, 40, 20)


def test_storage_outlasts_a_node_but_not_a_flush():
    storage = {}
    Node(storage=storage).run(FIRST)
    node = Node(storage=storage)
    assert (node.run(FIRST), node.scheduler.counters.storage_hit_tokens) == (24, 24)
    node.scheduler.flush()
    assert node.run(FIRST) == 0


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_storage_that_has_lost_a_prefix_gets_all_of_it_again(policy):
    storage = {}
    node = Node(policy, storage=storage)
    node.run(FIRST), node.run(SECOND)
    storage.clear()
    node.run(FIRST + [3] * 4), node.run(SECOND)
    assert Node(storage=storage).run(FIRST + [3] * 4) == 28


def test_a_burst_is_fetched_bit_by_bit_and_each_page_once():
    storage, prompts = {}, [[number] * 25 for number in range(20)]
    for prompt in prompts:
        Node(storage=storage).run(prompt)
    node = Node(host_pages=32, storage=storage)
    sequences = [node.add(prompt) for prompt in prompts for _ in range(2)]
    node.step()
    assert [copy.kind for copy in node.copies] == ["count"]
    node.run()
    assert {sequence.cached_tokens for sequence in sequences} == {24}
    assert node.scheduler.counters.storage_hit_tokens == 20 * 24


def test_a_load_is_not_charged_for_its_wait_behind_another():
    rate = MovingRate()
    for ended in (1.0, 2.0, 3.0):
        rate.add_load(1000, 0.0, ended)
    assert rate.time_for(1000) == pytest.approx(1.0)


def test_storage_that_does_not_answer_costs_one_wait():
    node = Node(storage={})
    first = node.add(FIRST)
    node.step(), node.step()
    assert not first.allocation
    node.now += 2
    second = node.add([2] * 5)
    for _ in range(9):
        node.step()
    assert (first.finish, [copy.kind for copy in node.copies].count("count")) == ("length", 1)
    node.run()
    assert second.finish


@pytest.mark.parametrize("seed", range(60))
def test_every_answer_is_right_whatever_the_copies_do(seed):
    rng, storage = random.Random(seed), {}
    node = Node(POLICIES[seed % 3], rng.randint(10, 16), rng.choice([3, 12, 60]), rng.choice([None, storage]))
    for _ in range(600):
        node.now += 0.05
        if rng.random() < 0.08:
            node.add([rng.randrange(4)] * rng.randint(1, 20) + rng.choices([0, 1], k=6), rng.randint(1, 14))
        if rng.random() < 0.004:
            node.scheduler.flush()
        if node.copies and rng.random() < 0.5:
            node.copy(rng.randrange(len(node.copies)), rng.choice([1] * 9 + [0.5]))
        node.step(finish=rng.random() < 0.8)
    node.run()
    assert len(node.told["GPU"]) == node.scheduler.pool.counts().cached
    assert node.told["CPU_PINNED"] == node.scheduler.tiers._host._entries.keys()
