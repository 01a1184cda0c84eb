"""Which rank sends which KV heads to which, between nodes of any two tensor-parallel sizes."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple


class Route(NamedTuple):
    """Consecutive KV heads that one prefill rank sends to one decode rank."""

    sender: int
    receiver: int
    source: slice  # of the sender's own heads
    destination: slice  # of the receiver's own heads


def route_heads(senders: Sequence[range], receivers: Sequence[range]) -> list[Route]:
    """Maps KV heads between nodes of any two tensor-parallel sizes, given the heads of each rank.

    Every replica of a head receives it exactly once. Senders that hold replicas of a head share the work.
    """
    routes = []
    for receiver, wanted in enumerate(receivers):
        holders = {head: [rank for rank, held in enumerate(senders) if head in held] for head in wanted}
        for sender, group in groupby(wanted, {h: ranks[receiver % len(ranks)] for h, ranks in holders.items()}.get):
            assert sender is not None
            heads = list(group)
            source, destination = heads[0] - senders[sender].start, heads[0] - wanted.start
            routes.append(
                Route(
                    sender, receiver, slice(source, source + len(heads)), slice(destination, destination + len(heads))
                )
            )
    return routes
