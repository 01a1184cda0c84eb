"""One benchmark run: the hardware's limits first, then the named workloads on one cluster."""

import asyncio
import logging
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from kvrelay.bench import experts, hardware, interference, reload, report, verify, workloads
from kvrelay.bench.adapters import with_adapters
from kvrelay.bench.client import Server
from kvrelay.bench.load import RouterTimer
from kvrelay.bench.reference import TransformersTimer
from kvrelay.bench.results import Figure, Results
from kvrelay.bench.settings import Targets, WorkloadSettings
from kvrelay.bench.summary import Spread
from kvrelay.bench.workloads import Timer, Workload
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.engine.sizing import choose_reach
from kvrelay.kvcache.reach import Reach
from kvrelay.launch.child import process_pool
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.shares import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

log = logging.getLogger(__name__)


def run(
    cluster: ClusterSettings, node: NodeSettings, settings: WorkloadSettings, targets: Targets, scratch: Path
) -> Results:
    device = next(iter(find_devices(node.device)))  # the limits are those of one device
    defaults = workloads.CPU_WORKLOADS if device == "cpu" else workloads.GPU_WORKLOADS
    chosen = workloads.named(settings.workloads) if settings.workloads else defaults
    if settings.transformers and (node.load_format == "dummy" or not all(w in workloads.CPU_WORKLOADS for w in chosen)):
        raise StartupError("--transformers needs real weights, and no workloads but short1 and short16")
    folder = find_model(node.model, weights=node.load_format != "dummy")
    config = read_config(folder)
    if settings.transformers and (config.fp8 or "fp8" in (node.quantization, node.kv_dtype)):
        raise StartupError("--transformers cannot be compared in FP8")
    for workload in chosen:
        if (longest := max(map(sum, workload.lengths))) > (node.max_model_len or config.max_position_embeddings):
            raise StartupError(f"{workload.name} needs a model, and a --max-model-len, of {longest} tokens")
    # In a process of its own, which gives all its GPU memory back before the nodes take theirs.
    with process_pool(1) as child:
        machine = child.submit(hardware.measure, replace(node, device=device), config, chosen).result()

    node = with_adapters(node, config, max(workload.adapters for workload in chosen), scratch)
    started = time.monotonic()
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
        ready_seconds = time.monotonic() - started
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
        pool_tokens = sum(each["pages"]["total"] for each in nodes if each["role"] == "decode") * node.page_size
        ours = RouterTimer(running.url, config.vocab_size)
        others: dict[str, Timer] = {}
        if settings.transformers:
            others["transformers"] = TransformersTimer(folder, device, machine.dtype)
        for workload in chosen:
            _check_fits(workload, pool_tokens, cluster.decode * node.max_sequences)
            _check_tails_fit(workload, nodes, choose_reach(config, node.page_size, 0))
        results, server = Results(targets), Server(f"{running.url}/v1", vocab_size=config.vocab_size)
        for number, workload in enumerate(chosen):
            timers: dict[str, Timer] = {"kvrelay": partial(ours, workload), **others}
            for timer in timers.values():
                timer([(prompt, min(new, 2)) for prompt, new in workload.lengths[:16]])  # to warm up
            if workload.name == "interference":
                measuring = interference.measure(server, workload.lengths, settings.repeats, targets, number)
                decoders, long = uvloop.run(measuring)
                results.loads += [decoders, long]
                log.info("interference, ms: gaps %s; long TTFT %s", _brief(decoders.gap_ms), _brief(long.ttft_ms))
            elif workload.name == "reload":
                runs = uvloop.run(
                    reload.measure(running.url, config.vocab_size, workload.lengths[0][0], settings.repeats)
                )
                results.figures.append(Figure(workload.name, workload.unit, runs, None))
            elif workload.name == "verify1":
                verifying = verify.measure(
                    running.url, config.vocab_size, workload.lengths[0], node.draft_tokens, settings.repeats
                )
                runs = {"kvrelay": uvloop.run(verifying)}
                results.figures.append(Figure(workload.name, workload.unit, runs, machine.limits.get(workload.name)))
            else:
                runs = _measure(workload, timers, settings.repeats)
                limit = machine.limits.get(workload.name)
                if config.experts and workload.unit == "ms a step":
                    limit = experts.limit(running.url, timers["kvrelay"], workload, config.experts, machine)
                results.figures.append(Figure(workload.name, workload.unit, runs, limit))
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
    report.show(machine, nodes, ready_seconds)
    results.setup = {"hardware": asdict(machine), "ready_seconds": ready_seconds, "nodes": nodes}
    return results


def _brief(spread: Spread) -> str:
    return ", ".join(f"{key} {value:.1f}" for key, value in spread.items())


def _check_fits(workload: Workload, pool_tokens: int, max_sequences: int) -> None:
    """A step time is meaningful only if all the workload's sequences are in the batch at once."""
    tokens, sequences = sum(map(sum, workload.lengths)), len(workload.lengths)
    if workload.unit in ("ms a step", "goodput") and (tokens > pool_tokens or sequences > max_sequences):
        raise StartupError(f"{workload.name} needs --kv-tokens {tokens} and --max-sequences {sequences}")


def _check_tails_fit(workload: Workload, nodes: list[dict[str, Any]], reach: Reach | None) -> None:
    if reach and workload.unit in ("ms a step", "goodput"):
        needed = sum(reach.quota(-(-sum(each) // reach.page_size), is_prompt=False) for each in workload.lengths)
        if needed > sum(each["tail_pages"]["total"] for each in nodes if each["role"] == "decode"):
            raise StartupError(f"{workload.name} needs --tail-pages {needed}")


def _measure(workload: Workload, timers: dict[str, Timer], repeats: int) -> dict[str, list[float]]:
    """Interleaves the engines' repeats, so that a noisy machine disturbs them alike."""
    runs: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(repeats):
        for name, timer in timers.items():
            runs[name].append(workload.measure(timer))
            log.info("%s, %s: %.2f %s", workload.name, name, runs[name][-1], workload.unit)
    return runs
