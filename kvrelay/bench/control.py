"""The `control` workload: times releasing memory and updating weights, as an RL trainer on the same GPU does."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
import uvloop
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.bench import workloads
from kvrelay.bench.client import post_once
from kvrelay.bench.results import Measurement
from kvrelay.bench.workloads import CompletionTimer
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.engine.devices import find_device
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.placement import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings
from kvrelay.weight_sync.ipc import serve_ipc_buffer

log = logging.getLogger(__name__)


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


def run(cluster: ClusterSettings, node: NodeSettings, repeats: int) -> list[Measurement]:
    device, measurements = find_device(next(iter(find_devices(node.device)))), _Measurements()
    folder = find_model(node.model, weights=node.load_format != "dummy")
    config, vocab_size = AutoConfig.from_pretrained(folder), read_config(folder).vocab_size
    free_at_first = _free_bytes(device)
    with LocalCluster(cluster, node, RouterSettings(), "127.0.0.1", 0) as local:
        post, [single] = partial(_post, local.url), workloads.find_workloads("single")
        timer = partial(CompletionTimer(local.url, vocab_size), single)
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

        nodes, tensors = uvloop.run(read_cluster(local.url))["nodes"], _trainer_tensors(config, device)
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


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _trainer_tensors(config: Any, device: torch.device) -> dict[str, Tensor]:
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    try:
        return {name: torch.empty(each.shape, dtype=torch.bfloat16, device=device) for name, each in parameters}
    except torch.OutOfMemoryError as error:
        raise StartupError("the nodes leave no room for a trainer's copy of the weights; lower --memory") from error


def _post(url: str, path: str, body: dict[str, Any]) -> Any:
    return msgspec.json.decode(post_once(url + path, msgspec.json.encode(body)))
