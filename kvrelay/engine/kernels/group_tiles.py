"""Tiles of a group-quantized weight: dequantizing them in registers, and the loop that multiplies them with a batch.

No code is converted from an integer to a float. Its bits are masked into the low end of a 16-bit float, where subnormal
numbers make that float proportional to the code. Two such floats share a 32-bit word, here called a pair, and two
packed multiply-adds apply the zero point and the scale to both.

Triton builds a tile in the registers of the MMA's left operand only if it is computed from loads and constants alone. A
value that depends on an index, such as a variable shift, would send every weight through shared memory once more.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.pdl import prefetch
from kvrelay.engine.quantization import FP8, Fp8Tensor, Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_SIGNS = tl.constexpr(0x80008000)  # of a pair; as a pair, it is two negative zeros, whose addition changes nothing
# MXFP4 in bfloat16 takes one multiplication, if its scales take 2 ** 64 of the codes' factor of 2 ** 126 and the result
# takes the rest. That is exact for scales from 2 ** -63 to 2 ** 63.
_MXFP4_SHIFT = 62


class TileFormat(NamedTuple):
    """What a kernel knows of a `GroupTensor` and its tiles at compile time."""

    code_type: str
    bits: int
    columns: int
    group_size: int
    groups: int
    has_e4m3_scales: bool
    block_k: int  # columns of a tile
    tile_scales: int  # scales that a row of a tile needs, each for an equal part of it
    has_whole_groups: bool  # each of these parts is a group
    adjacent_pairs: int  # see `_reorder`
    shift: int  # `dequantize_tile` gives the weights divided by 2 ** shift


class GroupPointers(NamedTuple):
    """The tensors of a `GroupTensor` as one kernel argument, with the scales of the activations if those are in FP8."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None
    x_scales: Tensor | None


def tile_format(weight: GroupTensor, block_k: int, has_wgmma: bool = True) -> TileFormat:
    part = math.gcd(block_k, weight.group_size)
    has_whole_groups = part == weight.group_size
    has_byte_tables = weight.zeros is not None or weight.scales.itemsize == 1
    loads_bytes = has_byte_tables and not (has_whole_groups and block_k // part >= 4)
    is_mxfp4 = weight.code_type == "fp4" and weight.scales.dtype == torch.uint8
    return TileFormat(
        code_type=weight.code_type,
        bits=weight.bits,
        columns=weight.shape[1],
        group_size=weight.group_size,
        groups=weight.scales.shape[1],
        has_e4m3_scales=weight.scales.dtype == FP8,
        block_k=block_k,
        tile_scales=block_k // part,
        has_whole_groups=has_whole_groups,
        adjacent_pairs=1 if has_wgmma or weight.bits == 8 else 4 if loads_bytes and part >= 32 else 2,
        shift=_MXFP4_SHIFT if is_mxfp4 and weight.dtype == torch.bfloat16 else 0,
    )


def group_pointers(weight: GroupTensor, x: Matrix | None = None) -> GroupPointers:
    """E4M3 scales are passed as bytes, because Triton has no such type before compute capability 8.9."""
    scales = weight.scales.view(torch.uint8) if weight.scales.dtype == FP8 else weight.scales
    x_scales = x.scales if isinstance(x, Fp8Tensor) else None
    return GroupPointers(weight.values, scales, weight.zeros, weight.row_scales, x_scales)


@triton.jit
def group_matmul(
    weight: tl.tuple,  # GroupPointers
    first: tl.tensor,  # the tile's first output
    x: tl.tensor,
    row: tl.tensor,  # [rows] of `x`
    is_real: tl.tensor,  # [rows]; the others count as zeros
    split: tl.tensor,
    splits: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """weight @ x.T over one split of the columns, with all scales applied: float32 [BLOCK_N, rows]."""
    BLOCK_K: tl.constexpr = FORMAT.block_k
    STEPS: tl.constexpr = FORMAT.columns // BLOCK_K
    x += row[:, None].to(tl.int64) * FORMAT.columns + tl.arange(0, BLOCK_K)[None, :]
    output = tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_N, row.shape[0]], tl.float32)
    begin, end = split * STEPS // splits, (split + 1) * STEPS // splits
    tl.assume(begin < end)  # if the loop could be skipped, ptxas would wait for each `wgmma` before it starts the next
    for step in range(begin, end):
        inputs = tl.load(x + step * BLOCK_K, is_real[:, None], 0.0)
        if weight.x_scales is not None:  # FP8 tensor cores; a tile lies within one group
            codes = _load_codes(weight.codes, first, output, step, FORMAT, tl.float8e4nv)
            scales = scales_as_float32(_load_groups(weight.scales, first, output, step, FORMAT), FORMAT)
            acc += tl.dot(codes, tl.trans(inputs)) * scales
        else:
            weights = load_weights(weight, first, output, step, FORMAT, inputs.dtype)
            acc = tl.dot(weights, tl.trans(_reorder(inputs, FORMAT)), acc, input_precision="ieee")
    acc = undo_shift(acc, FORMAT)
    if weight.row_scales is not None:
        acc *= tl.load(weight.row_scales + first + output)[:, None]
    if weight.x_scales is not None:
        acc *= tl.load(weight.x_scales + row, is_real, 0.0)[None, :]
    return acc


