"""What the formats share: a weight's tensors in the files, packed integers, and the grid of scales."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.quantization import CodeType, QuantizationConfig, ScaleType, Scheme
from kvrelay.engine.group_tensor import split_nibbles
from kvrelay.engine.weights.quantized_slice import SCALE_DTYPES, QuantizedSlice, Slices
from kvrelay.protocol.errors import CheckpointError

_SCALE_TYPES: dict[torch.dtype, ScaleType] = {dtype: name for name, dtype in SCALE_DTYPES.items()}
_WIDE_GROUP = 128  # from this size on, a float32 scale adds less than 5% to a group of FP8 codes


class SavedWeight(NamedTuple):
    """A weight that the model asks for, and the tensors of the checkpoint that may belong to it."""

    name: str  # such as `model.layers.0.mlp.up_proj.weight`
    shape: tuple[int, ...]  # that the config implies
    config: QuantizationConfig | None
    lookup: Callable[[str], Tensor | None]  # a view of a file's tensor, by its name

    def get(self, part: str) -> Tensor | None:
        """A tensor of the weight's module, such as `weight_scale` or `qzeros`."""
        return self.lookup(self.name_of(part))

    def name_of(self, part: str) -> str:
        if part.startswith("weight"):
            return self.name + part.removeprefix("weight")
        return f"{self.name.removesuffix('.weight')}.{part}"

    def require(self, part: str, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self.get(part)) is None:
            raise CheckpointError(f"the weights lack {self.name_of(part)}")
        if shape is not None and tensor.shape != shape:
            found = tuple(tensor.shape)
            raise CheckpointError(f"weight {self.name_of(part)} has shape {found}, but the config implies {shape}")
        if dtype is not None and tensor.dtype != dtype:
            raise CheckpointError(f"weight {self.name_of(part)} is {tensor.dtype}, and not {dtype}")
        return tensor

    def declared(self, code_type: CodeType) -> list[Scheme]:
        return (
            [each.scheme for each in self.config.declared if each.scheme.code_type == code_type] if self.config else []
        )

    def packed(
        self, part: str, bits: int, dtype: torch.dtype, shape: tuple[int, ...], dim: int, transposed: bool = False
    ) -> "PackedCodes":
        """A tensor of words that holds codes of this `shape`, packed along `dim`."""
        words = list(shape)
        words[dim] = -(-shape[dim] * bits // (8 * dtype.itemsize))
        if transposed:
            return PackedCodes(self.require(part, (*words[:-2], words[-1], words[-2]), dtype).mT, bits, dim)
        return PackedCodes(self.require(part, tuple(words), dtype), bits, dim)

    def integer_type(self, words: int) -> CodeType:
        """The declared integers of which a row fills this many 32-bit words."""
        code_type: CodeType = "int8" if words == -(-self.shape[-1] // 4) else "int4"
        if not self.declared(code_type):
            raise CheckpointError(
                f"weight {self.name} has {words} words for {self.shape[-1]} columns, "
                "which fits no integers that `quantization_config` declares"
            )
        return code_type

    def with_scales(
        self, code_type: CodeType, codes: "PackedCodes", part: str, transposed: bool = False
    ) -> "StoredWeight":
        """The weight with these codes, and with the scales in `part`: for a declared block, a row, or the tensor."""
        scales, (*stacked, rows, columns) = self.require(part), self.shape
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        if scales.dtype not in _SCALE_TYPES or (scales.dtype == torch.float8_e4m3fn and code_type != "fp4"):
            raise CheckpointError(f"{self.name_of(part)} is {scales.dtype}, which cannot be a scale of {code_type}")
        if transposed and scales.dim() > 1:
            scales = scales.mT
        if scales.dim() == len(self.shape) + 2:  # ModelOpt keeps a dimension of 1 for each side of a block
            scales = scales.squeeze((-1, -3))
        declared = self.config.declared if self.config else ()
        for block in (each.block for each in declared if each.block and each.scheme.code_type == code_type):
            if scales.shape == (*stacked, -(-rows // block.rows), -(-columns // block.columns)):
                is_widened = code_type == "fp8" and block.columns >= _WIDE_GROUP
                scheme = Scheme(code_type, block.columns, "float32" if is_widened else _SCALE_TYPES[scales.dtype])
                return StoredWeight(scheme, codes, scales, block.rows)
        if scales.shape in ((*stacked, rows), (*stacked, rows, 1)):
            return StoredWeight(Scheme(code_type), codes, scales.reshape(*stacked, rows, 1))
        if (by_tensor := self.by_tensor(scales)) is not None:
            return StoredWeight(Scheme(code_type), codes, by_tensor)
        raise CheckpointError(
            f"{self.name_of(part)} has shape {tuple(self.require(part).shape)}, "
            "which fits neither rows nor the config's groups and blocks"
        )

    def by_tensor(self, scales: Tensor) -> Tensor | None:
        """One scale for the tensor, or for each matrix of a stack, as a view of [rows, 1]. None for any other shape."""
        *stacked, rows, _ = self.shape
        if scales.numel() == 1:
            return scales.reshape(1).expand(*stacked, rows, 1)
        if scales.shape in (tuple(stacked), (*stacked, 1), (*stacked, 1, 1)):
            return scales.reshape(*stacked, 1, 1).expand(*stacked, rows, 1)
        return None

    def check_group_order(self, part: str, scheme: Scheme) -> None:
        """Refuses a table of each column's group, unless the groups are in order. -1 stands for no table."""
        if (groups := self.get(part)) is None or not scheme.group_size or groups.eq(-1).all():
            return
        if not self.require(part, self.shape[-1:]).long().equal(torch.arange(self.shape[-1]) // scheme.group_size):
            raise CheckpointError(f"{self.name_of(part)} has groups of columns that are not adjacent (act-order)")


class PackedCodes(NamedTuple):
    """Unsigned codes in words, with the first in the lowest bits."""

    words: Tensor  # a view of a file, whose last dimensions are the weight's rows and columns, or groups
    bits: int = 8
    dim: int = -1  # along which the codes are packed
    order: tuple[int, ...] = ()  # the place in a word of each of its codes, if they are not in order
    is_signed: bool = False  # two's complement, which is shifted to unsigned

    def read(self, slices: Slices, device: torch.device) -> Tensor:
        """Only the words that hold the slice are copied to the device, where they are unpacked."""
        per_word, wanted, word_slices = 8 * self.words.itemsize // self.bits, slices[self.dim], list(slices)
        word_slices[self.dim] = slice(wanted.start // per_word, -(-wanted.stop // per_word))
        words = self.words[tuple(word_slices)].movedim(self.dim, -1).to(device)
        codes = words.unsqueeze(-1).view(torch.uint8)
        codes = split_nibbles(codes) if self.bits == 4 else codes
        codes = (codes[..., list(self.order)] if self.order else codes).flatten(-2)
        codes = codes.narrow(-1, wanted.start % per_word, wanted.stop - wanted.start).movedim(-1, self.dim)
        return codes ^ 128 if self.is_signed else codes


class StoredWeight(NamedTuple):
    """A quantized weight as views of the files."""

    scheme: Scheme
    codes: PackedCodes
    scales: Tensor  # [blocks of rows, groups]
    block_rows: int = 1
    zeros: PackedCodes | None = None  # [rows, groups]
    row_scales: Tensor | None = None  # [rows, 1]

    def with_zeros(self, zeros: PackedCodes) -> "StoredWeight":
        scheme = Scheme(self.scheme.code_type, self.scheme.group_size, self.scheme.scale_type, zero_points=True)
        return self._replace(scheme=scheme, zeros=zeros)

    def read(self, slices: Slices, device: torch.device) -> QuantizedSlice:
        """A block's scale is repeated for its rows only on the device."""
        *stacked, rows, columns = slices
        groups, height = self.scheme.groups(columns), self.block_rows
        scales = self.scales[*stacked, rows.start // height : -(-rows.stop // height), groups].to(device)
        if scales.dtype == torch.uint8 and self.scheme.scale_type != "e8m0":
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.to(SCALE_DTYPES[self.scheme.scale_type])
        if height > 1:
            scales = scales[..., torch.arange(rows.start, rows.stop, device=device) // height - rows.start // height, :]
        return QuantizedSlice(
            self.scheme,
            slices,
            codes=self.codes.read(slices, device),
            scales=scales,
            zeros=self.zeros.read((*stacked, rows, groups), device) if self.zeros else None,
            row_scales=None if self.row_scales is None else self.row_scales[*stacked, rows].to(device, torch.float32),
        )
