"""Prints a run's outcome."""

from collections.abc import Iterable

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from chaos.live.blows import Blow
from chaos.live.load import Answer
from chaos.live.outcome import Outcome
from chaos.live.reference import MIN_MARGIN
from chaos.live.watch import FLAT_GROWTH, LONG_LIVED_SECONDS, Life, early_and_late


def print_report(outcome: Outcome) -> None:
    console = Console(highlight=False, markup=False)
    console.rule(outcome.title)
    console.print(_totals(outcome), "", _pauses(outcome), "")
    if outcome.lives:
        console.print(_memory(outcome.lives), "")
    problems = outcome.problems()
    for problem in problems:
        console.print(f"FAILED: {problem}", style="bold red")
    if not problems:
        console.print("PASSED", style="bold green")


def _totals(outcome: Outcome) -> Table:
    right, wrong, failed = (len(outcome.judged(verdict)) for verdict in ("right", "wrong", "failed"))
    flat = f"{sum(process.is_flat for process in outcome.lives)} of {len(outcome.lives)} long-lived processes are flat"
    table = Table(show_header=False, box=None)
    table.add_row("requests", f"{len(outcome.answers):,}: {right:,} right, {wrong:,} wrong, {failed:,} failed")
    table.add_row("near-ties", f"{outcome.near_ties} prompts dropped before the run, for a margin under {MIN_MARGIN}")
    table.add_row("prompt tokens", f"{outcome.prefill_tokens:,} on prefill nodes, {outcome.local_tokens:,} locally")
    table.add_row("KV received", decimal(outcome.kv_bytes))
    table.add_row("retries", f"{outcome.retries:,}, of which {outcome.moves:,} in mid-answer")
    fallbacks = outcome.local_retries, outcome.rested, outcome.node_fallbacks
    table.add_row("local fallbacks", "{:,} on a retry, {:,} with a circuit open, {:,} by nodes".format(*fallbacks))
    if outcome.blows:
        table.add_row("faults", f"{len(outcome.blows)}; the last ready decode node was spared {outcome.spared} times")
    table.add_row("leaks", "NOT CLEAN" if outcome.leaks else "CLEAN")
    table.add_row("memory", flat if outcome.lives else f"not judged: no process served for {LONG_LIVED_SECONDS} s")
    return table


def _pauses(outcome: Outcome) -> Table:
    """The streams' longest stalls. A fault's row has every stream that was open while it lasted, on any node."""
    table = _table("longest pause, s", "faults", "streams", "over 1 s", "median", "p99", "max")

    def add(name: str, faults: list[Blow], answers: Iterable[Answer]) -> None:
        pauses = [answer.pause for answer in answers if answer.pause is not None]
        percentiles = np.percentile(pauses, [50, 99, 100]).tolist() if pauses else []
        counts = len(faults), len(pauses), sum(pause > 1 for pause in pauses)
        table.add_row(name, *(f"{count:,}" for count in counts), *(f"{value:.2f}" for value in percentiles))

    add("all", outcome.blows, outcome.answers)
    for kind in sorted({fault.kind for fault in outcome.blows}):
        faults = [fault for fault in outcome.blows if fault.kind == kind]
        add(kind, faults, (answer for answer in outcome.answers if _overlaps(answer, faults)))
    if outcome.blows:
        add("between faults", [], (answer for answer in outcome.answers if not _overlaps(answer, outcome.blows)))
    return table


def _overlaps(answer: Answer, faults: list[Blow]) -> bool:
    return any(answer.start <= fault.end and fault.start <= answer.end for fault in faults)


def _memory(processes: list[Life]) -> Table:
    table = _table("process", "seconds", "early MiB", "late MiB", "descriptors", f"within {FLAT_GROWTH:.0%}")
    for process in sorted(processes, key=lambda process: process.name):
        resident = (f"{size / 2**20:.1f}" for size in early_and_late(process.resident))
        descriptors = " to ".join(map(str, early_and_late(process.descriptors)))
        table.add_row(
            process.name, str(len(process.resident)), *resident, descriptors, "flat" if process.is_flat else "GROWS"
        )
    return table


def _table(name: str, *headings: str) -> Table:
    return Table(name, *(Column(heading, justify="right") for heading in headings), box=None)
