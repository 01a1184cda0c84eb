"""The indexer's scores: the plan that fits a step's scores into a buffer of bounded size, and their kernel."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, expand_counts
from kvrelay.engine.kernels.attention.online_softmax import cast_query, padded_width
from kvrelay.engine.kernels.mla.decode import PageTables, cache_slots
from kvrelay.engine.kernels.mla.top_k import ALIGNMENT, to_sort_key
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options

SPLIT_COLUMNS = tl.constexpr(8)
PROGRAMS = 396  # three for each SM of an H100, which is what its shared memory holds
MIN_SPLIT = 256  # keys, and a multiple of a block; fewer would not repay loading the queries
_TILE_HEADS = 128  # of all the rows that share a program in prefill, in 16 bits


class ScorePass(NamedTuple):
    """Rows whose scores are in the buffer at the same time, and their part of the table of splits."""

    rows: range
    splits: slice


class ScorePlan(NamedTuple):
    """A tile is a few consecutive rows of a span, and a split is the part of its context that one program scores.

    A split is (first row, rows, page table offset, first key, end of the keys, offset in the buffer, stride there, 0).
    """

    splits: Ints
    offsets: Ints  # of each row's scores in the buffer
    passes: list[ScorePass]


def prefill_tile_rows(heads: int, itemsize: int) -> int:
    """How many rows of a long span share a program, and so each key that it loads."""
    return max(1, _TILE_HEADS * 2 // itemsize // padded_width(heads))


def aligned(tokens: Ints) -> Ints:
    """The stride of a row of scores."""
    rounded: Ints = -(-tokens // ALIGNMENT.value) * ALIGNMENT.value
    return rounded


def plan_scores(batch: HostBatch, top_k: int, tile_rows: int, capacity: int, key_tokens: int = 1) -> ScorePlan:
    """Plans the rows that have more than `top_k` keys. A tile begins within `capacity`, and may end past it.

    A context has a key for every complete block of `key_tokens` tokens.
    """
    counts = np.clip(batch.ends + 1 - (top_k + 1) * key_tokens, 0, batch.counts)
    span, index = expand_counts(-(-counts // tile_rows))
    first_rows = (batch.last_rows + 1 - counts)[span] + index * tile_rows
    rows = np.minimum(tile_rows, counts[span] - index * tile_rows)
    ends = (batch.positions[first_rows] + rows) // key_tokens
    strides = aligned(ends)
    sizes = rows * strides
    tile_passes, tile_offsets = np.divmod(sizes.cumsum(dtype=np.int64) - sizes, capacity)

    tile, index = expand_counts(rows)
    offsets = np.zeros_like(batch.positions)
    offsets[first_rows[tile] + index] = tile_offsets[tile] + index * strides[tile]

    first_tiles = np.flatnonzero(np.diff(tile_passes, prepend=-1))  # of each pass
    length = -(-int(ends.sum(dtype=np.int64)) // (len(first_tiles) * PROGRAMS * MIN_SPLIT)) * MIN_SPLIT
    tile, index = expand_counts(-(-ends // length))
    begin, end = index * length, np.minimum((index + 1) * length, ends[tile])
    pages = batch.page_offsets[span[tile]]
    columns = first_rows[tile], rows[tile], pages, begin, end, tile_offsets[tile], strides[tile], np.zeros_like(tile)

    row_edges = [0, *first_rows[first_tiles[1:]].tolist(), len(offsets)]
    split_edges = [*np.searchsorted(tile, first_tiles).tolist(), len(tile)]
    edges = zip(pairwise(row_edges), pairwise(split_edges), strict=True)
    passes = [ScorePass(range(*row_range), slice(*split_range)) for row_range, split_range in edges]
    return ScorePlan(np.stack(columns, axis=1, dtype=np.int32), offsets, passes)


def index_scores(
    queries: Tensor, weights: Tensor, cache: Tensor, contexts: PageTables, splits: Tensor, out: Tensor, tile_rows: int
) -> None:
    """Writes the splits' scores to `out`, as sort keys. A split of all zeros is padding."""
    _, heads, head_dim = queries.shape
    _index_scores_kernel[(len(splits),)](
        queries,
        weights,
        cache,
        contexts.pages,
        splits,
        out,
        HEADS=heads,
        LANES=padded_width(heads),
        DIM=head_dim,
        CACHE_STRIDE=cache.stride(0),
        PAGE_SIZE=contexts.layout.page_size,
        PAGE_ROWS=contexts.layout.page_rows,
        TILE=tile_rows,
        BLOCK=16 if queries.itemsize > 2 else 64,
        num_warps=4,
        num_stages=3,
        **pdl_options(out.device),
    )


@triton.jit
def _index_scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,  # HEADS, padded to a power of two
    DIM: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,  # rows per program
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Keys are the rows of the matmul and heads its columns, so the sum over heads stays within a few threads.

    Every row of a tile gets a score for each key of the tile's last row. The selection reads only the row's own.
    """
    entry = splits + tl.program_id(0) * SPLIT_COLUMNS
    first_row, count, pages = tl.load(entry).to(tl.int64), tl.load(entry + 1), pages + tl.load(entry + 2)
    begin, end, out, stride = tl.load(entry + 3), tl.load(entry + 4), out + tl.load(entry + 5), tl.load(entry + 6)
    columns, rows, dims, tokens = tl.arange(0, TILE * LANES), tl.arange(0, TILE), tl.arange(0, DIM), tl.arange(0, BLOCK)
    pdl_barrier(PDL)
    if count == 0:
        return

    heads = (first_row + columns // LANES) * HEADS + columns % LANES
    real = (columns // LANES < count) & (columns % LANES < HEADS)
    query = cast_query(tl.load(queries + heads[None, :] * DIM + dims[:, None], real[None, :], 0.0), cache)
    weight = tl.load(weights + heads, real, 0.0).to(tl.float32)
    slots = cache_slots(pages, begin + tokens, end, PAGE_SIZE, PAGE_ROWS)
    for start in range(begin, end, BLOCK):
        keys = tl.load(cache + slots.to(tl.int64)[:, None] * CACHE_STRIDE + dims[None, :]).to(query.dtype)
        slots = cache_slots(pages, start + BLOCK + tokens, end, PAGE_SIZE, PAGE_ROWS)  # one iteration ahead
        by_head = tl.maximum(tl.dot(keys, query, input_precision="ieee"), 0.0) * weight[None, :]
        scores = tl.sum(tl.reshape(by_head, [BLOCK, TILE, LANES]), 2)
        positions = (start + tokens)[:, None]
        tl.store(
            out + rows[None, :] * stride + positions, to_sort_key(scores), (positions < end) & (rows < count)[None, :]
        )
