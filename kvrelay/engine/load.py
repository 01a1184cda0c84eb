"""Puts a rank's engine together: its shard of the model, its KV pool and the runner for its device."""

from pathlib import Path

import torch

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.device_work import DeviceWork
from kvrelay.engine.kv_memory import Allocate, KvMemory
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.runner import CpuRunner, Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.errors import StartupError


def load_engine(
    files: list[Path] | None, config: ModelConfig, sizes: Sizes, ranks: TensorGroup, allocate: Allocate
) -> tuple[Runner, KvMemory]:
    """Without `files`, the weights are random."""
    try:
        model = load_model(files, config, sizes, ranks)
        memory = KvMemory.allocate(ranks.shard.of(config), sizes, allocate)
        return make_runner(model, memory, sizes), memory
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory on {sizes.device}: lower --kv-tokens or --step-tokens") from error


def load_model(files: list[Path] | None, config: ModelConfig, sizes: Sizes, ranks: TensorGroup) -> Llama:
    with open_weights(files, ranks.shard.of(config), sizes) as weights:
        model = Llama(config, weights, _ops(sizes.device), ranks, sizes.max_tokens)
    torch.cuda.empty_cache()  # what the fused matrices were built from
    return model


# Triton is slow to import, so only a node with a GPU does it.


def _ops(device: torch.device) -> Ops:
    if device.type == "cpu":
        return TORCH_OPS
    from kvrelay.engine.kernels.ops import TRITON_OPS

    return TRITON_OPS


def make_runner(model: Llama, memory: KvMemory, sizes: Sizes) -> Runner:
    if sizes.device.type == "cpu":
        return CpuRunner(DeviceWork(model, memory, sizes))
    from kvrelay.engine.gpu.runner import GpuRunner

    return GpuRunner(DeviceWork(model, memory, sizes))
