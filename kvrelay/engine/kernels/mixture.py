"""A mixture of experts in four launches, whose sizes depend on nothing but the step's rows."""

import math
from collections.abc import Iterable
from functools import cache

import torch
import triton
from torch import Tensor

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.kernels.expert_product import Tiling, narrow, widen
from kvrelay.engine.kernels.fp8 import quantize
from kvrelay.engine.kernels.product import interleaved
from kvrelay.engine.kernels.routing import route
from kvrelay.engine.layers.fp8 import Matrix, Scaled, values_of
from kvrelay.engine.layers.mixture import Expert, Router
from kvrelay.engine.layers.ops import Adding
from kvrelay.engine.layers.tally import Tally
from kvrelay.protocol.errors import StartupError

_GRAIN = 32  # widths are filled up with zeros to a multiple of this, so that no tile is ragged

# By the rows of a tile, for widening and for narrowing: outputs, bytes of input at a time, stages and warps.
# None takes over 97 KiB of shared memory, so that on Hopper one program loads while another stores.
_TILINGS = {
    16: ((64, 256, 3, 4), (64, 256, 4, 4)),
    32: ((64, 256, 3, 4), (64, 256, 4, 4)),
    64: ((128, 128, 4, 4), (128, 128, 4, 4)),
    128: ((128, 128, 3, 4), (128, 128, 3, 4)),
}


def mixture(shape: Experts, router: Router, experts: Iterable[Expert], tally: Tally, layer: int) -> Adding:
    """It gives a part for each of a token's experts, so the sum is left to the next norm, and has a fixed order."""
    hidden, counts = router.weight.shape[1], tally.of(layer)
    if hidden % _GRAIN:
        raise StartupError(f"on a GPU, experts need a hidden size that is a multiple of {_GRAIN}, not {hidden}")
    width = triton.cdiv(shape.width, _GRAIN) * _GRAIN
    gates_and_ups, downs = _stack(experts, shape.count + shape.shared, width, router.weight)
    fp8 = isinstance(downs, Scaled)

    def run(x: Matrix, _: Tensor | None) -> Tensor:
        queues = route(shape, x.widened() if isinstance(x, Scaled) else x, router, tally.real_rows)
        tile_rows = _tile_rows(shape, len(values_of(x)), x.dtype)
        widening, narrowing = _tilings(tile_rows, hidden, width, values_of(downs).itemsize)
        inner = widen(quantize(x) if fp8 else x, gates_and_ups, queues, widening)
        return narrow(quantize(inner) if fp8 else inner, downs, queues, narrowing, counts)

    tally.rehearse = lambda rows: run(router.weight.new_zeros(rows, hidden), None)
    return run


def _tile_rows(shape: Experts, rows: int, dtype: torch.dtype) -> int:
    """Enough for twice an average queue, so that most experts' weights are read once."""
    wanted = triton.next_power_of_2(triton.cdiv(2 * rows * shape.per_token, shape.count))
    return min(max(16, int(wanted)), 32 if dtype == torch.float32 else 128)


@cache
def _tilings(rows: int, hidden: int, width: int, value_bytes: int) -> list[Tiling]:
    shapes = (2 * width, hidden), (hidden, width)
    return [
        Tiling(rows, math.gcd(tile, outputs), math.gcd(block // value_bytes, inputs), *launch)
        for (outputs, inputs), (tile, block, *launch) in zip(shapes, _TILINGS[rows], strict=True)
    ]


def _stack(experts: Iterable[Expert], count: int, width: int, like: Tensor) -> tuple[Matrix, Matrix]:
    """Each expert's rows in turn. They are copied in as they come."""
    hidden, stacks = like.shape[1], list[Tensor]()
    for index, (gate, up, down) in enumerate(experts):
        pieces = [_paired(values_of(gate), values_of(up), width), _filled(values_of(down), hidden, width)]
        if isinstance(gate, Scaled) and isinstance(up, Scaled) and isinstance(down, Scaled):
            pieces += [_paired(gate.scales, up.scales, width), down.scales]
        stacks = stacks or [piece.new_empty(count, *piece.shape) for piece in pieces]
        for stack, piece in zip(stacks, pieces, strict=True):
            stack[index] = piece
    first, second, *scales = (stack.flatten(0, 1) for stack in stacks)
    return (Scaled(first, scales[0], like.dtype), Scaled(second, scales[1], like.dtype)) if scales else (first, second)


def _paired(gate: Tensor, up: Tensor, width: int) -> Tensor:
    return interleaved(torch.cat([_filled(each, width, *each.shape[1:]) for each in (gate, up)]))


def _filled(x: Tensor, *shape: int) -> Tensor:
    if x.shape == shape:
        return x
    whole = x.new_zeros(shape)
    whole[tuple(map(slice, x.shape))] = x
    return whole
