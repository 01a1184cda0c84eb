"""RPCs between routers and decode nodes: aborts by request id, and the replication of sessions.

A reply repeats the `call` number of its request.
"""

from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.protocol.sessions import (
    MAX_IDLE_SECONDS,
    HistoryExcerpt,
    HistoryQuery,
    Session,
    SessionGeneration,
    SessionId,
    SessionSummary,
    TombstoneEvidence,
)

SecondsLeft = Annotated[float, Meta(ge=0, le=MAX_IDLE_SECONDS)]
NodeTime = Annotated[float, Meta(ge=0, le=1e12)]  # on a node's monotonic clock


class _Rpc(Struct, frozen=True, array_like=True):
    pass


class AbortByRid(Struct, frozen=True, tag="Recall", array_like=True):
    """Abort a client's request, or with None all of them. A node forwards this to the routers of its sequences."""

    rid: str | None


class SyncSession(_Rpc, frozen=True, tag="Share"):
    """Read a node's replica of a session, after merging `session` into it. A closed session drops the replica.

    Answered by `SyncSessionReply`.
    """

    call: int
    id: SessionId
    session: Session | None = None
    seconds: SecondsLeft = 0.0  # the replica is kept for at least this long
    is_use: bool = False  # the session's idle time starts again
    query: HistoryQuery | None = None  # without one, the answer has the whole session
    parent: tuple[str | None, int] | None = None  # `session` is only a delta, for a replica with this turn and digest
    as_of: NodeTime | None = None  # a time on this node's clock, after which the session was seen to be open
    is_new: bool = False  # the session is being opened


class SyncSessionReply(_Rpc, frozen=True, tag="Shared"):
    """The node's replica after a `SyncSession`. It is unchanged if there was no space for the change."""

    call: int
    session: Session | None
    seconds: SecondsLeft
    is_full: bool = False  # there was no space for the last change, be it this call's or an earlier one's
    summary: SessionSummary | None = None
    excerpt: HistoryExcerpt | None = None
    is_merged: bool = False
    available_bytes: int = 2**62  # how large a replica of this session may be
    clock: NodeTime | None = None  # None from a node that sends only whole sessions


class ListReplicas(_Rpc, frozen=True, tag="Census"):
    """List a node's session replicas, and optionally leave tombstones. Answered by `ReplicaList`."""

    call: int
    ids: list[SessionId] | None = None  # None stands for all
    survivor: SessionGeneration | None = None  # leaves tombstones on the ids, which name this session
    as_of: NodeTime | None = None  # they name none if another tombstone has come since this time on the node's clock
    tombstone_seconds: Annotated[float, Meta(ge=0)] | None = None  # asks for the tombstones up to this age
    stay: bool | None = None  # whether a node that drains should wait for its sessions to be copied


class LeaseStatus(Struct, frozen=True, array_like=True):
    clock: NodeTime
    leased_seconds: float | None  # for which the node has been in the directory without a break; None if it may not be
    doubt: float | None  # the greatest `SessionSummary.doubt`, while the node has a lease
    incarnations: list[str]  # the last ones of this process, which have all had these sessions and tombstones


class ReplicaList(_Rpc, frozen=True, tag="Held"):
    """The open sessions of which a node has a replica."""

    call: int
    opened: dict[SessionId, int]  # as in `Session`
    summaries: list[SessionSummary] = []  # in the same order
    status: LeaseStatus | None = None
    survivors: dict[int, int] = {}  # as in `TombstoneEvidence`
    tombstone_seconds: float = 1e12  # for which `survivors` is complete


class RevalidateReplicas(_Rpc, frozen=True, tag="Revalidate"):
    """Keep or drop the replicas in doubt, by evidence that was gathered after the node's clock showed `clock`."""

    clock: NodeTime
    evidence: TombstoneEvidence


RpcMessage = AbortByRid | SyncSession | SyncSessionReply | ListReplicas | ReplicaList | RevalidateReplicas
