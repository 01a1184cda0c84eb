"""A node's copies of clients' sessions, within limits and until they expire."""

from collections import OrderedDict
from typing import NamedTuple

from kvrelay.protocol.sessions import MAX_IDLE_SECONDS, MAX_TOKENS, MAX_TURNS, TOKEN, Session

MAX_SESSIONS = 2**13
MAX_BYTES = 2**28
MAX_CLOSED = 2**16  # that are remembered, so that a turn which ends late does not bring its session back
_NAME_BYTES = 512  # about what a turn takes beside its tokens
_SWEEP_SECONDS = 10.0


class _Copy(NamedTuple):
    session: Session
    expires: float
    size: int
    is_behind: bool = False  # there was no room for the last change, which other nodes may have


class Shelf:
    def __init__(self) -> None:
        self._open: dict[str, _Copy] = {}
        self._closed: OrderedDict[str, Session] = OrderedDict()
        self._bytes, self._next_sweep = 0, 0.0

    @property
    def opened(self) -> dict[str, int]:
        return {name: copy.session.opened for name, copy in self._open.items()}

    def get(self, name: str, now: float) -> tuple[Session | None, float]:
        """With the seconds that it has left."""
        if (copy := self._open.get(name)) and copy.expires > now:
            return copy.session, min(copy.expires - now, MAX_IDLE_SECONDS)
        self._drop(name)
        return self._closed.get(name), 0.0

    def is_behind(self, name: str) -> bool:
        return name in self._open and self._open[name].is_behind

    def renew(self, name: str, now: float) -> None:
        if (copy := self._open.get(name)) and copy.expires > now:
            self._open[name] = copy._replace(expires=now + copy.session.idle_seconds)

    def put(self, name: str, theirs: Session, seconds: float, now: float) -> bool:
        """False if there is no room. No open session is ever dropped to make some."""
        ours, left = self.get(name, now)
        session = (ours or theirs).merged(theirs)
        if session.is_closed:
            self._drop(name)
            self._closed[name] = session
            if len(self._closed) > MAX_CLOSED:
                self._closed.popitem(last=False)
            return True
        tokens, names, old = session.tokens, len(session.names), self._open.get(name)
        size = tokens * TOKEN.itemsize + (names + 1) * _NAME_BYTES
        total, sessions = self._bytes + size - (old.size if old else 0), len(self._open) + (old is None)
        if tokens > MAX_TOKENS or names > MAX_TURNS or total > MAX_BYTES or sessions > MAX_SESSIONS:
            if old:
                self._open[name] = old._replace(is_behind=True)
            return False
        _, seconds = max((ours.opened if ours else 0, left), (theirs.opened, seconds))  # of the later session
        self._open[name], self._bytes = _Copy(session, now + seconds, size), total
        self._closed.pop(name, None)
        return True

    def sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            for name in [name for name, copy in self._open.items() if copy.expires <= now]:
                self._drop(name)

    def _drop(self, name: str) -> None:
        if copy := self._open.pop(name, None):
            self._bytes -= copy.size
