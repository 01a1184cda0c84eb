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

from kvrelay.net.ports import bind, keep_alive

_TOKEN_BYTES = 16
_GREETING_SECONDS = 60
_SILENCE_SECONDS = 35


class Identity(msgspec.Struct, frozen=True):
    address: str  # numeric
    port: int
    token: bytes  # new at every start


def start_beacon(address: str) -> Identity:
    """Sends each caller the token and then holds the line, for the life of the process."""
    listener = bind(address, 0)
    listener.setblocking(False)
    os.dup(listener.fileno())  # a closed port must mean a dead process, not an interpreter that has begun to shut down
    token = secrets.token_bytes(_TOKEN_BYTES)
    threading.Thread(target=_serve, args=(listener, token), name="beacon", daemon=True).start()
    return Identity(address, listener.getsockname()[1], token)


class GoneError(OSError):
    """The peer's host has answered that the incarnation is no more."""


class Line:
    """A call to a peer's beacon. For as long as it stays up, no successor can have taken the peer's ports."""

    def __init__(self, peer: Identity) -> None:
        self._peer, self._heard = peer, b""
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
        """Raises `OSError` if the line is down. Does not block."""
        try:
            heard = self._socket.recv(_TOKEN_BYTES)
        except BlockingIOError:
            return
        except ConnectionRefusedError as error:
            raise GoneError("its process has exited") from error
        if not heard:
            raise ConnectionError("it has closed the connection")
        self._heard += heard
        if not self._peer.token.startswith(self._heard):
            raise GoneError("another process has taken its place")

    def await_greeting(self) -> None:
        """Returns once the peer has shown that it is the right one, and running."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while self._heard != self._peer.token:
            if not readable.poll(_GREETING_SECONDS * 1000):
                raise TimeoutError(f"it has not answered for {_GREETING_SECONDS} s")
            self.check()

    def close(self) -> None:
        self._socket.close()


def _serve(listener: socket.socket, token: bytes) -> None:
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.data:  # callers send nothing, so this one has hung up
                selector.unregister(key.data)
                key.data.close()
                continue
            try:
                caller, _address = listener.accept()
            except OSError:
                time.sleep(0.1)  # out of descriptors, most likely
                continue
            selector.register(caller, selectors.EVENT_READ, caller)
            with suppress(OSError):
                keep_alive(caller, _SILENCE_SECONDS)
                caller.sendall(token)
