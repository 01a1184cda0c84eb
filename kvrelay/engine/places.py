"""Where each piece of a checkpoint lies on a rank, noted as the model is built."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.checkpoint.names import bare
from kvrelay.engine.layers.fp8 import FP8, Matrix, Scaled, quantize, stacked, tensors_of
from kvrelay.engine.layers.rows import Home, Rows

Shape = tuple[int, ...]
Part = tuple[slice, ...]

_ROUNDED_AT_ONCE = 2**24  # values; each takes about 12 bytes meanwhile


class Form(NamedTuple):
    """What is made of the values that are read."""

    device: torch.device
    dtype: torch.dtype
    fp8: bool

    def of(self, values: Tensor, scales: Tensor | None) -> Matrix:
        """It may share their memory. Saved FP8 stays as it is, unless its scales change along a row."""
        scales = None if scales is None else scales.to(self.device, torch.float32)
        if self.fp8 and values.dtype == FP8 and scales is not None and scales.shape[-1] == 1:
            each = scales.expand(*values.shape[:-1], 1).flatten()
            return Scaled(values.to(self.device).flatten(0, -2), each, self.dtype)
        if scales is not None:
            values = values.to(self.device).float() * scales
        if not self.fp8:
            return values.to(self.device, self.dtype)
        blocks = values.flatten(0, -2).split(max(1, _ROUNDED_AT_ONCE // values.shape[-1]))
        return stacked([quantize(block.to(self.device).to(self.dtype)) for block in blocks])


class Place(NamedTuple):
    part: Part  # of the whole tensor, in every dimension
    form: Form
    rows: Rows
    number: int  # among the rows' pieces

    @property
    def home(self) -> Home:
        return self.rows.homes[self.number]

    def put(self, values: Tensor, scales: Tensor | None) -> None:
        """A plain piece is converted as it is copied, as an embedding is too large to have twice."""
        piece = self.form.of(values, scales) if self.form.fp8 or scales is not None else values
        self.home.put(piece if isinstance(piece, Scaled) else piece.reshape(self.rows.shapes[self.number]))


class Alias(NamedTuple):
    """A tensor under another name, or several in one."""

    shape: Shape
    cuts: dict[str, Callable[[Tensor], Tensor]]  # by canonical name


class Places:
    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.shapes: dict[str, Shape] = {}  # also of what only other ranks hold
        self.held: dict[str, list[Place]] = defaultdict(list)
        self.followers: dict[str, list[Callable[[], object]]] = defaultdict(list)  # compute anew what is made from it
        self.aliases: dict[str, Alias] = {}  # by bare name
        self.unused = [r".*\binv_freq"]  # patterns of the bare names that a model has, and that are not read
        self.others: list[Tensor] = []  # that are on the device for as long as the weights are
        self.taken: dict[int, tuple[str, Place]] = {}  # by the id of a tensor that is used as it was read

    def add(self, name: str, shape: Shape, place: Place) -> None:
        self.shapes[name] = shape
        self.held[name].append(place)

    def rename(self, alias: str, name: str) -> None:
        self.aliases[bare(alias)] = Alias(self.shapes[name], {name: lambda whole: whole})

    def all_rows(self) -> set[Rows]:
        return {place.rows for places in self.held.values() for place in places}

    def tensors(self) -> list[Tensor]:
        return [each for rows in self.all_rows() if not rows.packed for each in tensors_of(rows.matrix)] + self.others
