"""Failure detection by probes: when a peer that does not answer is given up.

Probes are counted and not timed, so that a process which was itself stopped, or starved of its CPU, blames nobody.
"""

from collections.abc import Iterable

PROBE_SECONDS = 0.5
SILENCE_SECONDS = 5.0


def probes_in(silence_seconds: float) -> int:
    """How many probes may go unanswered.

    One interval is kept for the wait until the first, and one for a frozen rank.
    """
    return int(silence_seconds / PROBE_SECONDS) - 2


class SilenceDetector:
    """Counts the probe intervals in which each awaited peer has sent nothing."""

    def __init__(self, silence_seconds: float) -> None:
        self._max_missed, self._next = probes_in(silence_seconds), 0.0
        self._missed: dict[str, int] = {}

    def heard(self, peer: str) -> None:
        self._missed.pop(peer, None)

    def poll(self, now: float, awaited: Iterable[str]) -> dict[str, bool]:
        """Once in an interval, returns whether each awaited peer has been silent for too long. Otherwise returns {}."""
        if now < self._next:
            return {}
        self._next = max(self._next + PROBE_SECONDS, now + PROBE_SECONDS / 2)
        self._missed = {peer: self._missed.get(peer, 0) + 1 for peer in awaited}
        return {peer: missed > self._max_missed for peer, missed in self._missed.items()}
