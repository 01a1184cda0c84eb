"""Runs named workloads on a cluster that is started for them."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec
import torch
import uvloop
from torch import Tensor

from kvrelay.bench import hardware, workloads
from kvrelay.bench.client import TargetServer, post_json, post_once
from kvrelay.bench.hardware import HardwareLimits
from kvrelay.bench.results import BenchResults, Measurement
from kvrelay.bench.runner import WorkloadRunner
from kvrelay.bench.settings import SloTargets, WorkloadSettings
from kvrelay.bench.workloads import (
    BatchLengths,
    BatchTimer,
    CompletionTimer,
    Workload,
    measure_reload,
    measure_verify_step,
    with_random_adapters,
)
from kvrelay.checkpoint.config import ModelConfig, MoEConfig
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.engine.devices import find_device
from kvrelay.engine.sizing import cache_groups
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.launch.child import process_pool
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.placement import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, ClusterSettings, NodeSettings, RouterSettings
from kvrelay.weight_sync.ipc import serve_ipc_buffer

log = logging.getLogger(__name__)


def run_workloads(
    cluster: ClusterSettings, node: NodeSettings, settings: WorkloadSettings, targets: SloTargets, scratch: Path
) -> BenchResults:
    """Measures the hardware's limits, then starts one cluster and runs the named workloads on it."""
    device = next(iter(find_devices(node.device)))  # the limits are those of one device
    defaults = workloads.CPU_WORKLOADS if device == "cpu" else workloads.GPU_WORKLOADS
    chosen = workloads.find_workloads(settings.workloads) if settings.workloads else defaults
    if settings.transformers and (node.load_format == "dummy" or not all(w in workloads.CPU_WORKLOADS for w in chosen)):
        raise StartupError("--transformers needs real weights, and no workloads but short1 and short16")
    folder = find_model(node.model, weights=node.load_format != "dummy")
    config = read_config(folder)
    if settings.transformers and (config.quantization or "fp8" in (node.quantization, node.kv_dtype)):
        raise StartupError("--transformers cannot be compared in FP8 or another quantized format")
    for workload in chosen:
        if (longest := max(map(sum, workload.lengths))) > (node.max_model_len or config.max_position_embeddings):
            raise StartupError(f"{workload.name} needs a model, and a --max-model-len, of {longest} tokens")
    # In a process of its own, which gives all its GPU memory back before the nodes take theirs.
    with process_pool(1) as child:
        machine = child.submit(hardware.measure_limits, replace(node, device=device), config, chosen).result()

    node = with_random_adapters(node, config, max(workload.adapters for workload in chosen), scratch)
    if any(workload.name == "verify1" for workload in chosen):  # it times steps that have all their draft tokens
        node = replace(node, draft_fixed=True)
    started = time.monotonic()
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as running:
        ready_seconds = time.monotonic() - started
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
        pools = [each["pages"]["total"] * node.page_size for each in nodes if each["role"] == "decode"]
        for workload in chosen:
            _check_fits(workload, sum(pools), len(pools) * node.max_sequences)
            _check_state_pool_fits(workload, nodes, cache_groups([config], node.page_size, 0))
        if cluster.decode_dp > 1:  # replicas repeat the dense layers and share the experts, unlike any one device
            machine = replace(machine, limits={})
        runner = _ClusterRunner(running.url, config, machine, node.draft_tokens, settings.repeats, targets)
        if settings.transformers:
            runner.baselines["transformers"] = TransformersTimer(folder, device, machine.dtype)
        runner.measure_all(chosen)
        nodes = asyncio.run(read_cluster(running.url))["nodes"]
    _print_setup(machine, nodes, ready_seconds)
    results = runner.results
    results.setup = {"hardware": asdict(machine), "ready_seconds": ready_seconds, "nodes": nodes}
    if node.draft_acceptance is not None:
        print(f"The acceptance was imposed: {node.draft_acceptance} tokens for a step with {node.draft_tokens} drafts")
        results.setup |= {"draft_acceptance": node.draft_acceptance, "draft_tokens": node.draft_tokens}
    return results


class _ClusterRunner(WorkloadRunner):
    """Adds the hardware's limits, and the workloads that use kvrelay's own routes."""

    def __init__(
        self,
        url: str,
        config: ModelConfig,
        machine: HardwareLimits,
        draft_tokens: int,
        repeats: int,
        targets: SloTargets,
    ) -> None:
        server = TargetServer(f"{url}/v1", vocab_size=config.vocab_size)
        super().__init__(server, {}, "kvrelay", repeats, BenchResults(targets))
        self._url, self._config, self._machine, self._draft_tokens = url, config, machine, draft_tokens

    def _runs(self, workload: Workload, timers: dict[str, BatchTimer]) -> dict[str, list[float]]:
        url, vocab_size, lengths = self._url, self._config.vocab_size, workload.lengths[0]
        if workload.name == "reload":
            return uvloop.run(measure_reload(url, vocab_size, lengths[0], self._repeats))
        if workload.name == "verify1":
            verifying = measure_verify_step(url, vocab_size, lengths, self._draft_tokens, self._repeats)
            return {"kvrelay": uvloop.run(verifying)}
        return super()._runs(workload, timers)

    def _limit(self, workload: Workload) -> float | None:
        limit = self._machine.limits.get(workload.name)
        if limit and self._config.experts and workload.unit == "ms a step" and workload.name != "verify1":
            timer = partial(self._timer, workload)
            return _moe_step_limit(self._url, timer, workload, self._config.experts, self._machine)
        return limit


