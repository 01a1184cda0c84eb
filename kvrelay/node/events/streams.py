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
MAX_LISTED_PAGES = 2**20  # in one tier. A store that is shared does not tell each node what it evicts.
_MAX_REQUEST_BYTES = 2**12


class Stream:
    """As SGLang has it."""

    def __init__(self, config: EventsConfig, trust: Trust, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        def opened(kind: int, endpoint: str, binds: bool, queued: int) -> "zmq.Socket[bytes]":
            socket = new_socket(kind, trust, "[" in endpoint, context)
            socket.sndhwm, socket.rcvhwm, socket.maxmsgsize, socket.linger = queued, 16, _MAX_REQUEST_BYTES, 0
            try:
                (socket.bind if binds else socket.connect)(endpoint)
            except zmq.ZMQError as error:
                socket.close()
                raise StartupError(f"cannot publish KV events on {endpoint}: {error.strerror}") from error
            return socket

        self.live, self.replays = opened(zmq.PUB, config.endpoint, bool(config.bind), config.hwm), None
        if config.replay_endpoint:
            self.replays = opened(zmq.ROUTER, config.replay_endpoint, True, 2 * config.buffer_steps + 2**12)
        self._topic, self._most_batches = config.topic.encode(), config.buffer_steps if self.replays else 0
        self._buffer: deque[bytes] = deque()
        self._next, self._bytes = 0, 0

    def publish(self, changes: list[CacheChange]) -> None:
        for events in in_batches(self._events(changes)):
            self.live.send_multipart([self._topic, _number(self._next), payload := _encoded(events)])
            self._buffer.append(payload)
            self._next, self._bytes = self._next + 1, self._bytes + len(payload)
            while len(self._buffer) > self._most_batches or self._bytes > MAX_BUFFER_BYTES:
                self._bytes -= len(self._buffer.popleft())

    def serve(self) -> None:
        """One request at a time, so that no consumer can hold the live events up."""
        if self.replays and (request := next(waiting(self.replays), None)) and [*map(len, request[1:])] == [0, 8]:
            client, _, first = request
            for number, payload in self._replay(int.from_bytes(first, "big")):
                self.replays.send_multipart([client, b"", _number(number), payload], copy=False)
            self.replays.send_multipart([client, b"", END_OF_REPLAY, b""])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        return [event for change in changes for event in events_of(change, with_tokens=True)]

    def _replay(self, first: int) -> Iterable[tuple[int, bytes]]:
        oldest = self._next - len(self._buffer)
        return islice(enumerate(self._buffer, oldest), min(max(0, first - oldest), len(self._buffer)), None)


class RoutersStream(Stream):
    """It has no token ids, of which routers have no need, and it can make up for any gap."""

    def __init__(self, config: EventsConfig, trust: Trust, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        super().__init__(config, trust, context)
        self._listed: defaultdict[Tier, dict[int, None]] = defaultdict(dict)  # the oldest first
        self._page_size = 0

    def beat(self) -> None:
        """The last number again, with no events. A router that has missed the last batch could not tell otherwise."""
        if self._next:
            self.live.send_multipart([self._topic, _number(self._next - 1), _encoded([])])

    def _events(self, changes: list[CacheChange]) -> list[KvEvent]:
        events = [event for change in changes for event in events_of(change, with_tokens=False)]
        for event in events:
            self._list(event)
        for tier, pages in self._listed.items():
            while len(pages) > MAX_LISTED_PAGES:
                events.append(BlockRemoved(list(islice(pages, MAX_BATCH_PAGES)), tier))
                self._list(events[-1])
        return events

    def _list(self, event: KvEvent) -> None:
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
        """All of its batches bear the last number."""
        yield self._next - 1, _encoded([AllBlocksCleared()])
        for tier, listed in self._listed.items():
            pages = iter(listed)
            while some := list(islice(pages, MAX_BATCH_PAGES)):
                yield self._next - 1, _encoded([BlockStored(some, None, [], self._page_size, None, tier)])


def _number(number: int) -> bytes:
    return number.to_bytes(8, "big")


def _encoded(events: list[KvEvent]) -> bytes:
    return msgspec.msgpack.encode(Batch(time.time(), events))
