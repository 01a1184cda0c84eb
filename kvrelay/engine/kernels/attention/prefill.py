"""The paged prefill attention kernel: causal flash attention for spans of several tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.kernels.attention.online_softmax import (
    MAX_ACCUMULATOR_WIDTH,
    apply_gate,
    attend_block,
    attention_constants,
    cast_query,
    mask_head_padding,
)
from kvrelay.engine.kernels.attention.prefill_hopper import hopper_prefill_attention, suits_hopper_kernel
from kvrelay.engine.kernels.attention.prefill_tiles import (
    TILE_COLUMNS,
    TILE_QUERIES,
    PrefillTiler,
    first_visible_key,
    load_tile,
    locate_queries,
    merge_splits,
    start_from_sinks,
    store_result,
)
from kvrelay.engine.layers.attention import AttentionShape

# BLOCK is the number of keys per iteration. SLICES is the number of programs that divide a tile's queries.
LAUNCH = {"BLOCK": 64, "SLICES": 1, "num_warps": 4, "num_stages": 3}
WIDE_LAUNCH = LAUNCH | {"num_warps": 8}  # for head sizes above 128, whose accumulators take twice the registers
FLOAT32_LAUNCH = LAUNCH | {"BLOCK": 16, "num_warps": 16}
# On Hopper, for steps with too few tiles to give each SM two programs of LAUNCH.
SHORT_LAUNCH, MAX_SHORT_ROWS = LAUNCH | {"BLOCK": 128, "num_warps": 8}, 1024


class PrefillAttention:
    """Attends to the tiles that its `tiler` has cut, and merges those that are split along the context.

    It uses the kernel of `prefill_hopper.py` where it can, and otherwise the one below.
    """

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._constants = shape, attention_constants(shape)
        self.tiler = PrefillTiler(shape, sm_count(device))
        self._partials = self.tiler.allocate_partials(dtype, device)
        self._all_sms = torch.zeros(1, dtype=torch.int32, device=device)

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        out: Tensor,
        tiles: Tensor,
        merges: Tensor,
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
        horizons: Tensor | None = None,
        sms: Tensor | None = None,
    ) -> None:
        """Writes the tiles' rows of `out`. Lines of zeros at the end of `tiles` and `merges` are padding.

        `horizons` has the last position that each row sees, if that is not always its own. `sms` is the tiler's
        `prefill_sms`, which only Hopper's kernel takes.
        """
        shape = self._shape
        if horizons is None and suits_hopper_kernel(shape, qkv.dtype, cache.dtype, qkv.device):
            limit = self._all_sms if sms is None else sms
            hopper_prefill_attention(
                shape, qkv, cache, out, tiles, pages, self._partials, sinks, limit, sms is not None
            )
        else:
            launch, parts = _launch_options(qkv, cache, horizons), triton.cdiv(shape.head_dim, MAX_ACCUMULATOR_WIDTH)
            _prefill_attention_kernel[(len(tiles) * launch["SLICES"] * parts,)](
                qkv,
                cache,
                cache.stride(0),
                out,
                tiles,
                pages,
                *self._partials,
                scales,
                sinks,
                horizons,
                WINDOW=shape.window,
                PARTS=parts,
                **self._constants,
                **launch,
            )
        if len(merges):
            merge_splits(shape, self._partials, merges, out)

    def compile_for_horizons(self, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        """Runs a tile of padding with `horizons`, which no step without an image has."""
        zeros = self._partials.lse.new_zeros
        qkv, table = zeros(1, 1, self._shape.head_dim, dtype=dtype), zeros(1, TILE_COLUMNS.value, dtype=torch.int32)
        scales = zeros(2, self._shape.kv_heads) if kv_dtype.itemsize == 1 else None
        self(qkv, zeros(1, 16, dtype=kv_dtype), qkv, table, table[:0], table, scales, horizons=table)


def _launch_options(qkv: Tensor, cache: Tensor, horizons: Tensor | None) -> dict[str, int]:
    is_float32, is_hopper = qkv.itemsize > 2, compute_capability_major(qkv.device) == HOPPER
    if qkv.shape[2] <= 128:
        if is_float32:
            return FLOAT32_LAUNCH
        # Warm-up has steps of both lengths, but compiles only one kernel for `horizons`.
        return SHORT_LAUNCH if is_hopper and len(qkv) <= MAX_SHORT_ROWS and horizons is None else LAUNCH
    if qkv.shape[2] > MAX_ACCUMULATOR_WIDTH:  # the queries of a whole tile take 128 KiB of shared memory
        if is_hopper and qkv.itemsize == cache.itemsize == 2:
            return WIDE_LAUNCH | {"BLOCK": 32}
        return WIDE_LAUNCH | {"BLOCK": 16} | ({"SLICES": 8, "num_stages": 1} if is_float32 else {"SLICES": 4})
    if is_hopper:
        return FLOAT32_LAUNCH if is_float32 else WIDE_LAUNCH
    # GPUs other than Hopper may have only 99 KiB of shared memory.
    return WIDE_LAUNCH | {"BLOCK": 16, "SLICES": 4 if is_float32 else 1}


@triton.jit
def _prefill_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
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
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """A program takes one slice of a tile's queries."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    QUERIES: tl.constexpr = TILE_QUERIES // SLICES
    tile, first_query = tl.program_id(0) // (PARTS * SLICES), tl.program_id(0) // PARTS % SLICES * QUERIES
    first_dim = tl.program_id(0) % PARTS * (WIDTH // PARTS) if PARTS > 1 else None
    first_row, count, first_position, page_offset, kv_head, begin, end, _ = load_tile(tiles, tile)
    if first_query // GROUP >= count:
        return
    pages += page_offset
    keys = cache + kv_head.to(tl.int64) * head_stride

    queries, dims = first_query + tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    rows, heads, real = locate_queries(queries, first_row, count, kv_head, GROUP)
    index, mask = queries[:, None] // GROUP, mask_head_padding(real[:, None], dims, DIM)
    query_at = qkv + (rows * ROW_HEADS + heads * (1 + GATED))[:, None] * DIM
    query = cast_query(tl.load(query_at + dims, mask, 0.0), cache)
    # Finite with a sliding window: a query may see nothing of the first block, and inf - inf is NaN.
    row_max = tl.full([QUERIES], -float("inf") if WINDOW is None else -1e30, tl.float32)
    row_sum, acc = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH // PARTS], tl.float32)
    if sinks is not None:
        row_max, row_sum = start_from_sinks(row_max, row_sum, sinks + heads, begin, first_position, WINDOW)

    queries_end = first_position + tl.minimum(count, tl.cdiv(first_query + QUERIES, GROUP))
    if horizons is None:
        end = tl.minimum(end, queries_end)
    diagonal = tl.minimum(end, first_position + first_query // GROUP) // BLOCK * BLOCK  # the causal mask begins here
    # No query sees a key before `first`. All queries see the keys from `unmasked` to `diagonal`.
    first, unmasked = first_visible_key(begin, first_position + first_query // GROUP, WINDOW), begin
    if WINDOW is not None:
        unmasked = tl.minimum(diagonal, tl.cdiv(tl.maximum(begin, queries_end - WINDOW), BLOCK) * BLOCK)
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
        if horizons is not None:
            visible = positions[None, :] <= tl.load(horizons + rows, real, first_position)[:, None]
        if WINDOW is not None:
            read, visible = tl.maximum(read, first), visible & (positions[None, :] > first_position + index - WINDOW)
        row_max, row_sum, acc = attend_block(
            query, row_max, row_sum, acc, keys, pages, read, visible,
            first_dim, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
        )  # fmt: skip
    if WINDOW is not None:
        row_sum = tl.where(row_sum > 0, row_sum, 1.0)  # a query that is padding may have seen nothing
    row_lse = row_max + tl.log2(row_sum)
    if scales is not None:
        row_sum /= tl.load(scales + KV_HEADS + kv_head)
    acc /= row_sum[:, None]
    if PARTS > 1:
        dims, mask = first_dim + tl.arange(0, WIDTH // PARTS)[None, :], real[:, None]
    if GATED:
        acc = apply_gate(acc, query_at + DIM + dims, mask)
    store_result(acc, row_lse, queries, dims, tiles, tile, out, partial, lse, HEADS, KV_HEADS, DIM)
