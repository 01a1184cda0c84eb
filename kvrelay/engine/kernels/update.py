"""Advances Mamba-2's states by one token, reading and writing each once."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.recurrence import Dynamics

VALUES, WARPS = 4096, 4  # of a state, that a program takes: each thread then has 128 bytes on their way


def update(
    shape: Mamba, convolved: Tensor, steps: Tensor, dynamics: Dynamics, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """`steps` are as they were projected, and `states` is [slice, page, value]."""
    block = min(shape.d_head, VALUES // shape.d_state)
    _update[shape.width // block, len(spans)](
        *(convolved, steps, dynamics.step_bias, dynamics.rate, dynamics.skip, y, states, *states.stride()[:2], spans),
        *(spans.shape[1], steps.stride(0), shape.slices, shape.width // shape.slices),
        *(shape.d_head, shape.d_state, block),
        num_warps=WARPS,
        **early_launch(y.device),
    )


@triton.jit
def _update(
    convolved: tl.tensor,
    steps: tl.tensor,
    step_biases: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    y: tl.tensor,
    states: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    STEP_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    X: tl.constexpr,  # the width of a slice's heads
    HEAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start, span = tl.program_id(0) * BLOCK, spans + tl.program_id(1) * COLUMNS
    row, source, page = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.load(span + 3).to(tl.int64)
    is_real, head, ours = tl.load(span + 2) > row, start // HEAD, tl.arange(0, BLOCK)
    within, across = tl.multiple_of(start % X, BLOCK) + ours, tl.arange(0, STATE)
    states += (start // X).to(tl.int64) * slice_stride + within[:, None] * STATE + across[None, :]
    convolved += (row * SLICES + start // X) * (X + 2 * STATE)
    step_bias, rate, skip = tl.load(step_biases + head), tl.load(rates + head), tl.load(skips + head)
    state = tl.load(states + source * page_stride, is_real & (source >= 0), 0.0)  # no earlier kernel touches it
    await_inputs(EARLY)

    x = tl.load(convolved + within).to(tl.float32)
    b, c = tl.load(convolved + X + across), tl.load(convolved + X + STATE + across)
    step = softplus(tl.load(steps + row * STEP_STRIDE + head) + step_bias)
    state = tl.exp(step * rate) * state + (step * x)[:, None] * b[None, :]
    tl.store(states + page * page_stride, state, is_real)
    tl.store(y + row * SLICES * X + start + ours, tl.sum(state * c[None, :], 1) + skip * x, is_real)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The last factor undoes the rounding of 1 + small, which would spoil the steps of heads that remember long."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded > 0, tl.log(1 + small) * (small / tl.maximum(rounded, 1e-30)), small)
