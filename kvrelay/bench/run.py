"""One benchmark run: the hardware's limits first, then each workload on a cluster of its own."""

import asyncio
import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from kvrelay.bench import hardware, report, workloads
from kvrelay.bench.load import RouterTimer
from kvrelay.bench.workloads import Timer, Workload
from kvrelay.checkpoint.config import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.shares import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

log = logging.getLogger(__name__)


def run(cluster: ClusterSettings, node: NodeSettings, names: str | None, repeats: int, transformers: bool) -> None:
    device = next(iter(find_devices(node.device)))  # the limits are those of one device
    defaults = workloads.CPU_WORKLOADS if device == "cpu" else workloads.GPU_WORKLOADS
    chosen = workloads.named(names) if names else defaults
    if transformers and (node.load_format == "dummy" or not all(w in workloads.CPU_WORKLOADS for w in chosen)):
        raise StartupError("--transformers needs real weights, and no workloads but short1 and short16")
    folder = find_model(node.model, weights=node.load_format != "dummy")
    config = read_config(folder)
    # In a process of its own, which gives all its GPU memory back before the nodes take theirs.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        machine = child.submit(hardware.measure, replace(node, device=device), config, chosen).result()

    started = time.monotonic()
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
        ready_seconds = time.monotonic() - started
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
        pool_tokens = sum(each["pages"]["total"] for each in nodes if each["role"] == "decode") * node.page_size
        timers: dict[str, Timer] = {"kvrelay": RouterTimer(running.url, config.vocab_size)}
        if transformers:
            from kvrelay.bench.reference import TransformersTimer  # slow to import

            timers["transformers"] = TransformersTimer(folder, device, machine.dtype)
        for workload in chosen:
            _check_fits(workload, pool_tokens, cluster.decode * node.max_sequences)
        figures = [_measure(workload, timers, repeats) for workload in chosen]
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
    report.show(machine, config, nodes, ready_seconds, figures)


def _check_fits(workload: Workload, pool_tokens: int, max_sequences: int) -> None:
    """A step's time means something only if all the sequences are in the step."""
    tokens, sequences = sum(map(sum, workload.lengths)), len(workload.lengths)
    if workload.unit == "ms a step" and (tokens > pool_tokens or sequences > max_sequences):
        raise StartupError(f"{workload.name} needs --kv-tokens {tokens} and --max-sequences {sequences}")


def _measure(workload: Workload, timers: dict[str, Timer], repeats: int) -> report.Figures:
    """The engines take turns, so that a noisy machine disturbs them alike."""
    figures = report.Figures(workload, {name: [] for name in timers})
    for timer in timers.values():
        timer([(prompt, min(new, 2)) for prompt, new in workload.lengths[:16]])  # to warm up
    for _ in range(repeats):
        for name, timer in timers.items():
            figures.runs[name].append(workload.measure(timer))
            log.info("%s, %s: %.2f %s", workload.name, name, figures.runs[name][-1], workload.unit)
    return figures
