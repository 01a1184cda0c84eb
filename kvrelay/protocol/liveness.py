"""When a peer that does not answer is given up.

Probes are counted and not timed, so that a part which was itself stopped, or starved of its CPU, blames nobody.
"""

PROBE_SECONDS = 0.5
SILENCE_SECONDS = 5.0


def probes_in(silence_seconds: float) -> int:
    """How many may go unanswered. One interval is kept for the wait until the first, and one for a frozen rank."""
    return int(silence_seconds / PROBE_SECONDS) - 2
