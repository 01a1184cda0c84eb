"""DeepSeek-V4's attention: the backend interface, and the torch backend.

All heads share one vector for each token, which is both key and value. A query attends to those of a sliding window, to
a sink, and to the entries of a compressed cache. An entry pools a group of tokens: each of its values is a mean of
theirs, under a softmax of their gates. In heavily compressed attention (HCA) a query sees every complete entry. In
compressed sparse attention (CSA) it sees the `top_k` that an indexer scores highest, as in `sparse_mla.py`.

A token's values and gates are *pending* until its entries are complete. They are cached in a sliding window of their
own, so an entry can be completed after a hand-off or a cached prefix, and again after a rejected draft token.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.deepseek_v4 import Compression
from kvrelay.engine.batch import HostBatch, Ints, MetadataBuilder, PageLayout, StepMetadata
from kvrelay.engine.layers.norm import RMSNorm, rms_norm
from kvrelay.engine.layers.rope import apply_rope

_ROWS_AT_ONCE = 64  # of a span


class CompressedCacheShape(NamedTuple):
    """The compressed cache of one kind of layer. The indexer's sizes count only in CSA."""

    compression: Compression
    entry_layout: PageLayout
    pending_layout: PageLayout
    index_heads: int
    index_head_dim: int
    top_k: int


class CompressedAttentionShape(NamedTuple):
    """The attention parameters of one kind of layer on one tensor-parallel rank."""

    heads: int
    head_dim: int
    output_groups: int  # of heads
    window: int
    window_layout: PageLayout
    compressed: CompressedCacheShape | None


class Compressor(NamedTuple):
    """What turns pending values and gates into entries, or into index keys."""

    position_bias: Tensor  # [ratio, pooled groups * size], in float32; added to the gates
    norm: RMSNorm


