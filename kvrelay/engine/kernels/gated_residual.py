"""The two kernels of a gated residual, each one pass over the streams. `layers/gated_residual.py` has their twins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.layers.gated_residual import BlockOutput
from kvrelay.engine.layers.norm import RMSNorm


def add_and_norm(streams: Tensor, block: BlockOutput | None, norm: RMSNorm) -> Tensor:
    out, (partials, rate_logits) = torch.empty_like(streams), block or (None, None)
    _add_and_norm_kernel[streams.shape[:2]](
        streams,
        partials,
        rate_logits,
        norm.weight,
        out,
        SPLITS=len(block.partials) if block else 0,
        RATES_STRIDE=block.rate_logits.stride(0) if block else 0,
        EPS=norm.eps,
        **row_launch_options(streams[:, 0]),
    )
    return out


@triton.jit
def _add_and_norm_kernel(
    streams: tl.tensor,
    partials: tl.tensor,
    rate_logits: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, stream, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, (row * tl.num_programs(1) + stream) * WIDTH + columns
    gain = tl.load(weight + stream * WIDTH + columns, mask, 0.0)
    pdl_barrier(PDL)
    total = tl.load(streams + at, mask, 0.0).to(tl.float32)
    if SPLITS:
        rate = 2 * tl.sigmoid(tl.load(rate_logits + row * RATES_STRIDE + stream).to(tl.float32))
        for split in tl.static_range(SPLITS):
            total += rate * tl.load(partials + (split * tl.num_programs(0) + row) * WIDTH + columns, mask, 0.0)
        tl.store(streams + at, total, mask)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain, mask)


def gated_mean(normed: Tensor, gate_logits: Tensor) -> Tensor:
    out = normed.new_empty(normed[:, 0].shape)
    _gated_mean_kernel[(len(out),)](normed, gate_logits, out, STREAMS=normed.shape[1], **row_launch_options(out))
    return out


@triton.jit
def _gated_mean_kernel(
    normed: tl.tensor,
    gate_logits: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    for stream in tl.static_range(STREAMS):
        at = (row * STREAMS + stream) * WIDTH + columns
        total += tl.sigmoid(tl.load(gate_logits + at, mask, 0.0).to(tl.float32)) * tl.load(normed + at, mask, 0.0)
    tl.store(out + row * WIDTH + columns, total / STREAMS, mask)
