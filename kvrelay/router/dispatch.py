"""Sends sequences to nodes and brings their news back, while following who is alive."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kvrelay.net.sockets import new_incarnation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Abort, Probe, Refused, Report, Submit, Update, Updates
from kvrelay.router.links import NodeLink
from kvrelay.router.pairing import NodeView, Pair, Pairing
from kvrelay.router.retries import Course

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
_SILENT_PROBES = 10  # counted, not timed, so that a router that was itself stopped blames nobody

News = Update | Refused


@dataclass(slots=True)
class _Attempt:
    course: Course
    pair: Pair
    prefill: str | None
    on_news: Callable[[News], None]


class Dispatcher:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.retries = 0
        self.lost: set[str] = set()  # nodes that have stopped answering, but whose leases have not run out
        self._incarnation = new_incarnation()
        self._listed: set[str] = set()
        self._links: dict[str, NodeLink] = {}
        self._attempts: dict[int, _Attempt] = {}  # by room
        self._rooms: dict[Course, int] = {}

    def submit(self, course: Course, on_news: Callable[[News], None]) -> None:
        """`on_news` hears of the sequence until it finishes, is refused for good, or is aborted."""
        prompt, sampling = course.rest()
        pair = self.pairing.pair(course)
        room = self._rooms[course] = secrets.randbits(63) + 1
        prefill = pair.prefill.record.incarnation if pair.prefill else None
        self._attempts[room] = _Attempt(course, pair, prefill, on_news)
        self._links[pair.decode.record.incarnation].send(Submit(room, prompt, sampling, prefill))

    def abort(self, course: Course) -> None:
        if room := self._rooms.get(course):
            self._links[self._end(room).pair.decode.record.incarnation].send(Abort(room))

    def refuse_all(self, reason: str) -> None:
        for room, attempt in list(self._attempts.items()):
            self.abort(attempt.course)
            attempt.on_news(Refused(room, reason, 503))

    def follow(self, nodes: dict[str, NodeRecord]) -> None:
        """Takes a new copy of the directory."""
        for incarnation, record in nodes.items():
            if incarnation not in self._links:
                self.pairing.nodes[incarnation] = NodeView(record)
                self._links[incarnation] = NodeLink(self._incarnation, record, self._on_event)
                self._links[incarnation].send(Probe())
        self._listed = set(nodes)

    async def probe(self) -> None:
        """Runs until it is cancelled. A node is forgotten once it is both silent and out of the directory."""
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            for incarnation, link in list(self._links.items()):
                link.unanswered_probes += 1
                if link.unanswered_probes > _SILENT_PROBES:
                    self._lose(incarnation, "has stopped answering")
                if incarnation in self.lost and incarnation not in self._listed:
                    self._links.pop(incarnation).close()
                    del self.pairing.nodes[incarnation]
                    self.lost.remove(incarnation)
                else:
                    link.send(Probe())

    async def refresh(self) -> None:
        """Has every node report now, and waits briefly for those that answer."""
        links = [link for incarnation, link in self._links.items() if incarnation not in self.lost]
        for link in links:
            link.reported.clear()
            link.send(Probe())
        with suppress(TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                for link in links:
                    await link.reported.wait()

    def _on_event(self, event: Received | Disconnected) -> None:
        match event:
            case Received(_, Updates(updates)):
                for update in updates:
                    self._deliver(update)
            case Received(node, Refused(room, reason, status)) if room in self._attempts:
                attempt = self._end(room)
                if status < 500:
                    attempt.on_news(Refused(room, reason, status))
                else:
                    self._retry(attempt, room, attempt.prefill if status == 502 and attempt.prefill else node, reason)
            case Received(node, Report() as report):
                self.pairing.nodes[node].note(report)
                self.lost.discard(node)
                self._links[node].unanswered_probes = 0
                self._links[node].reported.set()
            case Disconnected(node) if node in self._links:
                self._lose(node, "has closed its connection")

    def _deliver(self, update: Update) -> None:
        if attempt := self._attempts.get(update.room):
            attempt.pair.prefilled()
            if update.finish:
                self._end(update.room)
            attempt.on_news(attempt.course.deliver(update, attempt.pair.decode.record.fingerprint))

    def _end(self, room: int) -> _Attempt:
        attempt = self._attempts.pop(room)
        del self._rooms[attempt.course]
        attempt.pair.ended()
        return attempt

    def _retry(self, attempt: _Attempt, room: int, culprit: str, reason: str) -> None:
        with suppress(RequestError):  # no other node can take it, and the client is told what went wrong
            if attempt.course.may_retry_without(culprit):
                self.submit(attempt.course, attempt.on_news)
                self.retries += 1
                log.warning("trying a sequence again: %r", reason)
                return
        attempt.on_news(Refused(room, reason, 503))

    def _lose(self, incarnation: str, what: str) -> None:
        """Takes the node's sequences away, as some of their messages may be missing. A report brings it back."""
        node = self.pairing.nodes[incarnation]
        if node.available:
            log.warning("%r %s", node.record.id, what)
        node.report = None
        self.lost.add(incarnation)
        for room, attempt in list(self._attempts.items()):
            if node in (attempt.pair.decode, attempt.pair.prefill):
                self.abort(attempt.course)
                self._retry(attempt, room, incarnation, f"the {node.record.role} node {what}")
