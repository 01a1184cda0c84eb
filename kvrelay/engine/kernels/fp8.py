"""Rounds the input of an FP8 product, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers import fp8
from kvrelay.engine.layers.fp8 import FP8, Matrix, Scaled

LARGEST, TINY = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.TINY)


def empty_scaled(like: Tensor) -> Scaled:
    return Scaled(torch.empty_like(like, dtype=FP8), like.new_empty(len(like), dtype=torch.float32), like.dtype)


def one_row_each(x: Tensor) -> dict[str, int]:
    """The launch options of a kernel whose programs each hold a whole row."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(16, max(1, block // 512)), **early_launch(x.device)}


def quantize(x: Matrix) -> Scaled:
    if isinstance(x, Scaled):
        return x
    out = empty_scaled(x)
    _quantize[(len(x),)](x, out.values, out.scales, **one_row_each(x))
    return out


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(EARLY, BRIEF=True)
    row = tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, scale_down(row, scales + tl.program_id(0)), columns < WIDTH)


@triton.jit
def scale_down(row: tl.tensor, scale_out: tl.tensor) -> tl.tensor:
    scale = tl.maximum(tl.max(tl.abs(row)), TINY) / LARGEST
    tl.store(scale_out, scale)
    return row * (1 / scale)
