"""A port that says which incarnation is behind an address, which neither transfer library can tell."""

import os
import secrets
import select
import selectors
import socket
import threading
import time
from contextlib import suppress

import msgspec

from kvrelay.net.library_sockets import reset_on_close
from kvrelay.net.ports import bind, keep_alive
from kvrelay.transfer.backends.local import start_time, this_host

_TOKEN_BYTES, _GENERATION_BYTES = 16, 8
_GREETING_SECONDS = 60
_SILENCE_SECONDS = 35


class Process(msgspec.Struct, frozen=True):
    """Identifies a process, so that a peer in the same kernel and pid namespace can check whether it is running."""

    host: str
    pid: int
    started: int | None


class Identity(msgspec.Struct, frozen=True):
    """The address of a process's beacon, and the token that it answers with."""

    address: str  # numeric
    port: int
    token: bytes  # new at every start
    process: Process | None = None


class Beacon:
    """A TCP port that greets each caller with the token and the generation, and then keeps the connection open.

    A connection is closed in an orderly way only when the process exits, which a firewall's rejection never imitates.
    """

    def __init__(self, address: str) -> None:
        listener = bind(address, 0)
        listener.setblocking(False)
        os.dup(listener.fileno())  # a closed port must mean a dead process, not an interpreter that is shutting down
        process = Process(this_host(), os.getpid(), start_time(os.getpid()))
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


class GoneError(OSError):
    """Another incarnation has answered at the peer's port."""


class ClosedError(ConnectionError):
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
            raise ClosedError("it has closed the connection")
        self.greeting += received
        if not self._peer.token.startswith(self.greeting[:_TOKEN_BYTES]):
            raise GoneError("another process has taken its place")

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
