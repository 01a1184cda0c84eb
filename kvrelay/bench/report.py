"""Tables and plots of one benchmark run, or of several side by side. Only plots import matplotlib."""

import importlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.bench.results import (
    PERCENTILES,
    BenchResults,
    LoadSummary,
    Measurement,
    Percentiles,
    describe_targets,
    format_number,
)
from kvrelay.bench.settings import OutputSettings
from kvrelay.protocol.errors import StartupError

_LATE_MS = 10  # beyond this, the client's own delays show in the percentiles
_BUSY_CPU_SHARE = 0.9
_CAUSES_SHOWN = 10
_PLOT_COLUMNS = 3
_LATENCY_TITLES = {"ttft_ms": "TTFT, ms", "gap_ms": "ITL (gap between tokens), ms"}
_LEVEL_LABELS = {"rate": "requests/s offered", "concurrency": "concurrent requests", "speedup": "speed-up of the trace"}


def check_output_paths(output: OutputSettings) -> None:
    """Fails before the run if its results could not be written afterwards."""
    for path in filter(None, (output.json, output.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise StartupError(f"cannot write {path}: name a file in a folder that exists and may be written")
    if output.plot:
        if output.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StartupError(f"--plot takes a .png, .svg or .pdf file, not {output.plot}")
        try:
            importlib.import_module("matplotlib")
        except ImportError as error:
            raise StartupError(f"--plot needs `pip install 'kvrelay[plot]'`: {error}") from error


def show_results(runs: dict[str, BenchResults], plot: Path | None) -> None:
    print_tables(runs)
    if plot:
        plot_results(runs, plot)


def print_tables(runs: dict[str, BenchResults]) -> None:
    """Prints tables in which the rows of one workload are adjacent. A single run needs no name."""
    measurements = [(run, measurement) for run, results in runs.items() for measurement in results.figures]
    loads = [(run, load) for run, results in runs.items() for load in results.loads]
    if measurements:
        engines = list(dict.fromkeys(engine for _, measurement in measurements for engine in measurement.runs))
        _print_table(
            "workload",
            [(measurement.name, run, _measurement_cells(measurement, engines)) for run, measurement in measurements],
        )
    if loads:
        for cells in (_throughput_cells, _latency_cells):
            _print_table("load", [(load.title, run, cells(load)) for run, load in loads])
        print(f"\nGood is {describe_targets(next(iter(runs.values())).targets)}.")
        for run, load in loads:
            for note in _caveats(load):
                print(f"{', '.join(filter(None, (load.title, run)))}: {note}")


def _measurement_cells(measurement: Measurement, engines: list[str]) -> dict[str, str]:
    cells = {"unit": measurement.unit} | dict.fromkeys([*engines, "limit", "of the limit"], "")
    for engine, runs in measurement.runs.items():
        cells[engine] = f"{format_number(median(runs))} ({format_number(min(runs))} to {format_number(max(runs))})"
    if measurement.limit:
        share = median(measurement.runs["kvrelay"]) / measurement.limit
        cells["limit"] = format_number(measurement.limit)
        cells["of the limit"] = f"{1 / share if measurement.unit == 'ms a step' else share:.0%}"
    return cells


def _throughput_cells(load: LoadSummary) -> dict[str, str]:
    prompts = sum(outcome.prompt_tokens or 0 for outcome in load.outcomes)
    cached = [outcome.cached_tokens for outcome in load.outcomes if outcome.cached_tokens is not None]
    return {
        "sent": f"{len(load.outcomes):,}",
        "failed": f"{sum(load.failures.values()):,}",
        "requests/s": format_number(load.requests_per_s),
        "goodput/s": format_number(load.goodput.requests_per_s),
        "good": _format_share(load.goodput.share),
        "prompt tokens/s": format_number(prompts / load.seconds) if prompts else "",
        "cached": f"{sum(cached) / prompts:.0%}" if cached and prompts else "",
        "output tokens/s": format_number(load.output_tokens_per_s),
    }


def _latency_cells(load: LoadSummary) -> dict[str, str]:
    def columns(title: str, spread: Percentiles, *keys: str) -> dict[str, str]:
        return {f"{title}\n{key}": f"{spread[key]:,.1f}" if spread else "" for key in keys}

    return (
        columns("TTFT, ms", load.ttft_ms, "p50", "p90", "p99")
        | columns("gap", load.gap_ms, "p50", "p99", "max")
        | columns("TPOT", load.tpot_ms, "p50", "p99")
        | columns("end to end", load.e2e_ms, "p50", "p99")
        | columns("client late", load.client_late_ms, "p99")
    )


def _caveats(load: LoadSummary) -> Iterator[str]:
    """Failures, and anything else that makes the numbers less reliable than they look."""
    for cause, count in list(load.failures.items())[:_CAUSES_SHOWN]:
        yield f"{count:,} failed: {cause}"
    if len(load.failures) > _CAUSES_SHOWN:
        yield f"--json has {len(load.failures) - _CAUSES_SHOWN:,} more causes of failure"
    done = [outcome for outcome in load.outcomes if not outcome.error]
    if any(outcome.prompt_tokens is None for outcome in done):
        yield "the server reports no usage, so each chunk counts as one token"
    elif short := sum(outcome.output_tokens < outcome.wanted_tokens for outcome in done):
        yield f"{short:,} answers were shorter than asked for"
    if done and (per_chunk := sum(o.output_tokens for o in done) / sum(o.chunks for o in done)) > 1.05:
        yield f"a chunk held {per_chunk:.2f} tokens on average"
    if (late := load.client_late_ms.get("p99", 0)) > _LATE_MS or load.client_cpu > _BUSY_CPU_SHARE:
        yield f"the client may be the bottleneck: {late:.0f} ms late at p99, using {load.client_cpu:.0%} of a core"


def _format_share(share: float) -> str:
    """A percentage, rounded down so that 100% means all and 99% meets a target of 99%."""
    return f"{math.floor(round(1000 * share, 6)) / 10:g}%"


def _print_table(heading: str, rows: list[tuple[str, str, dict[str, str]]]) -> None:
    names = [name for name, _, _ in rows]
    table = Table(heading, "run" if rows[0][1] else "", box=None, pad_edge=False)
    for column in rows[0][2]:
        table.add_column(column, justify="left" if heading == "workload" else "right")
    for name, run, cells in sorted(rows, key=lambda row: names.index(row[0])):
        table.add_row(name, run, *cells.values())
    print()
    Console(width=240, markup=False).print(table)


def plot_results(runs: dict[str, BenchResults], path: Path) -> None:
    """Draws a row for each load, then a panel for each workload. A run has the same colour throughout."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = {run: f"C{index}" for index, run in enumerate(runs)}
    loads: dict[str, dict[str, list[LoadSummary]]] = defaultdict(lambda: defaultdict(list))  # by name, then colour
    measurements: dict[tuple[str, str], list[tuple[str, Measurement]]] = defaultdict(list)  # by name and unit
    for run, results in runs.items():
        for load in results.loads:
            loads[load.name][colours[run]].append(load)
        for measurement in results.figures:
            measurements[measurement.name, measurement.unit].append((colours[run], measurement))

    rows = len(loads) + math.ceil(len(measurements) / _PLOT_COLUMNS)
    columns = _PLOT_COLUMNS if loads else min(_PLOT_COLUMNS, len(measurements))
    canvas = Figure(figsize=(4.2 * columns, 3.2 * rows + 0.6), layout="constrained")
    panels = (canvas.add_subplot(rows, columns, index + 1) for index in range(rows * columns))
    for lines in loads.values():
        is_sweep = len({load.level for line in lines.values() for load in line}) > 1
        (_plot_sweep if is_sweep else _plot_one_level)([next(panels) for _ in range(_PLOT_COLUMNS)], lines)
    for bars in measurements.values():
        _plot_workload(next(panels), bars)
    for panel in canvas.axes:
        panel.spines[["top", "right"]].set_visible(False)
    if loads:
        canvas.suptitle(f"Good is {describe_targets(next(iter(runs.values())).targets)}", fontsize="medium")
    if len(runs) > 1:
        handles = [Patch(color=colour, label=run) for run, colour in colours.items()]
        canvas.legend(handles=handles, loc="outside lower center", ncols=2 * columns, frameon=False)
    try:
        canvas.savefig(path, dpi=120)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}") from error


def _plot_sweep(panels: list[Any], lines: dict[str, list[LoadSummary]]) -> None:
    for colour, line in lines.items():
        line.sort(key=lambda load: load.level or 0)
        curves = [(0, "good", "o-", [load.goodput.requests_per_s for load in line])]
        curves.append((0, "completed", ".:", [load.requests_per_s for load in line]))
        for index, latency in enumerate(_LATENCY_TITLES, 1):
            for key, style in (("p99", "o-"), ("p50", ".:")):
                curves.append((index, key, style, [getattr(load, latency).get(key, math.nan) for load in line]))
        for index, label, style, values in curves:
            panels[index].plot([load.level for load in line], values, style, color=colour, label=label)
    for panel, title in zip(panels, ["Goodput, requests/s", *_LATENCY_TITLES.values()], strict=True):
        panel.set(title=title, xlabel=_LEVEL_LABELS[line[0].name], ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.legend(handles=panel.lines[:2], frameon=False)


def _plot_one_level(panels: list[Any], lines: dict[str, list[LoadSummary]]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    loads = [(colour, load) for colour, line in lines.items() for load in line]
    _bars(panels[0], [(colour, load.goodput.requests_per_s) for colour, load in loads])
    panels[0].set(title=loads[0][1].title, ylabel="Goodput, requests/s")
    for panel, (latency, label) in zip(panels[1:], _LATENCY_TITLES.items(), strict=True):
        for colour, load in loads:
            if spread := getattr(load, latency):
                panel.plot(list(PERCENTILES), [spread[key] for key in PERCENTILES], "o-", color=colour)
        panel.set(title=loads[0][1].title, ylabel=label)
        if panel.dataLim.y1 > 10 * panel.dataLim.y0 > 0:
            panel.set_yscale("log")
            panel.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
            panel.yaxis.set_major_formatter("{x:g}")
        else:
            panel.set_ylim(0, 1.1 * panel.get_ylim()[1])


def _plot_workload(panel: Any, bars: list[tuple[str, Measurement]]) -> None:
    """One workload's bars. Baselines are grey, and the hardware limit is a dashed line."""
    engines = [
        ("silver" if is_baseline else colour, engine, median(runs))
        for colour, measurement in bars
        for is_baseline, (engine, runs) in enumerate(measurement.runs.items())
    ]
    _bars(panel, [(colour, value) for colour, _, value in engines])
    if len(engines) > len(bars):
        panel.set_xticks(range(len(engines)), [engine for _, engine, _ in engines])
    ours = [index for index, (colour, _, _) in enumerate(engines) if colour != "silver"]
    for index, (_, measurement) in zip(ours, bars, strict=True):
        if measurement.limit:
            line = panel.hlines(measurement.limit, index - 0.45, index + 0.45, "black", "dashed")
            panel.legend([line], ["limit"], loc="upper right", frameon=False)
    panel.set(title=bars[0][1].name, ylabel=bars[0][1].unit, ylim=(0, 1.25 * panel.dataLim.y1))


def _bars(panel: Any, bars: list[tuple[str, float]]) -> None:
    colours, values = zip(*bars, strict=True)
    panel.bar_label(panel.bar(range(len(bars)), values, color=colours), fmt=format_number)
    panel.set(xticks=[], xlim=(-1, len(bars)), ylim=(0, 1.15 * max(values) or 1))
