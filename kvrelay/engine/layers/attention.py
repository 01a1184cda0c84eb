"""Paged causal attention: the backend interface, and the torch backend, which gathers each sequence's KV."""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import HostBatch, Ints, MetadataBuilder, PageLayout, StepMetadata
from kvrelay.engine.sizing import EngineSizes

_GATHERED_TOKENS = 8192  # gathered at a time, roughly; a shared prefix counts once for each sequence


class QKVLayout(NamedTuple):
    """The heads in a row of `qkv`, which is the output of a layer's fused projection: queries, keys, then values."""

    # With "qk", the keys also serve as values. With "q", the layer reads the KV that an earlier one has stored.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # each query head is followed by a gate, whose sigmoid multiplies that head's output

    def split(self, qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of the queries, gates, keys and values. What the layout lacks has no heads."""
        first_key = qkv.shape[1] - (len(self.projections) - 1) * kv_heads
        queries, gates, keys = qkv[:, :first_key], qkv[:, :0], qkv[:, first_key : first_key + kv_heads]
        if self.gated:
            queries, gates = queries[:, ::2], queries[:, 1::2]
        return queries, gates, keys, qkv[:, first_key + kv_heads :] if self.projections == "qkv" else keys


PLAIN_QKV = QKVLayout()


class AttentionShape(NamedTuple):
    """The attention parameters of one layer on one tensor-parallel rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float | None
    window: int | None  # sliding window; the pages before it no longer belong to the sequence
    page_layout: PageLayout
    qkv_layout: QKVLayout = PLAIN_QKV
    has_sinks: bool = False
    bidirectional_images: bool = False  # an image's tokens also see its later ones, which are then in the same span

    def horizons(self, batch: HostBatch) -> Ints | None:
        """The last position that each row sees, or None if attention is causal in this step."""
        return batch.horizons() if self.bidirectional_images else None


class AttentionBackend(MetadataBuilder, ABC):
    """Attention for all layers of one shape. It also builds their metadata for each step."""

    slot_mapping: Tensor  # [rows], the cache slot of each token's KV; -1 for padding

    def __init__(self, shape: AttentionShape, sizes: EngineSizes) -> None:
        self.shape, self.sizes = shape, sizes

    @abstractmethod
    def attend(self, qkv: Tensor, cache: Tensor, scales: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
        """Returns [rows, heads, head_dim] for the queries in `qkv`.

        `rope_and_store` must have run on `qkv` and `cache`, with the same KV `scales`. `sinks` has a logit for each
        head, which takes a share of the softmax and has no value.
        """


class TorchAttention(AttentionBackend):
    """Attention by gather and SDPA. A step's indices and masks are computed once and shared by all layers."""

    _selected: Tensor | None = None  # [rows, positions], in sparse attention: the tokens that each row may see

    def build(self, host_batch: HostBatch) -> StepMetadata:
        return StepMetadata({"slot_mapping": host_batch.slot_mapping(self.shape.page_layout)}, host_batch)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.slot_mapping, self._batch, self._groups = tables["slot_mapping"].long(), eager_data, list[_SpanGroup]()

    def attend(self, qkv: Tensor, cache: Tensor, scales: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
        self._groups = self._groups or [
            _SpanGroup(self._batch, spans, cache, self.shape) for spans in _group_spans(self._batch)
        ]
        kv_heads, rows, _, head_dim = cache.shape
        queries, gates, *_ = self.shape.qkv_layout.split(qkv, kv_heads)
        # Flatten all heads into one list of slots: torch gathers quickly only along the first dimension.
        flat = cache.as_strided(((kv_heads - 1) * _slots_per_head(cache) + rows, 2, head_dim), cache.stride()[1:])
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups:
            out.index_copy_(0, group.rows, group.attend(queries, flat, sinks, self._selected))
        if scales is not None:
            out.unflatten(1, (kv_heads, -1)).mul_(scales[1, :, None, None])
        return out.mul_(gates.sigmoid()) if self.shape.qkv_layout.gated else out


def _group_spans(batch: HostBatch) -> list[Ints]:
    """Groups spans into batches. Decode spans with contexts within a factor of two share one, which bounds padding."""
    single = batch.counts == 1
    size_class = np.log2(np.maximum(batch.ends, 128)).astype(np.int32)
    groups = [np.array([span]) for span in np.flatnonzero(~single)]
    for size in np.unique(size_class[single]):
        spans, at_once = np.flatnonzero(single & (size_class == size)), max(1, _GATHERED_TOKENS >> size)
        groups += [spans[start : start + at_once] for start in range(0, len(spans), at_once)]
    return [spans.astype(np.int32) for spans in groups]


class _SpanGroup:
    """A batch of spans with the same number of queries, padded to the longest context."""

    def __init__(self, batch: HostBatch, spans: Ints, cache: Tensor, shape: AttentionShape) -> None:
        self._shape, window = shape, shape.window or int(batch.ends.max())
        rows = batch.first_rows[spans, None] + np.arange(batch.counts[spans[0]])  # [spans, tokens]
        begins, ends = np.maximum(0, batch.starts[spans, None] - window + 1), batch.ends[spans, None]
        context = begins + np.arange((ends - begins).max(), dtype=np.int32)  # [spans, context]
        # Padding repeats the sequence's own last slot: another sequence's could hold a NaN, which no mask removes.
        slots = batch.cache_slots(shape.page_layout, spans[:, None], np.minimum(context, ends - 1))
        slots = slots[:, None, :] + np.arange(len(cache))[:, None] * _slots_per_head(cache)  # [spans, heads, context]
        self.rows = torch.from_numpy(rows.ravel()).to(cache.device)
        self._slots, self._kv_shape = torch.from_numpy(slots.ravel()).to(cache.device), slots.shape
        distance = batch.positions[rows][:, None, :, None] - context[:, None, None, :]
        horizons = shape.horizons(batch)
        ahead = 0 if horizons is None else (horizons - batch.positions)[rows][:, None, :, None]
        self._visible = torch.from_numpy((distance >= -ahead) & (distance < window)).to(cache.device)

    def attend(self, queries: Tensor, flat_cache: Tensor, sinks: Tensor | None, selected: Tensor | None) -> Tensor:
        visible = self._visible
        if selected is not None:
            visible = visible & selected[self.rows, : visible.shape[-1]].view_as(visible)
        query = queries.index_select(0, self.rows).unflatten(0, (self._kv_shape[0], -1)).transpose(1, 2)
        key, value = flat_cache.index_select(0, self._slots).to(query.dtype).unflatten(0, self._kv_shape).unbind(3)
        scale, cap = self._shape.scale, self._shape.softcap
        if cap or sinks is not None:
            scores = query.unflatten(1, (key.shape[1], -1)) @ key[:, :, None].mT  # [spans, kv_heads, group, ...]
            scores = scores.mul_(scale / cap).tanh_().mul_(cap) if cap else scores.mul_(scale)
            scores.masked_fill_(~visible[:, None], -torch.inf)
            out: Tensor = (scores.softmax(-1) @ value[:, :, None]).flatten(1, 2)
            if sinks is not None:  # the share that the sink leaves to the keys
                out *= (scores.float().logsumexp(-1).flatten(1, 2) - sinks[:, None]).sigmoid()[..., None]
        else:
            out = scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)  # from [spans, heads, tokens, head_dim]


def _slots_per_head(cache: Tensor) -> int:
    return cache.stride(0) // cache.stride(1)
