"""The messages between routers and decode nodes that are not about one sequence."""

from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.protocol.sessions import MAX_IDLE_SECONDS, Excerpt, Generation, Id, Query, Session, Summary
from kvrelay.protocol.tombstones import Evidence

SecondsLeft = Annotated[float, Meta(ge=0, le=MAX_IDLE_SECONDS)]
NodeTime = Annotated[float, Meta(ge=0, le=1e12)]  # on a node's monotonic clock


class _Errand(Struct, frozen=True, tag=True, array_like=True):
    pass


class Recall(_Errand, frozen=True):
    """Abort a client's request, or with None all of them. A node passes it on to the routers of its sequences."""

    rid: str | None


class Share(_Errand, frozen=True):
    """Merge this copy of a session, if there is one, into the node's. A closed one drops it. Answered by `Shared`."""

    call: int
    id: Id
    session: Session | None = None
    seconds: SecondsLeft = 0.0  # for which it is kept at least
    is_use: bool = False  # the session's idle time starts again
    query: Query | None = None  # without one, the answer has the whole session
    parent: tuple[str | None, int] | None = None  # `session` is only a change, to a copy with this turn and digest
    as_of: NodeTime | None = None  # a `Shared.clock` of this node, after which the session was seen to be open
    is_new: bool = False  # the session is being opened


class Shared(_Errand, frozen=True):
    """The node's copy. If there was no room for more, it is as it was."""

    call: int
    session: Session | None
    seconds: SecondsLeft
    is_full: bool = False  # there was no room for the last change, be it this call's or an earlier one's
    summary: Summary | None = None
    excerpt: Excerpt | None = None
    is_merged: bool = False
    room: int = 2**62  # the bytes that a copy of this session may take
    clock: NodeTime | None = None  # None from a node that sends only whole sessions


class Census(_Errand, frozen=True):
    """Answered by `Held`."""

    call: int
    ids: list[Id] | None = None  # None stands for all
    survivor: Generation | None = None  # leaves tombstones on the ids, which name this session
    as_of: NodeTime | None = None  # they name none if another tombstone has come since this `Shared.clock`
    tombstone_seconds: Annotated[float, Meta(ge=0)] | None = None  # asks for the tombstones up to this age
    stay: bool | None = None  # whether a node that drains should wait for its sessions to be copied


class LeaseStatus(Struct, frozen=True, array_like=True):
    clock: NodeTime
    leased_seconds: float | None  # for which the node has been in the directory without a break; None if it may not be
    doubt: float | None  # the greatest `Summary.doubt`, while the node has a lease
    incarnations: list[str]  # the last ones of this process, which have all had these sessions and tombstones


class Held(_Errand, frozen=True):
    """The open sessions that the node has a copy of."""

    call: int
    opened: dict[Id, int]  # as in `Session`
    summaries: list[Summary] = []  # in the same order
    status: LeaseStatus | None = None
    survivors: dict[int, int] = {}  # as in `Evidence`
    tombstone_seconds: float = 1e12  # for which `survivors` is complete


class Revalidate(_Errand, frozen=True):
    """Keep or drop the copies in doubt, by evidence that was gathered after the node's clock showed `clock`."""

    clock: NodeTime
    evidence: Evidence


Errand = Recall | Share | Shared | Census | Held | Revalidate
