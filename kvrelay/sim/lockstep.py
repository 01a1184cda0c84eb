"""The steps of a simulated data-parallel node, whose replicas all begin and end each one together."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from kvrelay.sim.cluster import VirtualClock


class QueuedStep(NamedTuple):
    rows: int
    seconds: float  # if the replica ran it alone
    on_begin: Callable[[float, float], None]  # is told its start and its end


class TimedLockstep:
    """A step takes as long as that of the slowest replica, and then the exchange, which the fullest one sets."""

    def __init__(self, clock: VirtualClock, exchange_seconds: float) -> None:
        """`exchange_seconds` are for each token, in all MoE layers together."""
        self._clock, self._exchange_seconds, self._is_stepping = clock, exchange_seconds, False
        self._queues = defaultdict[str, deque[QueuedStep]](deque)

    def launch(self, replica: str, step: QueuedStep) -> None:
        self._queues[replica].append(step)
        if not self._is_stepping:
            self._begin()

    def _begin(self) -> None:
        """A replica that has no step queued joins with an empty one, which takes no longer than any other."""
        steps = [queue.popleft() for queue in self._queues.values() if queue]
        self._is_stepping = bool(steps)
        if steps:
            seconds = max(each.seconds for each in steps) + self._exchange_seconds * max(each.rows for each in steps)
            for step in steps:
                step.on_begin(self._clock.now, self._clock.now + seconds)
            self._clock.after(seconds, self._begin)
