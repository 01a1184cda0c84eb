"""A node's copies of clients' sessions, within limits and until they expire."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from kvrelay.protocol.errands import Share
from kvrelay.protocol.leases import Lease
from kvrelay.protocol.sessions import MAX_IDLE_SECONDS, MAX_TOKENS, MAX_TURNS, Session, Summary, TurnTree, size_of
from kvrelay.protocol.tombstones import CLOSE_SECONDS, Evidence, Tombstones, Verdict

MAX_SESSIONS = 2**13
MAX_BYTES = 2**28
DOUBT_SECONDS = 6.0  # for which routers may try to revalidate a replica, before it is dropped
_SWEEP_SECONDS = 10.0


class Merge(Enum):
    DONE = auto()
    FULL = auto()
    REFUSED = auto()


@dataclass(slots=True)
class Copy:
    tree: TurnTree
    expires: float = 0.0
    size: int = 0
    is_behind: bool = False  # there was no room for a change, which other nodes may have


class Shelf:
    """A node's replicas of clients' sessions, within limits and until they expire."""

    def __init__(self) -> None:
        self.tombstones, self.lease = Tombstones(), Lease()
        self._open: dict[str, Copy] = {}
        self._in_doubt: dict[str, float] = {}  # by id, the last time at which the replica was known to be open
        self._bytes, self._next_sweep = 0, 0.0
        self._followed_at, self._doubt_deadline = 0.0, inf

    def __len__(self) -> int:
        return len(self._open)

    def follow(self, lease: Lease, now: float) -> None:
        """Notes the current lease. Between two the node may have missed a close, so a new one puts all in doubt."""
        if lease.since != self.lease.since:
            ended = min(self.lease.until, self._followed_at)  # a node may give its lease up early
            self._in_doubt, self._doubt_deadline = dict.fromkeys(self._open, ended) | self._in_doubt, inf
        self.lease, self._followed_at = lease, now

    def get(self, name: str, now: float) -> Copy | None:
        if (replica := self._open.get(name)) and replica.expires > now:
            return replica
        self._drop(name)
        return None

    def summaries(self, names: Iterable[str] | None, now: float) -> dict[str, Summary]:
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

    def room(self, name: str) -> int:
        """How large a replica of this session may be."""
        if replica := self._open.get(name):
            return MAX_BYTES - self._bytes + replica.size
        return MAX_BYTES - self._bytes if len(self._open) < MAX_SESSIONS else 0

    def renew(self, name: str, now: float) -> None:
        if replica := self.get(name, now):
            replica.expires = now + replica.tree.idle_seconds

    def put(self, sync: Share, session: Session, now: float) -> Merge:
        """Merges a session into its replica. No open session is ever dropped to make space."""
        name, old = sync.id, self.get(sync.id, now)
        if old and old.tree.opened != session.opened:
            return Merge.REFUSED
        if session.is_closed:
            self._drop(name)
            return Merge.DONE
        if not self._accepts(sync, session, old):
            return Merge.REFUSED
        replica = old or Copy(TurnTree(session.opened, session.idle_seconds))
        change = replica.tree.plan(session)
        size = size_of(change.names, change.tokens)
        if change.tokens > MAX_TOKENS or change.names > MAX_TURNS or size > self.room(name):
            replica.is_behind = True
            return Merge.FULL
        replica.tree.apply(change)
        self._open[name], self._bytes = replica, self._bytes + size - replica.size
        replica.expires, replica.size = max(replica.expires, now + sync.seconds), size
        replica.is_behind &= sync.parent is not None
        if not old and sync.as_of is not None and not self.lease.covers(sync.as_of):
            self._in_doubt[name] = sync.as_of
        return Merge.DONE

    def revalidate(self, clock: float, evidence: Evidence, now: float) -> None:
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

    def _accepts(self, sync: Share, session: Session, old: Copy | None) -> bool:
        """Refuses a new replica if a close may have overtaken it, or may have been under way when it was read."""
        if sync.parent:
            return old is not None and old.tree.digest_of(sync.parent[0]) == sync.parent[1]
        if old or sync.as_of is None:
            return True
        since = sync.as_of - (0 if sync.is_new else CLOSE_SECONDS)
        return not self.tombstones.may_have_ended(sync.id, session.opened, since)

    def _drop(self, name: str) -> None:
        if replica := self._open.pop(name, None):
            self._bytes -= replica.size
            self._in_doubt.pop(name, None)
