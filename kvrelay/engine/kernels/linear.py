"""Matrix products for a few rows, where all the time goes into reading the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers import ops

FEW_ROWS = 16  # at 32, cuBLAS is as fast
_OUTPUTS = 64  # per program
_FEWEST_PROGRAMS = 64  # that keep the memory system busy; for a smaller weight, cuBLAS also splits the inputs


def linear(weight: Tensor, bias: Tensor | None) -> ops.Linear:
    """Our kernel where it has been measured to be faster, which is on Hopper in 16 bits, and else cuBLAS."""
    programs, left_over = divmod(len(weight), _OUTPUTS)
    suits = programs >= _FEWEST_PROGRAMS and not left_over and weight.shape[1] % 256 == 0 and weight.itemsize == 2
    if bias is not None or not suits or torch.cuda.get_device_capability(weight.device)[0] != 9:
        return ops.linear(weight, bias)
    return lambda x: few_rows(x, weight) if len(x) <= FEW_ROWS else functional.linear(x, weight)


def few_rows(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    out, programs = x.new_empty(len(x), outputs), outputs // _OUTPUTS
    block, stages = (256, 4) if programs == _FEWEST_PROGRAMS else (128, 5)  # fewer programs need more in flight each
    _few_rows[(programs,)](
        x, weight, out, len(x), outputs, inputs, FEW_ROWS, _OUTPUTS, block, num_stages=stages, **early_launch(x.device)
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weight is the left operand, as that one has to be 64 rows tall."""
    outputs = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    row, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    weight += outputs.to(tl.int64) * INPUTS + columns
    x += row[:, None] * INPUTS + columns
    total = tl.zeros([TILE, ROWS], tl.float32)
    await_inputs(EARLY)
    for start in range(0, INPUTS, BLOCK):
        part = tl.load(weight + start, eviction_policy="evict_first")
        total = tl.dot(part, tl.trans(tl.load(x + start, row[:, None] < rows, 0.0)), total, input_precision="ieee")
    tl.store(out + row[None, :] * OUTPUTS + outputs, total, row[None, :] < rows)
