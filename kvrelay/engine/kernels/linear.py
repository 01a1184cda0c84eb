"""Linear layers on a GPU. Each call goes to a Triton GEMM where that was measured to be faster, and else to cuBLAS."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.devices import HOPPER, generation
from kvrelay.engine.kernels.fp8 import quantize
from kvrelay.engine.kernels.fused import gate_mul
from kvrelay.engine.kernels.product import GATE_RUN, TILE_ROWS, product
from kvrelay.engine.kernels.tall_product import FEWEST_ROWS, tall_product
from kvrelay.engine.layers.fp8 import Matrix, Scaled, values_of
from kvrelay.engine.layers.ops import Adding, Linear
from kvrelay.engine.layers.rows import Projection

_MIN_PROGRAMS = 64  # to saturate memory bandwidth


def linear(projection: Projection) -> Linear:
    weight, bias = projection.weight, projection.bias
    tiling = tiling_for(weight, max_splits=1)

    def run(x: Matrix) -> Tensor:
        if tiling and is_few(x):
            return product(to_suit(x, weight), weight, bias, *tiling)[0]
        return library_product(x, weight, bias)

    return run


def adding(projection: Projection) -> Adding:
    """A row-parallel layer: split-K for small batches, and otherwise cuBLAS, into the residual if it can."""
    weight, bias = projection.weight, projection.bias
    tiling = tiling_for(weight, max_splits=4)

    def run(x: Matrix, residual: Tensor | None) -> Tensor:
        if tiling and is_few(x):
            return product(to_suit(x, weight), weight, bias, *tiling)
        if residual is not None and bias is None and not isinstance(weight, Scaled):
            return residual.addmm_(values_of(x), weight.T)[None][:0]
        return library_product(x, weight, bias)[None]

    return run


class GatedProduct:
    """The gate-up GEMM and activation. For the Triton GEMMs the two are interleaved, so that one program has both."""

    def __init__(self, projection: Projection, activation: Activation = "silu") -> None:
        self.tiling, self.activation = tiling_for(projection.weight, max_splits=1), activation
        if self.tiling:
            for fused in filter(None, projection):
                fused.interleave(GATE_RUN.value)
        self.weight, self.bias = projection.weight, projection.bias

    def __call__(self, x: Matrix) -> Matrix:
        if self.tiling and is_few(x):
            return product(to_suit(x, self.weight), self.weight, self.bias, *self.tiling, activation=self.activation)[0]
        if self.tiling and isinstance(self.weight, Tensor) and len(values_of(x)) >= FEWEST_ROWS:
            programs = torch.cuda.get_device_properties(self.weight.device).multi_processor_count
            return tall_product(values_of(x), self.weight, self.bias, self.activation, programs)
        return self.gate(library_product(x, self.weight, self.bias))

    def gate(self, gate_up: Tensor) -> Matrix:
        return gate_mul(
            gate_up, GATE_RUN.value if self.tiling else None, isinstance(self.weight, Scaled), self.activation
        )


def library_product(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Scaled):
        return functional.linear(values_of(x), weight, bias)
    x = quantize(x)
    scales = x.scales[:, None], weight.scales[None]
    out = torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=x.dtype, use_fast_accum=True)
    return out if bias is None else out.add_(bias)


def is_few(x: Matrix) -> bool:
    return len(values_of(x)) <= TILE_ROWS[-1]


def tiling_for(weight: Matrix, max_splits: int) -> tuple[int, int] | None:
    """The (block_n, splits) that give every SM work, or None if the split-K GEMM does not suit this weight or GPU."""
    values = values_of(weight)
    (outputs, inputs), gpu = values.shape, torch.cuda.get_device_properties(values.device)
    block_n, splits = 64 if outputs // 64 <= gpu.multi_processor_count else 128, max_splits
    while splits > 1 and (splits * outputs // block_n > gpu.multi_processor_count or inputs % (256 * splits)):
        splits //= 2
    fits = not outputs % block_n and not inputs % 16 and splits * outputs // block_n >= _MIN_PROGRAMS
    return (block_n, splits) if fits and generation(values.device) == HOPPER and weight.dtype.itemsize == 2 else None


def to_suit(x: Matrix, weight: Matrix) -> Matrix:
    return quantize(x) if isinstance(weight, Scaled) else x
