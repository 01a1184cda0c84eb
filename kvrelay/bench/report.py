"""Prints a run's figures."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.bench.hardware import Hardware
from kvrelay.bench.workloads import Workload
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.settings import GIB


@dataclass(frozen=True, slots=True)
class Figures:
    workload: Workload
    runs: dict[str, list[float]]  # by engine


def show(
    machine: Hardware, config: ModelConfig, nodes: list[dict[str, Any]], ready_seconds: float, figures: list[Figures]
) -> None:
    weights = machine.weight_bytes
    print(f"\n{machine.name}; copies at {machine.copy_rate / 1e9:,.0f} GB/s")
    print(f"{weights / GIB:.1f} GiB of weights in {machine.dtype}; ready in {ready_seconds:.0f} s")
    for node in nodes:
        tokens = node["pages"]["total"] * node["fingerprint"]["page_size"]
        pool = tokens * machine.kv_token_bytes
        share = (
            f", {pool / (machine.memory - weights):.0%} of what one copy of the weights leaves"
            if machine.memory
            else ""
        )
        print(f"{node['id']}: KV for {tokens:,} tokens ({pool / GIB:.1f} GiB{share})")
        print(
            f"  computed {node['prompt_tokens_computed']:,} prompt tokens, "
            f"received {node['kv_bytes_received'] / GIB:.1f} GiB of KV, "
            f"{node['retractions']} retractions, {node['fallbacks']} fallbacks"
        )

    table = Table("workload", "unit", *figures[0].runs, "limit", "of the limit", box=None, padding=(0, 2))
    for each in figures:
        limit, ours = machine.limits.get(each.workload.name), median(each.runs["kvrelay"])
        reached = f"{limit / ours if each.workload.unit == 'ms a step' else ours / limit:.0%}" if limit else ""
        cells = [f"{_number(median(r))} ({_number(min(r))} to {_number(max(r))})" for r in each.runs.values()]
        table.add_row(each.workload.name, each.workload.unit, *cells, _number(limit) if limit else "", reached)
    print()
    Console(width=160).print(table)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.2f}"
