"""Serial numbers on the messages between two incarnations, which make a lost, late or repeated message harmless.

A late or repeated message is dropped. A lost one becomes `Disconnected` at both ends: at the receiver with the next
message, and at the sender with the next one back. Whoever waits for a peer probes it, so there always is a next one.
"""

import logging
from collections import OrderedDict
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message

log = logging.getLogger(__name__)

MAX_PEERS = 2**16  # incarnations that are remembered, of which all but a few have long ended


class Envelope(Struct, frozen=True, array_like=True):
    to: str  # ZeroMQ redials by itself, and may reach a process that took over a dead one's port
    serial: int
    gaps: int  # that the sender has seen in the receiver's serials
    message: Message


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


@dataclass(slots=True)
class _PeerSerials:
    sent: int = 0
    received: int = 0
    gaps_seen: int = 0
    gaps_reported: int = 0


class Envelopes:
    """Encodes and decodes one incarnation's messages. All its sockets share one instance."""

    def __init__(self, incarnation: str) -> None:
        self.incarnation = incarnation
        self._serials: OrderedDict[str, _PeerSerials] = OrderedDict()

    def wrap(self, peer: str, message: Message) -> bytes:
        serials = self._serials_of(peer)
        serials.sent += 1
        return _encode(Envelope(peer, serials.sent, serials.gaps_seen, message))

    def open(self, peer: str, data: bytes) -> list[Received | Disconnected]:
        try:
            envelope = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("dropped a malformed message: %r", str(error))
            return []
        if envelope.to != self.incarnation or envelope.serial <= (serials := self._serials_of(peer)).received:
            return []
        we_missed, they_missed = envelope.serial > serials.received + 1, envelope.gaps > serials.gaps_reported
        serials.received, serials.gaps_reported = envelope.serial, envelope.gaps
        serials.gaps_seen += we_missed
        received = Received(peer, envelope.message)
        return [Disconnected(peer), received] if we_missed or they_missed else [received]

    def _serials_of(self, peer: str) -> _PeerSerials:
        if peer not in self._serials:
            self._serials[peer] = _PeerSerials()
            if len(self._serials) > MAX_PEERS:
                self._serials.popitem(last=False)
        self._serials.move_to_end(peer)
        return self._serials[peer]
