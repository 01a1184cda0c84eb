"""Numbers the messages between two incarnations, so that one which is lost, late or repeated can do no harm.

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
class _Account:
    sent: int = 0
    received: int = 0
    gaps_seen: int = 0
    gaps_told: int = 0


class Envelopes:
    """One for each incarnation, shared by all its sockets."""

    def __init__(self, incarnation: str) -> None:
        self.incarnation = incarnation
        self._accounts: OrderedDict[str, _Account] = OrderedDict()

    def wrap(self, peer: str, message: Message) -> bytes:
        account = self._account(peer)
        account.sent += 1
        return _encode(Envelope(peer, account.sent, account.gaps_seen, message))

    def open(self, peer: str, data: bytes) -> list[Received | Disconnected]:
        try:
            envelope = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("dropped a malformed message: %r", str(error))
            return []
        if envelope.to != self.incarnation or envelope.serial <= (account := self._account(peer)).received:
            return []
        we_missed, they_missed = envelope.serial > account.received + 1, envelope.gaps > account.gaps_told
        account.received, account.gaps_told = envelope.serial, envelope.gaps
        account.gaps_seen += we_missed
        received = Received(peer, envelope.message)
        return [Disconnected(peer), received] if we_missed or they_missed else [received]

    def _account(self, peer: str) -> _Account:
        if peer not in self._accounts:
            self._accounts[peer] = _Account()
            if len(self._accounts) > MAX_PEERS:
                self._accounts.popitem(last=False)
        self._accounts.move_to_end(peer)
        return self._accounts[peer]
