"""The role balancer: chooses how many nodes of a pool prefill, decode or do both, and tells them.

Every router runs one, and none is the leader. They agree because they work from the same node reports, compute a layout
and not a change, and pick the nodes for it in the same order. A node takes an assignment only from a router that knows
its current one.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from kvrelay.protocol.directory import AssignedRole, Fingerprint
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.stats import NEXT_TURN_SHARE
from kvrelay.router.routing.roster import NodeRegistry, NodeView

HOLD_SECONDS = 10.0  # for which a node keeps a role, so that no change is undone before its effect has been seen
_SHARED_COST = 1.8  # of a prompt on a shared node, which must decode smaller batches to leave time for its chunks
_EARLY_SPLIT = 0.6  # scales the pressure at which shared nodes with many prompts split, as one can fill a node
_MERGE_GAIN = 0.1  # for which a split is given up, as that changes the role of every node
_QUEUE_SECONDS = 10.0  # in which the prefill queue should be worked off
_DECODE_LIMIT = 0.88  # the utilization at which decode nodes are full, as what they have left fits no long sequence


class _Window(NamedTuple):
    """A time span over which the demand is averaged, and what it must show for the layout to change."""

    seconds: float
    pressure: float  # that the current layout must exceed
    gain: float  # the share by which another must lower that


_WINDOWS = (
    _Window(seconds=4, pressure=0.75, gain=0.2),
    _Window(seconds=15, pressure=0.6, gain=0.08),
    _Window(seconds=45, pressure=0.4, gain=0.02),
)


class RoleCounts(NamedTuple):
    """How many nodes have each role."""

    prefill: int
    shared: int
    decode: int


class Demand(NamedTuple):
    """How many nodes each phase would keep fully busy, within the latency targets."""

    prefill: float = 0.0
    decode: float = 0.0
    turns: float = 0.0  # the part of `decode` that computes conversations' next turns where they are cached
    held: float = 0.0  # what `decode` would gain by the sequences that wait in routers for room

    def after_change(self, old: RoleCounts, new: RoleCounts) -> "Demand":
        """The demand just after a change of layout.

        The conversations of a node that turns to prefill must move, and their next turns come back as whole prompts.
        And the decode nodes that a split has left need room for the held sequences too. Otherwise they would give way
        one by one in overload, as shedding hides their queue but not that of the prefill nodes.
        """
        moved = max(0, new.prefill - old.prefill) / (old.shared + old.decode)
        return self._replace(
            prefill=self.prefill + moved * self.turns / NEXT_TURN_SHARE,
            decode=self.decode + (self.held if moved and old.prefill else 0),
        )

    def gains_by_change(self, old: RoleCounts, new: RoleCounts, share: float) -> bool:
        """Whether the pressure falls by this share, even with the demand that the change itself adds."""
        return self.after_change(old, new).pressure_on(new) < (1 - share) * self.pressure_on(old)

    def pressure_on(self, layout: RoleCounts) -> float:
        """The utilization of the busiest kind of node. Shared nodes help whichever phase needs them."""
        prefill, shared, decode = layout
        demands = self.prefill, self.decode, _SHARED_COST * self.prefill + self.decode
        supplies = prefill + shared / _SHARED_COST, decode + shared, _SHARED_COST * prefill + shared + decode
        return max(demand / supply if supply else inf for demand, supply in zip(demands, supplies, strict=True))

    def best_layout(self, nodes: int, is_split: bool = False) -> RoleCounts:
        """All nodes shared, or a split in which one node may be shared to make up a fraction."""
        splits = (RoleCounts(p, s, nodes - p - s) for s in (0, 1) for p in range(1, nodes - s))
        shared = RoleCounts(0, nodes, 0)
        split = min(splits, key=self.pressure_on, default=shared)
        return split if self.pressure_on(split) * (1 - _MERGE_GAIN * is_split) < self.pressure_on(shared) else shared


@dataclass(slots=True)
class _History:
    """What a router remembers of one pool."""

    averages: list[Demand] = field(default_factory=lambda: [Demand()] * len(_WINDOWS))
    seconds: float = 0.0  # that they cover

    def add(self, demand: Demand) -> None:
        self.seconds += PROBE_SECONDS
        for index, (window, old) in enumerate(zip(_WINDOWS, self.averages, strict=True)):
            weight = PROBE_SECONDS / min(window.seconds, self.seconds)
            self.averages[index] = Demand(*(was + weight * (now - was) for was, now in zip(old, demand, strict=True)))

    def better_layout(self, current: RoleCounts, unchanged_seconds: float) -> RoleCounts | None:
        """The best layout for the shortest window that shows enough gain.

        A long window still has the demand from before the traffic changed. So the shorter ones must show its gain too,
        and it waits for its own length after any change, which it might otherwise undo.
        """
        latest = self.averages[0]
        for index, (window, demand) in enumerate(zip(_WINDOWS, self.averages, strict=True)):
            pressure = demand.pressure_on(current)
            is_early = index > 0 and not current.prefill and 2 * latest.prefill >= latest.decode
            is_full = min(self.seconds, unchanged_seconds) >= window.seconds
            if not is_full or pressure <= window.pressure * (_EARLY_SPLIT if is_early else 1):
                continue
            best = demand.best_layout(sum(current), is_split=current.prefill > 0)
            if all(each.gains_by_change(current, best, window.gain) for each in self.averages[: index + 1]):
                return best
        return None


class RoleBalancer:
    """Balances each pool: the nodes of one fingerprint that can take any role."""

    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        self._histories: dict[Fingerprint, _History] = {}

    def tick(self, held_share: float) -> None:
        """Call it once in each `PROBE_SECONDS`, with the router's held sequences for each that it has on a node."""
        pools = defaultdict[Fingerprint, list[NodeView]](list)
        for node in self._registry.nodes.values():
            if node.record.prefills_for_peers and node.available:
                node.role_seconds += PROBE_SECONDS
                pools[node.record.fingerprint].append(node)
        self._histories = {pool: self._histories.get(pool) or _History() for pool in pools}
        for pool, nodes in pools.items():
            nodes.sort(key=lambda node: (node.record.id, node.name))
            self._balance(nodes, self._histories[pool], held_share)

    def _balance(self, nodes: list[NodeView], history: _History, held_share: float) -> None:
        roles = [node.assignment.role for node in nodes]
        current = RoleCounts(roles.count("prefill"), roles.count("shared"), roles.count("decode"))
        if all(node.status.state == "ready" for node in nodes):  # a pause says nothing about the traffic
            history.add(_demand(nodes, held_share))
        if not (current.shared or (current.prefill and current.decode)):  # all nodes of one role have gone
            self._assign(_changes(nodes, history.averages[-1].best_layout(len(nodes))))
        elif best := history.better_layout(current, min(node.role_seconds for node in nodes)):
            changes = _changes(nodes, best)
            if all(node.role_seconds >= HOLD_SECONDS or not node.assignment.number for node in changes):
                self._assign(changes)

    def _assign(self, changes: dict[NodeView, AssignedRole]) -> None:
        for node, role in changes.items():
            self._registry.wire.send(node.name, node.assigning(role))


