"""A matrix product with a weight of its own for each head."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.overlap import await_inputs, early_launch

_BMM_ROWS = 32  # per program
_BMM_WEIGHTS = 8192  # per program; 16 of DeepSeek's heads then make 128 programs


def head_product(x: Tensor, weight: Tensor, out: Tensor, rows: Tensor, gathers: bool) -> None:
    """A batched matmul with one weight for each head.

    x: [rows, heads, inputs]; weight: [heads, inputs, outputs]; out: [rows, heads, outputs]
    It gathers `rows` of `x` if `gathers`, and otherwise scatters to `rows` of `out`. A row of -1 is padding.
    """
    heads, inputs, outputs = weight.shape
    tile = min(outputs, max(16, _BMM_WEIGHTS // inputs))
    _bmm_kernel[(outputs // tile, heads, triton.cdiv(len(rows), _BMM_ROWS))](
        *(
            x,
            weight,
            out,
            rows,
            len(rows),
            *x.stride()[:2],
            *weight.stride(),
            inputs,
            outputs,
            tile,
            _BMM_ROWS,
            gathers,
        ),
        **early_launch(x.device),
    )


@triton.jit(do_not_specialize=["count"])
def _bmm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    x_row_stride: tl.tensor,
    X_HEAD_STRIDE: tl.constexpr,
    W_HEAD_STRIDE: tl.constexpr,
    W_INPUT_STRIDE: tl.constexpr,
    W_OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    GATHERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program loads all its weights before the PDL barrier, while the previous kernel still runs."""
    head, inputs = tl.program_id(1), tl.arange(0, INPUTS)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    index = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + index, index < count, -1).to(tl.int64)
    block = tl.load(weight + head * W_HEAD_STRIDE + inputs[:, None] * W_INPUT_STRIDE + outputs * W_OUTPUT_STRIDE)
    await_inputs(PDL, LAUNCH_FIRST=True)
    source, destination = row if GATHERS else index, index if GATHERS else row
    values = tl.load(x + source * x_row_stride + head * X_HEAD_STRIDE + inputs[None, :], row >= 0, 0.0)
    result = tl.dot(values, block, input_precision="ieee")
    tl.store(out + (destination * tl.num_programs(1) + head) * OUTPUTS + outputs, result, row >= 0)
