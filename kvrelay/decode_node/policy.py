"""What an operator decides about a decode node."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Policy:
    """A decode node's settings."""

    capacity: int  # sequences, running and waiting
    local_prefill_below: int | None  # uncached tokens; None leaves it to the costs that the router has worked out
    checksum: bool
    silence_seconds: float  # for a prefill node to answer
    quarantine_seconds: float  # after which pages count as stuck
    quarantine_limit: float  # the share of the pages, or of the slots, that may be stuck
    move_after: float = float("inf")  # for tests: tokens after which a sequence is handed back
