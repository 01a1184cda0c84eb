"""Keeps nodes in order of load as they change, so that picking one takes no look at the others."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Generic, Protocol, TypeVar

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.messages import Report
from kvrelay.router.routing.rates import Rates


class _Rankable(Protocol):
    """What a ranking reads of a `NodeView`, which in turn refers to its ranking."""

    record: NodeRecord
    report: Report | None
    last_turn: int
    token_bytes: float

    @property
    def load(self) -> int: ...
    @property
    def expected(self) -> bool: ...
    @property
    def is_late(self) -> bool: ...


_Node = TypeVar("_Node", bound=_Rankable)
# Is full, is late, load, last turn, name, node. Names differ, so the nodes are never compared.
_SortKey = tuple[bool, bool, int, int, str, _Node]


class Ranking(Generic[_Node]):
    """A group of nodes that can stand in for each other. Only those that are expected to take work are in it."""

    def __init__(self) -> None:
        self.capacity = 0  # of them all together
        self.max_tokens = 0  # of the largest
        self.rates = Rates()
        self.members: list[_Node] = []  # in the order in which they came
        self._order: list[_SortKey[_Node]] = []
        self._keys: dict[_Node, _SortKey[_Node]] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[_Node]:
        """Yields the best first. A node that is full, or has just missed a probe, comes last, and equals take turns."""
        return map(itemgetter(-1), self._order)

    def at_ease(self) -> Iterator[_Node]:
        """The nodes that are neither full nor late with a probe."""
        return islice(self, bisect_left(self._order, (False, True)))

    def is_at_ease(self, node: _Node) -> bool:
        key = self._keys[node]
        return not (key[0] or key[1])

    def measure(self) -> None:
        self.rates = Rates.of([(node.report, node.token_bytes) for node in self.members if node.report])

    def update(self, node: _Node) -> None:
        old = self._keys.pop(node, None)
        if old:
            del self._order[bisect_left(self._order, old)]
        if node.expected:
            load, record = node.load, node.record
            is_full = record.role == "decode" and load >= record.capacity
            self._keys[node] = key = is_full, node.is_late, load, node.last_turn, record.incarnation, node
            insort(self._order, key)
            if not old:
                self.members.append(node)
                self.capacity += record.capacity
                self.max_tokens = max(self.max_tokens, record.max_tokens)
        elif old:
            self.members.remove(node)
            self.capacity -= node.record.capacity
            self.max_tokens = max((other.record.max_tokens for other in self), default=0)
