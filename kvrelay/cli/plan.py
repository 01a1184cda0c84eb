"""`kvrelay plan`: the capacity planner's flags and output."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import msgspec
from rich.console import Console
from rich.table import Table

from kvrelay import host
from kvrelay.bench.settings import OutputSettings, SloTargets
from kvrelay.cli.flags import expand_home, given_flags, reject_flags
from kvrelay.cli.logs import configure_logging
from kvrelay.launch.child import process_pool
from kvrelay.protocol.directory import MAX_STAGES
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import PairingPolicy, flag

if TYPE_CHECKING:
    from kvrelay.sim.planner import CapacityPlan, Difference, SimulatedRun
    from kvrelay.sim.replay import ClusterLayout

_MAX_LOAD = 4


@dataclass(frozen=True)
class PlanSettings:
    """What is simulated."""

    trace: Path | None = flag(None, "The traffic, in Mooncake's format.")
    gpus: int | None = flag(None, "GPUs in the cluster. Each is a node, a stage or a replica.", min=1, max=1024)
    profile: Path | None = flag(None, "From `kvrelay bench --workloads steps --json`. Default: an H100 and Llama 8B.")
    link_speed: float | None = flag(None, "GB/s of each node's link. Default: 25, or the profile's if less.", min=0.001)
    host_cache_tokens: int = flag(0, "Tokens of KV that each node can offload to host memory.", min=0, max=2**30)
    target_ttft: float = flag(1000.0, "Goodput's limit on TTFT, in ms.", min=0)
    target_tpot: float = flag(50.0, "Goodput's limit on a request's TPOT, in ms.", min=0)
    target_itl: float | None = flag(
        None, "Goodput's limit on a request's ITL p99, in ms, and the nodes' --target-itl. Adds two layouts.", min=1
    )
    target_gap: float | None = flag(None, "Goodput's limit on a request's longest ITL, in ms.", min=0)
    shed: bool = flag(False, "The router sheds load in overload, as it does with --target-ttft.")
    prefill: int | None = flag(None, "Prefill nodes. Default: the best is searched for.", min=0)
    prefill_dp: int = flag(1, "Data-parallel replicas of each prefill node. The profile is then of one replica.", min=1)
    decode_dp: int = flag(1, "The same for each decode node, or colocated node.", min=1)
    prefill_pp: int = flag(1, "Pipeline stages of each prefill node.", min=1, max=MAX_STAGES)
    exchange_us: float = flag(
        0.0,
        "Microseconds that dispatch and combine add to a step, for each token of its fullest replica.",
        min=0,
        max=1e6,
    )
    step_tokens: int | None = flag(None, "The colocated nodes' token budget per step. Default: the best.", min=1)
    pairing: str = flag("cost", "The routing policy. With --as-recorded, a comma-separated list to compare.")
    as_recorded: bool = flag(False, "Do not search: replay the unscaled trace on --gpus, --prefill of them prefill.")
    processes: int | None = flag(None, "Simulations to run in parallel. Default: one per core.", min=1, max=256)


@dataclass(frozen=True)
class ScalingSettings:
    """How the trace is scaled."""

    loads: str = flag("0.6,0.8,0.95,1.1", "Offered rates, as shares of the GPUs' estimated capacity.")
    seconds: float | None = flag(
        None, "Each run's length. Default: 30, or enough for 1,000 requests.", min=1, max=86400
    )


@dataclass(frozen=True)
class CheckSettings:
    """A real run to compare with."""

    check: Path | None = flag(None, "Do not plan: compare with this file of `kvrelay bench --workloads simulator`.")


def plan(settings: PlanSettings, scaling: ScalingSettings, output: OutputSettings, validation: CheckSettings) -> None:
    """Find the best split of GPUs between prefill and decode.

    It replays a trace through the real routing and scheduling code on virtual time, with step times that
    `kvrelay bench` has measured.
    """
    configure_logging("plan")
    from kvrelay.bench.report import check_output_paths
    from kvrelay.bench.results import write_json
    from kvrelay.sim import planner
    from kvrelay.sim.replay import ClusterLayout

    settings, output, validation = expand_home(settings), expand_home(output), expand_home(validation)
    check_output_paths(output)
    if validation.check:
        reject_flags([*given_flags(settings, scaling), *given_flags(output).keys() & {"plot"}], "with --check")
        _print_differences(differences := planner.compare_with_real_run(validation.check))
        if output.json:
            write_json(differences, output.json)
        return
    if not (settings.trace and settings.gpus):
        raise StartupError("give --trace and --gpus, or --check")
    if settings.as_recorded:
        reject_flags([*given_flags(scaling), *given_flags(output).keys() & {"plot"}], "with --as-recorded")
        reject_flags(
            given_flags(settings).keys() & {"step_tokens"} if settings.prefill else (),
            "with --as-recorded and prefill nodes",
        )
    reject_flags(["shed"] if settings.shed and not settings.target_ttft else [], "with --target-ttft 0")
    prefill_gpus = (settings.prefill or 0) * settings.prefill_dp * settings.prefill_pp
    policies, loads = _parse_policies(settings.pairing, settings.as_recorded), _parse_loads(scaling.loads)
    layout = ClusterLayout(
        prefill=prefill_gpus,
        decode=settings.gpus - prefill_gpus,
        step_tokens=settings.step_tokens,
        pairing=policies[0],
        target_itl=settings.target_itl,
        target_ttft=settings.target_ttft if settings.shed else None,
        prefill_dp=settings.prefill_dp,
        decode_dp=settings.decode_dp,
        exchange_us=settings.exchange_us,
        prefill_pp=settings.prefill_pp,
    )
    _check_split(settings.gpus, settings, layout)
    profile = planner.load_profile(settings.profile, settings.link_speed, is_split=settings.prefill != 0)
    profile = msgspec.structs.replace(profile, host_tokens=settings.host_cache_tokens)
    targets = SloTargets(settings.target_ttft, settings.target_tpot, settings.target_gap, settings.target_itl)
    simulation = planner.Simulation(planner.load_trace(settings.trace), profile, targets)

    processes = process_pool(settings.processes or host.cores(), "fork")
    try:
        if settings.as_recorded:
            layouts = [replace(layout, pairing=policy) for policy in policies]
            found = planner.replay_as_recorded(simulation, layouts, processes)
        else:
            found = planner.LayoutSearch(simulation, settings.gpus, scaling.seconds, processes).plan(loads, layout)
    finally:
        processes.shutdown(cancel_futures=True)
    _print_plan(found)
    if output.json:
        write_json(found, output.json)
    if output.plot:
        _plot_plan(found, output.plot)


def _check_split(gpus: int, settings: PlanSettings, layout: "ClusterLayout") -> None:
    prefill, as_recorded, decode_dp = settings.prefill, settings.as_recorded, settings.decode_dp
    node_gpus = layout.prefill_node_gpus
    reject_flags(["prefill_pp"] if 1 < settings.prefill_pp < node_gpus else [], "with --prefill-dp, as on a real node")
    reject_flags(
        given_flags(settings).keys() & {"prefill_dp", "prefill_pp"} if prefill == 0 else (), "with --prefill 0"
    )
    if as_recorded and prefill is None:
        raise StartupError("--as-recorded needs --prefill; 0 is colocated")
    if not as_recorded and (gpus < 2 or prefill == 0):
        raise StartupError("a split needs --gpus 2 and --prefill 1 at the least; --as-recorded plays any one cluster")
    if prefill is None and not layout.whole_splits(gpus):
        raise StartupError(f"{gpus} GPUs do not make prefill nodes of {node_gpus} and decode nodes of {decode_dp}")
    if layout.decode < 1:
        raise StartupError(f"--prefill {prefill} leaves none of --gpus {gpus} to decode")
    if prefill is not None and layout.decode % decode_dp:
        raise StartupError(f"{layout.decode} GPUs do not make whole nodes of --decode-dp {decode_dp}")
    if gpus % decode_dp:
        reject_flags(given_flags(settings).keys() & {"step_tokens"}, f"to {gpus} GPUs, which make no colocated cluster")
    reject_flags(["target_itl"] if decode_dp > 1 and settings.target_itl else [], "with --decode-dp, as on a real node")
    reject_flags(
        ["exchange_us"] if settings.exchange_us and settings.prefill_dp == decode_dp == 1 else [],
        "without --prefill-dp or --decode-dp",
    )


def _parse_policies(text: str, several: bool) -> list[PairingPolicy]:
    known: dict[str, PairingPolicy] = {name: name for name in get_args(PairingPolicy)}
    names = text.replace(",", " ").split()
    if not names or not known.keys() >= set(names):
        raise StartupError(f"--pairing takes {', '.join(known)}, not {text!r}")
    if len(names) > 1 and not several:
        raise StartupError("several --pairing policies need --as-recorded")
    return [known[name] for name in names]


def _parse_loads(text: str) -> list[float]:
    from kvrelay.bench.sweep import parse_levels

    if (loads := sorted(set(parse_levels(text, "--loads", float))))[-1] > _MAX_LOAD:
        raise StartupError(f"--loads are shares, as in 0.5,0.8, and at most {_MAX_LOAD}")
    return loads


def _print_plan(plan: "CapacityPlan") -> None:
    from kvrelay.bench.results import describe_targets

    print(f"\nSIMULATED, not measured: {plan.gpus} GPUs with the step times of {plan.profile.source}.")
    print(f"Good is {describe_targets(plan.targets)}.")
    _print_runs("The search", sorted(plan.searched, key=lambda run: (-run.layout.prefill, run.layout.step_tokens or 0)))
    _print_runs("Under rising load", [run for curve in plan.curves for run in curve])
    _print_runs("The trace as recorded", plan.replayed)
    print()
    if plan.lru_hit_rate is not None:
        print(f"One LRU cache as large as the pools that compute prompts would supply {plan.lru_hit_rate:.1%}.")
        for run in plan.replayed if plan.lru_hit_rate else ():
            print(f"{run.layout.pairing} reaches {run.hit_rate / plan.lru_hit_rate:.0%} of that.")
        return
    for curve in plan.curves:
        peak = max(curve, key=lambda run: run.goodput_per_s)
        edge = ", at the highest load that was tried" if peak is curve[-1] and len(curve) > 1 else ""
        print(f"{peak.layout}: a simulated goodput of {peak.goodput_per_s:.1f} requests/s{edge}.")
    if layout := plan.recommended:
        print(f"Recommended: {layout.flags}")
    else:
        print("No request met the targets. Try lower --loads, or other targets.")


def _print_runs(title: str, runs: list["SimulatedRun"]) -> None:
    if not runs:
        return
    table = Table(title, "pairing", box=None, pad_edge=False)
    for column in ("requests", "offered/s", "goodput/s", "good", "refused", "cached", "handed off"):
        table.add_column(column, justify="right")
    for column in ("TTFT, ms\np50", "\np90", "TPOT\np50", "\np90", "ITL\np99"):
        table.add_column(column, justify="right")
    for run in runs:
        rates = f"{run.offered_per_s:.1f}", f"{run.goodput_per_s:.1f}", f"{run.goodput_per_s / run.offered_per_s:.1%}"
        spreads = [each.get(key) for each in (run.ttft_ms, run.tpot_ms) for key in ("p50", "p90")]
        counts = f"{run.refused:,}", f"{run.hit_rate:.1%}", f"{run.handed_off:.0%}"
        latencies = ("" if ms is None else f"{ms:,.1f}" for ms in (*spreads, run.gap_ms.get("p99")))
        table.add_row(str(run.layout), run.layout.pairing, f"{run.requests:,}", *rates, *counts, *latencies)
    print()
    Console(width=200, markup=False).print(table)


def _print_differences(found: list["Difference"]) -> None:
    from kvrelay.bench.results import format_number

    table = Table("", box=None, pad_edge=False)
    for column in ("measured", "simulated", "difference"):
        table.add_column(column, justify="right")
    for each in found:
        difference = f"{each.simulated / each.measured - 1:+.1%}" if each.measured else ""
        table.add_row(each.name, format_number(each.measured), format_number(each.simulated), difference)
    Console(width=120, markup=False).print(table)


def _plot_plan(plan: "CapacityPlan", path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    from kvrelay.bench.results import describe_targets

    canvas = Figure(figsize=(12.6, 4), layout="constrained")
    panels = canvas.subplots(1, 3)
    for curve in plan.curves:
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
    canvas.suptitle(f"Simulated: {plan.gpus} GPUs. Good is {describe_targets(plan.targets)}", fontsize="medium")
    try:
        canvas.savefig(path, dpi=120)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}") from error
