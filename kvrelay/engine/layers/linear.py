"""Linear layers (column-parallel, gated and row-parallel): their call signatures, and their torch implementations.

`LayerFactory` shards their weights over the tensor-parallel ranks, and adds the all-reduce.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.quantization import Fp8Tensor, Matrix, quantize, values_of

ShardedDim = tuple[int, range]  # a dimension's size, and this rank's part of it

# With an FP8 weight, a linear layer also quantizes its input, unless that is already in FP8.
Linear = Callable[[Matrix], Tensor]
# The fused gate and up projections of an MLP, and the activation: act(gate) * up.
GatedLinear = Callable[[Matrix], Matrix]


class RowParallelLinear(Protocol):
    """A row-parallel layer: an output projection (o_proj, down_proj) whose inputs are sharded over the ranks."""

    def __call__(self, x: Matrix, residual: Tensor | None, /) -> Tensor:
        """May accumulate into `residual` in place.

        Returns the split-K partial sums not yet added, as [splits, rows, hidden]; the next `add_rms_norm` reduces them.
        """


def linear(projection: Projection) -> Linear:
    """A linear layer in torch. Quantized weights are dequantized once, so they save neither memory nor time."""
    is_fp8, gemm = isinstance(projection.weight, Fp8Tensor), projection.weights.pack(projection.bias)
    if is_fp8:
        return lambda x: gemm(quantize(values_of(x)).dequantize())
    return lambda x: gemm(values_of(x))


def gated_linear(projection: Projection, activation: Activation = "silu") -> GatedLinear:
    gemm = linear(projection)
    return lambda x: ACT_AND_MUL[activation](gemm(x))


def row_parallel_linear(projection: Projection) -> RowParallelLinear:
    gemm = linear(projection)
    return lambda x, _: gemm(x)[None]


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh").mul_(up)


def squared_relu(x: Tensor) -> Tensor:
    return x.relu_().square_()


ACT_AND_MUL = {"silu": silu_and_mul, "gelu": gelu_and_mul}
