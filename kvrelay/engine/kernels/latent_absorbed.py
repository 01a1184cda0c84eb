"""Latent attention in the absorbed form, row by row, split over the context so that even one row fills the card."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import Ints, Layout, expand
from kvrelay.engine.kernels.head_product import head_product
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.kernels.softmax import to_suit
from kvrelay.engine.layers.latent import LatentShape
from kvrelay.engine.planner import Room

PIECE_COLUMNS = tl.constexpr(6)
BLOCK = 32  # tokens, or 16 in float32
PROGRAMS = 264  # two for each multiprocessor of an H100, which is what its shared memory holds
_MERGED = 256  # values of a result that one program merges


class AbsorbedAttention:
    def __init__(self, shape: LatentShape, is_hopper: bool, dtype: torch.dtype, device: torch.device) -> None:
        is_roomy = is_hopper and dtype.itemsize == 2
        self._stages = 3 if is_hopper or dtype.itemsize == 2 else 2  # others may have only 99 KiB of shared memory
        self._shape, self._heads = shape, 32 if is_roomy and shape.heads > 16 else 16  # of a program
        self._target_pieces = max(2, PROGRAMS // triton.cdiv(shape.heads, self._heads))
        self._partial = torch.empty(self._target_pieces, shape.heads, shape.rank, device=device)
        self._log_totals = torch.empty(self._target_pieces, shape.heads, device=device)

    def room(self, rows: int) -> Room:
        pieces, merges = rows - 1 + self._target_pieces, min(rows, self._target_pieces // 2)
        return {"rows": rows, "pieces": pieces * PIECE_COLUMNS.value, "merges": 2 * merges}

    def tables(self, layout: Layout, rows: NDArray[np.intp]) -> dict[str, Ints]:
        """Long contexts come first. So the split ones do, and merge `i` is for `rows[i]`; their pieces fit the buffers.

        A piece is (index in `rows`, row, page offset, begin, end, its context's pieces); a merge (first piece, pieces).
        """
        rows = rows[np.argsort(-layout.positions[rows], kind="stable")]
        ends = layout.positions[rows] + 1
        blocks = -(-ends // BLOCK)
        shortest = max(1, int(blocks.sum()) / self._target_pieces)
        blocks_each = -(-blocks // np.maximum(1, blocks / shortest).astype(np.int32))
        counts = -(-blocks // blocks_each)
        context, index = expand(counts)
        row, length = rows[context], blocks_each[context] * BLOCK
        begin, end = index * length, np.minimum((index + 1) * length, ends[context])
        pieces = context, row, layout.page_offsets[layout.row_spans[row]], begin, end, counts[context]
        merges = np.stack([np.flatnonzero(index == 0), counts], axis=1, dtype=np.int32)[counts > 1]
        return {"rows": rows.astype(np.int32), "pieces": np.stack(pieces, axis=1, dtype=np.int32), "merges": merges}

    def __call__(
        self, queries: Tensor, expansion: Tensor, cache: Tensor, out: Tensor, tables: dict[str, Tensor], pages: Tensor
    ) -> None:
        """Writes the tables' rows of `out`. A piece or a merge of zeros is padding."""
        shape, rows, early = self._shape, tables["rows"], early_launch(out.device)
        absorbed = queries.new_empty(len(rows), shape.heads, shape.rank)  # each query, and then its result
        head_product(queries, expansion[:, : shape.plain], absorbed, rows, gathers=True)
        _attend[(len(tables["pieces"]) // PIECE_COLUMNS.value * triton.cdiv(shape.heads, self._heads),)](
            *(absorbed, queries, cache, tables["pieces"], pages, self._partial, self._log_totals, queries.stride(0)),
            *(shape.scale * math.log2(math.e), *shape[:4], *shape.place[:2], self._heads),
            16 if out.itemsize > 2 else BLOCK,
            num_warps=4,
            num_stages=self._stages,
            **early,
        )
        if merges := len(tables["merges"]) // 2:
            width = min(_MERGED, shape.rank)
            _merge[(shape.heads, merges, shape.rank // width)](
                absorbed, tables["merges"], self._partial, self._log_totals, shape.heads, shape.rank, width, **early
            )
        head_product(absorbed, expansion[:, shape.plain :].mT, out, rows, gathers=False)


@triton.jit
def _attend(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    pieces: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    query_stride: tl.tensor,
    SCALE: tl.constexpr,  # to units of log 2
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,  # heads
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A latent is both key and value to all heads, so a block of them is read once for two products."""
    TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    piece, heads = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    entry, real = pieces + piece * PIECE_COLUMNS, heads < HEADS
    index, row, pages = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), pages + tl.load(entry + 2)
    begin, end, count = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    ranks, turning, tokens = tl.arange(0, RANK), tl.arange(0, ROTATED), tl.arange(0, BLOCK)
    await_inputs(EARLY)
    if count == 0:
        return

    absorbed += (index * HEADS + heads[:, None]) * RANK + ranks[None, :]
    queries += row * query_stride + heads[:, None] * (PLAIN + ROTATED) + PLAIN + turning[None, :]
    query = to_suit(tl.load(absorbed, real[:, None], 0.0), cache)
    rotated = to_suit(tl.load(queries, real[:, None], 0.0), cache)
    peak, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, RANK], tl.float32)
    rows = _locate(pages, begin + tokens, end, PAGE, PAGE_ROWS)
    for start in range(begin, end, BLOCK):
        at = cache + rows.to(tl.int64)[:, None] * (RANK + ROTATED)
        latents = tl.load(at + ranks[None, :]).to(query.dtype)
        keys = tl.load(at + RANK + turning[None, :]).to(query.dtype)
        rows = _locate(pages, start + BLOCK + tokens, end, PAGE, PAGE_ROWS)  # a turn ahead, to cost no stage
        scores = tl.dot(rotated, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where((start + tokens < end)[None, :], scores * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        result = tl.dot(weights.to(query.dtype), latents, result * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    result /= total[:, None]
    if count == 1:
        tl.store(absorbed, result, real[:, None])
    else:
        tl.store(partial + (piece * HEADS + heads[:, None]) * RANK + ranks[None, :], result, real[:, None])
        tl.store(log_totals + piece * HEADS + heads, peak + tl.log2(total), real)


@triton.jit
def _locate(
    pages: tl.tensor, positions: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    """Past the end, the last row again: a stranger's could hold a NaN, which a weight of 0 does not remove."""
    read = tl.minimum(positions, end - 1).to(tl.uint32)  # which divides faster
    return tl.load(pages + read // PAGE) * PAGE_ROWS + (read % PAGE).to(tl.int32)


@triton.jit
def _merge(
    absorbed: tl.tensor,
    merges: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A softmax over the pieces of one head of one row. They are too large for the last to finish to merge them all."""
    AT_ONCE: tl.constexpr = 32
    head, index, ranks = tl.program_id(0), tl.program_id(1), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    first, count = tl.load(merges + 2 * index), tl.load(merges + 2 * index + 1)
    await_inputs(EARLY, BRIEF=True)
    if count == 0:
        return
    peak, total, result = -float("inf"), 0.0, tl.zeros([WIDTH], tl.float32)
    for start in range(0, count, AT_ONCE):
        pieces = start + tl.arange(0, AT_ONCE)[:, None]
        at = (first + pieces) * HEADS + head
        logs = tl.load(log_totals + at, pieces < count, -float("inf"))
        values = tl.load(partial + at * RANK + ranks[None, :], pieces < count, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, total, result = new_peak, total * decay + tl.sum(weights), result * decay + tl.sum(values * weights, 0)
    tl.store(absorbed + (index * HEADS + head) * RANK + ranks, result / total)
