"""A slice of a quantized weight with its codes unpacked: what every format is read into, and what a save holds.

Its groups are those of the whole tensor, wherever the slice begins. So slices of different ranks fit together, and a
weight is the same at every tensor-parallel size.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.quantization import ROW_FP8, ScaleType, Scheme
from kvrelay.engine.group_tensor import PACKED_RUN, GroupTensor, pack, split_nibbles
from kvrelay.engine.quantization import FP8, FP8_MAX, MIN_AMAX, Fp8Tensor, saturating_cast

Slices = tuple[slice, ...]

SCALE_DTYPES: dict[ScaleType, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": FP8,
    "e8m0": torch.uint8,
}

CONVERTED_AT_ONCE = 2**24  # values; each takes about 12 bytes while it is quantized or dequantized

_SUFFIXES = "", "_scale", "_zero_point", "_row_scale"
_E2M1_MAX = 6.0


class QuantizedSlice(NamedTuple):
    """The tensors may have leading dimensions, for a weight that stacks experts."""

    scheme: Scheme
    slices: Slices  # of the whole tensor, one for each dimension
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, the groups that the columns lie in]
    zeros: Tensor | None = None  # uint8, like `scales`
    row_scales: Tensor | None = None  # float32 [rows, 1]

    @classmethod
    def empty(cls, scheme: Scheme, slices: Slices, device: torch.device | str = "cpu") -> "QuantizedSlice":
        *rows, columns = (each.stop - each.start for each in slices)
        groups = scheme.groups(slices[-1])

        def new(width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*rows, width, dtype=dtype, device=device)

        return cls(
            scheme,
            slices,
            codes=new(columns, torch.uint8),
            scales=new(groups.stop - groups.start, SCALE_DTYPES[scheme.scale_type]),
            zeros=new(groups.stop - groups.start, torch.uint8) if scheme.zero_points else None,
            row_scales=new(1, torch.float32) if scheme.scale_type == "e4m3" else None,
        )

    @classmethod
    def from_matrix(cls, matrix: Fp8Tensor | GroupTensor, scheme: Scheme, slices: Slices) -> "QuantizedSlice":
        """The inverse of `to_matrix`."""
        layout = cls.empty(scheme, slices, "meta")
        if isinstance(matrix, Fp8Tensor):
            tensors = [matrix.values.view(torch.uint8), matrix.scales]
        else:
            columns, groups = slices[-1], scheme.groups(slices[-1])
            starts = torch.arange(groups.start, groups.stop, device=matrix.values.device) * (scheme.group_size or 0)
            held = (starts - columns.start).clamp(min=0) // matrix.group_size
            tensors = [
                matrix.codes(),
                *(_take_groups(each, held) if each.dim() == 2 else each for each in matrix.tensors()[1:]),
            ]
        return layout.with_tensors(x.reshape(like.shape) for x, like in zip(tensors, layout.tensors(), strict=True))

    @classmethod
    def from_bytes(cls, data: Tensor, scheme: Scheme, slices: Slices) -> "QuantizedSlice":
        layout = cls.empty(scheme, slices, "meta")
        parts = zip(data.split([like.nbytes for like in layout.tensors()]), layout.tensors(), strict=True)
        return layout.with_tensors(part.clone().view(like.dtype).view(like.shape) for part, like in parts)

    @classmethod
    def size_in_bytes(cls, scheme: Scheme, shape: Iterable[int]) -> int:
        """The length of what `to_bytes` gives for a whole tensor."""
        return sum(each.nbytes for each in cls.empty(scheme, whole_slices(shape), "meta").tensors())

    def to_bytes(self) -> Tensor:
        return torch.cat([each.flatten().contiguous().view(torch.uint8) for each in self.tensors()])

    @classmethod
    def from_saved(cls, tensors: dict[str, Tensor], scheme: Scheme, slices: Slices) -> "QuantizedSlice":
        """The inverse of `saved`."""
        layout, (codes, *others) = cls.empty(scheme, slices, "meta"), tensors.values()
        codes = split_nibbles(codes)[..., : layout.codes.shape[-1]] if scheme.bits == 4 else codes.view(torch.uint8)
        return layout.with_tensors([codes, *others])

    def saved(self) -> dict[str, Tensor]:
        """The tensors of a sharded save, by the suffix of their key. Codes of 4 bits lie two in a byte."""
        codes = self.codes.view(FP8) if self.scheme.code_type == "fp8" else self.codes
        if self.scheme.bits == 4:
            codes = functional.pad(codes, (0, codes.shape[-1] % 2))
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        named = zip(_SUFFIXES, (codes, *self[3:]), strict=True)
        return {suffix: tensor.contiguous() for suffix, tensor in named if tensor is not None}

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.scales, self.zeros, self.row_scales) if each is not None]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "QuantizedSlice":
        """The same slice with these tensors, in the order of `tensors`."""
        codes, scales, *rest = tensors
        zeros = None if self.zeros is None else rest.pop(0)
        return QuantizedSlice(self.scheme, self.slices, codes, scales, zeros, rest[0] if rest else None)

    def narrow(self, slices: Slices) -> "QuantizedSlice":
        """A view of a part. `slices` are those of the whole tensor."""
        *rows, columns = map(relative_slice, slices, self.slices)
        groups = relative_slice(self.scheme.groups(slices[-1]), self.scheme.groups(self.slices[-1]))
        return QuantizedSlice(
            self.scheme,
            slices,
            codes=self.codes[*rows, columns],
            scales=self.scales[*rows, groups],
            zeros=None if self.zeros is None else self.zeros[*rows, groups],
            row_scales=None if self.row_scales is None else self.row_scales[*rows, :],
        )

    def dequantized_blocks(self) -> Iterator[Tensor]:
        """The values in float32, some rows at a time. Beside a KV pool, a GPU has no room for all of them."""
        *stacked, rows, columns = self.slices
        step = max(1, CONVERTED_AT_ONCE // max(1, math.prod(self.codes.shape[:-2]) * self.codes.shape[-1]))
        for start in range(rows.start, rows.stop, step) or [rows.start]:
            yield self.narrow((*stacked, slice(start, min(rows.stop, start + step)), columns)).dequantize()

    def put(self, part: "QuantizedSlice") -> None:
        for target, given in zip(self.narrow(part.slices).tensors(), part.tensors(), strict=True):
            target.copy_(given)

    def has_scales_of(self, other: "QuantizedSlice") -> bool:
        return self.scales.float().equal(other.scales.float())

    def to_matrix(self, group_size: int | None, dtype: torch.dtype) -> Fp8Tensor | GroupTensor:
        """The matrix that a model computes with: in groups of `group_size`, or else in FP8 with a scale for each row.

        The matrix's groups begin at its first column, and each must lie within one group of this slice.
        """
        flat = self.with_tensors(each.flatten(0, -2) for each in self.tensors())
        if not group_size:
            assert self.scheme == ROW_FP8
            return Fp8Tensor(flat.codes.view(FP8), flat.scales.flatten(), dtype)
        columns = self.slices[-1]
        starts = torch.arange(columns.start, columns.stop, group_size, device=self.codes.device)
        ours = starts // (self.scheme.group_size or columns.stop) - self.scheme.groups(columns).start
        return pack(
            flat.codes,
            _take_groups(flat.scales, ours),
            code_type=self.scheme.code_type,
            group_size=group_size,
            dtype=dtype,
            zeros=None if flat.zeros is None else flat.zeros[:, ours],
            row_scales=None if flat.row_scales is None else flat.row_scales.flatten(),
        )

    def dequantize(self) -> Tensor:
        """In float32."""
        if self.scheme == ROW_FP8:
            return self.codes.view(FP8).float() * self.scales
        # The codes are padded to begin with a group and to fill the packed layout, and the scales to match.
        size, width = self.scheme.group_size, self.codes.shape[-1]
        before = self.slices[-1].start % size if size else 0
        codes = functional.pad(self.codes, (before, -(before + width) % PACKED_RUN))
        size = size or max(1, codes.shape[-1])
        groups = torch.arange(-(-codes.shape[-1] // size), device=codes.device).clamp_(max=self.scales.shape[-1] - 1)
        zeros = None if self.zeros is None else self.zeros[..., groups]
        slices = (*self.slices[:-1], slice(0, codes.shape[-1]))
        padded = self._replace(slices=slices, codes=codes, scales=_take_groups(self.scales, groups), zeros=zeros)
        values = padded.to_matrix(size, torch.float32).dequantize()
        return values[:, before : before + width].reshape(self.codes.shape)


def saved_layout(scheme: Scheme, slices: Slices) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and data types of what `QuantizedSlice.saved` gives."""
    named = zip(_SUFFIXES, QuantizedSlice.empty(scheme, slices, "meta")[2:], strict=True)
    layout = {suffix: (tuple(each.shape), each.dtype) for suffix, each in named if each is not None}
    *rows, columns = layout[""][0]
    return layout | {"": ((*rows, -(-columns * scheme.bits // 8)), FP8 if scheme.code_type == "fp8" else torch.uint8)}


def _take_groups(scales: Tensor, groups: Tensor) -> Tensor:
    """FP8 is indexed as bytes, which every device can do."""
    return scales.view(torch.uint8)[..., groups].view(FP8) if scales.dtype == FP8 else scales[..., groups]


def whole_slices(shape: Iterable[int]) -> Slices:
    return tuple(slice(0, size) for size in shape)


def relative_slice(inner: slice, outer: slice) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)


def round_to_nearest(rows: Tensor, scheme: Scheme) -> QuantizedSlice:
    """Quantizes whole rows, with scales under which each group's extremes fit. It uses no calibration."""
    width = rows.shape[-1]
    size = scheme.group_size or width
    groups = torch.unflatten(functional.pad(rows.float(), (0, -width % size)), -1, (-1, size))
    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    top_code, zeros, row_scales = 2**scheme.bits - 1, None, None
    if scheme.zero_points:
        wanted = (high - low) / top_code
    else:
        wanted = torch.maximum(high, -low) / {"fp8": FP8_MAX, "fp4": _E2M1_MAX}.get(scheme.code_type, top_code // 2)
    if scheme.scale_type == "e8m0":
        exponents = wanted.log2().ceil_().clamp_(-126, 127)
        scales, steps = (exponents + 127).to(torch.uint8), exponents.exp2()
    elif scheme.scale_type == "e4m3":
        row_scales = wanted.amax(-1, keepdim=True).clamp_(min=MIN_AMAX) / FP8_MAX
        scales = saturating_cast(wanted / row_scales, FP8)
        steps = scales.float() * row_scales
    else:
        scales = wanted.to(SCALE_DTYPES[scheme.scale_type])
        steps = scales.float()
    steps = steps.where(steps > 0, 1)  # a scale of 0 gives zeros, whatever the codes
    scaled = groups / steps[..., None]
    if scheme.code_type == "fp8":
        codes = saturating_cast(scaled, FP8).view(torch.uint8)
    elif scheme.code_type == "fp4":
        magnitude = scaled.abs()  # the codes count in steps of a half up to 2, of 1 up to 4, and of 2 up to 6
        codes = (2 * magnitude).minimum(magnitude + 2).minimum(magnitude / 2 + 4).round_().clamp_(max=7)
        codes += 8 * (scaled < 0)
    else:
        zeros = (-low / steps).round_().clamp_(0, top_code).to(torch.uint8) if scheme.zero_points else None
        codes = scaled.round_().add_(top_code // 2 + 1 if zeros is None else zeros[..., None]).clamp_(0, top_code)
    codes = codes.to(torch.uint8).flatten(-2)[..., :width]
    return QuantizedSlice(scheme, whole_slices(rows.shape), codes, scales, zeros, row_scales)
