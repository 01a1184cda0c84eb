"""A decode node's session replicas, and the handler of the RPCs by which routers reach them."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from msgspec.structs import replace

from kvrelay.decode_node.response_store import ResponseStore
from kvrelay.protocol.directory import Lease
from kvrelay.protocol.events import Received, Send
from kvrelay.protocol.messages import AbortByRid
from kvrelay.protocol.sessions import (
    CLOSE_SECONDS,
    MAX_IDLE_SECONDS,
    MAX_SESSION_MEDIA_BYTES,
    MAX_TOKENS,
    MAX_TURNS,
    LeaseStatus,
    ListReplicas,
    ReplicaList,
    RevalidateReplicas,
    Session,
    SessionSummary,
    SyncSession,
    SyncSessionReply,
    TombstoneEvidence,
    Tombstones,
    TurnTree,
    Verdict,
    size_of,
)
from kvrelay.protocol.stored_responses import GetResponse, PutResponses

MAX_SESSIONS = 2**13
MAX_BYTES = 2**28
DOUBT_SECONDS = 6.0  # for which routers may try to revalidate a replica, before it is dropped
_SWEEP_SECONDS = 10.0


STAY_SECONDS = 3.0  # for which one `ListReplicas.stay` holds
_REMEMBERED_INCARNATIONS = 8


class MergeResult(Enum):
    DONE = auto()
    FULL = auto()
    REFUSED = auto()


@dataclass(slots=True)
class StoredSession:
    tree: TurnTree
    expires: float = 0.0
    size: int = 0
    is_behind: bool = False  # there was no room for a change, which other nodes may have


class SessionStore:
    """A node's replicas of clients' sessions, within limits and until they expire."""

    def __init__(self) -> None:
        self.tombstones, self.lease = Tombstones(), Lease()
        self._open: dict[str, StoredSession] = {}
        self._in_doubt: dict[str, float] = {}  # by id, the last time at which the replica was known to be open
        self._bytes, self._next_sweep = 0, 0.0
        self._tenant_bytes, self._tenant_sessions = Counter[str](), Counter[str]()
        self._followed_at, self._doubt_deadline = 0.0, inf

    def __len__(self) -> int:
        return len(self._open)

    def follow(self, lease: Lease, now: float) -> None:
        """Notes the current lease. Between two the node may have missed a close, so a new one puts all in doubt."""
        if lease.since != self.lease.since:
            ended = min(self.lease.until, self._followed_at)  # a node may give its lease up early
            self._in_doubt, self._doubt_deadline = dict.fromkeys(self._open, ended) | self._in_doubt, inf
        self.lease, self._followed_at = lease, now

    def get(self, name: str, now: float) -> StoredSession | None:
        if (replica := self._open.get(name)) and replica.expires > now:
            return replica
        self._drop(name)
        return None

    def summaries(self, names: Iterable[str] | None, now: float) -> dict[str, SessionSummary]:
        """The summaries of the open sessions among these ids, or with None of all."""
        summaries = {}
        for name in list(self._open) if names is None else names:
            if replica := self.get(name, now):
                is_known_open = name not in self._in_doubt and now < self.lease.until
                doubt = None if is_known_open else now - self._in_doubt.get(name, self.lease.until)
                summaries[name] = replica.tree.summary(min(replica.expires - now, MAX_IDLE_SECONDS), doubt)
        return summaries

    def greatest_doubt(self, now: float) -> float | None:
        """For how long the oldest replica has been in doubt. None if none is, or without a lease to revalidate it."""
        return now - min(self._in_doubt.values()) if self._in_doubt and now < self.lease.until else None

    def available_bytes(self, name: str) -> int:
        """How large a replica of this session may be."""
        if replica := self._open.get(name):
            return MAX_BYTES - self._bytes + replica.size
        return MAX_BYTES - self._bytes if len(self._open) < MAX_SESSIONS else 0

    def renew(self, name: str, now: float) -> None:
        if replica := self.get(name, now):
            replica.expires = now + replica.tree.idle_seconds

    def put(self, sync: SyncSession, session: Session, now: float) -> MergeResult:
        """Merges a session into its replica. No open session is ever dropped to make space."""
        name, old = sync.id, self.get(sync.id, now)
        if old and old.tree.opened != session.opened:
            return MergeResult.REFUSED
        if session.is_closed:
            self._drop(name)
            return MergeResult.DONE
        if not self._accepts(sync, session, old):
            return MergeResult.REFUSED
        replica = old or StoredSession(TurnTree(session.opened, session.idle_seconds))
        change = replica.tree.plan(session)
        size = size_of(change.names, change.tokens, change.media_bytes)
        is_too_long = change.tokens > MAX_TOKENS or change.names > MAX_TURNS
        if is_too_long or change.media_bytes > MAX_SESSION_MEDIA_BYTES or not self._has_room(sync, old, size):
            replica.is_behind = True
            return MergeResult.FULL
        replica.tree.apply(change)
        self._open[name] = replica
        self._count(name, sessions=0 if old else 1, size=size - replica.size)
        replica.expires, replica.size = max(replica.expires, now + sync.seconds), size
        replica.is_behind &= sync.parent is not None
        if not old and sync.as_of is not None and not self.lease.covers(sync.as_of):
            self._in_doubt[name] = sync.as_of
        return MergeResult.DONE

    def revalidate(self, clock: float, evidence: TombstoneEvidence, now: float) -> None:
        if not self.lease.covers(clock):  # or the node may have missed a close that is newer than the evidence
            return
        self._doubt_deadline = min(self._doubt_deadline, now + DOUBT_SECONDS)
        for name, known_open in list(self._in_doubt.items()):
            verdict = evidence.verdict(name, self._open[name].tree.opened, clock - known_open)
            if verdict is Verdict.OPEN:
                del self._in_doubt[name]
            elif verdict is Verdict.CLOSED or now >= self._doubt_deadline:
                self._drop(name)

    def sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            for name in [name for name, replica in self._open.items() if replica.expires <= now]:
                self._drop(name)

    def _accepts(self, sync: SyncSession, session: Session, old: StoredSession | None) -> bool:
        """Refuses a new replica if a close may have overtaken it, or may have been under way when it was read."""
        if sync.parent:
            return old is not None and old.tree.digest_of(sync.parent[0]) == sync.parent[1]
        if old or sync.as_of is None:
            return True
        since = sync.as_of - (0 if sync.is_new else CLOSE_SECONDS)
        return not self.tombstones.may_have_ended(sync.id, session.opened, since)

    def _has_room(self, sync: SyncSession, old: StoredSession | None, size: int) -> bool:
        """A tenant may hold as much as stays free, so that it always leaves room for the others."""
        if size > self.available_bytes(sync.id):
            return False
        tenant, growth = _tenant_of(sync.id), size - (old.size if old else 0)
        if not sync.has_tenant or growth <= 0:
            return True
        has_slot = bool(old) or self._tenant_sessions[tenant] < MAX_SESSIONS - len(self._open)
        return has_slot and self._tenant_bytes[tenant] + growth <= MAX_BYTES - self._bytes - growth

    def _count(self, name: str, sessions: int, size: int) -> None:
        self._bytes += size
        self._tenant_bytes[tenant := _tenant_of(name)] += size
        self._tenant_sessions[tenant] += sessions
        if not self._tenant_sessions[tenant]:
            del self._tenant_bytes[tenant], self._tenant_sessions[tenant]

    def _drop(self, name: str) -> None:
        if replica := self._open.pop(name, None):
            self._count(name, sessions=-1, size=-replica.size)
            self._in_doubt.pop(name, None)


def _tenant_of(name: str) -> str:
    return name.partition("/")[0]


class RpcHandler:
    """Answers the RPCs of routers. It outlives a node's incarnations, and so do sessions and stored responses."""

    def __init__(self, lease: Callable[[], Lease] = Lease) -> None:
        """`lease` gives the node's current lease. By default the node is always in the directory."""
        self._store, self._lease = SessionStore(), lease
        self._responses = ResponseStore()
        self._incarnations = deque[str](maxlen=_REMEMBERED_INCARNATIONS)
        self._stay_until = 0.0

    def is_needed(self, now: float) -> bool:
        """Whether a node that drains should wait, as a router has yet to copy its sessions to other nodes."""
        return now < self._stay_until and len(self._store) > 0

    def serve(self, event: Received, routers: Iterable[str], now: float) -> list[Send]:
        """Returns the messages to send. `routers` are those to which an abort is forwarded."""
        self._follow_lease(now)
        match event.message:
            case AbortByRid() as abort:
                return [Send(router, abort) for router in dict.fromkeys(routers) if router != event.sender]
            case SyncSession() as sync:
                return [Send(event.sender, self._sync(sync, now))]
            case ListReplicas() as listing:
                return [Send(event.sender, self._list_replicas(listing, now))]
            case RevalidateReplicas(clock, evidence):
                self._store.revalidate(clock, evidence, now)
            case PutResponses() | GetResponse() as rpc:
                return [Send(event.sender, self._responses.serve(rpc, now))]
        return []

    def advance(self, now: float) -> None:
        self._follow_lease(now)
        self._store.sweep(now)
        self._responses.sweep(now)

    def _follow_lease(self, now: float) -> None:
        lease = self._lease()
        if lease.incarnation != self._store.lease.incarnation:
            self._incarnations.append(lease.incarnation)
        self._store.follow(lease, now)

    def _sync(self, sync: SyncSession, now: float) -> SyncSessionReply:
        store, name = self._store, sync.id
        if sync.is_use:
            store.renew(name, now)
        merge = store.put(sync, sync.session, now) if sync.session else None
        replica, summary = store.get(name, now), store.summaries([name], now).get(name)
        return SyncSessionReply(
            sync.call,
            session=replica.tree.session() if replica and not sync.query else None,
            seconds=summary.seconds if summary else 0.0,
            is_full=merge is MergeResult.FULL or (replica is not None and replica.is_behind),
            summary=summary,
            excerpt=replica.tree.excerpt(sync.query) if replica and sync.query else None,
            is_merged=merge is MergeResult.DONE,
            available_bytes=store.available_bytes(name),
            clock=now,
        )

    def _list_replicas(self, listing: ListReplicas, now: float) -> ReplicaList:
        store = self._store
        if listing.survivor is not None:
            store.tombstones.add(listing.ids, listing.survivor, now, listing.as_of)
        if listing.stay is not None:
            self._stay_until = now + STAY_SECONDS if listing.stay else 0.0
        summaries = store.summaries(listing.ids, now)
        leased_seconds = max(0.0, now - store.lease.since) if now < store.lease.until else None
        status = LeaseStatus(now, leased_seconds, store.greatest_doubt(now), list(self._incarnations))
        reply = ReplicaList(
            listing.call, {name: each.opened for name, each in summaries.items()}, [*summaries.values()], status
        )
        if listing.tombstone_seconds is None:
            return reply
        survivors, seconds = store.tombstones.recent(listing.ids or [], listing.tombstone_seconds, now)
        return replace(reply, survivors=survivors, tombstone_seconds=seconds)
