"""The MLP's first product for thousands of rows, on Hopper.

It multiplies about as fast as the library, and ends in the gate, so both halves are never written out.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.fused import activated
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.kernels.product import GATE_RUN

FEWEST_ROWS = 2048  # below this, the last wave of tiles can waste more than the gate saves
_ROWS, _OUTPUTS, _INPUTS = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)  # of a tile
_BAND = tl.constexpr(24)  # tiles of rows, which stay in L2 while the weight passes them


def tall_product(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation, programs: int) -> Tensor:
    """[rows, outputs / 2], from a 16-bit weight whose gate is interleaved. The programs take tiles in turn."""
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs // 2)
    _tall_product[(programs,)](
        TensorDescriptor.from_tensor(x, [_ROWS.value, _INPUTS.value]),
        TensorDescriptor.from_tensor(weight, [_OUTPUTS.value, _INPUTS.value]),
        TensorDescriptor.from_tensor(out, [_ROWS.value, _OUTPUTS.value // 2]),
        *(bias, rows, outputs, inputs, gate),
        num_warps=8,
        num_stages=3,
        **early_launch(x.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _tall_product(
    x_tiles: tl.tensor_descriptor,  # the copy engine reads zeros beyond their edges, and writes nothing there
    weight_tiles: tl.tensor_descriptor,
    out_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The two loops are compiled as one, so that a tile's first loads overlap the gate of the tile before."""
    down, across = tl.cdiv(rows, _ROWS), tl.cdiv(outputs, _OUTPUTS)
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, output = tl.swizzle2d(tile // across, tile % across, down, across, _BAND)
        row, output = row * _ROWS, output * _OUTPUTS
        total = tl.zeros([_ROWS, _OUTPUTS], tl.float32)
        for start in range(0, inputs, _INPUTS):
            total = tl.dot(x_tiles.load([row, start]), tl.trans(weight_tiles.load([output, start])), total)
        if bias is not None:
            columns = output + tl.arange(0, _OUTPUTS)
            total += tl.load(bias + columns, columns < outputs, 0.0)[None, :]
        pairs = tl.reshape(total, [_ROWS, _OUTPUTS // GATE_RUN // 2, 2, GATE_RUN])
        gate, up = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        gated = tl.reshape(activated(gate, GATE) * up, [_ROWS, _OUTPUTS // 2])
        out_tiles.store([row, output // 2], gated.to(out_tiles.dtype))
