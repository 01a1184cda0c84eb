"""The experts' queues as tiles of rows: what the MoE GEMMs share, and the kernels that prepare their inputs."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.devices import sm_count
from kvrelay.engine.kernels.elementwise import activate, allocate_rows, fp8_scale
from kvrelay.engine.kernels.gemm import GATE_INTERLEAVE
from kvrelay.engine.kernels.moe_routing import ExpertQueues
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.moe import ClampedSwiGLU, ExpertOptions
from kvrelay.engine.quantization import Fp8Tensor, Matrix, values_of

_PROGRAMS_PER_SM = 8
_GATHERED_BYTES = 16384  # by one program at a time
_QUANTIZED_VALUES = 4096  # likewise


class TileTable(NamedTuple):
    """What the tiles hold. Only the tiles in use are written."""

    experts: Tensor  # [tiles]
    targets: Tensor  # [tiles * block_m]: a row's place in the layer's output, `slot * rows + row`, or -1 for padding
    topk_weights: Tensor  # [tiles * block_m]


class TileActivation(NamedTuple):
    """The activation of `ExpertOptions`, as a kernel's constant."""

    kind: str  # "clamped" for `ClampedSwiGLU`
    alpha: float | None
    limit: float | None

    @classmethod
    def of(cls, options: ExpertOptions) -> "TileActivation":
        if isinstance(options.activation, ClampedSwiGLU):
            return cls("clamped", *options.activation)
        return cls(options.activation, None, options.limit)


