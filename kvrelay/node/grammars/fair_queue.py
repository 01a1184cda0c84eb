"""The order in which one grammar worker serves the requests that wait for it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from math import exp2
from operator import attrgetter
from typing import Generic, TypeVar

T = TypeVar("T")

_HALF_LIFE_SECONDS = 0.5
_NEGLIGIBLE_SECONDS = 1e-4


@dataclass(eq=False, slots=True, weakref_slot=True)
class Usage:
    """The worker time that one request has had, with exponential decay."""

    priority: int = 0
    serial: int = field(default_factory=count().__next__)  # a later request has a higher one
    _seconds: float = 0.0
    _charged_at: float = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds * exp2((self._charged_at - now) / _HALF_LIFE_SECONDS)

    def charge(self, seconds: float, now: float) -> None:
        self._seconds, self._charged_at = self.seconds(now) + seconds, now


class FairQueue(Generic[T]):
    """A grammar worker's queue. Among requests of the highest priority, the one with the least worker time goes first.

    The cost of work is not known until it has run, so a burst of slow requests would go before everyone else. Other
    requests began either before that burst or after it. So a third of the worker's time goes to the newest request,
    and a third to the oldest, of those that have had less than a quantum.
    """

    def __init__(self, quantum_seconds: float) -> None:
        self._quantum_seconds = quantum_seconds
        self._waiting: dict[Usage, deque[T]] = {}  # in order of arrival
        self._served = dict.fromkeys(("least time", "newest", "oldest"), 0.0)  # seconds, by the ordering that was used

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, usage: Usage, item: T) -> None:
        if usage not in self._waiting:
            self._waiting[usage] = deque()
        self._waiting[usage].append(item)

    def remove(self, usage: Usage, item: T) -> None:
        self._waiting[usage].remove(item)
        if not self._waiting[usage]:
            del self._waiting[usage]

    def in_order(self, now: float) -> Iterator[T]:
        if (ordering := self._next_ordering()) == "least time":
            requests, unit = list(self._waiting), _NEGLIGIBLE_SECONDS
        else:
            requests = sorted(self._waiting, key=attrgetter("serial"), reverse=ordering == "newest")
            unit = self._quantum_seconds
        requests.sort(key=lambda usage: (-usage.priority, usage.seconds(now) // unit))
        return chain.from_iterable(map(self._waiting.__getitem__, requests))

    def note_served(self, seconds: float) -> None:
        """Counts the time that the worker has spent on the first items of `in_order`."""
        self._served[self._next_ordering()] += seconds

    def _next_ordering(self) -> str:
        return min(self._served, key=self._served.__getitem__)
