"""The paged prefill attention kernel: causal flash attention for spans of several tokens."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, PageLayout, expand_counts
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.online_softmax import (
    LOG2_E,
    MAX_ACCUMULATOR_WIDTH,
    apply_gate,
    attend_block,
    attention_constants,
    cast_query,
    mask_head_padding,
)
from kvrelay.engine.layers.attention import AttentionShape

TILE_COLUMNS = tl.constexpr(4)
TILE = 128  # query tokens per tile
# BLOCK is the number of keys per iteration. SPLIT is the number of programs that share a tile, for each head.
LAUNCH = {"BLOCK": 64, "SPLIT": 1, "num_warps": 4, "num_stages": 3}
WIDE_LAUNCH = LAUNCH | {"num_warps": 8}  # for head sizes above 128, whose accumulators take twice the registers
FLOAT32_LAUNCH = LAUNCH | {"BLOCK": 16, "num_warps": 16}


def prefill_tiles(batch: HostBatch, page_layout: PageLayout, skipped: Ints) -> Ints:
    """One line per tile: (first query row, queries, first position, page table offset).

    Each span's first `skipped` tokens are left out.
    """
    counts = np.where(batch.counts > 1, batch.counts - skipped, 0)
    span, index = expand_counts(-(-counts // TILE))
    offset = skipped[span] + index * TILE
    queries = np.minimum(TILE, batch.counts[span] - offset)
    columns = (
        batch.first_rows[span] + offset,
        queries,
        batch.starts[span] + offset,
        batch.page_table_offsets(page_layout)[span],
    )
    tiles = np.stack(columns, axis=1, dtype=np.int32)
    return tiles[np.argsort(-tiles[:, 2], kind="stable")]  # long contexts first, so that short ones fill in


def prefill_attention(
    shape: AttentionShape,
    qkv: Tensor,
    cache: Tensor,
    out: Tensor,
    tiles: Tensor,
    pages: Tensor,
    scales: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Writes the tiles' rows of `out`. A line of zeros in `tiles` is padding."""
    launch, parts = _launch_options(qkv, cache), triton.cdiv(shape.head_dim, MAX_ACCUMULATOR_WIDTH)
    _prefill_attention_kernel[(shape.heads * launch["SPLIT"] * parts, len(tiles))](
        qkv,
        cache,
        cache.stride(0),
        out,
        tiles,
        pages,
        scales,
        sinks,
        WINDOW=shape.window,
        PARTS=parts,
        TILE=TILE // launch["SPLIT"],
        **attention_constants(shape),
        **launch,
    )


def _launch_options(qkv: Tensor, cache: Tensor) -> dict[str, int]:
    is_float32 = qkv.itemsize > 2
    if qkv.shape[2] <= 128:
        return FLOAT32_LAUNCH if is_float32 else LAUNCH
    is_hopper = compute_capability_major(qkv.device) == HOPPER
    if qkv.shape[2] > MAX_ACCUMULATOR_WIDTH:  # the queries of a whole tile take 128 KiB of shared memory
        if is_hopper and qkv.itemsize == cache.itemsize == 2:
            return WIDE_LAUNCH | {"BLOCK": 32}
        return WIDE_LAUNCH | {"BLOCK": 16} | ({"SPLIT": 8, "num_stages": 1} if is_float32 else {"SPLIT": 4})
    if is_hopper:
        return FLOAT32_LAUNCH if is_float32 else WIDE_LAUNCH
    # GPUs other than Hopper may have only 99 KiB of shared memory.
    return WIDE_LAUNCH | {"BLOCK": 16, "SPLIT": 4 if is_float32 else 1}


@triton.jit
def _prefill_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PARTS: tl.constexpr,  # of a head too wide for the registers. Each has its own program, which computes all scores.
    GATED: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """A program packs a few of a tile's tokens with all query heads of one KV head, so that little work is masked."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    program = tl.program_id(0) // PARTS
    first_dim = tl.program_id(0) % PARTS * (WIDTH // PARTS) if PARTS > 1 else None
    kv_head, first_query = program // (GROUP * SPLIT), program % (GROUP * SPLIT) * TILE
    entry = tiles + tl.program_id(1) * TILE_COLUMNS
    first_row, count, first_position = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first_query // GROUP >= count:
        return
    pages += tl.load(entry + 3)
    keys = cache + kv_head.to(tl.int64) * head_stride

    queries, dims = first_query + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    index, head = queries // GROUP, kv_head * GROUP + queries % GROUP
    rows, mask = (first_row + index).to(tl.int64), mask_head_padding(index < count, dims, DIM)
    query_at = qkv + (rows * ROW_HEADS + head * (1 + GATED)) * DIM
    query = cast_query(tl.load(query_at + dims, mask, 0.0), cache)
    # Finite with a sliding window: a query may see nothing of the first block, and inf - inf is NaN.
    row_max = tl.full([TILE], -float("inf") if WINDOW is None else -1e30, tl.float32)
    row_sum, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH // PARTS], tl.float32)
    if sinks is not None:  # start from the sink, as from a key whose value is 0
        row_max = tl.load(sinks + kv_head * GROUP + (first_query + tl.arange(0, TILE)) % GROUP).to(tl.float32) * LOG2_E
        row_sum += 1

    end = first_position + tl.minimum(count, tl.cdiv(first_query + TILE, GROUP))
    diagonal = (first_position + first_query // GROUP) // BLOCK * BLOCK  # the causal mask begins here
    # No query sees a key before `first`. All queries see the keys from `unmasked` to `diagonal`.
    first, unmasked = 0, 0
    if WINDOW is not None:
        first = tl.maximum(0, first_position + first_query // GROUP - WINDOW + 1)
        unmasked = tl.minimum(diagonal, tl.cdiv(tl.maximum(0, end - WINDOW), BLOCK) * BLOCK)
        for start in range(first // BLOCK * BLOCK, unmasked, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            visible = positions[None, :] > first_position + index - WINDOW
            row_max, row_sum, acc = attend_block(
                query, row_max, row_sum, acc, keys, pages, tl.maximum(positions, first), visible,
                first_dim, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
            )  # fmt: skip
    for start in range(unmasked, diagonal, BLOCK):
        row_max, row_sum, acc = attend_block(
            query, row_max, row_sum, acc, keys, pages, start + tl.arange(0, BLOCK), None,
            first_dim, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
        )  # fmt: skip
    for start in range(diagonal, end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        read, visible = tl.minimum(positions, end - 1), positions[None, :] <= first_position + index
        if WINDOW is not None:
            read, visible = tl.maximum(read, first), visible & (positions[None, :] > first_position + index - WINDOW)
        row_max, row_sum, acc = attend_block(
            query, row_max, row_sum, acc, keys, pages, read, visible,
            first_dim, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
        )  # fmt: skip
    if WINDOW is not None:
        row_sum = tl.where(row_sum > 0, row_sum, 1.0)  # a query that is padding may have seen nothing
    if scales is not None:
        row_sum /= tl.load(scales + KV_HEADS + kv_head)
    acc /= row_sum[:, None]
    if PARTS > 1:
        dims, mask = first_dim + tl.arange(0, WIDTH // PARTS)[None, :], index < count
    if GATED:
        acc = apply_gate(acc, query_at + DIM + dims, mask)
    tl.store(out + (rows * HEADS + head) * DIM + dims, acc, mask)
