"""The warp-specialized pipeline that the dense and the MoE GEMMs of group-quantized weights share on Hopper.

Triton runs a program's warps in lockstep, so the tensor cores idle while weights are dequantized or scales applied.
These kernels are in Gluon, Triton's lower-level language. A producer warp loads tiles by TMA into a ring of stages in
shared memory. Two consumer warpgroups each compute half of a tile's outputs at their own pace, so one multiplies while
the other dequantizes. Gluon has no interpreter, so only a GPU can run this file.

A tensor's sizes must be powers of two. So that few rows are padding, a tile in FP8 may have its rows in two parts, such
as 128 and 32, each with its own buffers and accumulator.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.group_tiles import (
    dequantize_tile,
    group_pointers,
    prefetch_groups,
    scales_as_float32,
    tile_format,
    undo_shift,
)
from kvrelay.engine.kernels.warp_specialization import allocate_ring_barriers, mma_layout
from kvrelay.engine.quantization import FP8, Fp8Tensor, Matrix, values_of

BLOCK_N, HALF_N = gl.constexpr(128), gl.constexpr(64)  # a tile's outputs, and a consumer's: the height of a `wgmma`
PRODUCER_REGISTERS = gl.constexpr(40)  # of a thread
# By a tile's rows. With no more registers than it needs, a GEMM can share an SM with the short kernels around it.
_REGISTERS = {64: 80, 128: 96, 160: 120, 256: 168}
_SHARED_BYTES, _MAX_STAGES = 208_000, 8  # for the stages; the epilogue needs the rest
_MAX_X_TILE = 128 * 128  # 16-bit activations in a stage, so that five stages fit
_MIN_SCALE = gl.constexpr(2.0**-64)  # of a block in FP8, so that it can be divided by
_SCALE_STEPS = gl.constexpr(8)  # whose scales are loaded together


class PipelineTiling(NamedTuple):
    block_m: int  # rows: a power of two, or in FP8 a sum of two
    block_k: int  # inputs
    stages: int
    splits: int  # of the inputs
    registers: int  # of a thread at launch, which is the mean of the three warpgroups


def fits_pipeline(weight: GroupTensor) -> bool:
    device = weight.values.device
    is_hopper = device.type != "cpu" and compute_capability_major(device) == HOPPER
    return is_hopper and weight.dtype.itemsize == 2 and weight.shape[1] % 64 == 0


def pipeline_tiling(weight: GroupTensor, block_m: int, splits: int = 1) -> PipelineTiling:
    """The longest steps and the most stages for tiles of this many rows."""
    inputs, is_fp8 = weight.shape[1], takes_fp8(weight)
    block_k = math.gcd(128, inputs, weight.group_size if is_fp8 else _MAX_X_TILE // block_m)
    stage_bytes = block_k * (block_m * (1 if is_fp8 else 2) + BLOCK_N.value * weight.bits // 8)
    stages = min(_MAX_STAGES, _SHARED_BYTES // stage_bytes)
    registers = next(count for rows, count in _REGISTERS.items() if (block_m if is_fp8 else 256) <= rows)
    return PipelineTiling(block_m, block_k, stages, max(1, min(splits, inputs // block_k)), registers)


def pipeline_arguments(weight: GroupTensor, x: Matrix, tiling: PipelineTiling) -> dict[str, Any]:
    """The arguments and launch options that both kernels take."""
    codes = weight.values.view(FP8 if isinstance(x, Fp8Tensor) else torch.int32 if weight.bits == 4 else torch.int16)
    first_part = 2 ** (tiling.block_m.bit_length() - 1)
    second_part = tiling.block_m - first_part
    return {
        "code_tiles": tile_descriptor(codes, BLOCK_N.value, tiling.block_k * weight.bits // 8 // codes.itemsize),
        "x_tiles": tile_descriptor(values_of(x), first_part, tiling.block_k),
        "more_x_tiles": tile_descriptor(values_of(x), second_part, tiling.block_k) if second_part else None,
        "weight": group_pointers(weight, x),
        "FORMAT": tile_format(weight, tiling.block_k),
        "BLOCK_M": tiling.block_m,
        "STAGES": tiling.stages,
        "CONSUMER_REGISTERS": (3 * tiling.registers - PRODUCER_REGISTERS.value) // 16 * 8,
        "num_warps": 4,
        "maxnreg": tiling.registers,
        "launch_pdl": True,
    }


def tile_descriptor(matrix: Tensor, rows: int, columns: int) -> Any:
    layout = gl.NVMMASharedLayout(min(128, columns * matrix.itemsize), 8 * matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


@gluon.jit
def allocate_ring(
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    more_x_tiles: tma.tensor_descriptor,
    STAGES: gl.constexpr,
) -> gl.tuple:
    """The stages of codes, those of each part of the inputs, and their barriers."""
    full, empty = allocate_ring_barriers(STAGES)
    hopper.fence_async_shared()
    parts: gl.tuple = (allocate_stages(x_tiles, STAGES),)
    if more_x_tiles is not None:
        parts += (allocate_stages(more_x_tiles, STAGES),)
    return allocate_stages(code_tiles, STAGES), parts, full, empty


@gluon.jit
def allocate_stages(tiles: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, [STAGES, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout)


@gluon.jit
def prefetch_tile_scales(weight: gl.tuple, first: gl.tensor, step: gl.tensor, FORMAT: gl.constexpr) -> None:
    """Prefetches the scales and zero points that the consumers load first."""
    outputs = first + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [1], [0]))
    for ahead in gl.static_range(0, _SCALE_STEPS + 1, _SCALE_STEPS):
        group = gl.minimum((step + ahead) * FORMAT.block_k // FORMAT.group_size, FORMAT.groups - 1)
        prefetch_groups(weight, outputs, group, FORMAT)


@gluon.jit
def wait_until_free(ring: gl.tuple, count: gl.tensor) -> None:
    """Waits until both consumers are done with what the `count`th stage held before."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[3].index(count % STAGES), count // STAGES & 1 ^ 1)


