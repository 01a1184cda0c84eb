"""FP8 (E4M3) quantization, with one scale for each output channel of a weight and for each token of an activation.

The helpers below take a `Matrix`, so that callers need not know whether it is quantized.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.engine.group_tensor import GroupTensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_ALIGNMENT = 16  # cuBLAS takes only a weight whose rows and columns are multiples of this
MIN_AMAX = 1e-12  # a row of zeros is scaled as if this were its largest magnitude


class Fp8Tensor(NamedTuple):
    """A quantized matrix, with a scale for each row."""

    values: Tensor
    scales: Tensor  # [rows], float32
    dtype: torch.dtype  # of the dequantized values

    def dequantize(self) -> Tensor:
        return (self.values.float() * self.scales[:, None]).to(self.dtype)


Matrix = Tensor | Fp8Tensor | GroupTensor


def quantize(x: Tensor) -> Fp8Tensor:
    scales = x.abs().amax(dim=1).float().clamp_(min=MIN_AMAX) / FP8_MAX
    return Fp8Tensor(saturating_cast(x / scales[:, None], FP8), scales, x.dtype)


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to `dtype`, clamping first for FP8: E4M3 has no infinity, so an overflow would become NaN."""
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def values_of(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.values


class Quantized(Protocol):
    def dequantize(self) -> Tensor: ...


def dequantized(matrix: Tensor | Quantized) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def shape_of(matrix: Matrix) -> tuple[int, ...]:
    """The shape of the dequantized matrix."""
    return matrix.shape if isinstance(matrix, GroupTensor) else tuple(values_of(matrix).shape)


def scales_of(x: Matrix, weight: Matrix) -> tuple[Tensor | None, Tensor | None]:
    """The activation and weight scales of a GEMM, or two `None`s if it is not in FP8."""
    return (x.scales, weight.scales) if isinstance(x, Fp8Tensor) and isinstance(weight, Fp8Tensor) else (None, None)


def tensors_of(matrix: Matrix) -> list[Tensor]:
    if isinstance(matrix, GroupTensor):
        return matrix.tensors()
    return [matrix.values, matrix.scales] if isinstance(matrix, Fp8Tensor) else [matrix]


def map_tensors(function: Callable[[Tensor], Tensor], matrix: Matrix) -> Matrix:
    """Applies `function` to the values and, if there are any, to the scales."""
    if isinstance(matrix, Fp8Tensor):
        return Fp8Tensor(function(matrix.values), function(matrix.scales), matrix.dtype)
    return matrix.map(function) if isinstance(matrix, GroupTensor) else function(matrix)


def split_rows(matrix: Matrix, lengths: list[int]) -> list[Matrix]:
    """Splits into views with these numbers of rows."""
    parts = zip(*(each.split(lengths) for each in tensors_of(matrix)), strict=True)
    return [with_tensors(matrix, part) for part in parts]


def concat_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenates along the rows. All matrices have one format."""
    if len(matrices) == 1:
        return matrices[0]
    return with_tensors(matrices[0], map(torch.cat, zip(*map(tensors_of, matrices), strict=True)))


def with_tensors(like: Matrix, tensors: Iterable[Tensor]) -> Matrix:
    """A matrix in the format of `like` that has these tensors, in the order of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), like)
