"""The LoRA kernels: shrink (down to the adapter's rank), expand (up into a layer's outputs), and a GEMM fused with it.

Rows are taken in groups. A group's table lists the slots that its rows use. Each of those slots is multiplied with all
of the group's rows, and a mask keeps its own. So a step reads each adapter once, and needs no sorting.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.checkpoint.lora import RANK_CHUNK
from kvrelay.engine.batch import GraphSize, HostBatch, Ints, StepMetadata, TableCapacity
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels import linear
from kvrelay.engine.kernels.gemm import GATE_INTERLEAVE, gemm_epilogue, split_bounds
from kvrelay.engine.kernels.group_gemm import NO_GROUP, group_arguments, group_tiling
from kvrelay.engine.kernels.group_tiles import group_matmul
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_launch_dependents, pdl_options, pdl_wait, prefetch
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear
from kvrelay.engine.layers.lora import NO_ADAPTER, LoRABackend, LoRAWeights
from kvrelay.engine.quantization import Fp8Tensor, Matrix, scales_of, values_of

GROUP_ROWS, CHUNK = tl.constexpr(128), tl.constexpr(RANK_CHUNK)  # rows per group, and LoRA ranks per chunk
TABLE_HEADER = tl.constexpr(2)  # a group's table is: its number of slots, the most chunks that any has, then the slots

_SHRINK_ROWS, _SHRINK_BYTES = 32, 256  # rows per program, and bytes of each row per iteration
_SHRINK_SLOTS = 8  # in parallel; with more, each program loops over several


_SHRINK_SPLITS = 8  # so that even one adapter's shrink is spread over several SMs
_SHARED_BYTES = 180_000  # leaves enough shared memory for a program of the shrink kernel on the same SM


_FEW_ROWS = 512  # up to this many rows, the shrink is split-K, or most SMs would have no work


class LoRAMapping(NamedTuple):
    """Which adapter each row of a step uses."""

    slots: Tensor  # [rows]
    groups: Tensor  # [groups, TABLE_HEADER + the bank's slots], flat


class LoRAShape(NamedTuple):
    """The compile-time shape of a layer's LoRA weights."""

    slots: int
    chunks: int
    inputs: int
    outputs: int
    projections: int
    second: int  # the first output of the second projection
    third: int
    is_interleaved: bool  # gate and up outputs alternate every `GATE_INTERLEAVE`


