"""Sizing: chooses the data types, the size of the KV cache and every other capacity, before anything is loaded."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kvrelay import host
from kvrelay.checkpoint.config import CacheShape, CacheSpec, LayerKind, ModelConfig
from kvrelay.checkpoint.draft_heads import DFlashConfig, DraftHeadConfig, MTPConfig
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.checkpoint.lora import LoRACapacity, lora_capacity
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.quantization import FP8_AT_LOAD, ROW_FP8, QuantizationConfig, Scheme
from kvrelay.checkpoint.saved_model import CACHE_TIER_SETTINGS
from kvrelay.checkpoint.stages import Stage
from kvrelay.engine.batch import PageLayout
from kvrelay.engine.devices import HOPPER, compute_capability_major, find_device
from kvrelay.engine.quantization import FP8, FP8_ALIGNMENT
from kvrelay.kvcache.groups import CacheGroup, RetentionPolicy
from kvrelay.protocol.errors import StartupError
from kvrelay.scheduler.draft_length import DraftCosts
from kvrelay.scheduler.graph_rows import mixed_graph_rows
from kvrelay.scheduler.sequence import SpecConfig
from kvrelay.scheduler.step import STEPS_PER_STAGE
from kvrelay.settings import DEFAULT_SPREAD_STEPS, GIB, MEMORY_SHARE, NodeSettings

STAGING_BYTES = 2**26  # of device memory, for each direction of the copies to and from the host cache
PATTERN_BYTES = 2**14  # of the link test's pattern, for each head and slot
EXPERT_ALIGNMENT = 32  # on a GPU, experts are padded with zeros to a multiple of this, so that no tile is ragged
EXPERT_CHUNK_ROWS = 8192  # of the tokens that an expert-parallel rank is sent, the most that it computes at once

_REBALANCE_STEPS = 1000
_WIDE_TILE = 128
_LAYER_LATENCY = 30e6  # weights that an H100 could read in the 20 microseconds that a layer takes beyond its own
_MIN_FP8_HEAD_WIDTH = 2048  # a narrower head's GEMMs are bound by their launches, and FP8 adds launches
_CPU_KV_TOKENS, _CPU_STATES = 8192, 64
_DEFAULT_HOST_TOKENS = 32_768  # of host cache, if a storage tier is given without one: pages pass through it
_PARTS_WITHOUT_MAIN = 16  # host pages for a page of the largest cache group
_CUDA_OVERHEAD = 1.5 * GIB  # the context, library workspaces and graphs
_LOGPROB_ROWS = 1024  # rows of logits that take as much memory as one block with its logprobs in float32
_MIN_BANDS = 6  # thicker bands make longer ranges, but leave more to send when a prefill ends
# The memory is split so that all pools run out together if each sequence has this many tokens. Recurrent states also
# get room for a checkpoint or two of each longer sequence that way.
_TYPICAL_TOKENS = 2048
_WINDOW_SHARE = 1 / 2  # the most pages that a pool of sliding windows gets, relative to the main pool's
_STATES_PER_SLOT = 4  # the most that are of use: a sequence's own, and checkpoints of its prompt and its answer


@dataclass(frozen=True, slots=True)
class Precision:
    """The data types of the activations, the KV cache and the weights."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    quantization: QuantizationConfig | None  # of the layers' projections; the embedding and the head stay in `dtype`
    draft_quantization: str = "auto"  # as the flag, where `auto` is left only for a draft that follows the target

    def __str__(self) -> str:
        """Part of a node's fingerprint, so it must not change."""
        in_fp8 = ["weights"] * (self.scheme == ROW_FP8) + ["KV"] * (self.kv_dtype == FP8)
        others = [f"{self.scheme} weights"] if self.scheme not in (None, ROW_FP8) else []
        quantized = " and ".join(others + [f"fp8 {' and '.join(in_fp8)}"] * bool(in_fp8))
        return str(self.dtype).removeprefix("torch.") + (f" with {quantized}" if quantized else "")

    @property
    def scheme(self) -> Scheme | None:
        return self.quantization.scheme if self.quantization else None

    def for_draft(self, draft: ModelConfig) -> "Precision":
        """A draft that follows the target is quantized only if that is, and at load only if that is in FP8."""
        follows = self.scheme if self.draft_quantization == "auto" else None
        if not (follows or self.draft_quantization == "fp8"):
            return replace(self, quantization=None)
        at_load = FP8_AT_LOAD if not follows or follows.code_type == "fp8" else None
        return replace(self, quantization=draft.quantization or at_load)

    def has_fp8_lm_head(self, draft: ModelConfig, target: ModelConfig) -> bool:
        """Whether a draft head holds its LM head in FP8, or else a copy of that of `target`, which is one rank's shard.

        An LM head from a quantized checkpoint may be quantized already, and is not quantized a second time.
        """
        if self.draft_quantization != "fp8" or not isinstance(draft, DraftHeadConfig):
            return False
        return not (draft.has_lm_head and draft.quantization) and not _lm_head_rows(draft, target) % FP8_ALIGNMENT

    def cache_dtype(self, kind: LayerKind) -> torch.dtype:
        """A recurrent state is a long sum, which would drift in fewer bits."""
        return torch.float32 if kind == "recurrent" else self.kv_dtype

    def projection_bytes(self, device: torch.device) -> float:
        """The bytes that a GEMM reads for each weight of the layers. A CPU computes with dequantized weights."""
        return self.quantization.bytes_per_weight if self.quantization and device.type != "cpu" else self.dtype.itemsize

    def weight_bytes(self, config: ModelConfig, device: torch.device) -> int:
        """Beside dequantized weights in groups, a CPU keeps their codes, for saves and rollbacks."""
        projections, others = _parameter_counts(config)
        if not self.quantization:
            return (projections + others) * self.dtype.itemsize
        stored = self.quantization.stored_bytes * config.layer_parameters  # it is given for each of those
        codes = max(stored, projections * self.quantization.scheme.bytes_per_weight)
        if device.type == "cpu":
            return int(codes * (self.scheme != ROW_FP8)) + (projections + others) * self.dtype.itemsize
        return int(codes) + others * self.dtype.itemsize


