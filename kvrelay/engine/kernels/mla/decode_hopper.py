"""The MLA decode kernel for many heads on Hopper, in Gluon. Only a GPU can run this file.

With data-parallel attention a rank has all of DeepSeek's 128 heads, and its decode attention is bound by the tensor
cores. A program takes 64 heads, which is one `wgmma` tile, and has three warpgroups. The first computes the scores and
the softmax. It keeps the queries in its registers, which leaves shared memory for three blocks of latents. Each of the
other two keeps half of the output's columns, and copies those columns of the latents. They multiply one block's values
while the first warpgroup runs the softmax of the next.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvrelay.engine.kernels.mla.decode import cache_slots
from kvrelay.engine.kernels.mla.splits import SPLIT_COLUMNS
from kvrelay.engine.kernels.pdl import discard, pdl_barrier
from kvrelay.engine.kernels.warp_specialization import allocate_barriers, mma_layout, next_stage, split_columns
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.sizing import Precision

TILE = BLOCK = 64  # heads of a program, and tokens of an iteration
OPTIONS = {"BLOCK": BLOCK, "num_warps": 4, "maxnreg": 168}  # the registers are the mean of the three warpgroups
_OUTPUT_REGISTERS = gl.constexpr(160)  # the fewest with which ptxas takes 128 accumulators; the queries then get 184
_STAGES = gl.constexpr(3)
# The softmax keeps its maximum until a score exceeds it by this much, in base 2, so most blocks rescale no output.
_MAX_LAG = gl.constexpr(8)
_STEP = gl.constexpr(16)  # the columns that one `wgmma` sums over
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # for loads and stores of 16 bytes


def suits_hopper_kernel(shape: MLAShape, precision: Precision) -> bool:
    has_16_bits = precision.dtype != torch.float32 and precision.kv_dtype == precision.dtype
    return has_16_bits and shape.heads % TILE == 0 and (shape.kv_lora_rank, shape.rope_dim) == (512, 64)


@gluon.jit
def mla_hopper_decode_kernel(
    absorbed: gl.tensor,
    queries: gl.tensor,
    cache: gl.tensor,
    splits: gl.tensor,
    pages: gl.tensor,
    partial: gl.tensor,
    lse: gl.tensor,
    query_stride: gl.tensor,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    LATENT_DIM: gl.constexpr,
    NOPE_DIM: gl.constexpr,
    ROPE_DIM: gl.constexpr,
    CACHE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
    TILE: gl.constexpr,
    BLOCK: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """It takes the arguments of `_mla_decode_kernel`, and writes the same results.

    Only the queries wait for the kernel that absorbs them. That launches this one once the cache has been written.
    """
    DTYPE: gl.constexpr = cache.dtype.element_ty
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    split, first_head = gl.program_id(0) // (HEADS // TILE), gl.program_id(0) % (HEADS // TILE) * TILE
    entry = splits + split * SPLIT_COLUMNS
    index, row, pages = gl.load(entry).to(gl.int64), gl.load(entry + 1).to(gl.int64), pages + gl.load(entry + 2)
    begin, end, count = gl.load(entry + 3), gl.load(entry + 4), gl.load(entry + 5)
    result = gl.load(entry + 6) * HEADS + first_head
    if count == 0:
        pdl_barrier(PDL)
        return

    ring = (
        gl.allocate_shared_memory(DTYPE, [_STAGES * 2, BLOCK, LATENT_DIM // 2], SHARED),  # the halves of the latents
        gl.allocate_shared_memory(DTYPE, [_STAGES, BLOCK, ROPE_DIM], SHARED),  # the RoPE keys, and then the weights
        gl.allocate_shared_memory(gl.float32, [_STAGES, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),  # the factors
    )
    barriers = (
        allocate_barriers(_STAGES, 2 * 128),  # a block has been copied; each thread that copies arrives
        allocate_barriers(_STAGES, 1),  # its weights and factors can be used
        allocate_barriers(_STAGES + 1, 1),  # the first half has used them; the last is for the queries' stage
    )
    absorbed += (index * HEADS + first_head) * LATENT_DIM
    queries += row * query_stride + first_head * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
    context, outputs = (cache, pages, begin, end), (absorbed, partial + result * LATENT_DIM, count)
    gl.warp_specialize(
        [
            (_score, (ring, barriers, absorbed, queries, lse + result, end - begin, count, NOPE_DIM, SCALE, PDL)),
            (_accumulate, (ring, barriers, context, outputs, 0, CACHE_STRIDE, PAGE_SIZE, PAGE_ROWS)),
            (_accumulate, (ring, barriers, context, outputs, 1, CACHE_STRIDE, PAGE_SIZE, PAGE_ROWS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[_OUTPUT_REGISTERS, _OUTPUT_REGISTERS],
    )


@gluon.jit
def _tile_offsets(tile: gl.shared_memory_descriptor, STRIDE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))
    return rows[:, None] * STRIDE + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _score(
    ring: gl.tuple,
    barriers: gl.tuple,
    absorbed: gl.tensor,
    queries: gl.tensor,
    lse: gl.tensor,
    tokens: gl.tensor,
    count: gl.tensor,
    NOPE_DIM: gl.constexpr,
    SCALE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """For each block, stores the softmax weights in place of its RoPE keys, and the factors for the outputs so far.

    Those of the last block are divided by the sum of all weights.
    """
    latents, keys, factors = ring
    copied, scored, released = barriers
    TILE: gl.constexpr = factors.shape[1]
    BLOCK: gl.constexpr = latents.shape[1]
    SCORES: gl.constexpr = mma_layout(BLOCK)
    pdl_barrier(PDL)
    query = _load_query(ring, absorbed, queries, NOPE_DIM)
    mbarrier.arrive(released.index(_STAGES))

    row_max = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros_like(row_max)
    stage, phase, previous = 0, 0, -1
    for remaining in range(tokens, 0, -BLOCK):
        mbarrier.wait(copied.index(stage), phase)
        fence_async_shared()  # for this block, and for the weights of the one before
        scores = _start_scores(query, ring, stage)
        # Any earlier, and the values would hold up these scores, and leave the tensor cores idle during the softmax.
        mbarrier.arrive(scored.index(previous), pred=previous >= 0)
        scores = warpgroup_mma_wait(0, (scores,))
        if remaining <= BLOCK:
            column, own = split_columns(scores)
            scores = gl.where(column < remaining - own, scores, -float("inf"))
        block_max = gl.max(scores, 1) * SCALE
        new_max = gl.where(block_max > row_max + _MAX_LAG, block_max, row_max)
        weights, rescale = gl.exp2(scores * SCALE - new_max[:, None]), gl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + gl.sum(weights, 1)
        if remaining <= BLOCK:
            weights, rescale = weights * (1 / row_sum)[:, None], rescale / row_sum
        tl.debug_barrier()  # each warp reads all the keys
        keys.index(stage).store(weights.to(keys.dtype))
        factors.index(stage).store(rescale)
        previous = stage
        stage, phase = next_stage(stage, phase, _STAGES)
    fence_async_shared()
    mbarrier.arrive(scored.index(previous))
    gl.store(lse + gl.arange(0, TILE, gl.SliceLayout(1, SCORES)), row_max + gl.log2(row_sum), count > 1)


@gluon.jit
def _load_query(ring: gl.tuple, absorbed: gl.tensor, queries: gl.tensor, NOPE_DIM: gl.constexpr) -> gl.tuple:
    """The operands of the scores: the RoPE part, the first half of the latent part, and the parts of the second half.

    The registers hold all of the latent part but its last step, so the second half comes in parts that halve in width.
    What goes to registers passes through the ring's last stage.
    """
    latents, keys, factors = ring
    TILE: gl.constexpr = factors.shape[1]
    WIDTH: gl.constexpr = latents.shape[2]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(latents.shape[1]), 2)
    STEP_ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    rope = gl.allocate_shared_memory(keys.dtype, [TILE, keys.shape[2]], keys.layout)
    last = gl.allocate_shared_memory(keys.dtype, [TILE, _STEP], gl.NVMMASharedLayout(2 * _STEP, 16))
    left, right = latents.index(2 * _STAGES - 2), latents.index(2 * _STAGES - 1)
    async_copy.async_copy_global_to_shared(rope, queries + _tile_offsets(rope, NOPE_DIM + keys.shape[2], _ROWS))
    async_copy.async_copy_global_to_shared(
        last, absorbed + 2 * WIDTH - _STEP + _tile_offsets(last, 2 * WIDTH, STEP_ROWS)
    )
    async_copy.async_copy_global_to_shared(left, absorbed + _tile_offsets(left, 2 * WIDTH, _ROWS))
    async_copy.async_copy_global_to_shared(right, absorbed + WIDTH + _tile_offsets(right, 2 * WIDTH, _ROWS))
    async_copy.commit_group()
    async_copy.wait_group(0)
    parts: gl.tuple = ()
    for part in gl.static_range(4):
        parts += (right.slice(WIDTH - (WIDTH >> part), WIDTH >> part + 1, dim=1).load(OPERAND),)
    parts += (last,)
    return rope, left.load(OPERAND), parts


@gluon.jit
def _start_scores(query: gl.tuple, ring: gl.tuple, stage: gl.tensor) -> gl.base_value:
    rope, left, parts = query
    latents, keys, factors = ring
    TILE: gl.constexpr = factors.shape[1]
    BLOCK: gl.constexpr = latents.shape[1]
    WIDTH: gl.constexpr = latents.shape[2]
    unused = gl.zeros([TILE, BLOCK], gl.float32, mma_layout(BLOCK))
    scores = warpgroup_mma(rope, keys.index(stage).permute((1, 0)), unused, use_acc=False, is_async=True)
    scores = warpgroup_mma(left, latents.index(2 * stage).permute((1, 0)), scores, is_async=True)
    for part in gl.static_range(len(parts)):
        columns = latents.index(2 * stage + 1).slice(WIDTH - (WIDTH >> part), parts[part].shape[1], dim=1)
        scores = warpgroup_mma(parts[part], columns.permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _accumulate(
    ring: gl.tuple,
    barriers: gl.tuple,
    context: gl.tuple,
    outputs: gl.tuple,
    HALF: gl.constexpr,
    CACHE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    PAGE_ROWS: gl.constexpr,
) -> None:
    """Sums one half of the latents' columns by their weights, and refills each stage as soon as it has used it."""
    latents, weights, factors = ring
    _copied, scored, released = barriers
    cache, pages, begin, end = context
    absorbed, partial, count = outputs
    TILE: gl.constexpr = factors.shape[1]
    BLOCK: gl.constexpr = latents.shape[1]
    WIDTH: gl.constexpr = latents.shape[2]
    OUT: gl.constexpr = mma_layout(WIDTH)
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([TILE // 32], [32], [4], [0])
    positions, blocks = begin + gl.arange(0, BLOCK, gl.SliceLayout(1, _ROWS)), gl.cdiv(end - begin, BLOCK)
    first_slots: gl.tuple = ()
    for first in gl.static_range(_STAGES):
        first_slots += (cache_slots(pages, positions + first * BLOCK, end, PAGE_SIZE, PAGE_ROWS),)
    for first in gl.static_range(_STAGES):
        if first == _STAGES - 1:
            mbarrier.wait(released.index(_STAGES), 0)
            if count == 1:  # no other split reads the queries
                _discard_tile(absorbed + HALF * WIDTH, TILE, WIDTH, 2 * WIDTH)
        if first < blocks:
            _copy_block(ring, barriers, cache, first_slots[first], first, None, HALF, CACHE_STRIDE)

    acc = gl.zeros([TILE, WIDTH], gl.float32, OUT)
    stage, phase = 0, 0
    for block in range(blocks):
        slots = cache_slots(pages, positions + (block + _STAGES) * BLOCK, end, PAGE_SIZE, PAGE_ROWS)
        mbarrier.wait(scored.index(stage), phase)
        if gl.max((factors.index(stage).load(IN_EACH_WARP) != 1).to(gl.int32), 0) > 0:
            acc *= factors.index(stage).load(gl.SliceLayout(1, OUT))[:, None]
        acc = warpgroup_mma(weights.index(stage), latents.index(2 * stage + HALF), acc, is_async=True)
        acc = warpgroup_mma_wait(0, (acc,))
        if block + _STAGES < blocks:
            _copy_block(ring, barriers, cache, slots, stage, phase, HALF, CACHE_STRIDE)
        stage, phase = next_stage(stage, phase, _STAGES)

    result = latents.index(HALF)
    if count == 1:
        result.store(acc.to(result.dtype))
        gl.store(absorbed + HALF * WIDTH + _tile_offsets(result, 2 * WIDTH, _ROWS), result.load(_ROWS))
    else:
        gl.store(partial + HALF * WIDTH + _tile_offsets(result, 2 * WIDTH, OUT), acc)


@gluon.jit
def _discard_tile(at: gl.tensor, ROWS: gl.constexpr, WIDTH: gl.constexpr, STRIDE: gl.constexpr) -> None:
    LINES: gl.constexpr = WIDTH // 64  # of 128 bytes in a row
    line = gl.arange(0, ROWS * LINES, gl.BlockedLayout([1], [32], [4], [0]))
    discard(at + line // LINES * STRIDE + line % LINES * 64)


@gluon.jit
def _copy_block(
    ring: gl.tuple,
    barriers: gl.tuple,
    cache: gl.tensor,
    slots: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,  # of the block that was in the stage, or None
    HALF: gl.constexpr,
    CACHE_STRIDE: gl.constexpr,
) -> None:
    """Copies one half of the latents. The second half also copies the RoPE keys, once both have used the weights."""
    latents, keys, _factors = ring
    copied, _scored, released = barriers
    WIDTH: gl.constexpr = latents.shape[2]
    if HALF == 0 and phase is not None:
        mbarrier.arrive(released.index(stage))
    rows = cache + slots.to(gl.int64)[:, None] * CACHE_STRIDE
    columns = HALF * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _ROWS))
    async_copy.async_copy_global_to_shared(latents.index(2 * stage + HALF), rows + columns[None, :])
    if HALF == 1:
        if phase is not None:
            mbarrier.wait(released.index(stage), phase)
        key_columns = 2 * WIDTH + gl.arange(0, keys.shape[2], gl.SliceLayout(0, _ROWS))
        async_copy.async_copy_global_to_shared(keys.index(stage), rows + key_columns[None, :])
    async_copy.mbarrier_arrive(copied.index(stage), increment_count=False)
