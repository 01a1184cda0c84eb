"""Causal attention over paged KV, by gathering each sequence's rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import Ints, Layout


class GatheredAttention:
    """Works out one step's indices and masks once, for all its layers."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        # Single tokens are batched with those whose context is within a factor of two, which bounds the padding.
        single = layout.counts == 1
        size_class = np.log2(np.maximum(layout.ends, 128)).astype(np.int32)
        groups = [np.flatnonzero(single & (size_class == size)) for size in np.unique(size_class[single])]
        groups += [np.array([span]) for span in np.flatnonzero(~single)]
        self._groups = [_Group(layout, spans.astype(np.int32), device) for spans in groups]

    def __call__(self, qkv: Tensor, cache: Tensor) -> Tensor:
        queries = qkv[:, : -2 * cache.shape[2]]
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups:
            out.index_copy_(0, group.rows, group.attend(queries, cache))
        return out


class _Group:
    """Spans with equal numbers of tokens, padded to the longest context."""

    def __init__(self, layout: Layout, spans: Ints, device: torch.device) -> None:
        rows = layout.first_rows[spans, None] + np.arange(layout.counts[spans[0]])  # [spans, tokens]
        context = np.arange(layout.ends[spans].max(), dtype=np.int32)
        # Padding repeats a sequence's own last row: a stranger's could hold a NaN, which no mask removes.
        kv_rows = layout.locate(spans[:, None], np.minimum(context, layout.ends[spans, None] - 1))
        self.rows = torch.from_numpy(rows.ravel()).to(device)
        self._kv_rows = torch.from_numpy(kv_rows.ravel()).to(device)
        self._visible = torch.from_numpy(context <= layout.positions[rows][:, None, :, None]).to(device)
        self._spans = len(spans)

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        query = queries.index_select(0, self.rows).unflatten(0, (self._spans, -1)).transpose(1, 2)
        key, value = cache.index_select(0, self._kv_rows).unflatten(0, (self._spans, -1)).permute(2, 0, 3, 1, 4)
        out = scaled_dot_product_attention(query, key, value, self._visible, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)  # from [spans, heads, tokens, head_dim]
