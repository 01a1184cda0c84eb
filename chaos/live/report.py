"""A run's result: whether it passed, and the tables that show it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from chaos.live.injector import InjectedFault
from chaos.live.load import CheckedReply, Verdict
from chaos.live.monitor import FLAT_GROWTH, LONG_LIVED_SECONDS, ProcessSamples, early_and_late
from chaos.live.reference import MIN_MARGIN


@dataclass(frozen=True, slots=True)
class RunResult:
    """What a scenario's run observed, and whether it passed."""

    title: str
    answers: list[CheckedReply]
    near_ties: int
    needs_retries: bool
    has_tenants: bool
    needs_fetches: bool
    sheds_load: bool
    retries: int
    moves: int
    local_retries: int
    rested: int
    node_fallbacks: int
    prefill_tokens: int
    local_tokens: int  # of prompts
    chunks_cut: int | None  # if the nodes are shared ones, which hand nothing off
    fetched_tokens: int
    failed_fetches: int
    role_changes: int | None  # if the nodes have automatic roles
    kv_bytes: int
    injected: list[InjectedFault]
    spared: int
    leaks: list[str]
    processes: list[ProcessSamples]  # only the long-lived ones
    deaths: list[str]  # processes that ended though nobody killed them; a restart would hide a crash or a leak
    tracebacks: int

    def with_verdict(self, verdict: Verdict) -> list[CheckedReply]:
        return [answer for answer in self.answers if answer.verdict == verdict]

    def problems(self) -> list[str]:
        """Why the run has failed. Empty if it has passed."""
        shed = self.with_verdict("shed")
        found = [
            f"{len(answers)} {answers[0].verdict} answers, such as: {answers[0].detail}"
            for answers in (self.with_verdict("wrong"), self.with_verdict("failed"), [] if self.sheds_load else shed)
            if answers
        ]
        found += self.leaks
        found += [f"the memory of {process.name} has grown" for process in self.processes if not process.is_flat]
        found += [f"{name} ended by itself" for name in self.deaths]
        if self.tracebacks:
            found.append(f"the log has {self.tracebacks} tracebacks")
        if self.chunks_cut == 0:
            found.append("no chunk was cut, so the ITL target was not tested")
        if self.chunks_cut is None and not (self.kv_bytes or self.sheds_load):
            found.append("no KV was received, so no hand-off was tested")
        if self.needs_retries and not self.retries:
            found.append("nothing was retried, so no fault was tested")
        if self.has_tenants and not any(answer.cached_tokens for answer in self.answers):
            found.append("no tenant found its own prompts cached, so the isolation of caches was not tested")
        if self.sheds_load and not 0 < len(shed) < len(self.with_verdict("right")):
            found.append(f"{len(shed)} of {len(self.answers)} requests were shed, where some but not most should be")
        if self.needs_fetches and not (self.fetched_tokens and self.failed_fetches):
            found.append("no fetch has succeeded, or none has failed, so fetches were not tested")
        return found


def print_report(outcome: RunResult) -> None:
    console = Console(highlight=False, markup=False)
    console.rule(outcome.title)
    console.print(_totals(outcome), "", _pauses(outcome), "")
    if outcome.processes:
        console.print(_memory(outcome.processes), "")
    problems = outcome.problems()
    for problem in problems:
        console.print(f"FAILED: {problem}", style="bold red")
    if not problems:
        console.print("PASSED", style="bold green")


def _totals(outcome: RunResult) -> Table:
    verdicts = (f"{len(outcome.with_verdict(verdict)):,} {verdict}" for verdict in get_args(Verdict))
    flat = f"{sum(each.is_flat for each in outcome.processes)} of {len(outcome.processes)} long-lived ones are flat"
    table = Table(show_header=False, box=None)
    table.add_row("requests", f"{len(outcome.answers):,}: {', '.join(verdicts)}")
    table.add_row("near-ties", f"{outcome.near_ties} prompts dropped before the run, for a margin under {MIN_MARGIN}")
    table.add_row("prompt tokens", f"{outcome.prefill_tokens:,} on prefill nodes, {outcome.local_tokens:,} locally")
    if outcome.has_tenants:
        hits = sum(answer.cached_tokens > 0 for answer in outcome.with_verdict("right"))
        table.add_row("cache hits", f"{hits:,} on a tenant's own prompts; one on another's is a wrong answer")
    if outcome.chunks_cut is not None:
        table.add_row("chunks cut", f"{outcome.chunks_cut:,} for the ITL target")
    table.add_row("KV received", decimal(outcome.kv_bytes))
    if outcome.role_changes is not None:
        table.add_row("role changes", f"{outcome.role_changes:,}")
    if outcome.needs_fetches:
        table.add_row("fetches", f"{outcome.fetched_tokens:,} tokens; {outcome.failed_fetches:,} failed")
    table.add_row("retries", f"{outcome.retries:,}, of which {outcome.moves:,} in mid-answer")
    fallbacks = outcome.local_retries, outcome.rested, outcome.node_fallbacks
    table.add_row("local fallbacks", "{:,} on a retry, {:,} with a circuit open, {:,} by nodes".format(*fallbacks))
    if outcome.injected:
        table.add_row(
            "faults", f"{len(outcome.injected)}; the last ready decode node was spared {outcome.spared} times"
        )
    table.add_row("leaks", "NOT CLEAN" if outcome.leaks else "CLEAN")
    table.add_row("memory", flat if outcome.processes else f"not judged: no process served for {LONG_LIVED_SECONDS} s")
    return table


def _pauses(outcome: RunResult) -> Table:
    """The streams' longest stalls. A fault's row has every stream that was open while it lasted, on any node."""
    table = _table("longest pause, s", "faults", "streams", "over 1 s", "median", "p99", "max")

    def add(name: str, faults: list[InjectedFault], answers: Iterable[CheckedReply]) -> None:
        pauses = [answer.pause for answer in answers if answer.pause is not None]
        percentiles = np.percentile(pauses, [50, 99, 100]).tolist() if pauses else []
        counts = len(faults), len(pauses), sum(pause > 1 for pause in pauses)
        table.add_row(name, *(f"{count:,}" for count in counts), *(f"{value:.2f}" for value in percentiles))

    add("all", outcome.injected, outcome.answers)
    for kind in sorted({fault.kind for fault in outcome.injected}):
        faults = [fault for fault in outcome.injected if fault.kind == kind]
        add(kind, faults, (answer for answer in outcome.answers if _overlaps(answer, faults)))
    if outcome.injected:
        add("between faults", [], (answer for answer in outcome.answers if not _overlaps(answer, outcome.injected)))
    return table


def _overlaps(answer: CheckedReply, faults: list[InjectedFault]) -> bool:
    return any(answer.start <= fault.end and fault.start <= answer.end for fault in faults)


def _memory(processes: list[ProcessSamples]) -> Table:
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
