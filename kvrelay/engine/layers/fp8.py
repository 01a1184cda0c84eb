"""Rounding to 8-bit floats (E4M3), which keep four significant bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
TINY = 1e-12  # a row of zeros is scaled as if it held this


class Scaled(NamedTuple):
    """A matrix in FP8, with a scale for each row: each output of a weight, or each token of an input."""

    values: Tensor
    scales: Tensor  # [rows], float32
    dtype: torch.dtype  # that it stands for

    def widened(self) -> Tensor:
        return (self.values.float() * self.scales[:, None]).to(self.dtype)


Matrix = Tensor | Scaled


def quantize(x: Tensor) -> Scaled:
    scales = x.abs().amax(dim=1).float().clamp_(min=TINY) / LARGEST
    return Scaled(narrowed(x / scales[:, None], FP8), scales, x.dtype)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, so what is too large would become NaN."""
    return (x.clamp(-LARGEST, LARGEST) if dtype == FP8 else x).to(dtype)


def values_of(matrix: Matrix) -> Tensor:
    return matrix.values if isinstance(matrix, Scaled) else matrix


def scales_of(x: Matrix, weight: Matrix) -> tuple[Tensor | None, Tensor | None]:
    """Of a product's two sides, if it is in FP8."""
    return (x.scales, weight.scales) if isinstance(x, Scaled) and isinstance(weight, Scaled) else (None, None)


def tensors_of(matrix: Matrix) -> list[Tensor]:
    return [matrix.values, matrix.scales] if isinstance(matrix, Scaled) else [matrix]


def mapped(function: Callable[[Tensor], Tensor], matrix: Matrix) -> Matrix:
    """Its values and any scales alike."""
    if isinstance(matrix, Scaled):
        return Scaled(function(matrix.values), function(matrix.scales), matrix.dtype)
    return function(matrix)


def split(matrix: Matrix, lengths: list[int]) -> list[Matrix]:
    """Views of so many rows each."""
    if isinstance(matrix, Scaled):
        both = zip(matrix.values.split(lengths), matrix.scales.split(lengths), strict=True)
        return [Scaled(values, scales, matrix.dtype) for values, scales in both]
    return list(matrix.split(lengths))


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Their rows, one matrix after the other. All are of one kind."""
    if len(matrices) == 1:
        return matrices[0]
    values = torch.cat([values_of(matrix) for matrix in matrices])
    scaled = [matrix for matrix in matrices if isinstance(matrix, Scaled)]
    return Scaled(values, torch.cat([matrix.scales for matrix in scaled]), scaled[0].dtype) if scaled else values
