"""The reconcilers of a data-parallel node's replicas, whose statuses and desired states arrive late."""

from collections import deque
from itertools import permutations
from random import Random

import pytest

from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.control.replicas import Replicas
from kvrelay.protocol.commands import WeightWriteResult
from kvrelay.protocol.desired_state import DesiredState, WeightsOverride, WeightsVersion

COUNT, OLD = 3, WeightsVersion("old", path="old")


def desired(version):
    weights = WeightsVersion(f"new{version}", f"new{version}", f"new{version}")
    return DesiredState(version=version).with_replacements([WeightsOverride(weights, "model", "", frozenset())])


class Node:
    def __init__(self, seed, fails=None):
        self.dice, self.fails = Random(seed), fails
        self.replicas = [NodeReconciler("model", OLD, "", Replicas(rank, COUNT, OLD.digest)) for rank in range(COUNT)]
        self.links = {pair: deque() for pair in permutations(range(COUNT), 2)}
        self.working, self.writing, self.served = set(), set(), set()

    def step(self, desired_state):
        """One replica does one thing at random, and then sends its status."""
        own, action = self.replicas[rank := self.dice.randrange(COUNT)], self.dice.randrange(6)
        if action == 0:
            own.follow(desired_state)
        elif action == 1 and own.state == "ready":
            self.working.add(rank)
        elif action == 2:
            self.working.discard(rank)
        elif action == 3 and rank in self.writing:
            self.writing.remove(rank)
            own.finish_weight_write(WeightWriteResult("no" if rank == self.fails else None, True, True))
        elif action == 4:
            link = self.links[sender := self.dice.choice([n for n in range(COUNT) if n != rank]), rank]
            for _ in range(self.dice.randint(0, len(link))):
                own.hear_replica(sender, link.popleft())
        if rank not in self.working:
            own.replicas.note_idle()
            if own.next_change():
                self.writing.add(rank)
        for other in own.replicas.others:
            self.links[rank, other].append(own.replicas.own)
        if self.working:
            [digest] = {each.digest for each in self.replicas}
            assert not self.writing
            self.served.add(digest)


@pytest.mark.parametrize("seed", range(10))
def test_no_replica_has_work_while_any_is_written_or_has_other_weights(seed):
    node = Node(seed)
    for version, steps in enumerate([60, node.dice.randrange(100), 800], 1):
        for _ in range(steps):
            node.step(desired(version))
    assert "new3" in node.served


def test_a_replica_that_fails_to_load_takes_its_whole_node_out_of_service():
    node = Node(0, fails=1)
    for _ in range(800):
        node.step(desired(1))
    assert [each.state for each in node.replicas] == ["out_of_service"] * COUNT
    assert node.replicas[0].status(True, True).failure == "another replica of its node lacks these weights"


def exchange_statuses(replicas):
    for _ in range(2):  # the second round carries the answers to the first
        for sender, receiver in permutations(replicas, 2):
            sender.replicas.note_idle()
            receiver.hear_replica(sender.replicas.rank, sender.replicas.own)


def change_memory(replica):
    """What a step loop does. Returns the tags of the change, which is a collective, or None if none is begun."""
    if replica.needs_another_incarnation:
        replica.begin_incarnation()
    change = replica.next_change()
    return change and change.released


def test_a_release_that_one_replica_has_begun_is_joined_even_if_it_is_no_longer_wanted():
    replicas, tags = Node(0).replicas, frozenset(["kv_cache"])
    for each in replicas:
        each.follow(DesiredState(version=1, released=tags))
    exchange_statuses(replicas)
    assert change_memory(replicas[0]) == tags
    for each in replicas:
        each.follow(DesiredState(version=2))
    for expected, starting in (tags, replicas[1:]), (frozenset(), replicas):
        exchange_statuses(replicas)
        assert [change_memory(each) for each in starting] == [expected] * len(starting)
        for each in replicas:
            each.finish_memory_change(None)
    assert [change_memory(each) for each in replicas] == [None] * COUNT
    exchange_statuses(replicas)
    assert [each.state for each in replicas] == ["ready"] * COUNT


def test_a_failed_change_of_memory_that_one_replica_tries_again_is_tried_by_all():
    replicas, tags = Node(0).replicas, frozenset(["weights"])
    for each in replicas:
        each.follow(DesiredState(version=1, released=tags))
    exchange_statuses(replicas)
    assert [change_memory(each) for each in replicas] == [tags] * COUNT
    replicas[0].finish_memory_change("no room")
    for each in replicas:  # only the first replica has failed before this, so only it sees a reason to try again
        each.follow(DesiredState(version=2))
    exchange_statuses(replicas)
    for each in replicas[1:]:
        each.finish_memory_change("no room")
    exchange_statuses(replicas)
    assert change_memory(replicas[0]) == frozenset()
    exchange_statuses(replicas)
    assert [change_memory(each) for each in replicas[1:]] == [frozenset()] * (COUNT - 1)
