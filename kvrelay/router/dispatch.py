"""Sends sequences to nodes and brings their news back, while following who is alive."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kvrelay.net.sockets import new_incarnation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Abort, Probe, Refused, Report, Sampling, Submit, Update, Updates
from kvrelay.router.links import NodeLink
from kvrelay.router.pairing import NodeView, Pair, Pairing

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
_SILENT_PROBES = 10  # counted, not timed, so that a router that was itself stopped blames nobody

News = Update | Refused


@dataclass(slots=True)
class _Attempt:
    pair: Pair
    on_news: Callable[[News], None]


class Dispatcher:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.lost: set[str] = set()  # nodes that have stopped answering, but whose leases have not run out
        self._incarnation = new_incarnation()
        self._listed: set[str] = set()
        self._links: dict[str, NodeLink] = {}
        self._attempts: dict[int, _Attempt] = {}  # by room

    def submit(self, prompt: list[int], sampling: Sampling, on_news: Callable[[News], None]) -> int:
        """Returns the room. `on_news` hears of it until it finishes, is refused or is aborted."""
        pair, room = self.pairing.pair(len(prompt), sampling.max_new_tokens), secrets.randbits(63) + 1
        self._attempts[room] = _Attempt(pair, on_news)
        prefill = pair.prefill.record.incarnation if pair.prefill else None
        self._links[pair.decode.record.incarnation].send(Submit(room, prompt, sampling, prefill))
        return room

    def abort(self, room: int) -> None:
        if attempt := self._attempts.pop(room, None):
            attempt.pair.ended()
            self._links[attempt.pair.decode.record.incarnation].send(Abort(room))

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
            case Received(_, Refused() as refused):
                self._deliver(refused)
            case Received(node, Report() as report):
                self.pairing.nodes[node].note(report)
                self.lost.discard(node)
                self._links[node].unanswered_probes = 0
                self._links[node].reported.set()
            case Disconnected(node) if node in self._links:
                self._lose(node, "has closed its connection")

    def _deliver(self, news: News) -> None:
        if attempt := self._attempts.get(news.room):
            attempt.pair.prefilled()
            if isinstance(news, Refused) or news.finish:
                del self._attempts[news.room]
                attempt.pair.ended()
            attempt.on_news(news)

    def _lose(self, incarnation: str, what: str) -> None:
        """Ends the node's streams, as some of their tokens may be missing. Its next report brings it back."""
        node = self.pairing.nodes[incarnation]
        if node.available:
            log.warning("%r %s", node.record.id, what)
        node.report = None
        self.lost.add(incarnation)
        for room, attempt in list(self._attempts.items()):
            if attempt.pair.decode is node:
                self.abort(room)
                attempt.on_news(Refused(room, f"the decode node {what}", 503))
