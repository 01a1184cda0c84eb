"""Prints what a cluster ran on, and what its nodes did."""

from typing import Any

from kvrelay.bench.hardware import Hardware
from kvrelay.settings import GIB


def show(machine: Hardware, nodes: list[dict[str, Any]], ready_seconds: float) -> None:
    """Prints the hardware that the cluster ran on, and each node's pool size and counters."""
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
