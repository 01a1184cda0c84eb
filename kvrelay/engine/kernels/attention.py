"""Cuts a step's attention up for the three kernels that do it on a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import Layout
from kvrelay.engine.devices import HOPPER, generation
from kvrelay.engine.kernels.decode_attention import PIECE_COLUMNS, DecodeAttention
from kvrelay.engine.kernels.dense_attention import SHORTEST, STRIDE, dense_attention, dense_lengths
from kvrelay.engine.kernels.prefill_attention import TILE_COLUMNS, prefill_attention, prefill_tiles
from kvrelay.engine.layers.attention import Attention, AttentionShape
from kvrelay.engine.planner import GraphSize, Plan, Room
from kvrelay.engine.sizing import Sizes
from kvrelay.protocol.errors import StartupError

_NO_TILES = np.empty((0, TILE_COLUMNS.value), np.int32)


class PagedAttention(Attention):
    """Paged attention on a GPU. Decode spans, prefill tiles and the start of long prompts each have a kernel."""

    padding = {"kv_rows": -1}

    def __init__(self, shape: AttentionShape, sizes: Sizes) -> None:
        super().__init__(shape, sizes)
        if shape.head_dim > 256:
            raise StartupError(f"on a GPU, head_dim must be at most 256, not {shape.head_dim}")
        # cuDNN's attention is tuned for 16-bit types on Hopper and later.
        cudnn_supports = shape.head_dim <= 128 and shape.head_dim % 8 == 0 and not shape.softcap
        self._uses_cudnn = generation(sizes.device) >= HOPPER and cudnn_supports and sizes.precision.dtype.itemsize == 2
        self._decode = DecodeAttention(sizes.max_spans, shape, sizes.precision.kv_dtype, sizes.device)

    def rooms(self, size: GraphSize) -> list[Room]:
        splits = self._decode.max_pieces(size.spans) * PIECE_COLUMNS.value
        return [{"kv_rows": size.rows, "splits": splits, "tiles": size.tiles * TILE_COLUMNS.value}]

    def plan(self, layout: Layout) -> Plan:
        tables = {"kv_rows": layout.kv_rows(self.shape.place), "splits": self._decode.pieces(layout)}
        if layout.only_single_tokens:
            return Plan(tables | {"tiles": _NO_TILES})
        lengths = dense_lengths(layout, self.shape.window) * self._uses_cudnn
        cudnn_rows = [
            slice(int(layout.first_rows[i]), int(layout.first_rows[i] + lengths[i])) for i in lengths.nonzero()[0]
        ]
        return Plan(tables | {"tiles": prefill_tiles(layout, self.shape.place, lengths)}, cudnn_rows or None)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self.kv_rows, self._pages, self._cudnn_rows = tables["kv_rows"], pages, loose or []
        self._splits = tables["splits"].view(-1, PIECE_COLUMNS.value)
        self._tiles = tables["tiles"].view(-1, TILE_COLUMNS.value)

    def attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), self.shape.heads, self.shape.head_dim)
        if len(self._splits):
            self._decode(qkv, cache, out, self._splits, self._pages)
        if len(self._tiles):
            prefill_attention(self.shape, qkv, cache, out, self._tiles, self._pages)
        for rows in self._cudnn_rows:
            dense_attention(qkv[rows], out[rows], self.shape.scale)
        return out

    def warm_up(self, most_rows: int) -> None:
        """Runs each length that cuDNN can get, because it builds a plan for each."""
        heads, kv_heads, head_dim, scale = self.shape[:4]
        like = torch.empty(0, dtype=self.sizes.precision.dtype, device=self.sizes.device)
        for rows in (
            range(SHORTEST, min(most_rows, self.shape.window or most_rows) + 1, STRIDE) if self._uses_cudnn else ()
        ):
            qkv = like.new_zeros(rows, heads + 2 * kv_heads, head_dim)
            dense_attention(qkv, like.new_empty(rows, heads, head_dim), scale)
