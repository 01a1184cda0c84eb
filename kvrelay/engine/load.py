"""Puts an engine together: the model, its KV pool and the runner for its device."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.files import digest, weight_files
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.models.llama import Llama
from kvrelay.engine.runner import CpuRunner, Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.weights import open_weights
from kvrelay.protocol.directory import Region
from kvrelay.protocol.errors import StartupError

Allocate = Callable[[int, torch.device], Tensor]  # bytes that a transfer backend can reach


@dataclass(frozen=True, slots=True)
class LoadedEngine:
    runner: Runner
    regions: tuple[Region, ...]  # the KV pool, a region per layer
    weights_digest: str


def load_engine(folder: Path, config: ModelConfig, sizes: Sizes, dummy: bool, allocate: Allocate) -> LoadedEngine:
    files = None if dummy else weight_files(folder)
    # The config shapes the KV as much as the weights do, and each kind of device draws its own random weights.
    weights_digest = digest(files or [], msgspec.json.encode([config, dummy and sizes.device.type]))
    try:
        model = load_model(files, config, sizes)
        caches = allocate_caches(config, sizes, allocate)
        runner = make_runner(model, caches, sizes)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory on {sizes.device}: lower --kv-tokens or --step-tokens") from error
    regions = tuple(Region(cache.data_ptr(), cache.nbytes // sizes.pages, sizes.pages) for cache in caches)
    return LoadedEngine(runner, regions, weights_digest)


def load_model(files: list[Path] | None, config: ModelConfig, sizes: Sizes) -> Llama:
    with open_weights(files, config.parameters, sizes.device, sizes.dtype) as weights:
        model = Llama(config, weights, _ops(sizes.device), sizes.max_tokens)
    torch.cuda.empty_cache()  # what the fused matrices were built from
    return model


def allocate_caches(config: ModelConfig, sizes: Sizes, allocate: Allocate) -> list[Tensor]:
    """Per layer: [pool tokens, key or value, kv_heads, head_dim]. A run of pages is one range in each layer."""
    tokens = sizes.pages * sizes.page_size
    memory = allocate(tokens * config.kv_values_per_token * sizes.dtype.itemsize, sizes.device)
    return list(memory.view(sizes.dtype).view(-1, tokens, 2, config.num_key_value_heads, config.head_dim))


# Triton is slow to import, so only a node with a GPU does it.


def _ops(device: torch.device) -> Ops:
    if device.type == "cpu":
        return TORCH_OPS
    from kvrelay.engine.kernels.ops import TRITON_OPS

    return TRITON_OPS


def make_runner(model: Llama, caches: list[Tensor], sizes: Sizes) -> Runner:
    if sizes.device.type == "cpu":
        return CpuRunner(model, caches, sizes.page_size, sizes.max_spans)
    from kvrelay.engine.gpu.runner import GpuRunner

    return GpuRunner(model, caches, sizes)
