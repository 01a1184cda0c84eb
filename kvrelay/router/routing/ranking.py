"""Keeps nodes in order of load as they change, so that picking one takes no look at the others."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING

from kvrelay.router.routing.rates import Rates

if TYPE_CHECKING:
    from kvrelay.router.routing.roster import NodeView

# Is full, is late, load, last turn, name, node. Names differ, so the nodes are never compared.
_Place = tuple[bool, bool, int, int, str, "NodeView"]


class Ranking:
    """A group of nodes that can stand in for each other. Only those that are expected to take work are in it."""

    def __init__(self) -> None:
        self.capacity = 0  # of them all together
        self.max_tokens = 0  # of the largest
        self.rates = Rates()
        self.members: list[NodeView] = []  # in the order in which they came
        self._order: list[_Place] = []
        self._places: dict[NodeView, _Place] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator["NodeView"]:
        """The best first. A node that is full, or has just missed a probe, comes last, and equals take turns."""
        return map(itemgetter(-1), self._order)

    def at_ease(self) -> Iterator["NodeView"]:
        """Those that are neither full nor late."""
        return islice(self, bisect_left(self._order, (False, True)))

    def is_at_ease(self, node: "NodeView") -> bool:
        place = self._places[node]
        return not (place[0] or place[1])

    def measure(self) -> None:
        self.rates = Rates.of([(node.report, node.token_bytes) for node in self.members if node.report])

    def update(self, node: "NodeView") -> None:
        old = self._places.pop(node, None)
        if old:
            del self._order[bisect_left(self._order, old)]
        if node.expected:
            load, record = node.load, node.record
            is_full = record.role == "decode" and load >= record.capacity
            self._places[node] = place = is_full, node.is_late, load, node.last_turn, record.incarnation, node
            insort(self._order, place)
            if not old:
                self.members.append(node)
                self.capacity += record.capacity
                self.max_tokens = max(self.max_tokens, record.max_tokens)
        elif old:
            self.members.remove(node)
            self.capacity -= node.record.capacity
            self.max_tokens = max((other.record.max_tokens for other in self), default=0)
