"""A product's weight, made of pieces of the checkpoint. However a device lays it out, each piece stays within reach."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.fp8 import Matrix, Scaled, mapped, split, stacked, tensors_of, values_of
from kvrelay.engine.layers.packed import Packed, Product


class Home(Protocol):
    def put(self, piece: Matrix) -> None:
        """From any device. It keeps no reference to `piece`."""

    def get(self) -> Matrix:
        """It may be a view."""


class View(NamedTuple):
    """`target` may have its rows in runs, as one more dimension, and room to spare, which holds zeros."""

    target: Matrix
    shape: tuple[int, ...]  # of the piece

    def put(self, piece: Matrix) -> None:
        for target, given in zip(tensors_of(self.target), tensors_of(piece), strict=True):
            room = (math.prod(target.shape[:2]), *target.shape[2:]) if self._in_runs else target.shape
            target.copy_(_filled(given, room).reshape(target.shape))

    def get(self) -> Matrix:
        whole = mapped(lambda each: each.flatten(0, 1), self.target) if self._in_runs else self.target
        return mapped(lambda each: each[tuple(map(slice, self.shape[: each.dim()]))], whole)

    @property
    def _in_runs(self) -> bool:
        return values_of(self.target).dim() > len(self.shape)


class _InPacked(NamedTuple):
    packed: Packed
    number: int

    def put(self, piece: Matrix) -> None:
        self.packed.put(self.number, piece)

    def get(self) -> Matrix:
        return self.packed.get(self.number)


class Rows:
    """Pieces, one under the other."""

    def __init__(self, pieces: Sequence[Matrix]) -> None:
        self.matrix = stacked(pieces)
        self.shapes = [tuple(values_of(piece).shape) for piece in pieces]
        views = split(self.matrix, [shape[0] for shape in self.shapes]) if len(pieces) > 1 else pieces
        self.homes: list[Home] = list(map(View, views, self.shapes))

    def move(self, matrix: Matrix, run: int | None = None) -> None:
        """Into `matrix`, which may be larger. Several pieces take turns in it, `run` rows at a time."""
        count = len(self.homes)
        for number, shape in enumerate(self.shapes):
            home = View(mapped(partial(_turn, number, count, run), matrix) if run else matrix, shape)
            home.put(self.homes[number].get())
            self.homes[number] = home
        self.matrix = matrix

    def interleave(self, run: int) -> None:
        self.move(mapped(torch.empty_like, self.matrix), run)

    def pack(self, bias: Tensor | None) -> Product:
        """For a CPU. After this there may be no `matrix`."""
        if not isinstance(self.matrix, Scaled) and self.matrix.dtype != torch.float32:
            return partial(functional.linear, weight=self.matrix, bias=bias)
        packed = Packed(self.matrix, bias, [shape[0] for shape in self.shapes])
        self.homes = [_InPacked(packed, number) for number in range(len(self.shapes))]
        del self.matrix
        return packed.run

    @property
    def packed(self) -> Packed | None:
        return home.packed if isinstance(home := self.homes[0], _InPacked) else None


class Projection(NamedTuple):
    weights: Rows
    biases: Rows | None = None

    @property
    def weight(self) -> Matrix:
        return self.weights.matrix

    @property
    def bias(self) -> Tensor | None:
        return values_of(self.biases.matrix) if self.biases else None


def _turn(number: int, count: int, run: int, x: Tensor) -> Tensor:
    return torch.unflatten(x, 0, (-1, count, run))[:, number]


def _filled(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    whole = x.new_zeros(shape)
    whole[tuple(map(slice, x.shape))] = x
    return whole
