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
    flat = f"{sum(life.is_flat for life in outcome.lives)} of {len(outcome.lives)} long-lived processes are flat"
    table = Table(show_header=False, box=None)
    table.add_row("requests", f"{len(outcome.answers):,}: {right:,} right, {wrong:,} wrong, {failed:,} failed")
    table.add_row("near-ties", f"{outcome.near_ties} prompts dropped before the run, for a margin under {MIN_MARGIN}")
    table.add_row("prompt tokens", f"{outcome.prefill_tokens:,} on prefill nodes, {outcome.local_tokens:,} locally")
    table.add_row("KV received", decimal(outcome.kv_bytes))
    table.add_row("retries", f"{outcome.retries:,}, of which {outcome.moves:,} in mid-answer")
    fallbacks = outcome.local_retries, outcome.rested, outcome.node_fallbacks
    table.add_row("local fallbacks", "{:,} on a retry, {:,} while a pair rested, {:,} by nodes".format(*fallbacks))
    if outcome.blows:
        table.add_row("blows", f"{len(outcome.blows)}; the last ready decode node was spared {outcome.spared} times")
    table.add_row("leaks", "NOT CLEAN" if outcome.leaks else "CLEAN")
    table.add_row("memory", flat if outcome.lives else f"not judged: no process served for {LONG_LIVED_SECONDS} s")
    return table


def _pauses(outcome: Outcome) -> Table:
    """A blow's row has every stream that was open while it lasted, on whichever node."""
    table = _table("longest pause, s", "blows", "streams", "over 1 s", "median", "p99", "max")

    def add(name: str, blows: list[Blow], answers: Iterable[Answer]) -> None:
        pauses = [answer.pause for answer in answers if answer.pause is not None]
        figures = np.percentile(pauses, [50, 99, 100]).tolist() if pauses else []
        counts = len(blows), len(pauses), sum(pause > 1 for pause in pauses)
        table.add_row(name, *(f"{count:,}" for count in counts), *(f"{figure:.2f}" for figure in figures))

    add("all", outcome.blows, outcome.answers)
    for kind in sorted({blow.kind for blow in outcome.blows}):
        blows = [blow for blow in outcome.blows if blow.kind == kind]
        add(kind, blows, (answer for answer in outcome.answers if _met(answer, blows)))
    if outcome.blows:
        add("between blows", [], (answer for answer in outcome.answers if not _met(answer, outcome.blows)))
    return table


def _met(answer: Answer, blows: list[Blow]) -> bool:
    return any(answer.start <= blow.end and blow.start <= answer.end for blow in blows)


def _memory(lives: list[Life]) -> Table:
    table = _table("process", "seconds", "early MiB", "late MiB", "descriptors", f"within {FLAT_GROWTH:.0%}")
    for life in sorted(lives, key=lambda life: life.name):
        resident = (f"{size / 2**20:.1f}" for size in early_and_late(life.resident))
        descriptors = " to ".join(map(str, early_and_late(life.descriptors)))
        table.add_row(life.name, str(len(life.resident)), *resident, descriptors, "flat" if life.is_flat else "GROWS")
    return table


def _table(name: str, *figures: str) -> Table:
    return Table(name, *(Column(heading, justify="right") for heading in figures), box=None)
