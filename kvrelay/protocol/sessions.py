"""Sessions: a client's tree of turns, which is replicated on several decode nodes, with its tombstones and RPCs.

A turn never changes and its name is never used again, so a replica can lack a turn but cannot have a wrong one.
Replicas merge in any order to the same result, so routers need not agree on who writes.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import takewhile
from math import inf
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, msgpack
from xxhash import xxh3_64_intdigest

from kvrelay.protocol.sampling_params import MAX_PIECES, Count, MediaPiece

MAX_ID_CHARACTERS = 256
MAX_TURNS = 1024  # over a session's life, the removed ones included
MAX_TOKENS = 2**20  # in its turns together
MAX_SESSION_MEDIA_BYTES = 48 * 2**20  # decoded, in its turns together; a whole session must fit into one message
MAX_IDLE_SECONDS = 24 * 3600
TOKEN = np.dtype("<i4")
_NAME_BYTES = 512  # about what a turn takes beside its tokens


MAX_TOMBSTONES = 2**16
CLOSE_SECONDS = 15.0  # the most from a close's first tombstone to its confirmation; a slower close is done again
NO_SURVIVOR = 0

SessionId = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS)]
IdleSeconds = Annotated[float, Meta(gt=0, le=MAX_IDLE_SECONDS)]
SessionGeneration = Annotated[int, Meta(ge=0, le=2**62)]  # tells a session from all others that have had its id


class SessionTurn(Struct, frozen=True, array_like=True):
    parent: str | None
    kept: Count  # tokens of the parent's history, which come before these
    prompt: bytes  # of `TOKEN`
    output: bytes
    media: Annotated[tuple[MediaPiece, ...], Meta(max_length=MAX_PIECES)] = ()  # at their positions in the history

    def __post_init__(self) -> None:
        if len(self.prompt) % TOKEN.itemsize or len(self.output) % TOKEN.itemsize:
            raise ValueError("a turn holds a part of a token")

    @property
    def tokens(self) -> int:
        return (len(self.prompt) + len(self.output)) // TOKEN.itemsize

    @property
    def identity(self) -> tuple[object, ...]:
        """What its digest covers. Without media, that is the turn as earlier releases have it."""
        return self.parent, self.kept, self.prompt, self.output, *((piece.start, piece.digest) for piece in self.media)

    @property
    def media_bytes(self) -> int:
        return bytes_of(self.media)


def bytes_of(media: Iterable[MediaPiece]) -> int:
    return sum(len(piece.data) for piece in media)


class Session(Struct, frozen=True, array_like=True):
    """A whole session, or a change to one, as it is sent."""

    opened: SessionGeneration
    idle_seconds: IdleSeconds
    is_closed: bool = False
    turns: dict[str, SessionTurn] = {}  # by rid; a parent comes before its children
    removed: frozenset[str] = frozenset()


class SessionSummary(Struct, frozen=True, array_like=True):
    """One node's replica of a session, without its turns."""

    opened: SessionGeneration
    idle_seconds: IdleSeconds
    seconds: float  # until it expires
    names: int  # of turns, the removed ones included
    tokens: int
    digest: int  # is equal for equal replicas
    doubt: float | None = None  # the seconds for which the session may have been closed without this node's knowledge
    media_bytes: int = 0


class HistoryQuery(Struct, frozen=True, array_like=True):
    """What a request needs to know of a session's history."""

    rid: str | None = None  # the turn that it continues
    replace: bool = False
    new_rids: list[str] = []
    cached: tuple[str | None, int] = (None, 0)  # the name and digest of a turn whose history the router has


class HistoryExcerpt(Struct, frozen=True, array_like=True):
    """The answer to a `HistoryQuery`. The history is the first `cached_tokens` of the cached one, and then `rest`."""

    digest: int | None  # of the turn's history; None if the replica lacks the turn
    is_removed: bool = False
    is_name_taken: bool = False
    cached_tokens: Count = 0
    rest: bytes = b""
    output_tokens: Count = 0  # at the end of the history
    replaced: frozenset[str] = frozenset()
    replaced_tokens: int = 0  # in those turns, and in all that follows them
    media: list[MediaPiece] = []  # of `rest`
    replaced_media_bytes: int = 0


class TreeChange(NamedTuple):
    """What a merge does to a `TurnTree`, and how large the tree is afterwards."""

    added: dict[str, SessionTurn]
    removed: set[str]
    names: int
    tokens: int
    media_bytes: int


class _Entry(NamedTuple):
    turn: SessionTurn
    order: int  # is greater than its parent's
    digest: int  # of the turn and of all that it continues


