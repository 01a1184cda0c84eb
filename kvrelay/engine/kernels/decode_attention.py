"""Attention for spans of one token, split over the KV length so that any mix of contexts fills the card."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import Ints, Layout, expand
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.kernels.softmax import attend_block, constants, padded_width, to_suit, within
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.engine.layers.fp8 import FP8

PIECE_COLUMNS = tl.constexpr(6)
BLOCK = 32  # tokens, or 16 if their keys would take more than 8 KiB
PROGRAMS = 256  # that are enough to keep the memory system busy; twice as many, if each reads half the bytes
SHORTEST_PIECE = 64  # tokens; below this, merging costs more than splitting gains
STAGES = 5  # loads that go through a page table need five to be two deep


class DecodeAttention:
    """Cuts contexts into pieces of about equal length. The last piece of a context to finish merges them all."""

    def __init__(self, max_spans: int, shape: AttentionShape, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._constants = shape, constants(shape)
        self._target_pieces = max(1, PROGRAMS * (2 if kv_dtype == FP8 else 1) // shape.kv_heads)
        pieces = self.max_pieces(max_spans)
        self._partial = torch.empty(pieces, shape.heads, padded_width(shape.head_dim), device=device)
        self._log_totals = torch.empty(pieces, shape.heads, device=device)
        self._finished = torch.zeros(pieces, shape.kv_heads, dtype=torch.int32, device=device)

    def max_pieces(self, spans: int) -> int:
        return spans + self._target_pieces

    def pieces(self, layout: Layout) -> Ints:
        """Rows of (query row, page offset, begin, end, the context's first piece, its number of pieces)."""
        spans = (layout.counts == 1).nonzero()[0]
        spans = spans[(-layout.ends[spans]).argsort(kind="stable")]  # long ones first, so that short ones fill in
        ends = layout.ends[spans]
        seen = np.minimum(ends, self._shape.window or ends)
        longest = max(SHORTEST_PIECE, int(seen.sum()) / self._target_pieces)
        blocks = -(-seen // BLOCK)
        blocks_each = -(-blocks // np.maximum(1, np.rint(seen / longest)).astype(np.int32))
        counts = -(-blocks // blocks_each)
        context, index = expand(counts)
        span, length = spans[context], blocks_each[context] * BLOCK
        begin = (ends - seen)[context] + index * length
        end, first_piece = np.minimum(begin + length, ends[context]), np.arange(len(index)) - index
        offset = layout.offsets(self._shape.place)[span]
        columns = layout.first_rows[span], offset, begin, end, first_piece, counts[context]
        return np.array(columns, np.int32).T.copy()

    def __call__(self, qkv: Tensor, cache: Tensor, out: Tensor, pieces: Tensor, pages: Tensor) -> None:
        """A row of zeros in `pieces` is padding."""
        heads, kv_heads, head_dim = self._shape[:3]
        group = triton.next_power_of_2(heads // kv_heads)
        _decode[(kv_heads, len(pieces))](
            *(qkv, cache, cache.stride(0), out, pieces, pages, self._partial, self._log_totals, self._finished),
            GROUP=group,
            TILE=max(16, group),
            BLOCK=max(16, min(BLOCK, 8192 // (padded_width(head_dim) * qkv.itemsize))),
            **self._constants,
            num_warps=min(8, max(1, group // 16)),
            num_stages=STAGES,
            **early_launch(qkv.device),
        )


@triton.jit
def _decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    finished: tl.tensor,
    SCALE: tl.constexpr,
    SQUEEZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads per KV head, rounded up to a power of two
    TILE: tl.constexpr,  # the same, but at least the 16 rows that a matrix product needs
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    entry = pieces + piece * PIECE_COLUMNS
    row, pages = tl.load(entry), pages + tl.load(entry + 1)
    begin, end, first_piece, count = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    await_inputs(EARLY)
    if count == 0:
        return

    keys, first_head = cache + kv_head.to(tl.int64) * head_stride, kv_head * (HEADS // KV_HEADS)
    heads, real = first_head + tl.arange(0, TILE), tl.arange(0, TILE) < HEADS // KV_HEADS
    dims = tl.arange(0, WIDTH)[None, :]
    inside = within(real[:, None], dims, DIM)
    query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + heads[:, None]) * DIM + dims, inside, 0.0)
    query = to_suit(query, cache)
    peak = tl.full([TILE], -float("inf"), tl.float32)
    total, result = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(begin, end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        peak, total, result = attend_block(
            query, peak, total, result, keys, pages, tl.minimum(positions, end - 1), positions[None, :] <= end - 1,
            SCALE, SQUEEZE, DIM, PAGE, PAGE_ROWS,
        )  # fmt: skip
    result /= total[:, None]

    out += row * HEADS * DIM
    if count == 1:
        tl.store(out + heads[:, None] * DIM + dims, result, inside)
    else:
        tl.store(partial + (piece * HEADS + heads[:, None]) * WIDTH + dims, result, real[:, None])
        tl.store(log_totals + piece * HEADS + heads, peak + tl.log2(total), real)
        tl.debug_barrier()  # every thread's stores come before the one thread's atomic
        counter = finished + first_piece * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") == count - 1:
            tl.store(counter, 0)
            _merge(out, partial, log_totals, first_piece, count, first_head, HEADS, KV_HEADS, DIM, WIDTH, GROUP)


@triton.jit
def _merge(
    out: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    first_piece: tl.tensor,
    count: tl.tensor,
    first_head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A softmax over the pieces, a few at a time. Other programs wrote them, so the loads bypass L1."""
    AT_ONCE: tl.constexpr = max(1, min(8, 4096 // (GROUP * WIDTH)))  # more would not fit into the registers
    members, dims = tl.arange(0, GROUP), tl.arange(0, WIDTH)
    heads = first_head + tl.minimum(members, HEADS // KV_HEADS - 1)
    peak = tl.full([GROUP], -float("inf"), tl.float32)
    total, result = tl.zeros([GROUP], tl.float32), tl.zeros([GROUP, WIDTH], tl.float32)
    for start in range(0, count, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)[:, None]
        at = (first_piece + index) * HEADS + heads[None, :]  # [AT_ONCE, GROUP]
        logs = tl.load(log_totals + at, index < count, -float("inf"), cache_modifier=".cg")
        values = tl.load(partial + at[:, :, None] * WIDTH + dims, index[:, :, None] < count, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
        result = result * decay[:, None] + tl.sum(values * weights[:, :, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
    inside = within(members[:, None] < HEADS // KV_HEADS, dims, DIM)
    tl.store(out + heads[:, None] * DIM + dims, result / total[:, None], inside)
