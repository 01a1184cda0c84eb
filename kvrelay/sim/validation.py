"""Validates the simulator against a real run, which `kvrelay bench --workloads simulator` sends and saves."""

import random
from itertools import count
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.profile import DeviceProfile
from kvrelay.bench.results import LoadSummary, format_number, read_results
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.planner import cache_hit_rate, summarize_replies
from kvrelay.sim.replay import ClusterLayout, TraceReplay

_SECONDS, _LOAD = 40, 0.7  # the run's length, and its share of the rate that saturates the node
_SATURATING_REQUESTS = 400
_NEW_TOKENS = {(100, 1000): 50, (1000, 4000): 35, (4000, 10_000): 15}  # new tokens in a prompt: percent of prompts
_LONGEST_PROMPT = 16_000


class Difference(Struct):
    name: str
    measured: float
    simulated: float


def compare_with_real_run(path: Path) -> list[Difference]:
    saved = read_results(path)
    if not (saved.profile and saved.trace and saved.loads):
        raise StartupError(f"{path} is not from `kvrelay bench --workloads simulator`")
    if failures := saved.loads[-1].failures:
        raise StartupError(f"requests of the run in {path} failed: {', '.join(failures)}")
    simulated = summarize_replies(TraceReplay(saved.profile, ClusterLayout(0, 1), saved.trace).run(), saved.targets)
    ours = _key_metrics(simulated)
    return [Difference(name, value, ours[name]) for name, value in _key_metrics(saved.loads[-1]).items()]


def print_differences(found: list[Difference]) -> None:
    table = Table("", box=None, pad_edge=False)
    for column in ("measured", "simulated", "difference"):
        table.add_column(column, justify="right")
    for each in found:
        difference = f"{each.simulated / each.measured - 1:+.1%}" if each.measured else ""
        table.add_row(each.name, format_number(each.measured), format_number(each.simulated), difference)
    Console(width=120, markup=False).print(table)


def _key_metrics(run: LoadSummary) -> dict[str, float]:
    latencies = {"first token": run.ttft_ms, "time a token": run.tpot_ms, "end to end": run.e2e_ms}
    return {
        "output tokens/s": run.output_tokens_per_s,
        **{f"{name}, {key}, ms": spread[key] for key in ("p50", "p90") for name, spread in latencies.items()},
        "cached, %": 100 * cache_hit_rate(run),
    }


def busy_trace(profile: DeviceProfile) -> list[TraceRequest]:
    """A trace of Poisson arrivals, at a share of the rate that saturates the simulated node."""
    burst = _conversations(profile, _SATURATING_REQUESTS)
    rate = _LOAD * len(burst) / max(reply.ended for reply in TraceReplay(profile, ClusterLayout(0, 1), burst).run())
    rng = random.Random(0)
    times = sorted(rng.random() * _SECONDS for _ in range(max(2, round(rate * _SECONDS))))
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
