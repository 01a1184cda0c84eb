"""Gathers the evidence that a writer has exited, and that nothing it sent is left in our sockets."""

import os
import time
from contextlib import suppress
from pathlib import Path

from kvrelay.transfer.backends.beacon import ClosedError, GoneError, Identity, Line
from kvrelay.transfer.backends.local import start_time, this_host

_SCAN_SECONDS = 0.4  # between two scans of the sockets: time for a library to store what it has read
_FORGET_SECONDS = 60
_TCP_LISTEN = "0A"


class Exits:
    """Gathers the proof that a writer has exited, and that nothing it sent is left in this process's sockets.

    For one thread, which asks repeatedly. No call blocks.
    """

    def __init__(self) -> None:
        self._watches: dict[Identity, _PeerWatch] = {}

    def has_exited(self, peer: Identity) -> bool:
        now = time.monotonic()
        watch = self._watches.setdefault(peer, _PeerWatch(peer))
        watch.asked_at = now
        for forgotten in [key for key, other in self._watches.items() if now - other.asked_at > _FORGET_SECONDS]:
            self._watches.pop(forgotten).close()
        return watch.is_gone() and watch.is_drained(now)


class _PeerWatch:
    def __init__(self, peer: Identity) -> None:
        self._peer = peer
        self._line: Line | None = None
        self._gone = self._drained = False
        self._has_closed = False  # the last connection on which the peer greeted us ended as it does at an exit
        self._suspects: dict[str, bool] | None = None  # by connection, whether it was empty at the last scan
        self._scanned_at = self.asked_at = 0.0

    def is_gone(self) -> bool:
        if not self._gone:
            try:
                self._line = self._line or Line(self._peer)
                self._line.check()
            except OSError as error:  # a broken connection proves nothing, but the next attempt to connect may
                if self._line and self._line.greeting:
                    self._has_closed = isinstance(error, ClosedError)
                is_refused = isinstance(error, ConnectionRefusedError)
                self._gone = isinstance(error, GoneError) or (is_refused and self._was_seen_to_end())
                self.close()
        return self._gone

    def _was_seen_to_end(self) -> bool:
        """The second piece of evidence that a refusal needs, as a firewall refuses just like a closed port."""
        process = self._peer.process
        if process and process.host == this_host():
            return start_time(process.pid) != process.started
        return self._has_closed

    def is_drained(self, now: float) -> bool:
        """Whether each incoming connection has closed or was empty in two scans in a row. Any may be the writer's."""
        if self._suspects is None:
            self._suspects, self._scanned_at = _incoming_connections(), now
        elif not self._drained and now - self._scanned_at >= _SCAN_SECONDS:
            empty, self._scanned_at = _incoming_connections(), now
            self._suspects = {
                connection: empty[connection]
                for connection, was_empty in self._suspects.items()
                if connection in empty and not (was_empty and empty[connection])
            }
            self._drained = not self._suspects
        return self._drained

    def close(self) -> None:
        if self._line:
            self._line.close()
            self._line = None


def _incoming_connections() -> dict[str, bool]:
    """Each TCP connection to a port on which this process listens, and whether all that came on it has been read."""
    own = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            own.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    ports = {row[1][-4:] for row in rows if row[3] == _TCP_LISTEN and f"socket:[{row[9]}]" in own}
    return {
        f"{local} {remote}": int(queues.partition(":")[2], 16) <= 1  # a FIN counts as one byte
        for _, local, remote, state, queues, *_ in rows
        if state != _TCP_LISTEN and local[-4:] in ports
    }
