"""DeepSeek-V2 and V3: multi-head latent attention (MLA), a few dense layers, and then MoE layers.

DeepSeek-V3.2 and GLM-5 add an indexer, which makes attention sparse. Mistral 4 scales queries by their position.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.checkpoint.families.deepseek import MLAConfig
from kvrelay.checkpoint.families.deepseek_sparse import SparseMLAConfig
from kvrelay.checkpoint.families.mistral3 import Mistral4Config
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, decoder_without_mtp, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.indexer import Indexer
from kvrelay.engine.layers.kv_bounds import NormWeight, norm_bound, projection_bound, register_kv_scales, rope_growth
from kvrelay.engine.layers.mla import MLABackend, MLAShape, TorchMLA
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.query_scaling import query_scaler
from kvrelay.engine.layers.sparse_mla import IndexerShape, TorchSparseMLA
from kvrelay.engine.quantization import FP8, Matrix
from kvrelay.engine.weights.loader import ShardSpec
from kvrelay.protocol.errors import StartupError

_LATENT_EPS = 1e-6  # of the latents' norms, whatever `rms_norm_eps` is


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, MLAConfig)
    return decoder_without_mtp(factory, partial(decoder_layer, factory, config))


def decoder_layer(factory: LayerFactory, config: MLAConfig, number: int, name: str) -> DecoderLayer:
    norm = factory.norm(f"{name}.input_layernorm")
    backend, indexer = factory.metadata_builder(MLABackend, partial(_make_backend, factory, config)), None
    if isinstance(config, SparseMLAConfig) and number in config.indexer_layers:
        norm, indexer = norm._replace(fp8_output=False), Indexer(factory, config, f"{name}.self_attn.indexer", backend)
    mixer = MLAAttention(factory, config, f"{name}.self_attn", NormWeight.of_input(name, norm), backend, indexer)
    return DecoderLayer(norm, mixer, *normed_mlp(factory, name, number))


class MLAAttention:
    """An MLA block. The heads are split over ranks, and every rank computes the whole latent.

    With a sparse backend, a layer that has no indexer attends to the tokens that the last indexer has selected.
    """

    def __init__(
        self,
        factory: LayerFactory,
        config: MLAConfig,
        name: str,
        input_norm: NormWeight,
        backend: MLABackend,
        indexer: Indexer | None,
    ) -> None:
        weights, ops, heads = factory.weights, factory.ops, config.num_attention_heads
        rank, query_rank = config.kv_lora_rank, config.q_lora_rank
        queries, values = factory.sharded_dim(heads * config.head_dim), factory.sharded_dim(heads * config.v_head_dim)
        self._ops, self._latent_size, self._attention, self._indexer = ops, config.latent_size, backend, indexer
        self._query_scaler = query_scaler(factory, config.query_scaling) if isinstance(config, Mistral4Config) else None
        self._query_size = query_rank or len(queries[1])
        # Not row-parallel, but it has few outputs, so it needs that op's split-K GEMM.
        self._down = ops.row_parallel_linear(_load_down_projection(factory, config, name, indexer))
        self._norm = RMSNorm(weights.load(f"{name}.kv_a_layernorm.weight", (rank,)), _LATENT_EPS)
        self._kv_scales = None
        if factory.sizes.precision.kv_dtype == FP8:
            # Calibrated scales are not read, as they may be those of the expanded keys and values.
            down, growth = f"{name}.kv_a_proj_with_mqa", rope_growth(config.rope)
            keys = projection_bound(weights.registry, down, input_norm, heads=1, growth=growth, first_row=rank)
            latents = norm_bound(NormWeight(f"{name}.kv_a_layernorm", self._norm.weight), heads=1)
            self._kv_scales = register_kv_scales(weights, name, total_heads=1, heads=range(1), bounds=(keys, latents))
        self._q_up = None
        self._fusable_q_up: Projection | None = None  # `q_b_proj`, if the backend may fuse it into attention
        if query_rank:
            up = ShardSpec(f"{name}.q_b_proj.weight", (queries[0], query_rank), (queries[1],))
            is_fp8 = weights.takes_fp8(weights.scheme_of(up))
            if is_fp8 and factory.has_kernels and query_rank % 16:
                raise StartupError(f"--quantization fp8 needs a q_lora_rank that is a multiple of 16, not {query_rank}")
            fp8_output = is_fp8 and (not indexer or indexer.takes_fp8)
            norm = RMSNorm(weights.load(f"{name}.q_a_layernorm.weight", (query_rank,)), _LATENT_EPS, fp8_output)
            projection = weights.load_projection([up])
            self._q_up = norm, ops.linear(projection)
            self._fusable_q_up = None if self._query_scaler else projection
        # Always dequantized: the weight is also used transposed, and scales along rows suit only one direction.
        size, local = factory.sharded_dim(heads * (config.qk_nope_head_dim + config.v_head_dim))
        kv_b_weight = weights.load(f"{name}.kv_b_proj.weight", (size, rank), local)
        self._kv_b_weight = kv_b_weight.view(self._attention.shape.heads, -1, rank)
        self.output = factory.row_parallel(f"{name}.o_proj", config.attention_bias, values)

    def store(self, x: Matrix, batch: ForwardBatch, cache: Tensor, slots: Tensor) -> None:
        """Only writes the rows' latents, to these slots."""
        self._attention.bind_slots(slots)
        self._store(x, batch, cache, with_queries=False)

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        fused_attend = self._fusable_q_up and self._attention.fused_attend(self._fusable_q_up, len(batch.positions))
        queries, query_latents = self._store(x, batch, cache, with_queries=not fused_attend)
        cache, index_cache = cache[0].tensor_split([self._latent_size], dim=1)
        on_stored()
        if self._indexer:
            self._indexer.select(x, query_latents, batch.positions, index_cache)
        if fused_attend:
            return fused_attend(query_latents, batch.positions, self._kv_b_weight, cache, self._kv_scales).flatten(1)
        if self._query_scaler:
            self._query_scaler.scale(queries)
        return self._attention.attend(queries, self._kv_b_weight, cache, self._kv_scales).flatten(1)

    def _store(self, x: Matrix, batch: ForwardBatch, cache: Tensor, with_queries: bool) -> tuple[Tensor, Matrix]:
        """Returns the rotated queries, which have no heads unless `with_queries`, and what they are projected from."""
        query_latents = x
        edges = [self._query_size, self._query_size + self._latent_size]
        queries, latents, index_keys = self._down(x, None).tensor_split(edges, dim=2)
        cache, index_cache = cache[0].tensor_split([self._latent_size], dim=1)
        if self._q_up:
            norm, up = self._q_up
            query_latents = self._ops.add_rms_norm(queries[1:], queries[0], norm)
            queries = up(query_latents)[None] if with_queries else queries[:, :, :0]
        queries = self._attention.store(queries, latents, self._norm, batch.positions, cache, self._kv_scales)
        if self._indexer:
            self._indexer.store(index_keys, batch.positions, index_cache)
        return queries, query_latents


