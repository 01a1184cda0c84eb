"""The kernels before attention: RoPE, and the writes to the window, to the pending tokens and to the entries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import PageLayout
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.mla.decode import cache_slots
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.compressed_attention import CompressedCacheShape, Compressor
from kvrelay.engine.layers.norm import RMSNorm

# A row of the step has the length of its context, which is 0 for padding, and the offset of each store's page table.
CONTEXT_COLUMNS = tl.constexpr(4)
WINDOW_PAGES, ENTRY_PAGES, PENDING_PAGES = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)

_VALUES_PER_PROGRAM = 4096


class RowContexts(NamedTuple):
    """What the kernels know of a step's rows."""

    table: Tensor  # [rows, CONTEXT_COLUMNS], flat
    pages: Tensor
    cos_sin_cache: Tensor

    def options(self) -> dict[str, Any]:
        return {"ROPE_DIM": 2 * self.cos_sin_cache.shape[2], **pdl_options(self.pages.device)}


@triton.jit
def rotate_trailing(
    heads: tl.tensor,  # [heads, size], in float32
    cos_sin_cache: tl.tensor,
    position: tl.tensor,
    ROPE_DIM: tl.constexpr,
    SIGN: tl.constexpr = 1,  # -1 undoes the rotation
) -> tl.tensor:
    """RoPE on the last values of each head, in pairs of neighbours."""
    HEADS: tl.constexpr = heads.shape[0]
    PAIRS: tl.constexpr = heads.shape[1] // 2
    pair = tl.arange(0, PAIRS)[None, :] - (PAIRS - ROPE_DIM // 2)
    at = cos_sin_cache + position.to(tl.int64) * ROPE_DIM + pair
    cos, sin = tl.load(at, pair >= 0, 1.0), SIGN * tl.load(at + ROPE_DIM // 2, pair >= 0, 0.0)
    first, second = tl.split(tl.reshape(heads, [HEADS, PAIRS, 2]))
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), [HEADS, 2 * PAIRS])


