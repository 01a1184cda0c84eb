"""Holds the simulator against a real run that `kvrelay bench --workloads simulator` has saved."""

from pathlib import Path

from msgspec import Struct
from rich.console import Console
from rich.table import Table

from kvrelay.bench.results import read_results
from kvrelay.bench.summary import Summary
from kvrelay.bench.tables import number
from kvrelay.plan.runs import hit_rate, summary
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.replay import Layout, Replay


class Difference(Struct):
    name: str
    measured: float
    simulated: float


def differences(path: Path) -> list[Difference]:
    saved = read_results(path)
    if not (saved.profile and saved.trace and saved.loads):
        raise StartupError(f"{path} is not from `kvrelay bench --workloads simulator`")
    if failures := saved.loads[-1].failures:
        raise StartupError(f"requests of the run in {path} failed: {', '.join(failures)}")
    simulated = summary(Replay(saved.profile, Layout(0, 1), saved.trace).run(), saved.targets)
    ours = _figures(simulated)
    return [Difference(name, value, ours[name]) for name, value in _figures(saved.loads[-1]).items()]


def show(found: list[Difference]) -> None:
    table = Table("", box=None, pad_edge=False)
    for column in ("measured", "simulated", "difference"):
        table.add_column(column, justify="right")
    for each in found:
        difference = f"{each.simulated / each.measured - 1:+.1%}" if each.measured else ""
        table.add_row(each.name, number(each.measured), number(each.simulated), difference)
    Console(width=120, markup=False).print(table)


def _figures(run: Summary) -> dict[str, float]:
    latencies = {"first token": run.ttft_ms, "time a token": run.tpot_ms, "end to end": run.e2e_ms}
    return {
        "output tokens/s": run.output_tokens_per_s,
        **{f"{name}, {key}, ms": spread[key] for key in ("p50", "p90") for name, spread in latencies.items()},
        "cached, %": 100 * hit_rate(run),
    }
