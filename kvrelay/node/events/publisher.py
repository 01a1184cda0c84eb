"""Publishes what a node's caches gain and lose, on a thread of its own: to routers, and to whom else it is told to."""

import threading
import time
from collections import deque

import numpy as np
import zmq

from kvrelay.net.events_config import EventsConfig
from kvrelay.net.sockets import port_of
from kvrelay.net.trust import NO_TRUST, Trust
from kvrelay.node.events.streams import RoutersStream, Stream
from kvrelay.protocol.addresses import url
from kvrelay.protocol.events import CacheChange

BEAT_SECONDS = 1.0
ROUTERS_BATCHES = 1024  # that are kept for replay, and that may wait for one router
_GATHER_MS = 20  # the step loop wakes nobody, and a router hears of several steps at once
_CLEARED = CacheChange("cleared", "GPU", np.zeros((0, 0), np.int32))


class KvEvents:
    def __init__(self, trust: Trust, host: str, outside: EventsConfig) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # the mailbox ends the shared one with each role
        free = url("tcp", host, "*")
        own = EventsConfig("zmq", free, free, buffer_steps=ROUTERS_BATCHES, hwm=ROUTERS_BATCHES, bind=True)
        self._routers = RoutersStream(own, trust, self._context)
        self._streams: list[Stream] = [self._routers]
        if outside.publisher == "zmq":
            self._streams.append(Stream(outside.on(host), NO_TRUST, self._context))
        assert self._routers.replays
        self.ports = port_of(self._routers.live), port_of(self._routers.replays)
        self._steps: deque[list[CacheChange]] = deque()
        self._most_steps, self._is_open = outside.max_queue_size, True
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()

    def publish(self, changes: list[CacheChange]) -> None:
        """From the step loop, which never waits. If too much is queued, consumers are told to forget what they knew."""
        if len(self._steps) >= self._most_steps:
            self._steps = deque([[_CLEARED, *changes]])
        else:
            self._steps.append(changes)

    def start_afresh(self) -> None:
        self.publish([_CLEARED])

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        self._context.destroy()

    def _run(self) -> None:
        poller, beat_at = zmq.Poller(), 0.0
        for stream in self._streams:
            if stream.replays:
                poller.register(stream.replays, zmq.POLLIN)
        while self._is_open:
            is_asked, steps = poller.poll(_GATHER_MS), self._steps
            changes = [change for _ in range(len(steps)) for change in steps.popleft()]
            for stream in self._streams:
                if changes:
                    stream.publish(changes)
                if is_asked:
                    stream.serve()
            if (now := time.monotonic()) >= beat_at:
                beat_at = now + BEAT_SECONDS
                self._routers.beat()
