"""The MoE GEMMs of group-quantized experts with long queues, for Hopper.

The pipeline is that of `group_gemm_hopper.py`, on rows that `gather_tiles` has put in queue order. Its programs are
persistent, so the next tile is loaded while one is stored. Gluon has no interpreter, so only a GPU can run this file.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvrelay.engine.devices import sm_count
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.group_gemm_hopper import (
    BLOCK_N,
    CONSUMER_REGISTERS,
    HALF_N,
    PRODUCER_REGISTERS,
    REGISTERS,
    allocate_ring,
    fits_pipeline,
    multiply_dequantized,
    multiply_fp8,
    pipeline_tiling,
    tile_descriptors,
)
from kvrelay.engine.kernels.group_tiles import group_pointers, tile_format
from kvrelay.engine.kernels.moe_routing import ExpertQueues
from kvrelay.engine.kernels.moe_tiles import TileActivation, TileTable, activate_tile, gather_tiles, quantize_tiles
from kvrelay.engine.kernels.pdl import pdl_barrier, prefetch
from kvrelay.engine.kernels.warp_specialization import mma_layout
from kvrelay.engine.layers.moe import ExpertOptions
from kvrelay.engine.quantization import Matrix

# In rows, on average. Short queues are as fast in Triton's kernels, and only long ones fill tiles of 256 rows well.
_SHORT_QUEUE, _LONG_QUEUE = 32, 512


class _Sizes(NamedTuple):
    outputs: int  # of an expert
    biases: int  # of an expert: its outputs without padding
    width: int  # of the result


def hopper_block_m(gate_up: GroupTensor, down: GroupTensor, experts: int, mean_queue: float) -> int | None:
    """The rows of a tile, or None if this kernel does not suit the GPU, the weights or the queues."""
    if mean_queue <= _SHORT_QUEUE or not all(fits_pipeline(each, each.shape[0] // experts) for each in (gate_up, down)):
        return None
    return 256 if mean_queue >= _LONG_QUEUE else 128


def hopper_expert_gemms(
    x: Matrix,
    gate_up: GroupTensor,
    down: GroupTensor,
    queues: ExpertQueues,
    block_m: int,
    counts: Tensor,
    hidden: int,
    options: ExpertOptions,
) -> Tensor:
    """Does what `gate_up_gemm` and then `down_gemm` do."""
    (rows, slots), experts = queues.topk_weights.shape, len(queues.lengths)
    x, table = gather_tiles(x, queues, block_m, counts)
    inner = table.targets.new_empty(len(table.targets), down.shape[1], dtype=x.dtype)
    _launch(x, gate_up, options.gate_up_bias, inner, table, experts, TileActivation.of(options))
    x = quantize_tiles(inner, queues.lengths, block_m) if takes_fp8(down) else inner
    out = inner.new_empty(slots, rows, hidden)
    _launch(x, down, options.down_bias, out, table, experts)
    return out


def _launch(
    x: Matrix,
    weight: GroupTensor,
    bias: Tensor | None,
    out: Tensor,
    table: TileTable,
    experts: int,
    activation: TileActivation | None = None,
) -> None:
    tiles, outputs = len(table.experts), weight.shape[0] // experts
    tiling = pipeline_tiling(weight, block_m=len(table.targets) // tiles)
    _hopper_moe_kernel[(min(tiles * outputs // BLOCK_N.value, sm_count(out.device)),)](
        *tile_descriptors(weight, x, tiling),
        group_pointers(weight, x),
        bias,
        out,
        table,
        FORMAT=tile_format(weight, tiling.block_k),
        STAGES=tiling.stages,
        SIZES=_Sizes(outputs, biases=0 if bias is None else bias.shape[1], width=out.shape[-1]),
        ACTIVATION=activation,
        num_warps=4,
        maxnreg=REGISTERS,
        launch_pdl=True,
    )


@gluon.jit
def _hopper_moe_kernel(
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    weight: gl.tuple,  # GroupPointers
    bias: gl.tensor,
    out: gl.tensor,
    table: gl.tuple,  # TileTable
    FORMAT: gl.constexpr,
    STAGES: gl.constexpr,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,  # None for the down GEMM
) -> None:
    ring = allocate_ring(code_tiles, x_tiles, STAGES)
    pdl_barrier(True)
    tiles = gl.load(table.used) * (SIZES.outputs // BLOCK_N)
    gl.warp_specialize(
        [
            (_consume, (ring, tiles, table, weight, bias, out, 0, FORMAT, SIZES, ACTIVATION)),
            (_consume, (ring, tiles, table, weight, bias, out, HALF_N, FORMAT, SIZES, ACTIVATION)),
            (_produce, (ring, tiles, table, weight, code_tiles, x_tiles, FORMAT, SIZES)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _load_expert(table: gl.tuple, tile: gl.tensor, tiles: gl.tensor, OUTPUTS: gl.constexpr) -> gl.tensor:
    """A tile's expert. It is loaded a tile ahead, so that nothing waits for it."""
    return gl.load(table.experts + tile // (OUTPUTS // BLOCK_N), tile < tiles, 0)


@gluon.jit
def _produce(
    ring: gl.tuple,
    tiles: gl.tensor,
    table: gl.tuple,
    weight: gl.tuple,
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    FORMAT: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    """Fills the stages in turn, and prefetches each tile's first scales and zero points into L2."""
    codes, inputs, full, empty = ring
    STAGES: gl.constexpr = inputs.shape[0]
    BYTES: gl.constexpr = code_tiles.block_type.nbytes + x_tiles.block_type.nbytes
    OUTPUTS: gl.constexpr = SIZES.outputs
    TILES_N: gl.constexpr = OUTPUTS // BLOCK_N
    count, following = 0, _load_expert(table, gl.program_id(0), tiles, OUTPUTS)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, first = tile // TILES_N * inputs.shape[1], following * OUTPUTS + tile % TILES_N * BLOCK_N
        following = _load_expert(table, tile + gl.num_programs(0), tiles, OUTPUTS)
        groups = (first + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [1], [0]))).to(gl.int64) * FORMAT.groups
        prefetch(weight.scales + groups)
        if weight.zeros is not None:
            prefetch(weight.zeros + groups)
        for step in range(FORMAT.columns // FORMAT.block_k):
            stage = count % STAGES
            is_full = full.index(stage)
            mbarrier.wait(empty.index(stage), count // STAGES & 1 ^ 1)
            mbarrier.expect(is_full, BYTES)
            tma.async_copy_global_to_shared(code_tiles, [first, step * codes.shape[2]], is_full, codes.index(stage))
            tma.async_copy_global_to_shared(x_tiles, [row, step * inputs.shape[2]], is_full, inputs.index(stage))
            count += 1


@gluon.jit
def _consume(
    ring: gl.tuple,
    tiles: gl.tensor,
    table: gl.tuple,
    weight: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    OFFSET: gl.constexpr,  # of this consumer's outputs in a tile
    FORMAT: gl.constexpr,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """What the epilogue needs of each row is loaded before the products, spread over the threads to save registers."""
    BLOCK_M: gl.constexpr = ring[1].shape[1]
    MMA: gl.constexpr = mma_layout(BLOCK_M, ring[1].dtype.primitive_bitwidth)
    STEPS: gl.constexpr = FORMAT.columns // FORMAT.block_k
    OUTPUTS: gl.constexpr = SIZES.outputs
    TILES_N: gl.constexpr = OUTPUTS // BLOCK_N
    count, following = 0, _load_expert(table, gl.program_id(0), tiles, OUTPUTS)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, first = following, tile % TILES_N * BLOCK_N + OFFSET
        following = _load_expert(table, tile + gl.num_programs(0), tiles, OUTPUTS)
        row = tile // TILES_N * BLOCK_M + gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
        output = first + gl.arange(0, HALF_N, gl.SliceLayout(1, MMA))
        targets = row
        if ACTIVATION is None:
            targets, topk_weights = gl.load(table.targets + row), gl.load(table.topk_weights + row)
        if bias is not None:
            biases = gl.load(bias + expert * SIZES.biases + output, output < SIZES.biases, 0.0)
        acc = gl.zeros([HALF_N, BLOCK_M], gl.float32, MMA)
        if weight.x_scales is None:
            acc = multiply_dequantized(acc, ring, count, weight, expert * OUTPUTS + first, 0, STEPS, OFFSET, FORMAT)
        else:
            x_scales, scales = (
                gl.load(weight.x_scales + row),
                weight.scales + (expert * OUTPUTS + output) * FORMAT.groups,
            )
            acc = multiply_fp8(acc, ring, count, scales, 0, STEPS, OFFSET, FORMAT)
            if ACTIVATION is None and bias is None:
                topk_weights *= x_scales
            else:
                acc = _scale_rows(acc, x_scales)
        count += STEPS
        if weight.row_scales is not None:
            acc *= gl.load(weight.row_scales + expert * OUTPUTS + output)[:, None]
        if bias is not None:
            acc += biases[:, None]
        if ACTIVATION is None:
            acc = _scale_rows(acc, topk_weights)
        _store(out, acc, targets, first, SIZES.width, ACTIVATION)


@gluon.jit
def _scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.constexpr_function
def _paired_layout(rows: int) -> Any:
    """An MMA's layout, but a thread has neighbouring outputs, and not those 8 apart. Shuffles convert to it."""
    further_rows = [[0, 2**bit] for bit in range(3, rows.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [1, 0], *further_rows],
        lane_bases=[[0, 2], [0, 4], [8, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, rows],
    )


@gluon.jit
def _store(
    out: gl.tensor,
    tile: gl.tensor,  # [outputs, rows]
    targets: gl.tensor,  # [rows] of `out`, or -1
    first: gl.tensor,  # output
    WIDTH: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """Activates a tile and stores it. It is transposed in shared memory, a large one by halves."""
    M: gl.constexpr = tile.shape[1]
    if M > 128:
        upper, lower = gl.split(gl.permute(gl.reshape(tile, [HALF_N, 2, M // 2]), (0, 2, 1)))
        upper_targets, lower_targets = gl.split(gl.permute(gl.reshape(targets, [2, M // 2]), (1, 0)))
        _store(out, upper, upper_targets, first, WIDTH, ACTIVATION)
        _store(out, lower, lower_targets, first, WIDTH, ACTIVATION)
    else:
        if ACTIVATION is not None and ACTIVATION.kind == "clamped":
            tile = gl.convert_layout(tile, _paired_layout(M))
        tile = gl.permute(tile, (1, 0))
        if ACTIVATION is not None:
            tile = activate_tile(tile, ACTIVATION)
        N: gl.constexpr = tile.shape[1]
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // N, N // 8], [4, 1], [1, 0])
        column = gl.multiple_of(first // (HALF_N // N), N) + gl.arange(0, N, gl.SliceLayout(0, LAYOUT))[None, :]
        row = gl.convert_layout(targets, gl.SliceLayout(1, LAYOUT))[:, None]
        values = gl.convert_layout(tile.to(out.dtype.element_ty), LAYOUT)
        gl.store(out + row.to(gl.int64) * WIDTH + column, values, (row >= 0) & (column < WIDTH))
