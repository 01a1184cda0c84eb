"""A mixture of experts in four launches, whose sizes depend on nothing but the step's rows."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import chain

import torch
import triton
from torch import Tensor

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.kernels.expert_product import Tiling, narrow, widen
from kvrelay.engine.kernels.fp8 import quantize
from kvrelay.engine.kernels.product import GATE_RUN
from kvrelay.engine.kernels.routing import route
from kvrelay.engine.layers.fp8 import Matrix, Scaled, mapped, split, values_of
from kvrelay.engine.layers.mixture import Expert, Router
from kvrelay.engine.layers.ops import Adding
from kvrelay.engine.layers.tally import Tally
from kvrelay.protocol.errors import StartupError

_ALIGNMENT = 32  # expert widths are padded with zeros to a multiple of this, so that no tile is ragged

# By block_m, for the gate-up GEMM and the down GEMM: (block_n, block_k in bytes, stages, warps).
# None takes over 97 KiB of shared memory, so that on Hopper one program loads while another stores.
_TILINGS = {
    16: ((64, 256, 3, 4), (64, 256, 4, 4)),
    32: ((64, 256, 3, 4), (64, 256, 4, 4)),
    64: ((128, 128, 4, 4), (128, 128, 4, 4)),
    128: ((128, 128, 3, 4), (128, 128, 3, 4)),
}


def mixture(shape: Experts, router: Router, experts: Iterable[Expert], tally: Tally, layer: int) -> Adding:
    """An MoE layer in four launches, whose sizes depend only on the number of rows, so that a CUDA graph can hold them.

    It returns one partial sum for each of a token's experts. The next norm adds them, in a fixed order.
    """
    hidden, counts = router.weight.shape[1], tally.of(layer)
    if hidden % _ALIGNMENT:
        raise StartupError(f"on a GPU, experts need a hidden size that is a multiple of {_ALIGNMENT}, not {hidden}")
    width = triton.cdiv(shape.width, _ALIGNMENT) * _ALIGNMENT
    gate_up_weights, down_weights = _stack_experts(experts, shape.count + shape.shared, width, hidden)
    fp8 = isinstance(down_weights, Scaled)

    def run(x: Matrix, _: Tensor | None) -> Tensor:
        queues = route(shape, x.widened() if isinstance(x, Scaled) else x, router, tally.real_rows)
        block_m = _choose_block_m(shape, len(values_of(x)), x.dtype)
        gate_up_tiling, down_tiling = _tilings(block_m, hidden, width, values_of(down_weights).itemsize)
        inner = widen(quantize(x) if fp8 else x, gate_up_weights, queues, gate_up_tiling)
        return narrow(quantize(inner) if fp8 else inner, down_weights, queues, down_tiling, counts)

    tally.rehearse = lambda rows: run(router.weight.new_zeros(rows, hidden), None)
    return run


def _choose_block_m(shape: Experts, rows: int, dtype: torch.dtype) -> int:
    """Twice the average queue length, so that most experts' weights are read once."""
    wanted = triton.next_power_of_2(triton.cdiv(2 * rows * shape.per_token, shape.count))
    return min(max(16, int(wanted)), 32 if dtype == torch.float32 else 128)


@cache
def _tilings(rows: int, hidden: int, width: int, value_bytes: int) -> list[Tiling]:
    shapes = (2 * width, hidden), (hidden, width)
    return [
        Tiling(rows, math.gcd(tile, outputs), math.gcd(block // value_bytes, inputs), *launch)
        for (outputs, inputs), (tile, block, *launch) in zip(shapes, _TILINGS[rows], strict=True)
    ]


def _stack_experts(experts: Iterable[Expert], count: int, width: int, hidden: int) -> tuple[Matrix, Matrix]:
    """Stacks all experts' weights into two matrices. Each expert is moved in as it is loaded."""
    rest = iter(experts)
    first = next(rest)
    gate_up_weights = _empty_like(first.gate_and_up.matrix, count * 2 * width, hidden)
    down_weights = _empty_like(first.down.matrix, count * hidden, width)
    views = split(gate_up_weights, [2 * width] * count), split(down_weights, [hidden] * count)
    for expert, gate_up, down in zip(chain([first], rest), *views, strict=True):
        expert.gate_and_up.move(gate_up, GATE_RUN.value)
        expert.down.move(down)
    return gate_up_weights, down_weights


def _empty_like(like: Matrix, *shape: int) -> Matrix:
    return mapped(lambda each: each.new_empty(shape[: each.dim()]), like)
