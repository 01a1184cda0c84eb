"""Latency: histograms for TTFT and ITL, and each sequence's timeline and breakdown by stage."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from operator import add
from time import monotonic

import numpy as np
from msgspec import Struct

from kvrelay.protocol.messages import AttemptTiming, SequenceUpdate
from kvrelay.router.routing.routed_sequence import AttemptRecord

_DECADES = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]


BUCKET_BOUNDS = tuple(seconds for seconds in _DECADES if seconds <= 300)

STAGES = "queue", "prefill_queue", "prefill", "transfer", "decode"
_NO_TIMING = AttemptTiming(0.0, 0.0, 0.0, 0.0, handed_off=False)


class LatencyHistogram:
    """A histogram of plain counts. prometheus-client's takes a lock and walks its buckets: too slow for every token."""

    __slots__ = ("_counts", "_seconds", "pending")

    def __init__(self) -> None:
        self._counts, self._seconds = [0] * (len(BUCKET_BOUNDS) + 1), 0.0
        # Appending here is cheaper still than `add`. The owner must call `flush` regularly.
        self.pending: list[float] = []

    def add(self, seconds: float, events: int = 1) -> None:
        """Counts `events` events, each with an equal share of the time."""
        self._counts[bisect_left(BUCKET_BOUNDS, seconds / events)] += events
        self._seconds += seconds

    def flush(self, at_least: int = 1) -> None:
        """Moves `pending` into the buckets, if it has at least this many entries."""
        if len(self.pending) >= at_least:
            seconds = np.array(self.pending)
            self.pending.clear()
            counts = np.bincount(np.searchsorted(BUCKET_BOUNDS, seconds), minlength=len(self._counts))
            self._counts = (counts + self._counts).tolist()
            self._seconds += float(seconds.sum())

    def snapshot(self) -> "HistogramSnapshot":
        self.flush()
        return HistogramSnapshot(tuple(self._counts), self._seconds)


class HistogramSnapshot(Struct, frozen=True):
    counts: tuple[int, ...]  # one for each of `BUCKET_BOUNDS`, and one for the rest
    seconds: float

    def __add__(self, other: "HistogramSnapshot") -> "HistogramSnapshot":
        return HistogramSnapshot(tuple(map(add, self.counts, other.counts)), self.seconds + other.seconds)

    @property
    def buckets(self) -> list[tuple[str, float]]:
        """Each bound with its cumulative count, as Prometheus wants them."""
        return list(zip([*map(str, BUCKET_BOUNDS), "+Inf"], accumulate(self.counts), strict=True))


class LatencyBreakdown(Struct, frozen=True):
    """A sequence's seconds in each stage, which add up to `total`, and the nodes that did the work."""

    queue: float
    prefill_queue: float
    prefill: float
    transfer: float
    decode: float
    failed_attempts: float
    router: float
    total: float
    attempts: int
    prefill_node: str | None
    decode_node: str | None


@dataclass(slots=True)
class SequenceTimeline:
    """Records when a sequence's tokens arrive. The dispatcher, which writes `attempts`, must use the same clock."""

    began: float  # when the request's headers arrived
    attempts: list[AttemptRecord]
    ttft: LatencyHistogram
    itl: LatencyHistogram
    first_token: float = 0.0
    last_token: float = 0.0
    stalled: float = 0.0  # seconds between tokens in which the sequence moved to another node
    ended: float = 0.0
    _breakdown: LatencyBreakdown | None = None

    def record(self, update: SequenceUpdate) -> None:
        """Runs for every token."""
        now = monotonic()
        if not self.last_token:
            self.ttft.add(now - self.began)
            self.first_token = now
        elif update.timing is None and len(update.tokens) == 1:
            self.itl.pending.append(now - self.last_token)
        else:
            self.itl.add(now - self.last_token, len(update.tokens))
            if update.timing:
                self.stalled += now - self.last_token
        self.last_token = now

    def end(self) -> None:
        self.ended = self.ended or monotonic()

    def breakdown(self) -> LatencyBreakdown:
        """Call it after `end`. The response, the metrics and the log then give the same figures."""
        self._breakdown = self._breakdown or self._by_stage()
        return self._breakdown

    def _by_stage(self) -> LatencyBreakdown:
        """The stages before `decode` are those of the attempt that produced the first token."""
        timing, decode, lost, prefill_node = _NO_TIMING, 0.0, 0.0, None
        if opening := next((attempt for attempt in self.attempts if attempt.timing), None):
            timing, last = opening.timing or timing, self.attempts[-1]
            prefill_node = opening.prefill if timing.handed_off else None
            decode = self.last_token - self.first_token - self.stalled
            lost = opening.started - self.attempts[0].started + self.stalled
            in_vain = max(0.0, (last.ended or self.ended) - self.last_token)  # waited for a token that never came
            if last.failure or not last.timing:
                lost += in_vain
            else:
                decode += in_vain
        total = self.ended - self.began
        on_nodes = timing.queue + timing.prefill_queue + timing.prefill + timing.transfer + decode + lost
        return LatencyBreakdown(
            queue=_rounded(timing.queue),
            prefill_queue=_rounded(timing.prefill_queue),
            prefill=_rounded(timing.prefill),
            transfer=_rounded(timing.transfer),
            decode=_rounded(decode),
            failed_attempts=_rounded(lost),
            router=_rounded(total - on_nodes),
            total=_rounded(total),
            attempts=len(self.attempts),
            prefill_node=prefill_node,
            decode_node=self.attempts[-1].decode if self.attempts else None,
        )


def _rounded(seconds: float) -> float:
    """Rounds to microseconds. `round(seconds, 6)` goes through text, and is ten times as slow."""
    return round(seconds * 1e6) / 1e6 if seconds > 0 else 0.0
