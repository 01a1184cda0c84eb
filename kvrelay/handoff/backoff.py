"""Exponential backoff for a writer that has stranded pages: left them in a live peer's quarantine for good.

A write that times out may land at any time, so the peer gets those pages back only by a restart. Paired with each
restarted peer at once, a writer with a bad link would wear out one after another. A circuit breaker does not see this,
as it knows only pairs of incarnations, and the writer's other hand-offs may well succeed.
"""

from collections.abc import Iterable

FIRST_SECONDS, LONGEST_SECONDS = 30.0, 3600.0
_FACTOR = 4


class WriterBackoff:
    """Once a peer with stranded pages has left, the writer keeps its other peers, but takes no new one for a while."""

    def __init__(self) -> None:
        self.only_peers: frozenset[str] | None = None  # to which it writes; None for all
        self._stranded: dict[str, frozenset[str]] = {}  # by peer: all peers at the time
        self._last_peers = frozenset[str]()  # the latest `only_peers`
        self._seconds, self._until = 0.0, 0.0

    def allows(self, peer: str) -> bool:
        return self.only_peers is None or peer in self.only_peers

    def note_stranded(self, peer: str, peers: Iterable[str]) -> None:
        self._stranded.setdefault(peer, frozenset(peers))

    def note_left(self, peer: str, now: float) -> None:
        if (peers := self._stranded.pop(peer, None)) is None:
            return
        if now > self._until + LONGEST_SECONDS or not self._seconds:
            self._seconds = FIRST_SECONDS
        elif peer not in self._last_peers:  # one fault can strand pages on many peers, and counts once
            self._seconds = min(_FACTOR * self._seconds, LONGEST_SECONDS)
        self.only_peers = self._last_peers = peers
        self._until = now + self._seconds

    def advance(self, now: float) -> None:
        if now >= self._until:
            self.only_peers = None
