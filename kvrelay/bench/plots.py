"""Plots of one benchmark run, or of several side by side. Needs matplotlib."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure as Canvas
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from kvrelay.bench.results import PERCENTILES, BenchResults, LoadSummary, Measurement, describe_targets, format_number
from kvrelay.protocol.errors import StartupError

_COLUMNS = 3
_LATENCIES = {"ttft_ms": "TTFT, ms", "gap_ms": "ITL (gap between tokens), ms"}
_LEVELS = {"rate": "requests/s offered", "concurrency": "concurrent requests", "speedup": "speed-up of the trace"}


def plot_results(runs: dict[str, BenchResults], path: Path) -> None:
    """Draws a row for each load, then a panel for each workload. A run has the same colour throughout."""
    colours = {run: f"C{index}" for index, run in enumerate(runs)}
    loads: dict[str, dict[str, list[LoadSummary]]] = defaultdict(lambda: defaultdict(list))  # by name, then colour
    measurements: dict[tuple[str, str], list[tuple[str, Measurement]]] = defaultdict(list)  # by name and unit
    for run, results in runs.items():
        for load in results.loads:
            loads[load.name][colours[run]].append(load)
        for measurement in results.figures:
            measurements[measurement.name, measurement.unit].append((colours[run], measurement))

    rows = len(loads) + math.ceil(len(measurements) / _COLUMNS)
    columns = _COLUMNS if loads else min(_COLUMNS, len(measurements))
    canvas = Canvas(figsize=(4.2 * columns, 3.2 * rows + 0.6), layout="constrained")
    panels = (canvas.add_subplot(rows, columns, index + 1) for index in range(rows * columns))
    for lines in loads.values():
        is_sweep = len({load.level for line in lines.values() for load in line}) > 1
        (_plot_sweep if is_sweep else _plot_one_level)([next(panels) for _ in range(_COLUMNS)], lines)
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
        for index, latency in enumerate(_LATENCIES, 1):
            for key, style in (("p99", "o-"), ("p50", ".:")):
                curves.append((index, key, style, [getattr(load, latency).get(key, math.nan) for load in line]))
        for index, label, style, values in curves:
            panels[index].plot([load.level for load in line], values, style, color=colour, label=label)
    for panel, title in zip(panels, ["Goodput, requests/s", *_LATENCIES.values()], strict=True):
        panel.set(title=title, xlabel=_LEVELS[line[0].name], ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.legend(handles=panel.lines[:2], frameon=False)


def _plot_one_level(panels: list[Any], lines: dict[str, list[LoadSummary]]) -> None:
    loads = [(colour, load) for colour, line in lines.items() for load in line]
    _bars(panels[0], [(colour, load.goodput.requests_per_s) for colour, load in loads])
    panels[0].set(title=loads[0][1].title, ylabel="Goodput, requests/s")
    for panel, (latency, label) in zip(panels[1:], _LATENCIES.items(), strict=True):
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
        (colour, engine, median(runs)) for colour, measurement in bars for engine, runs in measurement.runs.items()
    ]
    _bars(panel, [(colour if engine == "kvrelay" else "silver", value) for colour, engine, value in engines])
    if len(engines) > len(bars):
        panel.set_xticks(range(len(engines)), [engine for _, engine, _ in engines])
    ours = [index for index, (_, engine, _) in enumerate(engines) if engine == "kvrelay"]
    for index, (_, measurement) in zip(ours, bars, strict=True):
        if measurement.limit:
            line = panel.hlines(measurement.limit, index - 0.45, index + 0.45, "black", "dashed")
            panel.legend([line], ["limit"], loc="upper right", frameon=False)
    panel.set(title=bars[0][1].name, ylabel=bars[0][1].unit, ylim=(0, 1.25 * panel.dataLim.y1))


def _bars(panel: Any, bars: list[tuple[str, float]]) -> None:
    colours, values = zip(*bars, strict=True)
    panel.bar_label(panel.bar(range(len(bars)), values, color=colours), fmt=format_number)
    panel.set(xticks=[], xlim=(-1, len(bars)), ylim=(0, 1.15 * max(values) or 1))