class ExpertParallelOptions(NamedTuple):
    dispatcher: str = "torch"
    two_batch_tokens: int = 0  # 0 for never, as in the next
    rebalance_steps: int = 0

    @classmethod
    def of(cls, settings: NodeSettings) -> "ExpertParallelOptions":
        steps = (
            _REBALANCE_STEPS * bool(settings.spare_experts)
            if settings.rebalance_steps is None
            else settings.rebalance_steps
        )
        return cls(settings.expert_dispatcher, settings.two_batch_tokens, steps)


@dataclass(frozen=True, slots=True)
class EngineSizes:
    """The device, the data types and every capacity that an engine is built for."""

    device: torch.device
    precision: Precision
    page_size: int
    pages: int
    max_model_len: int
    slots: int  # sequences that can hold pages
    step_tokens: int
    state_groups: tuple[CacheGroup, ...] = ()  # the cache groups after group 0, which has the main pool's `pages`
    spec_config: SpecConfig | None = None
    adapters: LoRACapacity | None = None
    parallel: ParallelConfig = ParallelConfig()  # noqa: RUF009 (frozen)
    expert_parallel: ExpertParallelOptions = ExpertParallelOptions()  # noqa: RUF009 (a tuple)
    stage: Stage | None = None  # of the target model, if there are several
    is_shared_node: bool = False

    def for_draft(self, draft: ModelConfig) -> "EngineSizes":
        """The sizes that a draft model is loaded with. Every rank has all of it, without adapters."""
        return replace(
            self, precision=self.precision.for_draft(draft), adapters=None, parallel=ParallelConfig(), stage=None
        )

    @property
    def max_tokens(self) -> int:
        """The longest sequence that both the model and the pool allow."""
        return min(self.max_model_len, self.pages * self.page_size)

    @property
    def mixed_graph_rows(self) -> tuple[int, ...]:
        """In long steps, the exchange among data-parallel replicas waits for the host, so no graph can hold them."""
        return mixed_graph_rows(self.step_tokens, has_long_graphs=self.is_shared_node and self.parallel.dp == 1)

    @property
    def draft_tokens(self) -> int:
        return self.spec_config.tokens if self.spec_config else 0

    @property
    def max_spans(self) -> int:
        """The most spans of one step: one for each sequence, and one for each draft token or row of a block."""
        spec = self.spec_config
        return self.slots + (min(self.slots, spec.batch) * max(spec.tokens, spec.block - 1) if spec else 0)

    @property
    def saved_logits_rows(self) -> int:
        """The rows of logits that can wait for deferred sampling."""
        return self.slots * (1 + self.draft_tokens)

    @property
    def is_last_stage(self) -> bool:
        return not self.stage or self.stage.is_last

    def own_caches(self, target: ModelConfig, draft: ModelConfig | None = None) -> dict[int, CacheShape]:
        """The stores of which this rank has any layers, by their number among all stores of both models."""
        shapes = [self.stage.part(shape) if self.stage else shape for shape in target.caches.values()]
        shapes += draft.caches.values() if draft and self.is_last_stage else ()
        return {number: shape for number, shape in enumerate(shapes) if shape.layers}

    def group_of(self, shape: CacheShape) -> int:
        return [CacheSpec("full"), *(group.spec for group in self.state_groups)].index(shape.spec)

    def pages_of(self, shape: CacheShape) -> int:
        return [self.pages, *(group.pages for group in self.state_groups)][self.group_of(shape)]

    def page_layout(self, shape: CacheShape) -> PageLayout:
        rows = band_size(shape) * shape.entries_per_page(self.page_size)
        return PageLayout(self.page_size, rows, self.group_of(shape))


