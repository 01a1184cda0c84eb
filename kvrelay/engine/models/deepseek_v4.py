"""DeepSeek-V4: attention to a window and a compressed cache, and experts, on several residual streams.

`layers/compressed_attention.py` describes the attention, and `layers/hyper_connection.py` the streams.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.deepseek_v4 import Compression, DeepseekV4Config
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.compressed_attention import (
    CompressedAttentionBackend,
    CompressedAttentionShape,
    CompressedCacheShape,
    Compressor,
    TorchCompressedAttention,
)
from kvrelay.engine.layers.decoder import Decoder
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.hyper_connection import HyperConnection, Residual, load_hyper_connection, read_streams
from kvrelay.engine.layers.linear import silu_and_mul
from kvrelay.engine.layers.moe import ExpertOptions, MoEGate, clamp_gate_up
from kvrelay.engine.layers.moe_block import DEFAULT_MOE_NAMES, load_router, routed_experts
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import Matrix
from kvrelay.engine.weights.loader import ShardSpec
from kvrelay.engine.weights.sources import EXPERT_ID_TABLE
from kvrelay.protocol.errors import StartupError


class Layer(NamedTuple):
    before_attention: HyperConnection
    attention: "Attention"
    before_experts: HyperConnection
    experts: "Experts"


class DeepseekV4(Decoder):
    def __init__(self, factory: LayerFactory, config: DeepseekV4Config) -> None:
        self._layers = [_layer(factory, config, number) for number in factory.stage.layers]
        super().__init__(factory, layers=[])
        self._before_head = load_hyper_connection(factory, "model.hc_head.hc_", self.norm, has_block=False)
        self._read_streams = read_streams
        if factory.has_kernels:
            from kvrelay.engine.kernels import hyper_connection as kernels

            self._read_streams = kernels.read_streams

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        by_number = {number: cache[0] for number, cache in zip(self.cache_numbers, caches, strict=True)}
        residual = Residual(self.first_streams(tokens, batch))
        for layer in self._layers:
            x, residual = self._read_streams(residual, layer.before_attention)
            residual = residual._replace(partials=layer.attention.forward(x, by_number, on_stored))
            x, residual = self._read_streams(residual, layer.before_experts)
            residual = residual._replace(partials=layer.experts.forward(x, tokens))
        states, residual = self._read_streams(residual, self._before_head)
        return self.output_of_streams(states, residual.streams, batch)


def build(factory: LayerFactory) -> DeepseekV4:
    assert isinstance(factory.config, DeepseekV4Config)
    factory.weights.registry.ignored_patterns.append(r"mtp\..*")
    return DeepseekV4(factory, factory.config)


def _layer(factory: LayerFactory, config: DeepseekV4Config, number: int) -> Layer:
    name = f"model.layers.{number}"
    return Layer(
        load_hyper_connection(factory, f"{name}.attn_hc.", factory.norm(f"{name}.input_layernorm")),
        Attention(factory, config, f"{name}.self_attn", number),
        load_hyper_connection(factory, f"{name}.ffn_hc.", factory.norm(f"{name}.post_attention_layernorm")),
        Experts(factory, config, name, number),
    )


class Attention:
    """The query heads are split over the ranks. Every rank computes all that is cached, and any indexer."""

    def __init__(self, factory: LayerFactory, config: DeepseekV4Config, name: str, number: int) -> None:
        weights, ops, compression = factory.weights, factory.ops, config.compressions[number]
        heads, dim, rank = config.num_attention_heads, config.head_dim, config.q_lora_rank
        self._ops, self._numbers = ops, config.store_layers(number)
        self._backend = backend = factory.metadata_builder(
            (CompressedAttentionBackend, compression), partial(_make_backend, factory, config, compression)
        )
        down = {"q_a_proj": rank, "kv_proj": dim}
        specs = [ShardSpec(f"{name}.{part}.weight", (size, config.hidden_size)) for part, size in down.items()]
        # Not row-parallel, but it has few outputs, so it needs that op's split-K GEMM.
        self._down = ops.row_parallel_linear(weights.load_projection(specs))
        self._query_norm, self._kv_norm = (
            _norm(factory, f"{name}.q_a_norm", rank),
            _norm(factory, f"{name}.kv_norm", dim),
        )
        size, local = factory.sharded_dim(heads * dim)
        self._queries = ops.linear(
            weights.load_projection([ShardSpec(f"{name}.q_b_proj.weight", (size, rank), (local,))])
        )
        self._sinks = replace(weights, dtype=torch.float32).load(
            f"{name}.sinks", (heads,), factory.sharded_dim(heads)[1]
        )
        self._compressed = compression and CompressedCache(factory, config, f"{name}.compressor", compression, backend)
        self._output = GroupedOutput(factory, config, name)

    def forward(self, x: Tensor, caches: dict[int, Tensor], on_stored: Callable[[int], None]) -> Tensor:
        backend, (window, entries, pending) = self._backend, self._numbers
        latents, vectors = self._down(x, None).tensor_split([len(self._query_norm.weight)], dim=2)
        backend.store(vectors, self._kv_norm, caches[window])
        on_stored(window)
        query_latents = self._ops.add_rms_norm(latents[:0], latents.sum(0), self._query_norm)
        if self._compressed:
            self._compressed.store(x, caches[pending], caches[entries])
            on_stored(pending)
            on_stored(entries)
            if backend.needs_selection:
                self._compressed.select(x, query_latents, caches[entries])
        queries = self._queries(query_latents).unflatten(1, (backend.shape.heads, -1))
        backend.rotate(queries, self._query_norm.eps)
        compressed = caches[entries][:, : backend.shape.head_dim] if self._compressed else None
        return self._output.forward(backend.attend(queries, caches[window], compressed, self._sinks))


class CompressedCache:
    """A layer's compressor and, in CSA, its indexer, whose keys come from a second compressor.

    Their projections are never quantized, as in DeepSeek's checkpoints.
    """

    def __init__(
        self,
        factory: LayerFactory,
        config: DeepseekV4Config,
        name: str,
        compression: Compression,
        backend: CompressedAttentionBackend,
    ) -> None:
        weights, hidden, groups = factory.weights, config.hidden_size, compression.pooled_groups
        sizes = {name: config.head_dim} | ({f"{name}.indexer": config.index_head_dim} if compression.is_sparse else {})
        self._backend, self._sizes, self._compressors, specs = backend, list(sizes.values()), [], []
        for each, size in sizes.items():
            specs += [ShardSpec(f"{each}.{part}_proj.weight", (groups * size, hidden)) for part in ("kv", "gate")]
            bias = replace(weights, dtype=torch.float32).load(
                f"{each}.position_bias", (compression.ratio, groups * size)
            )
            self._compressors.append(Compressor(bias, _norm(factory, f"{each}.kv_norm", size)))
        self._pending_sizes = [2 * groups * size for size in self._sizes]
        self._project = factory.ops.linear(Projection(weights.load_fused(specs)))
        if compression.is_sparse:
            heads, dim = config.index_n_heads, config.index_head_dim
            queries = ShardSpec(f"{name}.indexer.q_b_proj.weight", (heads * dim, config.q_lora_rank))
            self._index_queries = factory.ops.linear(weights.load_projection([queries]))
            self._head_weights = weights.load(f"{name}.indexer.scorer.weights_proj.weight", (heads, hidden))

    def store(self, x: Tensor, pending: Tensor, entries: Tensor) -> None:
        self._backend.store_pending(self._project(x), pending)
        parts = pending.split(self._pending_sizes, dim=1), entries.split(self._sizes, dim=1)
        for compressor, own_pending, own_entries in zip(self._compressors, *parts, strict=True):
            self._backend.compress(compressor, own_pending, own_entries)

    def select(self, x: Tensor, query_latents: Matrix, entries: Tensor) -> None:
        queries = self._index_queries(query_latents).unflatten(1, (len(self._head_weights), -1))
        self._backend.rotate(queries)
        self._backend.select(queries, functional.linear(x, self._head_weights), entries[:, self._sizes[0] :])


class GroupedOutput:
    """The output projection: a small one for each group of heads, and one from all their results to the hidden size.

    Both are linear, so ranks that share a group each project their own heads, and the all-reduce adds those up.
    """

    def __init__(self, factory: LayerFactory, config: DeepseekV4Config, name: str) -> None:
        groups, rank = factory.tp_group.shard.kv_heads(config.o_groups), config.o_lora_rank
        size, local = factory.sharded_dim(config.num_attention_heads * config.head_dim)
        shape = outputs, inputs = config.o_groups * rank, size // config.o_groups
        columns = range(inputs)[local.start % inputs :][: len(local)]
        specs = (
            ShardSpec(f"{name}.o_a_proj.weight", shape, (range(n * rank, (n + 1) * rank), columns)) for n in groups
        )
        self._groups = [factory.ops.row_parallel_linear(factory.weights.load_projection([spec])) for spec in specs]
        self._last = factory.row_parallel(
            f"{name}.o_b_proj", False, (outputs, range(groups.start * rank, groups.stop * rank))
        )

    def forward(self, by_group: Tensor) -> Tensor:
        partials = [project(heads, None) for project, heads in zip(self._groups, by_group, strict=True)]
        return self._last(torch.cat(partials, dim=2).sum(0), None)


class Experts:
    """The routed experts, and the shared one as a dense MLP, since DeepSeek's checkpoints have it in another format."""

    def __init__(self, factory: LayerFactory, config: DeepseekV4Config, layer: str, number: int) -> None:
        assert config.experts
        weights, hidden, gate = factory.weights, config.hidden_size, f"{layer}.{DEFAULT_MOE_NAMES.router}"
        self._expert_ids, self._activate = None, _limited_swiglu(factory, config.swiglu_limit)
        if number in config.hash_layers:
            shape = config.vocab_size, config.experts.per_token
            self._expert_ids = replace(weights, dtype=torch.float32).load(gate + EXPERT_ID_TABLE, shape)
            router = MoEGate(weights.load(f"{gate}.weight", (config.experts.count, hidden)), bias=None)
        else:
            router = load_router(factory, layer, DEFAULT_MOE_NAMES)
        self._routed = routed_experts(
            factory, layer, number, DEFAULT_MOE_NAMES, router, ExpertOptions(limit=config.swiglu_limit)
        )
        shared, inner = f"{layer}.mlp.shared_experts", factory.sharded_dim(config.intermediate_size)
        self._gate_up = factory.column_parallel(shared, False, gate_proj=inner, up_proj=inner)
        down = ShardSpec(f"{shared}.down_proj.weight", (hidden, inner[0]), (range(hidden), inner[1]))
        self._down, self._tp_group = factory.ops.row_parallel_linear(weights.load_projection([down])), factory.tp_group

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        given_ids = None if self._expert_ids is None else self._expert_ids.index_select(0, tokens)
        partials = self._routed(x, None, given_ids=given_ids)
        shared = self._down(self._activate(self._gate_up(x)), partials[0])
        return self._tp_group.reduce_partials(torch.cat([partials, shared]) if len(shared) else partials)


