"""What all draft heads share: their embedding, their vocabulary, their layers, and the two ways in which they draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.draft_heads import DraftHeadConfig
from kvrelay.checkpoint.quantization import ROW_FP8, Scheme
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
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import Linear
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import Matrix, values_of
from kvrelay.engine.weights.loader import ShardSpec
from kvrelay.protocol.errors import CheckpointError
from kvrelay.scheduler.step import Span


class _StoringMixer(Protocol):
    """Attention and MLA, which can write their cache and do no more."""

    def store(self, x: Matrix, batch: ForwardBatch, cache: Tensor, slots: Tensor) -> object: ...


class DraftHead(ABC):
    """A `Model` whose KV for the known tokens comes from the target's hidden states. Every rank holds all of it.

    `store_context` writes that KV after each pass of the target, and `forward` drafts.
    """

    classifier_weight: Tensor

    def __init__(
        self, factory: LayerFactory, config: DraftHeadConfig, target: Decoder, layers: list[DecoderLayer], norm: RMSNorm
    ) -> None:
        """`factory` is that of `config.decoder`."""
        weights, hidden = factory.weights, config.hidden_size
        self.config, self.ops, self.tp_group, self._target = config, factory.ops, factory.tp_group, target
        self.layers = layers if weights.quantizes_inputs else [layer.without_fp8_norms() for layer in layers]
        self.norm = norm._replace(fp8_output=False)
        self.metadata_builders = list(factory.metadata_builders.values())
        self.supports_cuda_graph = target.supports_cuda_graph
        self._embedding = self._target_ids = None
        if config.has_embedding:
            self._embedding = weights.load("embed_tokens.weight", (config.vocab_size, hidden))
        self._lm_head = _lm_head(factory, config, target)
        if config.draft_vocab_size != config.vocab_size:
            self._target_ids = _load_target_ids(factory, config)

    @abstractmethod
    def store_context(self, states: Tensor, batch: ForwardBatch, caches: list[Tensor], slots: Tensor) -> None:
        """Writes the KV of the target's rows, from their `states`. `batch.tokens` has the token after each row."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor: ...

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            return self._target.tp_group.embed(tokens, self._target.embedding, self.config.vocab_size)
        return functional.embedding(tokens, self._embedding)

    def draft_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits of the head's own vocabulary."""
        return self._lm_head(hidden_states)

    def in_target_vocab(self, logits: Tensor) -> Tensor:
        """The sampler's noise goes by token id, so a head must sample among the target's ids to share that noise."""
        if self._target_ids is None:
            return logits
        whole = logits.new_full((len(logits), self.config.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._target_ids, logits)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.in_target_vocab(self.draft_logits(hidden_states))

    def normalize(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return values_of(self.ops.add_rms_norm(x[None][:0], x, norm._replace(fp8_output=False)))

    def run_layers(self, x: Matrix, residual: Tensor, batch: ForwardBatch, caches: list[Tensor]) -> Tensor:
        """From the first mixer's input to the final hidden states. `residual` is updated in place."""
        add_norm, next_norms = self.ops.add_rms_norm, [layer.mixer_norm for layer in self.layers[1:]] + [self.norm]
        for layer, cache, next_norm in zip(self.layers, caches, next_norms, strict=True):
            assert layer.mlp and layer.mlp_norm
            mixed = layer.mixer.output(layer.mixer.forward(x, batch, cache, lambda: None), residual)
            x = add_norm(layer.mlp(add_norm(mixed, residual, layer.mlp_norm), residual), residual, next_norm)
        return values_of(x)


class ChainBatch(HostBatch):
    """A chain's pass over the tokens of these spans of a step. A token lies at the position of the state before it."""

    def __init__(self, inputs: list[Span], page_size: int) -> None:
        spans = [Span(s.tokens, s.start - 1, s.pages, s.sampling, slot=s.slot, unverified=s.unverified) for s in inputs]
        super().__init__(spans, page_size)
        self.reads_target = not inputs[0].draft_round
        self.rope_positions = self.positions - np.array([span.rope_shift for span in inputs], np.int32)
        self.sample_at(self.ends + 1)


class SavedStates(MetadataBuilder):
    """The hidden states that a chain goes on from, for each slot, and the rows of them that a pass reads and writes.

    A slot has the target's states at its last positions, as any of a step's draft tokens may be the last accepted one.
    Its last row has the state that the head has passed on from one draft token to the next. Row 0 is for padding.
    """

    is_movable = True

    def __init__(self, factory: LayerFactory) -> None:
        sizes = factory.sizes
        self._positions = 1 + sizes.draft_tokens
        shape = 1 + sizes.slots * (self._positions + 1), factory.config.hidden_size
        self.values = torch.zeros(shape, dtype=sizes.precision.dtype, device=sizes.device)
        factory.weights.registry.buffers.append(self.values)

    def target_rows(self, host_batch: HostBatch) -> Ints:
        """The rows for the target's state at each span's last position."""
        rows: Ints = self._first_rows(host_batch) + (host_batch.ends - 1) % self._positions
        return rows

    def target_patch(self, host_batch: HostBatch) -> Patch:
        rows = self._first_rows(host_batch)[:, None] + host_batch.moved(host_batch.ends - 1) % self._positions
        spans = np.arange(len(rows), dtype=np.int32)
        return Patch(spans, spans, rows)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"reads": size.rows, "writes": size.rows}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        assert isinstance(host_batch, ChainBatch)
        own = self._first_rows(host_batch) + self._positions
        return StepMetadata({"reads": self.target_rows(host_batch) if host_batch.reads_target else own, "writes": own})

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        assert isinstance(host_batch, ChainBatch)
        return {"reads": self.target_patch(host_batch)} if host_batch.reads_target else {}

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.reads, self.writes = tables["reads"], tables["writes"]

    def _first_rows(self, host_batch: HostBatch) -> Ints:
        return np.array([1 + span.slot * (self._positions + 1) for span in host_batch.spans], np.int32)


class ChainHead(DraftHead):
    """A head of one layer that drafts token by token. A position's input is a hidden state and the token after it."""

    def __init__(
        self, factory: LayerFactory, config: DraftHeadConfig, target: Decoder, layer: DecoderLayer, norm: RMSNorm
    ) -> None:
        self.saved = factory.metadata_builder(SavedStates, lambda: SavedStates(factory))
        super().__init__(factory, config, target, [layer], norm)

    def project(self, target_states: Tensor) -> Tensor:
        """The hidden state of each row, from what the head reads of the target."""
        return target_states

    @abstractmethod
    def combine(self, embeddings: Tensor, states: Tensor) -> tuple[Matrix, Tensor]:
        """The mixer's input, and the residual."""

    def passed_on(self, residual: Tensor, normalized: Tensor) -> Tensor:
        """The state for the next draft token."""
        return normalized

    def store_context(self, states: Tensor, batch: ForwardBatch, caches: list[Tensor], slots: Tensor) -> None:
        x, _ = self.combine(self.embed_tokens(batch.tokens), states)
        cast(_StoringMixer, self.layers[0].mixer).store(x, batch, caches[0], slots)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        x, residual = self.combine(self.embed_tokens(tokens), self.saved.values.index_select(0, self.saved.reads))
        states = self.run_layers(x, residual, batch, caches)
        self.saved.values.index_copy_(0, self.saved.writes.long(), self.passed_on(residual, states))
        return states


def whole_linear(factory: LayerFactory, name: str, outputs: int, inputs: int) -> Linear:
    """A linear layer without a bias, which is quantized like the head's other projections."""
    return factory.ops.linear(factory.weights.load_projection([ShardSpec(f"{name}.weight", (outputs, inputs))]))


def vocab_linear(factory: LayerFactory, name: str, outputs: int, inputs: int, scheme: Scheme | None = None) -> Linear:
    """A linear layer that gives logits. It is held in `scheme`, whatever the head's projections are in."""
    specs, weights = [ShardSpec(f"{name}.weight", (outputs, inputs))], factory.weights
    return factory.ops.linear(Projection(weights.load_fused(specs, weights.format_of(specs, scheme))))


def _lm_head(factory: LayerFactory, config: DraftHeadConfig, target: Decoder) -> Callable[[Tensor], Tensor]:
    """The head's own LM head, or else the target's, of which it may read a copy in FP8."""
    in_fp8 = factory.sizes.precision.has_fp8_lm_head(config, target.config.sharded(target.tp_group.shard))
    if config.has_lm_head:
        scheme = ROW_FP8 if in_fp8 else None
        return vocab_linear(factory, "lm_head", config.draft_vocab_size, config.hidden_size, scheme)
    if in_fp8:
        return partial(target.compute_logits, head=factory.ops.linear(Projection(target.copy_head_in_fp8())))
    return target.compute_logits


def _load_target_ids(factory: LayerFactory, config: DraftHeadConfig) -> Tensor:
    """The target's id of each token of a smaller vocabulary. The checkpoint's `d2t` has the differences."""
    ids, files = torch.arange(config.draft_vocab_size), factory.checkpoint.files
    offsets = None if files else torch.zeros_like(ids)
    for path in files:
        with safe_open(path, framework="pt") as file:
            offsets = file.get_tensor("d2t") if "d2t" in file.keys() else offsets  # noqa: SIM118
    if offsets is None or offsets.shape != ids.shape:
        raise CheckpointError(f"the weights in {factory.checkpoint.folder} lack a d2t of {len(ids)} tokens")
    ids += offsets.long()
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        raise CheckpointError(f"d2t in {factory.checkpoint.folder} has tokens outside the vocabulary")
    factory.weights.registry.buffers.append(ids := ids.to(factory.sizes.device))
    return ids