def size_of(names: int, tokens: int, media_bytes: int = 0) -> int:
    """The bytes that a replica counts for against a node's limit."""
    return tokens * TOKEN.itemsize + (names + 1) * _NAME_BYTES + media_bytes


class TurnTree:
    """A replica of a session. Adding a turn or answering a query visits only the turns that it concerns."""

    def __init__(self, opened: int, idle_seconds: float) -> None:
        self.opened, self.idle_seconds = opened, idle_seconds
        self.tokens, self.media_bytes, self._digest = 0, 0, 0
        self._entries: dict[str, _Entry] = {}
        self._children = defaultdict[str | None, set[str]](set)
        self._removed: set[str] = set()

    @staticmethod
    def of(first: Session, *others: Session) -> "TurnTree":
        tree = TurnTree(first.opened, first.idle_seconds)
        for session in (first, *others):
            tree.apply(tree.plan(session))
        return tree

    @property
    def names(self) -> int:
        return len(self._entries) + len(self._removed)

    def session(self) -> Session:
        turns = {rid: entry.turn for rid, entry in self._entries.items()}
        return Session(self.opened, self.idle_seconds, turns=turns, removed=frozenset(self._removed))

    def summary(self, seconds: float, doubt: float | None = None) -> SessionSummary:
        return SessionSummary(
            self.opened, self.idle_seconds, seconds, self.names, self.tokens, self._digest, doubt, self.media_bytes
        )

    def digest_of(self, rid: str | None) -> int | None:
        """The digest of a turn's history, or None if there is no such turn. The empty history has the digest 0."""
        if rid is None:
            return 0
        return entry.digest if (entry := self._entries.get(rid)) else None

    def plan(self, other: Session) -> TreeChange:
        """What merging `other` would change. A turn is removed with its parent, and so are two turns of one name."""
        ours, added = self._entries, dict[str, SessionTurn]()
        raced = [rid for rid, turn in other.turns.items() if rid in ours and ours[rid].turn != turn]
        removed = self._with_descendants([*raced, *(other.removed - self._removed)])
        for rid, turn in other.turns.items():
            if rid in ours or rid in removed or rid in self._removed:
                continue
            if turn.parent is None or turn.parent in added or (turn.parent in ours and turn.parent not in removed):
                added[rid] = turn
            else:
                removed.add(rid)
        names = self.names + len(added) + sum(rid not in ours for rid in removed)
        tokens = self.tokens + sum(turn.tokens for turn in added.values()) - self._tokens_in(removed)
        media = self.media_bytes + sum(turn.media_bytes for turn in added.values()) - self._media_bytes_in(removed)
        return TreeChange(added, removed, names, tokens, media)

    def apply(self, change: TreeChange) -> None:
        for rid, turn in change.added.items():
            entry = self._entries[rid] = _Entry(turn, self.names, _hash(self.digest_of(turn.parent), turn.identity))
            self._children[turn.parent].add(rid)
            self._digest ^= _hash(rid, entry.digest)
        for rid in change.removed:
            if gone := self._entries.pop(rid, None):
                self._children.get(gone.turn.parent, set()).discard(rid)
                self._children.pop(rid, None)
                self._digest ^= _hash(rid, gone.digest)
            self._removed.add(rid)
            self._digest ^= _hash(rid)
        self.tokens, self.media_bytes = change.tokens, change.media_bytes

    def excerpt(self, query: HistoryQuery) -> HistoryExcerpt:
        rid, (cached, cached_digest) = query.rid, query.cached
        if (digest := self.digest_of(rid)) is None:
            return HistoryExcerpt(None, is_removed=rid in self._removed)
        cached_tokens, rest, media = self._history(rid, cached if self.digest_of(cached) == cached_digest else None)
        replaced = frozenset(self._children.get(rid, ()) if query.replace else ())
        return HistoryExcerpt(
            digest,
            is_name_taken=any(name in self._entries or name in self._removed for name in query.new_rids),
            cached_tokens=cached_tokens,
            rest=rest,
            output_tokens=0 if rid is None else len(self._entries[rid].turn.output) // TOKEN.itemsize,
            replaced=replaced,
            replaced_tokens=self._tokens_in(gone := self._with_descendants(replaced)),
            media=media,
            replaced_media_bytes=self._media_bytes_in(gone),
        )

    def _history(self, rid: str | None, cached: str | None) -> tuple[int, bytes, list[MediaPiece]]:
        """Walks up from both turns, until what is still wanted of the one's history is a prefix of the other's."""
        entries, pieces, media = self._entries, [], list[MediaPiece]()
        wanted, available = (self._length(each) for each in (rid, cached))
        while rid is not None and (rid != cached or wanted > available):
            if cached is not None and entries[cached].order > entries[rid].order:
                turn = entries[cached].turn
                available, cached = min(available, turn.kept), turn.parent
                continue
            turn = entries[rid].turn
            if wanted > turn.kept:
                pieces.append((turn.prompt + turn.output)[: (wanted - turn.kept) * TOKEN.itemsize])
                media[:0] = [piece for piece in turn.media if piece.end <= wanted]
                wanted = turn.kept
            rid = turn.parent
        return 0 if rid is None else min(wanted, MAX_TOKENS), b"".join(reversed(pieces)), media

    def _length(self, rid: str | None) -> int:
        return 0 if rid is None else self._entries[rid].turn.kept + self._entries[rid].turn.tokens

    def _with_descendants(self, rids: Iterable[str]) -> set[str]:
        found, pending = set[str](), list(rids)
        while pending:
            if (rid := pending.pop()) not in found:
                found.add(rid)
                pending += self._children.get(rid, ())
        return found

    def _tokens_in(self, rids: set[str]) -> int:
        return sum(self._entries[rid].turn.tokens for rid in rids if rid in self._entries)

    def _media_bytes_in(self, rids: set[str]) -> int:
        return sum(self._entries[rid].turn.media_bytes for rid in rids if rid in self._entries)


