"""Virtual time, and the processes that can be frozen in it or ended."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count


@dataclass(eq=False, slots=True)
class Process:
    """The owner of scheduled actions. It can be frozen or killed."""

    alive: bool = True
    frozen_until: float = 0.0


class Clock:
    """A discrete-event clock."""

    def __init__(self, on_note: Callable[[str], None] | None = None) -> None:
        self.now = 0.0
        self._on_note = on_note
        self._events: list[tuple[float, int, Process | None, Callable[[], object]]] = []
        self._order = count()

    def after(self, seconds: float, action: Callable[[], object], process: Process | None = None) -> None:
        """Schedules an action. It is delayed while its process is frozen, and dropped if its process has died."""
        heappush(self._events, (self.now + seconds, next(self._order), process, action))

    def every(self, seconds: float, action: Callable[[], object], process: Process | None = None) -> None:
        def again() -> None:
            action()
            self.after(seconds, again, process)

        self.after(seconds, again, process)

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, process, action = heappop(self._events)
            if process and process.frozen_until > self.now:
                heappush(self._events, (process.frozen_until, next(self._order), process, action))
            elif not process or process.alive:
                action()
        self.now = end

    def note(self, *words: object) -> None:
        """Adds a line to the event trace, if one is being printed."""
        if self._on_note:
            self._on_note(" ".join(map(str, [f"{self.now:9.4f}", *words])))
