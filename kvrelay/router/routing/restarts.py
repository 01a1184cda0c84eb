"""Has decode nodes that are spent start afresh, one at a time: one frozen writer wears them all out at once."""

from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Drain
from kvrelay.router.routing.roster import NodeView, Roster

_COMEBACK_SECONDS = 300.0  # for a decode node that has gone to be replaced
_AGREEMENT_SECONDS = 1.5  # for all routers to see the same nodes, and so pick the same one


class Restarts:
    """Restarts the decode nodes that need it, one at a time: one frozen writer fills all their quarantines at once."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._usual: set[str] = set()  # the decode nodes that there were lately
        self._short_for = 0.0  # seconds for which there have been fewer
        self._due: list[NodeView] = []
        self._due_for = 0.0  # seconds for which the same nodes have needed a restart

    def tick(self) -> None:
        decodes = [node for node in self._roster.nodes.values() if node.available and node.record.role == "decode"]
        self._usual -= {node.record.id for node in self._roster.nodes.values() if node.record.role == "prefill"}
        self._short_for += PROBE_SECONDS
        if len(decodes) >= len(self._usual) or self._short_for > _COMEBACK_SECONDS:
            self._usual, self._short_for = {node.record.id for node in decodes}, 0
        due = [node for node in decodes if node.report and node.report.spent]
        self._due, self._due_for = due, self._due_for + PROBE_SECONDS if due == self._due else 0
        if due and self._due_for >= _AGREEMENT_SECONDS and not self._short_for:
            node = min(due, key=lambda node: node.name)
            is_alone = sum(other.record.fingerprint == node.record.fingerprint for other in decodes) == 1
            if not (is_alone and node.report and node.report.sequences):
                self._roster.wire.send(node.name, Drain(if_spent=True))