def _limited_swiglu(factory: LayerFactory, limit: float) -> Callable[[Tensor], Matrix]:
    if not factory.has_kernels:
        return lambda gate_up: silu_and_mul(clamp_gate_up(gate_up, limit))
    from kvrelay.engine.kernels.elementwise import act_and_mul

    return partial(act_and_mul, interleave=None, fp8_output=False, activation="silu", limit=limit)


def _norm(factory: LayerFactory, name: str, size: int) -> RMSNorm:
    return RMSNorm(factory.weights.load(f"{name}.weight", (size,)), factory.config.rms_norm_eps)


def _make_backend(
    factory: LayerFactory, config: DeepseekV4Config, compression: Compression | None
) -> CompressedAttentionBackend:
    sizes, local, compressed = factory.sizes, config.sharded(factory.tp_group.shard), None
    if compression:
        if compression.is_sparse and sizes.page_size % compression.ratio:
            raise StartupError(f"--page-size must be a multiple of the sparse layers' compression, {compression.ratio}")
        compressed = CompressedCacheShape(
            compression,
            entry_layout=factory.page_layout(compression.entry_store),
            pending_layout=factory.page_layout(compression.pending_store),
            index_heads=config.index_n_heads,
            index_head_dim=config.index_head_dim,
            top_k=config.index_topk,
        )
    shape = CompressedAttentionShape(
        heads=local.num_attention_heads,
        head_dim=config.head_dim,
        output_groups=local.o_groups,
        window=config.window,
        window_layout=factory.page_layout("window"),
        compressed=compressed,
    )
    cos_sin_cache = factory.cos_sin_cache(config.rope if compression else config.window_rope, config.qk_rope_head_dim)
    if not factory.has_kernels:
        return TorchCompressedAttention(shape, cos_sin_cache)
    from kvrelay.engine.kernels.compressed_attention.backend import TritonCompressedAttention

    return TritonCompressedAttention(shape, cos_sin_cache, sizes)
