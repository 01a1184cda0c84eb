"""Prints a plan, and draws it."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from kvrelay.bench.tables import describe
from kvrelay.plan.runs import Run
from kvrelay.plan.search import Plan
from kvrelay.protocol.errors import StartupError


def show(plan: Plan) -> None:
    print(f"\nSIMULATED, not measured: {plan.gpus} GPUs with the step times of {plan.profile.source}.")
    print(f"Good is {describe(plan.targets)}.")
    _table("The search", sorted(plan.searched, key=lambda run: (-run.layout.prefill, run.layout.step_tokens or 0)))
    _table("Under rising load", plan.split + plan.colocated)
    _table("The trace as recorded", plan.replayed)
    print()
    if plan.lru_hit_rate is not None:
        print(f"One LRU cache as large as the pools that compute prompts would supply {plan.lru_hit_rate:.1%}.")
        for run in plan.replayed if plan.lru_hit_rate else ():
            print(f"{run.layout.pairing} reaches {run.hit_rate / plan.lru_hit_rate:.0%} of that.")
        return
    for title, curve in (("Best split", plan.split), ("Best colocated", plan.colocated)):
        peak = max(curve, key=lambda run: run.goodput_per_s)
        edge = ", at the highest load that was tried" if peak is curve[-1] and len(curve) > 1 else ""
        print(f"{title}: {peak.layout}, with a simulated goodput of {peak.goodput_per_s:.1f} requests/s{edge}.")
    if layout := plan.recommended:
        steps = f" --step-tokens {layout.step_tokens}" if layout.step_tokens else ""
        print(f"Recommended: --prefill {layout.prefill} --decode {layout.decode}{steps}")
    else:
        print("No request met the targets. Try lower --loads, or other targets.")


def draw(plan: Plan, path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    canvas = Figure(figsize=(12.6, 4), layout="constrained")
    panels = canvas.subplots(1, 3)
    for curve in (plan.split, plan.colocated):
        offered = [run.offered_per_s for run in curve]
        panels[0].plot(offered, [run.goodput_per_s for run in curve], "o-", label=str(curve[0].layout))
        panels[1].plot(offered, [run.ttft_ms.get("p90") for run in curve], "o-")
        panels[2].plot(offered, [run.tpot_ms.get("p90") for run in curve], "o-")
    panels[0].plot(offered, offered, ":", color="grey", label="all that is offered")
    panels[0].legend(frameon=False)
    for panel, target in zip(panels[1:], (plan.targets.target_ttft, plan.targets.target_tpot), strict=True):
        panel.axhline(target, linestyle=":", color="grey")
    titles = "Goodput, requests/s", "TTFT, p90, ms", "TPOT, p90, ms"
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="requests/s offered", ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.spines[["top", "right"]].set_visible(False)
    canvas.suptitle(f"Simulated: {plan.gpus} GPUs. Good is {describe(plan.targets)}", fontsize="medium")
    try:
        canvas.savefig(path, dpi=120)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}") from error


def _table(title: str, runs: list[Run]) -> None:
    if not runs:
        return
    table = Table(title, "pairing", box=None, pad_edge=False)
    for column in ("requests", "offered/s", "goodput/s", "good", "refused", "cached", "handed off"):
        table.add_column(column, justify="right")
    for column in ("TTFT, ms\np50", "\np90", "TPOT\np50", "\np90"):
        table.add_column(column, justify="right")
    for run in runs:
        rates = f"{run.offered_per_s:.1f}", f"{run.goodput_per_s:.1f}", f"{run.goodput_per_s / run.offered_per_s:.1%}"
        spreads = (each.get(key) for each in (run.ttft_ms, run.tpot_ms) for key in ("p50", "p90"))
        counts = f"{run.refused:,}", f"{run.hit_rate:.1%}", f"{run.handed_off:.0%}"
        latencies = ("" if ms is None else f"{ms:,.1f}" for ms in spreads)
        table.add_row(str(run.layout), run.layout.pairing, f"{run.requests:,}", *rates, *counts, *latencies)
    print()
    Console(width=200, markup=False).print(table)