def choose_sizes(
    settings: NodeSettings, config: ModelConfig, parallel: ParallelConfig, draft: ModelConfig | None = None
) -> EngineSizes:
    parallel = replace(parallel, spare_experts=settings.spare_experts)
    device, rank_config = find_device(settings.device), parallel.rank_config(config)
    if (settings.max_model_len or 0) > config.max_position_embeddings:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's {config.max_position_embeddings}"
        )
    precision, step_tokens = choose_precision(settings, rank_config, device), choose_step_tokens(settings, device)
    if draft:
        precision = replace(
            precision, draft_quantization=_choose_draft_quantization(settings, draft, precision, device)
        )
        flag = "--draft-quantization" if precision.draft_quantization == "fp8" else "--quantization"
        _check_precision(precision.for_draft(draft), draft, device, flag)
    models = [rank_config, *filter(None, [draft])]
    spec_config = _choose_spec_config(settings, rank_config, draft, precision, device)
    sizes = EngineSizes(
        device=device,
        precision=precision,
        page_size=settings.page_size,
        pages=0,
        max_model_len=settings.max_model_len or config.max_position_embeddings,
        slots=settings.max_sequences,
        step_tokens=step_tokens,
        state_groups=cache_groups(models, settings.page_size, step_tokens, parallel.pp, spec_config),
        spec_config=spec_config,
        adapters=lora_capacity(settings),
        parallel=parallel,
        expert_parallel=ExpertParallelOptions.of(settings),
        is_shared_node=settings.target_itl is not None,
        stage=parallel.stage(config, draft),
    )
    if settings.cache_write_policy and not _has_host_cache(settings, device):
        raise StartupError("--cache-write-policy needs a host cache; give --host-cache-tokens or --host-cache-ratio")
    return _with_pool_sizes(sizes, settings, models, config.vocab_size)


