"""Which rank sends which KV heads to which, between nodes of any two tensor-parallel sizes."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.directory import Region
from kvrelay.protocol.events import Pages

Runs = NDArray[np.int64]  # [runs, 3] of (first source page, first destination page, pages)
Ranges = NDArray[np.int64]  # [ranges, 3] of (source address, destination address, bytes)


class HeadRoute(NamedTuple):
    """Consecutive KV heads that one prefill rank sends to one decode rank."""

    sender: int
    receiver: int
    source: slice  # of the sender's own heads
    destination: slice  # of the receiver's own heads


def route_heads(senders: Sequence[range], receivers: Sequence[range]) -> list[HeadRoute]:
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
                HeadRoute(
                    sender, receiver, slice(source, source + len(heads)), slice(destination, destination + len(heads))
                )
            )
    return routes


def group_runs(source: Pages, destination: Pages) -> Runs:
    """Merges pairs of pages into runs. A run goes on for as long as both sides are contiguous."""
    is_first = np.ones(len(source), np.bool_)
    is_first[1:] = (np.diff(source) != 1) | (np.diff(destination) != 1)
    firsts = np.flatnonzero(is_first)
    return np.stack([source[firsts], destination[firsts], np.diff(firsts, append=len(source))], axis=1, dtype=np.int64)


def byte_ranges(runs: Runs, sources: Sequence[Region], destinations: Sequence[Region]) -> Ranges:
    """The byte range of each run in each pair of regions."""
    pairs = list(zip(sources, destinations, strict=True))
    bases = np.array([(source.address, destination.address, 0) for source, destination in pairs], np.int64)
    page_bytes = np.array([source.page_bytes for source, _ in pairs], np.int64)
    ranges: Ranges = bases[:, None, :] + runs[None, :, :] * page_bytes[:, None, None]
    return ranges.reshape(-1, 3)
