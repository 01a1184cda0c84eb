"""Attention to a window and to compressed entries, row by row, and the kernel that finishes its results.

Each row has keys of its own, so a program takes some heads of one row, in a prompt too. If a step has few rows, several
programs share a row's keys (split-KV).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.online_softmax import LOG2_E
from kvrelay.engine.kernels.compressed_attention.store import (
    CONTEXT_COLUMNS,
    ENTRY_PAGES,
    WINDOW_PAGES,
    RowContexts,
    entry_slots,
    rotate_trailing,
)
from kvrelay.engine.kernels.mla.decode import BLOCK, PROGRAMS, cache_slots
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.compressed_attention import CompressedAttentionShape

_SPLITS = 16, 4  # few choices, as each is compiled


def attend(
    shape: CompressedAttentionShape,
    queries: Tensor,
    window: Tensor,
    entries: Tensor | None,
    selected: Tensor | None,
    sinks: Tensor,
    contexts: RowContexts,
) -> Tensor:
    """`selected` has the slots of each row's entries, as [rows, top_k]. Without it, a row sees all complete entries."""
    (rows, heads, dim), cache, is_wide = queries.shape, shape.compressed, queries.itemsize > 2
    is_hopper = compute_capability_major(queries.device) >= HOPPER
    tile = 32 if is_hopper and not is_wide and heads > 16 else 16
    programs = rows * triton.cdiv(heads, tile)
    splits = next((each for each in _SPLITS if each * programs <= PROGRAMS), 1)
    partial = queries if splits == 1 else queries.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    lse = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend_kernel[(programs, splits)](
        queries,
        window,
        entries,
        selected,
        contexts.table,
        contexts.pages,
        partial,
        lse,
        SCALE=LOG2_E.value * dim**-0.5,
        HEADS=heads,
        DIM=dim,
        WINDOW=shape.window,
        RATIO=cache and cache.compression.ratio,
        TOP_K=None if selected is None else selected.shape[1],
        PAGE_SIZE=shape.window_layout.page_size,
        WINDOW_ROWS=shape.window_layout.page_rows,
        ENTRY_ROWS=cache and cache.entry_layout.page_rows,
        ENTRY_STRIDE=None if entries is None else entries.stride(0),
        TILE=tile,
        BLOCK=16 if is_wide else BLOCK,
        num_warps=4,
        num_stages=3 if is_hopper or not is_wide else 2,
        **pdl_options(queries.device),
    )
    out = queries.new_empty(shape.output_groups, rows, heads // shape.output_groups * dim)
    _finish_kernel[(rows, heads)](
        partial,
        lse,
        sinks,
        out,
        contexts.table,
        contexts.cos_sin_cache,
        GROUP_HEADS=heads // shape.output_groups,
        DIM=dim,
        SPLITS=splits,
        num_warps=1 if splits == 1 else 4,
        **contexts.options(),
    )
    return out


@triton.jit
def _attend_kernel(
    queries: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    selected: tl.tensor,
    contexts: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,  # includes log2(e), for `exp2`
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    TILE: tl.constexpr,  # heads per program
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's keys are its window and then its entries. The splits take blocks of them in turn."""
    TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    row, heads = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    split, splits, dims, lanes = tl.program_id(1), tl.num_programs(1), tl.arange(0, DIM), tl.arange(0, BLOCK)
    context = contexts + row * CONTEXT_COLUMNS
    length = tl.load(context)
    window_pages, entry_table = pages + tl.load(context + WINDOW_PAGES), pages + tl.load(context + ENTRY_PAGES)
    count = tl.minimum(length, WINDOW)
    if selected is not None:
        count += tl.minimum(length // RATIO, TOP_K)
        entry_table = selected + row * TOP_K
    elif entries is not None:
        count += length // RATIO
    pdl_barrier(PDL)
    if length == 0:
        return

    query = tl.load(queries + (row * HEADS + heads[:, None]) * DIM + dims[None, :], heads[:, None] < HEADS, 0.0)
    row_max, row_sum = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, DIM], tl.float32)
    slots = _key_slots(
        split * BLOCK + lanes, count, length, window_pages, entry_table,
        WINDOW, RATIO, TOP_K, PAGE_SIZE, WINDOW_ROWS, ENTRY_ROWS,
    )  # fmt: skip
    for start in range(split * BLOCK, count, splits * BLOCK):
        at = window + slots.to(tl.int64) * DIM
        if entries is not None:
            at = tl.where(slots < 0, entries + (~slots).to(tl.int64) * ENTRY_STRIDE, at)
        keys = tl.load(at[:, None] + dims[None, :])
        # Looked up one iteration ahead, so that the page table costs no pipeline stage.
        slots = _key_slots(
            start + splits * BLOCK + lanes, count, length, window_pages, entry_table,
            WINDOW, RATIO, TOP_K, PAGE_SIZE, WINDOW_ROWS, ENTRY_ROWS,
        )  # fmt: skip
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores = tl.where((start + lanes < count)[None, :], scores * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(weights.to(keys.dtype), keys, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

    row_sum = tl.maximum(row_sum, 1.0)  # it is at least that, unless the split has no keys
    result = (row * HEADS + heads) * splits + split
    tl.store(partial + result[:, None] * DIM + dims[None, :], acc / row_sum[:, None], heads[:, None] < HEADS)
    tl.store(lse + result, row_max + tl.log2(row_sum), heads < HEADS)


@triton.jit
def _key_slots(
    keys: tl.tensor,  # their numbers
    count: tl.tensor,
    length: tl.tensor,
    window_pages: tl.tensor,
    entry_table: tl.tensor,  # the selected slots if there is a TOP_K, and otherwise a page table
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
) -> tl.tensor:
    """An entry's slot is given as `~slot`. Keys past `count` get the row's own token, which cannot hold a NaN."""
    tokens = tl.minimum(length, WINDOW)
    slots = cache_slots(window_pages, length - tokens + keys, length, PAGE_SIZE, WINDOW_ROWS)
    if RATIO is not None:
        is_entry = (keys >= tokens) & (keys < count)
        if TOP_K is not None:
            found = tl.load(entry_table + keys - tokens, is_entry, 0)
        else:
            found = entry_slots(entry_table, keys - tokens, is_entry, RATIO, PAGE_SIZE, ENTRY_ROWS)
        slots = tl.where(is_entry, ~found, slots)
    return slots


@triton.jit
def _finish_kernel(
    partial: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    contexts: tl.tensor,
    cos_sin_cache: tl.tensor,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges one head's splits with its sink, undoes the query's rotation, and stores the result with its group."""
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIM)[None, :]
    length, sink = tl.load(contexts + row * CONTEXT_COLUMNS), tl.load(sinks + head) * LOG2_E
    results = (row * tl.num_programs(1) + head) * SPLITS + tl.arange(0, SPLITS)[:, None]
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if length == 0:
        return
    logs = tl.load(lse + results)
    top = tl.maximum(tl.max(logs), sink)
    shares = tl.exp2(logs - top)
    merged = tl.sum(shares * tl.load(partial + results * DIM + dims), 0) / (tl.sum(shares) + tl.exp2(sink - top))
    out += ((head // GROUP_HEADS * tl.num_programs(0) + row) * GROUP_HEADS + head % GROUP_HEADS) * DIM
    tl.store(out + dims, rotate_trailing(merged[None, :], cos_sin_cache, length - 1, ROPE_DIM, -1))
