"""The capacity planner: finds the best prefill/decode split for a trace by simulation, and validates the simulator."""

import dataclasses
import gc
import logging
import random
from bisect import bisect_left
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import chain, count
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest, read_trace
from kvrelay.bench.profile import DeviceProfile, LinkProfile
from kvrelay.bench.results import LoadSummary, Percentiles, RequestOutcome, read_results, summarize
from kvrelay.bench.settings import SloTargets
from kvrelay.protocol.errors import StartupError
from kvrelay.scheduler.step_cost import StepWork
from kvrelay.sim.replay import (
    ClusterLayout,
    SimulatedReply,
    TraceReplay,
    lru_hit_rate,
    reused_prefixes,
    scale_trace,
    trace_seconds,
)

log = logging.getLogger(__name__)

DEFAULT_PROFILE = Path(__file__).with_name("h100-llama-8b.json")
_MAX_TRACE_HOURS = 24  # idle nodes take time to simulate too
DEFAULT_LINK = LinkProfile(25e9, write_seconds=0.0005, bands=8)  # a 200 Gb/s NIC for each GPU
_WARM_UP = 0.25  # the share of a scaled run in which queues and batches fill; its requests are not counted
_HISTORY_SECONDS = 60.0  # before a scaled run, whose prompts are in the caches when it starts
_HISTORY_LOAD = 0.1  # at which those prompts are computed
_SEARCH_GPUS = 16  # a larger cluster takes the proportions that are best for this one
_SEARCH_LOAD = 0.95
_STEP_TOKENS = 128, 256, 512, 1024, 2048, 4096, 8192, 16_384
_REQUESTS, _MIN_SECONDS = 1000, 30  # in a run at full load
_VALIDATION_SECONDS, _VALIDATION_LOAD = 40, 0.7  # the load is a share of the rate that saturates the node
_SATURATING_REQUESTS = 400
_NEW_TOKENS = {(100, 1000): 50, (1000, 4000): 35, (4000, 10_000): 15}  # new tokens in a prompt: percent of prompts
_LONGEST_PROMPT = 16_000


def load_trace(path: Path) -> list[TraceRequest]:
    trace = read_trace(path)
    if not trace[-1].at:
        raise StartupError(f"all requests in {path} have one timestamp, so it has no rate")
    if trace[-1].at > _MAX_TRACE_HOURS * 3600:
        raise StartupError(f"{path} spans more than {_MAX_TRACE_HOURS} hours; its timestamps should be in ms")
    return trace


def load_profile(path: Path | None, link_speed: float | None, is_split: bool) -> DeviceProfile:
    """A profile's link was measured within one host, so by default it is no faster than a network's."""
    if not (profile := read_results(path or DEFAULT_PROFILE).profile):
        raise StartupError(f"{path} has no profile; `kvrelay bench --workloads steps --json FILE` measures one")
    if not (is_split or link_speed):
        return profile
    link = profile.link or DEFAULT_LINK
    speed = 1e9 * link_speed if link_speed else min(link.bytes_per_second, DEFAULT_LINK.bytes_per_second)
    return replace(profile, link=replace(link, bytes_per_second=speed))


class DeviceDemand(NamedTuple):
    """Device seconds that the mean request needs, with full batches and no queueing."""

    prefill: float
    decode: float

    @property
    def rate(self) -> float:
        """Requests per second per device."""
        return 1 / (self.prefill + self.decode)