@gluon.jit
def load_codes(ring: gl.tuple, sources: gl.tuple, count: gl.tensor, first: gl.tensor, step: gl.tensor) -> None:
    """Starts to fill the `count`th stage, once it is free. `sources` are the three descriptors."""
    codes, parts, full, _empty = ring
    MORE_BYTES: gl.constexpr = sources[2].block_type.nbytes if len(parts) > 1 else 0
    stage = count % codes.shape[0]
    wait_until_free(ring, count)
    mbarrier.expect(full.index(stage), sources[0].block_type.nbytes + sources[1].block_type.nbytes + MORE_BYTES)
    tma.async_copy_global_to_shared(sources[0], [first, step * codes.shape[2]], full.index(stage), codes.index(stage))


@gluon.jit
def load_inputs(ring: gl.tuple, sources: gl.tuple, count: gl.tensor, row: gl.tensor, step: gl.tensor) -> None:
    """Completes the stage that `load_codes` has begun."""
    codes, parts, full, _empty = ring
    stage = count % codes.shape[0]
    for part in gl.static_range(len(parts)):
        at = [row + part * parts[0].shape[1], step * parts[0].shape[2]]
        tma.async_copy_global_to_shared(sources[1 + part], at, full.index(stage), parts[part].index(stage))


@gluon.jit
def multiply(
    ring: gl.tuple,
    count: gl.tensor,  # of the stages that have been consumed
    weight: gl.tuple,  # GroupPointers
    first: gl.tensor,  # of this consumer's rows of the weight
    begin: gl.tensor,  # the range of steps along the inputs
    end: gl.tensor,
    OFFSET: gl.constexpr,  # of this consumer's outputs in a tile
    FORMAT: gl.constexpr,
) -> gl.tuple:
    """A consumer's half of a tile, [outputs, rows] for each part, with only the scales of the groups applied."""
    sums: gl.tuple = [_zeros(inputs) for inputs in ring[1]]
    if weight.x_scales is None:
        sums = (_multiply_dequantized(sums[0], ring, count, weight, first, begin, end, OFFSET, FORMAT),)
    else:
        sums = _multiply_fp8(sums, ring, count, weight, first, begin, end, OFFSET, FORMAT)
    return sums


@gluon.jit
def _zeros(inputs: gl.shared_memory_descriptor) -> gl.tensor:
    ROWS: gl.constexpr = inputs.shape[1]
    return gl.zeros([HALF_N, ROWS], gl.float32, mma_layout(ROWS, inputs.dtype.primitive_bitwidth))


