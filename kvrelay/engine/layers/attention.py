"""Causal attention over paged KV: what a layer asks for, and how a CPU does it, by gathering each sequence's rows."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import Ints, Layout, Place
from kvrelay.engine.planner import Plan, Planner
from kvrelay.engine.sizing import Sizes

_GATHERED_TOKENS = 8192  # at a time, about; a shared prefix is gathered once for each sequence


class AttentionShape(NamedTuple):
    """Of one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float | None
    window: int | None  # pages before it are no longer the sequence's
    place: Place


class Attention(Planner, ABC):
    kv_rows: Tensor  # [rows], where each token's KV is stored; -1 for padding

    def __init__(self, shape: AttentionShape, sizes: Sizes) -> None:
        self.shape, self.sizes = shape, sizes

    @abstractmethod
    def attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        """[rows, heads, head_dim], from the queries of `qkv`, whose keys and values are in `cache` already."""


class GatheredAttention(Attention):
    """Works out one step's indices and masks once, for all its layers."""

    def plan(self, layout: Layout) -> Plan:
        return Plan({"kv_rows": layout.kv_rows(self.shape.place)}, layout)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self.kv_rows, self._layout, self._groups = tables["kv_rows"].long(), loose, list[_Group]()

    def attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        self._groups = self._groups or [
            _Group(self._layout, spans, cache, self.shape) for spans in _alike(self._layout)
        ]
        kv_heads, rows, _, head_dim = cache.shape
        queries = qkv[:, : -2 * kv_heads]
        # As one list of rows over all heads: torch gathers quickly only along the first dimension.
        flat = cache.as_strided(((kv_heads - 1) * _head_rows(cache) + rows, 2, head_dim), cache.stride()[1:])
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups:
            out.index_copy_(0, group.rows, group.attend(queries, flat))
        return out


def _alike(layout: Layout) -> list[Ints]:
    """Single tokens are batched with those whose context is within a factor of two, which bounds the padding."""
    single = layout.counts == 1
    size_class = np.log2(np.maximum(layout.ends, 128)).astype(np.int32)
    groups = [np.array([span]) for span in np.flatnonzero(~single)]
    for size in np.unique(size_class[single]):
        spans, at_once = np.flatnonzero(single & (size_class == size)), max(1, _GATHERED_TOKENS >> size)
        groups += [spans[start : start + at_once] for start in range(0, len(spans), at_once)]
    return [spans.astype(np.int32) for spans in groups]


class _Group:
    """Spans with equal numbers of tokens, padded to the longest context."""

    def __init__(self, layout: Layout, spans: Ints, cache: Tensor, shape: AttentionShape) -> None:
        self._shape, window = shape, shape.window or int(layout.ends.max())
        rows = layout.first_rows[spans, None] + np.arange(layout.counts[spans[0]])  # [spans, tokens]
        begins, ends = np.maximum(0, layout.starts[spans, None] - window + 1), layout.ends[spans, None]
        context = begins + np.arange((ends - begins).max(), dtype=np.int32)  # [spans, context]
        # Padding repeats a sequence's own last row: a stranger's could hold a NaN, which no mask removes.
        kv_rows = layout.locate(shape.place, spans[:, None], np.minimum(context, ends - 1))
        kv_rows = kv_rows[:, None, :] + np.arange(len(cache))[:, None] * _head_rows(cache)  # [spans, heads, context]
        self.rows = torch.from_numpy(rows.ravel()).to(cache.device)
        self._kv_rows, self._kv_shape = torch.from_numpy(kv_rows.ravel()).to(cache.device), kv_rows.shape
        behind = layout.positions[rows][:, None, :, None] - context[:, None, None, :]
        self._visible = torch.from_numpy((behind >= 0) & (behind < window)).to(cache.device)

    def attend(self, queries: Tensor, flat_cache: Tensor) -> Tensor:
        query = queries.index_select(0, self.rows).unflatten(0, (self._kv_shape[0], -1)).transpose(1, 2)
        key, value = flat_cache.index_select(0, self._kv_rows).to(query.dtype).unflatten(0, self._kv_shape).unbind(3)
        scale, cap = self._shape.scale, self._shape.softcap
        if cap:
            scores = query.unflatten(1, (key.shape[1], -1)) @ key[:, :, None].mT  # [spans, kv_heads, group, ...]
            scores.mul_(scale / cap).tanh_().mul_(cap).masked_fill_(~self._visible[:, None], -torch.inf)
            out: Tensor = (scores.softmax(-1) @ value[:, :, None]).flatten(1, 2)
        else:
            out = scaled_dot_product_attention(query, key, value, self._visible, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)  # from [spans, heads, tokens, head_dim]


def _head_rows(cache: Tensor) -> int:
    return cache.stride(0) // cache.stride(1)