def _demand(nodes: list[NodeView], held_share: float) -> Demand:
    """The sum of the nodes' utilizations, and of what their queues would add."""
    prefill = decode = turns = 0.0
    for node in nodes:
        if not ((report := node.report) and (load := report.utilization)):
            continue
        waiting = min(1, report.queues.arrival / max(1, report.queues.running))  # for pages
        decode += max(load.decode * (1 + waiting), report.pages.usage * waiting)
        if node.role == "prefill":  # while it finishes its streams, their share of the queue's time is not prefill
            queue_seconds = report.queued_tokens * node.ranking.rates.prefill_token
            prefill += load.prefill * (1 + queue_seconds / _QUEUE_SECONDS)
        elif load.is_prefilling_next_turn:  # no prefill node would take this over
            turns += load.prefill
        else:
            prefill += load.prefill
    return Demand(prefill, decode / _DECODE_LIMIT + turns, turns, held=decode * held_share)


def _changes(nodes: list[NodeView], layout: RoleCounts) -> dict[NodeView, AssignedRole]:
    """The fewest changes that give this layout. The nodes are lined up by role, and the borders between roles move."""
    order: list[AssignedRole] = ["prefill", "shared", "decode"]
    line = sorted(nodes, key=lambda node: order.index(node.assignment.role))
    roles = [role for role, count in zip(order, layout, strict=True) for _ in range(count)]
    return {node: role for node, role in zip(line, roles, strict=True) if node.assignment.role != role}