def _choose_spec_config(
    settings: NodeSettings, target: ModelConfig, draft: ModelConfig | None, precision: Precision, device: torch.device
) -> SpecConfig | None:
    if not (draft or settings.draft_lookup):
        return None
    config = SpecConfig(
        tokens=settings.draft_tokens,
        batch=settings.draft_batch,
        proposer="model" if draft else "lookup",
        is_adaptive=not settings.draft_fixed,
        imposed_tokens=settings.draft_acceptance,
        costs=_draft_costs(target, draft, precision) if device.type == "cuda" else DraftCosts(),
    )
    if isinstance(draft, DFlashConfig):
        return replace(config, proposer="block", block=draft.block_size)
    return replace(config, proposer="chain") if isinstance(draft, DraftHeadConfig) else config


def _draft_costs(target: ModelConfig, draft: ModelConfig | None, precision: Precision) -> DraftCosts:
    """For a GPU, by the weights that a pass reads. `target` is one rank's shard, but the draft is not sharded."""

    def weights(model: ModelConfig, vocab_size: int, size: float = 1) -> float:
        """`size` is that of a weight, relative to one of the target's."""
        count = model.parameters_read(1) + vocab_size * model.hidden_size
        return count * size + model.num_hidden_layers * _LAYER_LATENCY

    read, costs = weights(target, target.vocab_size), DraftCosts()
    if experts := target.experts:
        share = experts.per_token * experts.parameters_per_expert(target.hidden_size) / read
        costs = DraftCosts(expert_share=share, expert_chance=experts.per_token / experts.count)
    if not draft:
        return costs
    gpu = torch.device("cuda")
    size = precision.for_draft(draft).projection_bytes(gpu) / precision.projection_bytes(gpu)
    one_pass = weights(draft, _lm_head_rows(draft, target), size) / read
    return costs._replace(step=one_pass) if isinstance(draft, DFlashConfig) else costs._replace(token=one_pass)


def _lm_head_rows(draft: ModelConfig, target: ModelConfig) -> int:
    """The rows of the LM head that a draft computes with on one rank. `target` is that rank's shard."""
    if not isinstance(draft, DraftHeadConfig):
        return draft.vocab_size
    return draft.draft_vocab_size if draft.has_lm_head else target.vocab_size


def choose_precision(settings: NodeSettings, config: ModelConfig, device: torch.device) -> Precision:
    """`config` is the shape of one rank's shard."""
    dtype = _choose_dtype(settings, config, device)
    precision = Precision(dtype, FP8 if settings.kv_dtype == "fp8" else dtype, _choose_quantization(settings, config))
    _check_precision(precision, config, device)
    return precision


def _choose_quantization(settings: NodeSettings, config: ModelConfig) -> QuantizationConfig | None:
    """A quantized checkpoint is computed as it is or is dequantized, but is never quantized a second time."""
    if settings.quantization != "fp8":
        return config.quantization if settings.quantization == "auto" else None
    if config.quantization and config.quantization.scheme.code_type != "fp8":
        raise StartupError(f"--quantization fp8 would quantize {config.quantization.scheme} weights again; use auto")
    return config.quantization or FP8_AT_LOAD


def _choose_draft_quantization(
    settings: NodeSettings, draft: ModelConfig, precision: Precision, device: torch.device
) -> str:
    """A head's passes are bound by reading its weights, and its rounding changes no answer, so FP8 is its default."""
    if settings.draft_quantization != "auto" or settings.quantization == "none":
        return settings.draft_quantization
    is_large_head = isinstance(draft, DraftHeadConfig) and draft.hidden_size >= _MIN_FP8_HEAD_WIDTH
    has_kernels = compute_capability_major(device) == HOPPER and precision.dtype.itemsize == 2
    return "fp8" if is_large_head and has_kernels and _is_aligned_for_fp8(draft) else "auto"


def _is_aligned_for_fp8(config: ModelConfig) -> bool:
    return not (config.hidden_size % FP8_ALIGNMENT or config.intermediate_size % FP8_ALIGNMENT)


