"""Automatic roles against every fixed layout, in simulation: `python -m benchmarks.layouts conversation_trace.jsonl`.

The traces are Mooncake's conversation trace, which must be given, and a synthetic one of coding agents. At each load,
the fixed splits and the chunked colocated clusters are searched for their best settings, with and without shedding.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, product
from pathlib import Path
from random import Random
from threading import Lock
from typing import Annotated, Any, Literal, get_args

import msgspec
import typer

from kvrelay import host
from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.settings import SloTargets
from kvrelay.launch.child import process_pool
from kvrelay.sim.planner import DeviceDemand, SimulatedRun, Simulation, estimate_demand, load_profile, load_trace
from kvrelay.sim.replay import ClusterLayout

TARGETS = SloTargets(target_ttft=5000, target_itl=20)
LINK_SPEED = 25  # GB/s
HOST_TOKENS = 2**20  # 128 GiB for each GPU: the default host cache on a host with eight GPUs and 2 TiB
STEP_TOKENS = 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 2048
POOL_SHARES = 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.65, 1.0  # a smaller --kv-tokens bounds a chunked node's steps
FIRST_CHUNKED = {"mooncake": (160, 0.65), "agents": (160, 0.3)}  # where the search of those two begins

Family = Literal["automatic", "split", "shared", "chunked"]
TraceName = Literal["mooncake", "agents"]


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
class Inputs:
    """The files that all runs read."""

    mooncake: Path
    profile: Path | None

    @cache  # noqa: B019  (there is one instance)
    def load(self, trace: TraceName) -> tuple[Simulation, DeviceDemand]:
        profile = load_profile(self.profile, LINK_SPEED, is_split=True)
        profile = msgspec.structs.replace(profile, host_tokens=HOST_TOKENS)
        requests = load_trace(self.mooncake) if trace == "mooncake" else agent_trace()
        return Simulation(requests, profile, TARGETS), estimate_demand(requests, profile, TARGETS)


@dataclass(frozen=True)
class Point:
    """One trace, cluster size and load."""

    trace: TraceName
    gpus: int
    load: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.trace}, {self.gpus} GPUs, load {self.load:g}"


@dataclass(frozen=True)
class Trial:
    """One cluster at one point."""

    point: Point
    layout: ClusterLayout
    pool_share: float = 1.0

    def __str__(self) -> str:
        return f"{self.layout.flags}, {self.pool_share:.0%} of the pool"

    def with_layout(self, **changes: Any) -> "Trial":
        return replace(self, layout=replace(self.layout, **changes))

    def run(self, inputs: Inputs) -> SimulatedRun:
        point, (whole, demand) = self.point, inputs.load(self.point.trace)
        pool_tokens = round(self.pool_share * whole.profile.pool_tokens)
        simulation = replace(whole, profile=msgspec.structs.replace(whole.profile, pool_tokens=pool_tokens))
        return simulation.at_rate(self.layout, point.load * point.gpus * demand.rate, point.seconds)


class Trials:
    """Runs each trial once, in a pool of processes. Results are added to a file, if there is one, and read from it."""

    def __init__(self, inputs: Inputs, processes: Executor, path: Path | None) -> None:
        self._inputs, self._processes, self._path = inputs, processes, path
        lines = path.read_bytes() if path and path.exists() else b""
        self._results = dict(msgspec.json.Decoder(tuple[Trial, SimulatedRun]).decode_lines(lines))
        self._lock = Lock()

    def __getitem__(self, trial: Trial) -> SimulatedRun:
        return self._results[trial]

    def best(self, trials: Sequence[Trial]) -> Trial:
        """The trial with the highest goodput; of equals, the first. Threads may call this, each with its own trials."""
        new = (trial for trial in dict.fromkeys(trials) if trial not in self._results)
        started = {self._processes.submit(trial.run, self._inputs): trial for trial in new}
        for run in as_completed(started):
            self._record(started[run], run.result())
        return max(trials, key=lambda trial: self[trial].goodput_per_s)

    def climb(self, trial: Trial, neighbours: Callable[[Trial], Iterable[Trial]]) -> Trial:
        """Hill-climbs to a trial that none of its neighbours beats."""
        while (best := self.best([trial, *neighbours(trial)])) != trial:
            trial = best
        return trial

    def _record(self, trial: Trial, run: SimulatedRun) -> None:
        with self._lock:
            self._results[trial] = run
            print(
                f"{trial.point}: {trial}: {run.goodput_per_s:.2f} of {run.offered_per_s:.2f} requests/s,",
                f"{run.refused / run.requests:.1%} shed, ITL p99 {run.gap_ms.get('p99', 0):.1f} ms,",
                f"{run.role_changes} role changes",
                flush=True,
            )
            if self._path:
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode((trial, run)) + b"\n")


def search(trials: Trials, inputs: Inputs, point: Point, family: Family, smaller: Future[Trial] | None) -> Trial:
    """The best cluster of a family. Automatic roles have no setting. Others are tuned with shedding, and tried without.

    `smaller` is the same search with fewer GPUs. Its settings are kept, and its split is where this search begins.
    """
    trial = Trial(point, ClusterLayout(0, point.gpus, target_itl=TARGETS.target_itl, target_ttft=TARGETS.target_ttft))
    if family == "automatic":
        return trials.best([trial.with_layout(auto_roles=True)])
    if smaller:
        known = smaller.result()
        trial = _with_prefill(replace(known, point=point), known.layout.prefill * point.gpus // known.point.gpus)
        return trials.climb(trial, _other_splits) if family == "split" else trials.best([trial])
    if family == "split":
        _, demand = inputs.load(point.trace)
        prefill = min(max(1, round(demand.prefill * demand.rate * point.gpus)), point.gpus - 1)
        trial = trials.climb(_with_prefill(trial, prefill), _other_splits)
    elif family == "chunked":
        step_tokens, pool_share = FIRST_CHUNKED[point.trace]
        trial = replace(trial.with_layout(step_tokens=step_tokens, target_itl=None), pool_share=pool_share)
        trial = trials.climb(trial, _other_chunks)
    # From full load on, a queue that grows without limit makes every request late.
    return trials.best([trial, trial.with_layout(target_ttft=None)] if point.load < 1 else [trial])


def _with_prefill(trial: Trial, nodes: int) -> Trial:
    return trial.with_layout(prefill=nodes, decode=trial.point.gpus - nodes)


def _other_splits(trial: Trial) -> list[Trial]:
    gpus = trial.point.gpus
    counts = (trial.layout.prefill + sign * math.ceil(gpus / 32) for sign in (-1, 1))
    return [_with_prefill(trial, nodes) for nodes in counts if 0 < nodes < gpus]


def _other_chunks(trial: Trial) -> list[Trial]:
    """Each setting a notch up or down, and the two against each other, as larger steps need a smaller pool."""
    assert trial.layout.step_tokens
    steps, pool = STEP_TOKENS.index(trial.layout.step_tokens), POOL_SHARES.index(trial.pool_share)
    moves = (1, 0), (-1, 0), (0, 1), (0, -1), (1, -1), (-1, 1)
    return [
        replace(trial.with_layout(step_tokens=STEP_TOKENS[steps + more]), pool_share=POOL_SHARES[pool + larger])
        for more, larger in moves
        if 0 <= steps + more < len(STEP_TOKENS) and 0 <= pool + larger < len(POOL_SHARES)
    ]


def _print_table(trials: Trials, points: Iterable[Point], best: dict[tuple[Point, Family], Trial]) -> None:
    print("\n| Trace | GPUs | Load | Offered | Automatic | Best split | All shared | Best chunked | Of the best |")
    print("|---" * 9 + "|")
    for point in points:
        _, split, _, chunked = found = [best[point, family] for family in get_args(Family)]
        automatic, *fixed = (trials[trial].goodput_per_s for trial in found)
        cells = (
            *(point.trace, point.gpus, point.load, f"{trials[split].offered_per_s:.1f}", f"{automatic:.1f}"),
            f"{fixed[0]:.1f} ({split.layout.prefill} : {split.layout.decode})",
            f"{fixed[1]:.1f}",
            f"{fixed[2]:.1f} ({chunked.layout.step_tokens}, {chunked.pool_share:.0%})",
            f"{automatic / max(fixed):.1%}",
        )
        print("|", " | ".join(map(str, cells)), "|")


def main(
    mooncake: Annotated[Path, typer.Argument(help="conversation_trace.jsonl of Mooncake's FAST'25 release.")],
    traces: Annotated[list[str], typer.Option("--trace", help="mooncake or agents.")] = ["mooncake", "agents"],  # noqa: B006
    gpus: list[int] = [16, 64],  # noqa: B006
    load: list[float] = [0.6, 0.8, 1.0, 1.3],  # noqa: B006
    seconds: Annotated[list[float], typer.Option(help="Of a run, for each of --gpus.")] = [120, 80],  # noqa: B006
    profile: Annotated[Path | None, typer.Option(help="As for `kvrelay plan`.")] = None,
    results: Annotated[Path | None, typer.Option(help="Gets each result, and supplies those that it has.")] = None,
    processes: int = host.cores(),
) -> None:
    """An option that has a list may be repeated. Delete the results if the code or a file changes."""
    inputs, names = Inputs(mooncake, profile), msgspec.convert(traces, list[TraceName])
    if len(seconds) != len(gpus):
        raise typer.BadParameter("give --seconds once for each --gpus")
    sizes = sorted(zip(gpus, seconds, strict=True))
    points = [Point(name, size, share, length) for name, (size, length), share in product(names, sizes, load)]
    cases = list(product(points, get_args(Family)))
    with process_pool(processes) as pool, ThreadPoolExecutor(len(cases)) as threads:
        trials, searches = Trials(inputs, pool, results), dict[tuple[Point, Family], Future[Trial]]()
        for point, family in cases:
            smaller = searches.get((replace(point, gpus=sizes[0][0], seconds=sizes[0][1]), family))
            searches[point, family] = threads.submit(search, trials, inputs, point, family, smaller)
        _print_table(trials, points, {case: found.result() for case, found in searches.items()})


if __name__ == "__main__":
    typer.run(main)
