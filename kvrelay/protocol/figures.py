"""What a node counts and measures, for its reports."""

from bisect import bisect_left
from typing import Annotated

from msgspec import Meta, Struct, field

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]  # never NaN or infinite, as routers compute with it

TRANSFER_BOUNDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10  # seconds


class PageCounts(Struct, frozen=True):
    """A pool's pages by state. The four states add up to `total`."""

    total: int
    free: int
    cached: int
    held: int
    quarantined: int

    @property
    def usage(self) -> float:
        return (self.held + self.quarantined) / max(1, self.total)


class Guesses(Struct):
    """Speculative decoding statistics: how many draft tokens were proposed and accepted."""

    steps: int = 0  # that have verified any draft token
    made: int = 0
    accepted: int = 0

    def add(self, more: "Guesses") -> None:
        self.steps += more.steps
        self.made += more.made
        self.accepted += more.accepted

    @property
    def accept_rate(self) -> float:
        return self.accepted / max(1, self.made)

    @property
    def accept_length(self) -> float:
        """The mean number of tokens that a verification step has produced."""
        return (self.accepted + self.steps) / max(1, self.steps)


class Counters(Struct):
    """Totals since the process started. Warming up is not counted."""

    prompt_tokens_computed: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    retractions: int = 0
    fallbacks: int = 0  # prompts that were meant for a prefill node, but were computed on the decode node
    failed_handoffs: int = 0
    tokens_generated: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0
    host_hit_tokens: int = 0  # of those, the ones that were loaded from host memory
    storage_hit_tokens: int = 0  # tokens that were fetched from storage into host memory
    flushes: int = 0
    guesses: Guesses = field(default_factory=Guesses, name="guesses")


class Queues(Struct, frozen=True):
    """How many of a node's sequences are in each stage."""

    arrival: int = 0  # waiting for pages on a decode node; on a prefill node, for their decode node's directory entry
    prefill: int = 0  # waiting to be prefilled here
    running: int = 0
    transfer: int = 0  # waiting for their KV transfer


class Transfers(Struct):
    """A histogram of `AttemptTiming.transfer`, with a bucket for each of `TRANSFER_BOUNDS` and one beyond."""

    counts: Annotated[list[int], Meta(min_length=len(TRANSFER_BOUNDS) + 1, max_length=len(TRANSFER_BOUNDS) + 1)] = (
        field(default_factory=lambda: [0] * (len(TRANSFER_BOUNDS) + 1))
    )
    seconds: Amount = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(TRANSFER_BOUNDS, seconds)] += 1
        self.seconds += seconds


class Speeds(Struct, frozen=True):
    """Recently measured times, in seconds. 0 means not measured yet."""

    decode_step: Seconds = 0.0
    prefill_token: Seconds = 0.0
    host_token: Seconds = 0.0  # to load one from host memory
    storage_token: Seconds = 0.0  # and from storage into that
