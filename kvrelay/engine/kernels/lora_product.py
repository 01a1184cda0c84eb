"""The product of few rows, as in product.py, with the second half of the adapters' updates before its end."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.lora import Choices, form_of, shrink, updated
from kvrelay.engine.kernels.overlap import admit_next, await_previous, early_launch
from kvrelay.engine.kernels.product import finish
from kvrelay.engine.layers.fp8 import Matrix, scales_of, values_of
from kvrelay.engine.lora.bank import Factors

_LOW_PARTS = 8  # so that even one adapter's first half is spread over several multiprocessors
_SHARED_BYTES = 180_000  # which lets a program start beside one of the first half


def adapted_product(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    factors: Factors,
    choices: Choices,
    tile: int,
    parts: int = 1,
    gate: Activation | None = None,
) -> Tensor:
    """[parts, rows, outputs], for one group of rows."""
    low = shrink(x, factors, choices, _LOW_PARTS)
    inputs, weights = values_of(x), values_of(weight)
    rows, outputs = max(16, triton.next_power_of_2(len(inputs))), len(weights)
    block_bytes = 256 if tile + rows <= 192 else 128
    block = block_bytes // weights.itemsize
    out: Tensor = inputs.new_empty(parts, len(inputs), outputs // 2 if gate else outputs, dtype=x.dtype)
    scales = scales_of(x, weight)
    _adapted_product[(outputs // tile, parts)](
        *(TensorDescriptor.from_tensor(weights, [tile, block]), TensorDescriptor.from_tensor(inputs, [rows, block])),
        *(*scales, bias, out, low, factors.b, *choices, len(inputs), form_of(factors, bool(gate))),
        *(_LOW_PARTS, tile, rows, block, gate),
        num_stages=min(10, _SHARED_BYTES // ((tile + rows) * block_bytes)),
        num_warps=8 if tile > 64 else 4,  # with fewer, the adapters' weights would not fit into the registers
        **early_launch(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _adapted_product(
    weight_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    low: tl.tensor,
    b: tl.tensor,
    row_slots: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    FORM: tl.constexpr,
    LOW_PARTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GATE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It runs beside the first half, which lets it in once `x` is complete, and waits for that only at its end."""
    first, share = tl.program_id(0) * TILE, FORM.inputs // tl.num_programs(1)
    output, row, begin = first + tl.arange(0, TILE), tl.arange(0, ROWS), tl.program_id(1) * share
    count = tl.load(table, tl.program_id(1) == 0, 0)  # one part of the sum has the updates
    chunks, row_slot = tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    admit_next(EARLY)

    total = tl.zeros([TILE, ROWS], tl.float32)
    for start in range(begin, begin + share, BLOCK):
        total = tl.dot(weight_tiles.load([first, start]), tl.trans(x_tiles.load([0, start])), total)
    if row_scales is not None:
        total *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    await_previous(EARLY)
    total = updated(total, first, row, row_slot, table, count, chunks, b, low, FORM, LOW_PARTS, 8 if ROWS <= 32 else 4)
    finish(total, 0, None, None, bias, out, rows, FORM.outputs, GATE)
