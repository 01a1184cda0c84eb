"""What a router's workers are given before they fork."""

import multiprocessing
import secrets
import socket
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore

_MAX_SEMAPHORE = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Seat:
    local: socket.socket  # on which this worker listens to the others
    addresses: list[str]  # of all workers' local sockets
    places: Semaphore  # for requests, in all workers together


class Seats:
    def __init__(self, listeners: list[socket.socket], max_requests: int) -> None:
        name = f"\0kvrelay-router-{secrets.token_hex(8)}"  # abstract, so no crash leaves a file behind
        self._addresses = [f"{name}-{index}" for index in range(len(listeners))]
        self._places = multiprocessing.get_context("fork").Semaphore(min(max_requests, _MAX_SEMAPHORE))
        self._sockets = [(each, _listen(address)) for each, address in zip(listeners, self._addresses, strict=True)]

    def take(self, index: int) -> tuple[socket.socket, Seat]:
        """In a worker: its listener on the router's port, and its seat."""
        public, local = self._sockets.pop(index)
        self.close()
        return public, Seat(local, self._addresses, self._places)

    def close(self) -> None:
        """A listener goes on queueing connections for as long as any process has it open."""
        for public, local in self._sockets:
            public.close()
            local.close()


def _listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener
