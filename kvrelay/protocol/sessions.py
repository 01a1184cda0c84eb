"""A client's session: a tree of turns, of which several nodes hold copies.

A turn never changes and its name is never used again, so a copy can lack a turn but cannot have a wrong one. Copies
merge in any order to the same result, so routers need not agree on who writes.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, msgpack
from xxhash import xxh3_64_intdigest

from kvrelay.protocol.extras import Count

MAX_TURNS = 1024  # over a session's life, the removed ones included
MAX_TOKENS = 2**20  # in its turns together
MAX_IDLE_SECONDS = 24 * 3600
TOKEN = np.dtype("<i4")
_NAME_BYTES = 512  # about what a turn takes beside its tokens

Id = Annotated[str, Meta(min_length=1, max_length=256)]
Idle = Annotated[float, Meta(gt=0, le=MAX_IDLE_SECONDS)]
Generation = Annotated[int, Meta(ge=0, le=2**62)]  # tells a session from all others that have had its id


class Turn(Struct, frozen=True, array_like=True):
    parent: str | None
    kept: Count  # tokens of the parent's history, which come before these
    prompt: bytes  # of `TOKEN`
    output: bytes

    def __post_init__(self) -> None:
        if len(self.prompt) % TOKEN.itemsize or len(self.output) % TOKEN.itemsize:
            raise ValueError("a turn holds a part of a token")

    @property
    def tokens(self) -> int:
        return (len(self.prompt) + len(self.output)) // TOKEN.itemsize


class Session(Struct, frozen=True, array_like=True):
    """A whole session, or a change to one, as it is sent."""

    opened: Generation
    idle_seconds: Idle
    is_closed: bool = False
    turns: dict[str, Turn] = {}  # by rid; a parent comes before its children
    removed: frozenset[str] = frozenset()


class Summary(Struct, frozen=True, array_like=True):
    """One node's replica of a session, without its turns."""

    opened: Generation
    idle_seconds: Idle
    seconds: float  # until it expires
    names: int  # of turns, the removed ones included
    tokens: int
    digest: int  # is equal for equal replicas
    doubt: float | None = None  # the seconds for which the session may have been closed without this node's knowledge


class Query(Struct, frozen=True, array_like=True):
    """What a request needs to know of a session's history."""

    rid: str | None = None  # the turn that it continues
    replace: bool = False
    new_rids: list[str] = []
    cached: tuple[str | None, int] = (None, 0)  # the name and digest of a turn whose history the router has


class Excerpt(Struct, frozen=True, array_like=True):
    """The answer to a `HistoryQuery`. The history is the first `cached_tokens` of the cached one, and then `rest`."""

    digest: int | None  # of the turn's history; None if the replica lacks the turn
    is_removed: bool = False
    is_name_taken: bool = False
    cached_tokens: Count = 0
    rest: bytes = b""
    output_tokens: Count = 0  # at the end of the history
    replaced: frozenset[str] = frozenset()
    replaced_tokens: int = 0  # in those turns, and in all that follows them


class Change(NamedTuple):
    """What a merge does to a `TurnTree`, and how large the tree is afterwards."""

    added: dict[str, Turn]
    removed: set[str]
    names: int
    tokens: int


class _Entry(NamedTuple):
    turn: Turn
    order: int  # is greater than its parent's
    digest: int  # of the turn and of all that it continues


def size_of(names: int, tokens: int) -> int:
    """The bytes that a replica counts for against a node's limit."""
    return tokens * TOKEN.itemsize + (names + 1) * _NAME_BYTES


class TurnTree:
    """A replica of a session. Adding a turn or answering a query visits only the turns that it concerns."""

    def __init__(self, opened: int, idle_seconds: float) -> None:
        self.opened, self.idle_seconds = opened, idle_seconds
        self.tokens, self._digest = 0, 0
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

    def summary(self, seconds: float, doubt: float | None = None) -> Summary:
        return Summary(self.opened, self.idle_seconds, seconds, self.names, self.tokens, self._digest, doubt)

    def digest_of(self, rid: str | None) -> int | None:
        """The digest of a turn's history, or None if there is no such turn. The empty history has the digest 0."""
        if rid is None:
            return 0
        return entry.digest if (entry := self._entries.get(rid)) else None

    def plan(self, other: Session) -> Change:
        """What merging `other` would change. A turn is removed with its parent, and so are two turns of one name."""
        ours, added = self._entries, dict[str, Turn]()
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
        return Change(added, removed, names, tokens)

    def apply(self, change: Change) -> None:
        for rid, turn in change.added.items():
            entry = self._entries[rid] = _Entry(turn, self.names, _hash(self.digest_of(turn.parent), turn))
            self._children[turn.parent].add(rid)
            self._digest ^= _hash(rid, entry.digest)
        for rid in change.removed:
            if gone := self._entries.pop(rid, None):
                self._children.get(gone.turn.parent, set()).discard(rid)
                self._children.pop(rid, None)
                self._digest ^= _hash(rid, gone.digest)
            self._removed.add(rid)
            self._digest ^= _hash(rid)
        self.tokens = change.tokens

    def excerpt(self, query: Query) -> Excerpt:
        rid, (cached, cached_digest) = query.rid, query.cached
        if (digest := self.digest_of(rid)) is None:
            return Excerpt(None, is_removed=rid in self._removed)
        cached_tokens, rest = self._history(rid, cached if self.digest_of(cached) == cached_digest else None)
        replaced = frozenset(self._children.get(rid, ()) if query.replace else ())
        return Excerpt(
            digest,
            is_name_taken=any(name in self._entries or name in self._removed for name in query.new_rids),
            cached_tokens=cached_tokens,
            rest=rest,
            output_tokens=0 if rid is None else len(self._entries[rid].turn.output) // TOKEN.itemsize,
            replaced=replaced,
            replaced_tokens=self._tokens_in(self._with_descendants(replaced)),
        )

    def _history(self, rid: str | None, cached: str | None) -> tuple[int, bytes]:
        """Walks up from both turns, until what is still wanted of the one's history is a prefix of the other's."""
        entries, pieces = self._entries, []
        wanted, available = (self._length(each) for each in (rid, cached))
        while rid is not None and (rid != cached or wanted > available):
            if cached is not None and entries[cached].order > entries[rid].order:
                turn = entries[cached].turn
                available, cached = min(available, turn.kept), turn.parent
                continue
            turn = entries[rid].turn
            if wanted > turn.kept:
                pieces.append((turn.prompt + turn.output)[: (wanted - turn.kept) * TOKEN.itemsize])
                wanted = turn.kept
            rid = turn.parent
        return 0 if rid is None else min(wanted, MAX_TOKENS), b"".join(reversed(pieces))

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


def _hash(*values: object) -> int:
    return xxh3_64_intdigest(msgpack.encode(values))
