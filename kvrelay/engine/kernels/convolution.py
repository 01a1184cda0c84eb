"""Mamba-2's short convolution over the tokens, whose last inputs are part of a sequence's state."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.recurrence import Dynamics, channel_columns
from kvrelay.engine.layers.stops import SINGLE_COLUMNS

_ROWS = 16  # that a program of `all_rows` takes


class Convolution:
    def __init__(self, shape: Mamba, device: torch.device) -> None:
        self._shape = shape
        self._block = math.gcd(shape.channels, shape.d_state)  # channels, whose inputs then lie side by side
        self._columns = channel_columns(shape)[:: self._block].to(device, torch.int32).contiguous()

    def all_rows(self, projected: Tensor, dynamics: Dynamics, out: Tensor) -> None:
        """As if they were one sequence, so each span's first few are wrong."""
        _all_rows[triton.cdiv(len(out), _ROWS), len(self._columns)](
            *(projected, self._columns, dynamics.taps, dynamics.bias, out, len(out)),
            *(projected.stride(0), out.shape[1], self._shape.d_conv, self._block, _ROWS),
            **early_launch(out.device),
        )

    def edges(self, projected: Tensor, dynamics: Dynamics, out: Tensor, histories: Tensor, spans: Tensor) -> None:
        """Computes those, and leaves the last inputs before each stop in `histories`, which is [slice, page, value]."""
        shape, kept = self._shape, triton.next_power_of_2(self._shape.d_conv - 1)
        _edges[len(spans), len(self._columns)](
            *(projected, self._columns, dynamics.taps, dynamics.bias, out, histories, *histories.stride()[:2], spans),
            *(projected.stride(0), out.shape[1], shape.channels, shape.d_conv, self._block, spans.shape[1]),
            *(1 if spans.shape[1] == SINGLE_COLUMNS else kept, kept),
            num_warps=1,
            **early_launch(out.device),
        )


@triton.jit(do_not_specialize=["rows"])
def _all_rows(
    projected: tl.tensor,
    columns: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, within = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    channel = tl.broadcast_to(tl.program_id(1) * BLOCK + within, ROWS, BLOCK)
    inputs = projected + tl.multiple_of(tl.load(columns + tl.program_id(1)), 16) + within
    total = tl.load(bias + channel)
    await_inputs(EARLY)
    for tap in tl.static_range(TAPS):
        seen = row + (tap + 1 - TAPS)
        total += tl.load(taps + tap * WIDTH + channel) * tl.load(
            inputs + seen * STRIDE, (seen >= 0) & (row < rows), 0.0
        )
    tl.store(out + row * WIDTH + channel, total * tl.sigmoid(total), row < rows)


@triton.jit
def _edges(
    projected: tl.tensor,
    columns: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    histories: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,  # of a slice
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,  # of `spans`
    ROWS: tl.constexpr,  # to compute
    KEPT: tl.constexpr,  # TAPS - 1, or the next power of two
    EARLY: tl.constexpr,
) -> None:
    """One program takes BLOCK channels of one span. Its tokens are counted from its first."""
    span, within = spans + tl.program_id(0) * COLUMNS, tl.arange(0, BLOCK)[None, :]
    first, source, start = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.program_id(1) * BLOCK
    length = tl.zeros_like(first)
    for stop in tl.static_range(2, COLUMNS, 2):
        length = tl.maximum(length, tl.load(span + stop) - first)
    inputs = projected + first * STRIDE + tl.multiple_of(tl.load(columns + tl.program_id(1)), 16) + within
    histories += (start // CHANNELS).to(tl.int64) * slice_stride + tl.multiple_of(start % CHANNELS, BLOCK) + within
    history = histories + source * page_stride + (TAPS - 1) * CHANNELS
    token, total = tl.arange(0, ROWS)[:, None], tl.broadcast_to(tl.load(bias + start + within), ROWS, BLOCK)
    await_inputs(EARLY)

    for tap in tl.static_range(TAPS):
        seen = _inputs(inputs, history, source, token + (tap + 1 - TAPS), token < length, STRIDE, CHANNELS)
        total += tl.load(taps + tap * WIDTH + start + within) * seen
    tl.store(out + (first + token) * WIDTH + start + within, total * tl.sigmoid(total), token < length)

    kept = tl.arange(0, KEPT)[:, None]
    for stop in tl.static_range(COLUMNS - 2, 0, -2):  # backwards, as the first may overwrite the source
        end, page = tl.load(span + stop) - first, tl.load(span + stop + 1).to(tl.int64)
        is_real = (kept < TAPS - 1) & (end > 0)
        last = _inputs(inputs, history, source, end + (kept + 1 - TAPS), is_real, STRIDE, CHANNELS)
        tl.debug_barrier()
        tl.store(histories + page * page_stride + kept * CHANNELS, last, is_real)


@triton.jit
def _inputs(
    inputs: tl.tensor,
    history: tl.tensor,  # its end
    source: tl.tensor,
    token: tl.tensor,
    is_real: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    earlier = tl.load(history + token * CHANNELS, is_real & (token < 0) & (source >= 0), 0.0)
    return earlier + tl.load(inputs + token * STRIDE, is_real & (token >= 0), 0.0)
