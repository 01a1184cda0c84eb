"""The dense GEMM of a group-quantized weight, the tile sizes of all such GEMMs, and a kernel that only dequantizes.

Activations stay in 16 bits, except that from Hopper on they are quantized to FP8 for FP8 weights. `linear.py` chooses
between this GEMM, the warp-specialized one for Hopper (`group_gemm_hopper.py`), and dequantizing for cuBLAS.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.group_tensor import PACKED_RUN, GroupTensor, suits_fp8_cores
from kvrelay.engine.kernels.gemm import gemm_epilogue
from kvrelay.engine.kernels.group_tiles import (
    group_matmul,
    group_pointers,
    load_weights,
    prefetch_scales,
    tile_format,
    undo_shift,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.quantization import Matrix, values_of
from kvrelay.protocol.errors import StartupError


class TileLimits(NamedTuple):
    """The largest tile. It shrinks until it divides the weight, fits the card and gives most SMs work."""

    block_m: int  # rows
    block_n: int  # outputs
    block_k: int  # inputs
    programs_per_sm: int


# By the kind of activations, and the most rows of a batch. The last entry of a kind also takes all larger batches.
# `benchmarks/group_gemm.py` measures the alternatives.
TILE_LIMITS = {
    "16-bit": {
        16: TileLimits(16, 64, 256, 4),
        32: TileLimits(32, 128, 256, 2),
        64: TileLimits(64, 128, 128, 2),
        128: TileLimits(128, 256, 128, 1),
        256: TileLimits(128, 256, 128, 1),
    },
    "fp8": {
        16: TileLimits(16, 64, 128, 4),
        32: TileLimits(32, 64, 128, 4),
        64: TileLimits(64, 64, 128, 2),
        128: TileLimits(128, 128, 128, 1),
        256: TileLimits(128, 128, 128, 1),
        2048: TileLimits(128, 128, 128, 1),
    },
    "float32": {16: TileLimits(16, 64, 64, 2), 32: TileLimits(32, 64, 64, 2)},
}
_MAX_ROWS = 768  # beyond this, dequantizing the weight for cuBLAS is estimated to be faster
NO_GROUP = {"group": None, "FORMAT": None}  # `group_arguments` of any other weight

_MIN_GROUP = 16
_MAX_STAGES = 6
_REGISTERS = 65536  # of an SM
_SHARED_BYTES, _SMALLEST_SHARED_BYTES = 216_000, 84_000  # for the pipeline's stages: on Hopper, and on any other card
_GROUP_M = tl.constexpr(16)  # row tiles that stay in L2 while the weight streams past them


class GroupTiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    splits: int  # of the inputs
    registers: int  # the most that a thread may have, so that the programs fit on an SM together


def check_group_weight(weight: GroupTensor) -> None:
    if weight.shape[1] % PACKED_RUN or weight.group_size % _MIN_GROUP:
        raise StartupError(
            f"on a GPU, a rank's part of a quantized weight needs a multiple of {PACKED_RUN} inputs in groups of a "
            f"multiple of {_MIN_GROUP}, not {weight.shape[1]} in groups of {weight.group_size}"
        )


def takes_fp8(weight: GroupTensor) -> bool:
    """Whether activations are quantized for this weight, so that it is multiplied on the FP8 tensor cores."""
    capability = compute_capability_major(weight.values.device)
    return suits_fp8_cores(weight.code_type, weight.group_size, weight.dtype, capability)


def suits_group_gemm(weight: GroupTensor, rows: int) -> bool:
    return rows <= _MAX_ROWS or takes_fp8(weight)


def group_tiling(
    weight: GroupTensor, rows: int, max_n: int, max_splits: int = 1, shared_bytes: int = _SHARED_BYTES
) -> GroupTiling:
    """The tiling for a batch. `max_n` is a power of two that divides the outputs."""
    kind = "fp8" if takes_fp8(weight) else "float32" if weight.dtype == torch.float32 else "16-bit"
    table, device = TILE_LIMITS[kind], weight.values.device
    most_rows = next((size for size in table if size >= rows), max(table))
    limits, (outputs, inputs) = table[most_rows], weight.shape
    is_hopper = compute_capability_major(device) == HOPPER
    block_n = math.gcd(limits.block_n, max_n, 256 if is_hopper else max(64, limits.block_m))
    block_k = math.gcd(limits.block_k, inputs, 1024 // weight.bits, weight.group_size if kind == "fp8" else 0)
    if not is_hopper and kind != "fp8":
        block_k = math.gcd(block_k, 8192 // limits.block_m)
    return _fill_card(
        limits._replace(block_n=block_n, block_k=block_k),
        area=outputs * (most_rows // limits.block_m),
        max_splits=min(max_splits, inputs // block_k),
        x_bytes=1 if kind == "fp8" else weight.dtype.itemsize,
        weight_bytes=sum(each.nbytes for each in weight.tensors()) / (outputs * inputs),
        sms=sm_count(device),
        shared_bytes=shared_bytes if is_hopper else _SMALLEST_SHARED_BYTES,
        is_hopper=is_hopper,
    )


@cache
def _fill_card(
    limits: TileLimits,
    area: int,
    max_splits: int,
    x_bytes: int,
    weight_bytes: float,
    sms: int,
    shared_bytes: int,
    is_hopper: bool,
) -> GroupTiling:
    """Narrows the tile and splits the inputs until the SMs have work. `area` is the outputs times the row tiles."""
    block_m, block_n, block_k, per_sm = limits
    while block_n > 64 and area // block_n * max_splits < 0.7 * sms:
        block_n //= 2
    splits = max(1, min(max_splits, per_sm * sms // (area // block_n)))
    sharing = min(per_sm, triton.cdiv(area // block_n * splits, sms))
    buffers = max(2, int(shared_bytes / sharing / (block_k * (block_m * x_bytes + block_n * weight_bytes))))
    stages = min(_MAX_STAGES, buffers if is_hopper else buffers + 1)  # only `wgmma` needs a buffer for every stage
    warps = 8 if block_n > 64 and is_hopper else 4
    return GroupTiling(block_m, block_n, block_k, stages, warps, splits, min(255, _REGISTERS // (32 * warps * sharing)))


def group_arguments(weight: GroupTensor, x: Matrix, block_n: int, block_k: int) -> dict[str, Any]:
    """The arguments `group` and `FORMAT` of a kernel that calls `group_matmul`."""
    has_wgmma = compute_capability_major(weight.values.device) == HOPPER and block_n >= 64
    return {"group": group_pointers(weight, x), "FORMAT": tile_format(weight, block_k, has_wgmma)}


def group_gemm(
    x: Matrix, weight: GroupTensor, bias: Tensor | None, tiling: GroupTiling, activation: Activation | None = None
) -> Tensor:
    """`splitk_gemm` for a group-quantized weight and any number of rows. `x` is in FP8 if `takes_fp8`."""
    inputs, outputs = values_of(x), weight.shape[0]
    out = inputs.new_empty(tiling.splits, len(inputs), outputs // 2 if activation else outputs, dtype=x.dtype)
    _group_gemm_kernel[(triton.cdiv(len(inputs), tiling.block_m) * (outputs // tiling.block_n), tiling.splits)](
        inputs,
        bias,
        out,
        len(inputs),
        OUTPUTS=outputs,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        ACTIVATION=activation,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        **group_arguments(weight, x, tiling.block_n, tiling.block_k),
        **pdl_options(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _group_gemm_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    group: tl.tuple,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = OUTPUTS // BLOCK_N
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile_m, tile_n = tl.swizzle2d(tile // TILES_N, tile % TILES_N, tl.cdiv(rows, BLOCK_M), TILES_N, _GROUP_M)
    if PDL and tile_m == 0:
        prefetch_scales(group, tile_n * BLOCK_N, split, splits, FORMAT, BLOCK_N)
    pdl_barrier(PDL)
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = group_matmul(group, tile_n * BLOCK_N, x, row, row < rows, split, splits, FORMAT, BLOCK_N)
    gemm_epilogue(acc, tile_n, tile_m.to(tl.int64) * BLOCK_M, None, None, bias, out, rows, OUTPUTS, ACTIVATION)


def dequantize(weight: GroupTensor) -> Tensor:
    """The whole matrix, with the values that `group_gemm` multiplies."""
    (rows, columns), block_n = weight.shape, 32
    out, block_k = weight.values.new_empty(rows, columns, dtype=weight.dtype), math.gcd(columns, 256)
    _dequantize_kernel[(columns // block_k, triton.cdiv(rows, block_n))](
        group_pointers(weight), out, rows, FORMAT=tile_format(weight, block_k), BLOCK_N=block_n
    )
    return out


@triton.jit
def _dequantize_kernel(
    group: tl.tuple, out: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    step, first = tl.program_id(0), tl.program_id(1) * BLOCK_N
    row = tl.minimum(tl.arange(0, BLOCK_N), rows - 1 - first)  # past the end, the last row is written again
    weights = undo_shift(load_weights(group, first, row, step, FORMAT, out.dtype.element_ty), FORMAT)
    if group.row_scales is not None:
        weights *= tl.load(group.row_scales + first + row)[:, None]
    out += first.to(tl.int64) * FORMAT.columns + step * FORMAT.block_k
    tl.store(out + row[:, None] * FORMAT.columns + tl.arange(0, FORMAT.block_k)[None, :], weights)