class CompressedAttentionBackend(MetadataBuilder, ABC):
    """Attention for all layers of one kind. A layer's caches are [slots, size]; a head's last values are rotated."""

    needs_selection = False  # whether any context of this step has more than `top_k` entries for the indexer

    def __init__(self, shape: CompressedAttentionShape, cos_sin_cache: Tensor) -> None:
        self.shape, self.cos_sin_cache = shape, cos_sin_cache

    @abstractmethod
    def rotate(self, heads: Tensor, eps: float | None = None) -> None:
        """RoPE on [rows, heads, size], in place. With `eps`, each head is first normalized, without a weight."""

    @abstractmethod
    def store(self, partials: Tensor, norm: RMSNorm, window: Tensor) -> None:
        """Adds up the rows' vectors, which are split-K partial sums, and normalizes, rotates and caches them."""

    @abstractmethod
    def store_pending(self, projected: Tensor, pending: Tensor) -> None:
        """Caches the rows' values and gates."""

    @abstractmethod
    def compress(self, compressor: Compressor, pending: Tensor, entries: Tensor) -> None:
        """Writes the entries that this step's rows complete, normalized, and rotated as at their group's first token.

        A row of `pending` is [value or gate, pooled group, size].
        """

    @abstractmethod
    def select(self, queries: Tensor, weights: Tensor, keys: Tensor) -> None:
        """Selects the entries of the next `attend`, given the indexer's rotated queries and the weights of its heads.

        To be called only if `needs_selection`.
        """

    @abstractmethod
    def attend(self, queries: Tensor, window: Tensor, entries: Tensor | None, sinks: Tensor) -> Tensor:
        """Returns [output groups, rows, heads of a group * head_dim], with the queries' rotation undone."""

    def _selects(self, context: int) -> bool:
        cache = self.shape.compressed
        return bool(cache and cache.compression.is_sparse and context // cache.compression.ratio > cache.top_k)


class _RowBlock(NamedTuple):
    """A few rows of one span, and the cache slots that any of them sees."""

    rows: slice
    window_slots: Tensor
    in_window: Tensor  # [rows, window slots]
    entry_slots: Tensor
    is_visible: Tensor  # [rows, entry slots]


class TorchCompressedAttention(CompressedAttentionBackend):
    """Attention by gather and mask. A step's indices and masks are computed once and shared by all layers."""

    def build(self, host_batch: HostBatch) -> StepMetadata:
        return StepMetadata({}, host_batch)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        batch: HostBatch = eager_data
        self._batch, self._cos_sin = batch, self.cos_sin_cache[torch.from_numpy(batch.positions)]
        self._window_slots = torch.from_numpy(batch.slot_mapping(self.shape.window_layout))
        self._blocks = self._dense_blocks = [
            self._block(span, slice(start, min(start + _ROWS_AT_ONCE, last + 1)))
            for span, (first, last) in enumerate(zip(batch.first_rows.tolist(), batch.last_rows.tolist(), strict=True))
            for start in range(first, last + 1, _ROWS_AT_ONCE)
        ]
        self.needs_selection = self._selects(int(batch.ends.max()))

    def rotate(self, heads: Tensor, eps: float | None = None) -> None:
        if eps is not None:
            heads.copy_(functional.rms_norm(heads, heads.shape[2:], eps=eps))
        _rotate_trailing(heads, self._cos_sin)

    def store(self, partials: Tensor, norm: RMSNorm, window: Tensor) -> None:
        vectors = rms_norm(partials.sum(0), norm.weight, norm.eps)
        self.rotate(vectors[:, None])
        window[self._window_slots] = vectors

    def store_pending(self, projected: Tensor, pending: Tensor) -> None:
        assert self.shape.compressed
        pending[torch.from_numpy(self._batch.slot_mapping(self.shape.compressed.pending_layout))] = projected

    def compress(self, compressor: Compressor, pending: Tensor, entries: Tensor) -> None:
        batch, cache = self._batch, self.shape.compressed
        assert cache
        ratio, groups = cache.compression.ratio, cache.compression.pooled_groups
        if not len(rows := np.flatnonzero(batch.positions % ratio == ratio - 1)):
            return
        spans, ends = batch.row_spans[rows], batch.positions[rows] + 1
        pooled = ends[:, None] + np.arange(-groups * ratio, 0, dtype=np.int32)
        slots = batch.cache_slots(cache.pending_layout, spans[:, None], np.maximum(pooled, 0))
        tokens = pending[torch.from_numpy(slots)].float().view(len(rows), groups, ratio, 2, groups, -1)
        tokens[:, :, :, 1] += compressor.position_bias.view(ratio, groups, -1)
        values, gates = torch.cat([tokens[:, group, :, :, group] for group in range(groups)], dim=1).unbind(2)
        shares = gates.masked_fill(torch.from_numpy(pooled < 0)[:, :, None], -torch.inf).softmax(1)
        new = rms_norm((values * shares).sum(1), compressor.norm.weight.float(), compressor.norm.eps)
        _rotate_trailing(new[:, None], self.cos_sin_cache[torch.from_numpy(ends - ratio)])
        entries[self._entry_slots(spans, ends - 1)] = new.to(entries.dtype)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor) -> None:
        self._blocks = [self._narrow(each, queries[each.rows], weights[each.rows], keys) for each in self._dense_blocks]

    def attend(self, queries: Tensor, window: Tensor, entries: Tensor | None, sinks: Tensor) -> Tensor:
        out = torch.empty_like(queries)
        for rows, window_slots, visible, entry_slots, sees_entry in self._blocks:
            keys = window[window_slots]
            if entries is not None:
                keys, visible = torch.cat([keys, entries[entry_slots]]), torch.cat([visible, sees_entry], dim=1)
            scores = (queries[rows] @ keys.T).float().mul_(self.shape.head_dim**-0.5)
            scores.masked_fill_(~visible[:, None], -torch.inf)
            shares = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=2).softmax(2)
            out[rows] = shares[:, :, :-1].to(keys.dtype) @ keys
        _rotate_trailing(out, self._cos_sin * self._cos_sin.new_tensor([[1], [-1]]))
        return out.view(len(out), self.shape.output_groups, -1).transpose(0, 1).contiguous()

    def _block(self, span: int, rows: slice) -> _RowBlock:
        shape, positions, spans = self.shape, self._batch.positions[rows, None], np.array([span], np.int32)
        context = np.arange(max(0, positions.min() - shape.window + 1), positions.max() + 1, dtype=np.int32)
        last_tokens, entry_slots = context[:0], torch.empty(0)  # of each entry
        if shape.compressed:
            ratio = shape.compressed.compression.ratio
            last_tokens = np.arange(ratio - 1, positions.max() + 1, ratio, dtype=np.int32)
            entry_slots = self._entry_slots(spans, last_tokens)
        return _RowBlock(
            rows,
            window_slots=torch.from_numpy(self._batch.cache_slots(shape.window_layout, spans, context)),
            in_window=torch.from_numpy((context <= positions) & (context > positions - shape.window)),
            entry_slots=entry_slots,
            is_visible=torch.from_numpy(last_tokens <= positions),
        )

    def _entry_slots(self, spans: Ints, last_tokens: Ints) -> Tensor:
        assert self.shape.compressed
        layout, ratio = self.shape.compressed.entry_layout, self.shape.compressed.compression.ratio
        within = last_tokens % layout.page_size
        return torch.from_numpy(self._batch.cache_slots(layout, spans, last_tokens - within) + within // ratio)

    def _narrow(self, block: _RowBlock, queries: Tensor, weights: Tensor, keys: Tensor) -> _RowBlock:
        assert self.shape.compressed
        if len(block.entry_slots) <= (top_k := self.shape.compressed.top_k):
            return block
        scores = (weights.float()[:, None] @ (queries.float() @ keys[block.entry_slots].float().T).relu_())[:, 0]
        best = scores.masked_fill_(~block.is_visible, -torch.inf).topk(top_k, sorted=False).indices
        selected = torch.zeros_like(block.is_visible).scatter_(1, best, True) & block.is_visible
        is_used = selected.any(0)
        return block._replace(entry_slots=block.entry_slots[is_used], is_visible=selected[:, is_used])


def _rotate_trailing(heads: Tensor, cos_sin: Tensor) -> None:
    apply_rope(heads[:, :, -2 * cos_sin.shape[-1] :], cos_sin, interleaved=True)
