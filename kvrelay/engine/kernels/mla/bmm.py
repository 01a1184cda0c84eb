"""The batched matmuls (BMM) of MLA's absorbed form, which take queries into the latent space and outputs back."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.online_softmax import mask_head_padding, padded_width
from kvrelay.engine.kernels.pdl import discard, pdl_barrier, pdl_options, prefetch

_STAGES = 6
_FEW_HEADS = 32  # with which even small tiles make only a few programs for each SM


class BmmTiling(NamedTuple):
    """What one program takes."""

    weights: int
    rows: int
    depth: int | None = None  # the inputs of one pipeline stage, or None to load them all at once
    warps: int = 4
    discards: bool = False  # its inputs, which it alone reads, so that L2 does not write them back


def choose_tiling(weight: Tensor, rows: int, gathers: bool) -> BmmTiling:
    """Out of the latent space, each program reads all of its rows' latents, so it pays to give it many outputs."""
    if len(weight) <= _FEW_HEADS or weight.itemsize > 2 or compute_capability_major(weight.device) != HOPPER:
        return BmmTiling(8192, rows=32)  # 16 of DeepSeek's heads make 128 programs
    if gathers:
        return BmmTiling(16_384, rows=64)
    if rows > 32 and len(weight) >= 128 and weight.shape[1:] == (512, 128):  # one program for each SM
        return BmmTiling(65_536, rows=64 if rows <= 64 else 128, depth=64, warps=8, discards=rows <= 64)
    return BmmTiling(32_768, rows=64, depth=min(64, weight.shape[1]))


def per_head_bmm(
    x: Tensor, weight: Tensor, out: Tensor, rows: Tensor, gathers: bool, scales: Tensor | None = None
) -> None:
    """A batched matmul with one weight for each head.

    x: [rows, heads, inputs]; weight: [heads, inputs, outputs]; out: [rows, heads, outputs]
    It gathers `rows` of `x` if `gathers`. Otherwise it scatters to `rows` of `out`, and leaves `x` undefined.
    A row of -1 is padding.
    With the cache's `scales`, the result is multiplied by that of the latent.
    """
    heads, inputs, outputs = weight.shape
    tiling = choose_tiling(weight, len(rows), gathers)
    tile = min(outputs, max(16, tiling.weights // padded_width(inputs)))
    _bmm_kernel[(outputs // tile, heads, triton.cdiv(len(rows), tiling.rows))](
        x,
        weight,
        out,
        rows,
        scales,
        len(rows),
        x.stride(0),
        X_HEAD_STRIDE=x.stride(1),
        W_HEAD_STRIDE=weight.stride(0),
        W_INPUT_STRIDE=weight.stride(1),
        W_OUTPUT_STRIDE=weight.stride(2),
        INPUTS=inputs,
        WIDTH=padded_width(inputs),
        OUTPUTS=outputs,
        TILE=tile,
        ROWS=tiling.rows,
        GATHERS=gathers,
        DEPTH=tiling.depth,
        DISCARDS=tiling.discards,
        num_warps=tiling.warps,
        num_stages=_STAGES,
        **pdl_options(x.device),
    )


@triton.jit(do_not_specialize=["count"])
def _bmm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    x_row_stride: tl.tensor,
    X_HEAD_STRIDE: tl.constexpr,
    W_HEAD_STRIDE: tl.constexpr,
    W_INPUT_STRIDE: tl.constexpr,
    W_OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # INPUTS, padded to a power of two
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    GATHERS: tl.constexpr,
    DEPTH: tl.constexpr,
    DISCARDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Before the PDL barrier, while the previous kernel still runs, a program loads or prefetches all its weights."""
    head, inputs = tl.program_id(1), tl.arange(0, WIDTH if DEPTH is None else DEPTH)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    index = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + index, index < count, -1).to(tl.int64)
    weight = weight + head * W_HEAD_STRIDE + outputs * W_OUTPUT_STRIDE
    if DEPTH is None:
        weight += inputs[:, None] * W_INPUT_STRIDE
        block = tl.load(weight) if WIDTH == INPUTS else tl.load(weight, inputs[:, None] < INPUTS, 0.0)
    elif PDL:
        prefetch(weight + tl.arange(0, INPUTS // DEPTH)[:, None] * DEPTH * W_INPUT_STRIDE)
    if scales is not None:
        latent_scale = tl.load(scales + 1)
    pdl_barrier(PDL, LAUNCH_FIRST=not GATHERS)  # attention may read the cache as soon as it is launched
    source, destination = row if GATHERS else index, index if GATHERS else row
    x += head * X_HEAD_STRIDE
    at = x + source * x_row_stride + inputs[None, :]
    if DEPTH is None:
        values = tl.load(at, mask_head_padding(row >= 0, inputs[None, :], INPUTS), 0.0)
        result = tl.dot(values, block, input_precision="ieee")
    else:
        result = tl.zeros([ROWS, TILE], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            block = tl.load(weight + (start + inputs[:, None]) * W_INPUT_STRIDE)
            result = tl.dot(tl.load(at + start, row >= 0, 0.0), block, result)
    if scales is not None:
        result *= latent_scale
    tl.store(out + (destination * tl.num_programs(1) + head) * OUTPUTS + outputs, result, row >= 0)
    if DISCARDS:
        discard(x + tl.minimum(index, count - 1) * x_row_stride + tl.arange(0, INPUTS // 64)[None, :] * 64)
