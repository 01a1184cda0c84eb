"""Whatever routers do, and however writes end, a node serves only weights that are whole and rightly named."""

from random import Random

import pytest
from msgspec.structs import replace

from kvrelay.protocol.commands import EndUpdate, LoadWeights, Occupy, Parcel, Taken, TakeWeights
from kvrelay.protocol.standing import Claim
from kvrelay.protocol.wishes import Replacement, Weights, Wishes
from kvrelay.scheduler.duty import Duty

FIRST = Weights("first", path="/first")


class Node:
    """A model of two tensors. A version has the tensors that were sent for it, and the others of its base."""

    def __init__(self, rng):
        self.rng, self.duty, self.now, self.wishes = rng, Duty("m", FIRST), 0.0, Wishes()
        self.tensors, self.versions = ["first"] * 2, {"first": ["first"] * 2, "disk": ["disk"] * 2}
        self.ticket, self.written = None, set()

    def wish(self, **changes):
        self.wishes = replace(self.wishes, version=self.wishes.version + 1, model="m", **changes)
        self.duty.follow(self.wishes)

    def write(self, digest, which, has_backup=False):
        """It may fail at any point."""
        self.backup = [*self.tensors] if has_backup else None
        done = which[: self.rng.choice([0, 1, 2, 2, 2])]
        for index in done:
            self.tensors[index] = digest
        self.written = self.written | {*done} if digest == self.ticket else {*done}
        self.ticket = digest
        self.duty.took(Taken(None if done == which else "it broke", bool(done), len(self.written) == 2, has_backup))

    def work(self):
        if self.duty.needs_another_incarnation:
            self.duty.begin_incarnation()
        match self.duty.next_change():
            case LoadWeights(weights):
                self.write(weights.digest, [0, 1])
            case EndUpdate(old):
                assert self.backup
                self.tensors, self.backup = self.backup if old else self.tensors, None
                self.duty.took(Taken(None, bool(old), False))
            case Occupy():
                self.duty.occupied(self.rng.choice([None, None, "no memory"]))

    def update(self, ticket):
        base, which = (self.wishes.weights or FIRST).digest, self.rng.choice([[0], [1], [0, 1]])
        self.versions[ticket] = [ticket if n in which else old for n, old in enumerate(self.versions[base])]
        self.duty.grant(Claim(ticket, 10, holds=True), self.now)
        if not self.duty.weights_are_away and not self.duty.accept(
            TakeWeights(Parcel(0), ticket, ticket, base, None, 1), True
        ):
            self.write(ticket, which, has_backup=self.rng.random() < 0.5)
        if self.rng.random() < 0.7:
            self.wish(weights=Weights(ticket))
        if self.rng.random() < 0.7:
            self.duty.grant(Claim(ticket, 0), self.now)


@pytest.mark.parametrize("seed", range(20))
def test_a_node_serves_only_whole_versions_and_unlocked_only_the_desired_one(seed):
    node, states = Node(rng := Random(seed)), set()
    for number in range(400):
        match rng.randrange(10):
            case 0:
                node.update(f"ticket {number}")
            case 1:
                node.wish(weights=Weights("disk", path="/disk"))
            case 2:
                node.wish(released=frozenset(rng.choice([[], [], [], ["weights"], ["kv_cache"]])))
            case 3:
                node.now += 11
                node.duty.lapse(node.now)
            case _:
                node.work()
        standing = node.duty.standing(True, True)
        states.add(standing.state)
        if not node.duty.objection(True):
            assert (node.tensors, standing.released) == (node.versions[standing.weights.digest], frozenset())
            assert standing.claim or standing.weights == (node.wishes.weights or FIRST)
        if standing.state == "out_of_service":
            assert standing.failure
    assert states == {"ready", "updating", "released", "out_of_service"}


def test_a_second_lock_waits_until_the_first_is_released_or_expires():
    duty = Duty()
    for now, claim, holder in [(0, Claim("a", 10), "a"), (5, Claim("b", 10), "a"), (6, Claim("b", 0), "a")]:
        duty.grant(claim, now)
        assert duty.standing(True, True).claim.ticket == holder
    duty.lapse(10)
    duty.grant(Claim("b", 10), 10)
    assert duty.standing(True, True).claim.ticket == "b"


def test_wishes_for_another_model_are_not_its_own():
    (duty := Duty("m", FIRST)).follow(Wishes(1, weights=Weights("x"), model="other"))
    assert (duty.state, duty.weights) == ("ready", FIRST)


@pytest.mark.parametrize(
    ("model", "config", "first", "is_bound"),
    [
        ("m", "c", FIRST, True),
        ("m", "c", Weights("first", path="/a/copy"), True),
        ("m", "c", Weights("overwritten since", path="/first"), True),
        ("m", "c", Weights("new", path="/a/save/of/the/update"), True),
        ("m", "c", Weights("random"), True),
        ("with a draft model", "c", FIRST, True),
        ("m", "c", Weights("another fine-tune", path="/other"), False),
        ("other", "other", FIRST, False),
    ],
)
def test_an_update_binds_the_nodes_that_start_with_the_model_that_it_replaced(model, config, first, is_bound):
    ours = Replacement(new := Weights("new", "v1"), "m", "c", frozenset(["first", "/first"]))
    later = Replacement(Weights("theirs"), "a third model")
    (duty := Duty(model, first, config)).follow(Wishes(1).with_replacements([later, ours]))
    standing = duty.standing(True, True)
    assert (standing.lacks or standing.weights) == (new if is_bound else first)