@gluon.jit
def _multiply_fp8(
    sums: gl.tuple,
    ring: gl.tuple,
    count: gl.tensor,
    weight: gl.tuple,
    first: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    OFFSET: gl.constexpr,
    FORMAT: gl.constexpr,
) -> gl.tuple:
    """A sum is kept in units of the next block's scale, so the tensor cores add to it and no second one is needed.

    Unless the tile is so tall that a step outlasts a load, the scales are loaded several steps ahead, spread over the
    threads that share an output.
    """
    codes, parts, full, empty = ring
    STAGES: gl.constexpr = codes.shape[0]
    SCALE_STEPS: gl.constexpr = 1 if parts[0].shape[1] > 128 else _SCALE_STEPS
    LAYOUT: gl.constexpr = mma_layout(_SCALE_STEPS, 8)
    scales = weight.scales + (first + gl.arange(0, HALF_N, gl.SliceLayout(1, LAYOUT))) * FORMAT.groups
    ahead = gl.arange(0, SCALE_STEPS, gl.SliceLayout(0, LAYOUT))[None, :]
    scale = _block_scale(_load_scales(scales, begin, end, FORMAT), FORMAT)
    loaded = _load_scales(scales[:, None], begin + 1 + ahead, end, FORMAT)
    for start in range(begin, end, SCALE_STEPS):
        upcoming = gl.where(start + 1 + ahead < end, _block_scale(loaded, FORMAT), 1.0)
        loaded = _load_scales(scales[:, None], start + SCALE_STEPS + 1 + ahead, end, FORMAT)
        for step in range(start, gl.minimum(start + SCALE_STEPS, end)):
            stage = count % STAGES
            mbarrier.wait(full.index(stage), count // STAGES & 1)
            tile = codes.index(stage).slice(OFFSET, HALF_N)
            pending: gl.tuple = ()
            for part in gl.static_range(len(parts)):
                pending += (
                    hopper.warpgroup_mma(tile, parts[part].index(stage).permute((1, 0)), sums[part], is_async=True),
                )
            following = gl.sum(gl.where(start + ahead == step, upcoming, 0.0), 1)
            ratio, scale = scale / following, following
            products = hopper.warpgroup_mma_wait(0, pending)
            mbarrier.arrive(empty.index(stage))
            if len(parts) == 1:
                products = (products,)
            sums = [_scale_outputs(each, ratio) for each in products]
            count += 1
    return sums


@gluon.jit
def _load_scales(scales: gl.tensor, step: gl.tensor, end: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    return gl.load(scales + gl.minimum(step, end - 1) * FORMAT.block_k // FORMAT.group_size)


@gluon.jit
def _scale_outputs(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def row_range(begin: gl.tensor, inputs: gl.shared_memory_descriptor) -> gl.tensor:
    """A part's rows, spread over the threads, so that what is loaded for them ahead takes few registers."""
    return begin + gl.arange(0, inputs.shape[1], gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def _block_scale(loaded: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    scale = scales_as_float32(loaded, FORMAT)
    return gl.where(gl.abs(scale) < _MIN_SCALE, _MIN_SCALE, scale)


@gluon.jit
def _multiply_dequantized(
    acc: gl.tensor,
    ring: gl.tuple,
    count: gl.tensor,
    weight: gl.tuple,
    first: gl.tensor,  # output
    begin: gl.tensor,
    end: gl.tensor,
    OFFSET: gl.constexpr,
    FORMAT: gl.constexpr,
) -> gl.tensor:
    """Dequantizes into the registers of the MMA's left operand. Scales and zero points are loaded one step ahead."""
    codes, parts, full, empty = ring
    inputs = parts[0]
    STAGES: gl.constexpr = inputs.shape[0]
    WORDS: gl.constexpr = gl.DotOperandLayout(0, mma_layout(inputs.shape[1], 32), k_width=1)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, k_width=2)
    scales = _load_groups(weight.scales, first, begin, FORMAT)
    zeros = None if weight.zeros is None else _load_groups(weight.zeros, first, begin, FORMAT)
    for step in range(begin, end):
        stage, following = count % STAGES, gl.minimum(step + 1, end - 1)
        mbarrier.wait(full.index(stage), count // STAGES & 1)
        words = codes.index(stage).slice(OFFSET, HALF_N).load(WORDS)
        words = words.to(gl.uint32 if FORMAT.bits == 4 else gl.uint16, bitcast=True)
        tile = dequantize_tile(words, scales, zeros, FORMAT, inputs.dtype)
        tile = gl.convert_layout(tile, OPERAND, assert_trivial=True)
        scales = _load_groups(weight.scales, first, following, FORMAT)
        if weight.zeros is not None:
            zeros = _load_groups(weight.zeros, first, following, FORMAT)
        acc = hopper.warpgroup_mma(tile, inputs.index(stage).permute((1, 0)), acc)
        mbarrier.arrive(empty.index(stage))
        count += 1
    return undo_shift(acc, FORMAT)


@gluon.jit
def _load_groups(table: gl.tensor, first: gl.tensor, step: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """A step's scales or zero points, [outputs, tile_scales]. Their layout is inferred from their use."""
    column = step * FORMAT.block_k + gl.arange(0, FORMAT.tile_scales) * (FORMAT.block_k // FORMAT.tile_scales)
    output = first + gl.arange(0, HALF_N)
    return gl.load(table + output[:, None] * FORMAT.groups + column[None, :] // FORMAT.group_size)
