"""What the kernels of the recurrent layers share: the step's state tables on the device, and the causal conv1d.

`layers/recurrent.py` describes the state tables, of which a kernel gets one as `spans`.
"""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.batch import GraphSize, HostBatch, Ints, MetadataBuilder, Patch, StepMetadata, TableCapacity
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.recurrent import (
    DECODE_COLUMNS,
    PREFILL_COLUMNS,
    ConvWeights,
    channel_columns,
    state_lines,
    state_table,
)

LOG2_E = tl.constexpr(1.4426950408889634)
_SEGMENTS = tl.constexpr(triton.next_power_of_2(PREFILL_COLUMNS // 2 - 1))
_CONV_RUNS, _RUN_ROWS = 8, 4  # a program of `all_rows` takes this many runs of consecutive rows
_CHECKPOINTS_PER_WARP = 4  # of `span_edges`


class TritonRecurrence(MetadataBuilder):
    """The base of the GPU backends. Spans of one token and spans of several have their own tables and kernels."""

    is_movable = True

    def __init__(self, shape: MambaConfig, device: torch.device, draft_tokens: int = 0) -> None:
        self.shape = shape  # of one rank
        self._decode_columns = DECODE_COLUMNS + 2 * draft_tokens
        self._conv1d = CausalConv1d(shape, device)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"decode": size.spans * self._decode_columns, "prefill": size.tiles * PREFILL_COLUMNS}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        decode, prefill = state_lines(host_batch)
        tables = {"decode": state_table(decode, self._decode_columns), "prefill": state_table(prefill, PREFILL_COLUMNS)}
        return StepMetadata(tables)

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        """Each sequence goes on from the state after its last accepted draft token."""
        assert host_batch.moves is not None
        spans, sources = host_batch.row_spans[tables["decode"][:, 0]], []
        for span, moves in zip(spans.tolist(), host_batch.moves[spans].tolist(), strict=True):
            states = host_batch.spans[span].states
            assert states is not None
            sources.append([states.source_after(accepted) for accepted in moves])
        entries = np.arange(len(spans), dtype=np.int32) * self._decode_columns + 1
        return {"decode": Patch(entries, spans, np.array(sources, np.int32))}

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._decode_table = tables["decode"].view(-1, self._decode_columns)
        self._prefill_table = tables["prefill"].view(-1, PREFILL_COLUMNS)


class CausalConv1d:
    """The causal conv1d, fused with SiLU. Its last `d_conv - 1` inputs are the conv state of a sequence."""

    def __init__(self, shape: MambaConfig, device: torch.device) -> None:
        self._shape = shape
        self._block = math.gcd(shape.conv_channels, shape.d_state)  # channels per program; their inputs are contiguous
        columns = channel_columns(shape)[:: self._block]
        self._columns = columns.to(device, torch.int32).contiguous()
        self._all_blocks, self._first_blocks = (
            torch.tensor(blocks, dtype=torch.int32, device=device)
            for blocks in (np.arange(len(columns)), np.unique(columns, return_index=True)[1])
        )

    def all_rows(self, projected: Tensor, conv: ConvWeights, out: Tensor, skips_copies: bool = False) -> None:
        """Convolves the batch as if it were one sequence. `span_edges` then corrects each span's first few rows.

        With `skips_copies`, the channels that a group's slices have in common are written only for its first slice.
        """
        blocks = self._first_blocks if skips_copies else self._all_blocks
        _conv1d_rows_kernel[triton.cdiv(len(out), _CONV_RUNS * _RUN_ROWS), len(blocks)](
            projected,
            blocks,
            self._columns,
            conv.weight,
            conv.bias,
            out,
            len(out),
            STRIDE=projected.stride(0),
            WIDTH=out.shape[1],
            D_CONV=self._shape.d_conv,
            BLOCK=self._block,
            RUNS=_CONV_RUNS,
            ROWS=_RUN_ROWS,
            **pdl_options(out.device),
        )

    def span_edges(
        self,
        projected: Tensor,
        conv: ConvWeights,
        out: Tensor,
        conv_states: Tensor,
        spans: Tensor,
        decodes: bool = False,
    ) -> None:
        """Convolves each span's first rows, and writes `conv_states`, [slice, page, value], at each checkpoint.

        With `decodes`, `spans` is the decode table, and all its rows are convolved.
        """
        shape, kept = self._shape, triton.next_power_of_2(self._shape.d_conv - 1)
        checkpoints = triton.next_power_of_2(spans.shape[1] // 2 - 1)
        _conv1d_edges_kernel[len(spans), len(self._columns)](
            projected,
            self._columns,
            conv.weight,
            conv.bias,
            out,
            conv_states,
            conv_states.stride(0),
            conv_states.stride(1),
            spans,
            STRIDE=projected.stride(0),
            WIDTH=out.shape[1],
            CHANNELS=shape.conv_channels,
            D_CONV=shape.d_conv,
            BLOCK=self._block,
            COLUMNS=spans.shape[1],
            ROWS=checkpoints if decodes else kept,
            KEPT=kept,
            CHECKPOINTS=checkpoints,
            num_warps=triton.cdiv(checkpoints, _CHECKPOINTS_PER_WARP),
            **pdl_options(out.device),
        )


@triton.jit(do_not_specialize=["rows"])
def _conv1d_rows_kernel(
    projected: tl.tensor,
    blocks: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    D_CONV: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,  # of a run
    PDL: tl.constexpr,
) -> None:
    """A thread goes down a run of rows with a few channels, so it loads each input and each weight once."""
    first = ((tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)) * ROWS)[:, None]
    block, within = tl.load(blocks + tl.program_id(1)), tl.arange(0, BLOCK)[None, :]
    channel = tl.broadcast_to(block * BLOCK + within, RUNS, BLOCK)
    inputs = projected + tl.multiple_of(tl.load(columns + block), 16) + within
    offset, taps = tl.load(bias + channel), load_rows(weight + channel, True, D_CONV, WIDTH)
    pdl_barrier(PDL)
    seen: tl.tuple = ()
    for row in tl.static_range(1 - D_CONV, ROWS):
        seen += (tl.load(inputs + (first + row) * STRIDE, (first + row >= 0) & (first + row < rows), 0.0),)
    for row in tl.static_range(ROWS):
        acc = offset
        for tap in tl.static_range(D_CONV):
            acc += taps[tap] * seen[row + tap]
        tl.store(out + (first + row) * WIDTH + channel, acc * tl.sigmoid(acc), first + row < rows)


@triton.jit
def load_rows(first_row: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    rows: tl.tuple = ()
    for row in tl.static_range(ROWS):
        rows += (tl.load(first_row + row * STRIDE, mask, 0.0),)
    return rows


@triton.jit
def _conv1d_edges_kernel(
    projected: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    conv_states: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,  # of a slice
    D_CONV: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,  # of `spans`
    ROWS: tl.constexpr,  # at the start of the span, to compute
    KEPT: tl.constexpr,  # D_CONV - 1, rounded up to a power of two
    CHECKPOINTS: tl.constexpr,  # of a line, rounded up likewise
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK channels of one span. Token indices are relative to the span's first token."""
    span, within = spans + tl.program_id(0) * COLUMNS, tl.arange(0, BLOCK)[None, :]
    first, source, start = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.program_id(1) * BLOCK
    written = tl.arange(0, CHECKPOINTS * KEPT)[:, None]  # the rows of all checkpoints' conv states
    column, kept = 2 + written // KEPT * 2, written % KEPT
    end, page = tl.load(span + column, column < COLUMNS, 0) - first, tl.load(span + column + 1, column < COLUMNS, 0)
    length = tl.max(end)
    inputs = projected + first * STRIDE + tl.multiple_of(tl.load(columns + tl.program_id(1)), 16) + within
    conv_states += (start // CHANNELS).to(tl.int64) * slice_stride + tl.multiple_of(start % CHANNELS, BLOCK) + within
    conv_state = conv_states + source * page_stride + (D_CONV - 1) * CHANNELS
    token, acc = tl.arange(0, ROWS)[:, None], tl.broadcast_to(tl.load(bias + start + within), ROWS, BLOCK)
    pdl_barrier(PDL)

    for tap in tl.static_range(D_CONV):
        seen = _load_inputs(inputs, conv_state, source, token + (tap + 1 - D_CONV), token < length, STRIDE, CHANNELS)
        acc += tl.load(weight + tap * WIDTH + start + within) * seen
    tl.store(out + (first + token) * WIDTH + start + within, acc * tl.sigmoid(acc), token < length)

    is_real = (kept < D_CONV - 1) & (end > 0)
    last = _load_inputs(inputs, conv_state, source, end + (kept + 1 - D_CONV), is_real, STRIDE, CHANNELS)
    tl.debug_barrier()  # every thread has read the initial state, which the first checkpoint may overwrite
    tl.store(conv_states + page.to(tl.int64) * page_stride + kept * CHANNELS, last, is_real)


@triton.jit
def _load_inputs(
    inputs: tl.tensor,
    conv_state: tl.tensor,  # points at its end, so that negative tokens index it
    source: tl.tensor,
    token: tl.tensor,
    is_real: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    earlier = tl.load(conv_state + token * CHANNELS, is_real & (token < 0) & (source >= 0), 0.0)
    return earlier + tl.load(inputs + token * STRIDE, is_real & (token >= 0), 0.0)


@triton.jit
def _segments(span: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the length of a line's segments, each of which ends at a checkpoint. Padding has no length."""
    column = 2 * tl.arange(0, _SEGMENTS)
    begins, ends = tl.load(span + column, column + 2 < COLUMNS, 0), tl.load(span + column + 2, column + 2 < COLUMNS, 0)
    return begins, tl.maximum(ends - begins, 0)


@triton.jit
def used_columns(span: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The columns of a line of the prefill table, without its padding."""
    return 2 + 2 * tl.sum(tl.minimum(_segments(span, COLUMNS)[1], 1))


@triton.jit
def count_chunks(span: tl.tensor, COLUMNS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The chunks of a line of the prefill table. They start afresh at each checkpoint."""
    return tl.sum(tl.cdiv(_segments(span, COLUMNS)[1], CHUNK))


@triton.jit
def find_chunk(
    span: tl.tensor, chunk: tl.tensor, COLUMNS: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row of a line's chunk, and the end of the segment that it lies in."""
    begins, lengths = _segments(span, COLUMNS)
    counts = tl.cdiv(lengths, CHUNK)
    offsets = (chunk + counts - tl.cumsum(counts)) * CHUNK
    is_within = (offsets >= 0) & (offsets < lengths)
    return tl.sum(tl.where(is_within, begins + offsets, 0)), tl.sum(tl.where(is_within, begins + lengths, 0))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The last factor undoes the rounding of 1 + small, which would spoil the tiny dt of heads with a long memory."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded > 0, tl.log(1 + small) * (small / tl.maximum(rounded, 1e-30)), small)
