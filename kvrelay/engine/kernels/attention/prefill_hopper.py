"""The paged prefill attention kernel for Hopper, in Gluon. It is warp-specialized as in the FlashAttention-3 paper.

Two producer warps copy keys and values from the pages into shared memory by TMA. Two consumer warpgroups each attend
with half of a tile's queries. Each runs the softmax of one block of keys while the tensor cores multiply the values of
the block before it. Gluon has no interpreter, so only a GPU can run this file.
"""

import math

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
from kvrelay.engine.kernels.attention.online_softmax import attention_constants
from kvrelay.engine.kernels.attention.prefill_tiles import (
    KEY_BLOCK,
    TILE_QUERIES,
    Partials,
    is_tile,
    load_tile,
    locate_queries,
    store_result,
)
from kvrelay.engine.kernels.warp_specialization import allocate_barriers, mma_layout
from kvrelay.engine.layers.attention import AttentionShape

QUERIES = gl.constexpr(TILE_QUERIES.value // 2)  # of one warpgroup
BOX_COLUMNS = gl.constexpr(64)  # a TMA copy with the 128-byte swizzle is at most this wide
STAGES = gl.constexpr(3)
# Up to here a step may be a CUDA graph, whose tiles are mostly padding, so each SM has one program that loops over
# them. A longer step has a program for each tile, which lets the GPU balance them.
MAX_PERSISTENT_ROWS = 512


def suits_hopper_kernel(shape: AttentionShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> bool:
    is_hopper = device.type != "cpu" and compute_capability_major(device) == HOPPER
    is_plain = not (shape.window or shape.softcap or shape.has_sinks or shape.qkv_layout.gated)
    fits = shape.head_dim in (64, 128) and shape.page_layout.page_size % 16 == 0
    return is_hopper and is_plain and fits and dtype.itemsize == 2 and kv_dtype == dtype


def hopper_prefill_attention(
    shape: AttentionShape, qkv: Tensor, cache: Tensor, out: Tensor, tiles: Tensor, pages: Tensor, partials: Partials
) -> None:
    """Writes whole tiles' results to `out`, and splits' results to `partials`."""
    programs = min(len(tiles), sm_count(qkv.device)) if len(qkv) <= MAX_PERSISTENT_ROWS else len(tiles)
    constants = attention_constants(shape)
    head_rows = cache.stride(0) // cache.stride(1)
    _hopper_prefill_kernel[(programs,)](
        qkv,
        _page_descriptor(cache, head_rows, shape.page_layout.page_size),
        head_rows,
        out,
        tiles,
        len(tiles),
        pages,
        *partials,
        **{
            name: constants[name]
            for name in ("SCALE", "ROW_HEADS", "HEADS", "KV_HEADS", "DIM", "PAGE_SIZE", "PAGE_ROWS")
        },
        num_warps=4,
        maxnreg=168,
    )


def _page_descriptor(cache: Tensor, head_rows: int, page_size: int) -> TensorDescriptor:
    """A descriptor of all heads' rows. It is ragged: each copy says how many rows it reads, and the others become 0.

    The rest of a sequence's last page could hold a NaN, which a weight of 0 does not remove.
    """
    rows = cache.as_strided(((len(cache) - 1) * head_rows + cache.shape[1], cache.stride(1)), (cache.stride(1), 1))
    ragged = create_ragged_descriptor(rows, [math.gcd(page_size, KEY_BLOCK.value), BOX_COLUMNS.value])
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
    pages: gl.tensor,
    partial: gl.tensor,
    lse: gl.tensor,
    SCALE: gl.constexpr,
    ROW_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
) -> None:
    keys, values = _allocate_ring(cache.dtype, DIM), _allocate_ring(cache.dtype, DIM)
    fence_async_shared()
    tensors = qkv, out, partial, lse, tiles, tile_count
    gl.warp_specialize(
        [
            (_attend_tiles, (keys, values, tensors, 0, SCALE, ROW_HEADS, HEADS, KV_HEADS)),
            (_attend_tiles, (keys, values, tensors, 1, SCALE, ROW_HEADS, HEADS, KV_HEADS)),
            (_copy_tiles, (keys, cache, head_rows, tiles, tile_count, pages, 0, PAGE_SIZE, PAGE_ROWS)),
            (_copy_tiles, (values, cache, head_rows, tiles, tile_count, pages, DIM, PAGE_SIZE, PAGE_ROWS)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[232, 40, 40],
    )


@gluon.jit
def _allocate_ring(dtype: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    """A ring buffer of blocks, with a barrier for each that says that it is full, and one that says it is empty."""
    blocks = gl.allocate_shared_memory(dtype, [STAGES, KEY_BLOCK, DIM], gl.NVMMASharedLayout(128, 16))
    full, empty = allocate_barriers(STAGES)
    return blocks, full, empty


@gluon.jit
def _advance(cursor: gl.tuple) -> gl.tuple:
    """A cursor is a stage of a ring, and the phase of its barriers, which flips with each round."""
    stage, phase = cursor
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _copy_tiles(
    ring: gl.tuple,
    cache: tma.tensor_descriptor,
    head_rows: gl.tensor,
    tiles: gl.tensor,
    tile_count: gl.tensor,
    pages: gl.tensor,
    FIRST_COLUMN: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
) -> None:
    """A producer, of keys or of values. A box is the rows of one copy, which lie in one page."""
    BOX_ROWS: gl.constexpr = cache.block_shape[2]
    index, cursor = gl.program_id(0), (gl.to_tensor(0), gl.to_tensor(0))
    while is_tile(tiles, index, tile_count):
        _, _, _, page_offset, kv_head, begin, end, _ = load_tile(tiles, index)
        for start in range(begin, end, KEY_BLOCK):
            rows: gl.tuple = ()
            for box in gl.static_range(KEY_BLOCK // BOX_ROWS):
                position = gl.minimum(start + box * BOX_ROWS, end - 1).to(gl.uint32)
                page = gl.load(pages + page_offset + position // PAGE_SIZE)
                rows += (kv_head * head_rows + page * PAGE_ROWS + (position % PAGE_SIZE).to(gl.int32),)
            _copy_block(ring, cursor, cache, rows, end - start, FIRST_COLUMN)
            cursor = _advance(cursor)
        index += gl.num_programs(0)


@gluon.jit
def _copy_block(
    ring: gl.tuple,
    cursor: gl.tuple,
    cache: tma.tensor_descriptor,
    rows: gl.tuple,  # each box's first row in the cache
    tokens: gl.tensor,  # how many of the block's rows are read, if fewer than all
    FIRST_COLUMN: gl.constexpr,
) -> None:
    blocks, full, empty = ring
    stage, phase = cursor
    BOX_ROWS: gl.constexpr = cache.block_shape[2]
    DOWN: gl.constexpr = KEY_BLOCK // BOX_ROWS
    ACROSS: gl.constexpr = blocks.shape[2] // BOX_COLUMNS
    # In shared memory, all rows of a block's first 64 columns come before those of the next 64.
    boxes = blocks.index(stage)._reinterpret(cache.dtype, [ACROSS * DOWN, 1, 1, BOX_ROWS, BOX_COLUMNS], cache.layout)
    mbarrier.wait(empty.index(stage), phase ^ 1)
    mbarrier.expect(full.index(stage), ACROSS * DOWN * cache.block_type.nbytes)
    for down in gl.static_range(DOWN):
        count = gl.maximum(0, gl.minimum(BOX_ROWS, tokens - down * BOX_ROWS))
        outer, middle, row = to_ragged_indices(rows[down], count, 0)
        for across in gl.static_range(ACROSS):
            at = [outer, middle, row, FIRST_COLUMN + across * BOX_COLUMNS]
            tma.async_copy_global_to_shared(cache, at, full.index(stage), boxes.index(across * DOWN + down))


@gluon.jit
def _attend_tiles(
    keys: gl.tuple,
    values: gl.tuple,
    tensors: gl.tuple,
    HALF: gl.constexpr,
    SCALE: gl.constexpr,
    ROW_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """A consumer, which takes one half of each tile's queries."""
    qkv, out, partial, lse, tiles, tile_count = tensors
    DIM: gl.constexpr = keys[0].shape[2]
    GROUP: gl.constexpr = HEADS // KV_HEADS
    SCORES: gl.constexpr = mma_layout(KEY_BLOCK)
    OUT: gl.constexpr = mma_layout(DIM)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])  # for loads and stores of 16 bytes
    queries = HALF * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, ROWS))
    dims = gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
    index, cursor = gl.program_id(0), (gl.to_tensor(0), gl.to_tensor(0))
    while is_tile(tiles, index, tile_count):
        first_row, count, first_position, _, kv_head, begin, end, _ = load_tile(tiles, index)
        rows, heads, real = locate_queries(queries, first_row, count, kv_head, GROUP)
        query = gl.load(qkv + ((rows * ROW_HEADS + heads) * DIM)[:, None] + dims, real[:, None], 0.0)
        query = gl.convert_layout(query, gl.DotOperandLayout(0, SCORES, 2))
        positions = first_position + (HALF * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES))) // GROUP

        # Every query sees the tile's first key, so no maximum stays infinite.
        row_max = gl.full([QUERIES], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
        _await_block(keys, cursor)
        scores = warpgroup_mma_wait(0, (_start_scores(query, keys, cursor),))
        _release(keys, cursor)
        row_sum = gl.zeros_like(row_max)
        weights, row_max, row_sum, _rescale = _softmax(scores, row_max, row_sum, positions - begin, SCALE)
        _await_block(values, cursor)
        state = _pack(weights, query.dtype), row_max, row_sum, gl.zeros([QUERIES, DIM], gl.float32, OUT), cursor
        diagonal = gl.maximum(begin + KEY_BLOCK, gl.minimum(end, (first_position + 1) // KEY_BLOCK * KEY_BLOCK))
        for _start in range(begin + KEY_BLOCK, diagonal, KEY_BLOCK):
            state = _attend_block(state, query, keys, values, None, SCALE)
        for start in range(diagonal, end, KEY_BLOCK):
            state = _attend_block(state, query, keys, values, positions - start, SCALE)
        weights, row_max, row_sum, acc, cursor = state
        weights = _as_operand(weights, values)
        acc, weights = warpgroup_mma_wait(0, (_start_values(weights, values, cursor, acc), weights))
        _release(values, cursor)
        cursor = _advance(cursor)

        result = gl.convert_layout(_scale_rows(acc, 1 / row_sum).to(out.dtype.element_ty), ROWS)
        row_lse = gl.convert_layout(row_max + gl.log2(row_sum), gl.SliceLayout(1, ROWS))
        store_result(result, row_lse, queries, dims, tiles, index, out, partial, lse, HEADS, KV_HEADS, DIM)
        index += gl.num_programs(0)


@gluon.jit
def _attend_block(
    state: gl.tuple,
    query: gl.tensor,
    keys: gl.tuple,
    values: gl.tuple,
    last_visible: gl.tensor,
    SCALE: gl.constexpr,
) -> gl.tuple:
    """Computes the next block's weights while the previous block's values are added to `acc`."""
    previous_weights, row_max, row_sum, acc, previous = state
    cursor = _advance(previous)
    previous_weights = _as_operand(previous_weights, values)
    _await_block(keys, cursor)
    scores = _start_scores(query, keys, cursor)
    acc = _start_values(previous_weights, values, previous, acc)
    scores = warpgroup_mma_wait(1, (scores,))
    weights, row_max, row_sum, rescale = _softmax(scores, row_max, row_sum, last_visible, SCALE)
    _await_block(values, cursor)  # a loop, which keeps ptxas from moving the next wait ahead of the softmax
    acc, previous_weights = warpgroup_mma_wait(0, (acc, previous_weights))
    _release(keys, cursor)
    _release(values, previous)
    acc = _scale_rows(acc, rescale)
    return _pack(weights, query.dtype), row_max, row_sum, acc, cursor


@gluon.jit
def _start_scores(query: gl.tensor, keys: gl.tuple, cursor: gl.tuple) -> gl.base_value:
    unused = gl.zeros([QUERIES, KEY_BLOCK], gl.float32, mma_layout(KEY_BLOCK))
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
) -> gl.tuple:
    """One step of the online softmax: the weights, the new maximum and sum, and the factor for what came before."""
    if last_visible is not None:
        # Bits 1 and 2 of a column come from the thread. Without them it is a constant, and takes no register.
        columns = gl.arange(0, KEY_BLOCK, gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(columns & ~6 <= last_visible[:, None] - (columns & 6), scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE)
    weights = gl.exp2(scores * SCALE - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    return weights, new_max, row_sum * rescale + gl.sum(weights, 1), rescale


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds the weights, two to a word. A loop that carried 16-bit values would give each a register of its own."""
    low, high = gl.split(gl.reshape(weights, [QUERIES, KEY_BLOCK // 2, 2]))
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [high, low], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(words: gl.tensor, values: gl.tuple) -> gl.tensor:
    weights = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).to(values[0].dtype, bitcast=True)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(values[0].shape[2]), 2)
    return gl.convert_layout(gl.reshape(weights, [QUERIES, KEY_BLOCK]), LAYOUT, assert_trivial=True)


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
