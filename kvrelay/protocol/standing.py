"""How a router reserves a node for an operator's command, and how the node stands with it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.protocol.wishes import Digest, Tag, VersionName, Weights, Wishes

MAX_SECONDS = 86_400

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
# Requests wait for a node that is paused or updating. They do not wait for one that is released or out of service.
State = Literal["ready", "paused", "updating", "released", "out_of_service"]


class Claim(Struct, frozen=True, tag=True, array_like=True):
    """A node grants one ticket at a time, so the commands of all routers queue. Answered like a `Probe`."""

    ticket: Digest
    seconds: Seconds  # until it lapses, unless it is sent again; 0 ends it
    holds: bool = False  # take no new work
    follows: bool = False  # act on the wishes that have come since it was granted
    version: VersionName | None = None  # for the update that is under way
    number: int = 0  # tells the answer to this one from earlier reports


class Follow(Struct, frozen=True, tag=True, array_like=True):
    """A router's copy of the wishes, which may be ahead of the node's."""

    wishes: Wishes


class Standing(Struct, frozen=True):
    state: State = "ready"
    weights: Weights | None = Weights()  # None if they are of no one version
    failure: str = ""  # why it is not as it is wanted
    released: frozenset[Tag] = frozenset()
    claim: Claim | None = None
    followed: int = 0  # the version of the wishes that it acts on
    is_settled: bool = True  # it has done that as far as it can
    is_quiet: bool = False  # it takes no work, has none, and changes nothing by itself
    is_finishing: bool = False  # its answers, before an update. Until then it also takes those that others have begun.
    is_interrupted: bool = False  # a pause has stopped some of its sequences
    update: Digest | None = None  # the version that it has been sent under the claim; empty if that is not whole
    flushes: int | None = None  # that routers have asked of this incarnation
    storage_flush: Literal["done", "under_way", "failed"] = "done"  # of the latest
    first: Weights | None = None  # those of its `--model`
    lacks: Weights | None = None  # the version that it should have, while it can get that only from another node
