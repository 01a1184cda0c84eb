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
    gates_and_ups, downs = _stack(experts, shape.count + shape.shared, width, hidden)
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


def _stack(experts: Iterable[Expert], count: int, width: int, hidden: int) -> tuple[Matrix, Matrix]:
    """Each expert's rows in turn. They are moved in as they come."""
    rest = iter(experts)
    first = next(rest)
    gates_and_ups = _room(first.gate_and_up.matrix, count * 2 * width, hidden)
    downs = _room(first.down.matrix, count * hidden, width)
    rooms = split(gates_and_ups, [2 * width] * count), split(downs, [hidden] * count)
    for expert, gate_and_up, down in zip(chain([first], rest), *rooms, strict=True):
        expert.gate_and_up.move(gate_and_up, GATE_RUN.value)
        expert.down.move(down)
    return gates_and_ups, downs


def _room(like: Matrix, *shape: int) -> Matrix:
    return mapped(lambda each: each.new_empty(shape[: each.dim()]), like)
