"""One benchmark run: the hardware's limits first, then the named workloads on one cluster."""

# MERGED: The limit of a decode step with experts, which depends on how many of them its tokens choose between them.
# MERGED: Times `generate` of `transformers` on the same lengths, as one batch in this process.
# MERGED: Prints what a cluster ran on, and what its nodes did.

import asyncio
import logging
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec
import torch
import uvloop

from kvrelay.bench import hardware, workloads
from kvrelay.bench import workloads as interference
from kvrelay.bench import workloads as reload
from kvrelay.bench import workloads as verify
from kvrelay.bench.client import TargetServer, post_once
from kvrelay.bench.hardware import HardwareLimits
from kvrelay.bench.results import BenchResults, Measurement, Percentiles
from kvrelay.bench.settings import SloTargets, WorkloadSettings
from kvrelay.bench.workloads import BatchLengths, BatchTimer, CompletionTimer, Workload, with_random_adapters
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.checkpoint.layer_configs import MoEConfig
from kvrelay.engine.devices import find_device
from kvrelay.engine.sizing import choose_retention
from kvrelay.kvcache.state_pool import RetentionPolicy
from kvrelay.launch.child import process_pool
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.placement import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS, ExpertDistribution
from kvrelay.settings import GIB, ClusterSettings, NodeSettings, RouterSettings

log = logging.getLogger(__name__)


def _moe_step_limit(url: str, timer: BatchTimer, workload: Workload, moe: MoEConfig, limits: HardwareLimits) -> float:
    """The hardware limit of an MoE decode step in ms, which depends on how many distinct experts its batch activates.

    The plain limit assumes uniform routing. One more run records the expert distribution to correct it.
    """

    def reads(lengths: BatchLengths) -> float:
        post_once(url + EXPERT_RECORD_PATHS["start"])
        timer(lengths)
        nodes = msgspec.json.decode(post_once(url + EXPERT_RECORD_PATHS["dump"]), type=ExpertDistribution).nodes
        return sum(mean(sum(layer.steps) for layer in node.layers) for node in nodes if node.role == "decode")

    read, expected = workload.per_step(reads), moe.expected_active(len(workload.lengths))
    log.info("%s: a step reads %.1f experts a layer; with even choices it would be %.1f", workload.name, read, expected)
    return limits.limits[workload.name] + 1000 * (read - expected) * limits.expert_bytes / limits.copy_rate


class TransformersTimer:
    """The baseline: times `generate` of `transformers` on the same lengths, as one batch in this process."""

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM  # slow to import

        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=None)
        self._model.to(find_device(device))
        self._model.generation_config.eos_token_id = None

    def __call__(self, lengths: BatchLengths) -> float:
        [(prompt_tokens, new_tokens)] = set(lengths)
        prompts = torch.randint(self._model.config.vocab_size, (len(lengths), prompt_tokens), device=self._model.device)
        started = time.perf_counter()
        mask = torch.ones_like(prompts)
        output = self._model.generate(prompts, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False).cpu()
        assert output.shape[1] == prompt_tokens + new_tokens
        return time.perf_counter() - started


def _print_setup(machine: HardwareLimits, nodes: list[dict[str, Any]], ready_seconds: float) -> None:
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


