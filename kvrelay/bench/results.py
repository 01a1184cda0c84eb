"""Benchmark results: each request's latencies, their percentiles, goodput, and the JSON file that holds them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay import __version__
from kvrelay.bench.datasets import TraceRequest
from kvrelay.bench.profile import DeviceProfile
from kvrelay.bench.settings import SloTargets
from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import CheckpointError, StartupError

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning
Percentiles = dict[str, float]  # the mean and `PERCENTILES`; empty if there was nothing to measure


class RequestOutcome(Struct, omit_defaults=True):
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
    gap_p99_ms: float | None = None  # only from the simulator

    def meets(self, targets: SloTargets) -> bool:
        return (
            not self.error
            and (self.ttft_ms or 0) <= targets.target_ttft
            and (self.tpot_ms or 0) <= targets.target_tpot
            and (self.longest_gap_ms or 0) <= (math.inf if targets.target_gap is None else targets.target_gap)
            and (self.gap_p99_ms or 0) <= (math.inf if targets.target_itl is None else targets.target_itl)
        )


class Goodput(Struct):
    requests_per_s: float
    share: float  # of all requests, including failed ones


class LoadSummary(Struct):
    """Throughput, goodput and latency percentiles at one load level."""

    name: str
    level: float | None  # of a sweep: the rate, concurrency or speed-up
    seconds: float
    failures: dict[str, int]  # by cause
    requests_per_s: float
    output_tokens_per_s: float
    goodput: Goodput
    ttft_ms: Percentiles
    gap_ms: Percentiles  # ITL
    tpot_ms: Percentiles
    e2e_ms: Percentiles
    client_late_ms: Percentiles
    client_cpu: float  # of one core
    outcomes: list[RequestOutcome]

    @property
    def title(self) -> str:
        return self.name if self.level is None else f"{self.name} {self.level:g}"


class Measurement(Struct):
    """What one named workload measured."""

    name: str
    unit: str
    runs: dict[str, list[float]]  # by engine: the server that is measured, then what it is compared with
    limit: float | None = None


class BenchResults(Struct):
    """Everything that a benchmark run found. This is the format of the `--json` file."""

    targets: SloTargets
    format_version: int = FORMAT_VERSION
    kvrelay_version: str = __version__
    setup: dict[str, Any] = {}  # the flags, and what is known of the machine and the cluster
    figures: list[Measurement] = []
    loads: list[LoadSummary] = []
    profile: DeviceProfile | None = None  # from the `steps` workload
    trace: list[TraceRequest] = []  # what the `simulator` workload sent; its summary is the last of `loads`
    interrupted: bool = False  # it lacks its last points or workloads
    error: str | None = None  # why

    def end_early(self, cause: str) -> None:
        self.interrupted, self.error = True, cause

    def apply_targets(self, targets: SloTargets) -> None:
        """Recomputes goodput for other SLO targets."""
        self.targets = targets
        for load in self.loads:
            load.goodput = goodput(load.outcomes, load.seconds, targets)


def summarize(
    name: str,
    outcomes: list[RequestOutcome],
    seconds: float,
    targets: SloTargets,
    *,
    level: float | None = None,
    gaps: Iterable[float] = (),
    client_lag_ms: Iterable[float] = (),
    client_cpu: float = 0.0,
) -> LoadSummary:
    done = [outcome for outcome in outcomes if not outcome.error]
    # Errors that differ only in a length or an id are counted together.
    causes = Counter(re.sub(r"(?<!HTTP )\b\d+\b", "N", outcome.error) for outcome in outcomes if outcome.error)
    return LoadSummary(
        name,
        level,
        seconds,
        failures=dict(causes.most_common()),
        requests_per_s=len(done) / seconds,
        output_tokens_per_s=sum(outcome.output_tokens for outcome in done) / seconds,
        goodput=goodput(outcomes, seconds, targets),
        ttft_ms=percentiles_of(outcome.ttft_ms for outcome in done),
        gap_ms=percentiles_of(gaps),
        tpot_ms=percentiles_of(outcome.tpot_ms for outcome in done),
        e2e_ms=percentiles_of(outcome.e2e_ms for outcome in done),
        client_late_ms=percentiles_of(client_lag_ms),
        client_cpu=client_cpu,
        outcomes=outcomes,
    )


def goodput(outcomes: list[RequestOutcome], seconds: float, targets: SloTargets) -> Goodput:
    good = sum(outcome.meets(targets) for outcome in outcomes)
    return Goodput(good / seconds, good / max(1, len(outcomes)))


def percentiles_of(values: Iterable[float | None]) -> Percentiles:
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return {}
    percentiles = np.percentile(known, list(PERCENTILES.values())).tolist()
    return {"mean": float(known.mean()), **dict(zip(PERCENTILES, percentiles, strict=True))}


def write_json(value: object, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=1) + b"\n")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}") from error


class _Versioned(Struct):
    format_version: int


def read_results(path: Path) -> BenchResults:
    try:
        if (version := read_json(path, _Versioned).format_version) != FORMAT_VERSION:
            raise StartupError(f"{path} has format version {version}; this kvrelay reads {FORMAT_VERSION}")
        return read_json(path, BenchResults)
    except CheckpointError as error:
        raise StartupError(str(error)) from error


def read_for_comparison(paths: list[Path], changes: dict[str, float]) -> dict[str, BenchResults]:
    """Saved results by name, with goodput under common targets: those of the first file, with `changes` applied."""
    distinct = len({path.stem for path in paths}) == len(paths)
    runs = {path.stem if distinct else str(path): read_results(path) for path in paths}
    for name, results in runs.items():
        if not (results.figures or results.loads):
            raise StartupError(f"{name} has nothing to compare; a profile is for `kvrelay plan --profile`")
    targets = replace(next(iter(runs.values())).targets, **changes)
    for results in runs.values():
        results.apply_targets(targets)
    return runs


def describe_targets(targets: SloTargets) -> str:
    gap = "" if targets.target_gap is None else f", no gap over {targets.target_gap:g} ms"
    gap += "" if targets.target_itl is None else f", an ITL p99 of at most {targets.target_itl:g} ms"
    return f"a first token within {targets.target_ttft:g} ms, then at most {targets.target_tpot:g} ms a token{gap}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.2f}"
