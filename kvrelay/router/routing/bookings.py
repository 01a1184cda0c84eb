"""Counts a prompt against its nodes from the moment it is sent, as reports and events come too late for a burst."""

from kvrelay.router.routing.costs import Costs
from kvrelay.router.routing.index import PrefixIndex
from kvrelay.router.routing.roster import NodeView


class Booking:
    """Counts a prompt as load on its nodes from the moment it is sent, as reports and events lag behind a burst."""

    __slots__ = ("_cached", "_expected", "_index", "_node", "_tokens")

    def __init__(self, index: PrefixIndex, costs: Costs, decode: NodeView, prefill: NodeView | None) -> None:
        self._index = index
        self._node = node = prefill if prefill and not costs.stays_local(decode, prefill) else decode  # that computes
        self._tokens = costs.work(node).tokens
        self._cached = costs.tokens - self._tokens
        sampled = costs.marks(decode)
        self._expected = (
            [index.promise(each.cache, sampled) for each in dict.fromkeys((decode, node))] if sampled.hashes else []
        )
        decode.free_tokens -= costs.tokens
        self._count(1)

    def settle(self) -> None:
        """Releases the reservation, once the prompt has been computed or never will be."""
        self._count(-1)
        for expected in self._expected:
            self._index.settle(expected)

    def _count(self, sign: int) -> None:
        if self._node.record.role == "decode":
            self._node.local_tokens += sign * self._tokens
        else:
            self._node.own_cached += sign * self._cached
            self._node.add_load(sign * self._tokens)
