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

_SHRINK_SPLITS = 8  # so that even one adapter's shrink is spread over several SMs
_SHARED_BYTES = 180_000  # leaves enough shared memory for a program of the shrink kernel on the same SM


def adapted_product(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    lora: Factors,
    mapping: Choices,
    block_n: int,
    splits: int = 1,
    activation: Activation | None = None,
) -> Tensor:
    """`splitk_gemm` with the LoRA expand fused in, for one group of rows. Returns [splits, rows, outputs]."""
    shrunk = shrink(x, lora, mapping, _SHRINK_SPLITS)
    inputs, weights = values_of(x), values_of(weight)
    rows, outputs = max(16, triton.next_power_of_2(len(inputs))), len(weights)
    block_bytes = 256 if block_n + rows <= 192 else 128
    block_k = block_bytes // weights.itemsize
    out: Tensor = inputs.new_empty(splits, len(inputs), outputs // 2 if activation else outputs, dtype=x.dtype)
    scales = scales_of(x, weight)
    _fused_lora_gemm_kernel[(outputs // block_n, splits)](
        *(
            TensorDescriptor.from_tensor(weights, [block_n, block_k]),
            TensorDescriptor.from_tensor(inputs, [rows, block_k]),
        ),
        *(*scales, bias, out, shrunk, lora.b, *mapping, len(inputs), form_of(lora, bool(activation))),
        *(_SHRINK_SPLITS, block_n, rows, block_k, activation),
        num_stages=min(10, _SHARED_BYTES // ((block_n + rows) * block_bytes)),
        num_warps=8 if block_n > 64 else 4,  # with fewer, the adapters' weights would not fit into the registers
        **early_launch(out.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _fused_lora_gemm_kernel(
    weight_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    row_slots: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    SHRINK_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Runs beside the shrink kernel, which launches it once `x` is complete. Only the expand waits for the shrink."""
    first, split_size = tl.program_id(0) * BLOCK_N, SHAPE.inputs // tl.num_programs(1)
    output, row, begin = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M), tl.program_id(1) * split_size
    count = tl.load(table, tl.program_id(1) == 0, 0)  # only the first split adds the LoRA update
    chunks, row_slot = tl.load(table + 1), tl.load(row_slots + row, row < rows, -1)
    admit_next(PDL)

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(begin, begin + split_size, BLOCK_K):
        acc = tl.dot(weight_tiles.load([first, start]), tl.trans(x_tiles.load([0, start])), acc)
    if row_scales is not None:
        acc *= tl.load(output_scales + output)[:, None] * tl.load(row_scales + row, row < rows, 0.0)[None, :]
    await_previous(PDL)
    acc = updated(
        acc, first, row, row_slot, table, count, chunks, b, shrunk, SHAPE, SHRINK_SPLITS, 8 if BLOCK_M <= 32 else 4
    )
    finish(acc, 0, None, None, bias, out, rows, SHAPE.outputs, ACTIVATION)
