"""Keeps nodes in order of load as they change, so that picking one takes no look at the others."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrelay.router.roster import NodeView

_Place = tuple[bool, bool, int, int, str, "NodeView"]  # names differ, so the nodes are never compared


class Ranking:
    """Of nodes that can stand in for each other, those that are expected to take work."""

    def __init__(self) -> None:
        self.capacity = 0  # of them all together
        self.max_tokens = 0  # of the largest
        self._order: list[_Place] = []
        self._places: dict[NodeView, _Place] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator["NodeView"]:
        """The best first. A node that is full, or has just missed a probe, comes last, and equals take turns."""
        return map(itemgetter(-1), self._order)

    def update(self, node: "NodeView") -> None:
        old = self._places.pop(node, None)
        if old:
            del self._order[bisect_left(self._order, old)]
        if node.expected:
            load, record = node.own_load + node.other_load, node.record
            is_full = record.role == "decode" and load >= record.capacity
            self._places[node] = place = is_full, node.is_late, load, node.last_turn, record.incarnation, node
            insort(self._order, place)
            if not old:
                self.capacity += record.capacity
                self.max_tokens = max(self.max_tokens, record.max_tokens)
        elif old:
            self.capacity -= node.record.capacity
            self.max_tokens = max((other.record.max_tokens for other in self), default=0)