def _hash(*values: object) -> int:
    return xxh3_64_intdigest(msgpack.encode(values))


class Verdict(Enum):
    OPEN = auto()
    CLOSED = auto()
    UNKNOWN = auto()


class TombstoneEvidence(Struct, frozen=True, array_like=True):
    """The tombstones of all nodes. None is missing from the last `seconds` before the replicas in doubt were read."""

    seconds: float
    survivors: dict[int, set[int]]  # the generations that the tombstones name, by the hash of the id

    def verdict(self, name: str, opened: int, doubt: float) -> Verdict:
        if any(survivor != opened for survivor in self.survivors.get(_key(name), ())):
            return Verdict.CLOSED
        return Verdict.OPEN if doubt <= self.seconds else Verdict.UNKNOWN


class Tombstones:
    """One node's tombstones, by which a node that has missed the close of a session comes to know of it.

    Closing a session, or opening one under a chosen id, leaves a tombstone on every decode node in the directory. It
    says that all sessions of that id have ended, except the one that it names. Only a node whose lease has run out can
    miss one. Its replicas are then in doubt, until a router has gathered every tombstone since that time. A node
    forgets its oldest tombstones, and knows how far back it remembers.

    No two clocks are compared. Times travel as ages in seconds, or as a node's own clock that is handed back to it.
    """

    def __init__(self) -> None:
        self._entries = OrderedDict[int, tuple[int, float]]()  # the survivor and the time, the newest last
        self._forgotten_at = -inf  # the time of the newest tombstone that is forgotten
        self._purged_at = -inf

    def add(self, names: Iterable[str] | None, survivor: int, now: float, as_of: float | None = None) -> None:
        """Adds tombstones for these ids, or with None for all. A late message must not overwrite a later close's."""
        if names is None:
            self._purged_at = now
        for name in names or ():
            key, is_late = _key(name), as_of is not None and self.may_have_ended(name, survivor, as_of)
            self._entries[key] = NO_SURVIVOR if is_late else survivor, now
            self._entries.move_to_end(key)
        while len(self._entries) > MAX_TOMBSTONES:
            _, (_, self._forgotten_at) = self._entries.popitem(last=False)

    def may_have_ended(self, name: str, opened: int, since: float) -> bool:
        survivor, time = self._entries.get(_key(name), (opened, -inf))
        return max(self._forgotten_at, self._purged_at, -inf if survivor == opened else time) >= since

    def recent(self, names: list[str], seconds: float, now: float) -> tuple[dict[int, int], float]:
        """The survivors of the last `seconds`, for these ids or else for all; and for how long they are complete."""
        start, entries = now - seconds - CLOSE_SECONDS, self._entries
        if names:
            keys = [key for key in map(_key, names) if key in entries and entries[key][1] >= start]
        else:
            keys = list(takewhile(lambda key: entries[key][1] >= start, reversed(entries)))
        complete = min(seconds, now - self._forgotten_at - CLOSE_SECONDS, now - self._purged_at)
        return {key: entries[key][0] for key in keys}, complete


def _key(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


SecondsLeft = Annotated[float, Meta(ge=0, le=MAX_IDLE_SECONDS)]
NodeTime = Annotated[float, Meta(ge=0, le=1e12)]  # on a node's monotonic clock


class _Rpc(Struct, frozen=True, array_like=True):
    """A call from a router to a decode node, or its reply, which repeats the `call` number."""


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
    has_tenant: bool = False  # `id` is `TENANT/ID`, and that tenant may not fill the node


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
