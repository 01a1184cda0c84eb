"""Settles every size that the settings leave to the device and the model, before anything is loaded."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

import torch

from kvrelay import host
from kvrelay.checkpoint.config import CacheShape, Kind, ModelConfig
from kvrelay.checkpoint.lora.sources import AdapterRoom, room_for
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.batch import Place
from kvrelay.engine.devices import find_device
from kvrelay.engine.precision import Precision, choose_precision
from kvrelay.kvcache.reach import Reach
from kvrelay.protocol.errors import StartupError
from kvrelay.scheduler.limits import Guessing
from kvrelay.settings import GIB, MEMORY_SHARE, NodeSettings

STAGING_BYTES = 2**26  # of device memory, for each direction of the copies to and from the host cache
PATTERN_BYTES = 2**14  # of the link test's pattern, for each head and slot

_CPU_KV_TOKENS, _CPU_STATES = 8192, 64
_DEFAULT_HOST_TOKENS = 32_768  # of host cache, if a storage tier is given without one: pages pass through it
_CUDA_OVERHEAD = 1.5 * GIB  # the context, library workspaces and graphs
_LOGPROB_ROWS = 1024  # rows of logits that take as much memory as one block with its logprobs in float32
_MIN_BANDS = 6  # thicker bands make longer ranges, but leave more to send when a prefill ends
_WINDOW_SHARE = 1 / 2  # the state pool's size for sliding windows, relative to the main pool's pages
# The most of the cache's memory that recurrent states take. In Granite 4 and Bamba, that leaves each stream KV for
# 5,000 to 10,000 tokens.
_STATE_SHARE = 3 / 4


@dataclass(frozen=True, slots=True)
class Sizes:
    device: torch.device
    precision: Precision
    page_size: int
    pages: int
    max_model_len: int
    slots: int  # sequences that can hold pages
    step_tokens: int
    tail: Reach | None = None
    tail_pages: int = 0
    guessing: Guessing | None = None
    adapters: AdapterRoom | None = None

    @property
    def max_tokens(self) -> int:
        """The longest sequence that both the model and the pool allow."""
        return min(self.max_model_len, self.pages * self.page_size)

    @property
    def max_spans(self) -> int:
        """The most spans of one step: one for each sequence, and one for each draft token."""
        return self.slots + (min(self.slots, self.guessing.batch) * self.guessing.tokens if self.guessing else 0)

    @property
    def kept_rows(self) -> int:
        """The rows of logits that can wait for deferred sampling."""
        return self.slots * (1 + self.guessing.tokens if self.guessing else 1)

    def pages_of(self, kind: Kind) -> int:
        return self.pages if kind == "full" else self.tail_pages

    def place(self, shape: CacheShape) -> Place:
        return Place(self.page_size, band_layers(len(shape.layers)) * self.page_size, shape.kind != "full")


def choose_sizes(settings: NodeSettings, config: ModelConfig, shard: Shard, draft: ModelConfig | None = None) -> Sizes:
    device, rank_config = find_device(settings.device), config.sharded(shard)
    if (settings.max_model_len or 0) > config.max_position_embeddings:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's {config.max_position_embeddings}"
        )
    precision, step_tokens = choose_precision(settings, rank_config, device), choose_step_tokens(settings, device)
    if draft:  # only to validate it, as the draft model takes the target's data types
        choose_precision(replace(settings, quantization="fp8" if precision.fp8_weights else "none"), draft, device)
    is_speculative = draft or settings.draft_lookup
    sizes = Sizes(
        device=device,
        precision=precision,
        page_size=settings.page_size,
        pages=0,
        max_model_len=settings.max_model_len or config.max_position_embeddings,
        slots=settings.max_sequences,
        step_tokens=step_tokens,
        tail=choose_reach(config, settings.page_size, step_tokens),
        guessing=Guessing(settings.draft_tokens, settings.draft_batch, draft is not None) if is_speculative else None,
        adapters=room_for(settings),
    )
    return _with_pages(sizes, settings, [rank_config, *filter(None, [draft])], config.vocab_size)


def choose_reach(config: ModelConfig, page_size: int, step_tokens: int) -> Reach | None:
    """The retention policy of the state pool, or None if the model has only full attention."""
    if "recurrent" in config.layer_kinds:
        return Reach(page_size, step_tokens)
    return Reach(page_size, step_tokens, config.sliding_window) if "window" in config.layer_kinds else None


def _with_pages(sizes: Sizes, settings: NodeSettings, models: list[ModelConfig], vocab_size: int) -> Sizes:
    device, precision, on_gpu = sizes.device, sizes.precision, sizes.device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else host.free_memory()
    budget = int(free * MEMORY_SHARE if settings.memory is None else min(free, settings.memory * GIB))
    weights = sum(precision.weight_bytes(model, device) for model in models)
    weights += sizes.adapters.values(models[0]) * precision.dtype.itemsize if sizes.adapters else 0
    logit_rows = 2 * len(models) * sizes.max_spans + sizes.kept_rows + _LOGPROB_ROWS  # a step's, gathered and not
    # Twice a layer's widest moment, as the allocator keeps blocks of sizes that it has seen.
    widest = max(model.widest for model in models)  # a draft is not split, so it may be wider than a rank's part
    working = (2 * sizes.step_tokens * widest + logit_rows * vocab_size) * precision.dtype.itemsize
    if encoder := models[0].media_encoder:
        weights += encoder.parameters * precision.dtype.itemsize
        working += encoder.working_values(sizes.step_tokens) * precision.dtype.itemsize
    working += int(_CUDA_OVERHEAD) if on_gpu else 0
    working += 3 * STAGING_BYTES if host_pages(settings, pages=2**20) else 0

    shapes = [shape for model in models for shape in model.caches.values()]
    each = sum(page_bytes(shape, precision, sizes.page_size) for shape in shapes if shape.kind == "full")
    each_tail = sum(page_bytes(shape, precision, sizes.page_size) for shape in shapes if shape.kind != "full")
    working += sum(pattern_bytes(shape, sizes) for shape in shapes)
    left = budget - weights - working

    def sized(pages: int) -> Sizes:
        for_states = min(int(left * _STATE_SHARE), left - pages * each if settings.kv_tokens else left)
        return replace(
            sizes, pages=pages, tail_pages=_tail_pages(sizes, settings, pages, for_states // max(1, each_tail))
        )

    def taken(pages: int) -> int:
        return pages * each + sized(pages).tail_pages * each_tail

    longest = sizes.slots * -(-sizes.max_model_len // sizes.page_size)
    fitting = bisect_right(range(left // each + 1 if each else longest + 1), left, key=taken) - 1
    kv_tokens = settings.kv_tokens or (max(fitting, 2) * sizes.page_size if on_gpu else _CPU_KV_TOKENS)
    if (pages := kv_tokens // sizes.page_size) == 0:
        raise StartupError(f"--kv-tokens {kv_tokens} is less than one page of {sizes.page_size}")
    if taken(pages) > left:
        tail = f" with --tail-pages {sized(pages).tail_pages}" if sizes.tail else ""
        raise StartupError(
            f"too little memory on {device}: {budget / GIB:.1f} GiB are available to this rank, but the weights take "
            f"{weights / GIB:.1f}{' with --max-loras' * bool(sizes.adapters)}, "
            f"working memory {working / GIB:.1f} and the cache {taken(pages) / GIB:.1f}, "
            f"for --kv-tokens {kv_tokens}{tail}"
        )
    if sizes.tail and (settings.tail_pages or math.inf) < (fewest := _fewest_tail_pages(sizes, pages)):
        raise StartupError(f"--tail-pages must be at least {fewest}, for one prompt in steps of {sizes.step_tokens}")
    return sized(pages)


def _tail_pages(sizes: Sizes, settings: NodeSettings, pages: int, fitting: int) -> int:
    if not sizes.tail or settings.tail_pages:
        return settings.tail_pages or 0
    if sizes.tail.window:
        return max(_fewest_tail_pages(sizes, pages), int(pages * _WINDOW_SHARE))
    wanted = sizes.slots * sizes.tail.quota(pages, is_prompt=True) if sizes.device.type == "cuda" else _CPU_STATES
    return max(_fewest_tail_pages(sizes, pages), min(pages, wanted, fitting))


def _fewest_tail_pages(sizes: Sizes, pages: int) -> int:
    assert sizes.tail is not None
    return sizes.tail.quota(min(pages, -(-sizes.max_model_len // sizes.page_size)), is_prompt=True)


def page_bytes(shape: CacheShape, precision: Precision, page_size: int) -> int:
    return shape.values * precision.cache_dtype(shape.kind).itemsize * (1 if shape.kind == "recurrent" else page_size)


def pattern_bytes(shape: CacheShape, sizes: Sizes) -> int:
    return shape.heads * (sizes.slots + 1) * PATTERN_BYTES


def choose_step_tokens(settings: NodeSettings, device: torch.device) -> int:
    return settings.step_tokens or (8192 if device.type == "cuda" else 512)


def host_pages(settings: NodeSettings, pages: int) -> int:
    """The size of the host cache, under a device pool of `pages`."""
    if settings.host_cache_tokens and settings.host_cache_ratio:
        raise StartupError("give --host-cache-tokens or --host-cache-ratio, not both")
    tokens = settings.host_cache_tokens or settings.host_cache_ratio * pages * settings.page_size
    if not tokens and (settings.disk_cache or settings.mooncake_store):
        tokens = min(_DEFAULT_HOST_TOKENS, pages * settings.page_size)
    return math.ceil(tokens / settings.page_size)


def band_layers(layers: int) -> int:
    """The most layers that divide `layers` evenly into at least `_MIN_BANDS` bands, or else 1."""
    return max(size for size in range(1, max(1, layers // _MIN_BANDS) + 1) if layers % size == 0)
