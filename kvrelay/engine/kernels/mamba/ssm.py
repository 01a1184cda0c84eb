"""Advances Mamba-2's states by one token, reading and writing each once."""

# MERGED: Advances Mamba-2's states by many tokens, chunk after chunk, in matrix products.
# MERGED: A state stays in registers from its span's first token to the last. Chunks start afresh at each stop.

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.layer_configs import MambaConfig
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.ssm import SsmParams

UPDATE_VALUES, UPDATE_WARPS = 4096, 4  # state values per program; each thread then has 128 bytes in flight


# (head dimensions per program, tokens per chunk): the most that fits into registers.
SCAN_TILE, SMALL_SCAN_TILE = (32, 64), (16, 16)  # the second is for float32, and for states of more than 128
SCAN_LAUNCH = {"num_warps": 4, "num_stages": 2}  # two programs fit on an SM
_DECAY_PROGRAMS, _DECAY_HEADS = 32, 16  # programs that share a span's chunks, and heads per program
_LOG2_E = tl.constexpr(1.4426950408889634)


def ssm_state_update(
    shape: MambaConfig, convolved: Tensor, raw_dt: Tensor, params: SsmParams, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """Decode: advances the states, [slice, page, value], by one token, and writes `y`. Each state is read once."""
    block = min(shape.d_head, UPDATE_VALUES // shape.d_state)
    _state_update_kernel[shape.inner_size // block, len(spans)](
        *(convolved, raw_dt, params.dt_bias, params.A, params.D, y, states, *states.stride()[:2], spans),
        *(spans.shape[1], raw_dt.stride(0), shape.slices, shape.inner_size // shape.slices),
        *(shape.d_head, shape.d_state, block),
        num_warps=UPDATE_WARPS,
        **pdl_options(y.device),
    )


@triton.jit
def _state_update_kernel(
    convolved: tl.tensor,
    raw_dt: tl.tensor,
    dt_biases: tl.tensor,
    A_ptr: tl.tensor,
    D_ptr: tl.tensor,
    y: tl.tensor,
    states: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    DT_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE_WIDTH: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start, span = tl.program_id(0) * BLOCK, spans + tl.program_id(1) * COLUMNS
    row, source, page = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.load(span + 3).to(tl.int64)
    is_real, head, head_dims = tl.load(span + 2) > row, start // D_HEAD, tl.arange(0, BLOCK)
    within, state_dims = tl.multiple_of(start % SLICE_WIDTH, BLOCK) + head_dims, tl.arange(0, D_STATE)
    states += (start // SLICE_WIDTH).to(tl.int64) * slice_stride + within[:, None] * D_STATE + state_dims[None, :]
    convolved += (row * SLICES + start // SLICE_WIDTH) * (SLICE_WIDTH + 2 * D_STATE)
    dt_bias, A, D = tl.load(dt_biases + head), tl.load(A_ptr + head), tl.load(D_ptr + head)
    state = tl.load(states + source * page_stride, is_real & (source >= 0), 0.0)  # no earlier kernel touches it
    pdl_barrier(PDL)

    x = tl.load(convolved + within).to(tl.float32)
    b, c = tl.load(convolved + SLICE_WIDTH + state_dims), tl.load(convolved + SLICE_WIDTH + D_STATE + state_dims)
    dt = softplus(tl.load(raw_dt + row * DT_STRIDE + head) + dt_bias)
    state = tl.exp(dt * A) * state + (dt * x)[:, None] * b[None, :]
    tl.store(states + page * page_stride, state, is_real)
    tl.store(y + row * SLICES * SLICE_WIDTH + start + head_dims, tl.sum(state * c[None, :], 1) + D * x, is_real)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The last factor undoes the rounding of 1 + small, which would spoil the tiny dt of heads with a long memory."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded > 0, tl.log(1 + small) * (small / tl.maximum(rounded, 1e-30)), small)


def ssm_chunk_scan(
    shape: MambaConfig, convolved: Tensor, raw_dt: Tensor, params: SsmParams, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """Prefill: advances the states, [slice, page, value], by a chunked scan (SSD), and writes `y`.

    A state stays in registers from its span's first token to the last. Chunks start afresh at each state checkpoint.
    """
    block, chunk = SCAN_TILE if y.itemsize == 2 and shape.d_state <= 128 else SMALL_SCAN_TILE
    block, pdl = min(block, shape.d_head), pdl_options(y.device)
    decays = y.new_empty(shape.n_heads, 2, len(y), dtype=torch.float32)
    _chunk_decays_kernel[_DECAY_PROGRAMS, len(spans), triton.cdiv(shape.n_heads, _DECAY_HEADS)](
        *(raw_dt, params.dt_bias, params.A, decays, len(y), spans),
        *(spans.shape[1], raw_dt.stride(0), shape.n_heads, _DECAY_HEADS, chunk),
        **pdl,
    )
    _chunk_scan_kernel[shape.inner_size // block, len(spans)](
        *(convolved, decays, len(y), params.D, y, states, *states.stride()[:2], spans, spans.shape[1]),
        *(shape.slices, shape.inner_size // shape.slices, shape.d_head, shape.d_state, block, chunk),
        **SCAN_LAUNCH,
        **pdl,
    )


@triton.jit(do_not_specialize=["rows"])
def _chunk_decays_kernel(
    raw_dt: tl.tensor,
    dt_biases: tl.tensor,
    A_ptr: tl.tensor,
    decays: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each head and row, stores dt and the log2 of the decay since the start of its chunk."""
    span, head = spans + tl.program_id(1) * COLUMNS, tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    dt_bias, A = tl.load(dt_biases + head, head < HEADS, 0.0), tl.load(A_ptr + head, head < HEADS, 0.0)
    pdl_barrier(PDL)
    for checkpoint in range(2, COLUMNS, 2):
        # Reloaded: Triton 3.6 and 3.7 drop a loop-carried value that is used only to bound an inner loop.
        begin, end = tl.load(span + checkpoint - 2), tl.load(span + checkpoint)
        for first in range(begin + tl.program_id(0) * CHUNK, end, tl.num_programs(0) * CHUNK):
            row = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
            mask, at = (row < end) & (head < HEADS), decays + 2 * head * rows + row
            dt = softplus(tl.load(raw_dt + row * STRIDE + head, mask, 0.0) + dt_bias)
            tl.store(at, dt, mask)
            tl.store(at + rows, tl.cumsum(dt * (A * _LOG2_E), 0), mask)


@triton.jit(do_not_specialize=["rows"])
def _chunk_scan_kernel(
    convolved: tl.tensor,
    decays: tl.tensor,
    rows: tl.tensor,
    D_ptr: tl.tensor,
    y: tl.tensor,
    states: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE_WIDTH: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
    BLOCK: tl.constexpr,  # head dimensions per program
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Holds the state transposed. A chunk's tokens attend to each other, and each reads the decayed state."""
    start, span = tl.program_id(0) * BLOCK, spans + tl.program_id(1) * COLUMNS
    source, D = tl.load(span + 1).to(tl.int64), tl.load(D_ptr + start // D_HEAD)
    head_dims, state_dims, token = tl.arange(0, BLOCK), tl.arange(0, D_STATE), tl.arange(0, CHUNK)
    within = tl.multiple_of(start % SLICE_WIDTH, BLOCK) + head_dims
    states += (start // SLICE_WIDTH).to(tl.int64) * slice_stride + within[None, :] * D_STATE + state_dims[:, None]
    convolved += start // SLICE_WIDTH * (SLICE_WIDTH + 2 * D_STATE)
    decays += start // D_HEAD * 2 * rows
    state = tl.load(states + source * page_stride, (tl.load(span + 2) > tl.load(span)) & (source >= 0), 0.0)
    pdl_barrier(PDL)

    for checkpoint in range(2, COLUMNS, 2):
        begin, end = tl.load(span + checkpoint - 2), tl.load(span + checkpoint)
        for first in range(begin, end, CHUNK):
            row = first + token
            mask, at = row < end, convolved + row[:, None].to(tl.int64) * (SLICES * (SLICE_WIDTH + 2 * D_STATE))
            x = tl.load(at + within[None, :], mask[:, None], 0.0)
            b = tl.load(at + SLICE_WIDTH + state_dims[None, :], mask[:, None], 0.0)
            c = tl.load(at + SLICE_WIDTH + D_STATE + state_dims[None, :], mask[:, None], 0.0)
            dt, logs = tl.load(decays + row, mask, 0.0), tl.load(decays + rows + tl.minimum(row, end - 1))
            total = tl.load(decays + rows + tl.minimum(first + CHUNK, end) - 1)

            decay_matrix = tl.exp2(
                tl.where(token[:, None] >= token[None, :], logs[:, None] - logs[None, :], -float("inf"))
            )
            weights = tl.dot(c, tl.trans(b), input_precision="ieee") * decay_matrix * dt[None, :]
            out = tl.dot(c, state.to(x.dtype), input_precision="ieee") * tl.exp2(logs)[:, None] + D * x
            out = tl.dot(weights.to(x.dtype), x, out, input_precision="ieee")
            tl.store(
                y + row[:, None].to(tl.int64) * (SLICES * SLICE_WIDTH) + start + head_dims[None, :], out, mask[:, None]
            )
            added = (x * (dt * tl.exp2(total - logs))[:, None]).to(x.dtype)
            state = tl.dot(tl.trans(b), added, state * tl.exp2(total), input_precision="ieee")
        if end > begin:
            tl.store(states + tl.load(span + checkpoint + 1).to(tl.int64) * page_stride, state)
