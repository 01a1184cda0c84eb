"""The Mamba-2 kernels: the SSM's state update (decode) and chunked scan (prefill), and the gated norm.

`layers/ssm.py` has the equations, and `recurrent.py` the convolution before them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.kernels.recurrent import LOG2_E, TritonRecurrence, count_chunks, find_chunk, softplus, used_columns
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.ssm import GroupMeanReduce, SsmBackend, SsmParams
from kvrelay.protocol.errors import StartupError

UPDATE_VALUES, UPDATE_WARPS = 4096, 4  # state values per program; each thread then has 128 bytes in flight
# (head dimensions per program, tokens per chunk): the most that fits into registers.
SCAN_TILE, SMALL_SCAN_TILE = (32, 64), (16, 16)  # the second is for float32, and for states of more than 128
SCAN_LAUNCH = {"num_warps": 4, "num_stages": 2}  # two programs fit on an SM
_DECAY_PROGRAMS, _DECAY_HEADS = 32, 16  # programs that share a span's chunks, and heads per program


class TritonSsm(TritonRecurrence, SsmBackend):
    """Mamba-2 on a GPU: prefill spans go to the chunked scan, and decode spans to the state update."""

    def __init__(self, shape: MambaConfig, device: torch.device, draft_tokens: int = 0) -> None:
        for name, size in (("mamba_d_head", shape.d_head), ("mamba_d_state", shape.d_state)):
            if size not in (16, 32, 64, 128, 256):
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to 256, not {size}")
        super().__init__(shape, device, draft_tokens)

    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        shape, (states, conv_states) = self.shape, cache.split(self.shape.state_values, dim=2)
        convolved, y = (
            projected.new_empty(len(projected), n) for n in (shape.slices * shape.conv_channels, shape.inner_size)
        )
        dt = projected[:, shape.in_proj_size - shape.n_heads :]
        if len(self._prefill_table):
            self._conv1d.all_rows(projected, params.conv, convolved)
        for spans, advance in ((self._prefill_table, ssm_chunk_scan), (self._decode_table, ssm_state_update)):
            if len(spans):
                self._conv1d.span_edges(
                    projected, params.conv, convolved, conv_states, spans, spans is self._decode_table
                )
                advance(shape, convolved, dt, params, y, states, spans)
        return y

    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        return gated_norm(y, projected, norm, self.shape.n_groups, reduce_means)


def ssm_state_update(
    shape: MambaConfig, convolved: Tensor, raw_dt: Tensor, params: SsmParams, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """Decode: advances the states, [slice, page, value], token by token, and writes `y`. Each state is read once."""
    block = min(shape.d_head, UPDATE_VALUES // shape.d_state)
    _state_update_kernel[shape.inner_size // block, len(spans)](
        convolved,
        raw_dt,
        params.dt_bias,
        params.A,
        params.D,
        y,
        states,
        states.stride(0),
        states.stride(1),
        spans,
        COLUMNS=spans.shape[1],
        DT_STRIDE=raw_dt.stride(0),
        SLICES=shape.slices,
        SLICE_WIDTH=shape.inner_size // shape.slices,
        D_HEAD=shape.d_head,
        D_STATE=shape.d_state,
        BLOCK=block,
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

    for token in tl.static_range(COLUMNS // 2 - 1):
        if token > 0:  # a draft token
            row, page = row + 1, tl.load(span + 2 * token + 3).to(tl.int64)
            is_real = tl.load(span + 2 * token + 2) > row
            convolved += SLICES * (SLICE_WIDTH + 2 * D_STATE)
        if token == 0 or is_real:
            x, vectors = tl.load(convolved + within).to(tl.float32), convolved + SLICE_WIDTH + state_dims
            b, c = tl.load(vectors), tl.load(vectors + D_STATE)
            dt = softplus(tl.load(raw_dt + row * DT_STRIDE + head) + dt_bias)
            state = tl.exp(dt * A) * state + (dt * x)[:, None] * b[None, :]
            tl.store(states + page * page_stride, state, is_real)
            tl.store(y + row * SLICES * SLICE_WIDTH + start + head_dims, tl.sum(state * c[None, :], 1) + D * x, is_real)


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
        raw_dt,
        params.dt_bias,
        params.A,
        decays,
        len(y),
        spans,
        COLUMNS=spans.shape[1],
        STRIDE=raw_dt.stride(0),
        HEADS=shape.n_heads,
        BLOCK=_DECAY_HEADS,
        CHUNK=chunk,
        **pdl,
    )
    _chunk_scan_kernel[shape.inner_size // block, len(spans)](
        convolved,
        decays,
        len(y),
        params.D,
        y,
        states,
        states.stride(0),
        states.stride(1),
        spans,
        COLUMNS=spans.shape[1],
        SLICES=shape.slices,
        SLICE_WIDTH=shape.inner_size // shape.slices,
        D_HEAD=shape.d_head,
        D_STATE=shape.d_state,
        BLOCK=block,
        CHUNK=chunk,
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
    for chunk in range(tl.program_id(0), count_chunks(span, COLUMNS, CHUNK), tl.num_programs(0)):
        first, end = find_chunk(span, chunk, COLUMNS, CHUNK)
        row = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
        mask, at = (row < end) & (head < HEADS), decays + 2 * head * rows + row
        dt = softplus(tl.load(raw_dt + row * STRIDE + head, mask, 0.0) + dt_bias)
        tl.store(at, dt, mask)
        tl.store(at + rows, tl.cumsum(dt * (A * LOG2_E), 0), mask)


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

    for checkpoint in range(2, used_columns(span, COLUMNS), 2):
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
        tl.store(states + tl.load(span + checkpoint + 1).to(tl.int64) * page_stride, state)


def gated_norm(y: Tensor, gates: Tensor, norm: RMSNorm, groups: int, reduce_means: GroupMeanReduce | None) -> Tensor:
    """RMSNorm of y * silu(gates) by group, in place. If ranks share a group, a first pass finds their mean squares."""

    def launch(means: Tensor | None, means_only: bool) -> None:
        options = row_launch_options(y.view(len(y) * groups, -1))
        _gated_norm_kernel[len(y), groups](
            y, gates, norm.weight, means, GATE_STRIDE=gates.stride(0), EPS=norm.eps, MEANS_ONLY=means_only, **options
        )

    if reduce_means:
        launch(means := y.new_empty(len(y), groups, dtype=torch.float32), means_only=True)
    launch(reduce_means(means) if reduce_means else None, means_only=False)
    return y


@triton.jit
def _gated_norm_kernel(
    y: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    MEANS_ONLY: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    index, mask = row * tl.num_programs(1) + group, columns < WIDTH
    gain = tl.load(weight + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    gate = tl.load(gates + row * GATE_STRIDE + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    gated = tl.load(y + index * WIDTH + columns, mask, 0.0) * (gate * tl.sigmoid(gate))
    if MEANS_ONLY:
        tl.store(means + index, tl.sum(gated * gated) / WIDTH)
    else:
        mean = tl.sum(gated * gated) / WIDTH if means is None else tl.load(means + index)
        tl.store(y + index * WIDTH + columns, gated * tl.rsqrt(mean + EPS) * gain, mask)