def _check_precision(
    precision: Precision, config: ModelConfig, device: torch.device, flag: str = "--quantization"
) -> None:
    declared = precision.quantization.declared if precision.quantization else ()
    row_fp8, fp8_kv = any(each.scheme == ROW_FP8 for each in declared), precision.kv_dtype == FP8
    if fp8_kv and config.model_type == "qwen2":
        raise StartupError("--kv-dtype fp8 is not for qwen2, whose keys have a bias so large that it drowns the rest")
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        if (row_fp8 or fp8_kv) and capability < (8, 9):
            raise StartupError(f"the {name} has no FP8; use {flag} none and --kv-dtype auto")
        if row_fp8 and precision.dtype == torch.float32 and capability[0] != 9:
            raise StartupError(f"on the {name}, {flag} fp8 needs a --dtype of 16 bits")
        if row_fp8 and not _is_aligned_for_fp8(config):
            sizes = f"{config.hidden_size} and {config.intermediate_size}"
            raise StartupError(f"{flag} fp8 needs hidden and MLP sizes that are multiples of 16, not {sizes}")


def _choose_dtype(settings: NodeSettings, config: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[settings.dtype]
    if device.type == "cpu":
        return torch.float32  # 16-bit GEMMs are several times slower on most CPUs
    return torch.float16 if config.dtype == "float16" else torch.bfloat16


def choose_step_tokens(settings: NodeSettings, device: torch.device) -> int:
    return settings.step_tokens or (8192 if device.type == "cuda" else 512)


def choose_spread_steps(
    settings: NodeSettings,
    config: ModelConfig,
    device: torch.device,
    spec_config: SpecConfig | None = None,
    stage: Stage | None = None,
) -> int:
    """A decode step has no spare rows if more rows read more experts, or if draft tokens take them."""
    has_spare_rows = device.type == "cuda" and not (config.experts or spec_config or stage)
    return settings.spread_steps or (DEFAULT_SPREAD_STEPS if has_spare_rows else 1)


def cache_groups(
    models: list[ModelConfig], page_size: int, step_tokens: int, stages: int = 1, spec_config: SpecConfig | None = None
) -> tuple[CacheGroup, ...]:
    """The groups of a target and a draft model that need a state pool: windows by size, and then recurrent states."""
    specs = {shape.spec for model in models for shape in model.caches.values() if shape.kind != "full"}
    in_order = sorted(specs, key=lambda spec: spec.window or math.inf)
    policy = RetentionPolicy(
        page_size, step_tokens, steps_in_flight=STEPS_PER_STAGE * stages, speculates=spec_config is not None
    )
    return tuple(CacheGroup(spec, policy._replace(window=spec.window)) for spec in in_order)


def page_bytes(shape: CacheShape, precision: Precision, page_size: int) -> int:
    return shape.values * precision.cache_dtype(shape.kind).itemsize * shape.entries_per_page(page_size)


def pattern_bytes(shape: CacheShape, sizes: EngineSizes) -> int:
    return shape.heads * (sizes.slots + 1) * PATTERN_BYTES


def host_cache_tokens(settings: NodeSettings, pool_tokens: int) -> int:
    """The size of the host cache that the flags ask for, under a main pool of `pool_tokens`. 0 if they name none."""
    if settings.host_cache_tokens and settings.host_cache_ratio:
        raise StartupError("give --host-cache-tokens or --host-cache-ratio, not both")
    tokens = settings.host_cache_tokens or (settings.host_cache_ratio or 0) * pool_tokens
    if not tokens and (settings.disk_cache or settings.mooncake_store):
        tokens = min(_DEFAULT_HOST_TOKENS, pool_tokens)
    return math.ceil(tokens)


def has_default_host_cache(settings: NodeSettings, device: torch.device) -> bool:
    """Whether the node has a host cache that no flag has sized, which grows into the host's free memory."""
    return device.type == "cuda" and all(getattr(settings, name) is None for name in CACHE_TIER_SETTINGS)


def _has_host_cache(settings: NodeSettings, device: torch.device) -> bool:
    return host_cache_tokens(settings, pool_tokens=2**20) > 0 or has_default_host_cache(settings, device)


class HostPageLayout(NamedTuple):
    """How the pages of all cache groups fit into host pages of one size, which share the lower tiers."""

    page_bytes: int  # of a host page
    parts: tuple[int, ...]  # by cache group: the host pages that one of its pages takes

    @classmethod
    def of(cls, page_bytes: list[int]) -> "HostPageLayout":
        """`page_bytes` are by group. Without layers of full attention, a main page is a small placeholder."""
        size = page_bytes[0] or -(-max(page_bytes) // (4 * _PARTS_WITHOUT_MAIN)) * 4
        return cls(size, tuple(max(1, -(-each // size)) for each in page_bytes))


def layers_per_band(layers: int) -> int:
    """The most layers that divide `layers` evenly into at least `_MIN_BANDS` bands, or else 1."""
    return max(size for size in range(1, max(1, layers // _MIN_BANDS) + 1) if layers % size == 0)


def band_size(shape: CacheShape) -> int:
    """The layers in each band of a store. A stage keeps the model's bands, or has a single one if it would cut any."""
    size = layers_per_band(len(shape.whole_layers or shape.layers))
    return len(shape.layers) if shape.first_layer % size or len(shape.layers) % size else size


def padded_expert_size(size: int, group_size: int | None) -> int:
    """An expert's width or hidden size on a GPU.

    A weight in small groups is slow in narrow tiles, so it is padded to whole wide ones if that adds at most a sixth.
    """
    if group_size and group_size < _WIDE_TILE and -size % _WIDE_TILE <= size // 6:
        return size + -size % _WIDE_TILE
    return size + -size % EXPERT_ALIGNMENT


def _with_pool_sizes(
    sizes: EngineSizes, settings: NodeSettings, models: list[ModelConfig], vocab_size: int
) -> EngineSizes:
    """Sizes the pool of each cache group, from the memory that the weights and the steps leave."""
    device, on_gpu = sizes.device, sizes.device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else host.free_memory()
    budget = int(free * MEMORY_SHARE if settings.memory is None else min(free, settings.memory * GIB))
    weights, working = _weight_bytes(sizes, models), _working_bytes(sizes, settings, models, vocab_size)
    left = budget - weights - working

    bytes_by_spec = _page_bytes_by_spec(sizes, models)
    per_page, typical = bytes_by_spec[CacheSpec("full")], _typical_pages(sizes)
    sequence_bytes = typical * per_page + sum(
        group.retention.quota(typical, is_prompt=False) * bytes_by_spec[group.spec] for group in sizes.state_groups
    )

    def state_groups(pages: int) -> tuple[CacheGroup, ...]:
        states = left // sequence_bytes
        if settings.kv_tokens and (per_state := bytes_by_spec[CacheSpec("recurrent")]):
            windows = (group for group in sizes.state_groups if group.retention.window)
            others = sum(_state_pages(sizes, group, pages, 0) * bytes_by_spec[group.spec] for group in windows)
            states = (left - pages * per_page - others) // per_state
        return tuple(
            group._replace(pages=settings.tail_pages or _state_pages(sizes, group, pages, states))
            for group in sizes.state_groups
        )

    def cache_bytes(pages: int) -> int:
        return pages * per_page + sum(group.pages * bytes_by_spec[group.spec] for group in state_groups(pages))

    useful = sizes.slots * -(-sizes.max_model_len // sizes.page_size)
    fitting = bisect_right(range(left // per_page + 1 if per_page else useful + 1), left, key=cache_bytes) - 1
    kv_tokens = settings.kv_tokens or (max(fitting, 2) * sizes.page_size if on_gpu else _CPU_KV_TOKENS)
    if (pages := kv_tokens // sizes.page_size) == 0:
        raise StartupError(f"--kv-tokens {kv_tokens} is less than one page of {sizes.page_size}")
    if cache_bytes(pages) > left:
        most = max((group.pages for group in state_groups(pages)), default=0)
        state_flag = f" with --tail-pages {most}" if most else ""
        mtp_hint = "; --draft-mtp none on all nodes leaves out the MTP layer" * isinstance(models[-1], MTPConfig)
        raise StartupError(
            f"too little memory on {device}: {budget / GIB:.1f} GiB are available to this rank, but the weights take "
            f"{weights / GIB:.1f}{' with --max-loras' * bool(sizes.adapters)}, "
            f"working memory {working / GIB:.1f} and the cache {cache_bytes(pages) / GIB:.1f}, "
            f"for --kv-tokens {kv_tokens}{state_flag}{mtp_hint}"
        )
    fewest = max((_min_state_pages(sizes, group, pages) for group in sizes.state_groups), default=0)
    if (settings.tail_pages or math.inf) < fewest:
        raise StartupError(f"--tail-pages must be at least {fewest}, for one prompt in steps of {sizes.step_tokens}")
    return replace(sizes, pages=pages, state_groups=state_groups(pages))


def _page_bytes_by_spec(sizes: EngineSizes, models: list[ModelConfig]) -> Counter[CacheSpec]:
    by_spec = Counter[CacheSpec]()
    for shape in sizes.own_caches(*models).values():
        by_spec[shape.spec] += page_bytes(shape, sizes.precision, sizes.page_size)
    return by_spec


def _weight_bytes(sizes: EngineSizes, models: list[ModelConfig]) -> int:
    """The weights of the target model's shard, which comes first, with its adapters and encoder, and of any draft."""
    target = models[0]
    values = sizes.adapters.values(target) if sizes.adapters else 0
    values = math.ceil(values / sizes.parallel.pp)
    values += target.media_encoder.parameters if target.media_encoder else 0
    model_bytes = _model_bytes(target, sizes.precision, sizes.device)
    if stage := sizes.stage:
        model_bytes = _stage_bytes(target, stage, model_bytes, sizes.precision.dtype.itemsize)
    for draft in models[1:] if sizes.is_last_stage else ():
        model_bytes += _model_bytes(draft, sizes.precision.for_draft(draft), sizes.device)
        if isinstance(draft, DraftHeadConfig) and sizes.precision.has_fp8_lm_head(draft, target):
            in_fp8 = FP8.itemsize if sizes.device.type == "cuda" else sizes.precision.dtype.itemsize
            replaced = sizes.precision.dtype.itemsize * draft.has_lm_head
            model_bytes += _lm_head_rows(draft, target) * draft.hidden_size * (in_fp8 - replaced)
    return model_bytes + values * sizes.precision.dtype.itemsize


def _stage_bytes(config: ModelConfig, stage: Stage, whole_bytes: int, itemsize: int) -> int:
    """A pipeline stage's part of a model's weights. Embeddings and the LM head have `itemsize` bytes for a value."""
    vocab, has_own_head = config.vocab_size * config.hidden_size, not config.tie_word_embeddings
    all_tables = vocab * (1 + has_own_head) + config.table_parameters(range(stage.model_layers))
    own_tables = vocab * (stage.has_embedding + (has_own_head and stage.is_last)) + config.table_parameters(
        stage.layers
    )
    return int((whole_bytes - all_tables * itemsize) * stage.parameter_share(config)) + own_tables * itemsize


def _model_bytes(config: ModelConfig, precision: Precision, device: torch.device) -> int:
    """A model's weights, with the padding that a GPU gives its experts."""
    padding = 0.0
    if (experts := config.experts) and device.type == "cuda":
        scheme, shape = precision.scheme, (experts.width, config.hidden_size)
        padded = math.prod(padded_expert_size(size, scheme.group_size if scheme else None) for size in shape)
        matrices = 3 * len(experts.layers) * (experts.count + experts.shared_experts)
        each = scheme.bytes_per_weight if scheme else precision.dtype.itemsize
        padding = matrices * (padded - math.prod(shape)) * each
    return precision.weight_bytes(config, device) + int(padding)


def _parameter_counts(config: ModelConfig) -> tuple[int, int]:
    """The parameters that may be quantized, and the others.

    On the `transformers` backend only the model's code knows them, and that is slow to import.
    """
    if not isinstance(config, TransformersBackendConfig):
        return config.layer_parameters, config.parameters - config.layer_parameters
    from kvrelay.engine.transformers_backend.modeling import parameters_on_one_rank

    return parameters_on_one_rank(config)


def _working_bytes(sizes: EngineSizes, settings: NodeSettings, models: list[ModelConfig], vocab_size: int) -> int:
    """All memory but the weights and the pools: activations, logits, buffers and CUDA's own."""
    # A draft model is not sharded, so its activations may be larger than those of the target's shard.
    peak = max(model.peak_activation_values for model in models)
    values = 2 * sizes.step_tokens * peak  # twice, as the allocator keeps blocks of every size that it has seen
    step_logit_rows = 2 * len(models) * sizes.max_spans  # before and after the all-gather
    values += (step_logit_rows + sizes.saved_logits_rows + _LOGPROB_ROWS) * vocab_size
    if stage := sizes.stage:  # activations: as received, as computed, and in two sends
        values += 4 * sizes.step_tokens * (models[0].residual_size + len(stage.tapped_layers) * models[0].hidden_size)
    if encoder := models[0].media_encoder:
        values += encoder.working_values(sizes.step_tokens)
    if sizes.precision.scheme not in (None, ROW_FP8):  # a GPU dequantizes one dense matrix for a large step
        values += 2 * max(model.hidden_size * max(2 * model.intermediate_size, model.qkv_size) for model in models)
    working = (values + _exchange_values(sizes, models[0])) * sizes.precision.dtype.itemsize
    working += int(_CUDA_OVERHEAD) if sizes.device.type == "cuda" else 0
    if _has_host_cache(settings, sizes.device):
        working += 3 * max(STAGING_BYTES, *_page_bytes_by_spec(sizes, models).values())
    return working + sum(pattern_bytes(shape, sizes) for model in models for shape in model.caches.values())


def _exchange_values(sizes: EngineSizes, config: ModelConfig) -> int:
    """What expert parallelism adds, if every replica sends this rank all tokens of a full step."""
    if sizes.parallel.dp == 1 or not (experts := config.experts):
        return 0
    hidden, received = config.hidden_size, sizes.parallel.dp * sizes.step_tokens
    sent = min(sizes.parallel.dp, experts.per_token) * sizes.step_tokens
    chunk = min(received, EXPERT_CHUNK_ROWS) * (experts.peak_activation_values(hidden) + hidden)  # with its sums
    moving = 2 * experts.count * 3 * hidden * experts.width * bool(sizes.expert_parallel.rebalance_steps)
    return 2 * (received + sent) * hidden + chunk + moving


def _typical_pages(sizes: EngineSizes) -> int:
    return -(-min(_TYPICAL_TOKENS, sizes.max_model_len) // sizes.page_size)


def _state_pages(sizes: EngineSizes, group: CacheGroup, pages: int, fitting_states: int) -> int:
    """The default size of a state pool, beside a main pool of `pages`."""
    fewest = _min_state_pages(sizes, group, pages)
    if not group.retention.window:
        useful = _STATES_PER_SLOT * sizes.slots + 2 * (sizes.max_spans - sizes.slots)  # and two steps' drafts
        return max(fewest, min(pages, useful if sizes.device.type == "cuda" else _CPU_STATES, fitting_states))
    typical = _typical_pages(sizes)
    wanted = fewest + max(sizes.slots, pages // typical) * group.retention.quota(typical, is_prompt=False)
    return max(fewest, min(wanted, int(pages * _WINDOW_SHARE)))


def _min_state_pages(sizes: EngineSizes, group: CacheGroup, pages: int) -> int:
    return group.retention.quota(min(pages, -(-sizes.max_model_len // sizes.page_size)), is_prompt=True)
