"""Gemma 4: local and global layers with heads of different sizes, and a learned scalar on each layer's output.

The small models have per-layer embeddings, and last layers that read the KV of earlier ones. The 26B has experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.gemma4 import Gemma4Config
from kvrelay.engine.batch import ForwardBatch, GraphSize, HostBatch, MetadataBuilder, StepMetadata, TableCapacity
from kvrelay.engine.layers.attention import QKVLayout
from kvrelay.engine.layers.decoder import DecoderLayer, SelfAttention, dense_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.moe import ExpertOptions, MoEGate
from kvrelay.engine.layers.moe_block import MoEWeightNames, routed_experts
from kvrelay.engine.layers.norm import QKNorm, RMSNorm, rms_norm
from kvrelay.engine.models.gemma import Gemma, refuse_float16, without_residual
from kvrelay.engine.quantization import Matrix, values_of
from kvrelay.engine.weights.loader import ShardSpec

_EXPERT_NAMES = MoEWeightNames(
    router="router.proj",
    routed=tuple(f"experts.{{}}.{each}_proj" for each in ("gate", "up", "down")),
    block="",
    gate="router.proj",
)


class PerLayerEmbeddings(MetadataBuilder):
    """A small input for each layer and token: the token's own embedding, mixed with a projection of the main one."""

    is_movable = True

    def __init__(self, factory: LayerFactory, config: Gemma4Config) -> None:
        weights, self._tp_group, self._config = factory.weights, factory.tp_group, config
        size, vocab = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
        width, local_vocab = config.num_hidden_layers * size, factory.tp_group.shard.part(vocab)
        self._table = weights.load("model.embed_tokens_per_layer.weight", (vocab, width), local_vocab)
        projection = ShardSpec("model.per_layer_model_projection.weight", (width, config.hidden_size))
        self._project = factory.ops.linear(Projection(weights.load_fused([projection])))
        self._norm_weight = weights.load("model.per_layer_projection_norm.weight", (size,))

    def compute(self, tokens: Tensor, embedded: Tensor, batch: ForwardBatch) -> None:
        config, size = self._config, self._config.hidden_size_per_layer_input
        if batch.media and config.image_encoder:
            tokens = tokens.index_fill(0, batch.media.rows, config.image_encoder.pad_token_id)
        own = self._tp_group.embed(tokens, self._table, config.vocab_size_per_layer_input)
        projected = self._project(embedded).mul_(config.hidden_size**-0.5).unflatten(1, (-1, size))
        normed = rms_norm(projected, self._norm_weight, config.rms_norm_eps)
        self._inputs, self._last_rows = (
            normed.add_(own.view_as(normed), alpha=size**0.5).mul_(0.5**0.5),
            batch.last_rows,
        )

    def keep_last_rows(self) -> None:
        self._inputs = self._inputs[self._last_rows]

    def of_layer(self, number: int) -> Tensor:
        return self._inputs[:, number]


