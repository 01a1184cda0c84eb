"""Causal attention for spans of several tokens, over paged KV."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import Ints, Layout, expand
from kvrelay.engine.kernels.softmax import attend_block, score_scale, to_suit

TILE_COLUMNS = tl.constexpr(4)
TILE = 128  # queries
BLOCK = 64  # keys
LAUNCH = {"num_warps": 4, "num_stages": 3}


def prefill_tiles(layout: Layout, skipped: Ints) -> Ints:
    """Rows of (first query row, queries, first position, page offset), without each span's `skipped` first tokens."""
    counts = np.where(layout.counts > 1, layout.counts - skipped, 0)
    span, index = expand(-(-counts // TILE))
    offset = skipped[span] + index * TILE
    queries = np.minimum(TILE, layout.counts[span] - offset)
    columns = layout.first_rows[span] + offset, queries, layout.starts[span] + offset, layout.page_offsets[span]
    tiles = np.stack(columns, axis=1, dtype=np.int32)
    return tiles[np.argsort(-tiles[:, 2], kind="stable")]  # long contexts first, so that short ones fill in


def prefill_attention(
    qkv: Tensor, cache: Tensor, out: Tensor, tiles: Tensor, pages: Tensor, page: tuple[int, int]
) -> None:
    """A row of zeros in `tiles` is padding. `page` is its tokens, and the rows from one page to the next."""
    _, heads, head_dim = out.shape
    wide = head_dim > 128 or qkv.itemsize > 2  # then a block has to be smaller to fit into the registers
    _prefill[(heads, len(tiles))](
        *(qkv, cache, cache.stride(0), out, tiles, pages),
        *(score_scale(head_dim), heads, len(cache), head_dim, *page, TILE, 16 if wide else BLOCK),
        **LAUNCH | ({"num_warps": 16} if wide else {}),
    )


@triton.jit
def _prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a few of a tile's tokens with all the heads that share a key, so that little of it is masked."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, first_query = tl.program_id(0) // GROUP, tl.program_id(0) % GROUP * TILE
    entry = tiles + tl.program_id(1) * TILE_COLUMNS
    first_row, count, first_position = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first_query // GROUP >= count:
        return
    pages += tl.load(entry + 3)
    keys = cache + kv_head.to(tl.int64) * head_stride

    queries, dims = first_query + tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[None, :]
    index, head = queries // GROUP, kv_head * GROUP + queries % GROUP
    rows = (first_row + index).to(tl.int64)
    query = to_suit(tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * DIM + dims, index < count, 0.0), cache)
    peak = tl.full([TILE], -float("inf"), tl.float32)
    total, result = tl.zeros([TILE], tl.float32), tl.zeros([TILE, DIM], tl.float32)

    end = first_position + tl.minimum(count, tl.cdiv(first_query + TILE, GROUP))
    diagonal = (first_position + first_query // GROUP) // BLOCK * BLOCK  # all queries see all before this
    for start in range(0, diagonal, BLOCK):
        peak, total, result = attend_block(
            query, peak, total, result, keys, pages, start + tl.arange(0, BLOCK), end, end,
            False, SCALE, DIM, PAGE, PAGE_ROWS,
        )  # fmt: skip
    for start in range(diagonal, end, BLOCK):
        peak, total, result = attend_block(
            query, peak, total, result, keys, pages, start + tl.arange(0, BLOCK), end, first_position + index,
            True, SCALE, DIM, PAGE, PAGE_ROWS,
        )  # fmt: skip
    tl.store(out + (rows * HEADS + head) * DIM + dims, result / total[:, None], index < count)