def _load_down_projection(factory: LayerFactory, config: MLAConfig, name: str, indexer: Indexer | None) -> Projection:
    """The fused down projection. Its outputs are the queries or their latent, the KV latent, and any index key."""
    weights, query_rank, size = factory.weights, config.q_lora_rank, config.latent_size
    queries = factory.sharded_dim(config.num_attention_heads * config.head_dim)
    first = ("q_a_proj", query_rank, range(query_rank)) if query_rank else ("q_proj", *queries)
    both = first, ("kv_a_proj_with_mqa", size, range(size))
    matrices = [ShardSpec(f"{name}.{part}.weight", (n, config.hidden_size), (local,)) for part, n, local in both]
    index_keys = [indexer.key_projection] if indexer else []
    if not config.attention_bias:
        return weights.load_projection(matrices + index_keys)
    zeros = partial(torch.zeros, dtype=weights.dtype, device=weights.device)
    bias = ShardSpec(f"{name}.q_a_proj.bias", (query_rank,)) if query_rank else zeros(len(first[2]))
    biases = bias, ShardSpec(f"{name}.kv_a_proj_with_mqa.bias", (size,)), *(zeros(key.shape[0]) for key in index_keys)
    return weights.load_projection(matrices + index_keys, biases)


def _make_backend(factory: LayerFactory, config: MLAConfig) -> MLABackend:
    shape = MLAShape(
        heads=config.sharded(factory.tp_group.shard).num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        v_dim=config.v_head_dim,
        interleaved=config.rope_interleave,
        scale=config.score_scale,
        page_layout=factory.page_layout("full"),
    )
    cos_sin_cache = factory.cos_sin_cache(config.rope, shape.rope_dim)
    if isinstance(config, SparseMLAConfig):
        return _make_sparse_backend(factory, config, shape, cos_sin_cache)
    if not factory.has_kernels:
        return TorchMLA(shape, cos_sin_cache)
    from kvrelay.engine.kernels.mla.backend import TritonMLA  # Triton is slow to import

    return TritonMLA(shape, cos_sin_cache, factory.sizes)


def _make_sparse_backend(
    factory: LayerFactory, config: SparseMLAConfig, shape: MLAShape, cos_sin_cache: Tensor
) -> MLABackend:
    indexer = IndexerShape(
        heads=config.index_n_heads,
        head_dim=config.index_head_dim,
        rope_dim=config.qk_rope_head_dim,
        interleaved=config.is_indexer_interleaved,
        top_k=config.index_topk,
    )
    if not factory.has_kernels:
        return TorchSparseMLA(shape, cos_sin_cache, indexer)
    from kvrelay.engine.kernels.mla.sparse import TritonSparseMLA

    return TritonSparseMLA(shape, cos_sin_cache, indexer, factory.sizes)
