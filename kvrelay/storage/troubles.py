"""What a store has to tell of its troubles: a line in the log now and then, and the pages that it has lost."""

import logging
import threading
import time
from collections import deque

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0
_MAX_LOST_PAGES = 2**18  # kept until somebody takes them


class Troubles:
    """A storage's rate-limited warnings, and the digests of the pages that it has lost."""

    def __init__(self, store: str) -> None:
        self._store, self._lock = store, threading.Lock()
        self._quiet_until: dict[str, float] = {}
        self._lost: deque[bytes] = deque(maxlen=_MAX_LOST_PAGES)

    def warn(self, kind: str, cause: object) -> None:
        """Logs at most one line a minute for each `kind`."""
        with self._lock:
            if (now := time.monotonic()) < self._quiet_until.get(kind, 0):
                return
            self._quiet_until[kind] = now + _QUIET_SECONDS
        log.warning("%s %s (%s): what it lacks is recomputed", self._store, kind, cause)

    def lose(self, digest: bytes) -> None:
        self._lost.append(digest)

    def take_lost(self) -> list[bytes]:
        with self._lock:
            return [self._lost.popleft() for _ in range(len(self._lost))]
