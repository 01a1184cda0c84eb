"""Rounds the input of an FP8 product, with a scale for each token."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers import fp8
from kvrelay.engine.layers.fp8 import FP8, Matrix, Scaled

LARGEST, TINY = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.TINY)


def empty_rows(x: Tensor, width: int, fp8: bool) -> tuple[Matrix, Tensor, Tensor | None]:
    """Allocates an output row for each row of `x`. Returns the `Matrix`, and its values and scales for `store_row`."""
    values = x.new_empty(x.shape[0], width, dtype=FP8 if fp8 else None)
    scales = x.new_empty(x.shape[0], dtype=torch.float32) if fp8 else None
    return values if scales is None else Scaled(values, scales, x.dtype), values, scales


def one_row_each(x: Tensor) -> dict[str, int]:
    """The launch options of a kernel in which each program holds one whole row."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(16, max(1, block // 512)), **early_launch(x.device)}


def quantize(x: Matrix) -> Scaled:
    """Dynamic per-token FP8 quantization. An input that is already in FP8 is returned as it is."""
    if isinstance(x, Scaled):
        return x
    out, values, scales = empty_rows(x, x.shape[1], fp8=True)
    _quantize_kernel[(len(x),)](x, values, scales, **one_row_each(x))
    return cast(Scaled, out)


@triton.jit
def _quantize_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(PDL, LAUNCH_FIRST=True)
    store_row(out + at, tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32), columns < WIDTH, scales)


@triton.jit
def store_row(at: tl.tensor, row: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> None:
    """Stores a row, quantized to FP8 if `scales` is given."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), TINY) / LARGEST
        tl.store(scales + tl.program_id(0), scale)
        row *= 1 / scale
    tl.store(at, row, mask)