def _moe_step_limit(url: str, timer: BatchTimer, workload: Workload, moe: MoEConfig, limits: HardwareLimits) -> float:
    """The hardware limit of an MoE decode step in ms, which depends on how many distinct experts its batch activates.

    The plain limit assumes uniform routing. One more run records the expert distribution to correct it.
    """
    from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS, ExpertDistribution  # imports `transformers`

    def reads(lengths: BatchLengths) -> float:
        post_once(url + EXPERT_RECORD_PATHS["start"])
        timer(lengths)
        nodes = msgspec.json.decode(post_once(url + EXPERT_RECORD_PATHS["dump"]), type=ExpertDistribution).nodes
        return sum(mean(sum(layer.steps) for layer in node.layers) for node in nodes if node.role == "decode")

    read, expected = workload.per_step(reads), moe.expected_active(len(workload.lengths))
    log.info("%s: a step reads %.1f experts a layer; with even choices it would be %.1f", workload.name, read, expected)
    return limits.limits[workload.name] + 1000 * (read - expected) * limits.expert_bytes / limits.copy_rate


def _check_fits(workload: Workload, pool_tokens: int, max_sequences: int) -> None:
    tokens, sequences = sum(map(sum, workload.lengths)), len(workload.lengths)
    if workload.needs_one_batch and (tokens > pool_tokens or sequences > max_sequences):
        raise StartupError(f"{workload.name} needs --kv-tokens {tokens} and --max-sequences {sequences}")


def _check_state_pool_fits(workload: Workload, nodes: list[dict[str, Any]], groups: tuple[CacheGroup, ...]) -> None:
    if groups and workload.needs_one_batch:
        needed = min(  # a node reports only one of its state pools
            sum(policy.quota(-(-sum(each) // policy.page_size), is_prompt=False) for each in workload.lengths)
            for _, policy, _ in groups
        )
        if needed > sum(each["tail_pages"]["total"] for each in nodes if each["role"] == "decode"):
            raise StartupError(f"{workload.name} needs --tail-pages {needed}")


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


def run_control(cluster: ClusterSettings, node: NodeSettings, repeats: int) -> list[Measurement]:
    """The `control` workload: times releasing memory and updating weights, as an RL trainer on the same GPU does."""
    device, measurements = find_device(next(iter(find_devices(node.device)))), _Measurements()
    folder = find_model(node.model, weights=node.load_format != "dummy")
    vocab_size = read_config(folder).vocab_size
    free_at_first = _free_bytes(device)
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as local:
        post, [single] = partial(post_json, local.url), workloads.find_workloads("single")
        timer = partial(CompletionTimer(TargetServer(f"{local.url}/v1", vocab_size=vocab_size), {}), single)
        prompt, sampling = random.choices(range(vocab_size), k=300), {"temperature": 0, "ignore_eos": True}
        probe = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        answer = post("/generate", probe)["meta_info"]["output_token_logprobs"]
        measurements.add("single, at first", single.unit, single.measure(timer))
        for _ in range(repeats):
            free = _free_bytes(device)
            with measurements.timing("release"):
                post("/release_memory_occupation", {})
            if device.type == "cuda":
                measurements.add(
                    "freed", "% of the nodes' memory", 100 * (_free_bytes(device) - free) / (free_at_first - free)
                )
            with measurements.timing("resume"):
                post("/resume_memory_occupation", {})
            if post("/generate", probe)["meta_info"]["output_token_logprobs"] != answer:
                raise StartupError("after a resume, the same prompt has had other tokens or logprobs")
            measurements.add("single, resumed", single.unit, single.measure(timer))

        nodes, tensors = uvloop.run(read_cluster(local.url))["nodes"], _trainer_tensors(folder, device)
        receivers = [f"{each['id']}/{rank}" for each in nodes for rank in range(len(each["pids"]))]
        for _ in range(repeats):
            for tensor in tensors.values():
                tensor.normal_(0, 0.02)
            first_row = tensors[name := [*tensors][-1]][:1].tolist()  # which also waits for the device
            with measurements.timing("update by IPC"), serve_ipc_buffer(tensors.items(), receivers) as handles:
                post("/update_weights_from_ipc", {"zmq_handles": handles})
            if post("/get_weights_by_name", {"name": name, "truncate_size": 1}) != first_row:
                raise StartupError(f"after an update, {name} is not what was sent")
    return [Measurement(name, unit, {"kvrelay": runs}) for (name, unit), runs in measurements.runs.items()]


class _Measurements:
    def __init__(self) -> None:
        self.runs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, name: str, unit: str, value: float) -> None:
        self.runs[name, unit].append(value)
        log.info("%s: %.2f %s", name, value, unit)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(name, "ms", 1000 * (time.perf_counter() - started))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _trainer_tensors(folder: Path, device: torch.device) -> dict[str, Tensor]:
    from transformers import AutoConfig, AutoModelForCausalLM  # slow to import

    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    try:
        return {name: torch.empty(each.shape, dtype=torch.bfloat16, device=device) for name, each in parameters}
    except torch.OutOfMemoryError as error:
        raise StartupError("the nodes leave no room for a trainer's copy of the weights; lower --memory") from error
