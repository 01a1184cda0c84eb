"""Histograms as plain counts. prometheus-client's take a lock and walk their buckets, which is too much per token."""

from bisect import bisect_left
from itertools import accumulate
from operator import add

import numpy as np
from msgspec import Struct

_DECADES = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
BOUNDS = tuple(seconds for seconds in _DECADES if seconds <= 300)


class Tally:
    __slots__ = ("_counts", "_seconds", "unsorted")

    def __init__(self) -> None:
        self._counts, self._seconds = [0] * (len(BOUNDS) + 1), 0.0
        self.unsorted: list[float] = []  # appending is cheaper still than `add`; somebody must call `sort` in time

    def add(self, seconds: float, events: int = 1) -> None:
        """Counts so many events, each with an equal share of the time."""
        self._counts[bisect_left(BOUNDS, seconds / events)] += events
        self._seconds += seconds

    def sort(self, at_least: int = 1) -> None:
        """Moves `unsorted` into the buckets, if it has so many entries."""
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
    counts: tuple[int, ...]  # up to each of `BOUNDS`, and beyond
    seconds: float

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(add, self.counts, other.counts)), self.seconds + other.seconds)

    @property
    def buckets(self) -> list[tuple[str, float]]:
        """Each bound with the count up to it, as Prometheus wants them."""
        return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self.counts), strict=True))
