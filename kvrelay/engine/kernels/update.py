"""Advances Mamba-2's states by one token, reading and writing each once."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.recurrence import Dynamics

UPDATE_VALUES, UPDATE_WARPS = 4096, 4  # state values per program; each thread then has 128 bytes in flight


def update(
    shape: Mamba, convolved: Tensor, raw_dt: Tensor, params: Dynamics, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """Decode: advances the states, [slice, page, value], by one token, and writes `y`. Each state is read once."""
    block = min(shape.d_head, UPDATE_VALUES // shape.d_state)
    _state_update_kernel[shape.width // block, len(spans)](
        *(convolved, raw_dt, params.step_bias, params.rate, params.skip, y, states, *states.stride()[:2], spans),
        *(spans.shape[1], raw_dt.stride(0), shape.slices, shape.width // shape.slices),
        *(shape.d_head, shape.d_state, block),
        num_warps=UPDATE_WARPS,
        **early_launch(y.device),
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
    await_inputs(PDL)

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
