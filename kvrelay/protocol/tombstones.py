"""Tombstones: how a node that has missed the close of a session comes to know of it.

Closing a session, or opening one under a chosen id, leaves a tombstone on every decode node in the directory. It says
that all sessions of that id have ended, except the one that it names. Only a node whose lease has run out can miss
one. Its copies are then in doubt, until a router has gathered every tombstone since that time.

No two clocks are compared. Times travel as ages in seconds, or as a node's own clock that is handed back to it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import takewhile
from math import inf

from msgspec import Struct
from xxhash import xxh3_64_intdigest

MAX_TOMBSTONES = 2**16
CLOSE_SECONDS = 15.0  # the most from a close's first tombstone to its confirmation; a slower close is done again
NO_SURVIVOR = 0


class Verdict(Enum):
    OPEN = auto()
    CLOSED = auto()
    UNKNOWN = auto()


class Evidence(Struct, frozen=True, array_like=True):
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
