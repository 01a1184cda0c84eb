"""Whatever routers do, and however writes end, a node serves only weights that are whole and rightly named."""

from random import Random

import pytest
from msgspec.structs import replace

from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.protocol.commands import (
    EndUpdate,
    LoadWeights,
    ReceiveWeights,
    SetReleasedMemory,
    UploadedTensors,
    WeightWriteResult,
)
from kvrelay.protocol.desired_state import DesiredState, NodeLock, WeightsOverride, WeightsVersion

FIRST = WeightsVersion("first", path="/first")


class Node:
    """A model of two tensors. A version has the tensors that were sent for it, and the others of its base."""

    def __init__(self, rng):
        self.rng, self.reconciler, self.now, self.desired_state = rng, NodeReconciler("m", FIRST), 0.0, DesiredState()
        self.tensors, self.versions = ["first"] * 2, {"first": ["first"] * 2, "disk": ["disk"] * 2}
        self.lock_id, self.written = None, set()

    def wish(self, **changes):
        self.desired_state = replace(self.desired_state, version=self.desired_state.version + 1, model="m", **changes)
        self.reconciler.follow(self.desired_state)

    def write(self, digest, which, has_backup=False):
        """It may fail at any point."""
        self.backup = [*self.tensors] if has_backup else None
        done = which[: self.rng.choice([0, 1, 2, 2, 2])]
        for index in done:
            self.tensors[index] = digest
        self.written = self.written | {*done} if digest == self.lock_id else {*done}
        self.lock_id = digest
        self.reconciler.finish_weight_write(
            WeightWriteResult(None if done == which else "it broke", bool(done), len(self.written) == 2, has_backup)
        )

    def work(self):
        if self.reconciler.needs_another_incarnation:
            self.reconciler.begin_incarnation()
        match self.reconciler.next_change():
            case LoadWeights(weights):
                self.write(weights.digest, [0, 1])
            case EndUpdate(old):
                assert self.backup
                self.tensors, self.backup = self.backup if old else self.tensors, None
                self.reconciler.finish_weight_write(WeightWriteResult(None, bool(old), False))
            case SetReleasedMemory():
                self.reconciler.finish_memory_change(self.rng.choice([None, None, "no memory"]))

    def update(self, lock_id):
        base, which = (self.desired_state.weights or FIRST).digest, self.rng.choice([[0], [1], [0, 1]])
        self.versions[lock_id] = [lock_id if n in which else old for n, old in enumerate(self.versions[base])]
        self.reconciler.grant_lock(NodeLock(lock_id, 10, blocks_admission=True), self.now)
        if not self.reconciler.weights_are_released and not self.reconciler.accept(
            ReceiveWeights(UploadedTensors(0), lock_id, lock_id, base, None, 1), True
        ):
            self.write(lock_id, which, has_backup=self.rng.random() < 0.5)
        if self.rng.random() < 0.7:
            self.wish(weights=WeightsVersion(lock_id))
        if self.rng.random() < 0.7:
            self.reconciler.grant_lock(NodeLock(lock_id, 0), self.now)


@pytest.mark.parametrize("seed", range(20))
def test_a_node_serves_only_whole_versions_and_unlocked_only_the_desired_one(seed):
    node, states = Node(rng := Random(seed)), set()
    for number in range(400):
        match rng.randrange(10):
            case 0:
                node.update(f"ticket {number}")
            case 1:
                node.wish(weights=WeightsVersion("disk", path="/disk"))
            case 2:
                node.wish(released=frozenset(rng.choice([[], [], [], ["weights"], ["kv_cache"]])))
            case 3:
                node.now += 11
                node.reconciler.expire_lock(node.now)
            case _:
                node.work()
        status = node.reconciler.status(True, True)
        states.add(status.state)
        if not node.reconciler.rejection_reason(True):
            assert (node.tensors, status.released) == (node.versions[status.weights.digest], frozenset())
            assert status.lock or status.weights == (node.desired_state.weights or FIRST)
        if status.state == "out_of_service":
            assert status.failure
    assert states == {"ready", "updating", "released", "out_of_service"}


def test_a_second_lock_waits_until_the_first_is_released_or_expires():
    reconciler = NodeReconciler()
    for now, claim, holder in [(0, NodeLock("a", 10), "a"), (5, NodeLock("b", 10), "a"), (6, NodeLock("b", 0), "a")]:
        reconciler.grant_lock(claim, now)
        assert reconciler.status(True, True).lock.lock_id == holder
    reconciler.expire_lock(10)
    reconciler.grant_lock(NodeLock("b", 10), 10)
    assert reconciler.status(True, True).lock.lock_id == "b"


def test_desired_state_for_another_model_are_not_its_own():
    (reconciler := NodeReconciler("m", FIRST)).follow(DesiredState(1, weights=WeightsVersion("x"), model="other"))
    assert (reconciler.state, reconciler.weights) == ("ready", FIRST)


@pytest.mark.parametrize(
    ("model", "config", "first", "is_bound"),
    [
        ("m", "c", FIRST, True),
        ("m", "c", WeightsVersion("first", path="/a/copy"), True),
        ("m", "c", WeightsVersion("overwritten since", path="/first"), True),
        ("m", "c", WeightsVersion("new", path="/a/save/of/the/update"), True),
        ("m", "c", WeightsVersion("random"), True),
        ("with a draft model", "c", FIRST, True),
        ("m", "c", WeightsVersion("another fine-tune", path="/other"), False),
        ("other", "other", FIRST, False),
    ],
)
def test_an_update_binds_the_nodes_that_start_with_the_model_that_it_replaced(model, config, first, is_bound):
    ours = WeightsOverride(new := WeightsVersion("new", "v1"), "m", "c", frozenset(["first", "/first"]))
    later = WeightsOverride(WeightsVersion("theirs"), "a third model")
    (reconciler := NodeReconciler(model, first, config)).follow(DesiredState(1).with_replacements([later, ours]))
    status = reconciler.status(True, True)
    assert (status.lacks or status.weights) == (new if is_bound else first)
