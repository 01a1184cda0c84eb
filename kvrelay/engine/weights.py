"""Gives a model its weights, and notes where each piece lies, so that it can be replaced later.

A model therefore uses what it is given, or views of it. Whatever else it makes of weights goes through `derived`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.layers.fp8 import Matrix, mapped, values_of
from kvrelay.engine.layers.rows import Projection, Rows
from kvrelay.engine.places import Form, Part, Place, Places, Shape
from kvrelay.engine.sizing import Sizes
from kvrelay.engine.sources import Source, open_source


class Read(NamedTuple):
    name: str
    shape: Shape  # of the whole
    ranges: tuple[range, ...] = ()  # of the leading dimensions

    @property
    def part(self) -> Part:
        ranges = *self.ranges, *map(range, self.shape[len(self.ranges) :])
        return tuple(slice(each.start, each.start + len(each)) for each in ranges)


@dataclass(frozen=True, slots=True)
class Weights:
    source: Source
    places: Places
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    on_progress: Callable[[int], None]

    def take(self, name: str, shape: Shape, *part: range) -> Tensor:
        """Reads only `part` of the leading dimensions."""
        read, form = Read(name, shape, part), Form(self.device, self.dtype, False)
        return self.hold(read, values_of(self._read(read, form)))

    def hold(self, read: Read, tensor: Tensor) -> Tensor:
        """Notes that `tensor` is that piece."""
        place = Place(read.part, Form(self.device, tensor.dtype, False), Rows([tensor]), 0)
        self.places.add(read.name, read.shape, place)
        self.places.taken[id(tensor)] = read.name, place
        return tensor

    def stacked(self, reads: Sequence[Read | Tensor], fp8: bool = False) -> Rows:
        """Their rows, one under the other. A tensor among them is a constant."""
        form = Form(self.device, self.dtype, fp8)
        pieces = [self._read(each, form) if isinstance(each, Read) else each for each in reads]
        rows = Rows([each.flatten(0, -2) if isinstance(each, Tensor) and each.dim() > 2 else each for each in pieces])
        for number, read in enumerate(reads):
            if isinstance(read, Read):
                self.places.add(read.name, read.shape, Place(read.part, form, rows, number))
        return rows

    def projection(self, matrices: Sequence[Read], biases: Sequence[Read | Tensor] = ()) -> Projection:
        """Of a layer, so in FP8 if that is on."""
        return Projection(self.stacked(matrices, self.fp8), self.stacked(biases) if biases else None)

    def tied(self, taken: Tensor) -> Rows:
        """For a product with a tensor that has another use as well."""
        name, place = self.places.taken[id(taken)]
        self.places.held[name].append(place._replace(rows=(rows := Rows([taken]))))
        return rows

    def derived(self, function: Callable[..., Tensor], *taken: Tensor) -> Tensor:
        """`function(*taken)`, and so again whenever one of those is replaced. Both are kept: for small ones only."""
        result = function(*taken)
        self.places.others.append(result)
        for name in {self.places.taken[id(each)][0] for each in taken}:
            self.places.followers[name].append(lambda: result.copy_(function(*taken)))
        return result

    def _read(self, read: Read, form: Form) -> Matrix:
        given = self.source.read(read.name, read.shape, read.part)
        self.on_progress(given[0].numel())
        theirs = {each.untyped_storage().data_ptr() for each in given if each is not None}

        def own(x: Tensor) -> Tensor:
            """So that the files can be unmapped."""
            is_theirs = x.untyped_storage().data_ptr() in theirs
            return x.clone(memory_format=torch.contiguous_format) if is_theirs else x.contiguous()

        return mapped(own, form.of(*given))


@contextmanager
def open_weights(saved: Saved, sizes: Sizes, places: Places, parameters: int) -> Iterator[Weights]:
    """A progress bar shows while that many are taken."""
    console, precision = Console(stderr=True), sizes.precision
    with (
        open_source(saved, sizes.device, places.rank) as source,
        Progress(console=console, disable=not console.is_terminal) as bar,
    ):
        advance = partial(bar.advance, bar.add_task("Loading weights", total=parameters))
        yield Weights(source, places, sizes.device, precision.dtype, precision.fp8_weights, advance)
