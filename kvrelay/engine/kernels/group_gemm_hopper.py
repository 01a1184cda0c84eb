"""The dense GEMM of a group-quantized weight for Hopper: persistent programs that run `group_pipeline.py`."""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.devices import sm_count
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.gemm import TILE_ROWS, gate_tile
from kvrelay.engine.kernels.group_epilogue import finish_sums, halve_rows
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.group_pipeline import (
    BLOCK_N,
    HALF_N,
    PRODUCER_REGISTERS,
    PipelineTiling,
    allocate_ring,
    fits_pipeline,
    load_codes,
    load_inputs,
    multiply,
    pipeline_arguments,
    pipeline_tiling,
    prefetch_tile_scales,
    row_range,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_wait
from kvrelay.engine.quantization import Matrix, values_of

_GROUP_ROWS = gl.constexpr(2048)  # rows that stay in L2 while the weight streams past them

# With 16-bit activations. For fewer rows `group_gemm` is as fast, and for more it pays to dequantize for cuBLAS.
_MIN_ROWS, _MAX_ROWS = 33, 4095
_TALL_TILE_COST = 1.7  # the time for a tile of 256 rows, over that for one of 128


def hopper_tiling(weight: GroupTensor, rows: int, max_splits: int = 1) -> PipelineTiling | None:
    """The tiling for a batch, or None if this kernel does not suit the GPU, the weight or the batch."""
    outputs, device = weight.shape[0], weight.values.device
    if not (
        fits_pipeline(weight) and outputs >= BLOCK_N.value and (takes_fp8(weight) or _MIN_ROWS <= rows <= _MAX_ROWS)
    ):
        return None
    tiles_n, sms = triton.cdiv(outputs, BLOCK_N.value), sm_count(device)
    if rows <= TILE_ROWS[-1]:
        block_m = next(size for size in TILE_ROWS if size >= rows and size.bit_count() <= 1 + takes_fp8(weight))
        splits = min(max_splits, sms // tiles_n)
    else:
        short_waves, tall_waves = (triton.cdiv(triton.cdiv(rows, size) * tiles_n, sms) for size in (128, 256))
        block_m, splits = 128 if short_waves < tall_waves * _TALL_TILE_COST else 256, 1
    return pipeline_tiling(weight, block_m, splits)


def hopper_group_gemm(
    x: Matrix, weight: GroupTensor, bias: Tensor | None, tiling: PipelineTiling, activation: Activation | None = None
) -> Tensor:
    """Takes and returns what `group_gemm` does."""
    inputs, outputs = values_of(x), weight.shape[0]
    out = inputs.new_empty(tiling.splits, len(inputs), outputs // 2 if activation else outputs, dtype=x.dtype)
    tiles = triton.cdiv(len(inputs), tiling.block_m) * triton.cdiv(outputs, BLOCK_N.value) * tiling.splits
    _hopper_group_gemm_kernel[(min(tiles, sm_count(out.device)),)](
        bias=bias,
        out=out,
        rows=len(inputs),
        outputs=outputs,
        splits=tiling.splits,
        tiles=tiles,
        ACTIVATION=activation,
        **pipeline_arguments(weight, x, tiling),
    )
    return out


@gluon.jit(do_not_specialize=["rows", "splits", "tiles"])
def _hopper_group_gemm_kernel(
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,  # TMA reads zeros beyond the last row
    more_x_tiles: tma.tensor_descriptor,
    weight: gl.tuple,  # GroupPointers
    bias: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    outputs: gl.tensor,
    splits: gl.tensor,
    tiles: gl.tensor,  # counting each split
    FORMAT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    ring = allocate_ring(code_tiles, x_tiles, more_x_tiles, STAGES)
    sizes = rows, outputs, splits, tiles
    gl.warp_specialize(
        [
            (_consume, (ring, sizes, weight, bias, out, 0, BLOCK_M, FORMAT, ACTIVATION)),
            (_consume, (ring, sizes, weight, bias, out, HALF_N, BLOCK_M, FORMAT, ACTIVATION)),
            (_produce, (ring, sizes, weight, (code_tiles, x_tiles, more_x_tiles), BLOCK_M, FORMAT)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _locate(tile: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr, FORMAT: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A tile's first row, its first output, its split, and the range of that split's steps along the inputs.

    If tiles do not divide the outputs, the last overlaps the one before, and both store the same values there.
    """
    GROUP_M: gl.constexpr = _GROUP_ROWS // BLOCK_M
    STEPS: gl.constexpr = FORMAT.columns // FORMAT.block_k
    rows, outputs, splits, _tiles = sizes
    split, group_tiles = tile % splits, GROUP_M * gl.cdiv(outputs, BLOCK_N)
    first_m, within = tile // splits // group_tiles * GROUP_M, tile // splits % group_tiles
    height = gl.minimum(gl.cdiv(rows, BLOCK_M) - first_m, GROUP_M)
    row, output = (first_m + within % height) * BLOCK_M, gl.minimum(within // height * BLOCK_N, outputs - BLOCK_N)
    return row, output, split, split * STEPS // splits, (split + 1) * STEPS // splits


@gluon.jit
def _produce(
    ring: gl.tuple,
    sizes: gl.tuple,
    weight: gl.tuple,
    sources: gl.tuple,
    BLOCK_M: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    """Fills the stages in turn. The first codes are loaded while the previous kernel still runs."""
    _row, first_output, _split, first_step, last_step = _locate(gl.program_id(0), sizes, BLOCK_M, FORMAT)
    prefetch_tile_scales(weight, first_output, first_step, FORMAT)
    early = gl.minimum(ring[0].shape[0], last_step - first_step)
    for slot in range(early):
        load_codes(ring, sources, slot, first_output, first_step + slot)
    pdl_barrier(True)
    count = 0
    for tile in range(gl.program_id(0), sizes[3], gl.num_programs(0)):
        row, output, _split, begin, end = _locate(tile, sizes, BLOCK_M, FORMAT)
        for step in range(begin, end):
            if count >= early:
                load_codes(ring, sources, count, output, step)
            load_inputs(ring, sources, count, row, step)
            count += 1


@gluon.jit
def _consume(
    ring: gl.tuple,
    sizes: gl.tuple,
    weight: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    OFFSET: gl.constexpr,  # of this consumer's outputs in a tile
    BLOCK_M: gl.constexpr,
    FORMAT: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    count = 0
    for tile in range(gl.program_id(0), sizes[3], gl.num_programs(0)):
        row, first, split, begin, end = _locate(tile, sizes, BLOCK_M, FORMAT)
        first += OFFSET
        if weight.x_scales is not None:
            pdl_wait(True)
            x_scales: gl.tuple = ()
            for part in gl.static_range(len(ring[1])):
                rows = row_range(row + part * ring[1][0].shape[1], ring[1][part])
                x_scales += (gl.load(weight.x_scales + rows, rows < sizes[0], 0.0),)
        sums = multiply(ring, count, weight, first, begin, end, OFFSET, FORMAT)
        count += end - begin
        pdl_wait(True)
        for part in gl.static_range(len(sums)):
            output = first + gl.arange(0, HALF_N, gl.SliceLayout(1, sums[part].type.layout))
            biases = None if bias is None else gl.where(split == 0, gl.load(bias + output), 0.0)
            acc = finish_sums(sums[part], None if weight.x_scales is None else x_scales[part], weight, first, biases)
            _store(out, acc, row + part * sums[0].shape[1], first, split, sizes, ACTIVATION)


@gluon.jit
def _store(
    out: gl.tensor,
    tile: gl.tensor,  # [outputs, rows]
    first_row: gl.tensor,
    first: gl.tensor,  # output
    split: gl.tensor,
    sizes: gl.tuple,
    ACTIVATION: gl.constexpr,
) -> None:
    """Activates a tile and stores it."""
    rows, width, _splits, _tiles = sizes
    if ACTIVATION is not None:
        tile, first, width = gate_tile(tile, ACTIVATION), first // 2, width // 2
    at = out + (split * rows + first_row).to(gl.int64) * width + first
    _store_transposed(at, tile.to(out.dtype.element_ty), width, rows - first_row)


@gluon.jit
def _store_transposed(out: gl.tensor, tile: gl.tensor, width: gl.tensor, rows: gl.tensor) -> None:
    """Stores the first `rows` of a tile [outputs, rows]. It is transposed in shared memory, a large one by halves."""
    N: gl.constexpr = tile.shape[0]
    M: gl.constexpr = tile.shape[1]
    if N * M > 64 * 128:
        upper, lower = halve_rows(tile)
        _store_transposed(out, upper, width, rows)
        _store_transposed(out + M // 2 * width, lower, width, rows - M // 2)
    else:
        VECTOR: gl.constexpr = min(8, N * M // 128)
        LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [N // VECTOR, 32 * VECTOR // N], [1, 4], [0, 1])
        output, row = gl.arange(0, N, gl.SliceLayout(1, LAYOUT)), gl.arange(0, M, gl.SliceLayout(0, LAYOUT))
        at = gl.multiple_of(out, 16) + gl.multiple_of(row * width, 16)[None, :] + output[:, None]
        gl.store(at, gl.convert_layout(tile, LAYOUT), row[None, :] < rows)
