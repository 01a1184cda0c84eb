"""Shares a host's cores and GPU memory out among its nodes, before any of them can take it all."""

import os
import subprocess
import sys
from dataclasses import replace

from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, GPU_MEMORY_SHARE, NodeSettings


def find_gpus(device: str) -> dict[str, int]:
    """The free bytes of each GPU that `--device` allows. A child asks, so that this process stays without torch."""
    if device == "cpu":
        return {}
    probe = subprocess.run([sys.executable, "-P", "-m", "kvrelay.engine.devices"], capture_output=True, text=True)
    if probe.returncode:
        raise StartupError(f"cannot list the GPUs: {probe.stderr.strip().splitlines()[-1:]}")
    gpus = {f"cuda:{index}": int(free) for index, free in enumerate(probe.stdout.split())}
    return {name: free for name, free in gpus.items() if device in ("auto", "cuda", name)}


def share_out(settings: NodeSettings, nodes: int, gpus: dict[str, int]) -> list[NodeSettings]:
    """Nodes take the GPUs in turn. What the operator has set stays."""
    settings = replace(settings, threads=settings.threads or max(1, len(os.sched_getaffinity(0)) // nodes))
    if not gpus:
        return [settings] * nodes
    devices = [list(gpus)[node % len(gpus)] for node in range(nodes)]
    shares = {device: round(gpus[device] * GPU_MEMORY_SHARE / devices.count(device) / GIB, 2) for device in devices}
    return [replace(settings, device=device, gpu_memory=settings.gpu_memory or shares[device]) for device in devices]
