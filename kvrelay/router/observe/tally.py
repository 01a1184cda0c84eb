"""Histograms as plain counts. prometheus-client's take a lock and walk their buckets, which is too much per token."""

from bisect import bisect_left
from itertools import accumulate
from operator import add

import numpy as np
from msgspec import Struct

_DECADES = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
BOUNDS = tuple(seconds for seconds in _DECADES if seconds <= 300)


class Tally:
    """A histogram of plain counts. prometheus-client's takes a lock and walks its buckets: too slow for every token."""

    __slots__ = ("_counts", "_seconds", "unsorted")

    def __init__(self) -> None:
        self._counts, self._seconds = [0] * (len(BOUNDS) + 1), 0.0
        # Appending here is cheaper still than `add`. The owner must call `flush` regularly.
        self.unsorted: list[float] = []

    def add(self, seconds: float, events: int = 1) -> None:
        """Counts `events` events, each with an equal share of the time."""
        self._counts[bisect_left(BOUNDS, seconds / events)] += events
        self._seconds += seconds

    def sort(self, at_least: int = 1) -> None:
        """Moves `pending` into the buckets, if it has at least this many entries."""
        if len(self.unsorted) >= at_least:
            seconds = np.array(self.unsorted)
            self.unsorted.clear()
            counts = np.bincount(np.searchsorted(BOUNDS, seconds), minlength=len(self._counts))
            self._counts = (counts + self._counts).tolist()
            self._seconds += float(seconds.sum())

    def read(self) -> "Histogram":
        self.sort()
        return Histogram(tuple(self._counts), self._seconds)


class Histogram(Struct, frozen=True):
    counts: tuple[int, ...]  # one for each of `BUCKET_BOUNDS`, and one for the rest
    seconds: float

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(add, self.counts, other.counts)), self.seconds + other.seconds)

    @property
    def buckets(self) -> list[tuple[str, float]]:
        """Each bound with its cumulative count, as Prometheus wants them."""
        return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self.counts), strict=True))
