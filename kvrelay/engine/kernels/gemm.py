"""The dense GEMM kernels for Hopper: split-K for small batches, and a fused gate-up GEMM for large ones.

Unlike cuBLAS, both can fuse the MLP's activation, and the split-K GEMM can leave the reduction of its splits to the
next kernel. `linear.py` chooses between them and cuBLAS.
"""

import math
from functools import cache

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.elementwise import activate
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options, prefetch
from kvrelay.engine.quantization import Matrix, scales_of, values_of

# The batch sizes that are compiled; each is a sum of at most three powers of two. Sizes in between work, but a step is
# faster when padded to one of these, because TMA is slow to fill in the missing rows.
TILE_ROWS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
# Gate and up outputs alternate in runs of this many, so that one thread has each pair.
GATE_INTERLEAVE = tl.constexpr(8)
_SHARED_BYTES = 226_000
_MAX_SMS = 132  # on any Hopper GPU
_MAX_SHARING_ROWS = 32  # with more, half of an SM's shared memory holds too few stages
_MIN_WAVE_USE = 0.75  # the share of the SMs' time that whole waves of wide tiles must use
_SUM_BLOCK = tl.constexpr(1024)

GATED_GEMM_MIN_ROWS = 2048  # below this, the last wave of tiles can waste more than the fusion saves
_BLOCK_M, _BLOCK_N, _BLOCK_K = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
_GROUP_M = tl.constexpr(24)  # row tiles that stay in L2 while the weight streams past them


