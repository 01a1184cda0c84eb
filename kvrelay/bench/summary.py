"""Turns the outcomes of a run's requests into percentiles and goodput."""

import math
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from kvrelay.bench.settings import Targets

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}

Spread = dict[str, float]  # the mean and `PERCENTILES`; empty if there was nothing to measure


class Outcome(Struct, omit_defaults=True):
    """One request's latencies and token counts."""

    sent_ms: float
    e2e_ms: float
    wanted_tokens: int
    error: str | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    longest_gap_ms: float | None = None
    prompt_tokens: int | None = None  # as the server counts
    cached_tokens: int | None = None
    output_tokens: int = 0
    chunks: int = 0

    def meets(self, targets: Targets) -> bool:
        return (
            not self.error
            and (self.ttft_ms or 0) <= targets.target_ttft
            and (self.tpot_ms or 0) <= targets.target_tpot
            and (self.longest_gap_ms or 0) <= (math.inf if targets.target_gap is None else targets.target_gap)
        )


class Goodput(Struct):
    requests_per_s: float
    share: float  # of all requests, including failed ones


class Summary(Struct):
    """Throughput, goodput and latency percentiles at one load level."""

    name: str
    level: float | None  # of a sweep: the rate, concurrency or speed-up
    seconds: float
    failures: dict[str, int]  # by cause
    requests_per_s: float
    output_tokens_per_s: float
    goodput: Goodput
    ttft_ms: Spread
    gap_ms: Spread  # ITL
    tpot_ms: Spread
    e2e_ms: Spread
    client_late_ms: Spread
    client_cpu: float  # of one core
    outcomes: list[Outcome]

    @property
    def title(self) -> str:
        return self.name if self.level is None else f"{self.name} {self.level:g}"


def goodput(outcomes: list[Outcome], seconds: float, targets: Targets) -> Goodput:
    good = sum(outcome.meets(targets) for outcome in outcomes)
    return Goodput(good / seconds, good / max(1, len(outcomes)))


def spread(values: Iterable[float | None]) -> Spread:
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return {}
    percentiles = np.percentile(known, list(PERCENTILES.values())).tolist()
    return {"mean": float(known.mean()), **dict(zip(PERCENTILES, percentiles, strict=True))}


def summarize(
    name: str,
    outcomes: list[Outcome],
    seconds: float,
    targets: Targets,
    *,
    level: float | None = None,
    gaps: Iterable[float] = (),
    client_lag_ms: Iterable[float] = (),
    client_cpu: float = 0.0,
) -> Summary:
    done = [outcome for outcome in outcomes if not outcome.error]
    # Errors that differ only in a length or an id are counted together.
    causes = Counter(re.sub(r"(?<!HTTP )\b\d+\b", "N", outcome.error) for outcome in outcomes if outcome.error)
    return Summary(
        name,
        level,
        seconds,
        failures=dict(causes.most_common()),
        requests_per_s=len(done) / seconds,
        output_tokens_per_s=sum(outcome.output_tokens for outcome in done) / seconds,
        goodput=goodput(outcomes, seconds, targets),
        ttft_ms=spread(outcome.ttft_ms for outcome in done),
        gap_ms=spread(gaps),
        tpot_ms=spread(outcome.tpot_ms for outcome in done),
        e2e_ms=spread(outcome.e2e_ms for outcome in done),
        client_late_ms=spread(client_lag_ms),
        client_cpu=client_cpu,
        outcomes=outcomes,
    )
