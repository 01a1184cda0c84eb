"""Automatic roles against every fixed layout, in simulation: `python -m benchmarks.layouts conversation_trace.jsonl`.

The traces are Mooncake's conversation trace, which must be given, and a synthetic one of coding agents. At each load,
the fixed splits and the chunked colocated clusters are searched for their best settings, with and without shedding.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, product
from pathlib import Path
from random import Random
from typing import Annotated, Literal, TypeVar, get_args

import msgspec
import typer

from kvrelay import host
from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.settings import SloTargets
from kvrelay.launch.child import process_pool
from kvrelay.sim.planner import SimulatedRun, Simulation, estimate_demand, load_profile, load_trace
from kvrelay.sim.replay import ClusterLayout

TARGETS = SloTargets(target_ttft=5000, target_itl=20)
LINK_SPEED = 25  # GB/s
HOST_TOKENS = 2**20  # 128 GiB for each GPU: the default host cache on a host with eight GPUs and 2 TiB
STEP_TOKENS = 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048
POOL_SHARES = 0.3, 0.4, 0.5, 0.65, 1.0  # a smaller --kv-tokens is how a chunked node bounds its decode steps

Family = Literal["automatic", "split", "shared", "chunked"]
T = TypeVar("T")


def agent_trace(seconds: float = 3600, sessions_per_second: float = 0.1) -> list[TraceRequest]:
    """Sessions with the statistics that vLLM's blog gives for 610 traces of Codex.

    They have a median of 33 turns, whose context starts at 12,000 tokens and grows by 2,242 a turn. There are about 131
    prompt tokens for each output token, and 94% of them have been sent before. Pauses have a median of 5.2 s and a 99th
    percentile of 81 s. The shapes of the distributions are assumed.
    """
    rng, names, requests = Random(0), count(), list[TraceRequest]()
    began = -1200.0  # so that the first requests are from sessions of every age
    while (began := began + rng.expovariate(sessions_per_second)) < seconds:
        at, tokens, blocks = began, 12_000, list[int]()
        for _ in range(round(rng.lognormvariate(math.log(33), 0.3))):
            blocks += [next(names) for _ in range(tokens // BLOCK_TOKENS - len(blocks))]
            if tokens + (answer := math.ceil(rng.expovariate(1 / 400))) > 128_000:
                break
            if 0 <= at < seconds:
                requests.append(TraceRequest(tokens, answer, at, tuple(blocks)))
            tokens += answer + round(rng.expovariate(1 / (2242 - 400)))
            at += 1 + 0.02 * answer + rng.lognormvariate(math.log(5.2), 1.18)  # the turn itself, and the pause
    return sorted(requests, key=lambda request: request.at)


@dataclass(frozen=True)
class Point:
    """One trace, cluster size and load."""

    trace: Path | None  # None for the agents
    profile: Path | None
    gpus: int
    load: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.trace.stem if self.trace else 'agents'}, {self.gpus} GPUs, load {self.load:g}"

    @cache  # noqa: B019  (a process runs few points)
    def run(self, layout: ClusterLayout, pool_share: float = 1.0) -> SimulatedRun:
        whole = _simulation(self.trace, self.profile)
        rate = self.load * self.gpus * estimate_demand(whole.trace, whole.profile, TARGETS).rate
        profile = msgspec.structs.replace(whole.profile, pool_tokens=round(pool_share * whole.profile.pool_tokens))
        run = replace(whole, profile=profile).at_rate(layout, rate, self.seconds)
        print(
            f"{self}: {layout.flags}, {pool_share:.0%} of the pool: {run.goodput_per_s:.2f} of {run.offered_per_s:.2f}",
            f"requests/s, {run.refused / run.requests:.1%} shed, ITL p99 {run.gap_ms.get('p99', 0):.1f} ms,",
            f"{run.role_changes} role changes",
            flush=True,
        )
        return run

    def best(self, family: Family) -> SimulatedRun:
        """Automatic roles have no setting to search. The others are tuned with shedding, and then tried without."""
        pool = ClusterLayout(0, self.gpus, target_itl=TARGETS.target_itl, target_ttft=TARGETS.target_ttft)
        if family == "automatic":
            return self.run(replace(pool, auto_roles=True))
        layout, pool_share = pool, 1.0
        if family == "split":
            whole = _simulation(self.trace, self.profile)
            demand = estimate_demand(whole.trace, whole.profile, TARGETS)
            splits = [replace(pool, prefill=n, decode=self.gpus - n) for n in range(1, self.gpus)]
            layout = _climb(splits, round(self.gpus * demand.prefill * demand.rate) - 1, self.run)
        elif family == "chunked":
            layouts = [replace(pool, step_tokens=tokens, target_itl=None) for tokens in STEP_TOKENS]
            layout, pool_share, before = layouts[STEP_TOKENS.index(256)], 0.5, None
            while before != (before := (layout, pool_share)):
                layout = _climb(layouts, layouts.index(layout), lambda each: self.run(each, before[1]))
                pool_share = _climb(POOL_SHARES, POOL_SHARES.index(pool_share), partial(self.run, layout))
        runs = [self.run(layout, pool_share)]
        if self.load < 1:  # a queue that grows without limit makes every request late
            runs.append(self.run(replace(layout, target_ttft=None), pool_share))
        return max(runs, key=lambda run: run.goodput_per_s)


@cache
def _simulation(trace: Path | None, profile: Path | None) -> Simulation:
    device = msgspec.structs.replace(load_profile(profile, LINK_SPEED, is_split=True), host_tokens=HOST_TOKENS)
    return Simulation(load_trace(trace) if trace else agent_trace(), device, TARGETS)


def _climb(settings: Sequence[T], at: int, run: Callable[[T], SimulatedRun]) -> T:
    """Hill-climbs from an index to a setting that neither of its neighbours beats."""
    while True:
        nearby = (index for index in (at, at - 1, at + 1) if 0 <= index < len(settings))
        if at == (at := max(nearby, key=lambda index: run(settings[index]).goodput_per_s)):
            return settings[at]


def _print_table(points: Iterable[Point], best: dict[tuple[Point, Family], SimulatedRun]) -> None:
    print(
        "\n| Simulated goodput, requests/s | Offered | Automatic | Best split | Shared | Best chunked | Of the best |"
    )
    for point in points:
        automatic, split, shared, chunked = runs = [best[point, family] for family in get_args(Family)]
        share = automatic.goodput_per_s / max(run.goodput_per_s for run in (split, shared, chunked))
        figures = " | ".join(f"{run.goodput_per_s:.1f}" for run in runs)
        print(
            f"| {point} | {automatic.offered_per_s:.1f} | {figures} | {share:.1%} |", split.layout, "|", chunked.layout
        )


def main(
    mooncake: Annotated[Path, typer.Argument(help="conversation_trace.jsonl of Mooncake's FAST'25 release.")],
    traces: Annotated[list[str], typer.Option("--trace", help="mooncake or agents.")] = ["mooncake", "agents"],  # noqa: B006
    gpus: list[int] = [16, 64],  # noqa: B006
    load: list[float] = [0.6, 0.8, 1.0, 1.3],  # noqa: B006
    seconds: Annotated[float, typer.Option(help="Of each run, whose first quarter is not counted.")] = 120,
    profile: Annotated[Path | None, typer.Option(help="As for `kvrelay plan`.")] = None,
    processes: int = host.cores(),
) -> None:
    """Each option may be repeated."""
    files = [{"mooncake": mooncake, "agents": None}[name] for name in traces]
    points = [Point(trace, profile, size, share, seconds) for trace, size, share in product(files, gpus, load)]
    with process_pool(processes, "fork") as pool:
        searches = {(point, family): pool.submit(point.best, family) for point in points for family in get_args(Family)}
        _print_table(points, {key: search.result() for key, search in searches.items()})


if __name__ == "__main__":
    typer.run(main)
