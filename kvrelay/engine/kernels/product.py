"""A matrix product of few rows for Hopper, tiled to keep reading the weight at the memory's full rate.

Unlike the library's, it can end in the MLP's gate, and can leave a sum over parts of its input to the next kernel.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.fused import activated
from kvrelay.engine.kernels.overlap import await_inputs, early_launch, prefetch
from kvrelay.engine.layers.fp8 import Matrix, scales_of, values_of

# The rows that a program takes. Each is a sum of at most three powers of two, and is compiled by itself. Fewer rows
# work, but a step is faster padded to one of these, as the copy engine is slow to make up the rest.
TILE_ROWS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
GATE_RUN = tl.constexpr(8)  # gate and up alternate in runs of this many outputs, so that each pair meets in one thread
_SHARED_BYTES = 226_000
_MULTIPROCESSORS = 132  # the most that a Hopper card has


def product(
    x: Matrix, weight: Matrix, bias: Tensor | None, tile: int, parts: int = 1, gate: Activation | None = None
) -> Tensor:
    """[parts, rows, outputs]. A program computes `tile` outputs of all rows, from one part of the inputs."""
    inputs, weights = values_of(x), values_of(weight)
    (rows, width), outputs = inputs.shape, len(weights)
    groups, block, options = _tiling(rows, tile, weights.itemsize, is_wide=outputs // tile > _MULTIPROCESSORS)
    out: Tensor = inputs.new_empty(parts, rows, outputs // 2 if gate else outputs, dtype=x.dtype)
    scales = scales_of(x, weight)
    _product[(outputs // tile, parts)](
        TensorDescriptor.from_tensor(weights, [tile, block]),
        *(TensorDescriptor.from_tensor(inputs, [size, block]) if size else None for size in groups),
        *(weights, *scales, bias, out, rows, outputs, width, tile, *groups, block, 128 // weights.itemsize, gate),
        **options,
        **early_launch(out.device),
    )
    return out


@cache
def _tiling(rows: int, tile: int, value_bytes: int, is_wide: bool) -> tuple[list[int], int, dict[str, int]]:
    """Three groups of rows, the inputs to take at a time, and enough stages to fill the shared memory."""
    rows = next(size for size in TILE_ROWS if size >= rows)
    groups = [*(size for size in (256, 128, 64, 32, 16) if rows & size), 0, 0][:3]
    block_bytes = 256 if tile + rows <= 192 else 128
    # A wide product has more tiles than there are multiprocessors. If two fit into one, they hide each other's ends.
    sharing = 2 if is_wide and 96 <= rows <= 160 and value_bytes == 2 else 1
    stages = min(10, _SHARED_BYTES // sharing // ((tile + rows) * block_bytes))
    warps = 8 // sharing if tile * groups[0] >= 128 * 128 else 4
    return groups, block_bytes // value_bytes, {"num_stages": stages, "num_warps": warps}


@triton.jit(do_not_specialize=["rows"])
def _product(
    weight_tiles: tl.tensor_descriptor,  # the copy engine reads these, and zeros beyond their edges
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
    TILE: tl.constexpr,
    A: tl.constexpr,  # the rows of each group
    B: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    LINE: tl.constexpr,  # values in a cache line
    GATE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weight is the left operand, as that one has to be 64 rows tall."""
    output, share = tl.program_id(0) * TILE, inputs // tl.num_programs(1)
    begin = tl.program_id(1) * share
    if EARLY and GATE is None:
        lines = tl.minimum(begin + tl.arange(0, 4) * LINE, inputs - 1)
        prefetch(weight + (output + tl.arange(0, TILE))[:, None].to(tl.int64) * inputs + lines[None, :])
    await_inputs(EARLY)

    a = tl.zeros([TILE, A], tl.float32)
    b, c = tl.zeros([TILE, B or 1], tl.float32), tl.zeros([TILE, C or 1], tl.float32)
    for start in range(begin, begin + share, BLOCK):
        block = weight_tiles.load([output, start])
        a = tl.dot(block, tl.trans(a_tiles.load([0, start])), a)
        if B:
            b = tl.dot(block, tl.trans(b_tiles.load([A, start])), b)
        if C:
            c = tl.dot(block, tl.trans(c_tiles.load([A + B, start])), c)
    finish(a, 0, row_scales, output_scales, bias, out, rows, outputs, GATE)
    if B:
        finish(b, A, row_scales, output_scales, bias, out, rows, outputs, GATE)
    if C:
        finish(c, A + B, row_scales, output_scales, bias, out, rows, outputs, GATE)


@triton.jit
def finish(
    total: tl.tensor,  # [outputs, rows]
    first_row: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    TILE: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    output, row = tl.program_id(0) * TILE + tl.arange(0, TILE), first_row + tl.arange(0, ROWS)
    if row_scales is not None:
        total *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    if bias is not None:
        total += tl.where(tl.program_id(1) == 0, tl.load(bias + output), 0.0)[:, None]
    if GATE is not None:
        gate, up = tl.split(tl.permute(tl.reshape(total, [TILE // GATE_RUN // 2, 2, GATE_RUN, ROWS]), (0, 2, 3, 1)))
        total = tl.reshape(activated(gate, GATE) * up, [TILE // 2, ROWS])
        output, outputs = tl.program_id(0) * (TILE // 2) + tl.arange(0, TILE // 2), outputs // 2
    at = tl.multiple_of((tl.program_id(1) * rows + row) * outputs, 16)
    tl.store(out + at[None, :] + output[:, None], total, row[None, :] < rows)
