"""The MLA decode kernel for many heads on Hopper, in Gluon. Only a GPU can run this file.

With data-parallel attention a rank has all of DeepSeek's 128 heads, and its decode attention is bound by the tensor
cores. A program takes 64 heads, which is one `wgmma` tile. Their outputs would not fit the registers of one warpgroup,
so each of two has half of a block's scores and half of the latent's columns, and the weights meet in shared memory.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvrelay.engine.kernels.mla.decode import SPLIT_COLUMNS, cache_slots
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.sizing import Precision

TILE = BLOCK = 64  # heads of a program, and tokens of an iteration; the queries and two blocks fill the shared memory
WARPS = 8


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
    """It takes the arguments of `_mla_decode_kernel`, and writes the same results."""
    DTYPE: gl.constexpr = cache.dtype.element_ty
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])  # for loads and stores of 16 bytes
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, BLOCK // 2, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, LATENT_DIM // 2, 16])
    split, first_head = gl.program_id(0) // (HEADS // TILE), gl.program_id(0) % (HEADS // TILE) * TILE
    entry = splits + split * SPLIT_COLUMNS
    index, row, pages = gl.load(entry).to(gl.int64), gl.load(entry + 1).to(gl.int64), pages + gl.load(entry + 2)
    begin, end, count = gl.load(entry + 3), gl.load(entry + 4), gl.load(entry + 5)
    pdl_barrier(PDL)
    if count == 0:
        return

    heads, tokens = (
        first_head + gl.arange(0, TILE, gl.SliceLayout(1, ROWS)),
        gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS)),
    )
    latent_dims = gl.arange(0, LATENT_DIM, gl.SliceLayout(0, ROWS))[None, :]
    rope_dims = gl.arange(0, ROPE_DIM, gl.SliceLayout(0, ROWS))[None, :]
    query = gl.allocate_shared_memory(DTYPE, [TILE, LATENT_DIM], SHARED)
    rope_query = gl.allocate_shared_memory(DTYPE, [TILE, ROPE_DIM], SHARED)
    latents = gl.allocate_shared_memory(DTYPE, [2, BLOCK, LATENT_DIM], SHARED)
    keys = gl.allocate_shared_memory(DTYPE, [2, BLOCK, ROPE_DIM], SHARED)
    all_weights = gl.allocate_shared_memory(DTYPE, [TILE, BLOCK], SHARED)
    absorbed += (index * HEADS + heads[:, None]) * LATENT_DIM + latent_dims
    queries += row * query_stride + heads[:, None] * (NOPE_DIM + ROPE_DIM) + NOPE_DIM + rope_dims
    async_copy.async_copy_global_to_shared(query, absorbed)
    async_copy.async_copy_global_to_shared(rope_query, queries)
    slots = cache_slots(pages, begin + tokens, end, PAGE_SIZE, PAGE_ROWS)
    _copy_block(latents.index(0), keys.index(0), cache, slots, begin + tokens < end, CACHE_STRIDE)
    slots = cache_slots(pages, begin + BLOCK + tokens, end, PAGE_SIZE, PAGE_ROWS)

    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))[None, :]
    row_max = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums = gl.zeros([TILE, BLOCK], gl.float32, SCORES)  # by column, as adding those up takes both warpgroups
    acc = gl.zeros([TILE, LATENT_DIM], gl.float32, OUT)
    for start in range(begin, end, BLOCK):
        stage = (start - begin) // BLOCK & 1
        async_copy.wait_group(0)
        fence_async_shared()
        unused = gl.zeros([TILE, BLOCK], gl.float32, SCORES)
        scores = warpgroup_mma(rope_query, keys.index(stage).permute((1, 0)), unused, use_acc=False, is_async=True)
        scores = warpgroup_mma(query, latents.index(stage).permute((1, 0)), scores, is_async=True)
        following = start + BLOCK + tokens
        _copy_block(latents.index(stage ^ 1), keys.index(stage ^ 1), cache, slots, following < end, CACHE_STRIDE)
        slots = cache_slots(pages, following + BLOCK, end, PAGE_SIZE, PAGE_ROWS)
        scores = warpgroup_mma_wait(0, (scores,))

        scores = gl.where(start + columns < end, scores * SCALE, -float("inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1))
        weights, rescale = gl.exp2(scores - new_max[:, None]), gl.exp2(row_max - new_max)
        all_weights.store(weights.to(DTYPE))
        fence_async_shared()
        row_max, sums = new_max, sums * rescale[:, None] + weights
        acc *= gl.convert_layout(rescale, gl.SliceLayout(1, OUT), assert_trivial=True)[:, None]
        acc = warpgroup_mma_wait(0, (warpgroup_mma(all_weights, latents.index(stage), acc, is_async=True),))

    async_copy.wait_group(0)  # the last copy only writes zeros, but its memory is about to be used again
    row_sum = gl.sum(sums, 1)
    acc *= gl.convert_layout(1 / row_sum, gl.SliceLayout(1, OUT), assert_trivial=True)[:, None]
    if count == 1:
        gl.store(absorbed, gl.convert_layout(acc.to(DTYPE), ROWS))
    else:
        results = split * HEADS + first_head + gl.arange(0, TILE, gl.SliceLayout(1, OUT))
        gl.store(
            partial + results[:, None] * LATENT_DIM + gl.arange(0, LATENT_DIM, gl.SliceLayout(0, OUT))[None, :], acc
        )
        gl.store(lse + results, gl.convert_layout(row_max + gl.log2(row_sum), gl.SliceLayout(1, OUT)))


@gluon.jit
def _copy_block(
    latents: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    cache: gl.tensor,
    slots: gl.tensor,
    exists: gl.tensor,  # the other tokens become zeros
    CACHE_STRIDE: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = gl.SliceLayout(0, slots.type.layout.parent)
    rows = cache + slots.to(gl.int64)[:, None] * CACHE_STRIDE
    async_copy.async_copy_global_to_shared(
        latents, rows + gl.arange(0, latents.shape[1], COLUMNS)[None, :], exists[:, None]
    )
    rows += latents.shape[1]
    async_copy.async_copy_global_to_shared(keys, rows + gl.arange(0, keys.shape[1], COLUMNS)[None, :], exists[:, None])
    async_copy.commit_group()
