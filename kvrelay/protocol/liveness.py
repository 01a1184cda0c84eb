"""When a peer that does not answer is given up.

Probes are counted and not timed, so that a part which was itself stopped, or starved of its CPU, blames nobody.
"""

from collections.abc import Iterable

PROBE_SECONDS = 0.5
SILENCE_SECONDS = 5.0


def probes_in(silence_seconds: float) -> int:
    """How many may go unanswered. One interval is kept for the wait until the first, and one for a frozen rank."""
    return int(silence_seconds / PROBE_SECONDS) - 2


class Silences:
    """Counts the intervals for which each awaited peer has said nothing."""

    def __init__(self, silence_seconds: float) -> None:
        self._patience, self._next = probes_in(silence_seconds), 0.0
        self._missed: dict[str, int] = {}

    def heard(self, peer: str) -> None:
        self._missed.pop(peer, None)

    def poll(self, now: float, awaited: Iterable[str]) -> dict[str, bool]:
        """Once in an interval: each awaited peer, and whether it has been silent for too long. Otherwise empty."""
        if now < self._next:
            return {}
        self._next = max(self._next + PROBE_SECONDS, now + PROBE_SECONDS / 2)
        self._missed = {peer: self._missed.get(peer, 0) + 1 for peer in awaited}
        return {peer: missed > self._patience for peer, missed in self._missed.items()}
