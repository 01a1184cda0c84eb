"""The statistics that a node keeps and reports: page counts, counters, queue lengths and step times."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct, field

TRANSFER_BOUNDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10  # seconds


_DECAY = 0.9  # of the earlier measurements' weight, with each new one
NEXT_TURN_SHARE = 1 / 4  # of its prompt, that the next turn of a conversation adds at most
_MIN_MEASURED_TOKENS = 256  # of a load that is measured; a smaller one is mostly the wait for a thread
_RETRY_EVERY = 16  # of the loads that seem too slow, one is made all the same, in case that has changed


Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]  # never NaN or infinite, as routers compute with it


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


class SpecStats(Struct):
    """Speculative decoding statistics: how many draft tokens were proposed and accepted."""

    steps: int = 0  # that have verified any draft token
    made: int = 0
    accepted: int = 0

    def add(self, more: "SpecStats") -> None:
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
    spec_stats: SpecStats = field(default_factory=SpecStats, name="guesses")
    fetched_tokens: int = 0  # that a decode node has sent from its cache, in place of being computed here
    failed_fetches: int = 0  # offered prefixes that were computed here after all
    kv_bytes_fetched: int = 0
    kv_bytes_sent_back: int = 0  # for other nodes' fetches
    chunks_cut: int = 0  # prompt chunks that a shared node has shortened for its ITL target


class QueueLengths(Struct, frozen=True):
    """How many of a node's sequences are in each stage."""

    arrival: int = 0  # waiting for pages on a decode node; on a prefill node, for their decode node's directory entry
    prefill: int = 0  # waiting to be prefilled here
    running: int = 0
    transfer: int = 0  # waiting for their KV transfer
    grammar: int = 0  # of all those, the ones that wait for their grammar to be compiled


class TransferHistogram(Struct):
    """A histogram of `AttemptTiming.transfer`, with a bucket for each of `TRANSFER_BOUNDS` and one beyond."""

    counts: Annotated[list[int], Meta(min_length=len(TRANSFER_BOUNDS) + 1, max_length=len(TRANSFER_BOUNDS) + 1)] = (
        field(default_factory=lambda: [0] * (len(TRANSFER_BOUNDS) + 1))
    )
    seconds: Amount = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(TRANSFER_BOUNDS, seconds)] += 1
        self.seconds += seconds


class HostCacheTokens(Struct, frozen=True):
    """The present size of a node's host cache, and how much of it is in use. States count by their bytes."""

    total: int = 0
    used: int = 0


class Speeds(Struct, frozen=True):
    """Recently measured times, in seconds. 0 means not measured yet."""

    decode_step: Seconds = 0.0
    prefill_token: Seconds = 0.0
    host_token: Seconds = 0.0  # to load one from host memory
    storage_token: Seconds = 0.0  # and from storage into that
    fetched_token: Seconds = 0.0  # to fetch one from a decode node


def is_next_turn(cached_tokens: int, prompt_tokens: int) -> bool:
    """Whether a prompt adds so little to a cached prefix that it is better computed there than the prefix moved."""
    return prompt_tokens - cached_tokens <= NEXT_TURN_SHARE * prompt_tokens


class Utilization(Struct, frozen=True):
    """A node's load at this moment, as shares of what a node with only that role can do within its ITL target."""

    prefill: Amount = 0.0
    decode: Amount = 0.0
    is_prefilling_next_turn: bool = False  # the prompt that it computes is one for which `is_next_turn` holds
    spare_tokens: int | None = None  # of context, that it could decode in addition; None if the target sets no limit
    prompt_margin: int = 0  # of those, the ones that must stay spare for it to compute prompts within the target


@dataclass(slots=True)
class MovingRate:
    """An exponentially weighted estimate of the time that a unit of work takes."""

    amount: float = 0.0
    seconds: float = 0.0
    _last_end: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = _DECAY * self.amount + amount, _DECAY * self.seconds + seconds

    def add_load(self, tokens: int, began: float, ended: float) -> None:
        """Records a cache load. Loads run one after another, and the wait for earlier ones is not counted."""
        if tokens >= _MIN_MEASURED_TOKENS:
            self.add(tokens, ended - max(began, self._last_end))
        self._last_end = ended

    def time_for(self, amount: float) -> float:
        """The expected seconds, or 0 until something has been measured."""
        return amount * self.seconds / self.amount if self.amount else 0.0


class StepTimeModel:
    """Measured times of a node's steps and cache loads."""

    def __init__(self) -> None:
        self.decode = MovingRate()  # steps that have no prompt in them
        self.prefill = MovingRate()  # tokens, in the others
        self.host = MovingRate()  # tokens that are loaded from host memory
        self.storage = MovingRate()  # and from storage into that
        self.fetch = MovingRate()  # tokens that are fetched from decode nodes
        self._skipped = 0

    def speeds(self) -> Speeds:
        return Speeds(
            decode_step=self.decode.time_for(1),
            prefill_token=self.prefill.time_for(1),
            host_token=self.host.time_for(1),
            storage_token=self.storage.time_for(1),
            fetched_token=self.fetch.time_for(1),
        )

    def beats_prefill(self, *rates: MovingRate) -> bool:
        """Whether loading pages through these tiers is faster than computing them."""
        if not self.prefill.amount or sum(rate.time_for(1) for rate in rates) <= self.prefill.time_for(1):
            return True
        self._skipped += 1
        return not self._skipped % _RETRY_EVERY

    def note_step(self, tokens: int, spans: int, seconds: float) -> None:
        if tokens == spans:
            self.decode.add(1, seconds)
        else:
            self.prefill.add(tokens, seconds)
