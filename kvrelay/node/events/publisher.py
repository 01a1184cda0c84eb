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
ROUTERS_BATCHES = 1024  # kept for replay; also the most that may be queued for one router
_POLL_MS = 20  # the thread polls, so the step loop need not wake it, and several steps make one batch
_CLEARED = CacheChange("cleared", "GPU", np.zeros((0, 0), np.int32))


class KvEvents:
    """Publishes a node's KV events from a thread of its own: to routers, and to the `--kv-events-config` stream."""

    def __init__(self, trust: Trust, host: str, external: EventsConfig) -> None:
        # the mailbox terminates the shared context with each incarnation
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        any_port = url("tcp", host, "*")
        for_routers = EventsConfig(
            "zmq", any_port, any_port, buffer_steps=ROUTERS_BATCHES, hwm=ROUTERS_BATCHES, bind=True
        )
        self._routers = RoutersStream(for_routers, trust, self._context)
        self._streams: list[Stream] = [self._routers]
        if external.publisher == "zmq":
            self._streams.append(Stream(external.on(host), NO_TRUST, self._context))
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

    def start_afresh(self) -> None:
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
                    stream.serve()
            if (now := time.monotonic()) >= next_heartbeat:
                next_heartbeat = now + BEAT_SECONDS
                self._routers.beat()
