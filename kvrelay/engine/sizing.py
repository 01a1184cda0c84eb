"""Settles every size that the settings leave to the device and the model, before anything is loaded."""

import math
from dataclasses import dataclass

import torch

from kvrelay import host
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.devices import find_device
from kvrelay.engine.precision import Precision, choose_precision
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, MEMORY_SHARE, NodeSettings

STAGING_BYTES = 2**26  # on the device, for each direction of the copies to and from host memory

_CPU_KV_TOKENS = 8192
_PASSAGE_TOKENS = 32_768  # of host memory, if storage is given without any
_CUDA_OVERHEAD = 1.5 * GIB  # the context, library workspaces and graphs
_SCORING_ROWS = 1024  # of logits, which is what a block of them takes with its logprobs in float32
_FEWEST_BANDS = 6  # thicker bands make longer ranges, but leave more to send when a prefill ends


@dataclass(frozen=True, slots=True)
class Sizes:
    device: torch.device
    precision: Precision
    page_size: int
    band_layers: int
    pages: int
    max_model_len: int
    max_spans: int  # in one step
    step_tokens: int

    @property
    def max_tokens(self) -> int:
        """Of one sequence."""
        return min(self.max_model_len, self.pages * self.page_size)

    @property
    def page_rows(self) -> int:
        return self.band_layers * self.page_size


def choose_sizes(settings: NodeSettings, config: ModelConfig, shard: Shard) -> Sizes:
    device, ours = find_device(settings.device), shard.of(config)
    on_gpu = device.type == "cuda"
    if on_gpu and config.head_dim not in (16, 32, 64, 128, 256):
        raise StartupError(f"on a GPU, head_dim must be a power of two from 16 to 256, not {config.head_dim}")
    if (settings.max_model_len or 0) > config.context_length:
        raise StartupError(f"--max-model-len {settings.max_model_len} exceeds the model's {config.context_length}")
    precision = choose_precision(settings, ours, device)
    step_tokens = choose_step_tokens(settings, device)

    free = torch.cuda.mem_get_info(device)[0] if on_gpu else host.free_memory()
    budget = int(free * MEMORY_SHARE if settings.memory is None else min(free, settings.memory * GIB))
    weights = precision.weight_bytes(ours, device)
    # Twice a layer's widest moment, as the allocator keeps blocks of sizes that it has seen.
    widest = 3 * ours.intermediate_size + 4 * ours.hidden_size + ours.qkv_size
    logit_rows = 3 * settings.max_sequences + _SCORING_ROWS  # a step's, gathered and not, and those that are kept
    working = (2 * step_tokens * widest + logit_rows * config.vocab_size) * precision.dtype.itemsize
    working += int(_CUDA_OVERHEAD) if on_gpu else 0
    working += 3 * STAGING_BYTES if host_pages(settings, pages=2**20) else 0
    token_bytes = ours.kv_values_per_token * precision.kv_dtype.itemsize
    fitting = (budget - weights - working) // token_bytes
    kv_tokens = settings.kv_tokens or (max(fitting, 2 * settings.page_size) if on_gpu else _CPU_KV_TOKENS)
    if kv_tokens > fitting:
        raise StartupError(
            f"too little memory on {device}: {budget / GIB:.1f} GiB are available to this rank, but the weights take "
            f"{weights / GIB:.1f}, working memory {working / GIB:.1f} and --kv-tokens {kv_tokens} "
            f"{kv_tokens * token_bytes / GIB:.1f}"
        )
    if kv_tokens < settings.page_size:
        raise StartupError(f"--kv-tokens {kv_tokens} is less than one page of {settings.page_size}")
    return Sizes(
        device=device,
        precision=precision,
        page_size=settings.page_size,
        band_layers=band_layers(config.num_hidden_layers),
        pages=kv_tokens // settings.page_size,
        max_model_len=settings.max_model_len or config.context_length,
        max_spans=settings.max_sequences,
        step_tokens=step_tokens,
    )


def choose_step_tokens(settings: NodeSettings, device: torch.device) -> int:
    return settings.step_tokens or (8192 if device.type == "cuda" else 512)


def host_pages(settings: NodeSettings, pages: int) -> int:
    """Under a pool of that many."""
    if settings.host_cache_tokens and settings.host_cache_ratio:
        raise StartupError("give --host-cache-tokens or --host-cache-ratio, not both")
    tokens = settings.host_cache_tokens or settings.host_cache_ratio * pages * settings.page_size
    if not tokens and (settings.disk_cache or settings.mooncake_store):
        tokens = min(_PASSAGE_TOKENS, pages * settings.page_size)
    return math.ceil(tokens / settings.page_size)


def band_layers(layers: int) -> int:
    return max(size for size in range(1, max(1, layers // _FEWEST_BANDS) + 1) if layers % size == 0)
