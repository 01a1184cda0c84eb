"""The gate and the norm that end a Mamba-2 mixer, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.fp8 import one_row_each
from kvrelay.engine.kernels.overlap import await_inputs
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.recurrence import Pooling


def gated_norm(y: Tensor, gates: Tensor, norm: Norm, groups: int, reduce_means: Pooling | None) -> Tensor:
    """RMSNorm of y * silu(gates) by group, in place. If ranks share a group, a first pass finds their mean squares."""

    def launch(means: Tensor | None, means_only: bool) -> None:
        options = one_row_each(y.view(len(y) * groups, -1))
        _gated_norm_kernel[len(y), groups](
            y, gates, norm.weight, means, gates.stride(0), norm.eps, means_only, **options
        )

    if reduce_means:
        launch(means := y.new_empty(len(y), groups, dtype=torch.float32), means_only=True)
    launch(reduce_means(means) if reduce_means else None, means_only=False)
    return y


@triton.jit
def _gated_norm_kernel(
    y: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    MEANS_ONLY: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    index, mask = row * tl.num_programs(1) + group, columns < WIDTH
    gain = tl.load(weight + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    await_inputs(PDL, LAUNCH_FIRST=True)
    gate = tl.load(gates + row * GATE_STRIDE + group * WIDTH + columns, mask, 0.0).to(tl.float32)
    gated = tl.load(y + index * WIDTH + columns, mask, 0.0) * (gate * tl.sigmoid(gate))
    if MEANS_ONLY:
        tl.store(means + index, tl.sum(gated * gated) / WIDTH)
    else:
        mean = tl.sum(gated * gated) / WIDTH if means is None else tl.load(means + index)
        tl.store(y + index * WIDTH + columns, gated * tl.rsqrt(mean + EPS) * gain, mask)
