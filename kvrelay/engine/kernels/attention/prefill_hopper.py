"""The paged prefill attention kernel for Hopper, in Gluon. It is warp-specialized as in the FlashAttention-3 paper.

Two producer warps copy keys and values from the pages into shared memory by TMA. Two consumer warpgroups each attend
with half of a tile's queries. Each runs the softmax of one block of keys while the tensor cores multiply the values of
the block before it. Gluon has no interpreter, so only a GPU can run this file.

A head of size 512 is too wide for a warpgroup's accumulator. It has two parts, each of which computes all scores and
half of the output's dimensions. A *work item* is one part of one tile.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.kernels.attention.online_softmax import MAX_ACCUMULATOR_WIDTH, apply_gate, attention_constants
from kvrelay.engine.kernels.attention.prefill_tiles import (
    TILE_QUERIES,
    Partials,
    first_visible_key,
    is_tile,
    load_tile,
    locate_queries,
    start_from_sinks,
    store_result,
)
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.kernels.warp_specialization import allocate_ring_barriers, mma_layout, next_stage, split_columns
from kvrelay.engine.layers.attention import AttentionShape

QUERIES = gl.constexpr(TILE_QUERIES.value // 2)  # of one warpgroup
BOX_COLUMNS = gl.constexpr(64)  # a TMA copy with the 128-byte swizzle is at most this wide
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # for loads and stores of 16 bytes
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
MAX_REGISTER_QUERY = gl.constexpr(128)  # the queries of larger heads are kept in shared memory
# Up to here a step may be a CUDA graph, whose tiles are mostly padding, so each SM has one program that loops over
# them. A longer step has a program for each tile, which lets the GPU balance them.
MAX_PERSISTENT_ROWS = 512


class Pipeline(NamedTuple):
    block: int  # keys
    stages: int


PIPELINES = {64: Pipeline(128, 3), 128: Pipeline(128, 3), 256: Pipeline(64, 2), 512: Pipeline(32, 2)}  # by head size
# With a window of up to this many keys, tiles are short and alike, so they get smaller blocks and persistent programs.
MAX_SHORT_WINDOW, SHORT_WINDOW_PIPELINES = 128, PIPELINES | {64: Pipeline(64, 6)}


def suits_hopper_kernel(shape: AttentionShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> bool:
    is_hopper = device.type != "cpu" and compute_capability_major(device) == HOPPER
    fits = shape.head_dim in PIPELINES and shape.page_layout.page_size % 16 == 0
    return is_hopper and fits and not shape.softcap and dtype.itemsize == 2 and kv_dtype == dtype


def hopper_prefill_attention(
    shape: AttentionShape,
    qkv: Tensor,
    cache: Tensor,
    out: Tensor,
    tiles: Tensor,
    pages: Tensor,
    partials: Partials,
    sinks: Tensor | None,
    sms: Tensor,
    is_overlapped: bool,
) -> None:
    """Writes whole tiles' results to `out`, and splits' results to `partials`.

    `sms` has the number of SMs to use, or 0 for all. It must be 0 unless the kernel `is_overlapped` with decoding.
    """
    has_short_window = shape.window is not None and shape.window <= MAX_SHORT_WINDOW
    block, stages = (SHORT_WINDOW_PIPELINES if has_short_window else PIPELINES)[shape.head_dim]
    parts, constants = math.ceil(shape.head_dim / MAX_ACCUMULATOR_WIDTH), attention_constants(shape)
    items, is_persistent = len(tiles) * parts, is_overlapped or has_short_window or len(qkv) <= MAX_PERSISTENT_ROWS
    del constants["SOFTCAP_SCALE"], constants["WIDTH"]
    head_rows = cache.stride(0) // cache.stride(1)
    _hopper_prefill_kernel[(min(items, sm_count(qkv.device)) if is_persistent else items,)](
        qkv,
        _page_descriptor(cache, head_rows, math.gcd(shape.page_layout.page_size, block)),
        head_rows,
        out,
        tiles,
        len(tiles),
        sms,
        pages,
        *partials,
        sinks,
        WINDOW=shape.window,
        PARTS=parts,
        BLOCK=block,
        STAGES=stages,
        **constants,
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )


def _page_descriptor(cache: Tensor, head_rows: int, box_rows: int) -> TensorDescriptor:
    """A descriptor of all heads' rows. It is ragged: each copy says how many rows it reads, and the others become 0.

    The rest of a sequence's last page could hold a NaN, which a weight of 0 does not remove.
    """
    rows = cache.as_strided(((len(cache) - 1) * head_rows + cache.shape[1], cache.stride(1)), (cache.stride(1), 1))
    ragged = create_ragged_descriptor(rows, [box_rows, BOX_COLUMNS.value])
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(ragged.shape))
    return TensorDescriptor(rows, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.jit(do_not_specialize=["head_rows", "tile_count"])
def _hopper_prefill_kernel(
    qkv: gl.tensor,
    cache: tma.tensor_descriptor,
    head_rows: gl.tensor,
    out: gl.tensor,
    tiles: gl.tensor,
    tile_count: gl.tensor,
    sms: gl.tensor,
    pages: gl.tensor,
    partial: gl.tensor,
    lse: gl.tensor,
    sinks: gl.tensor,
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr,
    PARTS: gl.constexpr,
    GATED: gl.constexpr,
    ROW_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    programs = gl.load(sms)
    programs = gl.where(programs > 0, programs, gl.num_programs(0))
    tile_count = gl.where(gl.program_id(0) < programs, tile_count, 0)  # the others leave their SMs at once
    keys = _allocate_ring(cache.dtype, STAGES, BLOCK, DIM)
    values = _allocate_ring(cache.dtype, STAGES, BLOCK, DIM // PARTS)
    fence_async_shared()
    if tile_count > 0:
        pdl_barrier(True)
    paged = cache, head_rows, pages, tiles, tile_count, programs
    tensors = qkv, out, partial, lse, tiles, tile_count, programs
    gl.warp_specialize(
        [
            (_attend_tiles, (keys, values, tensors, sinks, 0, SCALE, WINDOW, GATED, ROW_HEADS, HEADS, KV_HEADS)),
            (_attend_tiles, (keys, values, tensors, sinks, 1, SCALE, WINDOW, GATED, ROW_HEADS, HEADS, KV_HEADS)),
            (_copy_tiles, (keys, paged, 0, WINDOW, PARTS, PAGE_SIZE, PAGE_ROWS)),
            (_copy_tiles, (values, paged, DIM, WINDOW, PARTS, PAGE_SIZE, PAGE_ROWS)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[232, 40, 40],
    )


@gluon.jit
def _allocate_ring(dtype: gl.constexpr, STAGES: gl.constexpr, BLOCK: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """A ring buffer of blocks, with a barrier for each that says that it is full, and one that says it is empty."""
    blocks = gl.allocate_shared_memory(dtype, [STAGES, BLOCK, COLUMNS], SHARED)
    full, empty = allocate_ring_barriers(STAGES)
    return blocks, full, empty


@gluon.jit
def _advance(ring: gl.tuple, cursor: gl.tuple) -> gl.tuple:
    """A cursor is a stage of a ring, and the phase of its barriers."""
    stage, phase = cursor
    return next_stage(stage, phase, ring[0].shape[0])


@gluon.jit
def _copy_tiles(
    ring: gl.tuple,
    paged: gl.tuple,
    FIRST_COLUMN: gl.constexpr,  # of the keys or the values, in a row of the cache
    WINDOW: gl.constexpr,
    PARTS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
) -> None:
    """A producer, of keys or of values. A box is the rows of one copy, which lie in one page."""
    cache, head_rows, pages, tiles, tile_count, programs = paged
    BLOCK: gl.constexpr = ring[0].shape[1]
    BOX_ROWS: gl.constexpr = cache.block_shape[2]
    item, cursor = gl.program_id(0), (gl.to_tensor(0), gl.to_tensor(0))
    while is_tile(tiles, item // PARTS, tile_count):
        _, _, first_position, page_offset, kv_head, begin, end, _ = load_tile(tiles, item // PARTS)
        first = first_visible_key(begin, first_position, WINDOW)
        column = FIRST_COLUMN + item % PARTS * ring[0].shape[2] if FIRST_COLUMN else 0
        for start in range(first // BLOCK * BLOCK, end, BLOCK):
            boxes: gl.tuple = ()
            for box_start in gl.static_range(0, BLOCK, BOX_ROWS):
                position = gl.minimum(start + box_start, end - 1).to(gl.uint32)
                page = gl.load(pages + page_offset + position // PAGE_SIZE)
                count = gl.maximum(0, gl.minimum(BOX_ROWS, end - start - box_start))
                if WINDOW is not None:  # the pages before it no longer belong to the sequence
                    is_read = start + box_start + BOX_ROWS > first
                    page, count = gl.where(is_read, page, 0), gl.where(is_read, count, 0)
                boxes += ((kv_head * head_rows + page * PAGE_ROWS + (position % PAGE_SIZE).to(gl.int32), count),)
            _copy_block(ring, cursor, cache, boxes, column)
            cursor = _advance(ring, cursor)
        item += programs


@gluon.jit
def _copy_block(
    ring: gl.tuple,
    cursor: gl.tuple,
    cache: tma.tensor_descriptor,
    boxes: gl.tuple,  # each one's first row in the cache, and how many of its rows are read
    first_column: gl.tensor,
) -> None:
    blocks, full, empty = ring
    stage, phase = cursor
    BOX_ROWS: gl.constexpr = cache.block_shape[2]
    DOWN: gl.constexpr = blocks.shape[1] // BOX_ROWS
    ACROSS: gl.constexpr = blocks.shape[2] // BOX_COLUMNS
    # In shared memory, all rows of a block's first 64 columns come before those of the next 64.
    targets = blocks.index(stage)._reinterpret(cache.dtype, [ACROSS * DOWN, 1, 1, BOX_ROWS, BOX_COLUMNS], cache.layout)
    mbarrier.wait(empty.index(stage), phase ^ 1)
    mbarrier.expect(full.index(stage), ACROSS * DOWN * cache.block_type.nbytes)
    for down in gl.static_range(DOWN):
        outer, middle, row = to_ragged_indices(boxes[down][0], boxes[down][1], 0)
        for across in gl.static_range(ACROSS):
            at = [outer, middle, row, first_column + across * BOX_COLUMNS]
            tma.async_copy_global_to_shared(cache, at, full.index(stage), targets.index(across * DOWN + down))


@gluon.jit
def _attend_tiles(
    keys: gl.tuple,
    values: gl.tuple,
    tensors: gl.tuple,
    sinks: gl.tensor,
    HALF: gl.constexpr,
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr,
    GATED: gl.constexpr,
    ROW_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """A consumer, which takes one half of each tile's queries."""
    qkv, out, partial, lse, tiles, tile_count, programs = tensors
    DIM: gl.constexpr = keys[0].shape[2]
    PART_DIM: gl.constexpr = values[0].shape[2]
    PARTS: gl.constexpr = DIM // PART_DIM
    GROUP: gl.constexpr = HEADS // KV_HEADS
    SCORES: gl.constexpr = mma_layout(keys[0].shape[1])
    queries = HALF * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, ROWS))
    score_rows = HALF * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES))
    item, cursor = gl.program_id(0), (gl.to_tensor(0), gl.to_tensor(0))
    while is_tile(tiles, item // PARTS, tile_count):
        first_row, count, first_position, _, kv_head, begin, end, _ = load_tile(tiles, item // PARTS)
        rows, heads, real = locate_queries(queries[:, None], first_row, count, kv_head, GROUP)
        query_at = qkv + (rows * ROW_HEADS + heads * (1 + GATED)) * DIM
        query = gl.load(query_at + gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :], real, 0.0)
        if DIM <= MAX_REGISTER_QUERY:
            query = gl.convert_layout(query, gl.DotOperandLayout(0, SCORES, 2))
        else:
            query = gl.allocate_shared_memory(query.dtype, [QUERIES, DIM], SHARED, query)
            fence_async_shared()

        # Finite, as with a window a query may see nothing of the first block, and inf - inf is NaN.
        row_max = gl.full([QUERIES], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        row_sum = gl.zeros_like(row_max)
        if sinks is not None:
            row_sinks = sinks + kv_head * GROUP + score_rows % GROUP
            row_max, row_sum = start_from_sinks(row_max, row_sum, row_sinks, begin, first_position, WINDOW)
        span, positions = (first_position, count, begin, end), first_position + score_rows // GROUP
        row_max, row_sum, acc, cursor = _attend_tile(
            query, row_max, row_sum, keys, values, cursor, span, positions, SCALE, WINDOW
        )

        result = gl.convert_layout(_scale_rows(acc, 1 / row_sum).to(out.dtype.element_ty), ROWS)
        dims = item % PARTS * PART_DIM + gl.arange(0, PART_DIM, gl.SliceLayout(0, ROWS))[None, :]
        if GATED:
            result = apply_gate(result, query_at + DIM + dims, real)
        row_lse = gl.convert_layout(row_max + gl.log2(row_sum), gl.SliceLayout(1, ROWS))
        store_result(result, row_lse, queries, dims, tiles, item // PARTS, out, partial, lse, HEADS, KV_HEADS, DIM)
        item += programs


@gluon.jit
def _attend_tile(
    query: gl.base_value,  # in registers or in shared memory
    row_max: gl.tensor,
    row_sum: gl.tensor,
    keys: gl.tuple,
    values: gl.tuple,
    cursor: gl.tuple,
    span: gl.tuple,
    positions: gl.tensor,  # of the queries
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr,
) -> gl.tuple:
    """The online softmax over a tile's blocks. Only those at the window's start and on the diagonal are masked."""
    first_position, count, begin, end = span
    BLOCK: gl.constexpr = keys[0].shape[1]
    PART_DIM: gl.constexpr = values[0].shape[2]
    begin = first_visible_key(begin, first_position, WINDOW) // BLOCK * BLOCK
    _await_block(keys, cursor)
    scores = warpgroup_mma_wait(0, (_start_scores(query, keys, cursor),))
    _release(keys, cursor)
    weights, row_max, row_sum, _rescale = _softmax(scores, row_max, row_sum, positions - begin, SCALE, WINDOW)
    _await_block(values, cursor)
    acc = gl.zeros([QUERIES, PART_DIM], gl.float32, mma_layout(PART_DIM))
    state = _pack(weights, query.dtype), row_max, row_sum, acc, cursor

    unmasked = begin + BLOCK
    diagonal = gl.maximum(unmasked, gl.minimum(end, (first_position + 1) // BLOCK * BLOCK))
    if WINDOW is not None:
        unmasked = gl.minimum(diagonal, gl.cdiv(gl.maximum(unmasked, first_position + count - WINDOW), BLOCK) * BLOCK)
        for start in range(begin + BLOCK, unmasked, BLOCK):
            state = _attend_block(state, query, keys, values, positions - start, SCALE, WINDOW)
    for _start in range(unmasked, diagonal, BLOCK):
        state = _attend_block(state, query, keys, values, None, SCALE, WINDOW)
    for start in range(diagonal, end, BLOCK):
        state = _attend_block(state, query, keys, values, positions - start, SCALE, WINDOW)

    weights, row_max, row_sum, acc, cursor = state
    weights = _as_operand(weights, values)
    acc, weights = warpgroup_mma_wait(0, (_start_values(weights, values, cursor, acc), weights))
    _release(values, cursor)
    return row_max, row_sum, acc, _advance(keys, cursor)


@gluon.jit
def _attend_block(
    state: gl.tuple,
    query: gl.base_value,
    keys: gl.tuple,
    values: gl.tuple,
    last_visible: gl.tensor,
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr,
) -> gl.tuple:
    """Computes the next block's weights while the previous block's values are added to `acc`."""
    previous_weights, row_max, row_sum, acc, previous = state
    cursor = _advance(keys, previous)
    previous_weights = _as_operand(previous_weights, values)
    _await_block(keys, cursor)
    scores = _start_scores(query, keys, cursor)
    acc = _start_values(previous_weights, values, previous, acc)
    scores = warpgroup_mma_wait(1, (scores,))
    weights, row_max, row_sum, rescale = _softmax(scores, row_max, row_sum, last_visible, SCALE, WINDOW)
    _await_block(values, cursor)  # a loop, which keeps ptxas from moving the next wait ahead of the softmax
    acc, previous_weights = warpgroup_mma_wait(0, (acc, previous_weights))
    _release(keys, cursor)
    _release(values, previous)
    acc = _scale_rows(acc, rescale)
    return _pack(weights, query.dtype), row_max, row_sum, acc, cursor


@gluon.jit
def _start_scores(query: gl.base_value, keys: gl.tuple, cursor: gl.tuple) -> gl.base_value:
    BLOCK: gl.constexpr = keys[0].shape[1]
    unused = gl.zeros([QUERIES, BLOCK], gl.float32, mma_layout(BLOCK))
    return warpgroup_mma(query, keys[0].index(cursor[0]).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(weights: gl.tensor, values: gl.tuple, cursor: gl.tuple, acc: gl.tensor) -> gl.base_value:
    return warpgroup_mma(weights, values[0].index(cursor[0]), acc, is_async=True)


@gluon.jit
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    last_visible: gl.tensor,  # for each query, the last key of the block that it sees; None if it sees all
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr,
) -> gl.tuple:
    """One step of the online softmax: the weights, the new maximum and sum, and the factor for what came before."""
    if last_visible is not None:
        column, own = split_columns(scores)
        last = last_visible[:, None] - own
        visible = column <= last if WINDOW is None else (column <= last) & (column > last - WINDOW)
        scores = gl.where(visible, scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE)
    weights = gl.exp2(scores * SCALE - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    return weights, new_max, row_sum * rescale + gl.sum(weights, 1), rescale


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds the weights, two to a word. A loop that carried 16-bit values would give each a register of its own."""
    low, high = gl.split(gl.reshape(weights, [QUERIES, weights.shape[1] // 2, 2]))
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [high, low], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(words: gl.tensor, values: gl.tuple) -> gl.tensor:
    weights = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).to(values[0].dtype, bitcast=True)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(values[0].shape[2]), 2)
    return gl.convert_layout(gl.reshape(weights, [QUERIES, values[0].shape[1]]), LAYOUT, assert_trivial=True)


@gluon.jit
def _scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _await_block(ring: gl.tuple, cursor: gl.tuple) -> None:
    mbarrier.wait(ring[1].index(cursor[0]), cursor[1])


@gluon.jit
def _release(ring: gl.tuple, cursor: gl.tuple) -> None:
    """One thread arrives for its warpgroup. Triton synchronizes the warps before it, which a test checks."""
    mbarrier.arrive(ring[2].index(cursor[0]))
