"""Settles every size that the settings leave to the device and the model, before anything is loaded."""

from dataclasses import dataclass

import psutil
import torch

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.devices import find_device
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, GPU_MEMORY_SHARE, NodeSettings

_CPU_KV_TOKENS = 8192
_CUDA_OVERHEAD = 1.5 * GIB  # the context, library workspaces and graphs


@dataclass(frozen=True, slots=True)
class Sizes:
    device: torch.device
    dtype: torch.dtype
    page_size: int
    pages: int
    max_tokens: int  # of one sequence
    max_spans: int  # in one step
    step_tokens: int


def choose_sizes(settings: NodeSettings, config: ModelConfig) -> Sizes:
    device = find_device(settings.device)
    on_gpu = device.type == "cuda"
    if on_gpu and config.head_dim not in (16, 32, 64, 128, 256):
        raise StartupError(
            f"head_dim {config.head_dim} is not supported on a GPU: it must be a power of two, 16 to 256"
        )
    if (settings.max_model_len or 0) > config.context_length:
        raise StartupError(f"--max-model-len {settings.max_model_len} exceeds the model's {config.context_length}")
    dtype = choose_dtype(settings, config, device)
    step_tokens = settings.step_tokens or (8192 if on_gpu else 512)

    budget = _memory_budget(settings, device)
    weights = config.parameters * dtype.itemsize
    # Twice a layer's widest moment, as the allocator keeps blocks of sizes that it has seen.
    widest = 3 * config.intermediate_size + 4 * config.hidden_size + config.qkv_size
    working = (2 * step_tokens * widest + 2 * settings.max_sequences * config.vocab_size) * dtype.itemsize
    working += int(_CUDA_OVERHEAD) if on_gpu else 0
    token_bytes = config.kv_values_per_token * dtype.itemsize
    fitting = (budget - weights - working) // token_bytes
    kv_tokens = settings.kv_tokens or (max(fitting, 2 * settings.page_size) if on_gpu else _CPU_KV_TOKENS)
    if kv_tokens > fitting:
        raise StartupError(
            f"too little memory on {device}: {budget / GIB:.1f} GiB are available to this node, but the weights take "
            f"{weights / GIB:.1f}, working memory {working / GIB:.1f} and --kv-tokens {kv_tokens} "
            f"{kv_tokens * token_bytes / GIB:.1f}"
        )
    pages = kv_tokens // settings.page_size
    if not pages:
        raise StartupError(f"--kv-tokens {kv_tokens} is less than one page of {settings.page_size}")
    max_tokens = min(settings.max_model_len or config.context_length, pages * settings.page_size)
    return Sizes(device, dtype, settings.page_size, pages, max_tokens, settings.max_sequences, step_tokens)


def choose_dtype(settings: NodeSettings, config: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[settings.dtype]
    if device.type == "cpu":
        return torch.float32  # 16-bit products are several times slower on most CPUs
    return torch.float16 if config.dtype == "float16" else torch.bfloat16


def _memory_budget(settings: NodeSettings, device: torch.device) -> int:
    if device.type == "cpu":
        if settings.gpu_memory is not None:
            raise StartupError("--gpu-memory is set, but the device is the CPU")
        return psutil.virtual_memory().available
    free, _ = torch.cuda.mem_get_info(device)
    return int(free * GPU_MEMORY_SHARE if settings.gpu_memory is None else min(free, settings.gpu_memory * GIB))
