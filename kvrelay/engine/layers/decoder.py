"""The decoder-only transformer that the model families share, with its standard attention and MLP blocks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import msgspec
import torch
from torch import Tensor

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.attention import PLAIN_QKV, QKVLayout
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.kv_bounds import NormWeight, norm_bound, projection_bound, register_kv_scales, rope_growth
from kvrelay.engine.layers.linear import Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.layers.moe_block import DEFAULT_MOE_NAMES, MoEWeightNames, moe_block
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.layers.stage_activations import StageActivations
from kvrelay.engine.quantization import FP8, Matrix, dequantized, values_of
from kvrelay.engine.weights.kv_scales import CALIBRATED_KEYS, CALIBRATED_VALUES
from kvrelay.engine.weights.loader import ShardSpec, check_tied_head
from kvrelay.protocol.errors import CheckpointError, StartupError

_MAX_FP8_KEY_BIAS = 16  # above this, FP8 has steps of 2 or more, about all that a token adds to its key


class Mixer(Protocol):
    """The block of a layer that mixes tokens and owns a cache: attention, MLA, Mamba-2 or a gated delta net."""

    output: RowParallelLinear

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        """Returns the input of the `output` projection. Calls `on_stored` as soon as the cache has been written."""
        ...


class DecoderLayer(NamedTuple):
    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm | None = None
    mlp: RowParallelLinear | None = None  # some layers of Nemotron-H have none

    def without_fp8_norms(self) -> "DecoderLayer":
        """The layer with norms that leave it to each GEMM to quantize its input."""
        mlp_norm = self.mlp_norm and self.mlp_norm._replace(fp8_output=False)
        return self._replace(mixer_norm=self.mixer_norm._replace(fp8_output=False), mlp_norm=mlp_norm)


class Decoder:
    """A pre-norm decoder: embedding, layers, final norm, and an LM head or a classification head.

    On a pipeline stage, `layers` are the stage's. Before the last stage, `norm` serves only to complete the residual.
    """

    def __init__(
        self,
        factory: LayerFactory,
        layers: list[DecoderLayer],
        norm: RMSNorm | None = None,
        embedding: str = "model.embed_tokens",
    ) -> None:
        config, weights, tp_group = factory.config, factory.weights, factory.tp_group
        if not weights.quantizes_inputs:
            layers = [layer.without_fp8_norms() for layer in layers]
        self.config, self.ops, self.tp_group, self.layers = config, factory.ops, tp_group, layers
        self.stage, self.activations = factory.stage, StageActivations(factory)
        self.last_cached_layer = self.stage.layers[-1]
        self.cache_numbers = sorted(n for store in config.caches.values() for n in self.stage.part(store).layers)
        self.metadata_builders = list(factory.metadata_builders.values())
        self.supports_cuda_graph = tp_group.supports_cuda_graph
        shape, local_vocab = (config.vocab_size, config.hidden_size), tp_group.shard.part(config.vocab_size)
        if self.stage.has_embedding:
            self.embedding = weights.load(f"{embedding}.weight", shape, local_vocab)
        self.norm = (norm or factory.norm("model.norm"))._replace(fp8_output=False)
        if config.tie_word_embeddings:
            weights.registry.ignored_patterns.append(r"lm_head\.weight")
            check_tied_head(factory.checkpoint, weights.source, weights.registry.shapes)
        elif config.head == "tokens" and not weights.source.has("lm_head.weight"):
            raise CheckpointError(
                f"the weights in {factory.checkpoint.folder} lack lm_head.weight; "
                "if the embedding serves as the head, set `tie_word_embeddings` to true"
            )
        if config.head == "tokens" and self.stage.is_last:
            head_specs = [ShardSpec("lm_head.weight", shape, (local_vocab,))]
            head = weights.tied(self.embedding) if config.tie_word_embeddings else weights.load_fused(head_specs)
            self.head = factory.ops.linear(Projection(head))
            self.copy_head_in_fp8 = partial(weights.registry.fp8_copy, head)
        elif config.head == "classes" and self.stage.is_last:
            self.classifier_weight = weights.load("score.weight", (len(config.labels), config.hidden_size))

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.tp_group.embed(tokens, self.embedding, self.config.vocab_size)

    def embed(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        embedded = batch.apply_input_embeds(self.embed_tokens(tokens))
        factor = self.config.embedding_multiplier / self.config.residual_multiplier  # see `LayerFactory.norm`
        return embedded if factor == 1 else embedded.mul_(factor)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        stage, add_norm = self.stage, self.ops.add_rms_norm
        residual = self.embed(tokens, batch) if stage.is_first else self.activations.unpack(batch)
        x = residual[None][:0]  # the previous block's partial sums, which the next norm adds to the residual
        last_for_all_rows = max([self.last_cached_layer, *(batch.layer_inputs or ())]) if stage.is_last else None
        for number, layer, cache in zip(stage.layers, self.layers, caches, strict=True):
            if batch.media:
                batch.media.add_deepstack(residual, number)
            normalized = add_norm(x, residual, layer.mixer_norm)
            if batch.layer_inputs and number in batch.layer_inputs:
                batch.layer_inputs[number] = self.ops.scaled_copy(residual, self.config.residual_multiplier)
            x = layer.mixer.forward(normalized, batch, cache, partial(on_stored, number))
            del normalized
            if number == last_for_all_rows and batch.last_rows is not None and not batch.all_rows:
                # All KV is stored, so only the rows that are sampled from need to go on.
                x, residual = x.index_select(0, batch.last_rows), residual.index_select(0, batch.last_rows)
                for metadata_builder in self.metadata_builders:
                    metadata_builder.keep_last_rows()
            x = layer.mixer.output(x, residual)
            if layer.mlp and layer.mlp_norm:
                x = layer.mlp(add_norm(x, residual, layer.mlp_norm), residual)
        states = values_of(add_norm(x, residual, self.norm))
        return states if stage.is_last else self.activations.pack(residual, batch)

    def first_streams(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        """For a residual of several streams: this stage's input as [rows, streams, hidden]."""
        hidden = self.config.hidden_size
        if self.stage.is_first:
            return self.embed(tokens, batch)[:, None].repeat(1, self.config.residual_size // hidden, 1)
        return self.activations.unpack(batch).view(len(tokens), -1, hidden)

    def output_of_streams(self, states: Tensor, streams: Tensor, batch: ForwardBatch) -> Tensor:
        """What `forward` returns, from the final hidden states of all rows and the streams that they were read from."""
        if not self.stage.is_last:
            return self.activations.pack(streams, batch)
        return states if batch.all_rows else batch.of_last_rows(states)

    def compute_logits(self, hidden_states: Tensor, head: Linear | None = None) -> Tensor:
        """A draft head may give its own copy of this rank's shard of the LM head."""
        logits = (head or self.head)(hidden_states)
        if self.config.logits_scaling != 1:
            logits.div_(self.config.logits_scaling)
        if cap := self.config.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return self.tp_group.gather_logits(logits, self.config.vocab_size)


def decoder_without_mtp(factory: LayerFactory, make_layer: Callable[[int, str], DecoderLayer]) -> Decoder:
    """The decoder of a checkpoint that has a multi-token prediction (MTP) layer after its last one.

    That layer is loaded apart, as a draft head. `make_layer` takes a layer's number and its name.
    """
    factory.weights.registry.ignored_patterns.append(rf"layers\.{factory.config.num_hidden_layers}\..*")
    return Decoder(factory, [make_layer(number, f"model.layers.{number}") for number in factory.stage.layers])


class SelfAttention:
    """Multi-head or grouped-query attention, with a fused QKV projection, optional QK norm, and RoPE.

    The window and the KV heads are those of `store` in `config.caches`. RoPE rotates the first `rotary_dim` dimensions
    of a head, or all by default. With `sinks`, the layer has a learned logit for each head. A draft head may give
    another `input_size` than the hidden size, and a `window` that its store does not have.
    """

    def __init__(
        self,
        factory: LayerFactory,
        layer: str,
        input_norm: RMSNorm,
        store: str,
        rope: RopeConfig,
        qkv_bias: bool,
        qk_norm: QKNorm | None = None,
        *,
        rotary_dim: int | None = None,
        layout: QKVLayout = PLAIN_QKV,
        sinks: bool = False,
        block: str = "self_attn",
        norm_name: str = "input_layernorm",
        input_size: int | None = None,
        window: int | None = None,
    ) -> None:
        config, shard, name = factory.config, factory.tp_group.shard, f"{layer}.{block}"
        heads, total_kv_heads, dim = (
            config.num_attention_heads,
            config.caches[store].heads,
            config.caches[store].entry[-1],
        )
        if heads % total_kv_heads:
            sizes = f"{total_kv_heads} does not divide {heads}"
            raise StartupError(f"`num_key_value_heads` must divide `num_attention_heads`, and {sizes}")
        kv_heads = shard.kv_heads(total_kv_heads)
        keys = total_kv_heads * dim, range(kv_heads.start * dim, kv_heads.stop * dim)
        queries = factory.sharded_dim(heads * dim * (2 if layout.gated else 1))
        outputs = {f"{each}_proj": queries if each == "q" else keys for each in layout.projections}
        self._ops, self._head_dim, self._qk_norm, self._layout = factory.ops, dim, qk_norm, layout
        inputs = factory.with_config(msgspec.structs.replace(config, hidden_size=input_size)) if input_size else factory
        self._qkv = inputs.column_parallel(name, qkv_bias, **outputs)
        self._sinks = factory.weights.load(f"{name}.sinks", (heads,), shard.part(heads)) if sinks else None
        self.kv_scales = None
        if factory.sizes.precision.kv_dtype == FP8 and layout.projections != "q":
            if qkv_bias and not qk_norm:
                _check_key_bias(factory, f"{name}.k_proj.bias", keys)
            norm = NormWeight(f"{layer}.{norm_name}", input_norm.weight)
            self.kv_scales = _kv_scales(factory, name, (total_kv_heads, kv_heads), norm, qk_norm, rope)
        shape = factory.attention_shape(store)._replace(qkv_layout=layout, has_sinks=sinks)
        self._attention = factory.attention(shape._replace(window=window or shape.window))
        self.cos_sin_cache = None if rotary_dim == 0 else factory.cos_sin_cache(rope, rotary_dim or dim)
        self.output = factory.row_parallel(f"{name}.o_proj", config.attention_bias, factory.sharded_dim(heads * dim))

    def project(self, x: Matrix, batch: ForwardBatch) -> Tensor:
        """The heads of each row, as [rows, heads, head_dim]. A family may override this to change them before RoPE."""
        return torch.unflatten(self._qkv(x), 1, (-1, self._head_dim))

    def store(self, x: Matrix, batch: ForwardBatch, cache: Tensor, slots: Tensor) -> Tensor:
        """Writes the rows' KV to these slots, and returns their heads after RoPE."""
        return self.store_heads(self.project(x, batch), batch, cache, slots)

    def store_heads(self, qkv: Tensor, batch: ForwardBatch, cache: Tensor, slots: Tensor) -> Tensor:
        """The same for heads that are already projected. There need not be any queries among them."""
        cos_sin = batch.rope_table(self.cos_sin_cache)
        self._ops.rope_and_store(
            qkv, cos_sin, batch.positions, cache, slots, self._qk_norm, self.kv_scales, self._layout
        )
        return qkv

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        qkv = self.store(x, batch, cache, self._attention.slot_mapping)
        on_stored()
        return self._attention.attend(qkv, cache, self.kv_scales, self._sinks).flatten(1)


def _kv_scales(
    factory: LayerFactory,
    name: str,
    kv_heads: ShardedDim,
    input_norm: NormWeight,
    qk_norm: QKNorm | None,
    rope: RopeConfig,
) -> Tensor:
    (total, heads), registry, growth = kv_heads, factory.weights.registry, rope_growth(rope)
    if qk_norm:
        keys = norm_bound(NormWeight(f"{name}.k_norm", qk_norm.key), len(heads), growth)
    else:
        keys = projection_bound(registry, f"{name}.k_proj", input_norm, len(heads), growth)
    if qk_norm and qk_norm.values:
        values = norm_bound(NormWeight(f"{name}.v_norm", torch.ones_like(qk_norm.key)), len(heads))
    else:
        values = projection_bound(registry, f"{name}.v_proj", input_norm, len(heads))
    value_names = _after_norm(CALIBRATED_VALUES) if qk_norm and qk_norm.values else CALIBRATED_VALUES
    key_names = _after_norm(CALIBRATED_KEYS) if qk_norm else CALIBRATED_KEYS
    return register_kv_scales(factory.weights, name, total, heads, (keys, values), (key_names, value_names))


def _after_norm(calibrated_names: tuple[str, ...]) -> tuple[str, ...]:
    """The scale of a projection's output says nothing about heads that are normalized after it."""
    return tuple(each for each in calibrated_names if not each.endswith("output_scale"))


def _check_key_bias(factory: LayerFactory, name: str, keys: ShardedDim) -> None:
    """Refuses an FP8 KV cache if the key bias is large. Qwen2's is, also when converted to another family."""
    size, local = keys
    bias = dequantized(factory.weights.source.read(name, (size,), (slice(local.start, local.stop),)))
    if (largest := float(bias.abs().max())) > _MAX_FP8_KEY_BIAS:
        raise StartupError(f"--kv-dtype fp8 would drown this model's keys in their bias: {name} reaches {largest:.0f}")


def normed_mlp(
    factory: LayerFactory, layer: str, number: int, names: MoEWeightNames = DEFAULT_MOE_NAMES
) -> tuple[RMSNorm, RowParallelLinear]:
    """The post-attention norm and the MLP, or the MoE block if this layer has one. MoE routing takes no FP8 input."""
    norm = factory.norm(f"{layer}.post_attention_layernorm")
    if factory.config.has_experts(number):
        return norm._replace(fp8_output=False), moe_block(factory, layer, number, names)
    return norm, dense_mlp(factory, f"{layer}.mlp", factory.config.intermediate_size)


def dense_mlp(factory: LayerFactory, name: str, width: int) -> RowParallelLinear:
    """A gated MLP (SwiGLU or GeGLU): column-parallel gate and up projections, then a row-parallel down projection."""
    inner, bias = factory.sharded_dim(width), factory.config.mlp_bias
    gate_up = factory.gated_column_parallel(name, bias, gate_proj=inner, up_proj=inner)
    down = factory.row_parallel(f"{name}.down_proj", bias, inner)
    return lambda x, residual: down(gate_up(x), residual)