def splitk_gemm(
    x: Matrix, weight: Matrix, bias: Tensor | None, block_n: int, splits: int = 1, activation: Activation | None = None
) -> Tensor:
    """The split-K GEMM for small batches, tiled to read the weight at full memory bandwidth.

    Returns the partial sums [splits, rows, outputs]. A program computes `block_n` outputs of all rows for one split.
    With `activation`, the weight is an interleaved gate and up, and the result has half as many outputs.
    """
    inputs, weights = values_of(x), values_of(weight)
    (rows, width), outputs = inputs.shape, len(weights)
    is_narrowed = _gains_from_narrow_tiles(rows, block_n, weights.itemsize, splits * outputs // block_n)
    block_n //= 1 + is_narrowed
    groups, block_k, options = _tiling(rows, block_n, weights.itemsize, splits * outputs // block_n)
    out: Tensor = inputs.new_empty(splits, rows, outputs // 2 if activation else outputs, dtype=x.dtype)
    row_scales, output_scales = scales_of(x, weight)
    a_tiles, b_tiles, c_tiles = (
        TensorDescriptor.from_tensor(inputs, [size, block_k]) if size else None for size in groups
    )
    _splitk_gemm_kernel[(outputs // block_n, splits)](
        TensorDescriptor.from_tensor(weights, [block_n, block_k]),
        a_tiles,
        b_tiles,
        c_tiles,
        weights,
        row_scales,
        output_scales,
        bias,
        out,
        rows,
        outputs,
        width,
        BLOCK_N=block_n,
        A=groups[0],
        B=groups[1],
        C=groups[2],
        BLOCK_K=block_k,
        LINE=128 // weights.itemsize,
        ACTIVATION=activation,
        PREFETCHES=activation is None or is_narrowed,
        **options,
        **pdl_options(out.device),
    )
    return out


def _gains_from_narrow_tiles(rows: int, block_n: int, value_bytes: int, programs: int) -> bool:
    """Whether a small batch's wide tiles would leave so many SMs idle that tiles of half the width are faster."""
    is_uneven = programs < _MIN_WAVE_USE * _MAX_SMS * math.ceil(programs / _MAX_SMS)
    return is_uneven and rows <= _MAX_SHARING_ROWS and block_n == 128 and value_bytes == 2


@cache
def _tiling(rows: int, block_n: int, value_bytes: int, programs: int) -> tuple[list[int], int, dict[str, int]]:
    """Returns the sizes of three row groups, block_k, and launch options with enough stages to fill shared memory."""
    rows = next(size for size in TILE_ROWS if size >= rows)
    groups = [*(size for size in (256, 128, 64, 32, 16) if rows & size), 0, 0][:3]
    block_bytes = 256 if block_n + rows <= 192 else 128
    # With more programs than SMs, two may share one. In a wide GEMM, each then hides the other's epilogue.
    can_share = rows <= _MAX_SHARING_ROWS if block_n == 64 else 96 <= rows <= 160 and value_bytes == 2
    sharing = 2 if can_share and programs > _MAX_SMS else 1
    stages = min(10, _SHARED_BYTES // sharing // ((block_n + rows) * block_bytes))
    warps = 8 // sharing if block_n * groups[0] >= 128 * 128 else 4
    return groups, block_bytes // value_bytes, {"num_stages": stages, "num_warps": warps}


@triton.jit(do_not_specialize=["rows"])
def _splitk_gemm_kernel(
    weight_tiles: tl.tensor_descriptor,  # TMA reads zeros beyond a tensor's edges
    a_tiles: tl.tensor_descriptor,
    b_tiles: tl.tensor_descriptor,
    c_tiles: tl.tensor_descriptor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_N: tl.constexpr,
    A: tl.constexpr,  # the rows of each group
    B: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LINE: tl.constexpr,  # values in a cache line
    ACTIVATION: tl.constexpr,
    PREFETCHES: tl.constexpr,  # the start of its weights, while the kernel before it ends
    PDL: tl.constexpr,
) -> None:
    """The weight is the left operand of `tl.dot`, because that one has to be 64 rows tall and the batch may not be."""
    output = tl.program_id(0) * BLOCK_N
    begin, end = split_bounds(inputs, BLOCK_K)
    if PDL and PREFETCHES:
        lines = tl.minimum(begin + tl.arange(0, 4) * LINE, inputs - 1)
        prefetch(weight + (output + tl.arange(0, BLOCK_N))[:, None].to(tl.int64) * inputs + lines[None, :])
    pdl_barrier(PDL)

    a = tl.zeros([BLOCK_N, A], tl.float32)
    b, c = tl.zeros([BLOCK_N, B or 1], tl.float32), tl.zeros([BLOCK_N, C or 1], tl.float32)
    for start in range(begin, end, BLOCK_K):
        block = weight_tiles.load([output, start])
        a = tl.dot(block, tl.trans(a_tiles.load([0, start])), a)
        if B:
            b = tl.dot(block, tl.trans(b_tiles.load([A, start])), b)
        if C:
            c = tl.dot(block, tl.trans(c_tiles.load([A + B, start])), c)
    gemm_epilogue(a, tl.program_id(0), 0, row_scales, output_scales, bias, out, rows, outputs, ACTIVATION)
    if B:
        gemm_epilogue(b, tl.program_id(0), A, row_scales, output_scales, bias, out, rows, outputs, ACTIVATION)
    if C:
        gemm_epilogue(c, tl.program_id(0), A + B, row_scales, output_scales, bias, out, rows, outputs, ACTIVATION)


@triton.jit
def split_bounds(inputs: tl.tensor, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The inputs of this program's split, in whole blocks. The last split may be shorter than the others."""
    size = tl.cdiv(inputs, tl.num_programs(1) * BLOCK_K) * BLOCK_K
    return tl.program_id(1) * size, tl.minimum(inputs, (tl.program_id(1) + 1) * size)


@triton.jit
def gemm_epilogue(
    acc: tl.tensor,  # [outputs, rows]
    tile: tl.tensor,  # of the outputs
    first_row: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Applies the FP8 scales, the bias (in the first split only) and the activation, and stores the tile."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    output, row = tile * BLOCK_N + tl.arange(0, BLOCK_N), first_row + tl.arange(0, acc.shape[1])
    if row_scales is not None:
        acc *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    if bias is not None:
        acc += tl.where(tl.program_id(1) == 0, tl.load(bias + output), 0.0)[:, None]
    if ACTIVATION is not None:
        acc = gate_tile(acc, ACTIVATION)
        output, outputs = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2), outputs // 2
    at = tl.multiple_of((tl.program_id(1) * rows + row) * outputs, 16)
    tl.store(out + at[None, :] + output[:, None], acc, row[None, :] < rows)


@triton.jit
def gate_tile(acc: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """act(gate) * up of a tile [interleaved outputs, rows]."""
    OUTPUTS: tl.constexpr = acc.shape[0] // 2
    pairs = tl.reshape(acc, [OUTPUTS // GATE_INTERLEAVE, 2, GATE_INTERLEAVE, acc.shape[1]])
    gate, up = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
    return tl.reshape(activate(gate, ACTIVATION) * up, [OUTPUTS, acc.shape[1]])


def sum_partials(partials: Tensor) -> Tensor:
    """Adds up the partial sums of a split-K GEMM that no norm follows."""
    if len(partials) == 1:
        return partials[0]
    return _sum_partials(partials, partials.new_empty(partials.shape[1:]), accumulates=False)


def add_partials(partials: Tensor, residual: Tensor) -> None:
    """Adds the partial sums to the residual, in place."""
    _sum_partials(partials, residual.view(-1), accumulates=True)


def _sum_partials(partials: Tensor, out: Tensor, accumulates: bool) -> Tensor:
    _sum_partials_kernel[(triton.cdiv(out.numel(), _SUM_BLOCK.value),)](
        partials, out, out.numel(), SPLITS=len(partials), ACCUMULATES=accumulates, **pdl_options(out.device)
    )
    return out


@triton.jit
def _sum_partials_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    SPLITS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    at = tl.program_id(0) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    total = tl.zeros([_SUM_BLOCK], tl.float32)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if ACCUMULATES:
        total += tl.load(out + at, at < size)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * size + at, at < size)
    tl.store(out + at, total, at < size)


def gated_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, programs: int) -> Tensor:
    """The MLP's gate-up GEMM for large batches: a persistent kernel that never writes gate and up to memory.

    Returns act(gate) * up, [rows, outputs / 2], from an interleaved 16-bit weight.
    """
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs // 2)
    _gated_gemm_kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [_BLOCK_M.value, _BLOCK_K.value]),
        TensorDescriptor.from_tensor(weight, [_BLOCK_N.value, _BLOCK_K.value]),
        TensorDescriptor.from_tensor(out, [_BLOCK_M.value, _BLOCK_N.value // 2]),
        bias,
        rows,
        outputs,
        inputs,
        ACTIVATION=activation,
        num_warps=8,
        num_stages=3,
        **pdl_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_gemm_kernel(
    x_tiles: tl.tensor_descriptor,  # TMA reads zeros beyond a tensor's edges, and writes nothing there
    weight_tiles: tl.tensor_descriptor,
    out_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The two loops are flattened into one, so that a tile's first loads overlap the previous tile's epilogue."""
    tiles_m, tiles_n = tl.cdiv(rows, _BLOCK_M), tl.cdiv(outputs, _BLOCK_N)
    pdl_barrier(PDL)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        row, output = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, _GROUP_M)
        row, output = row * _BLOCK_M, output * _BLOCK_N
        acc = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
        for start in range(0, inputs, _BLOCK_K):
            acc = tl.dot(x_tiles.load([row, start]), tl.trans(weight_tiles.load([output, start])), acc)
        if bias is not None:
            columns = output + tl.arange(0, _BLOCK_N)
            acc += tl.load(bias + columns, columns < outputs, 0.0)[None, :]
        pairs = tl.reshape(acc, [_BLOCK_M, _BLOCK_N // GATE_INTERLEAVE // 2, 2, GATE_INTERLEAVE])
        gate, up = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        gated = tl.reshape(activate(gate, ACTIVATION) * up, [_BLOCK_M, _BLOCK_N // 2])
        out_tiles.store([row, output // 2], gated.to(out_tiles.dtype))