def run(
    cluster: ClusterSettings, node: NodeSettings, settings: WorkloadSettings, targets: SloTargets, scratch: Path
) -> BenchResults:
    device = next(iter(find_devices(node.device)))  # the limits are those of one device
    defaults = workloads.CPU_WORKLOADS if device == "cpu" else workloads.GPU_WORKLOADS
    chosen = workloads.find_workloads(settings.workloads) if settings.workloads else defaults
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
        machine = child.submit(hardware.measure_limits, replace(node, device=device), config, chosen).result()

    node = with_random_adapters(node, config, max(workload.adapters for workload in chosen), scratch)
    started = time.monotonic()
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
        ready_seconds = time.monotonic() - started
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
        pool_tokens = sum(each["pages"]["total"] for each in nodes if each["role"] == "decode") * node.page_size
        ours = CompletionTimer(running.url, config.vocab_size)
        others: dict[str, BatchTimer] = {}
        if settings.transformers:
            others["transformers"] = TransformersTimer(folder, device, machine.dtype)
        for workload in chosen:
            _check_fits(workload, pool_tokens, cluster.decode * node.max_sequences)
            _check_state_pool_fits(workload, nodes, choose_retention(config, node.page_size, 0))
        results, server = BenchResults(targets), TargetServer(f"{running.url}/v1", vocab_size=config.vocab_size)
        for number, workload in enumerate(chosen):
            timers: dict[str, BatchTimer] = {"kvrelay": partial(ours, workload), **others}
            for timer in timers.values():
                timer([(prompt, min(new, 2)) for prompt, new in workload.lengths[:16]])  # to warm up
            if workload.name == "interference":
                measuring = interference.measure_interference(
                    server, workload.lengths, settings.repeats, targets, number
                )
                decoders, long = uvloop.run(measuring)
                results.loads += [decoders, long]
                log.info(
                    "interference, ms: gaps %s; long TTFT %s",
                    _format_percentiles(decoders.gap_ms),
                    _format_percentiles(long.ttft_ms),
                )
            elif workload.name == "reload":
                runs = uvloop.run(
                    reload.measure_reload(running.url, config.vocab_size, workload.lengths[0][0], settings.repeats)
                )
                results.figures.append(Measurement(workload.name, workload.unit, runs, None))
            elif workload.name == "verify1":
                verifying = verify.measure_verify_step(
                    running.url, config.vocab_size, workload.lengths[0], node.draft_tokens, settings.repeats
                )
                runs = {"kvrelay": uvloop.run(verifying)}
                results.figures.append(
                    Measurement(workload.name, workload.unit, runs, machine.limits.get(workload.name))
                )
            else:
                runs = _measure_interleaved(workload, timers, settings.repeats)
                limit = machine.limits.get(workload.name)
                if config.experts and workload.unit == "ms a step":
                    limit = _moe_step_limit(running.url, timers["kvrelay"], workload, config.experts, machine)
                results.figures.append(Measurement(workload.name, workload.unit, runs, limit))
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
    _print_setup(machine, nodes, ready_seconds)
    results.setup = {"hardware": asdict(machine), "ready_seconds": ready_seconds, "nodes": nodes}
    return results


def _format_percentiles(spread: Percentiles) -> str:
    return ", ".join(f"{key} {value:.1f}" for key, value in spread.items())


def _check_fits(workload: Workload, pool_tokens: int, max_sequences: int) -> None:
    """A step time is meaningful only if all the workload's sequences are in the batch at once."""
    tokens, sequences = sum(map(sum, workload.lengths)), len(workload.lengths)
    if workload.unit in ("ms a step", "goodput") and (tokens > pool_tokens or sequences > max_sequences):
        raise StartupError(f"{workload.name} needs --kv-tokens {tokens} and --max-sequences {sequences}")


def _check_state_pool_fits(workload: Workload, nodes: list[dict[str, Any]], reach: RetentionPolicy | None) -> None:
    if reach and workload.unit in ("ms a step", "goodput"):
        needed = sum(reach.quota(-(-sum(each) // reach.page_size), is_prompt=False) for each in workload.lengths)
        if needed > sum(each["tail_pages"]["total"] for each in nodes if each["role"] == "decode"):
            raise StartupError(f"{workload.name} needs --tail-pages {needed}")


def _measure_interleaved(workload: Workload, timers: dict[str, BatchTimer], repeats: int) -> dict[str, list[float]]:
    """Interleaves the engines' repeats, so that a noisy machine disturbs them alike."""
    runs: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(repeats):
        for name, timer in timers.items():
            runs[name].append(workload.measure(timer))
            log.info("%s, %s: %.2f %s", workload.name, name, runs[name][-1], workload.unit)
    return runs
