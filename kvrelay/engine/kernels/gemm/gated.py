"""The MLP's gate-up GEMM for large batches on Hopper, as a persistent kernel with the activation fused in.

It multiplies about as fast as cuBLAS, and never writes the gate and up outputs to memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.elementwise import activate
from kvrelay.engine.kernels.gemm.splitk import GATE_INTERLEAVE
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options

GATED_GEMM_MIN_ROWS = 2048  # below this, the last wave of tiles can waste more than the fusion saves
_BLOCK_M, _BLOCK_N, _BLOCK_K = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
_GROUP_M = tl.constexpr(24)  # row tiles that stay in L2 while the weight streams past them


def gated_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, programs: int) -> Tensor:
    """The MLP's gate-up GEMM for large batches: a persistent kernel that never writes gate and up to memory.

    Returns act(gate) * up, [rows, outputs / 2], from an interleaved 16-bit weight.
    """
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs // 2)
    _gated_gemm_kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [_BLOCK_M.value, _BLOCK_K.value]),
        TensorDescriptor.from_tensor(weight, [_BLOCK_N.value, _BLOCK_K.value]),
        TensorDescriptor.from_tensor(out, [_BLOCK_M.value, _BLOCK_N.value // 2]),
        bias,
        rows,
        outputs,
        inputs,
        ACTIVATION=activation,
        num_warps=8,
        num_stages=3,
        **pdl_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_gemm_kernel(
    x_tiles: tl.tensor_descriptor,  # TMA reads zeros beyond a tensor's edges, and writes nothing there
    weight_tiles: tl.tensor_descriptor,
    out_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The two loops are flattened into one, so that a tile's first loads overlap the previous tile's epilogue."""
    tiles_m, tiles_n = tl.cdiv(rows, _BLOCK_M), tl.cdiv(outputs, _BLOCK_N)
    pdl_barrier(PDL)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        row, output = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, _GROUP_M)
        row, output = row * _BLOCK_M, output * _BLOCK_N
        acc = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
        for start in range(0, inputs, _BLOCK_K):
            acc = tl.dot(x_tiles.load([row, start]), tl.trans(weight_tiles.load([output, start])), acc)
        if bias is not None:
            columns = output + tl.arange(0, _BLOCK_N)
            acc += tl.load(bias + columns, columns < outputs, 0.0)[None, :]
        pairs = tl.reshape(acc, [_BLOCK_M, _BLOCK_N // GATE_INTERLEAVE // 2, 2, GATE_INTERLEAVE])
        gate, up = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        gated = tl.reshape(activate(gate, ACTIVATION) * up, [_BLOCK_M, _BLOCK_N // 2])
        out_tiles.store([row, output // 2], gated.to(out_tiles.dtype))
