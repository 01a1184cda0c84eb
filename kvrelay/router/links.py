"""The router's ZeroMQ connections to its nodes, driven by the event loop."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import zmq

from kvrelay.net.sockets import Dialer, new_incarnation
from kvrelay.net.trust import ClusterAuth
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Message, NodeReport, ReportRequest

log = logging.getLogger(__name__)


def new_room() -> int:
    """Returns a random id for one attempt. Nodes hear from several routers, which must not pick the same one."""
    return secrets.randbits(63) + 1


class NodeLinks:
    def __init__(self, trust: ClusterAuth) -> None:
        self.listeners: list[Callable[[Received | Disconnected], None]] = []
        self._trust, self._envelopes = trust, Envelopes(new_incarnation())
        self._addresses: dict[str, str] = {}  # these three by incarnation
        self._links: dict[str, Dialer] = {}
        self._reported: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._loop = asyncio.get_running_loop()

    def dial(self, node: NodeRecord) -> None:
        """Records the node's address. The first message opens the connection."""
        self._addresses[node.incarnation] = node.address

    def send(self, node: str, message: Message) -> None:
        link = self._links.get(node) or self._open(node)
        if not (link and link.send(message)):
            self._loop.call_soon(self._dispatch, Disconnected(node))
        # The socket's descriptor is edge-triggered, and a send may swallow an edge.
        self._loop.call_soon(self._read, node, Dialer.messages)

    def hang_up(self, node: str) -> None:
        del self._addresses[node]
        self._reported.pop(node, None)
        if link := self._links.pop(node, None):
            for socket in (link.socket, link.monitor):
                self._loop.remove_reader(socket.fileno())
            link.close()

    async def ask(self, nodes: list[str], question: ReportRequest) -> None:
        """Sends each node a message that it answers with a report, and waits up to `PROBE_SECONDS` for the reports."""
        answers = [self._reported[node] for node in nodes]
        for node, answer in zip(nodes, answers, strict=True):
            answer.clear()
            self.send(node, question)
        with suppress(TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                for answer in answers:
                    await answer.wait()

    def _open(self, node: str) -> Dialer | None:
        try:
            link = self._links[node] = Dialer(self._envelopes, self._trust, node, self._addresses[node])
        except zmq.ZMQError as error:  # clients may have taken all descriptors; the next probe tries again
            log.warning("cannot open a socket to %s: %s", self._addresses[node], error)
            return None
        self._loop.add_reader(link.socket.fileno(), self._read, node, Dialer.messages)
        self._loop.add_reader(link.monitor.fileno(), self._read, node, Dialer.receive)
        # A ZeroMQ socket signals nothing until it has been found empty.
        self._loop.call_soon(self._read, node, Dialer.receive)
        return link

    def _read(self, node: str, events: Callable[[Dialer], Iterator[Received | Disconnected]]) -> None:
        for event in list(events(self._links[node])) if node in self._links else ():
            self._dispatch(event)
            if isinstance(event, Received) and isinstance(event.message, NodeReport):
                self._reported[node].set()

    def _dispatch(self, event: Received | Disconnected) -> None:
        for listener in self.listeners:
            listener(event)
