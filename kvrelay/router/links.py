"""The router's connection to one node, on the event loop."""

import asyncio
from collections.abc import Callable

from kvrelay.net.sockets import Link
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message


class NodeLink:
    def __init__(self, incarnation: str, node: NodeRecord, on_event: Callable[[Received | Disconnected], None]) -> None:
        self.unanswered_probes = 0
        self.reported = asyncio.Event()
        self._peer, self._on_event = node.incarnation, on_event
        self._link = Link(incarnation, node.incarnation, node.address)
        self._loop = asyncio.get_running_loop()
        self._descriptors = self._link.socket.fileno(), self._link.monitor.fileno()
        for descriptor in self._descriptors:
            self._loop.add_reader(descriptor, self._read)

    def send(self, message: Message) -> None:
        if not self._link.send(message):
            self._loop.call_soon(self._on_event, Disconnected(self._peer))
        self._loop.call_soon(self._read)  # ZeroMQ's descriptor signals edges, and sending may swallow one

    def close(self) -> None:
        for descriptor in self._descriptors:
            self._loop.remove_reader(descriptor)
        self._link.close()

    def _read(self) -> None:
        if not self._link.socket.closed:
            for event in list(self._link.receive()):
                self._on_event(event)
