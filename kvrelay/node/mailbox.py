"""The step loop's input and output: its ZeroMQ sockets, and the one poll in which it waits."""

import math
import os
from collections import deque

import zmq

from kvrelay.faults import Faults
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.sockets import Dialer, Listener
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, NodeEvent, PeerForgotten, PeerJoined, Send
from kvrelay.protocol.messages import HandoffMessage


class Mailbox:
    """Merges messages from routers and peers with the events that other threads post."""

    def __init__(self, auth: ClusterAuth, host: str, faults: Faults) -> None:
        self._auth, self._host, self._faults = auth, host, faults
        self._links: dict[str, Dialer] = {}  # to the nodes that take prefill jobs
        self._posted: deque[NodeEvent] = deque()
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup_fd, zmq.POLLIN)

    def open(self, incarnation: str) -> int:
        """Starts to listen as a new incarnation. Returns the port."""
        self._envelopes = Envelopes(incarnation)
        self._listener = Listener(self._envelopes, self._auth, self._host)
        self._poller.register(self._listener.socket, zmq.POLLIN)
        return self._listener.port

    def post(self, *events: NodeEvent) -> None:
        """Queues events for the step loop, from any thread."""
        self._posted.extend(events)
        self.wake()

    def wake(self) -> None:
        """Ends the step loop's wait, from any thread."""
        os.eventfd_write(self._wakeup_fd, 1)

    def receive(self, timeout: float) -> list[NodeEvent]:
        """All pending events, after waiting up to `timeout` seconds for the first."""
        ready = dict(self._poller.poll(math.ceil(timeout * 1000)))
        if self._wakeup_fd in ready:
            os.eventfd_read(self._wakeup_fd)
        events: list[NodeEvent] = []
        if self._listener.socket in ready:
            events += self._listener.receive()
        for link in self._links.values():
            if link.socket in ready or link.monitor in ready:
                events += link.receive()
        while self._posted:
            match event := self._posted.popleft():
                case PeerJoined(record) if record.takes_prefill_jobs:
                    self._dial(record)
                # A prefill node that has only lost its lease keeps its link: it may still report that its writes ended.
                case PeerForgotten(peer) if peer in self._links:
                    self._close_link(peer)
            events.append(event)
        return events

    def send(self, action: Send) -> None:
        link = self._links.get(action.peer)
        if isinstance(action.message, HandoffMessage) and self._faults.should_fail("lose_message"):
            self._envelopes.wrap(action.peer, action.message)  # uses up a message number, so the peer sees the gap
        elif not (link.send(action.message) if link else self._listener.send(action.peer, action.message)):
            self.post(Disconnected(action.peer))

    def close(self) -> None:
        for peer in list(self._links):
            self._close_link(peer)
        self._poller.unregister(self._listener.socket)
        self._listener.close()
        zmq.Context.instance().term()  # waits for the last messages to leave

    def _dial(self, peer: NodeRecord) -> None:
        if peer.incarnation not in self._links:
            link = self._links[peer.incarnation] = Dialer(self._envelopes, self._auth, peer.incarnation, peer.address)
            self._poller.register(link.socket, zmq.POLLIN)
            self._poller.register(link.monitor, zmq.POLLIN)

    def _close_link(self, peer: str) -> None:
        link = self._links.pop(peer)
        self._poller.unregister(link.socket)
        self._poller.unregister(link.monitor)
        link.close()