@triton.jit
def prefetch_scales(
    weight: tl.tuple, first: tl.tensor, split: tl.tensor, splits: tl.tensor, FORMAT: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Prefetches a split's first scales and zero points into L2. Codes would only slow the previous kernel down."""
    prefetch_groups(weight, first + tl.arange(0, BLOCK_N), split * FORMAT.groups // splits, FORMAT)


@triton.jit
def prefetch_groups(weight: tl.tuple, rows: tl.tensor, group: tl.tensor, FORMAT: tl.constexpr) -> None:
    """The same for any rows, from this group on. Gluon kernels call this, as their ranges need a layout."""
    groups = rows.to(tl.int64) * FORMAT.groups + group
    prefetch(weight.scales + groups)
    if weight.zeros is not None:
        prefetch(weight.zeros + groups)


@triton.jit
def load_weights(
    weight: tl.tuple, first: tl.tensor, row: tl.tensor, step: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The dequantized rows `first + row` of the `step`th block of columns, before `undo_shift` and the row scales."""
    scales = _load_groups(weight.scales, first, row, step, FORMAT)
    codes = _load_codes(weight.codes, first, row, step, FORMAT, tl.uint32 if FORMAT.bits == 4 else tl.uint16)
    zeros = None if weight.zeros is None else _load_groups(weight.zeros, first, row, step, FORMAT)
    return dequantize_tile(codes, scales, zeros, FORMAT, DTYPE)


@triton.jit
def undo_shift(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The true values of what `dequantize_tile` gave, or of its products."""
    if FORMAT.shift:
        values = values.to(tl.float32) * 2.0**FORMAT.shift
    return values


@triton.jit
def dequantize_tile(
    codes: tl.tensor,  # eight codes of 4 bits in each uint32, or two of 8 bits in each uint16
    scales: tl.tensor,  # [rows, tile_scales], as they are stored
    zeros: tl.tensor,  # likewise, or None
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Gluon kernels call this too, so it creates no tensor from nothing: that would need a layout."""
    if FORMAT.shift:
        weights = _dequantize_mxfp4(codes, scales, FORMAT)
    else:
        weights = _dequantize_any(codes, scales, zeros, FORMAT, DTYPE)
    return weights


@triton.jit
def _dequantize_mxfp4(codes: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In bfloat16. An integer product copies a nibble to two places: one for its sign, and one for its other bits."""
    high = codes >> 8
    first, second = (codes & 0x000F000F) * 0x1040, (codes & 0x00F000F0) * 0x104
    third, fourth = (high & 0x000F000F) * 0x1040, (high & 0x00F000F0) * 0x104
    pairs = _in_column_order(first, second, third, fourth, FORMAT) & 0x81C081C0
    scales = (scales.to(tl.uint32) + (126 - FORMAT.shift)) * 0x00800080
    return _unpair(_multiply_pairs(pairs, _repeat_columns(scales, FORMAT.block_k // 2), tl.bfloat16), tl.bfloat16)


@triton.jit
def _dequantize_any(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Codes are decoded exactly, but for a power of two that goes into the scales. Those are then rounded to DTYPE."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    BIAS: tl.constexpr = HALF.exponent_bias
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    scales = scales_as_float32(scales, FORMAT)
    if FORMAT.code_type == "fp8":
        pairs = _byte_pairs(codes)
        pairs = (pairs << 8 & _SIGNS) | (pairs & 0x007F007F) << (MANTISSA - 3)
        scales *= 2.0 ** (BIAS - 7)
    elif FORMAT.code_type == "fp4":  # the power of two stays out of these scales, which it could make overflow
        pairs = _in_column_order(codes << 12, codes << 8, codes << 4, codes, FORMAT)
        pairs = (pairs & _SIGNS) | (pairs & 0x70007000) >> (13 - MANTISSA)
        pairs = _multiply_pairs(pairs, _full_like(pairs, _powers_of_two(BIAS - 1, HALF)), HALF)
    else:
        pairs = _decode_integers(codes, zeros, FORMAT, HALF)
        scales *= 2.0 ** (MANTISSA - 1)
    if tl.float32 == DTYPE:
        weights = _widen(pairs, HALF) * _repeat_columns(scales, FORMAT.block_k)
    else:
        scales = scales.to(HALF).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x00010001
        weights = _unpair(_multiply_pairs(pairs, _repeat_columns(scales, FORMAT.block_k // 2), HALF), HALF)
    return weights


@triton.jit
def _decode_integers(codes: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Pairs of (code - zero point) / 2 ** (MANTISSA - 1).

    As a float, an integer's bits are the integer times 2 ** (1 - BIAS - MANTISSA), and 2 ** BIAS is the largest power
    of two that can multiply them.
    """
    BIAS: tl.constexpr = HALF.exponent_bias
    UNIT: tl.constexpr = _powers_of_two(BIAS, HALF)
    if FORMAT.bits == 8:
        pairs = _byte_pairs(codes)
        units = _full_like(pairs, UNIT)
    else:
        high = codes >> 8
        pairs = _in_column_order(codes & 0x000F000F, codes & 0x00F000F0, high & 0x000F000F, high & 0x00F000F0, FORMAT)
        even = _full_like(codes, UNIT)
        odd = _full_like(codes, _powers_of_two(BIAS - 4, HALF))  # which saves shifting the odd nibbles
        units = _in_column_order(even, odd, even, odd, FORMAT)
    if zeros is None:  # the zero point is 2 ** (bits - 1)
        offsets = _full_like(pairs, _SIGNS | _powers_of_two(FORMAT.bits - HALF.fp_mantissa_width, HALF))
    else:
        zeros = zeros.to(tl.uint32) * 0x00010001
        offsets = _repeat_columns(_multiply_pairs(zeros, _full_like(zeros, _SIGNS | UNIT), HALF), FORMAT.block_k // 2)
    return _fma_pairs(pairs, units, offsets, HALF)


@triton.jit
def _load_block(
    table: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """The `step`th BLOCK of bytes from rows that are WIDTH bytes long, read as TYPE."""
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    table = table.to(tl.pointer_type(TYPE)) + first.to(tl.int64) * (WIDTH // SIZE)
    return tl.load(
        table + row[:, None] * (WIDTH // SIZE) + tl.arange(0, BLOCK // SIZE)[None, :] + step * (BLOCK // SIZE)
    )


@triton.jit
def _load_codes(
    values: tl.tensor, first: tl.tensor, row: tl.tensor, step: tl.tensor, FORMAT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    ROW_BYTES: tl.constexpr = FORMAT.columns * FORMAT.bits // 8
    return _load_block(values, first, row, step, ROW_BYTES, FORMAT.block_k * FORMAT.bits // 8, TYPE)


@triton.jit
def _byte_pairs(codes: tl.tensor) -> tl.tensor:
    """Codes of 8 bits, each in the low byte of its half of a pair."""
    both = codes.to(tl.uint32)
    return (both | both << 8) & 0x00FF00FF


@triton.jit
def scales_as_float32(loaded: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.has_e4m3_scales:
        bits = loaded.to(tl.uint32)
        loaded = (bits << 24 & 0x80000000 | bits << 20 & 0x07F00000).to(tl.float32, bitcast=True) * 2.0**120
    elif loaded.dtype == tl.uint8:  # E8M0
        loaded = (loaded.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    return loaded.to(tl.float32)


@triton.jit
def _load_groups(
    table: tl.tensor, first: tl.tensor, row: tl.tensor, step: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """A tile's scales or zero points, [rows, tile_scales]. Only loads of whole words can be pipelined."""
    COUNT: tl.constexpr = FORMAT.tile_scales
    PART: tl.constexpr = FORMAT.block_k // COUNT
    TYPE: tl.constexpr = table.dtype.element_ty
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    if FORMAT.has_whole_groups and COUNT * SIZE >= 4:
        loaded = _load_block(table, first, row, step, FORMAT.groups * SIZE, COUNT * SIZE, tl.uint32)
        if SIZE <= 2:
            loaded = tl.join(loaded.to(tl.uint16), (loaded >> 16).to(tl.uint16))
        if SIZE == 1:
            loaded = tl.join(loaded.to(tl.uint8), (loaded >> 8).to(tl.uint8))
        loaded = tl.reshape(loaded, [row.shape[0], COUNT]).to(TYPE, bitcast=True)
    else:
        at, start = table + first.to(tl.int64) * FORMAT.groups + row[:, None] * FORMAT.groups, step * FORMAT.block_k
        if COUNT == 2:  # Triton lets each thread load so small a tensor for itself, without shared memory
            both = tl.join(tl.load(at + start // FORMAT.group_size), tl.load(at + (start + PART) // FORMAT.group_size))
            loaded = tl.reshape(both, [row.shape[0], 2])
        else:
            loaded = tl.load(at + ((start + tl.arange(0, COUNT) * PART) // FORMAT.group_size)[None, :])
    return loaded


@triton.jit
def _repeat_columns(groups: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    COUNT: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], [ROWS, COUNT, WIDTH // COUNT]), [ROWS, WIDTH])


@triton.jit
def _in_column_order(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Merges the pairs made from each of a word's four nibbles. See `PACKED_RUN`. It moves nothing between threads."""
    ROWS: tl.constexpr = first.shape[0]
    merged = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), [ROWS, FORMAT.block_k // 32, 4, 4])
    return _reorder(tl.reshape(tl.permute(merged, (0, 1, 3, 2)), [ROWS, FORMAT.block_k // 2]), FORMAT)


@triton.jit
def _reorder(tile: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Reorders a tile of columns or of pairs, so that pairs that come from one word are adjacent.

    With `wgmma`, a thread has every fourth pair. Without it, Triton gives a thread two adjacent pairs, or four if the
    loop loads single bytes. Reordering both operands leaves their product as it is, so a wrong guess costs only time.
    No column may leave its group.
    """
    if FORMAT.adjacent_pairs > 1:
        RUNS: tl.constexpr = FORMAT.block_k // (8 * FORMAT.adjacent_pairs)
        runs = tl.reshape(tile, [tile.shape[0], RUNS, FORMAT.adjacent_pairs, 4, 2 * tile.shape[1] // FORMAT.block_k])
        tile = tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), tile.shape)
    return tile


@triton.jit
def _unpair(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
    return tl.reshape(halves, [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def _widen(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The halves in float32. For bfloat16 it shifts, because the interpreter converts subnormal numbers wrongly."""
    if tl.bfloat16 == HALF:
        wide = (_unpair(pairs, tl.uint16).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = _unpair(pairs, HALF).to(tl.float32)
    return wide


@triton.constexpr_function
def _powers_of_two(exponent: int, half: tl.dtype) -> int:
    """The pair that has 2 ** `exponent` twice."""
    return int(exponent + half.exponent_bias << half.fp_mantissa_width) * 0x00010001


@triton.jit
def _full_like(pairs: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    return pairs & 0 | PAIR


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return _fma_pairs(a, b, _full_like(a, _SIGNS), HALF)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """a * b + c. It is PTX, because LLVM's vectorizer at times swaps the halves, which doubles the instructions."""
    if _INTERPRETED:  # which runs no PTX
        exact = _widen(a, HALF) * _widen(b, HALF) + _widen(c, HALF)
        bits = exact.to(HALF).to(tl.uint16, bitcast=True).to(tl.uint32)
        low, high = tl.split(tl.reshape(bits, [a.shape[0], a.shape[1], 2]))
        result = low | high << 16
    elif tl.bfloat16 == HALF:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return result
