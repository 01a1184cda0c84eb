"""The MoE GEMMs of group-quantized experts with long queues, for Hopper.

They run `group_pipeline.py` on rows that `gather_tiles` has put in queue order. The programs are persistent, so the
next tile is loaded while one is stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kvrelay.engine.devices import sm_count
from kvrelay.engine.group_tensor import GroupTensor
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
    scale_rows,
    wait_until_free,
)
from kvrelay.engine.kernels.moe_routing import ExpertQueues
from kvrelay.engine.kernels.moe_tiles import (
    TileActivation,
    TileTable,
    activate_tile,
    gather_tiles,
    quantize_tiles,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_wait
from kvrelay.engine.kernels.warp_specialization import mma_layout
from kvrelay.engine.layers.moe import ExpertOptions
from kvrelay.engine.quantization import Matrix

# In rows, on average. Short queues are as fast in Triton's kernels, and only long ones fill tiles of 256 rows well.
_SHORT_QUEUE, _LONG_QUEUE = 32, 512
# In FP8, by the longest mean queue: the rows of a tile that holds most queues whole, so that a weight is read once.
_WHOLE_QUEUE_TILES = {72: 96, 144: 160}


class _Sizes(NamedTuple):
    experts: int
    lanes: int  # the experts, rounded up to a power of two
    outputs: int  # of an expert
    biases: int  # of an expert: its outputs without padding
    width: int  # of the result


def hopper_tilings(
    gate_up: GroupTensor, down: GroupTensor, experts: int, mean_queue: float
) -> tuple[PipelineTiling, PipelineTiling] | None:
    """The tilings of the two GEMMs, or None if this kernel does not suit the GPU, the weights or the queues."""
    fits = all(fits_pipeline(each) and each.shape[0] // experts % BLOCK_N.value == 0 for each in (gate_up, down))
    if mean_queue <= _SHORT_QUEUE or not fits:
        return None
    block_m = next((rows for queue, rows in _WHOLE_QUEUE_TILES.items() if mean_queue <= queue), None)
    if not (block_m and takes_fp8(gate_up) and takes_fp8(down)):
        block_m = 256 if mean_queue >= _LONG_QUEUE else 128
    return pipeline_tiling(gate_up, block_m), pipeline_tiling(down, block_m)


def hopper_expert_gemms(
    x: Matrix,
    gate_up: GroupTensor,
    down: GroupTensor,
    queues: ExpertQueues,
    tilings: tuple[PipelineTiling, PipelineTiling],
    counts: Tensor,
    out: Tensor,
    options: ExpertOptions,
) -> Tensor:
    """Does what `gate_up_gemm` and then `down_gemm` do."""
    block_m = tilings[0].block_m
    x, table = gather_tiles(x, queues, block_m, counts)
    inner = table.targets.new_empty(len(table.targets), down.shape[1], dtype=x.dtype)
    _launch(x, gate_up, options.gate_up_bias, inner, queues.lengths, table, tilings[0], TileActivation.of(options))
    x = quantize_tiles(inner, queues.lengths, block_m) if takes_fp8(down) else inner
    _launch(x, down, options.down_bias, out, queues.lengths, table, tilings[1])
    return out


def _launch(
    x: Matrix,
    weight: GroupTensor,
    bias: Tensor | None,
    out: Tensor,
    lengths: Tensor,
    table: TileTable,
    tiling: PipelineTiling,
    activation: TileActivation | None = None,
) -> None:
    experts, outputs = len(lengths), weight.shape[0] // len(lengths)
    _hopper_moe_kernel[(min(len(table.experts) * outputs // BLOCK_N.value, sm_count(out.device)),)](
        bias=bias,
        out=out,
        lengths=lengths,
        table=table,
        SIZES=_Sizes(
            experts=experts,
            lanes=triton.next_power_of_2(experts),
            outputs=outputs,
            biases=0 if bias is None else bias.shape[1],
            width=out.shape[-1],
        ),
        ACTIVATION=activation,
        **pipeline_arguments(weight, x, tiling),
    )


@gluon.jit
def _hopper_moe_kernel(
    code_tiles: tma.tensor_descriptor,
    x_tiles: tma.tensor_descriptor,
    more_x_tiles: tma.tensor_descriptor,
    weight: gl.tuple,  # GroupPointers
    bias: gl.tensor,
    out: gl.tensor,
    lengths: gl.tensor,
    table: gl.tuple,  # TileTable
    FORMAT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,  # None for the down GEMM
) -> None:
    """The lengths may be read before the PDL barrier: `gather_tiles` waited for them before it launched any kernel."""
    TILES_N: gl.constexpr = SIZES.outputs // BLOCK_N
    lane = gl.arange(0, SIZES.lanes, gl.BlockedLayout([1], [32], [4], [0]))
    tokens = gl.load(lengths + lane, lane < SIZES.experts, 0, cache_modifier=".cg")
    ring = allocate_ring(code_tiles, x_tiles, more_x_tiles, STAGES)
    tiles_m = gl.cdiv(tokens, BLOCK_M)
    first_expert = gl.sum((gl.associative_scan(tiles_m, 0, _add) <= gl.program_id(0) // TILES_N).to(gl.int32), 0)
    tiles = gl.sum(tiles_m, 0) * TILES_N
    # The fewest programs that need no more rounds. A last round with few programs could not keep memory busy.
    programs = gl.cdiv(gl.maximum(tiles, 1), gl.cdiv(gl.maximum(tiles, 1), gl.num_programs(0)))
    schedule = gl.where(gl.program_id(0) < programs, tiles, 0), programs, first_expert, table
    # The sums went through shared memory, where `warp_specialize` puts its arguments without a barrier of its own.
    tl.debug_barrier()
    gl.warp_specialize(
        [
            (_consume, (ring, schedule, weight, bias, out, 0, BLOCK_M, FORMAT, SIZES, ACTIVATION)),
            (_consume, (ring, schedule, weight, bias, out, HALF_N, BLOCK_M, FORMAT, SIZES, ACTIVATION)),
            (_produce, (ring, schedule, weight, (code_tiles, x_tiles, more_x_tiles), BLOCK_M, FORMAT, SIZES)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _load_expert(table: gl.tuple, tile: gl.tensor, tiles: gl.tensor, TILES_N: gl.constexpr) -> gl.tensor:
    """The expert of a tile, if there is such a tile. It is loaded a tile ahead, so that nothing waits for it."""
    return gl.load(table.experts + tile // TILES_N, tile < tiles, 0)


@gluon.jit
def _produce(
    ring: gl.tuple,
    schedule: gl.tuple,
    weight: gl.tuple,
    sources: gl.tuple,
    BLOCK_M: gl.constexpr,
    FORMAT: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    """Fills the stages in turn. The first codes and scales are loaded while the previous kernel still runs."""
    TILES_N: gl.constexpr = SIZES.outputs // BLOCK_N
    STEPS: gl.constexpr = FORMAT.columns // FORMAT.block_k
    EARLY: gl.constexpr = min(ring[0].shape[0], STEPS)
    tiles, programs, expert, table = schedule
    first, count = expert * SIZES.outputs + gl.program_id(0) % TILES_N * BLOCK_N, 0
    if gl.program_id(0) < tiles:
        prefetch_tile_scales(weight, first, 0, FORMAT)
        for slot in range(EARLY):
            load_codes(ring, sources, slot, first, slot)
    pdl_barrier(True)
    for tile in range(gl.program_id(0), tiles, programs):
        first = expert * SIZES.outputs + tile % TILES_N * BLOCK_N
        expert = _load_expert(table, tile + programs, tiles, TILES_N)
        prefetch_tile_scales(weight, first, 0, FORMAT)
        for step in range(STEPS):
            if count >= EARLY:
                if len(ring[1]) > 1 and step % 2 == 0:  # memory is faster if a row's lines are asked for in pairs
                    wait_until_free(ring, count + 1)
                load_codes(ring, sources, count, first, step)
            load_inputs(ring, sources, count, tile // TILES_N * BLOCK_M, step)
            count += 1


@gluon.jit
def _consume(
    ring: gl.tuple,
    schedule: gl.tuple,
    weight: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    OFFSET: gl.constexpr,  # of this consumer's outputs in a tile
    BLOCK_M: gl.constexpr,
    FORMAT: gl.constexpr,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """What the epilogue needs is loaded before the products. That of each row is spread over the threads."""
    TILES_N: gl.constexpr = SIZES.outputs // BLOCK_N
    STEPS: gl.constexpr = FORMAT.columns // FORMAT.block_k
    # Unless a bias comes between them, one multiplication applies a row's scale and its top-k weight.
    SCALES_FIRST: gl.constexpr = weight.x_scales is not None and (ACTIVATION is not None or bias is not None)
    tiles, programs, following, table = schedule
    count = 0
    pdl_wait(True)
    for tile in range(gl.program_id(0), tiles, programs):
        expert, first = following, tile % TILES_N * BLOCK_N + OFFSET
        following = _load_expert(table, tile + programs, tiles, TILES_N)
        rows: gl.tuple = ()
        for part in gl.static_range(len(ring[1])):
            row = row_range(tile // TILES_N * BLOCK_M + part * ring[1][0].shape[1], ring[1][part])
            rows += (_load_rows(table, weight, row, ACTIVATION),)
        output = first + gl.arange(
            0, HALF_N, gl.SliceLayout(1, mma_layout(ring[1][0].shape[1], ring[1][0].dtype.primitive_bitwidth))
        )
        biases = None if bias is None else gl.load(bias + expert * SIZES.biases + output, output < SIZES.biases, 0.0)
        weight_row = expert * SIZES.outputs + first
        sums = multiply(ring, count, weight, weight_row, 0, STEPS, OFFSET, FORMAT)
        count += STEPS
        for part in gl.static_range(len(sums)):
            targets, x_scales, topk_weights = rows[part]
            acc = finish_sums(sums[part], x_scales if SCALES_FIRST else None, weight, weight_row, biases)
            if ACTIVATION is None:
                acc = scale_rows(acc, topk_weights if SCALES_FIRST else topk_weights * x_scales)
            _store(out, acc, targets, first, SIZES.width, ACTIVATION)


@gluon.jit
def _load_rows(table: gl.tuple, weight: gl.tuple, row: gl.tensor, ACTIVATION: gl.constexpr) -> gl.tuple:
    """Each row's place in the result, its scale and its top-k weight. Those that do not apply are 1."""
    x_scales = 1.0 if weight.x_scales is None else gl.load(weight.x_scales + row)
    targets, topk_weights = row, 1.0
    if ACTIVATION is None:
        targets, topk_weights = gl.load(table.targets + row), gl.load(table.topk_weights + row)
    return targets, x_scales, topk_weights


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
        upper, lower = halve_rows(tile)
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
