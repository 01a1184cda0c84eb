"""Mamba-2's causal conv1d, fused with SiLU. Its last `d_conv - 1` inputs are the conv state of a sequence."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.layer_configs import MambaConfig
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.ssm import DECODE_COLUMNS, SsmParams, channel_columns

_ROWS = 16  # rows per program of `all_rows`


class CausalConv1d:
    def __init__(self, shape: MambaConfig, device: torch.device) -> None:
        self._shape = shape
        self._block = math.gcd(shape.conv_channels, shape.d_state)  # channels per program; their inputs are contiguous
        self._columns = channel_columns(shape)[:: self._block].to(device, torch.int32).contiguous()

    def all_rows(self, projected: Tensor, params: SsmParams, out: Tensor) -> None:
        """Convolves the batch as if it were one sequence. `span_edges` then corrects each span's first few rows."""
        _conv1d_rows_kernel[triton.cdiv(len(out), _ROWS), len(self._columns)](
            *(projected, self._columns, params.conv_weight, params.conv_bias, out, len(out)),
            *(projected.stride(0), out.shape[1], self._shape.d_conv, self._block, _ROWS),
            **pdl_options(out.device),
        )

    def span_edges(self, projected: Tensor, params: SsmParams, out: Tensor, conv_states: Tensor, spans: Tensor) -> None:
        """Convolves each span's first rows, and writes `conv_states`, [slice, page, value], at each checkpoint."""
        shape, kept = self._shape, triton.next_power_of_2(self._shape.d_conv - 1)
        _conv1d_edges_kernel[len(spans), len(self._columns)](
            *(
                projected,
                self._columns,
                params.conv_weight,
                params.conv_bias,
                out,
                conv_states,
                *conv_states.stride()[:2],
                spans,
            ),
            *(projected.stride(0), out.shape[1], shape.conv_channels, shape.d_conv, self._block, spans.shape[1]),
            *(1 if spans.shape[1] == DECODE_COLUMNS else kept, kept),
            num_warps=1,
            **pdl_options(out.device),
        )


@triton.jit(do_not_specialize=["rows"])
def _conv1d_rows_kernel(
    projected: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    D_CONV: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, within = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    channel = tl.broadcast_to(tl.program_id(1) * BLOCK + within, ROWS, BLOCK)
    inputs = projected + tl.multiple_of(tl.load(columns + tl.program_id(1)), 16) + within
    acc = tl.load(bias + channel)
    pdl_barrier(PDL)
    for tap in tl.static_range(D_CONV):
        seen = row + (tap + 1 - D_CONV)
        acc += tl.load(weight + tap * WIDTH + channel) * tl.load(
            inputs + seen * STRIDE, (seen >= 0) & (row < rows), 0.0
        )
    tl.store(out + row * WIDTH + channel, acc * tl.sigmoid(acc), row < rows)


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
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK channels of one span. Token indices are relative to the span's first token."""
    span, within = spans + tl.program_id(0) * COLUMNS, tl.arange(0, BLOCK)[None, :]
    first, source, start = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.program_id(1) * BLOCK
    length = tl.zeros_like(first)
    for checkpoint in tl.static_range(2, COLUMNS, 2):
        length = tl.maximum(length, tl.load(span + checkpoint) - first)
    inputs = projected + first * STRIDE + tl.multiple_of(tl.load(columns + tl.program_id(1)), 16) + within
    conv_states += (start // CHANNELS).to(tl.int64) * slice_stride + tl.multiple_of(start % CHANNELS, BLOCK) + within
    conv_state = conv_states + source * page_stride + (D_CONV - 1) * CHANNELS
    token, acc = tl.arange(0, ROWS)[:, None], tl.broadcast_to(tl.load(bias + start + within), ROWS, BLOCK)
    pdl_barrier(PDL)

    for tap in tl.static_range(D_CONV):
        seen = _load_inputs(inputs, conv_state, source, token + (tap + 1 - D_CONV), token < length, STRIDE, CHANNELS)
        acc += tl.load(weight + tap * WIDTH + start + within) * seen
    tl.store(out + (first + token) * WIDTH + start + within, acc * tl.sigmoid(acc), token < length)

    kept = tl.arange(0, KEPT)[:, None]
    # backwards, as the first checkpoint may overwrite the initial state
    for checkpoint in tl.static_range(COLUMNS - 2, 0, -2):
        end, page = tl.load(span + checkpoint) - first, tl.load(span + checkpoint + 1).to(tl.int64)
        is_real = (kept < D_CONV - 1) & (end > 0)
        last = _load_inputs(inputs, conv_state, source, end + (kept + 1 - D_CONV), is_real, STRIDE, CHANNELS)
        tl.debug_barrier()
        tl.store(conv_states + page * page_stride + kept * CHANNELS, last, is_real)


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
