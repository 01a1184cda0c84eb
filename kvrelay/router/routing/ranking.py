"""Rankings: groups of interchangeable nodes in order of load, with the speeds that they have measured.

A ranking stays sorted as loads change, so that picking a node takes no look at the others.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import itemgetter
from statistics import median
from typing import Generic, Protocol, TypeVar

from kvrelay.protocol.directory import AssignedRole, NodeRecord
from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.stats import TRANSFER_BOUNDS

_QUICKEST = 0.1  # the share of hand-offs that show what one takes with next to nothing to send
FEWEST_HANDOFFS = 10  # that count as a measurement: the first ones open connections


@dataclass(frozen=True, slots=True)
class Rates:
    """What work costs on one kind of node, in seconds, as those nodes have measured it. 0 means not known yet."""

    decode_step: float = 0.0
    prefill_token: float = 0.0
    host_token: float = 0.0
    storage_token: float = 0.0
    fetched_token: float = 0.0
    handoff: float = 0.0  # however little it sends
    sent_token: float = 0.0  # of a transfer, as far as computing does not hide it

    @classmethod
    def of(cls, reports: list[tuple[NodeReport, float]]) -> "Rates":
        """The medians over some nodes' reports, each of which comes with the bytes that a token takes on its node.

        A node's own figures depend on what it was last given: one that looked slow would get no more work, and so never
        look better. One that is slow shows it by its queue.
        """
        rows = []
        for report, token_bytes in reports:
            speeds = report.speeds
            own = speeds.decode_step, speeds.prefill_token, speeds.host_token, speeds.storage_token
            rows.append((*own, speeds.fetched_token, *_transfers(report, token_bytes)))
        return cls(*map(_typical, zip(*rows, strict=True)))


def _typical(values: Iterable[float]) -> float:
    return median([value for value in values if value] or [0.0])


def _transfers(report: NodeReport, token_bytes: float) -> tuple[float, float]:
    counts, seconds, received = report.transfers.counts, report.transfers.seconds, report.counters.kv_bytes_received
    if (count := sum(counts)) < FEWEST_HANDOFFS or min(seconds, received) <= 0:
        return 0.0, 0.0
    bounds = (
        bound for bound, up_to in zip(TRANSFER_BOUNDS, accumulate(counts), strict=False) if up_to >= _QUICKEST * count
    )
    fixed = min(next(bounds, seconds), seconds / count / 2)
    return fixed, (seconds - fixed * count) * token_bytes / received


class _Rankable(Protocol):
    """What a ranking reads of a `NodeView`, which in turn refers to its ranking."""

    record: NodeRecord
    role: AssignedRole
    report: NodeReport | None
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

    def preferred(self) -> Iterator[_Node]:
        """The nodes that are neither full nor late with a probe."""
        return islice(self, bisect_left(self._order, (False, True)))

    def is_preferred(self, node: _Node) -> bool:
        key = self._keys[node]
        return not (key[0] or key[1])

    def measure(self) -> None:
        self.rates = Rates.of([(node.report, node.token_bytes) for node in self.members if node.report])

    def update(self, node: _Node) -> None:
        if not node.expected:
            self.remove(node)
            return
        load, record = node.load, node.record
        if old := self._keys.get(node):
            del self._order[bisect_left(self._order, old)]
        else:
            self.members.append(node)
            self.capacity += record.capacity
            self.max_tokens = max(self.max_tokens, record.max_tokens)
        is_full = node.role != "prefill" and load >= record.capacity
        self._keys[node] = key = is_full, node.is_late, load, node.last_turn, record.incarnation, node
        insort(self._order, key)

    def remove(self, node: _Node) -> None:
        if old := self._keys.pop(node, None):
            del self._order[bisect_left(self._order, old)]
            self.members.remove(node)
            self.capacity -= node.record.capacity
            self.max_tokens = max((other.record.max_tokens for other in self), default=0)
