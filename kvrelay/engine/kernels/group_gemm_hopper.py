"""The warp-specialized GEMM of a group-quantized weight, for Hopper.

Triton runs a program's warps in lockstep, so the tensor cores idle while weights are dequantized or scales applied.
This kernel is in Gluon, Triton's lower-level language. A producer warp loads tiles by TMA into a ring of stages in
shared memory. Two consumer warpgroups each compute half of a tile's outputs at their own pace, so one multiplies while
the other dequantizes. Programs are persistent. Gluon has no interpreter, so only a GPU can run this file.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.gemm import TILE_ROWS, gate_tile
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.group_tiles import (
    dequantize_tile,
    group_pointers,
    scales_as_float32,
    tile_format,
    undo_shift,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_wait
from kvrelay.engine.kernels.warp_specialization import allocate_barriers, mma_layout
from kvrelay.engine.quantization import FP8, Fp8Tensor, Matrix, values_of

HALF_N = gl.constexpr(64)  # a consumer's outputs, which is the height of a `wgmma`
BLOCK_N = gl.constexpr(128)
_GROUP_ROWS = gl.constexpr(2048)  # rows that stay in L2 while the weight streams past them
_SHARED_BYTES, _MAX_STAGES = 208_000, 8  # for the stages; the epilogue needs the rest
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)  # of a thread
REGISTERS = 168  # at launch: the mean of the three warpgroups
_MIN_SCALE = gl.constexpr(2.0**-64)  # of a block in FP8, so that it can be divided by

# With 16-bit activations. For fewer rows `group_gemm` is as fast, and for more it pays to dequantize for cuBLAS.
_MIN_ROWS, _MAX_ROWS = 33, 4095
_MAX_X_TILE = 128 * 128  # 16-bit activations in a stage, so that five stages fit
_TALL_TILE_COST = 1.7  # the time for a tile of 256 rows, over that for one of 128


class HopperTiling(NamedTuple):
    block_m: int  # rows
    block_k: int  # inputs
    stages: int
    splits: int  # of the inputs


def fits_pipeline(weight: GroupTensor, outputs: int) -> bool:
    """Whether the GPU is a Hopper, and whole tiles cover a matrix with this many of the weight's outputs."""
    device = weight.values.device
    is_hopper = device.type != "cpu" and compute_capability_major(device) == HOPPER
    return is_hopper and weight.dtype.itemsize == 2 and outputs % BLOCK_N.value == 0 and weight.shape[1] % 64 == 0


