"""Histograms as plain counts. prometheus-client's take a lock and walk their buckets, which is too much per token."""

from bisect import bisect_left
from itertools import accumulate

_DECADES = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
BOUNDS = tuple(seconds for seconds in _DECADES if seconds <= 300)


class Tally:
    __slots__ = ("counts", "seconds")

    def __init__(self) -> None:
        self.counts, self.seconds = [0] * (len(BOUNDS) + 1), 0.0

    def add(self, seconds: float, events: int = 1) -> None:
        """The events share the time."""
        self.counts[bisect_left(BOUNDS, seconds / events)] += events
        self.seconds += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self.counts), strict=True))