class LastRows(MetadataBuilder):
    """Converts between all rows of a step and the last row of each span, once only those are computed."""

    is_movable = True

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"row_spans": size.rows}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        return StepMetadata({"row_spans": host_batch.row_spans})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._row_spans, self._are_kept = tables["row_spans"], False

    def keep_last_rows(self) -> None:
        self._are_kept = True

    def spread(self, x: Tensor) -> Tensor:
        """Gives every row the values of its span's last."""
        return x.index_select(0, self._row_spans) if self._are_kept else x

    def select(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return x.index_select(0, batch.last_rows) if self._are_kept and batch.last_rows is not None else x


class SharedKVAttention(SelfAttention):
    """Attention to an earlier layer's KV. Such a layer is needed only for last rows, but the kernels take all rows."""

    last_rows: LastRows

    def project(self, x: Matrix, batch: ForwardBatch) -> Tensor:
        return self.last_rows.spread(super().project(x, batch))

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        return self.last_rows.select(super().forward(x, batch, cache, on_stored), batch)


class Gemma4(Gemma):
    def __init__(self, factory: LayerFactory, config: Gemma4Config) -> None:
        self._per_layer = None
        if config.hidden_size_per_layer_input:
            self._per_layer = factory.metadata_builder(PerLayerEmbeddings, lambda: PerLayerEmbeddings(factory, config))
        layers, attentions, self._kv_layers = [], dict[int, SelfAttention](), []
        norm = factory.norm(f"model.layers.{factory.stage.layers[0]}.input_layernorm")
        for number in factory.stage.layers:
            name, after = f"model.layers.{number}", f"model.layers.{number + 1}.input_layernorm"
            attentions[number] = attention = _attention(factory, config, number, norm)
            self._kv_layers.append(min(number, config.caches[config.store_of(number)].layers[-1]))
            attention.kv_scales = attentions[self._kv_layers[-1]].kv_scales
            mlp_norm = _norm(factory, f"{name}.pre_feedforward_layernorm", f"{name}.post_attention_layernorm")
            mlp, post_norm = _feed_forward(factory, config, number, self._per_layer)
            layers.append(DecoderLayer(norm, attention, mlp_norm, mlp))
            norm = _norm(factory, after if number + 1 in factory.stage.layers else "model.norm", post_norm)
            norm = norm._replace(residual_scale=factory.weights.load(f"{name}.layer_scalar", (1,)))
        super().__init__(factory, layers, norm)
        self.last_cached_layer = max(self._kv_layers)

    def embed(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        embedded = super().embed(tokens, batch)
        if self._per_layer:
            self._per_layer.compute(tokens, embedded, batch)
        return embedded

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        """A layer without a cache gets that of the last layer of its type that has one."""
        by_layer = [caches[layer - self.stage.layers.start] for layer in self._kv_layers]
        return super().forward(tokens, batch, by_layer, on_stored)


def build(factory: LayerFactory) -> Gemma4:
    assert isinstance(factory.config, Gemma4Config)
    refuse_float16(factory)
    return Gemma4(factory, factory.config)


def _norm(factory: LayerFactory, name: str, post_norm: str) -> RMSNorm:
    """A block's input norm, fused with the previous block's output norm."""
    return factory.norm(name)._replace(post_norm_weight=factory.norm(post_norm).weight)


def _attention(factory: LayerFactory, config: Gemma4Config, number: int, norm: RMSNorm) -> SelfAttention:
    name, store, weights = f"model.layers.{number}", config.store_of(number), factory.weights
    key = query = weights.load(f"{name}.self_attn.q_norm.weight", config.caches[store].entry[-1:])
    if config.shares_kv(number):  # published checkpoints have tensors that such a layer does not use
        weights.registry.ignored_patterns.append(rf"layers\.{number}\.self_attn\.[kv]_(proj|norm)\..*")
    else:
        key = weights.load(f"{name}.self_attn.k_norm.weight", query.shape)
    qk_norm, layout = QKNorm(query, key, config.rms_norm_eps, values=True), QKVLayout(config.projections_of(number))
    rope, bias = config.rope_of(number), config.attention_bias
    kind = SharedKVAttention if config.shares_kv(number) else SelfAttention
    attention = kind(factory, name, norm, store, rope, bias, qk_norm, layout=layout)
    if isinstance(attention, SharedKVAttention):
        attention.last_rows = factory.metadata_builder(LastRows, LastRows)
    attention.output = without_residual(attention.output)
    return attention


def _feed_forward(
    factory: LayerFactory, config: Gemma4Config, number: int, per_layer: PerLayerEmbeddings | None
) -> tuple[RowParallelLinear, str]:
    """All of a layer that follows its attention, and the name of the norm that its output has yet to pass."""
    name = f"model.layers.{number}"
    mlp = without_residual(dense_mlp(factory, f"{name}.mlp", config.mlp_width(number)))
    if config.has_experts(number):
        mlp = _beside_experts(factory, number, mlp)
    if per_layer:
        return _with_per_layer_input(factory, config, number, mlp, per_layer), f"{name}.post_per_layer_input_norm"
    return mlp, f"{name}.post_feedforward_layernorm"


def _beside_experts(factory: LayerFactory, number: int, dense: RowParallelLinear) -> RowParallelLinear:
    """The dense MLP and the experts. Each has its own norms of the input and the output, and the router a third."""
    config, weights, name = factory.config, factory.weights, f"model.layers.{number}"
    assert config.experts is not None
    hidden, count, add_norm = config.hidden_size, config.experts.count, factory.ops.add_rms_norm
    router = MoEGate(
        weights.load(f"{name}.router.proj.weight", (count, hidden)),
        bias=None,
        expert_scales=weights.load(f"{name}.router.per_expert_scale", (count,)),
    )
    router_gain = weights.derived(lambda x: x.float() * hidden**-0.5, weights.load(f"{name}.router.scale", (hidden,)))
    router_norm = RMSNorm(router_gain, config.rms_norm_eps)
    input_norm, dense_norm, experts_norm = (
        factory.norm(f"{name}.{each}")._replace(fp8_output=False)
        for each in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    )
    experts = routed_experts(factory, name, number, _EXPERT_NAMES, router, ExpertOptions("gelu"))

    def normed_sum(partials: Tensor, norm: RMSNorm) -> Tensor:
        return values_of(add_norm(partials[1:], partials[0], norm))

    def run_experts(residual: Matrix, _: Tensor | None) -> Tensor:
        x = values_of(residual)[None]
        return experts(normed_sum(x, input_norm), None, router_input=normed_sum(x, router_norm))

    sparse = factory.tp_group.with_all_reduce(run_experts)

    def run(x: Matrix, residual: Tensor | None) -> Tensor:
        assert residual is not None
        return torch.stack([normed_sum(dense(x, None), dense_norm), normed_sum(sparse(residual, None), experts_norm)])

    return run


def _with_per_layer_input(
    factory: LayerFactory, config: Gemma4Config, number: int, mlp: RowParallelLinear, inputs: PerLayerEmbeddings
) -> RowParallelLinear:
    """Adds the MLP to the residual, which then gates the layer's own embedding. Every rank computes all of that."""
    name, shape = f"model.layers.{number}", (config.hidden_size_per_layer_input, config.hidden_size)
    gate, project = (
        factory.ops.linear(factory.weights.load_projection([ShardSpec(f"{name}.{module}.weight", each)]))
        for module, each in (("per_layer_input_gate", shape), ("per_layer_projection", shape[::-1]))
    )
    weight = factory.norm(f"{name}.post_feedforward_layernorm").weight
    post_norm = RMSNorm(weight, config.rms_norm_eps, post_norm_weight=weight)

    def run(x: Matrix, residual: Tensor | None) -> Tensor:
        assert residual is not None
        factory.ops.add_rms_norm(mlp(x, residual), residual, post_norm)  # only for the addition
        return project(functional.gelu(gate(residual), approximate="tanh").mul_(inputs.of_layer(number)))[None]

    return run