def hopper_tiling(weight: GroupTensor, rows: int, max_splits: int = 1) -> HopperTiling | None:
    """The tiling for a batch, or None if this kernel does not suit the GPU, the weight or the batch."""
    outputs, device = weight.shape[0], weight.values.device
    if not (fits_pipeline(weight, outputs) and (takes_fp8(weight) or _MIN_ROWS <= rows <= _MAX_ROWS)):
        return None
    tiles_n, sms = outputs // BLOCK_N.value, sm_count(device)
    if rows <= TILE_ROWS[-1]:
        block_m, splits = max(16, triton.next_power_of_2(rows)), min(max_splits, sms // tiles_n)
    else:
        short_waves, tall_waves = (triton.cdiv(triton.cdiv(rows, size) * tiles_n, sms) for size in (128, 256))
        block_m, splits = 128 if short_waves < tall_waves * _TALL_TILE_COST else 256, 1
    return pipeline_tiling(weight, block_m, splits)


def pipeline_tiling(weight: GroupTensor, block_m: int, splits: int = 1) -> HopperTiling:
    """The longest steps and the most stages for tiles of this many rows."""
    inputs, is_fp8 = weight.shape[1], takes_fp8(weight)
    block_k = math.gcd(128, inputs, weight.group_size if is_fp8 else _MAX_X_TILE // block_m)
    stage_bytes = block_k * (block_m * (1 if is_fp8 else 2) + BLOCK_N.value * weight.bits // 8)
    stages = min(_MAX_STAGES, _SHARED_BYTES // stage_bytes)
    return HopperTiling(block_m, block_k, stages, splits=max(1, min(splits, inputs // block_k)))


def hopper_group_gemm(
    x: Matrix, weight: GroupTensor, bias: Tensor | None, tiling: HopperTiling, activation: Activation | None = None
) -> Tensor:
    """Takes and returns what `group_gemm` does."""
    inputs, outputs = values_of(x), weight.shape[0]
    out = inputs.new_empty(tiling.splits, len(inputs), outputs // 2 if activation else outputs, dtype=x.dtype)
    tiles = triton.cdiv(len(inputs), tiling.block_m) * (outputs // BLOCK_N.value) * tiling.splits
    _hopper_group_gemm_kernel[(min(tiles, sm_count(out.device)),)](
        *tile_descriptors(weight, x, tiling),
        group_pointers(weight, x),
        bias,
        out,
        len(inputs),
        outputs,
        tiling.splits,
        tiles,
        FORMAT=tile_format(weight, tiling.block_k),
        STAGES=tiling.stages,
        ACTIVATION=activation,
        num_warps=4,
        maxnreg=REGISTERS,
        launch_pdl=True,
    )
    return out


def tile_descriptors(weight: GroupTensor, x: Matrix, tiling: HopperTiling) -> tuple[Any, Any]:
    """The TMA descriptors of a stage's codes and of its inputs."""
    codes = weight.values.view(FP8 if isinstance(x, Fp8Tensor) else torch.int32 if weight.bits == 4 else torch.int16)
    return (
        _descriptor(codes, BLOCK_N.value, tiling.block_k * weight.bits // 8 // codes.itemsize),
        _descriptor(values_of(x), tiling.block_m, tiling.block_k),
    )


def _descriptor(matrix: Tensor, rows: int, columns: int) -> Any:
    layout = gl.NVMMASharedLayout(min(128, columns * matrix.itemsize), 8 * matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


@gluon.jit(do_not_specialize=["rows", "splits", "tiles"])
def _hopper_group_gemm_kernel(
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,  # TMA reads zeros beyond the last row
    weight: gl.tuple,  # GroupPointers
    bias: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    outputs: gl.tensor,
    splits: gl.tensor,
    tiles: gl.tensor,  # counting each split
    FORMAT: gl.constexpr,
    STAGES: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    ring = allocate_ring(code_tiles, x_tiles, STAGES)
    sizes = rows, outputs, splits, tiles
    gl.warp_specialize(
        [
            (_consume, (ring, sizes, weight, bias, out, 0, FORMAT, ACTIVATION)),
            (_consume, (ring, sizes, weight, bias, out, HALF_N, FORMAT, ACTIVATION)),
            (_produce, (ring, sizes, code_tiles, x_tiles, FORMAT)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def allocate_ring(code_tiles: tma.tensor_descriptor, x_tiles: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.tuple:
    """The stages of codes and of inputs, and their barriers."""
    full, empty = allocate_barriers(STAGES)
    hopper.fence_async_shared()
    return _allocate_stages(code_tiles, STAGES), _allocate_stages(x_tiles, STAGES), full, empty


@gluon.jit
def _allocate_stages(tiles: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, [STAGES, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout)


@gluon.jit
def _locate(tile: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr, FORMAT: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A tile's first row, its first output, its split, and the range of that split's steps along the inputs."""
    GROUP_M: gl.constexpr = _GROUP_ROWS // BLOCK_M
    STEPS: gl.constexpr = FORMAT.columns // FORMAT.block_k
    rows, outputs, splits, _tiles = sizes
    split, group_tiles = tile % splits, GROUP_M * (outputs // BLOCK_N)
    first_m, within = tile // splits // group_tiles * GROUP_M, tile // splits % group_tiles
    height = gl.minimum(gl.cdiv(rows, BLOCK_M) - first_m, GROUP_M)
    row, output = (first_m + within % height) * BLOCK_M, within // height * BLOCK_N
    return row, output, split, split * STEPS // splits, (split + 1) * STEPS // splits


@gluon.jit
def _produce(
    ring: gl.tuple,
    sizes: gl.tuple,
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    FORMAT: gl.constexpr,
) -> None:
    """Fills the stages in turn. The first codes are loaded while the previous kernel still runs."""
    codes, inputs, full, empty = ring
    STAGES: gl.constexpr = inputs.shape[0]
    BYTES: gl.constexpr = code_tiles.block_type.nbytes + x_tiles.block_type.nbytes
    _row, first_output, _split, first_step, last_step = _locate(gl.program_id(0), sizes, inputs.shape[1], FORMAT)
    early = gl.minimum(STAGES, last_step - first_step)
    for slot in range(early):
        mbarrier.expect(full.index(slot), BYTES)
        first_at = [first_output, (first_step + slot) * codes.shape[2]]
        tma.async_copy_global_to_shared(code_tiles, first_at, full.index(slot), codes.index(slot))
    pdl_barrier(True)
    count = 0
    for tile in range(gl.program_id(0), sizes[3], gl.num_programs(0)):
        row, output, _split, begin, end = _locate(tile, sizes, inputs.shape[1], FORMAT)
        for step in range(begin, end):
            stage = count % STAGES
            is_full = full.index(stage)
            if count >= early:
                mbarrier.wait(empty.index(stage), count // STAGES & 1 ^ 1)
                mbarrier.expect(is_full, BYTES)
                at = [output, step * codes.shape[2]]
                tma.async_copy_global_to_shared(code_tiles, at, is_full, codes.index(stage))
            tma.async_copy_global_to_shared(x_tiles, [row, step * inputs.shape[2]], is_full, inputs.index(stage))
            count += 1


@gluon.jit
def _consume(
    ring: gl.tuple,
    sizes: gl.tuple,
    weight: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    OFFSET: gl.constexpr,  # of this consumer's outputs in a tile
    FORMAT: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = ring[1].shape[1]
    MMA: gl.constexpr = mma_layout(BLOCK_M, ring[1].dtype.primitive_bitwidth)
    rows, outputs, _splits, tiles = sizes
    count = 0  # of the stages that have been consumed
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_row, first, split, begin, end = _locate(tile, sizes, BLOCK_M, FORMAT)
        first += OFFSET
        output = first + gl.arange(0, HALF_N, gl.SliceLayout(1, MMA))
        acc = gl.zeros([HALF_N, BLOCK_M], gl.float32, MMA)
        if weight.x_scales is None:
            acc = multiply_dequantized(acc, ring, count, weight, first, begin, end, OFFSET, FORMAT)
        else:
            acc = multiply_fp8(acc, ring, count, weight.scales + output * FORMAT.groups, begin, end, OFFSET, FORMAT)
        count += end - begin
        pdl_wait(True)
        if weight.x_scales is not None:
            row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA))
            acc *= gl.load(weight.x_scales + row, row < rows, 0.0)[None, :]
        if weight.row_scales is not None:
            acc *= gl.load(weight.row_scales + output)[:, None]
        if bias is not None:
            acc += gl.where(split == 0, gl.load(bias + output), 0.0)[:, None]
        width = outputs
        if ACTIVATION is not None:
            acc, first, width = gate_tile(acc, ACTIVATION), first // 2, outputs // 2
        at = out + (split * rows + first_row).to(gl.int64) * width + first
        _store_transposed(at, acc.to(out.dtype.element_ty), width, rows - first_row)


@gluon.jit
def multiply_fp8(
    acc: gl.tensor,
    ring: gl.tuple,
    count: gl.tensor,
    scales: gl.tensor,  # points to each output's first scale
    begin: gl.tensor,
    end: gl.tensor,
    OFFSET: gl.constexpr,
    FORMAT: gl.constexpr,
) -> gl.tensor:
    """The sum is kept in units of the next block's scale, so the tensor cores add to it and no second one is needed."""
    codes, inputs, full, empty = ring
    STAGES: gl.constexpr = inputs.shape[0]
    scale = _block_scale(gl.load(scales + begin * FORMAT.block_k // FORMAT.group_size), FORMAT)
    for step in range(begin, end):
        stage = count % STAGES
        loaded = gl.load(scales + gl.minimum(step + 1, end - 1) * FORMAT.block_k // FORMAT.group_size)
        mbarrier.wait(full.index(stage), count // STAGES & 1)
        tile = codes.index(stage).slice(OFFSET, HALF_N)
        pending = hopper.warpgroup_mma(tile, inputs.index(stage).permute((1, 0)), acc, is_async=True)
        following = gl.where(step + 1 < end, _block_scale(loaded, FORMAT), 1.0)
        ratio, scale = scale / following, following
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        mbarrier.arrive(empty.index(stage))
        acc *= ratio[:, None]
        count += 1
    return acc


@gluon.jit
def _block_scale(loaded: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    scale = scales_as_float32(loaded, FORMAT)
    return gl.where(gl.abs(scale) < _MIN_SCALE, _MIN_SCALE, scale)


@gluon.jit
def multiply_dequantized(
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
    codes, inputs, full, empty = ring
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


@gluon.jit
def _store_transposed(out: gl.tensor, tile: gl.tensor, width: gl.tensor, rows: gl.tensor) -> None:
    """Stores the first `rows` of a tile [outputs, rows]. It is transposed in shared memory, a large one by halves."""
    N: gl.constexpr = tile.shape[0]
    M: gl.constexpr = tile.shape[1]
    if N * M > 64 * 128:
        upper, lower = gl.split(gl.permute(gl.reshape(tile, [N, 2, M // 2]), (0, 2, 1)))
        _store_transposed(out, upper, width, rows)
        _store_transposed(out + M // 2 * width, lower, width, rows - M // 2)
    else:
        VECTOR: gl.constexpr = min(8, N * M // 128)
        LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [N // VECTOR, 32 * VECTOR // N], [1, 4], [0, 1])
        output, row = gl.arange(0, N, gl.SliceLayout(1, LAYOUT)), gl.arange(0, M, gl.SliceLayout(0, LAYOUT))
        at = gl.multiple_of(out, 16) + gl.multiple_of(row * width, 16)[None, :] + output[:, None]
        gl.store(at, gl.convert_layout(tile, LAYOUT), row[None, :] < rows)
