"""DFlash and DSpark: a few Qwen3 layers that draft a whole block of tokens in one pass.

Every layer's KV for the known tokens is projected from the target's states. The block is the newest token followed by
mask tokens, and its rows all see each other. DSpark adds to each row's logits a bias that depends on the token before.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.draft_heads import DFlashConfig
from kvrelay.engine.batch import (
    ForwardBatch,
    GraphSize,
    HostBatch,
    Ints,
    MetadataBuilder,
    Patch,
    StepMetadata,
    TableCapacity,
)
from kvrelay.engine.layers.attention import AttentionBackend
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.draft_head import DraftHead, vocab_linear, whole_linear
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import Linear
from kvrelay.engine.weights.loader import ShardSpec
from kvrelay.scheduler.step import Span


def build(factory: LayerFactory, target: Decoder) -> "DFlash":
    config = factory.config
    assert isinstance(config, DFlashConfig)
    return DFlash(factory.with_config(config.decoder), config, target)


class DFlash(DraftHead):
    config: DFlashConfig

    def __init__(self, factory: LayerFactory, config: DFlashConfig, target: Decoder) -> None:
        self._fc = whole_linear(factory, "fc", config.hidden_size, config.input_size)
        self._context_norm = factory.norm("hidden_norm")
        layers = [self._layer(factory, config, number) for number in range(config.num_hidden_layers)]
        self._context_kv = _kv_projection(factory, config)
        if rank := config.markov_rank:
            self._markov_in = factory.weights.load("markov_head.markov_w1.weight", (config.vocab_size, rank))
            self._markov_out = vocab_linear(factory, "markov_head.markov_w2", config.draft_vocab_size, rank)
        super().__init__(factory, config, target, layers, factory.norm("norm"))
        for index, builder in enumerate(self.metadata_builders):
            if isinstance(builder, AttentionBackend) and builder.shape.window and not config.sliding_window_non_causal:
                self.metadata_builders[index] = _CausalInBlock(builder)

    def _layer(self, factory: LayerFactory, config: DFlashConfig, number: int) -> DecoderLayer:
        name = f"layers.{number}"
        norm, qk_norm = factory.norm(f"{name}.input_layernorm"), factory.qk_norm(f"{name}.self_attn")
        # An FP8 cache must have room for the values of either norm's output.
        either = norm._replace(weight=torch.maximum(norm.weight.abs(), self._context_norm.weight.abs()))
        if window := config.windows.get(number):  # which counts only the tokens before the block
            window += config.block_size if config.sliding_window_non_causal else 1
        attention = SelfAttention(
            factory, name, either, "full", config.rope, config.attention_bias, qk_norm, window=window
        )
        return DecoderLayer(norm, attention, *normed_mlp(factory, name, number))

    def store_context(self, states: Tensor, batch: ForwardBatch, caches: list[Tensor], slots: Tensor) -> None:
        context = self.normalize(self._fc(states), self._context_norm)
        heads = self._context_kv(context).view(len(context), len(caches), -1, self.config.head_dim)
        for layer, own, cache in zip(self.layers, heads.unbind(1), caches, strict=True):
            cast(SelfAttention, layer.mixer).store_heads(own, batch, cache, slots)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        residual = self.embed_tokens(tokens)
        x = self.ops.add_rms_norm(residual[None][:0], residual, self.layers[0].mixer_norm)
        return self.run_layers(x, residual, batch, caches)

    def markov_bias(self, previous_tokens: Tensor) -> Tensor:
        return self._markov_out(functional.embedding(previous_tokens, self._markov_in))


def _kv_projection(factory: LayerFactory, config: DFlashConfig) -> Linear:
    """One GEMM for the keys and values of all layers, from a copy of their weights."""
    size = config.num_key_value_heads * config.head_dim
    names = [f"layers.{number}.self_attn.{x}_proj" for number in range(config.num_hidden_layers) for x in "kv"]
    weights = [ShardSpec(f"{name}.weight", (size, config.hidden_size)) for name in names]
    biases = [ShardSpec(f"{name}.bias", (size,)) for name in names if config.attention_bias]
    return factory.ops.linear(factory.weights.load_projection(weights, biases))


class BlockBatch(HostBatch):
    """A block after each of these spans. Every row is a span at its block's last position, so it sees all the block."""

    def __init__(self, anchors: list[Span], config: DFlashConfig, page_size: int) -> None:
        size, mask, spans = config.block_size, [config.mask_token_id], []
        for anchor in anchors:
            row = partial(
                Span,
                start=anchor.start + size - 1,
                pages=anchor.pages,
                sampling=anchor.sampling,
                unverified=anchor.unverified,
            )
            spans += [row(mask if number else anchor.tokens, draft_round=number) for number in range(size)]
        super().__init__(spans, page_size)
        self.stored_positions = self.positions - (size - 1) + self.draft_rounds
        shifts = np.array([anchor.rope_shift for anchor in anchors], np.int32)
        self.rope_positions = self.stored_positions - shifts.repeat(size)
        self.sample_at(self.stored_positions + config.sample_from_anchor)

    def causal(self) -> HostBatch:
        """The same rows, each as a span at its own position."""
        batch = copy(self)
        batch.starts = batch.positions = self.stored_positions
        batch.ends = self.stored_positions + 1
        return batch


class _CausalInBlock(MetadataBuilder):
    """Builds an attention backend's tables so that a row sees no later row of its block."""

    padding = {"slot_mapping": -1}

    def __init__(self, backend: MetadataBuilder) -> None:
        self._backend, self.is_movable = backend, backend.is_movable

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return self._backend.capacities(size)

    def build(self, host_batch: HostBatch) -> StepMetadata:
        assert isinstance(host_batch, BlockBatch)
        return self._backend.build(host_batch.causal())

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        assert isinstance(host_batch, BlockBatch)
        return self._backend.patches(host_batch.causal(), tables)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._backend.bind(tables, pages, eager_data)
