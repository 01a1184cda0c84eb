"""Messages over ZeroMQ. A node listens; whoever wants something of it dials, and is answered on the same connection.

Each message names the incarnation that it is for. ZeroMQ redials by itself, and without the name a process that
took over a dead one's port would act on the dead one's messages.
"""

import logging
import secrets
from collections.abc import Iterator
from typing import cast

import msgspec
import zmq

from kvrelay.protocol import messages
from kvrelay.protocol.addresses import url
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 100_000  # per connection
MAX_MESSAGE_BYTES = 64 * 2**20


def new_incarnation() -> str:
    return secrets.token_hex(8)


class Listener:
    def __init__(self, incarnation: str, host: str) -> None:
        self._name = incarnation.encode()
        self.socket = _socket(zmq.ROUTER, ipv6=":" in host)
        self.socket.router_mandatory = 1  # tell us when a message cannot be delivered
        self.socket.router_handover = 1  # a peer that redials takes its name along
        self.socket.linger = 1000  # ms, for the last tokens of a node that has drained
        try:
            self.socket.bind(url("tcp", host, "*"))
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen on {host}: {error.strerror}") from error
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, peer: str, message: Message) -> bool:
        return _send(self.socket, [peer.encode(), peer.encode(), messages.encode(message)])

    def receive(self) -> Iterator[Received]:
        for sender, *frames in _waiting(self.socket):
            if sender.isalnum() and (message := _open(frames, self._name)):
                yield Received(sender.decode(), message)

    def close(self) -> None:
        self.socket.close()


class Link:
    """A dialled connection to one incarnation."""

    def __init__(self, incarnation: str, peer: str, address: str) -> None:
        self._name, self._peer = incarnation.encode(), peer
        self.socket = _socket(zmq.DEALER, ipv6="[" in address)
        self.socket.routing_id = self._name
        self.socket.linger = 0
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{secrets.token_hex(8)}")
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:  # then every send fails, as it would to any peer that cannot be reached
            log.warning("cannot dial %r: %s", address, error)

    def send(self, message: Message) -> bool:
        return _send(self.socket, [self._peer.encode(), messages.encode(message)])

    def receive(self) -> Iterator[Received | Disconnected]:
        broke = bool(list(_waiting(self.monitor)))  # asked first and told last: what came before the break counts
        for frames in _waiting(self.socket):
            if message := _open(frames, self._name):
                yield Received(self._peer, message)
        if broke:
            yield Disconnected(self._peer)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close()
        self.socket.close()


def _socket(kind: int, ipv6: bool) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.ipv6 = ipv6
    socket.hwm = MAX_QUEUED_MESSAGES
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    return socket


def _send(socket: "zmq.Socket[bytes]", frames: list[bytes]) -> bool:
    """False if the peer is not connected, or has stopped reading."""
    try:
        socket.send_multipart(frames, zmq.NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    return True


def _waiting(socket: "zmq.Socket[bytes]") -> Iterator[list[bytes]]:
    while cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN:
        yield socket.recv_multipart()


def _open(frames: list[bytes], name: bytes) -> Message | None:
    if len(frames) != 2 or frames[0] != name:
        return None
    try:
        message: Message = messages.decode(frames[1])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        log.warning("dropped a malformed message: %r", str(error))
        return None
    return message
