"""Turns pairs of pages into as few byte ranges as possible."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.directory import Region
from kvrelay.protocol.events import Pages

Runs = NDArray[np.int64]  # [runs, 3] of (first source page, first destination page, pages)
Ranges = NDArray[np.int64]  # [ranges, 3] of (source address, destination address, bytes)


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
