"""Group-quantized weights in memory: codes of 4 or 8 bits, and a scale for each group of columns in a row.

Every checkpoint format is repacked into this one layout at load. All of its tensors have a row for each row of the
matrix, so fusing, sharding and interleaving by rows treat them alike. A row of zero bytes stands for a row of zeros.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.quantization import CODE_BITS, CodeType
from kvrelay.engine.devices import HOPPER

# Codes of 4 bits are packed in runs of this many columns, which fill four 32-bit words. Column 8j + 2t + h of a run is
# nibble j of half h of word t. Word t then has the columns that thread t of an MMA's quad needs, and one shift and one
# mask turn it into a pair of 16-bit floats.
PACKED_RUN = 32

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class GroupTensor(NamedTuple):
    """A matrix whose values are (code - zero point) * scale * row scale."""

    values: Tensor  # uint8 [rows, columns * bits / 8]; codes of 8 bits are in plain order
    scales: Tensor  # [rows, groups]: float32, float16, bfloat16, E4M3, or uint8 for E8M0, which is 2 ** (scale - 127)
    zeros: Tensor | None  # uint8 [rows, groups], for integers only; without it, the zero point is 8 or 128
    row_scales: Tensor | None  # float32 [rows]: NVFP4's scale of a whole tensor, which differs between fused shards
    code_type: CodeType
    group_size: int  # in columns; the last group may be shorter
    dtype: torch.dtype  # of the dequantized values

    @property
    def bits(self) -> int:
        return CODE_BITS[self.code_type]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1] * 8 // self.bits

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.values, self.scales, self.zeros, self.row_scales) if each is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "GroupTensor":
        """Applies `function` to each tensor, in the order of `tensors`."""
        return self._replace(
            values=function(self.values),
            scales=function(self.scales),
            zeros=None if self.zeros is None else function(self.zeros),
            row_scales=None if self.row_scales is None else function(self.row_scales),
        )

    def with_tensors(self, tensors: Iterable[Tensor]) -> "GroupTensor":
        """A matrix of the same format that has these tensors, in the order of `tensors`."""
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def tensor_shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        """The shapes that `tensors` would have in a matrix of this size."""
        by_group = (rows, -(-columns // self.group_size))
        return [(rows, columns * self.bits // 8), *(by_group[: each.dim()] for each in self.tensors()[1:])]

    def new_empty(self, rows: int, columns: int) -> "GroupTensor":
        return self.with_tensors(map(Tensor.new_empty, self.tensors(), self.tensor_shapes(rows, columns)))

    def corner(self, rows: int, columns: int) -> "GroupTensor":
        """A view of the first rows and columns."""
        both = zip(self.tensors(), self.tensor_shapes(rows, columns), strict=True)
        return self.with_tensors(each[tuple(map(slice, shape))] for each, shape in both)

    def codes(self) -> Tensor:
        """The codes as `pack` took them: uint8 [rows, columns]."""
        if self.bits == 8:
            return self.values
        return split_nibbles(self.values).reshape(-1, 8, 4).transpose(1, 2).reshape(self.shape)

    def dequantize(self) -> Tensor:
        """Computes in float32, and rounds once to `dtype`."""
        codes = self.codes()

        def by_column(groups: Tensor) -> Tensor:
            return groups.repeat_interleave(self.group_size, dim=1)[:, : codes.shape[1]]

        if self.code_type == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.code_type == "fp4":
            values = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)[codes.int()]
        else:
            values = codes.float().sub_(2 ** (self.bits - 1) if self.zeros is None else by_column(self.zeros))
        values *= by_column(scales_as_float(self.scales))
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        return values.to(self.dtype)


def suits_fp8_cores(code_type: CodeType, group_size: int, dtype: torch.dtype, capability: int) -> bool:
    """Whether a GPU of this major compute capability quantizes the activations for such a weight too."""
    return code_type == "fp8" and dtype.itemsize == 2 and group_size % 64 == 0 and capability >= HOPPER


def split_nibbles(pairs: Tensor) -> Tensor:
    """The codes of 4 bits in these bytes, along the last dimension. The low half of a byte comes first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def scales_as_float(scales: Tensor) -> Tensor:
    """Scales of any type in float32. Bytes are E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def pack(
    codes: Tensor,
    scales: Tensor,
    *,
    code_type: CodeType,
    group_size: int,
    dtype: torch.dtype,
    zeros: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> GroupTensor:
    """Packs `codes`, [rows, columns] of unsigned integers or of a float's bits. The result may share their memory."""
    (rows, columns), values = codes.shape, codes.to(torch.uint8)
    groups = (rows, -(-columns // group_size))
    if scales.shape != groups or (zeros is not None and zeros.shape != groups):
        raise ValueError(f"scales and zero points must have the shape {groups}, for groups of {group_size} columns")
    if CODE_BITS[code_type] == 4:
        if columns % PACKED_RUN:
            raise ValueError(f"codes of 4 bits need a multiple of {PACKED_RUN} columns, not {columns}")
        nibbles = values.reshape(-1, 4, 8).transpose(1, 2)
        values = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).reshape(rows, columns // 2)
    zeros = None if zeros is None else zeros.to(torch.uint8)
    return GroupTensor(values, scales, zeros, row_scales, code_type, group_size, dtype).map(Tensor.contiguous)
