"""The simulated KV transfer links, whose bandwidth is shared among the writes that use them at the same time."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvrelay.bench.profile import LinkProfile
from kvrelay.sim.cluster import VirtualClock

Route = tuple[str, str]  # the sending node and the receiving node


@dataclass(slots=True)
class _Write:
    bytes_left: float
    on_landed: Callable[[], None] | None


class TimedLinks:
    """Each node has one full-duplex link to a switch that is never the bottleneck.

    Writes on one route follow each other, as a node has one thread for each peer. Routes that are busy at once share
    their sender's and their receiver's bandwidth equally, and each gets the smaller of its two shares.
    """

    def __init__(self, clock: VirtualClock, link: LinkProfile) -> None:
        self._clock, self._link = clock, link
        self._queues: dict[Route, deque[_Write]] = {}  # of the busy routes
        self._rates: dict[Route, float] = {}  # bytes/s, since `_shared_at`
        self._shared_at, self._version = 0.0, 0

    def write(self, route: Route, size: float, on_landed: Callable[[], None] | None = None) -> None:
        self._advance()
        self._queues.setdefault(route, deque()).append(_Write(size, on_landed))
        self._share()

    def write_during_step(
        self, route: Route, size: int, start: float, end: float, on_landed: Callable[[], None]
    ) -> None:
        """Writes the KV of a step from `start` to `end`: it begins after the first band, and the last band waits."""
        now, bands = self._clock.now, self._link.bands
        self._clock.after(start + (end - start) / bands - now, partial(self.write, route, size - size / bands))
        self._clock.after(end - now, partial(self.write, route, size / bands, on_landed))

    def _advance(self) -> None:
        seconds, self._shared_at = self._clock.now - self._shared_at, self._clock.now
        for route, rate in self._rates.items():
            self._queues[route][0].bytes_left -= rate * seconds

    def _share(self) -> None:
        """Divides the bandwidth among the busy routes, until the first of their writes ends or another one begins."""
        sending, receiving = (Counter(route[end] for route in self._queues) for end in (0, 1))
        self._rates = {
            route: self._link.bytes_per_second / max(sending[route[0]], receiving[route[1]]) for route in self._queues
        }
        self._version += 1
        if self._rates:
            seconds, route = min((self._queues[each][0].bytes_left / rate, each) for each, rate in self._rates.items())
            self._clock.after(max(0.0, seconds), partial(self._finish, route, self._version))

    def _finish(self, route: Route, version: int) -> None:
        if version != self._version:  # the shares have changed since
            return
        self._advance()
        if on_landed := self._queues[route].popleft().on_landed:
            self._clock.after(self._link.write_seconds, on_landed)
        if not self._queues[route]:
            del self._queues[route]
        self._share()
