"""A matrix product for Hopper, tiled to keep reading the weight at the memory's full rate.

Unlike the library's, it can end in the MLP's gate, and can leave a sum over parts of its input to the next kernel.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.engine.kernels.overlap import await_inputs, early_launch, prefetch
from kvrelay.engine.layers.fp8 import Matrix, Scaled, values_of

# The rows that a program can take. Each is one or two powers of two, and is compiled by itself.
TILE_ROWS = (16, 32, 64, 96, 128, 160, 192, 256)
GATE_RUN = tl.constexpr(8)  # gate and up alternate in runs of this many outputs, so that each pair meets in one thread
_TILES_TOGETHER = tl.constexpr(8)  # of rows; their inputs stay in L2 while the weight passes by
_SHARED_BYTES = 226_000


def product(x: Matrix, weight: Matrix, bias: Tensor | None, tile: int, parts: int = 1, gated: bool = False) -> Tensor:
    """[parts, rows, outputs]. A program computes `tile` outputs from one part of the inputs."""
    inputs, weights = values_of(x), values_of(weight)
    (rows, width), outputs = inputs.shape, len(weights)
    row_tiles = -(-rows // TILE_ROWS[-1])
    first, second, block, options = _tiling(-(-rows // row_tiles), tile, weights.itemsize)
    out = inputs.new_empty(parts, rows, outputs // 2 if gated else outputs, dtype=x.dtype)
    scales = (x.scales, weight.scales) if isinstance(x, Scaled) and isinstance(weight, Scaled) else (None, None)
    _product[(row_tiles * (outputs // tile), parts)](
        *(
            _tiles(weights, tile, block),
            _tiles(inputs, first, block),
            _tiles(inputs, second, block) if second else None,
        ),
        *(
            weights,
            *scales,
            bias,
            out,
            rows,
            outputs,
            width,
            tile,
            first,
            second,
            block,
            128 // weights.itemsize,
            gated,
        ),
        **options,
        **early_launch(out.device),
    )
    return out


@cache
def _tiling(rows: int, tile: int, value_bytes: int) -> tuple[int, int, int, dict[str, Any]]:
    """The rows as two powers of two, the inputs to take at a time, and enough stages to fill the shared memory."""
    rows = next(size for size in TILE_ROWS if size >= rows)
    first, block_bytes = 1 << rows.bit_length() - 1, 256 if tile + rows <= 192 else 128
    stages = min(10, _SHARED_BYTES // ((tile + rows) * block_bytes))
    warps = 8 if tile * first >= 128 * 128 else 4
    return first, rows - first, block_bytes // value_bytes, {"num_stages": stages, "num_warps": warps}


def _tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For the copy engine, which reads zeros beyond the edges."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


def interleaved(gate_then_up: Tensor) -> Tensor:
    """Orders a gated product's weight, scales or bias."""
    return gate_then_up.unflatten(0, (2, -1, GATE_RUN.value)).transpose(0, 1).flatten(0, 2)


@triton.jit(do_not_specialize=["rows"])
def _product(
    weight_tiles: tl.tensor_descriptor,
    first_tiles: tl.tensor_descriptor,
    second_tiles: tl.tensor_descriptor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
    LINE: tl.constexpr,  # values in a cache line
    GATED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weight is the left operand, as that one has to be 64 rows tall."""
    together = _TILES_TOGETHER * (outputs // TILE)
    first_tile, index = tl.program_id(0) // together * _TILES_TOGETHER, tl.program_id(0) % together
    row_tiles = tl.minimum(_TILES_TOGETHER, tl.cdiv(rows, FIRST + SECOND) - first_tile)
    row, output = (first_tile + index % row_tiles) * (FIRST + SECOND), index // row_tiles * TILE
    share = inputs // tl.num_programs(1)
    begin = tl.program_id(1) * share
    if EARLY and not GATED:
        lines = tl.minimum(begin + tl.arange(0, 4) * LINE, inputs - 1)
        prefetch(weight + (output + tl.arange(0, TILE))[:, None].to(tl.int64) * inputs + lines[None, :])
    await_inputs(EARLY)

    first, second = tl.zeros([TILE, FIRST], tl.float32), tl.zeros([TILE, SECOND or 1], tl.float32)
    for start in range(begin, begin + share, BLOCK):
        block = weight_tiles.load([output, start])
        first = tl.dot(block, tl.trans(first_tiles.load([row, start])), first, input_precision="ieee")
        if SECOND:
            second = tl.dot(block, tl.trans(second_tiles.load([row + FIRST, start])), second, input_precision="ieee")
    _finish(first, row, output, row_scales, output_scales, bias, out, rows, outputs, GATED)
    if SECOND:
        _finish(second, row + FIRST, output, row_scales, output_scales, bias, out, rows, outputs, GATED)


@triton.jit
def _finish(
    total: tl.tensor,  # [outputs, rows]
    first_row: tl.tensor,
    first_output: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    TILE: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    output, row = first_output + tl.arange(0, TILE), first_row + tl.arange(0, ROWS)
    if row_scales is not None:
        total *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    if bias is not None:
        total += tl.where(tl.program_id(1) == 0, tl.load(bias + output), 0.0)[:, None]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [TILE // GATE_RUN // 2, 2, GATE_RUN, ROWS]), (0, 2, 3, 1)))
        total = tl.reshape(gate * tl.sigmoid(gate) * up, [TILE // 2, ROWS])
        output, outputs = first_output // 2 + tl.arange(0, TILE // 2), outputs // 2
    at = (tl.program_id(1) * rows + row).to(tl.int64) * outputs
    at, output = tl.multiple_of(at, 16), tl.max_contiguous(tl.multiple_of(output, 16), 16)
    tl.store(out + at[None, :] + output[:, None], total, row[None, :] < rows)
