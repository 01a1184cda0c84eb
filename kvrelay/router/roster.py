"""Follows which nodes there are, which of them answer, and how loaded they are."""

import logging
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.protocol.directory import Fingerprint, NodeRecord
from kvrelay.protocol.liveness import SILENCE_SECONDS, probes_in
from kvrelay.protocol.messages import Message, Probe, Report
from kvrelay.router.ranking import Ranking

log = logging.getLogger(__name__)

_DOUBT_PROBES = 2  # for which a node whose connection broke may yet turn out to be alive


class Wire(Protocol):
    """The connections to nodes. What comes back on them is never handled before one of these calls has returned."""

    def dial(self, node: NodeRecord) -> None: ...
    def send(self, node: str, message: Message) -> None: ...
    def hang_up(self, node: str) -> None: ...


@dataclass(eq=False, slots=True)
class NodeView:
    """What a router knows of a node. Load counts sequences on a decode node, and prompt tokens on a prefill node."""

    record: NodeRecord
    report: Report | None = None  # its last
    lost: bool = False  # until we hear from it again
    listed: bool = True  # in the directory, without which no decode node will know it
    missed_probes: int = 0
    own_load: int = 0  # exact, so that a burst between two reports is spread out too
    other_load: int = 0  # other routers', as of the last report
    last_turn: int = 0
    ranking: Ranking = field(default_factory=Ranking)  # which must hear of every change to its health or load

    @property
    def name(self) -> str:
        return self.record.incarnation

    @property
    def available(self) -> bool:
        return self.expected and not self.lost

    @property
    def expected(self) -> bool:
        """It is available, or was so a moment ago and may only be redialling."""
        if self.report is None or self.report.draining:
            return False
        return not self.lost or self.missed_probes < _DOUBT_PROBES

    @property
    def is_late(self) -> bool:
        return self.missed_probes > 1

    def add_load(self, load: int) -> None:
        self.own_load += load
        self.ranking.update(self)

    def note(self, report: Report) -> None:
        self.report = report
        total = report.sequences if self.record.role == "decode" else report.queued_tokens
        self.other_load = max(0, total - self.own_load)
        self.ranking.update(self)


class Roster:
    def __init__(self, wire: Wire, silence_seconds: float = SILENCE_SECONDS) -> None:
        self.wire = wire
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        self.rankings: dict[str | Fingerprint, Ranking] = {}  # decode nodes by tokenizer, prefill nodes by fingerprint
        self._patience = probes_in(silence_seconds)

    def follow(self, directory: dict[str, NodeRecord]) -> None:
        for name, record in directory.items():
            if name not in self.nodes:
                self.nodes[name] = NodeView(record, ranking=self.rankings.setdefault(_kind(record), Ranking()))
                self.wire.dial(record)
                self.wire.send(name, Probe())
        for name, node in self.nodes.items():
            node.listed = name in directory

    def heard(self, node: NodeView) -> None:
        has_recovered = node.lost or node.is_late
        node.lost, node.missed_probes = False, 0
        if has_recovered:
            node.ranking.update(node)

    def lose(self, node: NodeView, what: str) -> None:
        if node.available:
            log.warning("%r %s", node.record.id, what)
        if not node.lost:
            node.lost = True
            node.ranking.update(node)
            self.wire.send(node.name, Probe())

    def probe(self) -> list[NodeView]:
        """Returns the nodes that have just been silent for too long. Those out of the directory too are forgotten."""
        silent, before = [], len(self.nodes)
        for name, node in list(self.nodes.items()):
            node.missed_probes += 1
            if node.is_late:
                node.ranking.update(node)
            if node.lost and not node.expected and not node.listed:
                del self.nodes[name]
                self.wire.hang_up(name)
                continue
            if node.missed_probes > self._patience and not node.lost:
                self.lose(node, "has stopped answering")
                silent.append(node)
            self.wire.send(name, Probe())
        if len(self.nodes) < before:
            self.rankings = {_kind(node.record): node.ranking for node in self.nodes.values()}
        return silent


def _kind(record: NodeRecord) -> str | Fingerprint:
    return record.fingerprint.tokenizer if record.role == "decode" else record.fingerprint
