"""The step loop's I/O: gathers events from sockets and threads, and carries out a role's actions."""

import os
from collections import deque

import zmq

from kvrelay.net.sockets import Link, Listener
from kvrelay.protocol.directory import RankAddress
from kvrelay.protocol.events import Action, Disconnected, Event, PeerJoined, PeerLeft, Send
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.writers import Writers


class Mailbox:
    def __init__(self, incarnation: str, listener: Listener, backend: Backend, rank: RankAddress) -> None:
        self._incarnation, self._listener = incarnation, listener
        self._writers = Writers(backend, rank, self.post)  # to decode nodes
        self._links: dict[str, Link] = {}  # to prefill nodes
        self._posted: deque[Event] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._bell, zmq.POLLIN)
        self._poller.register(listener.socket, zmq.POLLIN)

    def post(self, event: Event) -> None:
        """From any thread."""
        self._posted.append(event)
        self.wake()

    def wake(self) -> None:
        """From any thread."""
        os.eventfd_write(self._bell, 1)

    def receive(self, timeout: float) -> list[Event]:
        """All that has happened, after waiting up to `timeout` seconds for anything to."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        if self._bell in ready:
            os.eventfd_read(self._bell)
        events: list[Event] = []
        if self._listener.socket in ready:
            events += self._listener.receive()
        for link in self._links.values():
            if link.socket in ready or link.monitor in ready:
                events += link.receive()
        while self._posted:
            events.append(self._posted.popleft())
            self._follow_peers(events[-1])
        return events

    def carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                link = self._links.get(action.peer)
                if not (link.send(action.message) if link else self._listener.send(action.peer, action.message)):
                    self.post(Disconnected(action.peer))
            else:
                self._writers.submit(action)

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._listener.close()
        zmq.Context.instance().term()  # waits for the last messages to leave

    def _follow_peers(self, event: Event) -> None:
        match event:
            case PeerJoined(record) if record.role == "decode":
                self._writers.open(record)
            case PeerJoined(record) if record.incarnation not in self._links:
                link = self._links[record.incarnation] = Link(self._incarnation, record.incarnation, record.address)
                self._poller.register(link.socket, zmq.POLLIN)
                self._poller.register(link.monitor, zmq.POLLIN)
            case PeerLeft(peer, exited):
                self._writers.close(peer)
                # A writer that has only lost its lease keeps its link, as it may yet say that it has stopped.
                if exited and peer in self._links:
                    link = self._links.pop(peer)
                    self._poller.unregister(link.socket)
                    self._poller.unregister(link.monitor)
                    link.close()