def estimate_demand(trace: list[TraceRequest], profile: DeviceProfile, targets: SloTargets) -> DeviceDemand:
    """An analytic estimate, which only tells the search where to start and what full load is."""
    fitting = [each for each in trace if each.prompt_tokens + each.output_tokens <= profile.max_tokens]
    if not fitting:
        raise StartupError(f"no request of the trace fits into a node's {profile.max_tokens:,} tokens")
    times, full = profile.steps, profile.step_tokens
    token = times.seconds(StepWork(full, pairs=1)) / full
    prefill = fmean(each.prompt_tokens * (token + each.prompt_tokens / 2 * times.pair) for each in fitting)

    steps = [each.output_tokens for each in fitting]
    context = round(fmean([each.prompt_tokens + each.output_tokens / 2 for each in fitting], steps))
    max_batch = min(profile.max_sequences, profile.pool_tokens // context)
    batches = [(rows, times.seconds(StepWork(rows, rows * context))) for rows in range(1, max_batch + 1)]
    longest_ms = min(targets.target_tpot, targets.target_itl or inf, targets.target_gap or inf)
    rows, seconds = max((batch for batch in batches if 1000 * batch[1] <= longest_ms), default=batches[0])
    uncached = DeviceDemand(prefill, fmean(steps) * seconds / rows)

    # However many copies of the trace a cluster takes, each has the pools of as many nodes as it keeps busy.
    pools = len(trace) / trace_seconds(trace) / uncached.rate
    return DeviceDemand(
        prefill * (1 - lru_hit_rate(fitting, round(pools * (profile.pool_tokens + profile.host_tokens)))),
        uncached.decode,
    )


class SimulatedRun(Struct):
    """The result of one simulation, with goodput counted as `kvrelay bench` counts it."""

    layout: ClusterLayout
    requests: int  # after the warm-up
    offered_per_s: float
    goodput_per_s: float
    refused: int
    hit_rate: float  # the share of prompt tokens that came from a cache
    handed_off: float  # the share of requests whose prompts a prefill node computed
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    e2e_ms: Percentiles
    gap_ms: Percentiles = {}  # ITL, over all requests
    role_changes: int = 0  # after the warm-up


@dataclass(frozen=True)
class Simulation:
    """A trace, a device profile and SLO targets, which can be run on any cluster layout."""

    trace: list[TraceRequest]
    profile: DeviceProfile
    targets: SloTargets

    def as_recorded(self, layout: ClusterLayout) -> SimulatedRun:
        return self._run(layout, self.trace, 0, trace_seconds(self.trace))

    def at_rate(self, layout: ClusterLayout, rate: float, seconds: float) -> SimulatedRun:
        """Runs the scaled trace, after the prefixes that it would find in the caches of a cluster that has been up."""
        scaled = scale_trace(self.trace, rate, _HISTORY_SECONDS + seconds)
        first = bisect_left(scaled, _HISTORY_SECONDS, key=lambda request: request.at)
        requests, start = [], 0.0
        busy_nodes = min(_HISTORY_LOAD * (layout.prefill + layout.decode), layout.prefill / 2 or inf)
        for prefix in reused_prefixes(scaled[:first], scaled[first:]):
            requests.append(replace(prefix, at=start))
            prefill = self.profile.steps.seconds(StepWork.of([(0, prefix.prompt_tokens)]))
            start += prefill / busy_nodes
        requests += (replace(each, at=start + each.at - _HISTORY_SECONDS) for each in scaled[first:])
        return self._run(layout, requests, start + _WARM_UP * seconds, start + seconds)

    def _run(self, layout: ClusterLayout, requests: list[TraceRequest], start: float, end: float) -> SimulatedRun:
        if not requests or requests[-1].at < start:
            raise StartupError(
                f"no request arrives in the {end - start:g} s that count; give more --seconds or --loads"
            )
        gc.collect()
        gc.disable()  # a collection would walk every token of every prompt
        try:
            replay = TraceReplay(self.profile, layout, requests)
            replies = [each for each in replay.run() if each.request.at >= start]
        finally:
            gc.enable()
        found, offered = summarize_replies(replies, self.targets), len(replies) / (end - start)
        return SimulatedRun(
            layout,
            requests=len(replies),
            offered_per_s=offered,
            goodput_per_s=offered * found.goodput.share,
            refused=sum(found.failures.values()),
            hit_rate=cache_hit_rate(found),
            handed_off=sum(each.handed_off for each in replies) / len(replies),
            ttft_ms=found.ttft_ms,
            tpot_ms=found.tpot_ms,
            e2e_ms=found.e2e_ms,
            gap_ms=found.gap_ms,
            role_changes=sum(start <= change.at < end for change in replay.role_changes),
        )


def summarize_replies(replies: list[SimulatedReply], targets: SloTargets) -> LoadSummary:
    seconds = max(reply.ended for reply in replies)
    gaps = 1000 * np.concatenate([reply.gaps for reply in replies])
    return summarize("simulated", [_outcome(reply) for reply in replies], seconds, targets, gaps=gaps)


def cache_hit_rate(run: LoadSummary) -> float:
    cached = sum(each.cached_tokens or 0 for each in run.outcomes)
    return cached / max(1, sum(each.prompt_tokens or 0 for each in run.outcomes))


def _outcome(reply: SimulatedReply) -> RequestOutcome:
    request, tokens = reply.request, reply.request.output_tokens
    outcome = RequestOutcome(1000 * request.at, 1000 * (reply.ended - request.at), tokens)
    outcome.prompt_tokens = request.prompt_tokens
    if reply.refusal:
        outcome.error = f"HTTP {reply.refusal.status}: {reply.refusal.reason}"
    else:
        outcome.ttft_ms = 1000 * (reply.first_token - request.at)
        outcome.tpot_ms = 1000 * (reply.ended - reply.first_token) / (tokens - 1) if tokens > 1 else None
        outcome.cached_tokens, outcome.output_tokens, outcome.chunks = reply.cached_tokens, tokens, tokens
        if len(gaps := 1000 * reply.gaps):
            outcome.longest_gap_ms = float(gaps.max())
            outcome.gap_p99_ms = float(np.percentile(gaps, 99, method="lower"))
    return outcome


class CapacityPlan(Struct, kw_only=True):
    """The planner's result. This is the format of the `--json` file."""

    simulated: Literal[True] = True
    format_version: int = 1
    gpus: int
    targets: SloTargets
    profile: DeviceProfile
    searched: list[SimulatedRun] = []
    split: list[SimulatedRun] = []  # by load
    colocated: list[SimulatedRun] = []
    shared: list[SimulatedRun] = []  # this and the next need an ITL target
    automatic: list[SimulatedRun] = []
    recommended: ClusterLayout | None = None  # the one with the highest goodput, if any has some
    replayed: list[SimulatedRun] = []  # by pairing policy
    lru_hit_rate: float | None = None  # of one cache as large as the pools of the nodes that compute prompts

    @property
    def curves(self) -> list[list[SimulatedRun]]:
        """Each layout's runs under rising load, the simplest cluster first."""
        return [curve for curve in (self.colocated, self.shared, self.automatic, self.split) if curve]


class LayoutSearch:
    """Finds the best prefill/decode split and the best colocated cluster, and runs both at each load."""

    def __init__(self, simulation: Simulation, gpus: int, seconds: float | None, processes: Executor) -> None:
        self._simulation, self._gpus, self._seconds, self._processes = simulation, gpus, seconds, processes
        self._demand = estimate_demand(simulation.trace, simulation.profile, simulation.targets)
        self._runs: dict[tuple[ClusterLayout, float], Future[SimulatedRun]] = {}

    def plan(self, loads: list[float], given: ClusterLayout) -> CapacityPlan:
        """Searches for the prefill nodes and the token budget, unless `given` has them. Its other settings are kept."""
        simulation, gpus = self._simulation, self._gpus
        search_gpus = min(gpus, _SEARCH_GPUS) if given.prefill_node_gpus == given.decode_dp == 1 else gpus
        can_colocate = gpus % given.decode_dp == 0

        def split(prefill: int, gpus: int) -> ClusterLayout:
            return dataclasses.replace(given, prefill=prefill, decode=gpus - prefill, step_tokens=None)

        def chunked(step_tokens: int | None, gpus: int) -> ClusterLayout:
            return dataclasses.replace(split(0, gpus), step_tokens=step_tokens, target_itl=None)

        prefill, step_tokens, searches = given.prefill, given.step_tokens, []
        if not prefill:
            counts, estimate = given.whole_splits(search_gpus), search_gpus * self._demand.prefill * self._demand.rate
            nearest = min(counts, key=lambda count: abs(count - estimate))
            searches.append(([split(count, search_gpus) for count in counts], counts.index(nearest)))
        if can_colocate and not step_tokens:
            sizes = sorted({min(size, simulation.profile.step_tokens) for size in _STEP_TOKENS})
            first = _STEP_TOKENS.index(256 if given.target_itl else 1024)
            searches.append(([chunked(size, search_gpus) for size in sizes], first))
        for best in self._hill_climb(searches):
            prefill, step_tokens = prefill or round(best.prefill * gpus / search_gpus), step_tokens or best.step_tokens
        searched = [run.result() for run in self._runs.values()]

        layouts = {"split": split(prefill, gpus)}
        if can_colocate:
            layouts["colocated"] = chunked(step_tokens, gpus)
        if given.target_itl:
            layouts |= {"shared": split(0, gpus), "automatic": dataclasses.replace(split(0, gpus), auto_roles=True)}
        curves = {name: [self._start(layout, load) for load in loads] for name, layout in layouts.items()}
        plan = CapacityPlan(gpus=gpus, targets=simulation.targets, profile=simulation.profile, searched=searched)
        for name, curve in curves.items():
            setattr(plan, name, [run.result() for run in curve])
        peak = max(chain(*plan.curves), key=lambda run: run.goodput_per_s)  # on a tie, the simpler cluster
        plan.recommended = peak.layout if peak.goodput_per_s else None
        return plan

    def _hill_climb(self, searches: list[tuple[list[ClusterLayout], int]]) -> list[ClusterLayout]:
        """Hill-climbs along each list of candidates, from its start index to a layout that beats both neighbours."""
        positions = [min(max(0, start), len(layouts) - 1) for layouts, start in searches]
        while True:
            rounds = [self._start_neighbours(layouts, at) for (layouts, _), at in zip(searches, positions, strict=True)]
            best = [max(runs, key=lambda near: _score(runs[near].result())) for runs in rounds]
            if best == positions:
                return [layouts[at] for (layouts, _), at in zip(searches, positions, strict=True)]
            positions = best

    def _start_neighbours(self, layouts: list[ClusterLayout], at: int) -> dict[int, Future[SimulatedRun]]:
        nearby = (near for near in (at, at - 1, at + 1) if 0 <= near < len(layouts))
        return {near: self._start(layouts[near], _SEARCH_LOAD) for near in nearby}

    def _start(self, layout: ClusterLayout, load: float) -> Future[SimulatedRun]:
        if (layout, load) not in self._runs:
            rate = (layout.prefill + layout.decode) * self._demand.rate
            seconds = self._seconds or max(_MIN_SECONDS, _REQUESTS / rate)
            log.info("simulating %s: %.0f s of %.1f requests/s", layout, seconds, load * rate)
            self._runs[layout, load] = self._processes.submit(self._simulation.at_rate, layout, load * rate, seconds)
        return self._runs[layout, load]


def replay_as_recorded(simulation: Simulation, layouts: list[ClusterLayout], processes: Executor) -> CapacityPlan:
    """Replays the unscaled trace on each of the layouts, which differ only in their routing policy."""
    prefill, decode = layouts[0].prefill, layouts[0].decode
    runs = processes.map(simulation.as_recorded, layouts)
    cache_tokens = simulation.profile.pool_tokens + simulation.profile.host_tokens
    ideal = lru_hit_rate(simulation.trace, (prefill or decode) * cache_tokens)
    plan = CapacityPlan(gpus=prefill + decode, targets=simulation.targets, profile=simulation.profile)
    plan.replayed, plan.lru_hit_rate = list(runs), ideal
    return plan


def _score(run: SimulatedRun) -> tuple[float, float]:
    return run.goodput_per_s, -run.ttft_ms.get("p90", inf)


class Difference(Struct):
    name: str
    measured: float
    simulated: float


def compare_with_real_run(path: Path) -> list[Difference]:
    """Validates the simulator against a run that `kvrelay bench --workloads simulator` has saved."""
    saved = read_results(path)
    if not (saved.profile and saved.trace and saved.loads):
        raise StartupError(f"{path} is not from `kvrelay bench --workloads simulator`")
    if failures := saved.loads[-1].failures:
        raise StartupError(f"requests of the run in {path} failed: {', '.join(failures)}")
    try:
        layout = msgspec.convert(saved.setup.get("layout", {"prefill": 0, "decode": 1}), ClusterLayout)
    except msgspec.ValidationError as error:
        raise StartupError(f"the layout in {path} is not valid: {error}") from error
    simulated = summarize_replies(TraceReplay(saved.profile, layout, saved.trace).run(), saved.targets)
    ours = _key_metrics(simulated)
    return [Difference(name, value, ours[name]) for name, value in _key_metrics(saved.loads[-1]).items()]


def _key_metrics(run: LoadSummary) -> dict[str, float]:
    latencies = {"first token": run.ttft_ms, "time a token": run.tpot_ms, "end to end": run.e2e_ms}
    return {
        "output tokens/s": run.output_tokens_per_s,
        **{f"{name}, {key}, ms": spread[key] for key in ("p50", "p90") for name, spread in latencies.items()},
        **{f"ITL, {key}, ms": run.gap_ms[key] for key in ("p50", "p99")},
        "cached, %": 100 * cache_hit_rate(run),
    }


def busy_trace(profile: DeviceProfile) -> list[TraceRequest]:
    """A trace of Poisson arrivals, at a share of the rate that saturates the simulated node."""
    burst = _conversations(profile, _SATURATING_REQUESTS)
    rate = (
        _VALIDATION_LOAD
        * len(burst)
        / max(reply.ended for reply in TraceReplay(profile, ClusterLayout(0, 1), burst).run())
    )
    rng = random.Random(0)
    times = sorted(rng.random() * _VALIDATION_SECONDS for _ in range(max(2, round(rate * _VALIDATION_SECONDS))))
    requests = _conversations(profile, len(times))
    return [replace(request, at=at - times[0]) for request, at in zip(requests, times, strict=True)]


def _conversations(profile: DeviceProfile, requests: int) -> list[TraceRequest]:
    """Chat-like requests, a third of which continue a recent one. They are shorter for a node with a small pool."""
    rng, names, made = random.Random(1), count(), list[TraceRequest]()
    scale = min(1, profile.max_tokens / 1.25 / _LONGEST_PROMPT, profile.pool_tokens / 8 / _LONGEST_PROMPT)
    while len(made) < requests:
        before = rng.choice(made[-40:]) if made and rng.random() < 1 / 3 else TraceRequest(0, 0)
        [lengths] = rng.choices(list(_NEW_TOKENS), list(_NEW_TOKENS.values()))
        tokens = before.prompt_tokens + max(1, round(scale * rng.randint(*lengths)))
        if tokens <= scale * _LONGEST_PROMPT:
            blocks = (*before.blocks, *(next(names) for _ in range(tokens // BLOCK_TOKENS - len(before.blocks))))
            made.append(TraceRequest(tokens, rng.randint(64, 400), blocks=blocks))
    return made