@triton.jit
def entry_slots(
    pages: tl.tensor,
    entries: tl.tensor,
    mask: tl.tensor,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> tl.tensor:
    """An entry lies in the page of its last token."""
    last = (entries * RATIO + RATIO - 1).to(tl.uint32)  # unsigned division is faster
    return tl.load(pages + last // PAGE_SIZE, mask, 0) * PAGE_ROWS + (last % PAGE_SIZE // RATIO).to(tl.int32)


@triton.jit
def _normalize(heads: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return heads * tl.rsqrt(tl.sum(heads * heads, 1) / heads.shape[1] + EPS)[:, None]


def rotate(heads: Tensor, eps: float | None, contexts: RowContexts) -> None:
    rows, count, dim = heads.shape
    tile = min(triton.next_power_of_2(count), _VALUES_PER_PROGRAM // dim)
    _rotate_kernel[(rows, triton.cdiv(count, tile))](
        heads, contexts.table, contexts.cos_sin_cache, EPS=eps, HEADS=count, DIM=dim, TILE=tile, **contexts.options()
    )


@triton.jit
def _rotate_kernel(
    heads: tl.tensor,
    contexts: tl.tensor,
    cos_sin_cache: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    length, at = (
        tl.load(contexts + row * CONTEXT_COLUMNS),
        heads + (row * HEADS + head) * DIM + tl.arange(0, DIM)[None, :],
    )
    pdl_barrier(PDL)
    if length == 0:
        return
    values = tl.load(at, head < HEADS, 0.0).to(tl.float32)
    if EPS is not None:
        values = _normalize(values, EPS)
    tl.store(at, rotate_trailing(values, cos_sin_cache, length - 1, ROPE_DIM), head < HEADS)


def store_window(partials: Tensor, norm: RMSNorm, window: Tensor, layout: PageLayout, contexts: RowContexts) -> None:
    splits, rows, dim = partials.shape
    _store_window_kernel[(rows,)](
        partials,
        norm.weight,
        window,
        *contexts,
        SPLITS=splits,
        STRIDE=partials.stride(1),
        EPS=norm.eps,
        DIM=dim,
        PAGE_SIZE=layout.page_size,
        PAGE_ROWS=layout.page_rows,
        num_warps=2,
        **contexts.options(),
    )


@triton.jit
def _store_window_kernel(
    partials: tl.tensor,
    gain: tl.tensor,
    window: tl.tensor,
    contexts: tl.tensor,
    pages: tl.tensor,
    cos_sin_cache: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    context = contexts + row * CONTEXT_COLUMNS
    length, pages = tl.load(context), pages + tl.load(context + WINDOW_PAGES)
    pdl_barrier(PDL)
    if length == 0:
        return
    vector = tl.zeros([1, DIM], tl.float32)
    for split in tl.static_range(SPLITS):
        vector += tl.load(partials + (split * tl.num_programs(0) + row) * STRIDE + dims)
    vector = rotate_trailing(_normalize(vector, EPS) * tl.load(gain + dims), cos_sin_cache, length - 1, ROPE_DIM)
    tl.store(window + cache_slots(pages, length - 1, length, PAGE_SIZE, PAGE_ROWS).to(tl.int64) * DIM + dims, vector)


def store_pending(projected: Tensor, pending: Tensor, layout: PageLayout, contexts: RowContexts) -> None:
    _store_pending_kernel[(len(projected),)](
        projected,
        pending,
        contexts.table,
        contexts.pages,
        PAGE_SIZE=layout.page_size,
        PAGE_ROWS=layout.page_rows,
        **row_launch_options(projected),
    )


@triton.jit
def _store_pending_kernel(
    projected: tl.tensor,
    pending: tl.tensor,
    contexts: tl.tensor,
    pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    context = contexts + row * CONTEXT_COLUMNS
    length, pages = tl.load(context), pages + tl.load(context + PENDING_PAGES)
    pdl_barrier(PDL)
    if length == 0:
        return
    slot = cache_slots(pages, length - 1, length, PAGE_SIZE, PAGE_ROWS).to(tl.int64)
    tl.store(
        pending + slot * WIDTH + columns, tl.load(projected + row * WIDTH + columns, columns < WIDTH), columns < WIDTH
    )


def compress(
    compressor: Compressor, pending: Tensor, entries: Tensor, shape: CompressedCacheShape, contexts: RowContexts
) -> None:
    ratio, groups, dim = shape.compression.ratio, shape.compression.pooled_groups, entries.shape[1]
    _compress_kernel[(len(contexts.table) // CONTEXT_COLUMNS.value,)](
        pending,
        compressor.position_bias,
        compressor.norm.weight,
        entries,
        *contexts,
        EPS=compressor.norm.eps,
        RATIO=ratio,
        GROUPS=groups,
        DIM=dim,
        PENDING_STRIDE=pending.stride(0),
        ENTRY_STRIDE=entries.stride(0),
        PAGE_SIZE=shape.pending_layout.page_size,
        PENDING_ROWS=shape.pending_layout.page_rows,
        ENTRY_ROWS=shape.entry_layout.page_rows,
        BLOCK=min(triton.next_power_of_2(groups * ratio), _VALUES_PER_PROGRAM // dim),
        **contexts.options(),
    )


@triton.jit
def _compress_kernel(
    pending: tl.tensor,
    position_bias: tl.tensor,
    gain: tl.tensor,
    entries: tl.tensor,
    contexts: tl.tensor,
    pages: tl.tensor,
    cos_sin_cache: tl.tensor,
    EPS: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,  # that an entry pools
    DIM: tl.constexpr,
    PENDING_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PENDING_ROWS: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,  # tokens
    ROPE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row that completes an entry pools its tokens, with an online softmax for each value. Other rows do nothing."""
    context, dims = contexts + tl.program_id(0) * CONTEXT_COLUMNS, tl.arange(0, DIM)[None, :]
    length, pending_pages = tl.load(context), pages + tl.load(context + PENDING_PAGES)
    pdl_barrier(PDL)
    if (length == 0) | (length % RATIO != 0):
        return
    first = length - GROUPS * RATIO  # negative if the first entry has no group before its own
    top, total, pooled = (
        tl.full([1, DIM], -float("inf"), tl.float32),
        tl.zeros([1, DIM], tl.float32),
        tl.zeros([1, DIM], tl.float32),
    )
    for start in range(tl.maximum(first, 0), length, BLOCK):
        positions = start + tl.arange(0, BLOCK)[:, None]
        slots = cache_slots(pending_pages, positions, length, PAGE_SIZE, PENDING_ROWS).to(tl.int64)
        columns = (tl.minimum(positions, length - 1) - first) // RATIO * DIM + dims
        at = pending + slots * PENDING_STRIDE + columns
        gates = tl.load(at + GROUPS * DIM) + tl.load(position_bias + positions % RATIO * (GROUPS * DIM) + columns)
        gates = tl.where(positions < length, gates, -float("inf"))
        new_top = tl.maximum(top, tl.max(gates, 0)[None, :])
        shares, rescale = tl.exp(gates - new_top), tl.exp(top - new_top)
        pooled = pooled * rescale + tl.sum(shares * tl.load(at), 0)[None, :]
        top, total = new_top, total * rescale + tl.sum(shares, 0)[None, :]
    entry = _normalize(pooled / total, EPS) * tl.load(gain + dims)
    slot = entry_slots(pages + tl.load(context + ENTRY_PAGES), length // RATIO - 1, True, RATIO, PAGE_SIZE, ENTRY_ROWS)
    tl.store(
        entries + slot.to(tl.int64) * ENTRY_STRIDE + dims,
        rotate_trailing(entry, cos_sin_cache, length - RATIO, ROPE_DIM),
    )
