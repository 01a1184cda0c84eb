"""Fused weights: several checkpoint shards concatenated for one GEMM, such as Q, K and V.

However a device lays the weight out (interleaved, padded or prepacked), each shard keeps a slot through which it can be
read and replaced. In-place weight updates rely on that.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.layers.cpu_gemm import Gemm, PackedWeight
from kvrelay.engine.quantization import (
    Matrix,
    concat_rows,
    map_tensors,
    shape_of,
    split_rows,
    tensors_of,
    values_of,
)


class ShardSlot(Protocol):
    """Where one shard lives within a fused weight."""

    def put(self, shard: Matrix) -> None:
        """Copies the shard in, from any device, and keeps no reference to it."""

    def get(self) -> Matrix:
        """Returns the shard, possibly as a view."""


class ViewSlot(NamedTuple):
    """A slot that is a view. `target` has one more dimension if it is interleaved, and may be padded with zeros."""

    target: Matrix
    shape: tuple[int, ...]  # of the shard

    def put(self, shard: Matrix) -> None:
        for target, given in zip(tensors_of(self.target), tensors_of(shard), strict=True):
            padded_shape = (math.prod(target.shape[:2]), *target.shape[2:]) if self._is_interleaved else target.shape
            target.copy_(_zero_padded(given, padded_shape).reshape(target.shape))

    def get(self) -> Matrix:
        whole = map_tensors(lambda each: each.flatten(0, 1), self.target) if self._is_interleaved else self.target
        if isinstance(whole, GroupTensor):
            return whole.corner(*self.shape)
        return map_tensors(lambda each: each[tuple(map(slice, self.shape[: each.dim()]))], whole)

    @property
    def _is_interleaved(self) -> bool:
        return values_of(self.target).dim() > len(self.shape)


class _PackedSlot(NamedTuple):
    packed: PackedWeight
    position: int

    def put(self, shard: Matrix) -> None:
        self.packed.put(self.position, shard)

    def get(self) -> Matrix:
        return self.packed.get(self.position)


class FusedWeight:
    """Shards concatenated along the output dimension."""

    def __init__(self, shards: Sequence[Matrix]) -> None:
        self.matrix = concat_rows(shards)
        self.shapes = [shape_of(shard) for shard in shards]
        views = split_rows(self.matrix, [shape[0] for shape in self.shapes]) if len(shards) > 1 else shards
        self.slots: list[ShardSlot] = list(map(ViewSlot, views, self.shapes))

    def move_into(self, matrix: Matrix, run: int | None = None) -> None:
        """Moves the weight into `matrix`, which may be larger. With `run`, the shards alternate every `run` rows."""
        count = len(self.slots)
        for position, shape in enumerate(self.shapes):
            target = map_tensors(partial(_interleaved_view, position, count, run), matrix) if run else matrix
            slot = ViewSlot(target, shape)
            slot.put(self.slots[position].get())
            self.slots[position] = slot
        self.matrix = matrix

    def interleave(self, run: int) -> None:
        self.move_into(map_tensors(torch.empty_like, self.matrix), run)

    def pack(self, bias: Tensor | None) -> Gemm:
        """Returns the CPU GEMM for this weight. If that prepacks the weight, `matrix` is deleted."""
        if isinstance(self.matrix, Tensor) and self.matrix.dtype != torch.float32:
            return partial(functional.linear, weight=self.matrix, bias=bias)
        packed = PackedWeight(self.matrix, bias, [shape[0] for shape in self.shapes])
        self.slots = [_PackedSlot(packed, position) for position in range(len(self.shapes))]
        del self.matrix
        return packed.run

    @property
    def packed(self) -> PackedWeight | None:
        return slot.packed if isinstance(slot := self.slots[0], _PackedSlot) else None


class Projection(NamedTuple):
    """The weight and optional bias of a linear layer."""

    weights: FusedWeight
    biases: FusedWeight | None = None
    fp8_output: bool = True  # gate and up projections in FP8 may hand their output on in FP8

    @property
    def weight(self) -> Matrix:
        return self.weights.matrix

    @property
    def bias(self) -> Tensor | None:
        return values_of(self.biases.matrix) if self.biases else None


def _interleaved_view(position: int, count: int, run: int, x: Tensor) -> Tensor:
    return torch.unflatten(x, 0, (-1, count, run))[:, position]


def _zero_padded(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    whole = x.new_zeros(shape)
    whole[tuple(map(slice, x.shape))] = x
    return whole
