"""A matrix product with a weight of its own for each head."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.overlap import await_inputs, early_launch

_ROWS = 32  # of a program
_WEIGHTS = 8192  # of a program; 16 of DeepSeek's heads then make 128


def head_product(x: Tensor, weight: Tensor, out: Tensor, rows: Tensor, gathers: bool) -> None:
    """x: [rows, heads, inputs]; weight: [heads, inputs, outputs]; out: [rows, heads, outputs]

    It gathers `rows` of `x`, or else scatters to `rows` of `out`. A row of -1 is padding.
    """
    heads, inputs, outputs = weight.shape
    tile = min(outputs, max(16, _WEIGHTS // inputs))
    _head_product[(outputs // tile, heads, triton.cdiv(len(rows), _ROWS))](
        *(x, weight, out, rows, len(rows), *x.stride()[:2], *weight.stride(), inputs, outputs, tile, _ROWS, gathers),
        **early_launch(x.device),
    )


@triton.jit(do_not_specialize=["count"])
def _head_product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    x_row: tl.tensor,  # these five are strides
    X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr,
    WEIGHT_INPUT: tl.constexpr,
    WEIGHT_OUTPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    GATHERS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program has all its weights before the kernel ahead of it has ended."""
    head, inputs = tl.program_id(1), tl.arange(0, INPUTS)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    index = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + index, index < count, -1).to(tl.int64)
    block = tl.load(weight + head * WEIGHT_HEAD + inputs[:, None] * WEIGHT_INPUT + outputs * WEIGHT_OUTPUT)
    await_inputs(EARLY, BRIEF=True)
    source, destination = row if GATHERS else index, index if GATHERS else row
    values = tl.load(x + source * x_row + head * X_HEAD + inputs[None, :], row >= 0, 0.0)
    result = tl.dot(values, block, input_precision="ieee")
    tl.store(out + (destination * tl.num_programs(1) + head) * OUTPUTS + outputs, result, row >= 0)
