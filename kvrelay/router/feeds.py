"""Keeps the index in step with every node's KV events, on the event loop, a little at a time."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq

from kvrelay.net.sockets import has_message, new_socket, redial, waiting
from kvrelay.net.trust import Trust
from kvrelay.protocol.directory import EventsAddress
from kvrelay.protocol.kv_events import END_OF_REPLAY, Batch, BlockRemoved, BlockStored, KvEvent
from kvrelay.router.routing.index import PrefixIndex
from kvrelay.router.routing.roster import Roster

log = logging.getLogger(__name__)

SILENT_TICKS = 10  # without a message, after which a socket is dialled again. A node sends one each second.
_QUEUED_BATCHES = 256  # from one node; what is dropped beyond them is a gap like any other
_TURN_SECONDS = 0.001

_decode = msgspec.msgpack.Decoder(Batch).decode


class Feed:
    """One node's events. It begins with a replay, and live batches wait in their socket while one is under way."""

    def __init__(
        self, node: str, address: EventsAddress, trust: Trust, index: PrefixIndex, wake: Callable[["Feed"], None]
    ) -> None:
        self._node, self._address, self._trust, self._index, self._wake = node, address, trust, index, wake
        self._loop = asyncio.get_running_loop()
        self._live = self._dial(zmq.SUB, address.live)
        self._live.subscribe(b"")
        self._replay: zmq.Socket[bytes] | None = None
        self._next = self._replayed = self._silent_ticks = 0
        self._catch_up()

    def has_news(self) -> bool:
        is_live = has_message(self._live)  # asked in any case, or its descriptor would go on signalling
        return has_message(self._replay) if self._replay else is_live

    def take_one(self) -> None:
        if not (frames := next(waiting(self._replay or self._live), None)):
            return
        self._silent_ticks = 0
        try:
            _, number, payload = frames
            events = [] if number == END_OF_REPLAY else _decode(payload).events
        except (ValueError, RecursionError) as error:
            log.warning("dropped a malformed KV event: %r", str(error))
            return
        if not self._replay:
            self._take_live(int.from_bytes(number, "big"), events)
        elif number == END_OF_REPLAY:  # only now, as half a snapshot must not pass for a whole one
            self._next = self._replayed
            self._end_replay()
        else:
            self._replayed = int.from_bytes(number, "big") + 1
            self._apply(events)

    def tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks <= SILENT_TICKS:
            return
        if self._replay:
            self._catch_up()
        else:  # the first batch that comes then shows whether any were missed
            self._silent_ticks = 0
            redial(self._live, self._address.live)
            self._wake(self)

    def close(self) -> None:
        self._end_replay()
        self._hang_up(self._live)

    def _take_live(self, number: int, events: list[KvEvent]) -> None:
        if number == self._next and events:  # without any, it is the node's beat
            self._next += 1
            self._apply(events)
        elif number >= self._next:
            self._catch_up()

    def _apply(self, events: list[KvEvent]) -> None:
        for event in events:
            if isinstance(event, BlockStored):
                self._index.store(self._node, event.medium, event.block_hashes)
            elif isinstance(event, BlockRemoved):
                self._index.remove(self._node, event.medium, event.block_hashes)
            else:
                self._index.clear(self._node)

    def _catch_up(self) -> None:
        """On a new socket each time, which no late answer can reach."""
        self._end_replay()
        self._replayed, self._silent_ticks = self._next, 0
        with suppress(zmq.ZMQError):  # it cannot be dialled, or descriptors are short; the node's beat brings us back
            self._replay = self._dial(zmq.DEALER, self._address.replay)
            self._replay.send_multipart([b"", self._next.to_bytes(8, "big")], zmq.NOBLOCK)
        self._wake(self)  # until found empty, a socket signals nothing

    def _end_replay(self) -> None:
        if self._replay:
            self._hang_up(self._replay)
            self._replay = None

    def _dial(self, kind: int, address: str) -> "zmq.Socket[bytes]":
        socket = new_socket(kind, self._trust, ipv6="[" in address)
        socket.linger, socket.rcvhwm = 0, _QUEUED_BATCHES
        with suppress(zmq.ZMQError):  # the link to the same host has the same trouble, and logs it
            socket.connect(address)
        self._loop.add_reader(socket.fileno(), self._wake, self)
        return socket

    def _hang_up(self, socket: "zmq.Socket[bytes]") -> None:
        self._loop.remove_reader(socket.fileno())
        socket.close()


class Feeds:
    def __init__(self, roster: Roster, trust: Trust) -> None:
        self._roster, self._trust = roster, trust
        self._feeds: dict[str, Feed] = {}
        self._is_behind = False
        self._ready: dict[Feed, None] = {}  # in the order of their turns
        self._loop = asyncio.get_running_loop()

    def follow(self) -> None:
        """After the roster has followed the directory."""
        nodes, self._is_behind = self._roster.nodes, False
        for name in nodes.keys() - self._feeds.keys():
            if address := nodes[name].record.events:
                try:
                    self._feeds[name] = Feed(name, address, self._trust, self._roster.index, self._wake)
                except zmq.ZMQError:  # descriptors are short
                    self._is_behind = True

    def tick(self) -> None:
        """After the roster's, in which it forgets nodes."""
        for name in self._feeds.keys() - self._roster.nodes.keys():
            self._ready.pop(self._feeds[name], None)
            self._feeds.pop(name).close()
        for feed in self._feeds.values():
            feed.tick()
        if self._is_behind:
            self.follow()

    def _wake(self, feed: Feed) -> None:
        if feed.has_news():
            if not self._ready:
                self._loop.call_soon(self._take_turns)
            self._ready[feed] = None

    def _take_turns(self) -> None:
        """A router that starts hears of all that the cluster has cached at once, and must serve meanwhile."""
        deadline = time.monotonic() + _TURN_SECONDS
        while self._ready and time.monotonic() < deadline:
            feed = next(iter(self._ready))
            feed.take_one()
            del self._ready[feed]
            if feed.has_news():
                self._ready[feed] = None
        if self._ready:
            self._loop.call_soon(self._take_turns)
