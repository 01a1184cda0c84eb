"""The weight registry: where each checkpoint tensor lies on a rank, recorded while the model is built.

Weights are fused, sharded, quantized and repacked as they load. The registry lets them be overwritten, read back and
saved later, by their names in the checkpoint.
"""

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

_QUANTIZED_AT_ONCE = 2**24  # values; each takes about 12 bytes meanwhile


class Form(NamedTuple):
    """The device and the data type that a weight is kept in."""

    device: torch.device
    dtype: torch.dtype
    fp8: bool

    def of(self, values: Tensor, scales: Tensor | None) -> Matrix:
        """Converts what a source has read. The result may share its memory.

        FP8 from a checkpoint is kept as it is if it has one scale a row, and is quantized again otherwise.
        """
        scales = None if scales is None else scales.to(self.device, torch.float32)
        if self.fp8 and values.dtype == FP8 and scales is not None and scales.shape[-1] == 1:
            row_scales = scales.expand(*values.shape[:-1], 1).flatten()
            return Scaled(values.to(self.device).flatten(0, -2), row_scales, self.dtype)
        if scales is not None:
            values = values.to(self.device).float() * scales
        if not self.fp8:
            return values.to(self.device, self.dtype)
        blocks = values.flatten(0, -2).split(max(1, _QUANTIZED_AT_ONCE // values.shape[-1]))
        return stacked([quantize(block.to(self.device).to(self.dtype)) for block in blocks])


class Place(NamedTuple):
    """This rank's shard of a checkpoint tensor, and its position in a fused weight."""

    part: Part  # of the whole tensor, one for each dimension
    form: Form
    rows: Rows
    number: int  # among the shards of `fused`

    @property
    def home(self) -> Home:
        return self.rows.homes[self.number]

    def put(self, values: Tensor, scales: Tensor | None) -> None:
        """An unquantized shard is converted as it is copied, since an embedding is too large to hold twice."""
        piece = self.form.of(values, scales) if self.form.fp8 or scales is not None else values
        self.home.put(piece if isinstance(piece, Scaled) else piece.reshape(self.rows.shapes[self.number]))


class Alias(NamedTuple):
    """Another name for a checkpoint tensor, or for several that are fused into one."""

    shape: Shape
    cuts: dict[str, Callable[[Tensor], Tensor]]  # by canonical name: cuts that tensor out of this one


class Places:
    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.shapes: dict[str, Shape] = {}  # whole shapes, also of tensors that only other ranks hold
        self.held: dict[str, list[Place]] = defaultdict(list)
        self.followers: dict[str, list[Callable[[], object]]] = defaultdict(list)  # recompute derived tensors
        self.aliases: dict[str, Alias] = {}  # by name, without the model's prefix
        self.unused = [r".*\binv_freq"]  # of names, without the model's prefix, that are not loaded
        self.others: list[Tensor] = []  # other tensors, which are offloaded with the weights
        self.taken: dict[int, tuple[str, Place]] = {}  # for tensors that are used as they were loaded

    def add(self, name: str, shape: Shape, entry: Place) -> None:
        self.shapes[name] = shape
        self.held[name].append(entry)

    def rename(self, alias: str, name: str) -> None:
        self.aliases[bare(alias)] = Alias(self.shapes[name], {name: lambda whole: whole})

    def all_rows(self) -> set[Rows]:
        return {entry.rows for entries in self.held.values() for entry in entries}

    def tensors(self) -> list[Tensor]:
        """All tensors that offloading has to move."""
        return [
            each for fused in self.all_rows() if not fused.packed for each in tensors_of(fused.matrix)
        ] + self.others
