"""Publishes KV events, which say what a node's caches gain and lose, to routers and to outside subscribers."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
import numpy as np
import zmq

from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.events_config import KvEventsConfig
from kvrelay.net.sockets import new_socket, pending_messages, port_of
from kvrelay.protocol.addresses import url
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.pages import (
    END_OF_REPLAY,
    MAX_BATCH_PAGES,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    CacheChange,
    KvEvent,
    KvEventBatch,
    Tier,
    events_of,
    in_batches,
)
from kvrelay.protocol.stats import Counters

MAX_BUFFER_BYTES = 64 * 2**20  # of batches that are kept for replay
MAX_LISTED_PAGES = 2**20  # per tier. A shared store does not tell each node what it evicts, so the list needs a bound.
_MAX_REQUEST_BYTES = 2**12

HEARTBEAT_SECONDS = 1.0
ROUTER_BUFFER_BATCHES = 1024  # kept for replay; also the most that may be queued for one router
_POLL_MS = 20  # the thread polls, so the step loop need not wake it, and several steps make one batch
_CLEARED = CacheChange("cleared", "GPU", np.zeros((0, 0), np.int32))


class KvEventStream:
    """Numbered batches of KV events on a PUB socket, with replay on a ROUTER socket. The format is SGLang's."""

    def __init__(self, config: KvEventsConfig, auth: ClusterAuth, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        def open_socket(kind: int, endpoint: str, binds: bool, queued: int) -> "zmq.Socket[bytes]":
            socket = new_socket(kind, auth, "[" in endpoint, context)
            socket.sndhwm, socket.rcvhwm, socket.maxmsgsize, socket.linger = queued, 16, _MAX_REQUEST_BYTES, 0
            try:
                (socket.bind if binds else socket.connect)(endpoint)
            except zmq.ZMQError as error:
                socket.close()
                raise StartupError(f"cannot publish KV events on {endpoint}: {error.strerror}") from error
            return socket

        self.live, self.replays = open_socket(zmq.PUB, config.endpoint, bool(config.bind), config.hwm), None
        if config.replay_endpoint:
            self.replays = open_socket(zmq.ROUTER, config.replay_endpoint, True, 2 * config.buffer_steps + 2**12)
        self._topic, self._max_batches = config.topic.encode(), config.buffer_steps if self.replays else 0
        self._buffer: deque[bytes] = deque()
        self._next, self._bytes = 0, 0

    def publish(self, changes: list[CacheChange]) -> None:
        for events in in_batches(self._events(changes)):
            self.live.send_multipart([self._topic, _encode_number(self._next), payload := _encode_batch(events)])
            self._buffer.append(payload)
            self._next, self._bytes = self._next + 1, self._bytes + len(payload)
            while len(self._buffer) > self._max_batches or self._bytes > MAX_BUFFER_BYTES:
                self._bytes -= len(self._buffer.popleft())

    def serve_replay(self) -> None:
        """Answers one replay request. One at a time, so that no consumer can delay the live events."""
        if (
            self.replays
            and (request := next(pending_messages(self.replays), None))
            and [*map(len, request[1:])] == [0, 8]
        ):
            client, _, first = request
            for number, payload in self._replay(int.from_bytes(first, "big")):
                self.replays.send_multipart([client, b"", _encode_number(number), payload], copy=False)
            self.replays.send_multipart([client, b"", END_OF_REPLAY, b""])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        return [event for change in changes for event in events_of(change, for_routers=False)]

    def _replay(self, first: int) -> Iterable[tuple[int, bytes]]:
        oldest = self._next - len(self._buffer)
        return islice(enumerate(self._buffer, oldest), min(max(0, first - oldest), len(self._buffer)), None)


class RouterKvEventStream(KvEventStream):
    """The KV-event stream for routers. It omits token ids, and fills a gap of any size with a snapshot."""

    def __init__(self, config: KvEventsConfig, auth: ClusterAuth, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        super().__init__(config, auth, context)
        # the cached pages of each tier, oldest first
        self._listed: defaultdict[Tier, dict[int, None]] = defaultdict(dict)
        self._page_size = 0

    def send_heartbeat(self) -> None:
        """Repeats the last batch number with no events. Otherwise a router could not tell that it missed that batch."""
        if self._next:
            self.live.send_multipart([self._topic, _encode_number(self._next - 1), _encode_batch([])])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        events = [event for change in changes for event in events_of(change, for_routers=True)]
        for event in events:
            self._track(event)
        for tier, pages in self._listed.items():
            while len(pages) > MAX_LISTED_PAGES:
                events.append(BlockRemoved(list(islice(pages, MAX_BATCH_PAGES)), tier))
                self._track(events[-1])
        return events

    def _track(self, event: KvEvent) -> None:
        if isinstance(event, BlockStored):
            self._listed[event.medium].update(dict.fromkeys(event.block_hashes))
            self._page_size = event.block_size
        elif isinstance(event, BlockRemoved):
            for page in event.block_hashes:
                self._listed[event.medium].pop(page, None)
        else:
            self._listed.clear()

    def _replay(self, first: int) -> Iterable[tuple[int, bytes]]:
        return super()._replay(first) if first >= self._next - len(self._buffer) else self._snapshot()

    def _snapshot(self) -> Iterator[tuple[int, bytes]]:
        """Batches that list every cached page. All have the number of the last batch."""
        yield self._next - 1, _encode_batch([AllBlocksCleared()])
        for tier, listed in self._listed.items():
            pages = iter(listed)
            while some := list(islice(pages, MAX_BATCH_PAGES)):
                yield self._next - 1, _encode_batch([BlockStored(some, None, [], self._page_size, None, tier)])


def _encode_number(number: int) -> bytes:
    return number.to_bytes(8, "big")


def _encode_batch(events: list[KvEvent]) -> bytes:
    return msgspec.msgpack.encode(KvEventBatch(time.time(), events))


class KvEventPublisher:
    """Publishes a node's KV events from a thread of its own: to routers, and to the `--kv-events-config` stream."""

    def __init__(self, auth: ClusterAuth, host: str, external: KvEventsConfig) -> None:
        # the mailbox terminates the shared context with each incarnation
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        any_port = url("tcp", host, "*")
        for_routers = KvEventsConfig(
            "zmq", any_port, any_port, buffer_steps=ROUTER_BUFFER_BATCHES, hwm=ROUTER_BUFFER_BATCHES, bind=True
        )
        self._routers = RouterKvEventStream(for_routers, auth, self._context)
        self._streams: list[KvEventStream] = [self._routers]
        if external.publisher == "zmq":
            self._streams.append(KvEventStream(external.resolved(host), NO_AUTH, self._context))
        assert self._routers.replays
        self.ports = port_of(self._routers.live), port_of(self._routers.replays)
        self._steps: deque[list[CacheChange]] = deque()
        self._max_queued_steps, self._is_open = external.max_queue_size, True
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()

    def publish(self, changes: list[CacheChange]) -> None:
        """Queues one step's changes without blocking. On overflow, consumers are told that all blocks were cleared."""
        if len(self._steps) >= self._max_queued_steps:
            self._steps = deque([[_CLEARED, *changes]])
        else:
            self._steps.append(changes)

    def count_and_publish(self, counters: Counters, changes: list[CacheChange]) -> None:
        """As `publish`, and counts the flushes among the changes."""
        counters.flushes += sum(change.kind == "cleared" for change in changes)
        self.publish(changes)

    def publish_cleared(self) -> None:
        self.publish([_CLEARED])

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        self._context.destroy()

    def _run(self) -> None:
        poller, next_heartbeat = zmq.Poller(), 0.0
        for stream in self._streams:
            if stream.replays:
                poller.register(stream.replays, zmq.POLLIN)
        while self._is_open:
            has_replay_request, steps = poller.poll(_POLL_MS), self._steps
            changes = [change for _ in range(len(steps)) for change in steps.popleft()]
            for stream in self._streams:
                if changes:
                    stream.publish(changes)
                if has_replay_request:
                    stream.serve_replay()
            if (now := time.monotonic()) >= next_heartbeat:
                next_heartbeat = now + HEARTBEAT_SECONDS
                self._routers.send_heartbeat()
