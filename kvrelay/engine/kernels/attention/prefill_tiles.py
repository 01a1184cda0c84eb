"""The tiles of prefill attention: how a step's spans are cut into work for the SMs, and how split tiles are merged.

A tile is a few tokens of one span, with all the query heads that share one KV head, and a range of keys. Where whole
tiles would leave SMs idle, as those of a short chunk with a long context do, they are split along the context.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import GraphSize, HostBatch, Ints, TableCapacity, expand_counts
from kvrelay.engine.kernels.attention.online_softmax import LOG2_E, mask_head_padding, padded_width
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.protocol.errors import StartupError

TILE_COLUMNS, MERGE_COLUMNS = tl.constexpr(8), tl.constexpr(5)
TILE_QUERIES = tl.constexpr(128)  # a query is one head of one token
KEY_BLOCK = tl.constexpr(128)  # contexts are split at multiples of this
MIN_SPLIT_BLOCKS = 4  # at least 3, so that every query of a tile sees a key in each of its splits
MAX_SPLITS = 32  # of one tile
MAX_WAVES = 4  # of splits. A wave is one tile or split for each SM.
SPLIT_COST_BLOCKS = 3  # starting, storing and merging a split takes about as long as this many blocks
MERGE_BYTES = 8192  # what one program reads of each split


class Partials(NamedTuple):
    """The results of splits, each normalized by its own sum."""

    values: Tensor  # [splits, TILE_QUERIES, head_dim]
    lse: Tensor  # [splits, TILE_QUERIES], the log-sum-exp in base 2


class PrefillTiler:
    """Cuts spans of several tokens into tiles for a GPU that runs `programs` of them at once."""

    def __init__(self, shape: AttentionShape, programs: int) -> None:
        if (group := shape.heads // shape.kv_heads) > TILE_QUERIES.value:
            raise StartupError(f"on a GPU, at most {TILE_QUERIES.value} query heads can share a KV head, not {group}")
        self._shape, self._programs = shape, programs
        self._tokens = TILE_QUERIES.value // group  # of one tile
        self._max_splits = MAX_WAVES * programs

    def allocate_partials(self, dtype: torch.dtype, device: torch.device) -> Partials:
        lse = torch.empty(self._max_splits, TILE_QUERIES.value, device=device)
        return Partials(lse.new_empty(*lse.shape, self._shape.head_dim, dtype=dtype), lse)

    def capacity(self, size: GraphSize) -> TableCapacity:
        if not size.tiles:
            return {"tiles": 0, "merges": 0}
        whole = (size.rows // self._tokens + size.tiles) * self._shape.kv_heads  # each span may end in a short tile
        merges = min(whole, self._max_splits // 2)
        return {"tiles": (whole + self._max_splits) * TILE_COLUMNS.value, "merges": merges * MERGE_COLUMNS.value}

    def tables(
        self, batch: HostBatch, skipped: Ints, horizons: Ints | None = None, beside: float = 0
    ) -> dict[str, Ints]:
        """A line for each tile or split, as `load_tile` reads it, and a line for each tile whose splits are merged.

        Each span's first `skipped` tokens are left out. Tiles are sorted by their length rounded to a power of two, so
        that short ones fill in, and those that read the same keys stay neighbors and find them in L2. With `horizons`,
        the last position that each row sees, no tile is split, as some of its queries could see nothing of a split.

        `beside` is the cost of decode attention that runs at the same time, in keys of one tile. The SMs are then
        divided by cost, and the table `prefill_sms` has the number that the tiles get.
        """
        kv_heads, window = self._shape.kv_heads, self._shape.window
        spans = (batch.counts > np.maximum(1, skipped)).nonzero()[0]
        spans = spans[(-batch.ends[spans]).argsort(kind="stable")].repeat(kv_heads)
        tiles_each = -((skipped - batch.counts)[spans] // self._tokens)
        owner, index = expand_counts(tiles_each)
        span, kv_head = spans[owner], owner % kv_heads
        offset = skipped[span] + (tiles_each[owner] - 1 - index) * self._tokens
        row, position = batch.first_rows[span] + offset, batch.starts[span] + offset
        count = np.minimum(self._tokens, batch.counts[span] - offset)
        first_block = np.maximum(0, position + 1 - (window or position + 1)) // KEY_BLOCK.value
        keys_end = position + count if horizons is None else horizons[row + count - 1] + 1
        blocks = -(-keys_end // KEY_BLOCK.value) - first_block

        cost = (blocks + SPLIT_COST_BLOCKS).sum() * KEY_BLOCK.value
        programs = max(1, int(self._programs * cost / (cost + beside))) if beside else self._programs
        order, splits = (-np.ceil(np.log2(blocks))).argsort(kind="stable"), np.ones_like(blocks)
        if horizons is None:
            splits[order] = self._split_counts(blocks[order], programs)
        place, split = expand_counts(splits[order])
        tile = order[place]
        begin, end = (
            (first_block[tile] + blocks[tile] * bound // splits[tile]) * KEY_BLOCK.value for bound in (split, split + 1)
        )
        is_split = splits[tile] > 1
        partial = is_split.cumsum() * is_split - 1
        page_offset = batch.page_table_offsets(self._shape.page_layout)[span]
        whole = np.array([row, count, position, page_offset, kv_head])[:, tile]
        tiles = np.vstack([whole, begin, np.minimum(end, keys_end[tile]), partial], dtype=np.int32)
        merges = np.array([row[tile], count[tile], kv_head[tile], partial, splits[tile]], np.int32)
        tables = {"tiles": tiles.T.copy(), "merges": merges.T[is_split & (split == 0)].copy()}
        return tables | {"prefill_sms": np.array([programs], np.int32)} if beside else tables

    def _split_counts(self, blocks: Ints, programs: int) -> Ints:
        """Long tiles stay whole while they fill waves. The rest are split evenly, in the way that finishes soonest."""
        counts = np.ones_like(blocks)
        whole = np.count_nonzero(2 * blocks > blocks.max(initial=0)) // programs * programs
        rest = blocks[whole:]
        if (longest := rest.max(initial=0)) < 2 * MIN_SPLIT_BLOCKS:
            return counts
        lengths = longest / np.arange(1, min(MAX_SPLITS, longest // MIN_SPLIT_BLOCKS) + 1)
        choices = np.rint(rest / lengths[:, None])  # 0 for a tile that is too short to matter
        waves = np.ceil(choices.sum(axis=1) / programs)
        times = np.where(waves <= MAX_WAVES, waves * (lengths + SPLIT_COST_BLOCKS), np.inf)
        counts[whole:] = np.minimum(choices[times.argmin()], rest // MIN_SPLIT_BLOCKS).clip(1)
        return counts


@triton.jit
def is_tile(tiles: tl.tensor, index: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """Whether the table has this line, and it is not padding. Padding is zeros, at the table's end."""
    return tl.load(tiles + index * TILE_COLUMNS + 1, index < tile_count, 0) > 0


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's line. Its keys are those from `begin` to `end`. `partial` is where a split's result goes, or else -1."""
    at = tiles + index * TILE_COLUMNS
    first_row, count, first_position, page_offset = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    kv_head, begin, end, partial = tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7)
    return first_row, count, first_position, page_offset, kv_head, begin, end, partial


@triton.jit
def locate_queries(
    queries: tl.tensor, first_row: tl.tensor, count: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For these queries of a tile: the row, the head, and whether the tile has such a query."""
    return (first_row + queries // GROUP).to(tl.int64), kv_head * GROUP + queries % GROUP, queries // GROUP < count


@triton.jit
def first_visible_key(begin: tl.tensor, position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first key from `begin` on that a query at this position sees."""
    return begin if WINDOW is None else tl.maximum(begin, position - WINDOW + 1)


@triton.jit
def start_from_sinks(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    sinks: tl.tensor,  # points at each query's
    begin: tl.tensor,
    first_position: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first split starts its softmax from the sink, as from a key whose value is 0."""
    is_first = begin <= first_visible_key(0, first_position, WINDOW)
    return tl.where(is_first, tl.load(sinks).to(tl.float32) * LOG2_E, row_max), row_sum + is_first


@triton.jit
def store_result(
    result: tl.tensor,  # [queries, dims]
    row_lse: tl.tensor,  # [queries]
    queries: tl.tensor,
    dims: tl.tensor,  # [1, dims]
    tiles: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Stores a whole tile's result in `out`, and a split's among the partials."""
    first_row, count, _, _, kv_head, _, _, split = load_tile(tiles, index)
    rows, heads, real = locate_queries(queries, first_row, count, kv_head, HEADS // KV_HEADS)
    mask = mask_head_padding(real[:, None], dims, DIM)
    if split < 0:
        tl.store(out + ((rows * HEADS + heads) * DIM)[:, None] + dims, result, mask)
    else:
        tl.store(partial + ((split * TILE_QUERIES + queries) * DIM)[:, None] + dims, result, mask)
        tl.store(lse + split * TILE_QUERIES + queries, row_lse, real)


def merge_splits(shape: AttentionShape, partials: Partials, merges: Tensor, out: Tensor) -> None:
    """Writes the split tiles' part of `out`. A line of zeros in `merges` is padding."""
    width = padded_width(shape.head_dim)
    queries = min(TILE_QUERIES.value, MERGE_BYTES // (width * out.itemsize))
    _merge_prefill_kernel[(TILE_QUERIES.value // queries, len(merges))](
        *partials,
        merges,
        out,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        DIM=shape.head_dim,
        WIDTH=width,
        QUERIES=queries,
        num_warps=8,
    )


@triton.jit
def _merge_prefill_kernel(
    partial: tl.tensor,
    lse: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    entry = merges + tl.program_id(1) * MERGE_COLUMNS
    first_row, count, kv_head = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first_split, splits = tl.load(entry + 3), tl.load(entry + 4)
    if splits == 0:
        return
    queries, dims = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
    rows, heads, real = locate_queries(queries, first_row, count, kv_head, HEADS // KV_HEADS)
    mask = mask_head_padding(real, dims, DIM)
    row_max = tl.full([QUERIES, 1], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([QUERIES, 1], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    for split in tl.range(first_split, first_split + splits, num_stages=4):
        at = split * TILE_QUERIES + queries
        split_lse = tl.load(lse + at, real, 0.0)
        new_max = tl.maximum(row_max, split_lse)
        weight, rescale = tl.exp2(split_lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * rescale + tl.load(partial + at * DIM + dims, mask, 0.0) * weight
        row_max, row_sum = new_max, row_sum * rescale + weight
    tl.store(out + (rows * HEADS + heads) * DIM + dims, acc / row_sum, mask)