def most_tiles(queues: ExpertQueues, block_m: int) -> int:
    entries = queues.topk_weights.numel()
    return min(entries, (entries + len(queues.lengths) * (block_m - 1)) // block_m)


def gather_tiles(x: Matrix, queues: ExpertQueues, block_m: int, counts: Tensor) -> tuple[Matrix, TileTable]:
    """Copies each expert's rows into whole tiles, for TMA cannot gather. It adds the queue lengths to `counts`."""
    inputs, tiles, experts = values_of(x), most_tiles(queues, block_m), len(queues.lengths)
    size, integers = tiles * block_m, queues.lengths.new_empty
    table = TileTable(integers(tiles), integers(size), queues.topk_weights.new_empty(size))
    values = inputs.new_empty(size, inputs.shape[1])
    scales = x.scales.new_empty(size) if isinstance(x, Fp8Tensor) else None
    block = triton.next_power_of_2(inputs.shape[1])
    rows = math.gcd(8, max(1, _GATHERED_BYTES // (block * inputs.itemsize)))
    _gather_kernel[(_count_programs(size // rows, inputs.device),)](
        inputs,
        x.scales if isinstance(x, Fp8Tensor) else None,
        *queues,
        values,
        scales,
        table,
        counts,
        len(inputs),
        block_m,
        SLOTS=queues.topk_weights.shape[1],
        ROUTED=counts.shape[1],
        EXPERTS=experts,
        EXPERTS_POW2=triton.next_power_of_2(experts),
        WIDTH=inputs.shape[1],
        ROWS=rows,
        BLOCK=block,
        **pdl_options(inputs.device),
    )
    return values if scales is None else Fp8Tensor(values, scales, x.dtype), table


def quantize_tiles(inner: Tensor, lengths: Tensor, block_m: int) -> Matrix:
    """Quantizes the rows of the tiles that are in use, and leaves the rest."""
    out, values, scales = allocate_rows(inner, inner.shape[1], fp8=True)
    block = triton.next_power_of_2(inner.shape[1])
    rows = math.gcd(block_m, max(1, _QUANTIZED_VALUES // block))
    _quantize_kernel[(_count_programs(len(inner) // rows, inner.device),)](
        inner,
        values,
        scales,
        lengths,
        block_m,
        EXPERTS=len(lengths),
        EXPERTS_POW2=triton.next_power_of_2(len(lengths)),
        WIDTH=inner.shape[1],
        ROWS=rows,
        BLOCK=block,
        **pdl_options(inner.device),
    )
    return out


def _count_programs(parts: int, device: torch.device) -> int:
    """How many parts are in use is known only on the device, so as many programs as fit on it loop over them."""
    return min(parts, _PROGRAMS_PER_SM * sm_count(device))


@triton.jit
def find_tile(lengths: tl.tensor, tile: tl.tensor, block_m: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its offset in the queue, and the queue's length. Zeros past the last tile."""
    tiles = tl.cdiv(lengths, block_m)
    index = tile - (tl.cumsum(tiles) - tiles)
    is_own = (index >= 0) & (index < tiles)
    expert = tl.sum(tl.where(is_own, tl.arange(0, lengths.shape[0]), 0))
    return expert, tl.sum(tl.where(is_own, index, 0)) * block_m, tl.sum(tl.where(is_own, lengths, 0))


@triton.jit
def count_load(counts: tl.tensor, lengths: tl.tensor, ROUTED: tl.constexpr) -> None:
    """Adds the queue lengths to a layer's `ExpertLoadCounter.counts`."""
    lane = tl.arange(0, lengths.shape[0])
    tl.atomic_add(counts + lane, lengths, lane < ROUTED, sem="relaxed")
    tl.atomic_add(counts + ROUTED + lane, tl.minimum(lengths, 1), lane < ROUTED, sem="relaxed")


@triton.jit
def activate_tile(acc: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation of [rows, outputs]. One with a gate halves the outputs."""
    ROWS: tl.constexpr = acc.shape[0]
    PAIRS: tl.constexpr = acc.shape[1] // 2
    KIND: tl.constexpr = ACTIVATION.kind
    LIMIT: tl.constexpr = ACTIVATION.limit
    if KIND == "relu2":
        result = tl.where(acc < 0, 0.0, acc * acc)
    elif KIND == "clamped":
        gate, up = tl.split(tl.reshape(acc, [ROWS, PAIRS, 2]))
        gate = tl.minimum(gate, LIMIT)
        result = (tl.clamp(up, -LIMIT, LIMIT) + 1) * gate * tl.sigmoid(ACTIVATION.alpha * gate)
    else:
        runs = tl.reshape(acc, [ROWS, PAIRS // GATE_INTERLEAVE, 2, GATE_INTERLEAVE])
        gate, up = tl.split(tl.permute(runs, (0, 1, 3, 2)))
        if LIMIT is not None:
            gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
        result = tl.reshape(activate(gate, KIND) * up, [ROWS, PAIRS])
    return result


@triton.jit(do_not_specialize=["rows", "block_m"])
def _gather_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    topk_weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tuple,  # TileTable
    counts: tl.tensor,
    rows: tl.tensor,
    block_m: tl.tensor,
    SLOTS: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    lane = tl.arange(0, EXPERTS_POW2)
    pdl_barrier(PDL)
    tokens = tl.load(lengths + lane, lane < EXPERTS, 0)
    used = tl.sum(tl.cdiv(tokens, block_m))
    if tl.program_id(0) == 0:
        count_load(counts, tokens, ROUTED)
    for first in range(tl.program_id(0) * ROWS, used * block_m, tl.num_programs(0) * ROWS):
        expert, begin, length = find_tile(tokens, first // block_m, block_m)
        place, position = first + tl.arange(0, ROWS), begin + first % block_m + tl.arange(0, ROWS)
        is_real = position < length
        entry = tl.load(entries + expert * rows + position, is_real, 0)
        row, column = entry // SLOTS, tl.arange(0, BLOCK)[None, :]
        copied = is_real[:, None] & (column < WIDTH)
        block = tl.load(x + row[:, None].to(tl.int64) * WIDTH + column, copied)
        weights = tl.load(topk_weights + entry)
        if scales is not None:
            tl.store(scales + place, tl.load(x_scales + row))
        tl.store(table.experts + first // block_m, expert, first % block_m == 0)
        tl.store(table.targets + place, tl.where(is_real, entry % SLOTS * rows + row, -1))
        tl.store(table.topk_weights + place, weights)
        tl.store(values + place[:, None].to(tl.int64) * WIDTH + column, block, copied)


@triton.jit(do_not_specialize=["block_m"])
def _quantize_kernel(
    inner: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    lengths: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The lengths may be read before the PDL barrier: the gate-up GEMM waited for them before launching this one."""
    lane, column = tl.arange(0, EXPERTS_POW2), tl.arange(0, BLOCK)[None, :]
    used = tl.sum(tl.cdiv(tl.load(lengths + lane, lane < EXPERTS, 0, cache_modifier=".cg"), block_m))
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    for first in range(tl.program_id(0) * ROWS, used * block_m, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)
        at = row[:, None].to(tl.int64) * WIDTH + column
        block = tl.load(inner + at, column < WIDTH, 0.0).to(tl.float32)
        scale = fp8_scale(block)
        tl.store(scales + row, scale)
        tl.store(values + at, block * (1 / scale)[:, None], column < WIDTH)
