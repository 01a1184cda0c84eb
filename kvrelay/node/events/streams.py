"""Numbers batches of KV events, publishes them, and replays them to whoever has missed some."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
import zmq

from kvrelay.net.events_config import EventsConfig
from kvrelay.net.sockets import new_socket, waiting
from kvrelay.net.trust import Trust
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import CacheChange, Tier
from kvrelay.protocol.kv_events import (
    END_OF_REPLAY,
    MAX_BATCH_PAGES,
    AllBlocksCleared,
    Batch,
    BlockRemoved,
    BlockStored,
    KvEvent,
    events_of,
    in_batches,
)

MAX_BUFFER_BYTES = 64 * 2**20  # of batches that are kept for replay
MAX_LISTED_PAGES = 2**20  # per tier. A shared store does not tell each node what it evicts, so the list needs a bound.
_MAX_REQUEST_BYTES = 2**12


class Stream:
    """Numbered batches of KV events on a PUB socket, with replay on a ROUTER socket. The format is SGLang's."""

    def __init__(self, config: EventsConfig, trust: Trust, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        def open_socket(kind: int, endpoint: str, binds: bool, queued: int) -> "zmq.Socket[bytes]":
            socket = new_socket(kind, trust, "[" in endpoint, context)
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

    def serve(self) -> None:
        """Answers one replay request. One at a time, so that no consumer can delay the live events."""
        if self.replays and (request := next(waiting(self.replays), None)) and [*map(len, request[1:])] == [0, 8]:
            client, _, first = request
            for number, payload in self._replay(int.from_bytes(first, "big")):
                self.replays.send_multipart([client, b"", _encode_number(number), payload], copy=False)
            self.replays.send_multipart([client, b"", END_OF_REPLAY, b""])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        return [event for change in changes for event in events_of(change, with_tokens=True)]

    def _replay(self, first: int) -> Iterable[tuple[int, bytes]]:
        oldest = self._next - len(self._buffer)
        return islice(enumerate(self._buffer, oldest), min(max(0, first - oldest), len(self._buffer)), None)


class RoutersStream(Stream):
    """The KV-event stream for routers. It omits token ids, and fills a gap of any size with a snapshot."""

    def __init__(self, config: EventsConfig, trust: Trust, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        super().__init__(config, trust, context)
        # the cached pages of each tier, oldest first
        self._listed: defaultdict[Tier, dict[int, None]] = defaultdict(dict)
        self._page_size = 0

    def beat(self) -> None:
        """Repeats the last batch number with no events. Otherwise a router could not tell that it missed that batch."""
        if self._next:
            self.live.send_multipart([self._topic, _encode_number(self._next - 1), _encode_batch([])])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        events = [event for change in changes for event in events_of(change, with_tokens=False)]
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
    return msgspec.msgpack.encode(Batch(time.time(), events))
