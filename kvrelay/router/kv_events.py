"""Subscribes to every node's KV-cache events and applies them to the router's prefix index.

The work runs on the event loop in short time slices, so that it does not stall streams.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq

from kvrelay.net.sockets import has_message, new_socket, pending_messages, redial
from kvrelay.net.trust import ClusterAuth
from kvrelay.protocol.directory import EventsAddress
from kvrelay.protocol.kv_events import END_OF_REPLAY, BlockRemoved, BlockStored, KvEvent, KvEventBatch
from kvrelay.router.routing.prefix_index import PrefixIndex
from kvrelay.router.routing.roster import NodeRegistry

log = logging.getLogger(__name__)

# A node sends a heartbeat each second. After this many ticks without a message, its socket is reconnected.
SILENT_TICKS = 10
_QUEUED_BATCHES = 256  # Per node. Batches dropped beyond this limit leave a gap, which a replay fills.
_TIME_SLICE_SECONDS = 0.001

_decode = msgspec.msgpack.Decoder(KvEventBatch).decode


class KvEventFeed:
    """One node's KV events. The stream starts with a replay; live batches queue in their socket during a replay."""

    def __init__(
        self,
        node: str,
        address: EventsAddress,
        trust: ClusterAuth,
        index: PrefixIndex,
        wake: Callable[["KvEventFeed"], None],
    ) -> None:
        self._node, self._address, self._trust, self._index, self._wake = node, address, trust, index, wake
        self._loop = asyncio.get_running_loop()
        self._live = self._connect(zmq.SUB, address.live)
        self._live.subscribe(b"")
        self._replay: zmq.Socket[bytes] | None = None
        self._next = self._replayed = self._silent_ticks = 0
        self._request_replay()

    def has_news(self) -> bool:
        is_live = has_message(self._live)  # Always poll it, or its descriptor would keep signalling.
        return has_message(self._replay) if self._replay else is_live

    def take_one(self) -> None:
        if not (frames := next(pending_messages(self._replay or self._live), None)):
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
        elif number == END_OF_REPLAY:  # Advance only now, so that half a snapshot does not pass for a whole one.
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
            self._request_replay()
        else:  # The first batch after reconnecting shows whether any were missed.
            self._silent_ticks = 0
            redial(self._live, self._address.live)
            self._wake(self)

    def close(self) -> None:
        self._end_replay()
        self._close_socket(self._live)

    def _take_live(self, number: int, events: list[KvEvent]) -> None:
        if number == self._next and events:  # A batch without events is a heartbeat.
            self._next += 1
            self._apply(events)
        elif number >= self._next:
            self._request_replay()

    def _apply(self, events: list[KvEvent]) -> None:
        for event in events:
            if isinstance(event, BlockStored):
                self._index.store(self._node, event.medium, event.block_hashes)
            elif isinstance(event, BlockRemoved):
                self._index.remove(self._node, event.medium, event.block_hashes)
            else:
                self._index.clear(self._node)

    def _request_replay(self) -> None:
        """Requests a replay, each time on a new socket, which no late response to an earlier request can reach."""
        self._end_replay()
        self._replayed, self._silent_ticks = self._next, 0
        with suppress(zmq.ZMQError):  # If the socket cannot be opened, the node's next heartbeat triggers another try.
            self._replay = self._connect(zmq.DEALER, self._address.replay)
            self._replay.send_multipart([b"", self._next.to_bytes(8, "big")], zmq.NOBLOCK)
        self._wake(self)  # A ZeroMQ socket signals nothing until it has been found empty.

    def _end_replay(self) -> None:
        if self._replay:
            self._close_socket(self._replay)
            self._replay = None

    def _connect(self, kind: int, address: str) -> "zmq.Socket[bytes]":
        socket = new_socket(kind, self._trust, ipv6="[" in address)
        socket.linger, socket.rcvhwm = 0, _QUEUED_BATCHES
        with suppress(zmq.ZMQError):  # The node's link fails in the same way, and logs it.
            socket.connect(address)
        self._loop.add_reader(socket.fileno(), self._wake, self)
        return socket

    def _close_socket(self, socket: "zmq.Socket[bytes]") -> None:
        self._loop.remove_reader(socket.fileno())
        socket.close()


class KvEventSubscriber:
    def __init__(self, registry: NodeRegistry, trust: ClusterAuth) -> None:
        self._registry, self._trust = registry, trust
        self._feeds: dict[str, KvEventFeed] = {}
        self._must_resubscribe = False
        self._ready: dict[KvEventFeed, None] = {}  # an ordered set, served round-robin
        self._loop = asyncio.get_running_loop()

    def subscribe_to_new_nodes(self) -> None:
        """Call it after the registry has taken in a new directory."""
        nodes, self._must_resubscribe = self._registry.nodes, False
        for name in nodes.keys() - self._feeds.keys():
            if address := nodes[name].record.events:
                try:
                    self._feeds[name] = KvEventFeed(name, address, self._trust, self._registry.index, self._wake)
                except zmq.ZMQError:  # out of file descriptors
                    self._must_resubscribe = True

    def tick(self) -> None:
        """Call it after the registry's own tick, which is what removes nodes."""
        for name in self._feeds.keys() - self._registry.nodes.keys():
            self._ready.pop(self._feeds[name], None)
            self._feeds.pop(name).close()
        for stream in self._feeds.values():
            stream.tick()
        if self._must_resubscribe:
            self.subscribe_to_new_nodes()

    def _wake(self, stream: KvEventFeed) -> None:
        if stream.has_news():
            if not self._ready:
                self._loop.call_soon(self._process_ready)
            self._ready[stream] = None

    def _process_ready(self) -> None:
        """Runs one time slice. A new router gets the whole cluster's cache contents at once, and must keep serving."""
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        while self._ready and time.monotonic() < deadline:
            stream = next(iter(self._ready))
            stream.take_one()
            del self._ready[stream]
            if stream.has_news():
                self._ready[stream] = None
        if self._ready:
            self._loop.call_soon(self._process_ready)
