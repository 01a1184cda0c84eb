"""Peer identity and proof of exit for the network backends.

Neither transfer library can tell which process is behind an address. So each process runs a beacon: a port that
answers with a token which is new at every start.
"""

import os
import secrets
import select
import selectors
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from kvrelay.net.ports import bind, keep_alive, reset_on_close
from kvrelay.transfer.backends.local import start_time, this_host

_TOKEN_BYTES, _GENERATION_BYTES = 16, 8
_GREETING_SECONDS = 60
_SILENCE_SECONDS = 35

_SCAN_SECONDS = 0.4  # between two scans of the sockets: time for a library to store what it has read
_FORGET_SECONDS = 60
_TCP_LISTEN = "0A"


class ProcessIdentity(msgspec.Struct, frozen=True):
    """Identifies a process, so that a peer in the same kernel and pid namespace can check whether it is running."""

    host: str
    pid: int
    started: int | None


class Identity(msgspec.Struct, frozen=True):
    """The address of a process's beacon, and the token that it answers with."""

    address: str  # numeric
    port: int
    token: bytes  # new at every start
    process: ProcessIdentity | None = None


class Beacon:
    """A TCP port that greets each caller with the token and the generation, and then keeps the connection open.

    A connection is closed in an orderly way only when the process exits, which a firewall's rejection never imitates.
    """

    def __init__(self, address: str) -> None:
        listener = bind(address, 0)
        listener.setblocking(False)
        os.dup(listener.fileno())  # a closed port must mean a dead process, not an interpreter that is shutting down
        process = ProcessIdentity(this_host(), os.getpid(), start_time(os.getpid()))
        self.identity = Identity(address, listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES), process)
        self.generation = 0  # how often the process has freed its memory
        self._callers: set[socket.socket] = set()
        self._selector, self._lock = selectors.DefaultSelector(), threading.Lock()
        threading.Thread(target=self._serve, args=(listener,), name="beacon", daemon=True).start()

    def next_generation(self) -> None:
        """Resets all connections, so that each writer checks the generation again before it writes."""
        with self._lock:
            self.generation += 1
            for caller in list(self._callers):
                self._reset(caller)

    def _reset(self, caller: socket.socket) -> None:
        if caller in self._callers:
            self._callers.remove(caller)
            self._selector.unregister(caller)
            reset_on_close(caller)
            caller.close()

    def _serve(self, listener: socket.socket) -> None:
        self._selector.register(listener, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select():
                if key.data:  # callers send nothing, so this connection has ended
                    with self._lock:
                        self._reset(key.data)
                    continue
                try:
                    caller, _address = listener.accept()
                except OSError:
                    time.sleep(0.1)  # out of descriptors, most likely
                    continue
                with self._lock, suppress(OSError):
                    self._selector.register(caller, selectors.EVENT_READ, caller)
                    self._callers.add(caller)
                    keep_alive(caller, _SILENCE_SECONDS)
                    caller.sendall(self.identity.token + self.generation.to_bytes(_GENERATION_BYTES))


class PeerReplacedError(OSError):
    """Another incarnation has answered at the peer's port."""


class OrderlyCloseError(ConnectionError):
    """The peer closed the beacon connection in an orderly way."""


class Line:
    """A connection to a peer's beacon. For as long as it stays up, no successor can have taken the peer's ports."""

    def __init__(self, peer: Identity) -> None:
        self._peer, self.greeting = peer, b""
        self._socket = socket.socket(socket.AF_INET6 if ":" in peer.address else socket.AF_INET)
        keep_alive(self._socket, _SILENCE_SECONDS)
        self._socket.setblocking(False)
        try:
            self._socket.connect((peer.address, peer.port))
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            raise

    def check(self) -> None:
        """Raises `OSError` if the connection is down. Does not block."""
        try:
            received = self._socket.recv(_TOKEN_BYTES + _GENERATION_BYTES)
        except BlockingIOError:
            return
        except ConnectionRefusedError as error:
            raise ConnectionRefusedError("its process has exited, or a firewall rejects its beacon's port") from error
        if not received:
            raise OrderlyCloseError("it has closed the connection")
        self.greeting += received
        if not self._peer.token.startswith(self.greeting[:_TOKEN_BYTES]):
            raise PeerReplacedError("another process has taken its place")

    def await_greeting(self, generation: int) -> None:
        """Returns once the peer has shown that it is the right one, running, and still has that generation's memory."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while len(self.greeting) < _TOKEN_BYTES + _GENERATION_BYTES:
            if not readable.poll(_GREETING_SECONDS * 1000):
                raise TimeoutError(f"it has not answered for {_GREETING_SECONDS} s")
            self.check()
        if int.from_bytes(self.greeting[_TOKEN_BYTES:]) != generation:
            raise OSError("it has freed the memory that this endpoint names")

    def close(self) -> None:
        self._socket.close()


class ExitDetector:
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
                    self._has_closed = isinstance(error, OrderlyCloseError)
                is_refused = isinstance(error, ConnectionRefusedError)
                self._gone = isinstance(error, PeerReplacedError) or (is_refused and self._was_seen_to_end())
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
