"""Messages over ZeroMQ. A node listens; routers and peers dial it, and are answered on the same connection."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq
from msgspec.structs import replace

from kvrelay.net.auth import ClusterAuth
from kvrelay.protocol.addresses import url
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message, Prefill, Submit

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 100_000  # per connection
MAX_MESSAGE_BYTES = 64 * 2**20

# pyzmq's enums, and its helpers for multipart messages, cost several times what the calls themselves do.
_EVENTS, _POLLIN, _NOBLOCK, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)

_get_option: Any = zmq.Socket.get


def new_incarnation() -> str:
    return secrets.token_hex(8)


class Listener:
    """A node's ROUTER socket, which knows each peer by the incarnation that it dialled with."""

    def __init__(self, envelopes: Envelopes, auth: ClusterAuth, host: str) -> None:
        self._envelopes = envelopes
        self.socket = new_socket(zmq.ROUTER, auth, ipv6=":" in host)
        self.socket.router_mandatory = 1  # tell us when a message cannot be delivered
        self.socket.router_handover = 1  # a peer that redials keeps its identity
        self.socket.linger = 1000  # ms, for the last tokens of a node that has drained
        try:
            self.socket.bind(url("tcp", host, "*"))
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen on {host}: {error.strerror}") from error
        self.port = port_of(self.socket)

    def send(self, peer: str, message: Message) -> bool:
        return _send(self.socket, [peer.encode(), self._envelopes.wrap(peer, message)])

    def receive(self) -> Iterator[Received | Disconnected]:
        for name, envelope, *attached in _pending_frames(self.socket):
            if (sender := name.bytes).isalnum():
                for event in self._envelopes.open(sender.decode(), envelope.bytes):
                    if attached:
                        attach_media(event, [frame.buffer for frame in attached])
                    yield event

    def close(self) -> None:
        self.socket.close()


class Dialer:
    """A DEALER socket to one incarnation, with a monitor that reports disconnects."""

    def __init__(self, envelopes: Envelopes, auth: ClusterAuth, peer: str, address: str) -> None:
        self._envelopes, self._peer, self._address = envelopes, peer, address
        self.queued: list[list[bytes | memoryview]] = []  # the frames of each message
        self.socket = new_socket(zmq.DEALER, auth, ipv6="[" in address)
        self.socket.routing_id = envelopes.incarnation.encode()
        self.socket.linger = 0
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{secrets.token_hex(8)}")
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:  # then every send fails, as it would to any peer that cannot be reached
            log.warning("cannot dial %r: %s", address, error)

    def send(self, message: Message) -> bool:
        self.queue(message)
        return self.flush()

    def queue(self, message: Message) -> None:
        """Encodes a message for the next `flush`."""
        message, attached = detach_media(message)
        self.queued.append([self._envelopes.wrap(self._peer, message), *attached])

    def flush(self) -> bool:
        """Sends the queued messages. If one cannot be sent, it and the rest are dropped, and the result is False."""
        queued, self.queued = self.queued, []
        if all(_send(self.socket, frames, copy=len(frames) == 1) for frames in queued):
            return True
        redial(self.socket, self._address)
        return False

    def messages(self) -> Iterator[Received | Disconnected]:
        """The pending messages, without a check of the monitor. For when only `socket` is readable."""
        for frames in pending_messages(self.socket):
            yield from self._envelopes.open(self._peer, frames[0])

    def receive(self) -> Iterator[Received | Disconnected]:
        broke = bool(
            list(pending_messages(self.monitor))
        )  # read first and reported last, so that no earlier message is lost
        yield from self.messages()
        if broke:
            yield Disconnected(self._peer)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close()
        self.socket.close()


def new_socket(
    kind: int, auth: ClusterAuth, ipv6: bool, context: "zmq.Context[zmq.Socket[bytes]] | None" = None
) -> "zmq.Socket[bytes]":
    context = context or zmq.Context.instance()
    context.max_sockets = 2**15  # a node takes up to five; this counts only before the first is made
    socket = context.socket(kind)
    socket.ipv6 = ipv6
    socket.hwm = MAX_QUEUED_MESSAGES
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    # Left to itself, TCP would back off for minutes in a partition, and hold a vanished host's connection for ever.
    socket.tcp_maxrt, socket.connect_timeout = 10_000, 2000  # ms
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 1  # on, and seconds
    auth.secure(socket, listens=kind in (zmq.ROUTER, zmq.PUB))
    return socket


def redial(socket: "zmq.Socket[bytes]", address: str) -> None:
    """Reconnects. ZeroMQ does so by itself, but not to a peer that broke its protocol or the limit on message size."""
    with suppress(zmq.ZMQError):  # the address could not be dialled the first time either
        socket.disconnect(address)
        socket.connect(address)


def port_of(socket: "zmq.Socket[bytes]") -> int:
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def has_message(socket: "zmq.Socket[bytes]") -> bool:
    return bool(_get_option(socket, _EVENTS) & _POLLIN)


def pending_messages(socket: "zmq.Socket[bytes]") -> Iterator[list[bytes]]:
    return ([frame.bytes for frame in frames] for frames in _pending_frames(socket))


def _pending_frames(socket: "zmq.Socket[bytes]") -> Iterator[list[zmq.Frame]]:
    while _get_option(socket, _EVENTS) & _POLLIN:
        frames = [socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        yield frames


def _send(socket: "zmq.Socket[bytes]", frames: list[bytes | memoryview], copy: bool = True) -> bool:
    """Returns False if the queue to the peer is full, or there is none. A dialer keeps its queue while it redials."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _NOBLOCK | _SNDMORE, copy)
        socket.send(frames[-1], _NOBLOCK, copy)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    return True


def detach_media(message: Message) -> tuple[Message, list[memoryview]]:
    """The message without its media, and the media as separate frames, which only ZeroMQ's own thread copies.

    Within the message they would be copied four times at each hop, while a step loop or a router's streams wait.
    """
    if not (isinstance(message, Submit | Prefill) and (options := message.options) and options.media):
        return message, []
    blanks = [piece.blank() for piece in options.media]
    return replace(message, options=replace(options, media=blanks)), [piece.data for piece in options.media]


def attach_media(event: Received | Disconnected, frames: list[memoryview]) -> None:
    """Puts media frames back into their message. If their number is wrong, the node will refuse the blank media."""
    if isinstance(event, Received) and isinstance(event.message, Submit | Prefill) and event.message.options:
        pieces = event.message.options.media
        if len(pieces) == len(frames):
            pieces[:] = [replace(piece, data=frame) for piece, frame in zip(pieces, frames, strict=True)]
