"""The MoE GEMM: a grouped GEMM over all experts in one launch, and the fused MoE layer that is built from it.

The experts' queues are cut into tiles of rows, and each program finds its own tile. As in the split-K GEMM, the weight
is the left operand, so a tile may have as few as 16 rows. On Hopper, long queues of group-quantized experts go to
`moe_gemm_hopper.py`.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.elementwise import pad_rows
from kvrelay.engine.kernels.gemm import GATE_INTERLEAVE
from kvrelay.engine.kernels.group_gemm import NO_GROUP, check_group_weight, group_arguments, group_tiling, takes_fp8
from kvrelay.engine.kernels.group_tiles import group_matmul, prefetch_scales
from kvrelay.engine.kernels.linear import quantize_like, takes_fp8_inputs
from kvrelay.engine.kernels.moe_gemm_hopper import hopper_expert_gemms, hopper_tilings
from kvrelay.engine.kernels.moe_routing import ExpertQueues, queue_tokens, route_tokens
from kvrelay.engine.kernels.moe_tiles import (
    TileActivation,
    activate_tile,
    count_load,
    find_tile,
    most_tiles,
    quantize_tiles,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options, prefetch
from kvrelay.engine.layers.moe import (
    SWIGLU,
    ExpertLoadCounter,
    ExpertOptions,
    ExpertWeights,
    MoE,
    MoEGate,
    RoutedExperts,
)
from kvrelay.engine.quantization import (
    Matrix,
    dequantized,
    map_tensors,
    scales_of,
    shape_of,
    split_rows,
    values_of,
)
from kvrelay.engine.sizing import EXPERT_ALIGNMENT, padded_expert_size
from kvrelay.protocol.errors import StartupError

# By block_m, for the gate-up GEMM and the down GEMM: (block_n, block_k in bytes, stages, warps).
# None takes over 97 KiB of shared memory, so that on Hopper one program loads while another stores.
_TILINGS = {
    16: ((64, 256, 4, 4), (64, 256, 4, 4)),
    32: ((64, 256, 3, 4), (64, 256, 4, 4)),
    64: ((128, 128, 4, 4), (128, 128, 4, 4)),
    128: ((128, 128, 3, 4), (128, 128, 3, 4)),
}
_NARROW_EXPERT = 512  # up to this width, the down GEMM in block FP8 has so few steps that wider tiles are faster
_SPLIT_STEPS = 16  # the fewest that are worth splitting


class MoETiling(NamedTuple):
    block_m: int  # rows
    block_n: int  # outputs
    block_k: int  # inputs
    stages: int
    warps: int
    splits: int = 1  # of the inputs


# On Hopper, the gate-up GEMM of 16-bit experts is faster in these tiles if the queues have this many rows on average.
_WIDE_TILING, _LONG_QUEUE = MoETiling(block_m=128, block_n=256, block_k=64, stages=4, warps=8), 400
_MAX_IDLE_SMS = 4


def triton_moe(
    shape: MoEConfig,
    router: MoEGate,
    experts: Iterable[ExpertWeights],
    load_counter: ExpertLoadCounter,
    layer: int,
    options: ExpertOptions = SWIGLU,
) -> MoE:
    """An MoE layer whose launches depend only on the number of rows, so that a CUDA graph can hold them.

    It returns partial sums for each of a token's experts. The next norm adds them, in a fixed order.
    """
    hidden, counts = options.latent_size or router.weight.shape[1], load_counter.layer_counts(layer)
    stack = ExpertStack(shape, experts, hidden, counts, options)

    def run(x: Matrix, _: Tensor | None, router_input: Tensor | None = None, given_ids: Tensor | None = None) -> Tensor:
        router_input = dequantized(x) if router_input is None else router_input
        return stack.run(stack.pad(x), route_tokens(shape, router_input, router, load_counter.real_rows, given_ids))

    zeros = router.weight.new_zeros
    load_counter.run_padding = lambda rows: run(zeros(rows, hidden), None, zeros(rows, router.weight.shape[1]))
    return run


def triton_experts(
    shape: MoEConfig,
    experts: Iterable[ExpertWeights],
    hidden: int,
    load_counter: ExpertLoadCounter,
    layer: int,
    options: ExpertOptions,
) -> RoutedExperts:
    """The experts of `triton_moe`, for a model that does its own routing."""
    counts = load_counter.layer_counts(layer)
    stack = ExpertStack(shape, experts, hidden, counts, options)

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return stack.run(stack.pad(x), queue_tokens(shape.count, topk_ids, topk_weights, load_counter.real_rows))

    def run_padding(rows: int) -> None:
        topk_ids = counts.new_zeros(rows, shape.per_token)
        run(counts.new_zeros(rows, hidden, dtype=stack.dtype), topk_ids, topk_ids.float())

    load_counter.run_padding = run_padding
    return run


class ExpertStack:
    """The stacked weights of a layer's experts, and the two GEMMs on them."""

    def __init__(
        self, shape: MoEConfig, experts: Iterable[ExpertWeights], hidden: int, counts: Tensor, options: ExpertOptions
    ) -> None:
        if hidden % EXPERT_ALIGNMENT:
            raise StartupError(
                f"on a GPU, experts need a hidden size that is a multiple of {EXPERT_ALIGNMENT}, not {hidden}"
            )
        self._shape, self._hidden, self._counts, self._options = shape, hidden, counts, options
        count = shape.count + shape.shared_experts
        self._gate_up, self._down = _stack_experts(experts, count, shape.width, hidden, options)
        gate_up_rows, self._padded_hidden = shape_of(self._gate_up)
        self._outputs, self.dtype = gate_up_rows // count, self._down.dtype
        self._suits_wide_tiles = (
            isinstance(self._gate_up, Tensor)
            and self.dtype.itemsize == 2
            and self._outputs % _WIDE_TILING.block_n == 0
            and self._padded_hidden % _WIDE_TILING.block_k == 0
            and compute_capability_major(counts.device) == HOPPER
        )

    def pad(self, x: Matrix) -> Matrix:
        return pad_rows(dequantized(x), self._padded_hidden) if self._padded_hidden > self._hidden else x

    def run(self, x: Matrix, queues: ExpertQueues, whole: MoEConfig | None = None, out: Tensor | None = None) -> Tensor:
        """The partial sums, in `out` if that is given. For only some of a layer's experts, `whole` is its shape."""
        gate_up, down, options, shape = self._gate_up, self._down, self._options, whole or self._shape
        x, rows = quantize_like(x, gate_up), len(queues.topk_weights)
        mean_queue = rows * shape.per_token / shape.count
        if (
            isinstance(gate_up, GroupTensor)
            and isinstance(down, GroupTensor)
            and (tilings := hopper_tilings(gate_up, down, len(queues.lengths), mean_queue))
        ):
            out = self._new_outputs(queues) if out is None else out
            return hopper_expert_gemms(x, gate_up, down, queues, tilings, self._counts, out, options)

        block_m = choose_block_m(shape, rows, x.dtype)
        expected_tiles = self._shape.count * (1 + int(mean_queue) // block_m) if whole else None
        if mean_queue >= _LONG_QUEUE and self._suits_wide_tiles:
            inner = gate_up_gemm(x, gate_up, queues, _WIDE_TILING, options, expected_tiles or self._wave_tiles())
        else:
            tiling = choose_tiling(gate_up, block_m, self._outputs, is_down=False)
            inner = gate_up_gemm(x, gate_up, queues, tiling, options, expected_tiles)
        inputs = quantize_tiles(inner, queues.lengths, block_m) if takes_fp8_inputs(down) else inner
        tiling = choose_tiling(down, block_m, self._padded_hidden, is_down=True)
        if out is None:
            tiling = tiling._replace(splits=choose_splits(down, queues, tiling))
            out = self._new_outputs(queues, tiling.splits)
        return down_gemm(inputs, down, queues, tiling, self._counts, out, options.down_bias, expected_tiles)

    def _wave_tiles(self) -> int | None:
        """How many wide tiles of rows give each SM one program, or None if that would leave many SMs idle."""
        tiles, idle = divmod(sm_count(self._counts.device), self._outputs // _WIDE_TILING.block_n)
        return tiles if idle <= _MAX_IDLE_SMS else None

    def _new_outputs(self, queues: ExpertQueues, splits: int = 1) -> Tensor:
        rows, slots = queues.topk_weights.shape
        return queues.topk_weights.new_empty(splits * slots, rows, self._hidden, dtype=self.dtype)


def choose_block_m(shape: MoEConfig, rows: int, dtype: torch.dtype) -> int:
    """Twice the average queue length, so that most experts' weights are read once."""
    wanted = triton.next_power_of_2(triton.cdiv(2 * rows * shape.per_token, shape.count))
    return min(max(16, int(wanted)), 32 if dtype == torch.float32 else 128)


def choose_tiling(weight: Matrix, block_m: int, outputs: int, is_down: bool) -> MoETiling:
    """The tiling of the stacked `weight`, in which each expert has `outputs` rows."""
    if isinstance(weight, GroupTensor):
        _, block_n, block_k, stages, warps, *_ = group_tiling(weight, block_m, math.gcd(outputs, 128))
        if is_down and block_m == 16 and takes_fp8(weight) and weight.shape[1] <= _NARROW_EXPERT:
            block_n, stages = math.gcd(outputs, 128), 3
        return MoETiling(block_m, block_n, block_k, stages, warps)
    values, (block_n, block_bytes, stages, warps) = values_of(weight), _TILINGS[block_m][is_down]
    block_k = math.gcd(block_bytes // values.itemsize, values.shape[1])
    return MoETiling(block_m, math.gcd(block_n, outputs), block_k, stages, warps)


def choose_splits(down: Matrix, queues: ExpertQueues, tiling: MoETiling) -> int:
    """Splits the down GEMM of group-quantized experts if it has many steps, and too few programs for the card."""
    if not isinstance(down, GroupTensor) or tiling.block_m > 16 or down.shape[1] < _SPLIT_STEPS * tiling.block_k:
        return 1
    programs = most_tiles(queues, tiling.block_m) * down.shape[0] // (len(queues.lengths) * tiling.block_n)
    return 2 if programs < 2 * sm_count(down.values.device) else 1


def _stack_experts(
    experts: Iterable[ExpertWeights], count: int, width: int, hidden: int, options: ExpertOptions
) -> tuple[Matrix, Matrix]:
    """Stacks all experts' weights into two matrices, padded with zeros. Each expert is moved in as it is loaded."""
    rest = iter(experts)
    first = next(rest)
    group_size = matrix.group_size if isinstance(matrix := first.down.matrix, GroupTensor) else None
    width, hidden = (padded_expert_size(size, group_size) for size in (width, hidden))
    outputs = width if options.activation == "relu2" else 2 * width
    gate_up_weights = _empty_like(first.gate_up.matrix, count * outputs, hidden)
    down_weights = _empty_like(first.down.matrix, count * hidden, width)
    views = split_rows(gate_up_weights, [outputs] * count), split_rows(down_weights, [hidden] * count)
    for expert, gate_up, down in zip(chain([first], rest), *views, strict=True):
        expert.gate_up.move_into(gate_up, GATE_INTERLEAVE.value if len(expert.gate_up.slots) > 1 else None)
        expert.down.move_into(down)
    return gate_up_weights, down_weights


def _empty_like(like: Matrix, *shape: int) -> Matrix:
    if not isinstance(like, GroupTensor):
        return map_tensors(lambda each: each.new_empty(shape[: each.dim()]), like)
    stacked = like.new_empty(*shape)
    check_group_weight(stacked)
    return stacked


def _weight_arguments(weight: Matrix, x: Matrix, tiling: MoETiling) -> tuple[Any, dict[str, Any]]:
    """The kernels' `weight_tiles`, and their arguments for a group-quantized weight. One of the two is empty."""
    if isinstance(weight, GroupTensor):
        return None, group_arguments(weight, x, tiling.block_n, tiling.block_k)
    return _tile_source(values_of(weight), tiling.block_n, tiling.block_k), NO_GROUP


def gate_up_gemm(
    x: Matrix,
    weight: Matrix,
    queues: ExpertQueues,
    tiling: MoETiling,
    options: ExpertOptions = SWIGLU,
    expected_tiles: int | None = None,
) -> Tensor:
    """The first MoE GEMM, fused with the activation. `weight` stacks the experts, with gate and up rows interleaved.

    Returns [tiles * block_m, width]: each expert's rows in queue order, padded to whole tiles. With `expected_tiles`,
    only so many are launched, and their programs loop over any more.
    """
    (rows, hidden), weights, experts = values_of(x).shape, values_of(weight), len(queues.lengths)
    outputs, tiles = len(weights) // experts, most_tiles(queues, tiling.block_m)
    width, bias = outputs if options.activation == "relu2" else outputs // 2, options.gate_up_bias
    out = weights.new_empty(tiles * tiling.block_m, width, dtype=x.dtype)
    row_scales, output_scales = scales_of(x, weight)
    weight_tiles, group = _weight_arguments(weight, x, tiling)
    _gate_up_kernel[(outputs // tiling.block_n, expected_tiles or tiles)](
        weight_tiles,
        values_of(x),
        row_scales,
        output_scales,
        bias,
        out,
        queues.lengths,
        queues.entries,
        rows,
        ACTIVATION=TileActivation.of(options),
        BIASES=0 if bias is None else bias.shape[1],
        SLOTS=queues.topk_weights.shape[1],
        EXPERTS=experts,
        EXPERTS_POW2=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=hidden,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        LOOPS=bool(expected_tiles),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        **group,
        **pdl_options(out.device),
    )
    return out


def down_gemm(
    x: Matrix,
    weight: Matrix,
    queues: ExpertQueues,
    tiling: MoETiling,
    counts: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    expected_tiles: int | None = None,
) -> Tensor:
    """The second MoE GEMM, on the output of `gate_up_gemm`. It fills `out`, [splits * slots, rows, hidden].

    The results are multiplied by the top-k weights. It also adds the queue lengths to `counts`, the layer's expert
    load. Padded outputs are left out.
    """
    inputs, weights, experts = values_of(x), values_of(weight), len(queues.lengths)
    (rows, slots), outputs = queues.topk_weights.shape, len(weights) // experts
    row_scales, output_scales = scales_of(x, weight)
    weight_tiles, group = _weight_arguments(weight, x, tiling)
    _down_kernel[(outputs // tiling.block_n, expected_tiles or len(inputs) // tiling.block_m, tiling.splits)](
        weight_tiles,
        inputs if weight_tiles is None else _tile_source(inputs, tiling.block_m, tiling.block_k),
        weights,
        row_scales,
        output_scales,
        bias,
        out,
        queues.lengths,
        queues.entries,
        queues.topk_weights,
        counts,
        rows,
        SLOTS=slots,
        ROUTED=counts.shape[1],
        EXPERTS=experts,
        EXPERTS_POW2=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        HIDDEN=out.shape[2],
        INPUTS=inputs.shape[1],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        SPLITS=tiling.splits,
        LOOPS=bool(expected_tiles),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        **group,
        **pdl_options(out.device),
    )
    return out


def _tile_source(matrix: Tensor, rows: int, columns: int) -> Tensor | TensorDescriptor:
    """The kernel argument for `_load_tile`. Before Hopper there is no TMA, and descriptors compile to scalar loads."""
    has_tma = compute_capability_major(matrix.device) >= HOPPER
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if has_tma else matrix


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
def _count_turns(lengths: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """How many tiles this program has, if the launch has fewer programs than tiles."""
    return tl.cdiv(tl.sum(tl.cdiv(lengths, BLOCK_M)) - tl.program_id(1), tl.num_programs(1))


@triton.jit(do_not_specialize=["rows"])
def _gate_up_kernel(
    weight_tiles: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    group: tl.tuple,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BIASES: tl.constexpr,  # of an expert: its outputs without padding
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_barrier(PDL)
    lane = tl.arange(0, EXPERTS_POW2)
    tokens = tl.load(lengths + lane, lane < EXPERTS, 0)
    expert, begin, length = find_tile(tokens, tl.program_id(1), BLOCK_M)
    if length == 0:
        return

    TILE_WIDTH: tl.constexpr = BLOCK_N if ACTIVATION.kind == "relu2" else BLOCK_N // 2
    WIDTH: tl.constexpr = OUTPUTS // BLOCK_N * TILE_WIDTH
    for turn in range(_count_turns(tokens, BLOCK_M) if LOOPS else 1):
        tile = tl.program_id(1) + turn * tl.num_programs(1)
        if LOOPS:
            expert, begin, length = find_tile(tokens, tile, BLOCK_M)
        position, first = begin + tl.arange(0, BLOCK_M), expert * OUTPUTS + tl.program_id(0) * BLOCK_N
        if PDL and FORMAT is not None:
            prefetch_scales(group, first, 0, 1, FORMAT, BLOCK_N)
        row = tl.load(entries + expert * rows + position, position < length, 0) // SLOTS
        if FORMAT is not None:
            acc = group_matmul(group, first, x, row, position < length, 0, 1, FORMAT, BLOCK_N)
        else:
            row_inputs = x + row[:, None].to(tl.int64) * INPUTS + tl.arange(0, BLOCK_K)[None, :]
            acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
            for start in range(0, INPUTS, BLOCK_K):
                inputs = tl.load(row_inputs + start, position[:, None] < length, 0.0)
                weights = _load_tile(weight_tiles, first, start, BLOCK_N, BLOCK_K, INPUTS)
                acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
        acc = tl.trans(acc)
        if row_scales is not None:
            acc *= tl.load(row_scales + row)[:, None] * tl.load(output_scales + first + tl.arange(0, BLOCK_N))[None, :]
        if bias is not None:
            acc += _load_bias(bias, expert, BIASES, BLOCK_N)
        acc = activate_tile(acc, ACTIVATION)
        corner = out + tile.to(tl.int64) * (BLOCK_M * WIDTH) + tl.program_id(0) * TILE_WIDTH
        tl.store(corner + tl.arange(0, BLOCK_M)[:, None] * WIDTH + tl.arange(0, TILE_WIDTH)[None, :], acc)


@triton.jit
def _load_bias(bias: tl.tensor, expert: tl.tensor, BIASES: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    return tl.load(bias + expert * BIASES + output, output < BIASES, 0.0)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _down_kernel(
    weight_tiles: tl.tensor,
    x_tiles: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    group: tl.tuple,
    FORMAT: tl.constexpr,
    SLOTS: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_POW2: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,  # the outputs without padding
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    LOOPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The queues may be read before the PDL barrier: `_gate_up_kernel` waited for them before launching this one."""
    lane, split = tl.arange(0, EXPERTS_POW2), tl.program_id(2) if SPLITS > 1 else 0
    tokens = tl.load(lengths + lane, lane < EXPERTS, 0, cache_modifier=".cg")
    if tl.program_id(0) + tl.program_id(1) + split == 0:
        count_load(counts, tokens, ROUTED)
    expert, begin, length = find_tile(tokens, tl.program_id(1), BLOCK_M)
    position, first = begin + tl.arange(0, BLOCK_M), expert * OUTPUTS + tl.program_id(0) * BLOCK_N
    entry = tl.load(entries + expert * rows + position, position < length, 0, cache_modifier=".cg")
    if PDL and length > 0:
        if FORMAT is not None:
            prefetch_scales(group, first, split, SPLITS, FORMAT, BLOCK_N)
        else:  # only each row's first line, as more would slow the gate-up GEMM
            prefetch(weight + (first + tl.arange(0, BLOCK_N)).to(tl.int64) * INPUTS)
    pdl_barrier(PDL)
    if length == 0:
        return

    for turn in range(_count_turns(tokens, BLOCK_M) if LOOPS else 1):
        tile = tl.program_id(1) + turn * tl.num_programs(1)
        if LOOPS:
            expert, begin, length = find_tile(tokens, tile, BLOCK_M)
            position, first = begin + tl.arange(0, BLOCK_M), expert * OUTPUTS + tl.program_id(0) * BLOCK_N
            entry = tl.load(entries + expert * rows + position, position < length, 0)
        routing_weights = tl.load(topk_weights + entry)
        if FORMAT is not None:
            row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
            acc = group_matmul(group, first, x_tiles, row, position < length, split, SPLITS, FORMAT, BLOCK_N)
        else:
            acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
            for start in range(0, INPUTS, BLOCK_K):
                inputs = _load_tile(x_tiles, tile * BLOCK_M, start, BLOCK_M, BLOCK_K, INPUTS)
                weights = _load_tile(weight_tiles, first, start, BLOCK_N, BLOCK_K, INPUTS)
                acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
        acc, factors = tl.trans(acc), routing_weights
        if row_scales is not None:
            factors *= tl.load(row_scales + tile * BLOCK_M + tl.arange(0, BLOCK_M))
            acc *= tl.load(output_scales + first + tl.arange(0, BLOCK_N))[None, :]
        acc *= factors[:, None]
        if bias is not None and split == 0:
            acc += routing_weights[:, None] * _load_bias(bias, expert, HIDDEN, BLOCK_N)
        output, stored = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], position[:, None] < length
        if HIDDEN < OUTPUTS:
            stored &= output < HIDDEN
        target = (split * SLOTS + entry % SLOTS) * rows + entry // SLOTS
        tl.store(out + target.to(tl.int64)[:, None] * HIDDEN + output, acc, stored)
