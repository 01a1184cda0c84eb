"""Chooses between our matrix products, where they have been measured to be faster, and cuBLAS."""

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

_FEWEST_PROGRAMS = 64  # that keep the memory system busy


def linear(projection: Projection) -> Linear:
    weight, bias = projection.weight, projection.bias
    tiling = tiling_for(weight, most_parts=1)

    def run(x: Matrix) -> Tensor:
        if tiling and is_few(x):
            return product(to_suit(x, weight), weight, bias, *tiling)[0]
        return library_product(x, weight, bias)

    return run


def adding(projection: Projection) -> Adding:
    weight, bias = projection.weight, projection.bias
    tiling = tiling_for(weight, most_parts=4)

    def run(x: Matrix, residual: Tensor | None) -> Tensor:
        if tiling and is_few(x):
            return product(to_suit(x, weight), weight, bias, *tiling)
        if residual is not None and bias is None and not isinstance(weight, Scaled):
            return residual.addmm_(values_of(x), weight.T)[None][:0]
        return library_product(x, weight, bias)[None]

    return run


class GatedProduct:
    """Where our kernel suits, the gate's rows are interleaved with the others, so that one program has both."""

    def __init__(self, projection: Projection, activation: Activation = "silu") -> None:
        self.tiling, self.activation = tiling_for(projection.weight, most_parts=1), activation
        if self.tiling:
            for rows in filter(None, projection):
                rows.interleave(GATE_RUN.value)
        self.weight, self.bias = projection.weight, projection.bias

    def __call__(self, x: Matrix) -> Matrix:
        if self.tiling and is_few(x):
            return product(to_suit(x, self.weight), self.weight, self.bias, *self.tiling, gate=self.activation)[0]
        if self.tiling and isinstance(self.weight, Tensor) and len(values_of(x)) >= FEWEST_ROWS:
            programs = torch.cuda.get_device_properties(self.weight.device).multi_processor_count
            return tall_product(values_of(x), self.weight, self.bias, self.activation, programs)
        return self.gate(library_product(x, self.weight, self.bias))

    def gate(self, both: Tensor) -> Matrix:
        return gate_mul(both, GATE_RUN.value if self.tiling else None, isinstance(self.weight, Scaled), self.activation)


def library_product(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Scaled):
        return functional.linear(values_of(x), weight, bias)
    x = quantize(x)
    scales = x.scales[:, None], weight.scales[None]
    out = torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=x.dtype, use_fast_accum=True)
    return out if bias is None else out.add_(bias)


def is_few(x: Matrix) -> bool:
    return len(values_of(x)) <= TILE_ROWS[-1]


def tiling_for(weight: Matrix, most_parts: int) -> tuple[int, int] | None:
    """The outputs of a program and the parts of the input that give each multiprocessor work, if our kernel suits."""
    values = values_of(weight)
    (outputs, inputs), gpu = values.shape, torch.cuda.get_device_properties(values.device)
    tile, parts = 64 if outputs // 64 <= gpu.multi_processor_count else 128, most_parts
    while parts > 1 and (parts * outputs // tile > gpu.multi_processor_count or inputs % (256 * parts)):
        parts //= 2
    fits = not outputs % tile and not inputs % 16 and parts * outputs // tile >= _FEWEST_PROGRAMS
    return (tile, parts) if fits and generation(values.device) == HOPPER and weight.dtype.itemsize == 2 else None


def to_suit(x: Matrix, weight: Matrix) -> Matrix:
    return quantize(x) if isinstance(weight, Scaled) else x
