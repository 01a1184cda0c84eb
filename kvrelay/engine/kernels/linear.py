"""Linear layers on a GPU. Each call goes to a Triton GEMM where that was measured to be faster, and else to cuBLAS."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels import group_gemm, group_gemm_hopper
from kvrelay.engine.kernels.elementwise import act_and_mul, quantize
from kvrelay.engine.kernels.gemm import (
    GATE_INTERLEAVE,
    GATED_GEMM_MIN_ROWS,
    TILE_ROWS,
    gated_gemm,
    splitk_gemm,
    sum_partials,
)
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import Linear, RowParallelLinear
from kvrelay.engine.quantization import Fp8Tensor, Matrix, dequantized, values_of

_MIN_PROGRAMS = 64  # to saturate memory bandwidth
_MIN_BUSY_SHARE = 0.7  # of the SMs. A GEMM that would use fewer is split for two programs on each, if it may be.
_MIN_SPLIT_INPUTS = 1024  # of those programs


class SplitKTiling(NamedTuple):
    """For a group-quantized weight both are upper limits, because its tiles depend on the batch."""

    block_n: int  # outputs that one program computes
    splits: int  # of the inputs


def linear(projection: Projection) -> Linear:
    weight, bias = projection.weight, projection.bias
    # Dequantizing takes so long that it pays to give every SM work, though the splits then have to be added up.
    tiling = splitk_tiling(weight, max_splits=4 if isinstance(weight, GroupTensor) else 1)

    def run(x: Matrix) -> Tensor:
        if tiling and (partials := triton_gemm(x, weight, bias, tiling)) is not None:
            return sum_partials(partials)
        return cublas_gemm(x, weight, bias)

    return run


def row_parallel_linear(projection: Projection) -> RowParallelLinear:
    """A row-parallel layer: split-K for small batches, and otherwise cuBLAS, into the residual if it can."""
    weight, bias = projection.weight, projection.bias
    tiling = splitk_tiling(weight, max_splits=4)

    def run(x: Matrix, residual: Tensor | None) -> Tensor:
        if tiling and (partials := triton_gemm(x, weight, bias, tiling)) is not None:
            return partials
        if residual is not None and bias is None and not isinstance(weight, Fp8Tensor):
            return residual.addmm_(dequantized(x), _plain(weight).T)[None][:0]
        return cublas_gemm(x, weight, bias)[None]

    return run


class TritonGatedLinear:
    """The gate-up GEMM and activation. For the Triton GEMMs the two are interleaved, so that one program has both."""

    def __init__(self, projection: Projection, activation: Activation = "silu") -> None:
        self.tiling, self.activation = splitk_tiling(projection.weight, max_splits=1), activation
        if self.tiling:
            for fused in filter(None, (projection.weights, projection.biases)):
                fused.interleave(GATE_INTERLEAVE.value)
        self.weight, self.bias = projection.weight, projection.bias
        self._has_gated_gemm = self.tiling is not None and _has_tma_gemms(self.weight)
        self.fp8_output = projection.fp8_output and takes_fp8_inputs(self.weight)

    def __call__(self, x: Matrix) -> Matrix:
        if (partials := self._split_gemm(x)) is not None:
            return self.act_and_mul(partials)
        if self.tiling and (out := triton_gemm(x, self.weight, self.bias, self.tiling, self.activation)) is not None:
            return out[0]
        if self._has_gated_gemm and not isinstance(self.weight, Fp8Tensor) and len(values_of(x)) >= GATED_GEMM_MIN_ROWS:
            programs = sm_count(values_of(x).device)
            return gated_gemm(dequantized(x), _plain(self.weight), self.bias, self.activation, programs)
        return self.act_and_mul(cublas_gemm(x, self.weight, self.bias))

    def _split_gemm(self, x: Matrix) -> Tensor | None:
        """Split-K for a narrow weight in block FP8. The activation then takes the launch that would quantize."""
        if not (self.fp8_output and self.tiling and isinstance(weight := self.weight, GroupTensor)):
            return None
        tiling = group_gemm_hopper.hopper_tiling(weight, len(values_of(x)), max_splits=4)
        if tiling is None or tiling.splits == 1:
            return None
        return group_gemm_hopper.hopper_group_gemm(quantize(x), weight, self.bias, tiling)

    def act_and_mul(self, gate_up: Tensor) -> Matrix:
        return act_and_mul(gate_up, GATE_INTERLEAVE.value if self.tiling else None, self.fp8_output, self.activation)


def triton_gemm(
    x: Matrix, weight: Matrix, bias: Tensor | None, tiling: SplitKTiling, activation: Activation | None = None
) -> Tensor | None:
    """Returns the partial sums, [splits, rows, outputs], or None if cuBLAS is faster for this batch."""
    rows = len(values_of(x))
    if not isinstance(weight, GroupTensor):
        if rows > TILE_ROWS[-1]:
            return None
        return splitk_gemm(quantize_like(x, weight), weight, bias, tiling.block_n, tiling.splits, activation)
    if hopper_tiling := group_gemm_hopper.hopper_tiling(weight, rows, tiling.splits):
        return group_gemm_hopper.hopper_group_gemm(quantize_like(x, weight), weight, bias, hopper_tiling, activation)
    if not group_gemm.suits_group_gemm(weight, rows):
        return None
    tiles = group_gemm.group_tiling(weight, rows, tiling.block_n, tiling.splits)
    return group_gemm.group_gemm(quantize_like(x, weight), weight, bias, tiles, activation)


def cublas_gemm(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Fp8Tensor):
        return functional.linear(dequantized(x), _plain(weight), bias)
    x = quantize(x)
    scales = x.scales[:, None], weight.scales[None]
    out = torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=x.dtype, use_fast_accum=True)
    return out if bias is None else out.add_(bias)


def _plain(weight: Tensor | GroupTensor) -> Tensor:
    """A quantized weight is dequantized into memory that the next layer reuses."""
    return weight if isinstance(weight, Tensor) else group_gemm.dequantize(weight)


def _has_tma_gemms(weight: Matrix) -> bool:
    return compute_capability_major(values_of(weight).device) == HOPPER and weight.dtype.itemsize == 2


def splitk_tiling(weight: Matrix, max_splits: int) -> SplitKTiling | None:
    """The tiling that gives every SM work, or None if the split-K GEMM does not suit this weight or GPU."""
    if isinstance(weight, GroupTensor):
        group_gemm.check_group_weight(weight)
        block_n = math.gcd(weight.shape[0], 256)
        return SplitKTiling(block_n, max_splits) if block_n >= 32 else None
    values = values_of(weight)
    (outputs, inputs), sms = values.shape, sm_count(values.device)
    block_n, splits = 64 if outputs // 64 <= sms else 128, max_splits
    while splits > 1 and (splits * outputs // block_n > sms or inputs % (256 * splits)):
        splits //= 2
    if splits * outputs // block_n < _MIN_BUSY_SHARE * sms:
        doubled = min(max_splits, 2 * sms * block_n // outputs, inputs // _MIN_SPLIT_INPUTS)
        splits = doubled if doubled * outputs // block_n > sms else splits
    fits = not outputs % block_n and not inputs % 16 and splits * outputs // block_n >= _MIN_PROGRAMS
    return SplitKTiling(block_n, splits) if fits and _has_tma_gemms(weight) else None


def quantize_like(x: Matrix, weight: Matrix) -> Matrix:
    """`x` as the Triton GEMMs take it for this weight."""
    if takes_fp8_inputs(weight):
        return quantize(x)
    return dequantized(x) if isinstance(weight, GroupTensor) else x


def takes_fp8_inputs(weight: Matrix) -> bool:
    return group_gemm.takes_fp8(weight) if isinstance(weight, GroupTensor) else isinstance(weight, Fp8Tensor)
