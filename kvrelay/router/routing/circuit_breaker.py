"""A circuit breaker for each pair of nodes, so that not every sequence has to find out that their hand-offs fail."""

from dataclasses import dataclass

from kvrelay.protocol.liveness import PROBE_SECONDS

FAILURES_IN_A_ROW = 6  # failures are reported sooner than successes, so short streaks come by chance
OPEN_SECONDS = 4.0  # after which one sequence tries the pair again
_FORGET_SECONDS = 60.0


@dataclass(slots=True)
class _Streak:
    failures: int = 0
    idle: float = 0.0  # seconds since the last failure or trial


class PairCircuitBreaker:
    """Opens for a (decode, prefill) pair of incarnations after several failures in a row, and closes on a success."""

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str], _Streak] = {}

    def is_open(self, decode: str, prefill: str) -> bool:
        streak = self._streaks.get((decode, prefill))
        return streak is not None and streak.failures >= FAILURES_IN_A_ROW and streak.idle < OPEN_SECONDS

    def tried(self, decode: str, prefill: str) -> None:
        if streak := self._streaks.get((decode, prefill)):
            streak.idle = 0

    def failed(self, decode: str, prefill: str) -> None:
        streak = self._streaks.setdefault((decode, prefill), _Streak())
        streak.failures, streak.idle = streak.failures + 1, 0

    def succeeded(self, decode: str, prefill: str) -> None:
        self._streaks.pop((decode, prefill), None)

    def tick(self) -> None:
        for streak in self._streaks.values():
            streak.idle += PROBE_SECONDS
        self._streaks = {pair: streak for pair, streak in self._streaks.items() if streak.idle < _FORGET_SECONDS}
