"""The products of all experts in one launch. The queues are cut into tiles of rows, and a program finds its own.

As in `product.py` the weight is the left operand, so a tile may have as few as 16 rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.engine.devices import HOPPER, generation
from kvrelay.engine.kernels.overlap import await_inputs, early_launch, prefetch
from kvrelay.engine.kernels.product import GATE_RUN
from kvrelay.engine.kernels.routing import Queues
from kvrelay.engine.layers.fp8 import Matrix, scales_of, values_of


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # at a time
    stages: int
    warps: int


def widen(x: Matrix, weight: Matrix, queues: Queues, tiling: Tiling) -> Tensor:
    """silu(gate) * up, tile after tile. `weight` has each expert's interleaved rows in turn."""
    (rows, hidden), weights, experts = values_of(x).shape, values_of(weight), len(queues.lengths)
    outputs, entries = len(weights) // experts, queues.shares.numel()
    tiles = min(entries, (entries + experts * (tiling.rows - 1)) // tiling.rows)  # at most
    out = weights.new_empty(tiles * tiling.rows, outputs // 2, dtype=x.dtype)
    _widen[(outputs // tiling.outputs, tiles)](
        _tiled(weights, tiling.outputs, tiling.inputs),
        *(values_of(x), *scales_of(x, weight), out, queues.lengths, queues.entries, rows),
        *(queues.shares.shape[1], experts, triton.next_power_of_2(experts), outputs, hidden, *tiling[:3]),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        **early_launch(out.device),
    )
    return out


def narrow(x: Matrix, weight: Matrix, queues: Queues, tiling: Tiling, counts: Tensor) -> Tensor:
    """From what `widen` gave to [slots, rows, hidden], times the shares. It adds to a layer's `counts` in the tally."""
    inputs, weights, experts = values_of(x), values_of(weight), len(queues.lengths)
    (rows, slots), hidden = queues.shares.shape, len(weights) // experts
    out = weights.new_empty(slots, rows, hidden, dtype=x.dtype)
    _narrow[(hidden // tiling.outputs, len(inputs) // tiling.rows)](
        _tiled(weights, tiling.outputs, tiling.inputs),
        _tiled(inputs, tiling.rows, tiling.inputs),
        *(weights, *scales_of(x, weight), out, *queues, counts, rows, slots, counts.shape[1], experts),
        *(triton.next_power_of_2(experts), hidden, inputs.shape[1], *tiling[:3], 128 // weights.itemsize),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        **early_launch(out.device),
    )
    return out


def _tiled(matrix: Tensor, rows: int, columns: int) -> Tensor | TensorDescriptor:
    """The kernel argument for `_load_tile`. Before Hopper there is no TMA, and descriptors compile to scalar loads."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if generation(matrix.device) >= HOPPER else matrix


@triton.jit
def _load_tile(
    matrix: tl.tensor,  # a pointer or a tensor descriptor
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,  # of the matrix
) -> tl.tensor:
    """Loads the tile that starts at `row` and `column`. It needs no mask, as tiles divide the matrix evenly."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS))[:, None].to(tl.int64)
        tile = tl.load(matrix + rows * WIDTH + tl.arange(0, COLUMNS)[None, :] + column)
    return tile


@triton.jit
def _find_tile(lengths: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, where its tile begins in the queue, and the queue's length. Past the last tile, zeros."""
    tiles = tl.cdiv(lengths, ROWS)
    index = tl.program_id(1) - (tl.cumsum(tiles) - tiles)
    ours = (index >= 0) & (index < tiles)
    expert = tl.sum(tl.where(ours, tl.arange(0, lengths.shape[0]), 0))
    return expert, tl.sum(tl.where(ours, index, 0)) * ROWS, tl.sum(tl.where(ours, lengths, 0))


@triton.jit(do_not_specialize=["rows"])
def _widen(
    weight_tiles: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    lane = tl.arange(0, LANES)
    expert, begin, length = _find_tile(tl.load(lengths + lane, lane < EXPERTS, 0), ROWS)
    if length == 0:
        return

    place, first = begin + tl.arange(0, ROWS), expert * OUTPUTS + tl.program_id(0) * TILE
    row = tl.load(entries + expert * rows + place, place < length, 0) // SLOTS
    x += row[:, None].to(tl.int64) * INPUTS + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([TILE, ROWS], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        inputs = tl.load(x + start, place[:, None] < length, 0.0)
        weights = _load_tile(weight_tiles, first, start, TILE, BLOCK, INPUTS)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    total = tl.trans(total)
    if row_scales is not None:
        total *= tl.load(row_scales + row)[:, None] * tl.load(output_scales + first + tl.arange(0, TILE))[None, :]
    gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, TILE // GATE_RUN // 2, 2, GATE_RUN]), (0, 1, 3, 2)))
    out += tl.program_id(1).to(tl.int64) * (ROWS * OUTPUTS // 2) + tl.program_id(0) * (TILE // 2)
    at = tl.arange(0, ROWS)[:, None] * (OUTPUTS // 2) + tl.arange(0, TILE // 2)[None, :]
    tl.store(out + at, tl.reshape(gate * tl.sigmoid(gate) * up, [ROWS, TILE // 2]))


@triton.jit(do_not_specialize=["rows"])
def _narrow(
    weight_tiles: tl.tensor,
    x_tiles: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    LINE: tl.constexpr,  # values in a cache line
    EARLY: tl.constexpr,
) -> None:
    """`_widen` has waited for the queues before it let this kernel in, so they may be read at once."""
    lane = tl.arange(0, LANES)
    tokens = tl.load(lengths + lane, lane < EXPERTS, 0, cache_modifier=".cg")
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.atomic_add(counts + lane, tokens, lane < ROUTED, sem="relaxed")
        tl.atomic_add(counts + ROUTED + lane, tl.minimum(tokens, 1), lane < ROUTED, sem="relaxed")
    expert, begin, length = _find_tile(tokens, ROWS)
    place, first = begin + tl.arange(0, ROWS), expert * OUTPUTS + tl.program_id(0) * TILE
    entry = tl.load(entries + expert * rows + place, place < length, 0, cache_modifier=".cg")
    if EARLY and length > 0:
        lines = tl.minimum(tl.arange(0, 4) * LINE, INPUTS - 1)
        prefetch(weight + (first + tl.arange(0, TILE))[:, None].to(tl.int64) * INPUTS + lines[None, :])
    await_inputs(EARLY)
    if length == 0:
        return

    factors = tl.load(shares + entry)
    total = tl.zeros([TILE, ROWS], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        inputs = _load_tile(x_tiles, tl.program_id(1) * ROWS, start, ROWS, BLOCK, INPUTS)
        weights = _load_tile(weight_tiles, first, start, TILE, BLOCK, INPUTS)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    total = tl.trans(total)
    if row_scales is not None:
        factors *= tl.load(row_scales + tl.program_id(1) * ROWS + tl.arange(0, ROWS))
        total *= tl.load(output_scales + first + tl.arange(0, TILE))[None, :]
    at = (entry % SLOTS * rows + entry // SLOTS).to(tl.int64) * OUTPUTS + tl.program_id(0) * TILE
    tl.store(out + at[:, None] + tl.arange(0, TILE)[None, :], total * factors[:, None], place[:, None] < length)
