"""Advances Mamba-2's states by many tokens, chunk after chunk, in matrix products.

A state stays in registers from its span's first token to the last. Chunks start afresh at each stop.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.kernels.update import softplus
from kvrelay.engine.layers.recurrence import Dynamics

# The part of a head's width that a program takes, and the tokens of a chunk: the most that stay in its registers.
TILE, SMALL_TILE = (32, 64), (16, 16)  # the second is for float32, and for states of more than 128
LAUNCH = {"num_warps": 4, "num_stages": 2}  # two programs fit on a multiprocessor
_LANES, _HEADS = 32, 16  # the programs that share out a span's chunks to find their decays, and the heads of each
_LOG2_E = tl.constexpr(1.4426950408889634)


def scan(
    shape: Mamba, convolved: Tensor, steps: Tensor, dynamics: Dynamics, y: Tensor, states: Tensor, spans: Tensor
) -> None:
    """`steps` are as they were projected, and `states` is [slice, page, value]."""
    block, chunk = TILE if y.itemsize == 2 and shape.d_state <= 128 else SMALL_TILE
    block, early = min(block, shape.d_head), early_launch(y.device)
    decays = y.new_empty(shape.n_heads, 2, len(y), dtype=torch.float32)
    _decays[_LANES, len(spans), triton.cdiv(shape.n_heads, _HEADS)](
        *(steps, dynamics.step_bias, dynamics.rate, decays, len(y), spans),
        *(spans.shape[1], steps.stride(0), shape.n_heads, _HEADS, chunk),
        **early,
    )
    _scan[shape.width // block, len(spans)](
        *(convolved, decays, len(y), dynamics.skip, y, states, *states.stride()[:2], spans, spans.shape[1]),
        *(shape.slices, shape.width // shape.slices, shape.d_head, shape.d_state, block, chunk),
        **LAUNCH,
        **early,
    )


@triton.jit(do_not_specialize=["rows"])
def _decays(
    steps: tl.tensor,
    step_biases: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For each head and row: its time step, and log2 of the decay since its chunk began."""
    span, head = spans + tl.program_id(1) * COLUMNS, tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    step_bias, rate = tl.load(step_biases + head, head < HEADS, 0.0), tl.load(rates + head, head < HEADS, 0.0)
    await_inputs(EARLY)
    for stop in range(2, COLUMNS, 2):
        # Read afresh: Triton 3.6 and 3.7 drop a value that a loop carries on only to bound an inner one.
        begin, end = tl.load(span + stop - 2), tl.load(span + stop)
        for first in range(begin + tl.program_id(0) * CHUNK, end, tl.num_programs(0) * CHUNK):
            row = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
            inside, at = (row < end) & (head < HEADS), decays + 2 * head * rows + row
            step = softplus(tl.load(steps + row * STRIDE + head, inside, 0.0) + step_bias)
            tl.store(at, step, inside)
            tl.store(at + rows, tl.cumsum(step * (rate * _LOG2_E), 0), inside)


@triton.jit(do_not_specialize=["rows"])
def _scan(
    convolved: tl.tensor,
    decays: tl.tensor,
    rows: tl.tensor,
    skips: tl.tensor,
    y: tl.tensor,
    states: tl.tensor,
    slice_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    X: tl.constexpr,  # the width of a slice's heads
    HEAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,  # of a head's width
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It holds the state transposed. A chunk's tokens attend to each other, and each reads what is left of it."""
    start, span = tl.program_id(0) * BLOCK, spans + tl.program_id(1) * COLUMNS
    source, skip = tl.load(span + 1).to(tl.int64), tl.load(skips + start // HEAD)
    ours, across, token = tl.arange(0, BLOCK), tl.arange(0, STATE), tl.arange(0, CHUNK)
    within = tl.multiple_of(start % X, BLOCK) + ours
    states += (start // X).to(tl.int64) * slice_stride + within[None, :] * STATE + across[:, None]
    convolved += start // X * (X + 2 * STATE)
    decays += start // HEAD * 2 * rows
    state = tl.load(states + source * page_stride, (tl.load(span + 2) > tl.load(span)) & (source >= 0), 0.0)
    await_inputs(EARLY)

    for stop in range(2, COLUMNS, 2):
        begin, end = tl.load(span + stop - 2), tl.load(span + stop)
        for first in range(begin, end, CHUNK):
            row = first + token
            inside, at = row < end, convolved + row[:, None].to(tl.int64) * (SLICES * (X + 2 * STATE))
            x = tl.load(at + within[None, :], inside[:, None], 0.0)
            b = tl.load(at + X + across[None, :], inside[:, None], 0.0)
            c = tl.load(at + X + STATE + across[None, :], inside[:, None], 0.0)
            step, logs = tl.load(decays + row, inside, 0.0), tl.load(decays + rows + tl.minimum(row, end - 1))
            total = tl.load(decays + rows + tl.minimum(first + CHUNK, end) - 1)

            fading = tl.exp2(tl.where(token[:, None] >= token[None, :], logs[:, None] - logs[None, :], -float("inf")))
            weights = tl.dot(c, tl.trans(b), input_precision="ieee") * fading * step[None, :]
            out = tl.dot(c, state.to(x.dtype), input_precision="ieee") * tl.exp2(logs)[:, None] + skip * x
            out = tl.dot(weights.to(x.dtype), x, out, input_precision="ieee")
            tl.store(y + row[:, None].to(tl.int64) * (SLICES * X) + start + ours[None, :], out, inside[:, None])
            added = (x * (step * tl.exp2(total - logs))[:, None]).to(x.dtype)
            state = tl.dot(tl.trans(b), added, state * tl.exp2(total), input_precision="ieee")
        if end > begin:
            tl.store(states + tl.load(span + stop + 1).to(tl.int64) * page_stride, state)
