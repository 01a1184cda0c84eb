"""Carries all that a step needs to the GPU in one copy, into a buffer whose address CUDA graphs can keep."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.batch import SAMPLING_COLUMNS, Batch, Layout
from kvrelay.engine.kernels.decode_attention import PIECE_COLUMNS, DecodeAttention
from kvrelay.engine.kernels.dense_attention import dense_attention, dense_lengths
from kvrelay.engine.kernels.prefill_attention import TILE_COLUMNS, prefill_attention, prefill_tiles
from kvrelay.engine.sizing import Sizes


class Shape(NamedTuple):
    """The lengths of a step's tables. A step runs in any shape that is no smaller; the rest is padding."""

    rows: int
    spans: int
    pieces: int  # for decode attention
    tiles: int  # for prefill attention

    def holds(self, other: "Shape") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))

    def places(self) -> tuple[dict[str, slice], int]:
        """Where each table lies in the buffer, and where the pages begin. All start at multiples of 16 bytes."""
        lengths = {
            "tokens": self.rows,
            "positions": self.rows,
            "kv_rows": self.rows,
            "last_rows": self.spans,
            "sampling": self.spans * SAMPLING_COLUMNS,
            "pieces": self.pieces * PIECE_COLUMNS.value,
            "tiles": self.tiles * TILE_COLUMNS.value,
        }
        places, start = {}, 0
        for name, length in lengths.items():
            places[name] = slice(start, start + length)
            start += -(-length // 4) * 4
        return places, start


@dataclass(slots=True)
class Work:
    """A step on the host, with its attention cut up for the kernels."""

    shape: Shape
    tables: dict[str, np.ndarray]
    pages: np.ndarray
    dense: list[slice]  # rows


class Staging:
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self._heads, self._page = config.num_attention_heads, (sizes.page_size, sizes.page_rows)
        # cuDNN's attention is tuned for 16-bit types on Hopper and later.
        hopper = torch.cuda.get_device_capability(sizes.device) >= (9, 0)
        self.uses_cudnn = hopper and sizes.precision.dtype.itemsize == 2 and config.head_dim <= 128
        self.decode_attention = DecodeAttention(
            sizes.max_spans,
            self._heads,
            config.num_key_value_heads,
            config.head_dim,
            sizes.precision.kv_dtype,
            sizes.device,
        )
        rows = max(sizes.step_tokens, sizes.max_spans)
        _, tables = Shape(rows, sizes.max_spans, self.decode_attention.max_pieces(sizes.max_spans), rows).places()
        pages = sizes.max_spans * -(-sizes.max_tokens // sizes.page_size)
        self._buffer = torch.zeros(tables + pages, dtype=torch.int32, device=sizes.device)

    def divide(self, layout: Layout) -> Work:
        lengths = dense_lengths(layout) * self.uses_cudnn
        dense = [slice(int(layout.first_rows[i]), int(layout.first_rows[i] + lengths[i])) for i in lengths.nonzero()[0]]
        pieces, tiles = self.decode_attention.pieces(layout), prefill_tiles(layout, lengths)
        tables = {
            "tokens": layout.tokens,
            "positions": layout.positions,
            "kv_rows": layout.kv_rows,
            "last_rows": layout.last_rows,
            "sampling": layout.sampling,
            "pieces": pieces,
            "tiles": tiles,
        }
        return Work(Shape(len(layout.tokens), len(layout.counts), len(pieces), len(tiles)), tables, layout.pages, dense)

    def upload(self, shape: Shape, work: Work | None) -> None:
        """Queues the copy behind the steps in flight. Without `work`, the step is all padding."""
        places, pages_start = shape.places()
        # Torch's pinned allocator does not reuse a block before the copy from it has finished.
        pinned = torch.empty(pages_start + (len(work.pages) if work else 0), dtype=torch.int32, pin_memory=True)
        host = pinned.numpy()
        host[:pages_start] = 0
        host[places["kv_rows"]] = -1
        if work:
            host[pages_start:] = work.pages
            for name, table in work.tables.items():
                host[places[name]][: table.size] = table.ravel()
        self._buffer[: len(pinned)].copy_(pinned, non_blocking=True)

    def batch(self, shape: Shape, dense: list[slice]) -> Batch:
        """Views of the buffer, which show whatever was last uploaded in this shape."""
        places, pages_start = shape.places()
        table = {name: self._buffer[place] for name, place in places.items()}
        pieces, tiles = table["pieces"].view(-1, PIECE_COLUMNS.value), table["tiles"].view(-1, TILE_COLUMNS.value)
        return Batch(
            tokens=table["tokens"],
            positions=table["positions"],
            kv_rows=table["kv_rows"],
            last_rows=table["last_rows"] if shape.tiles or dense else None,
            sampling=table["sampling"].view(-1, SAMPLING_COLUMNS),
            attend=partial(self._attend, pieces, tiles, dense, self._buffer[pages_start:]),
        )

    def _attend(
        self, pieces: Tensor, tiles: Tensor, dense: list[slice], pages: Tensor, qkv: Tensor, cache: Tensor
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), self._heads, qkv.shape[2])
        if len(pieces):
            self.decode_attention(qkv, cache, out, pieces, pages, self._page)
        if len(tiles):
            prefill_attention(qkv, cache, out, tiles, pages, self._page)
        for rows in dense:
            dense_attention(qkv[rows], out[rows])
        return out
