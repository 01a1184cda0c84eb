"""One kernel from MLA's query latents to its absorbed queries, in Gluon for Hopper. Only a GPU can run this file.

For a small step it replaces three launches: the GEMM of `q_b_proj` in block FP8, RoPE, and the BMM into the latent
space. Each program takes one head, so DeepSeek's 128 heads fill the card in one wave. It runs `group_pipeline.py` with
three consumers, which each project 64 of the head's outputs. The last one then applies RoPE, while the other two absorb
the rest of the query. The head's part of `kv_b_proj` follows its codes through the ring, so the loads never pause.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.group_epilogue import finish_sums
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.group_pipeline import (
    HALF_N,
    PRODUCER_REGISTERS,
    allocate_stages,
    fits_pipeline,
    load_inputs,
    multiply,
    row_range,
    tile_descriptor,
    wait_until_free,
)
from kvrelay.engine.kernels.group_tiles import group_pointers, tile_format
from kvrelay.engine.kernels.mla.store import apply_rope
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_wait, prefetch_range
from kvrelay.engine.kernels.warp_specialization import allocate_barriers, mma_layout
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.quantization import FP8, Fp8Tensor

_MIN_HEADS, _MAX_ROWS = 128, 128
_NOPE_DIM, _ROPE_DIM, _HEAD_DIM = gl.constexpr(128), gl.constexpr(64), gl.constexpr(192)
_STEP = gl.constexpr(128)  # the inputs in a stage of codes, and the latent values in one of `kv_b_proj`
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))  # a thread has both values that RoPE mixes
_COLUMNS = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))  # for a tile that is stored transposed


class Queries(NamedTuple):
    rotated: Tensor  # [rows, heads, nope_dim + rope_dim]; only RoPE's part is written if all rows are absorbed
    absorbed: Tensor  # [absorbed rows, heads, kv_lora_rank]


def suits_query_kernel(shape: MLAShape, weight: GroupTensor, rows: int) -> bool:
    has_shape = (shape.nope_dim, shape.rope_dim) == (_NOPE_DIM, _ROPE_DIM) and shape.kv_lora_rank % _STEP.value == 0
    has_format = fits_pipeline(weight) and takes_fp8(weight) and weight.group_size == _STEP.value
    return (
        has_shape
        and has_format
        and weight.shape[1] % _STEP.value == 0
        and shape.heads >= _MIN_HEADS
        and rows <= _MAX_ROWS
    )


def project_queries(
    shape: MLAShape,
    x: Fp8Tensor,
    weight: GroupTensor,
    kv_b_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    absorbed_index: Tensor,
    absorbed_count: int,
    scales: Tensor | None,
) -> Queries:
    """What `MLABackend.store` returns for `x @ weight.T`, and its rows in the latent space.

    `absorbed_index` has each row's index among the absorbed rows, or -1.
    """
    rows, codes, step = len(x.values), weight.values.view(FP8), _STEP.value
    tile_rows = max(16, triton.next_power_of_2(rows))
    stages, registers = (6, 80) if tile_rows <= 64 else (4, 104)
    rotated = kv_b_weight.new_empty(rows, shape.heads, _HEAD_DIM.value)
    absorbed = kv_b_weight.new_empty(absorbed_count, shape.heads, shape.kv_lora_rank)
    _hopper_query_kernel[(shape.heads,)](
        tile_descriptor(codes, _NOPE_DIM.value, step),
        tile_descriptor(x.values, tile_rows, step),
        tile_descriptor(codes, _ROPE_DIM.value, step),
        tile_descriptor(kv_b_weight.flatten(0, 1), HALF_N.value, step),
        group_pointers(weight, x),
        scales,
        cos_sin_cache,
        positions,
        absorbed_index,
        rotated,
        absorbed,
        rows,
        absorbed_count,
        FORMAT=tile_format(weight, step),
        LATENT_DIM=shape.kv_lora_rank,
        KV_B_ROWS=kv_b_weight.shape[1],
        INTERLEAVED=shape.interleaved,
        STAGES=min(stages, weight.shape[1] // step),
        CONSUMER_REGISTERS=(4 * registers - PRODUCER_REGISTERS.value) // 24 * 8,
        num_warps=4,
        maxnreg=registers,
        launch_pdl=True,
    )
    return Queries(rotated, absorbed)


@gluon.jit(do_not_specialize=["rows", "absorbed_count"])
def _hopper_query_kernel(
    nope_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    rope_tiles: tma.tensor_descriptor,
    kv_b_tiles: tma.tensor_descriptor,
    weight: gl.tuple,  # GroupPointers
    kv_scales: gl.tensor,
    cos_sin_cache: gl.tensor,
    positions: gl.tensor,
    absorbed_index: gl.tensor,
    rotated: gl.tensor,
    absorbed: gl.tensor,
    rows: gl.tensor,
    absorbed_count: gl.tensor,
    FORMAT: gl.constexpr,
    LATENT_DIM: gl.constexpr,
    KV_B_ROWS: gl.constexpr,  # of a head
    INTERLEAVED: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
) -> None:
    TILE_ROWS: gl.constexpr = x_tiles.block_shape[0]
    SCALES: gl.constexpr = _HEAD_DIM * FORMAT.groups
    prefetch_range(weight.scales + gl.program_id(0) * SCALES, SCALES * weight.scales.dtype.element_ty.itemsize)
    full, empty, projected = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 3), allocate_barriers(1, 3)
    fence_async_shared()
    inputs = (allocate_stages(x_tiles, STAGES),)
    nope = allocate_stages(nope_tiles, STAGES), inputs, full, empty
    rope = allocate_stages(rope_tiles, STAGES), inputs, full, empty
    layout: gl.constexpr = gl.NVMMASharedLayout(min(128, 2 * TILE_ROWS), 16)
    query = gl.allocate_shared_memory(kv_b_tiles.dtype, [3, HALF_N, TILE_ROWS], layout)
    projection = query, projected, weight, kv_scales, rows
    gl.warp_specialize(
        [
            (_absorb, (nope, projection, absorbed, absorbed_index, 0, LATENT_DIM, FORMAT)),
            (_absorb, (nope, projection, absorbed, absorbed_index, 1, LATENT_DIM, FORMAT)),
            (_rotate, (rope, projection, rotated, cos_sin_cache, positions, absorbed_count, INTERLEAVED, FORMAT)),
            (_produce, (nope, rope, (nope_tiles, x_tiles, rope_tiles, kv_b_tiles), LATENT_DIM, KV_B_ROWS, FORMAT)),
        ],
        [4, 4, 1],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _produce(
    nope: gl.tuple,
    rope: gl.tuple,
    sources: gl.tuple,
    LATENT_DIM: gl.constexpr,
    KV_B_ROWS: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    """Fills the stages in turn. The first codes are loaded while the previous kernel still runs."""
    STAGES: gl.constexpr = nope[0].shape[0]
    STEPS: gl.constexpr = FORMAT.columns // _STEP
    for early in range(STAGES):
        _load_codes(nope, rope, sources, early)
    pdl_barrier(True)
    for step in range(STEPS):
        if step >= STAGES:
            _load_codes(nope, rope, sources, step)
        load_inputs(nope, sources, step, 0, step)
    kv_b_tiles = sources[3]
    for tile in range(2 * LATENT_DIM // _STEP):
        stage, at = (STEPS + tile) % STAGES, [gl.program_id(0) * KV_B_ROWS + tile % 2 * HALF_N, tile // 2 * _STEP]
        wait_until_free(nope, STEPS + tile)
        mbarrier.expect(nope[2].index(stage), kv_b_tiles.block_type.nbytes)
        tma.async_copy_global_to_shared(kv_b_tiles, at, nope[2].index(stage), _kv_b_tile(nope, stage, kv_b_tiles.dtype))


@gluon.jit
def _load_codes(nope: gl.tuple, rope: gl.tuple, sources: gl.tuple, step: gl.tensor) -> None:
    """`load_codes` for both parts of the head."""
    nope_tiles, x_tiles, rope_tiles, _kv_b_tiles = sources
    stage, first = step % nope[0].shape[0], gl.program_id(0) * _HEAD_DIM
    full = nope[2].index(stage)
    wait_until_free(nope, step)
    mbarrier.expect(full, nope_tiles.block_type.nbytes + rope_tiles.block_type.nbytes + x_tiles.block_type.nbytes)
    tma.async_copy_global_to_shared(nope_tiles, [first, step * _STEP], full, nope[0].index(stage))
    tma.async_copy_global_to_shared(rope_tiles, [first + _NOPE_DIM, step * _STEP], full, rope[0].index(stage))


@gluon.jit
def _kv_b_tile(ring: gl.tuple, stage: gl.tensor, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """A stage of codes, holding half as many rows of 16 bits."""
    return ring[0].index(stage)._reinterpret(DTYPE, [HALF_N, _STEP], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _project(ring: gl.tuple, projection: gl.tuple, PART: gl.constexpr, FORMAT: gl.constexpr) -> None:
    """Writes a third of the query to shared memory, as [outputs, rows], and waits for the other two."""
    query, projected, weight, kv_scales, rows = projection
    first, row = gl.program_id(0) * _HEAD_DIM + PART * HALF_N, row_range(0, ring[1][0])
    zero = gl.to_tensor(0)
    pdl_wait(True)
    x_scales = gl.load(weight.x_scales + row, row < rows, 0.0)
    if kv_scales is not None:
        x_scales *= gl.load(kv_scales + (0 if PART == 2 else 1))
    sums = multiply(ring, zero, weight, first, zero, zero + FORMAT.columns // _STEP, PART % 2 * HALF_N, FORMAT)
    query.index(PART).store(finish_sums(sums[0], x_scales, weight, first, None).to(query.dtype))
    fence_async_shared()
    mbarrier.arrive(projected.index(0))
    mbarrier.wait(projected.index(0), 0)


@gluon.jit
def _absorb(
    ring: gl.tuple,
    projection: gl.tuple,
    absorbed: gl.tensor,
    absorbed_index: gl.tensor,
    HALF: gl.constexpr,
    LATENT_DIM: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    """Projects its part of the query, and then computes one half of each step's latent values."""
    stages, _inputs, full, empty = ring
    query, rows = projection[0], projection[4]
    STAGES: gl.constexpr = stages.shape[0]
    TILE_ROWS: gl.constexpr = query.shape[2]
    _project(ring, projection, HALF, FORMAT)
    row = gl.arange(0, TILE_ROWS, gl.SliceLayout(0, _COLUMNS))[None, :]
    index = gl.load(absorbed_index + row, row < rows, -1)
    dims = HALF * HALF_N + gl.arange(0, HALF_N, gl.SliceLayout(1, _COLUMNS))[:, None]
    count = FORMAT.columns // _STEP
    for first in range(0, LATENT_DIM, _STEP):
        acc = gl.zeros([HALF_N, TILE_ROWS], gl.float32, mma_layout(TILE_ROWS))
        for part in gl.static_range(2):
            stage = count % STAGES
            mbarrier.wait(full.index(stage), count // STAGES & 1)
            tile = _kv_b_tile(ring, stage, query.dtype).slice(HALF * HALF_N, HALF_N, dim=1)
            acc = warpgroup_mma(tile.permute((1, 0)), query.index(part), acc)
            mbarrier.arrive(empty.index(stage), count=1 + HALF)  # also for the third consumer
            count += 1
        at = (index * gl.num_programs(0) + gl.program_id(0)) * LATENT_DIM + first + dims
        gl.store(absorbed + at, gl.convert_layout(acc.to(query.dtype), _COLUMNS), index >= 0)


@gluon.jit
def _rotate(
    ring: gl.tuple,
    projection: gl.tuple,
    rotated: gl.tensor,
    cos_sin_cache: gl.tensor,
    positions: gl.tensor,
    absorbed_count: gl.tensor,
    INTERLEAVED: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    """Projects and rotates RoPE's part of the query. It also writes the rest, if the expanded form needs it."""
    query, rows = projection[0], projection[4]
    TILE_ROWS: gl.constexpr = query.shape[2]
    AT_ONCE: gl.constexpr = min(64, TILE_ROWS)
    _project(ring, projection, 2, FORMAT)
    for start in gl.static_range(0, TILE_ROWS, AT_ONCE):
        index = start + gl.arange(0, AT_ONCE)[:, None]  # the layout is inferred from its use
        cos = (
            cos_sin_cache
            + gl.load(positions + index, index < rows, 0) * _ROPE_DIM
            + gl.arange(0, _ROPE_DIM // 2)[None, :]
        )
        values = _load_rows(query, 2, start, AT_ONCE).to(gl.float32)
        values = apply_rope(values, gl.load(cos), gl.load(cos + _ROPE_DIM // 2), INTERLEAVED)
        row = start + gl.arange(0, AT_ONCE, gl.SliceLayout(1, _ROWS))[:, None]
        at = rotated + (row * gl.num_programs(0) + gl.program_id(0)) * _HEAD_DIM
        at += gl.arange(0, HALF_N, gl.SliceLayout(0, _ROWS))[None, :]
        gl.store(at + _NOPE_DIM, gl.convert_layout(values.to(query.dtype), _ROWS), row < rows)
        if absorbed_count < rows:
            for part in gl.static_range(2):
                gl.store(at + part * HALF_N, _load_rows(query, part, start, AT_ONCE), row < rows)


@gluon.jit
def _load_rows(
    query: gl.shared_memory_descriptor, PART: gl.constexpr, START: gl.constexpr, COUNT: gl.constexpr
) -> gl.tensor:
    return query.index(PART).slice(START, COUNT, dim=1).permute((1, 0)).load(_ROWS)
