"""The gate and the norm that end a Mamba-2 mixer, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.fp8 import one_row_each
from kvrelay.engine.kernels.overlap import await_inputs
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.recurrence import Pooling


def gated_norm(y: Tensor, gates: Tensor, norm: Norm, groups: int, pooling: Pooling | None) -> Tensor:
    """In place. Where ranks share a group, a first pass only finds their mean squares."""

    def launch(means: Tensor | None, measures: bool) -> None:
        options = one_row_each(y.view(len(y) * groups, -1))
        _gated_norm[len(y), groups](y, gates, norm.weight, means, gates.stride(0), norm.eps, measures, **options)

    if pooling:
        launch(means := y.new_empty(len(y), groups, dtype=torch.float32), measures=True)
    launch(pooling(means) if pooling else None, measures=False)
    return y


@triton.jit
def _gated_norm(
    y: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    MEASURES: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    index, inside = row * tl.num_programs(1) + group, columns < WIDTH
    gain = tl.load(weight + group * WIDTH + columns, inside, 0.0).to(tl.float32)
    await_inputs(EARLY, BRIEF=True)
    gate = tl.load(gates + row * GATE_STRIDE + group * WIDTH + columns, inside, 0.0).to(tl.float32)
    gated = tl.load(y + index * WIDTH + columns, inside, 0.0) * (gate * tl.sigmoid(gate))
    if MEASURES:
        tl.store(means + index, tl.sum(gated * gated) / WIDTH)
    else:
        mean = tl.sum(gated * gated) / WIDTH if means is None else tl.load(means + index)
        tl.store(y + index * WIDTH + columns, gated * tl.rsqrt(mean + EPS) * gain, inside)
