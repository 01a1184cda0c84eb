"""The attention kernel of a step with draft tokens, in which all rows of a sequence read its KV together."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, PageLayout, Patch, TableCapacity, expand_counts
from kvrelay.engine.kernels.attention.decode import merge_splits, split_lengths
from kvrelay.engine.kernels.attention.online_softmax import (
    LOG2_E,
    MAX_ACCUMULATOR_WIDTH,
    apply_gate,
    attend_block,
    attention_constants,
    cast_query,
    mask_head_padding,
    padded_width,
)
from kvrelay.engine.kernels.attention.shared_prefix import SharedTiling, choose_tiling
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.engine.quantization import FP8
from kvrelay.engine.sizing import EngineSizes

SPLIT_COLUMNS, MERGE_COLUMNS = tl.constexpr(8), tl.constexpr(3)
_MAX_QUERIES = 64  # in a tile
# The elements of keys that tiles must save reading. Below this, rows that each find them in L2 are faster.
MIN_SAVED_KEYS = 16 * 2**20  # where the two take the same time for the 8B shape on an H100


def verify_tiling(shape: AttentionShape, sizes: EngineSizes, rows: int) -> SharedTiling:
    """The shared pass's tiling, narrowed to the queries of a sequence with that many rows."""
    wide = choose_tiling(shape, sizes.precision.dtype, sizes.precision.kv_dtype, sizes.device)
    fewest = _MAX_QUERIES if sizes.precision.kv_dtype == FP8 else 16  # converting FP8 would spill in fewer warps
    queries = min(wide.queries, _MAX_QUERIES, max(fewest, triton.next_power_of_2(rows * shape.heads // shape.kv_heads)))
    warps = wide.warps * queries // wide.queries
    if shape.qkv_layout.gated and 2 * shape.head_dim > MAX_ACCUMULATOR_WIDTH:  # the gates take as many registers again
        warps = min(8, 2 * warps)
    return wide._replace(queries=queries, warps=warps, programs=wide.programs * max(1, wide.queries // _MAX_QUERIES))


class VerifyTiles(NamedTuple):
    """Divides a step's decode rows for split-KV. A tile is a newest token with its draft tokens, or as many as fit."""

    tile_rows: int
    target_splits: int
    block: int
    page_layout: PageLayout
    window: int | None = None

    @property
    def max_partials(self) -> int:
        """The tiles that are split have under twice the target."""
        return 2 * self.target_splits * self.tile_rows

    def capacity(self, spans: int, rows: int) -> TableCapacity:
        return {
            "verify_splits": (spans + self.target_splits) * SPLIT_COLUMNS.value,
            "verify_merges": min(spans, self.target_splits * self.tile_rows) * MERGE_COLUMNS.value,
            "context_ends": rows,
        }

    def tables(self, batch: HostBatch) -> dict[str, Ints]:
        """The tables of splits and merges, and where each row's context ends. Only that changes if the step is moved.

        A split is (first row, rows, page table offset, begin, end, its index, its tile's splits, its tile's first
        partial result). A merge is (row, first partial result, partial results).
        """
        is_single = batch.counts == 1
        starts_tile = batch.draft_rounds % self.tile_rows == 0
        first = np.flatnonzero(starts_tile)
        first, members = (each[is_single[first]] for each in (first, np.diff(first, append=len(starts_tile))))
        last = first + members - 1
        begins = batch.ends[first] - np.minimum(batch.ends[first], self.window or batch.ends[first])
        ends = batch.ends[last] + (0 if batch.moves is None else batch.moves[last, -1])
        lengths, counts = split_lengths(ends - begins, self.target_splits, self.block)
        partials = np.where(counts > 1, counts * members, 0)
        first_partials, rows = partials.cumsum() - partials, batch.first_rows[first]
        order = (begins - ends).argsort(kind="stable")  # long ones first, so that short ones fill in
        place, index = expand_counts(counts[order])
        tile, offsets = order[place], batch.page_table_offsets(self.page_layout)[first]
        begin = begins[tile] + index * lengths[tile]
        end = np.minimum(begin + lengths[tile], ends[tile])
        splits = rows[tile], members[tile], offsets[tile], begin, end, index, counts[tile], first_partials[tile]
        merged, member = expand_counts(np.where(counts > 1, members, 0))
        merges = rows[merged] + member, first_partials[merged] + member * counts[merged], counts[merged]
        return {
            "verify_splits": np.stack(splits, axis=1, dtype=np.int32),
            "verify_merges": np.stack(merges, axis=1, dtype=np.int32),
            "context_ends": batch.ends[batch.row_spans],
        }

    def patches(self, batch: HostBatch) -> dict[str, Patch]:
        return {"context_ends": batch.row_patch(batch.moved(batch.ends))}


class VerifyAttention:
    """A split's results are too large for the last split to merge them all, so a second launch does that row by row."""

    def __init__(self, shape: AttentionShape, tiling: SharedTiling, device: torch.device) -> None:
        self._shape, self._tiling, self._constants = shape, tiling, attention_constants(shape)
        self.tiles = VerifyTiles(
            tile_rows=tiling.queries // (shape.heads // shape.kv_heads),
            target_splits=max(1, tiling.programs // shape.kv_heads),
            block=tiling.block,
            page_layout=shape.page_layout,
            window=shape.window,
        )
        self._partial = torch.empty(self.tiles.max_partials, shape.heads, padded_width(shape.head_dim), device=device)
        self._lse = torch.empty(self.tiles.max_partials, shape.heads, device=device)

    def is_worthwhile(self, batch: HostBatch) -> bool:
        """Whether tiles are faster than decode attention, in which each draft token reads its context again."""
        if not batch.has_drafts:
            return False
        seen = np.minimum(batch.ends, self._shape.window or batch.ends)
        return int(seen[batch.draft_rounds > 0].sum()) * self._shape.kv_heads * self._shape.head_dim > MIN_SAVED_KEYS

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        out: Tensor,
        tables: dict[str, Tensor],
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Writes the decode rows of `out`. The tables are flat, and padded with zeros."""
        shape, tiling, pdl = self._shape, self._tiling, pdl_options(qkv.device)
        _verify_attention_kernel[(shape.kv_heads, len(tables["verify_splits"]) // SPLIT_COLUMNS.value)](
            qkv,
            cache,
            cache.stride(0),
            out,
            tables["verify_splits"],
            tables["context_ends"],
            pages,
            self._partial,
            self._lse,
            scales,
            sinks,
            WINDOW=shape.window,
            TILE=tiling.queries,
            BLOCK=tiling.block,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self._constants,
            **pdl,
        )
        if merges := len(tables["verify_merges"]) // MERGE_COLUMNS.value:
            _merge_rows_kernel[(shape.kv_heads, merges)](
                out,
                tables["verify_merges"],
                self._partial,
                self._lse,
                HEADS=shape.heads,
                KV_HEADS=shape.kv_heads,
                DIM=shape.head_dim,
                WIDTH=padded_width(shape.head_dim),
                GROUP=triton.next_power_of_2(shape.heads // shape.kv_heads),
                **pdl,
            )


@triton.jit
def _verify_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    context_ends: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    """One program takes one split of one KV head, with the query heads of all its tile's rows that share it."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, entry = tl.program_id(0), splits + tl.program_id(1) * SPLIT_COLUMNS
    pages, begin, index, count = pages + tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 5), tl.load(entry + 6)
    rows, real, own_ends, end, result = load_tile(entry, context_ends, tl.arange(0, TILE) // GROUP)
    heads = kv_head * GROUP + tl.arange(0, TILE) % GROUP
    result = result * HEADS + heads
    if WINDOW is not None:
        begin = tl.maximum(begin, tl.min(own_ends) - WINDOW)
    pdl_barrier(PDL)
    if count == 0:
        return

    keys, dims = cache + kv_head.to(tl.int64) * head_stride, tl.arange(0, WIDTH)[None, :]
    mask = mask_head_padding(real[:, None], dims, DIM)
    query_at = qkv + (rows * ROW_HEADS + heads * (1 + GATED))[:, None] * DIM + dims
    query = cast_query(tl.load(query_at, mask, 0.0), cache)
    row_max = tl.full([TILE], -1e30, tl.float32)  # finite: a row may see nothing of a split, and inf - inf is NaN
    row_sum, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    if sinks is not None:  # a context's first split starts from the sink, as from a key whose value is 0
        row_max = tl.where(index == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, row_max)
        row_sum += tl.where(index == 0, 1.0, 0.0)
    seen_until = tl.minimum(own_ends, end)[:, None]
    for start in range(begin, end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        visible = positions[None, :] < seen_until
        if WINDOW is not None:
            visible = visible & (positions[None, :] >= own_ends[:, None] - WINDOW)
        row_max, row_sum, acc = attend_block(
            query, row_max, row_sum, acc, keys, pages, tl.minimum(positions, end - 1), visible,
            None, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
        )  # fmt: skip
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc *= ((1.0 if scales is None else tl.load(scales + KV_HEADS + kv_head)) / row_sum)[:, None]
    if GATED:
        acc = apply_gate(acc, query_at + DIM, mask)
    if count == 1:
        tl.store(out + (rows * HEADS + heads)[:, None] * DIM + dims, acc, mask)
    else:
        tl.store(partial + result[:, None] * WIDTH + dims, acc, real[:, None])
        tl.store(lse + result, row_max + tl.log2(row_sum), real)


@triton.jit
def load_tile(entry: tl.tensor, context_ends: tl.tensor, member: tl.tensor) -> tuple[tl.tensor, ...]:
    """Reads a split for queries of these members of its tile.

    Returns their rows, which are real, where their contexts end, where the split ends, and their partial results.
    """
    members = tl.load(entry + 1)
    rows = tl.load(entry) + tl.maximum(0, tl.minimum(member, members - 1))
    own_ends = tl.load(context_ends + rows)
    result = tl.load(entry + 7) + member * tl.load(entry + 6) + tl.load(entry + 5)
    return rows, member < members, own_ends, tl.minimum(tl.load(entry + 4), tl.max(own_ends)), result


@triton.jit
def _merge_rows_kernel(
    out: tl.tensor,
    merges: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_head, entry = tl.program_id(0) * (HEADS // KV_HEADS), merges + tl.program_id(1) * MERGE_COLUMNS
    row, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if count > 0:
        merge_splits(
            out + row * HEADS * DIM, partial, lse, first, count, 0, 0, first_head, HEADS, KV_HEADS, DIM, WIDTH, GROUP
        )
