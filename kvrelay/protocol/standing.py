"""How a router reserves a node for an operator's command, and how the node stands with it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kvrelay.protocol.wishes import Digest, Tag, VersionName, Weights, Wishes

MAX_SECONDS = 86_400

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
# Requests wait for a node that is paused or updating. They do not wait for one that is released or out of service.
State = Literal["ready", "paused", "updating", "released", "out_of_service"]


class Claim(Struct, frozen=True, tag="Claim", array_like=True):
    """An expiring lock on a node, for one admin transaction. Answered like a `Probe`.

    A node grants one lock at a time, so the transactions of all routers queue.
    """

    ticket: Digest
    seconds: Seconds  # until it expires, unless it is sent again; 0 releases it
    holds: bool = False  # the node takes no new sequences
    follows: bool = False  # the node acts on any desired state that has come since the lock was granted
    version: VersionName | None = None  # for the update that is under way
    number: int = 0  # tells the answer to this one from earlier reports


class Follow(Struct, frozen=True, tag="Follow", array_like=True):
    """A router's copy of the desired state, which may be newer than the node's."""

    wishes: Wishes


class Standing(Struct, frozen=True):
    """How far a node has come towards the desired state."""

    state: State = "ready"
    weights: Weights | None = Weights()  # None if a failed update has left a mix of versions
    failure: str = ""  # why the node is not in the desired state
    released: frozenset[Tag] = frozenset()
    claim: Claim | None = field(default=None, name="claim")
    followed: int = 0  # the version of the desired state that it acts on
    is_settled: bool = True  # it has reconciled with that version as far as it can
    is_quiet: bool = False  # it takes no work, has none, and changes nothing by itself
    # It is finishing its answers before an update. Meanwhile it also takes answers that other nodes have begun.
    is_finishing: bool = False
    is_interrupted: bool = False  # a pause has stopped some of its sequences
    update: Digest | None = None  # the version that it has been sent under the lock; empty if that is incomplete
    flushes: int | None = None  # that routers have asked of this incarnation
    storage_flush: Literal["done", "under_way", "failed"] = "done"  # of the latest
    first: Weights | None = None  # the weights of its `--model`
    lacks: Weights | None = None  # the version that it should have, while it can get that only from another node