class TritonLoRA(LoRABackend):
    """Linear layers with LoRA on a GPU. Each batch size has one CUDA graph with adapters and one without."""

    padding = {"slots": NO_ADAPTER, "last_slots": NO_ADAPTER}
    is_movable = True

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        def table(rows: int) -> int:
            return int(-(-rows // GROUP_ROWS.value) * (TABLE_HEADER.value + self.bank.capacity.slots))

        rows, spans, _ = size
        return [{}, {"slots": rows, "groups": table(rows), "last_slots": spans, "last_groups": table(spans)}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        if (last := self.span_slots(host_batch)) is None:
            return StepMetadata({})
        row_slots, last_groups = last[host_batch.row_spans], group_tables(last, self.bank.capacity.slots)
        groups = last_groups if host_batch.only_single_tokens else group_tables(row_slots, self.bank.capacity.slots)
        return StepMetadata(
            {"slots": row_slots[:, 0], "groups": groups, "last_slots": last[:, 0], "last_groups": last_groups}
        )

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._mapping = LoRAMapping(tables["slots"], tables["groups"]) if tables else None
        self._last_mapping = LoRAMapping(tables["last_slots"], tables["last_groups"]) if tables else None

    def keep_last_rows(self) -> None:
        self._mapping = self._last_mapping

    def linear(self, lora: LoRAWeights, projection: Projection) -> Linear:
        weight, bias = projection.weight, projection.bias
        base, tiling = linear.linear(projection), linear.splitk_tiling(weight, max_splits=1)

        def run(x: Matrix) -> Tensor:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                return fused_lora_gemm(
                    linear.quantize_like(x, weight),
                    weight,
                    bias,
                    lora,
                    mapping,
                    block_n=tiling.block_n,
                    splits=tiling.splits,
                )[0]
            return _add_lora(base(x), x, lora, mapping)

        return run

    def row_parallel_linear(self, lora: LoRAWeights, projection: Projection) -> RowParallelLinear:
        weight, bias = projection.weight, projection.bias
        base, tiling = linear.row_parallel_linear(projection), linear.splitk_tiling(weight, max_splits=4)

        def run(x: Matrix, residual: Tensor | None) -> Tensor:
            if not (mapping := self._mapping):
                return base(x, residual)
            if tiling and _is_one_group(x):
                return fused_lora_gemm(
                    linear.quantize_like(x, weight),
                    weight,
                    bias,
                    lora,
                    mapping,
                    block_n=tiling.block_n,
                    splits=tiling.splits,
                )
            partials = base(x, residual)
            _add_lora(partials[0] if len(partials) or residual is None else residual, x, lora, mapping)
            return partials

        return run

    def gated_linear(self, lora: LoRAWeights, projection: Projection, activation: Activation) -> GatedLinear:
        base = linear.TritonGatedLinear(projection, activation)
        weight, bias, tiling = base.weight, base.bias, base.tiling

        def run(x: Matrix) -> Matrix:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                x = linear.quantize_like(x, weight)
                return fused_lora_gemm(
                    x, weight, bias, lora, mapping, block_n=tiling.block_n, splits=tiling.splits, activation=activation
                )[0]
            return base.act_and_mul(_add_lora(linear.cublas_gemm(x, weight, bias), x, lora, mapping, bool(tiling)))

        return run


def group_tables(row_slots: Ints, slots: int) -> Ints:
    """Builds each group's table of the slots in use, from each row's (slot, chunks)."""
    group = np.arange(len(row_slots)) // GROUP_ROWS.value
    chunks = np.zeros((group[-1] + 1, slots + 1), np.int32)  # the last column is the base model's
    chunks[group, row_slots[:, 0]] = row_slots[:, 1]
    is_unused = chunks[:, :slots] == 0
    used_first = np.argsort(is_unused, axis=1, kind="stable")
    return np.column_stack([slots - is_unused.sum(1), chunks.max(1), used_first]).astype(np.int32)


def _is_one_group(x: Matrix) -> bool:
    """Whether the rows fit one tile of the fused GEMM. In float32, a whole group would not fit into the registers."""
    return len(values_of(x)) <= (32 if x.dtype == torch.float32 else int(GROUP_ROWS.value))


def _add_lora(out: Tensor, x: Matrix, lora: LoRAWeights, mapping: LoRAMapping, is_interleaved: bool = False) -> Tensor:
    splits = 4 if len(out) <= _FEW_ROWS else 1
    return lora_expand(out, lora_shrink(x, lora, mapping, splits), lora, mapping, is_interleaved)


def _shape_of(lora: LoRAWeights, is_interleaved: bool = False) -> LoRAShape:
    (slots, chunks, projections, _, inputs), outputs = lora.a.shape, lora.bounds[-1]
    second, third = [*lora.bounds[1:], outputs][:2]
    return LoRAShape(slots, chunks, inputs, outputs, projections, second, third, is_interleaved)


def lora_shrink(x: Matrix, lora: LoRAWeights, mapping: LoRAMapping, splits: int = 1) -> Tensor:
    """LoRA shrink, x @ A.T, as split-K partial sums: [rows, chunks, projections, splits, RANK_CHUNK].

    Entries that belong to no adapter are left uninitialized.
    """
    inputs, shape = values_of(x), _shape_of(lora)
    shrunk = inputs.new_empty(len(inputs), shape.chunks, shape.projections, splits, CHUNK.value, dtype=torch.float32)
    grid = (triton.cdiv(len(inputs), _SHRINK_ROWS), shape.projections * splits, min(shape.slots, _SHRINK_SLOTS))
    _shrink_kernel[grid](
        inputs,
        x.scales if isinstance(x, Fp8Tensor) else None,
        lora.a,
        mapping.slots,
        mapping.groups,
        shrunk,
        len(inputs),
        SLOTS=shape.slots,
        CHUNKS=shape.chunks,
        INPUTS=shape.inputs,
        PROJECTIONS=shape.projections,
        SPLITS=splits,
        ROWS=_SHRINK_ROWS,
        BLOCK=_SHRINK_BYTES // lora.a.itemsize,
        num_stages=4,
        **pdl_options(shrunk.device),
    )
    return shrunk


@triton.jit(do_not_specialize=["rows"])
def _shrink_kernel(
    x: tl.tensor,
    scales: tl.tensor,
    a: tl.tensor,
    row_slots: tl.tensor,
    groups: tl.tensor,
    shrunk: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    CHUNKS: tl.constexpr,
    INPUTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SPLIT_SIZE: tl.constexpr = (INPUTS + SPLITS * BLOCK - 1) // (SPLITS * BLOCK) * BLOCK
    row, rank = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHUNK)
    projection, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    table = groups + tl.program_id(0) * ROWS // GROUP_ROWS * (TABLE_HEADER + SLOTS)
    count, chunks, row_slot = tl.load(table), tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    if PDL and tl.program_id(2) < count:  # prefetch the first weights while the previous kernel still runs
        first = tl.load(table + TABLE_HEADER + tl.program_id(2)).to(tl.int64) * CHUNKS * PROJECTIONS + projection
        lines = tl.minimum(split * SPLIT_SIZE + tl.arange(0, 8) * (BLOCK // 2), INPUTS - 1)
        prefetch(a + (first * CHUNK + rank)[:, None] * INPUTS + lines[None, :])
    pdl_barrier(PDL)  # not LAUNCH_FIRST: the fused GEMM after this kernel reads `x` as soon as it is launched
    for index in range(tl.program_id(2), count * chunks, tl.num_programs(2)):
        slot, chunk = tl.load(table + TABLE_HEADER + index % count), index // count
        is_in_slot = row_slot == slot
        if tl.max(is_in_slot.to(tl.int32)):
            ranks = a + (((slot.to(tl.int64) * CHUNKS + chunk) * PROJECTIONS + projection) * CHUNK + rank) * INPUTS
            acc = tl.zeros([ROWS, CHUNK], tl.float32)
            for start in range(0, SPLIT_SIZE, BLOCK):
                column = split * SPLIT_SIZE + start + tl.arange(0, BLOCK)
                mask = (column < INPUTS)[None, :]
                inputs = tl.load(
                    x + row[:, None].to(tl.int64) * INPUTS + column[None, :], is_in_slot[:, None] & mask, 0.0
                )
                weights = tl.load(ranks[:, None] + column[None, :], mask, 0.0)
                acc = tl.dot(inputs.to(weights.dtype), tl.trans(weights), acc, input_precision="ieee")
            if scales is not None:
                acc *= tl.load(scales + row, is_in_slot, 0.0)[:, None]
            at = (((row * CHUNKS + chunk) * PROJECTIONS + projection) * SPLITS + split) * CHUNK
            tl.store(shrunk + at[:, None] + rank[None, :], acc, is_in_slot[:, None])


@triton.jit
def _add_lora_delta(
    acc: tl.tensor,  # [outputs, rows]; all rows are in one group
    start: tl.tensor,  # the first output
    row: tl.tensor,
    row_slot: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    b: tl.tensor,
    shrunk: tl.tensor,
    SHAPE: tl.constexpr,
    SPLITS: tl.constexpr,
    AT_ONCE: tl.constexpr,  # slots per iteration, whose chunks are concatenated as the K dimension of one `tl.dot`
) -> tl.tensor:
    """Returns `acc` plus each row's shrunk values times its adapter's B."""
    ROWS: tl.constexpr = acc.shape[1]
    output = start + tl.arange(0, acc.shape[0])
    if SHAPE.is_interleaved:
        projection, first, last = output // GATE_INTERLEAVE % 2, 0, 1
        output = (
            projection * SHAPE.second + output // (2 * GATE_INTERLEAVE) * GATE_INTERLEAVE + output % GATE_INTERLEAVE
        )
    else:
        projection, first = _projection_of(output, SHAPE), _projection_of(start, SHAPE)
        last = _projection_of(start + acc.shape[0] - 1, SHAPE)
    side = tl.arange(0, AT_ONCE * CHUNK)
    splits = shrunk + (tl.arange(0, SPLITS) * CHUNK)[:, None, None] + tl.arange(0, CHUNK)[None, None, :]
    for index in tl.range(tl.cdiv(count, AT_ONCE) * chunks, num_stages=1):
        chunk, place = index % chunks, index // chunks * AT_ONCE + side // CHUNK
        slot = tl.load(table + TABLE_HEADER + place, place < count, -2)
        columns = b + (slot.to(tl.int64) * SHAPE.chunks + chunk) * SHAPE.outputs * CHUNK + side % CHUNK
        mask = (slot >= 0)[None, :] & (output < SHAPE.outputs)[:, None]
        weights = tl.load(columns[None, :] + output[:, None] * CHUNK, mask, 0.0)
        for each in tl.range(first, last + 1, num_stages=1):
            at = ((row * SHAPE.chunks + chunk) * SHAPE.projections + each) * SPLITS * CHUNK
            own = tl.sum(tl.load(splits + at[None, :, None], (row_slot >= 0)[None, :, None], 0.0), 0)
            wide = tl.broadcast_to(own.to(weights.dtype)[:, None, :], [ROWS, AT_ONCE, CHUNK])
            wide = tl.where(row_slot[:, None] == slot[None, :], tl.reshape(wide, [ROWS, AT_ONCE * CHUNK]), 0.0)
            own_weights = tl.where((projection == each)[:, None], weights, 0.0) if SHAPE.projections > 1 else weights
            acc = tl.dot(own_weights, tl.trans(wide), acc, input_precision="ieee")
    return acc


@triton.jit
def _projection_of(output: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.minimum(
        (output >= SHAPE.second).to(tl.int32) + (output >= SHAPE.third).to(tl.int32), SHAPE.projections - 1
    )


def lora_expand(
    out: Tensor, shrunk: Tensor, lora: LoRAWeights, mapping: LoRAMapping, is_interleaved: bool = False
) -> Tensor:
    """LoRA expand: adds shrunk @ B.T to `out` in place."""
    tile, rows = 64, 128 // out.itemsize
    _expand_kernel[(triton.cdiv(out.shape[1], tile), triton.cdiv(len(out), rows))](
        out,
        shrunk,
        lora.b,
        mapping.slots,
        mapping.groups,
        len(out),
        SHAPE=_shape_of(lora, is_interleaved),
        SPLITS=shrunk.shape[3],
        TILE=tile,
        ROWS=rows,
        **pdl_options(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _expand_kernel(
    out: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    row_slots: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TILE
    output, row = start + tl.arange(0, TILE), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    table = groups + tl.program_id(1) * ROWS // GROUP_ROWS * (TABLE_HEADER + SHAPE.slots)
    count, chunks, row_slot = tl.load(table), tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    pdl_barrier(PDL)
    at = out + row[None, :].to(tl.int64) * SHAPE.outputs + output[:, None]
    mask = (row_slot >= 0)[None, :] & (output < SHAPE.outputs)[:, None]
    acc = tl.load(at, mask, 0.0).to(tl.float32)
    tl.store(at, _add_lora_delta(acc, start, row, row_slot, table, count, chunks, b, shrunk, SHAPE, SPLITS, 2), mask)


def fused_lora_gemm(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    lora: LoRAWeights,
    mapping: LoRAMapping,
    block_n: int,
    splits: int = 1,
    activation: Activation | None = None,
) -> Tensor:
    """`splitk_gemm` with the LoRA expand fused in, for one group of rows. Returns [splits, rows, outputs]."""
    shrunk = lora_shrink(x, lora, mapping, _SHRINK_SPLITS)
    inputs, weights = values_of(x), values_of(weight)
    rows, outputs = max(16, triton.next_power_of_2(len(inputs))), len(weights)
    if isinstance(weight, GroupTensor):
        tiling = group_tiling(weight, len(inputs), min(block_n, 128), splits, shared_bytes=_SHARED_BYTES)
        block_n, block_k, stages, splits = tiling.block_n, tiling.block_k, tiling.stages, tiling.splits
        weight_tiles, x_tiles, group = None, inputs, group_arguments(weight, x, block_n, block_k)
    else:
        block_bytes = 256 if block_n + rows <= 192 else 128
        block_k, stages = block_bytes // weights.itemsize, min(10, _SHARED_BYTES // ((block_n + rows) * block_bytes))
        weight_tiles = TensorDescriptor.from_tensor(weights, [block_n, block_k])
        x_tiles, group = TensorDescriptor.from_tensor(inputs, [rows, block_k]), NO_GROUP
    out: Tensor = inputs.new_empty(splits, len(inputs), outputs // 2 if activation else outputs, dtype=x.dtype)
    row_scales, output_scales = scales_of(x, weight)
    _fused_lora_gemm_kernel[(outputs // block_n, splits)](
        weight_tiles,
        x_tiles,
        row_scales,
        output_scales,
        bias,
        out,
        shrunk,
        lora.b,
        mapping.slots,
        mapping.groups,
        len(inputs),
        SHAPE=_shape_of(lora, bool(activation)),
        SHRINK_SPLITS=_SHRINK_SPLITS,
        BLOCK_N=block_n,
        BLOCK_M=rows,
        BLOCK_K=block_k,
        ACTIVATION=activation,
        num_stages=stages,
        num_warps=8 if block_n > 64 else 4,  # with fewer, the adapters' weights would not fit into the registers
        **group,
        **pdl_options(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _fused_lora_gemm_kernel(
    weight_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,  # a pointer if the weight is in `group`
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    row_slots: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    group: tl.tuple,
    FORMAT: tl.constexpr,
    SHAPE: tl.constexpr,
    SHRINK_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Runs beside the shrink kernel, which launches it once `x` is complete. Only the expand waits for the shrink."""
    first = tl.program_id(0) * BLOCK_N
    output, row = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    count = tl.load(table, tl.program_id(1) == 0, 0)  # only the first split adds the LoRA update
    chunks, row_slot = tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    pdl_launch_dependents(PDL)

    if FORMAT is not None:
        acc = group_matmul(
            group, first, x_tiles, row, row < rows, tl.program_id(1), tl.num_programs(1), FORMAT, BLOCK_N
        )
    else:
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        begin, end = split_bounds(SHAPE.inputs, BLOCK_K)
        for start in range(begin, end, BLOCK_K):
            acc = tl.dot(weight_tiles.load([first, start]), tl.trans(x_tiles.load([0, start])), acc)
    if row_scales is not None:
        acc *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    pdl_wait(PDL)
    acc = _add_lora_delta(
        acc, first, row, row_slot, table, count, chunks, b, shrunk, SHAPE, SHRINK_SPLITS, 8 if BLOCK_M <= 32 else 4
    )
    gemm_epilogue(acc, tl.program_id(0), 0, None, None, bias, out, rows, SHAPE.outputs, ACTIVATION)
