"""The weight loader: gives a model its shards of a checkpoint, and registers each so that it can be updated in place.

A model must therefore compute with the tensors that it is given, or with views of them. Anything else that it makes
from weights goes through `WeightLoader.derived`.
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
    """This rank's shard of a checkpoint tensor."""

    name: str
    shape: Shape  # of the whole tensor
    ranges: tuple[range, ...] = ()  # of the leading dimensions; the others are read whole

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

    def take(self, name: str, shape: Shape, *ranges: range) -> Tensor:
        """Loads a tensor, or only the given ranges of its leading dimensions. It is never quantized."""
        spec, weight_format = Read(name, shape, ranges), Form(self.device, self.dtype, False)
        return self.hold(spec, values_of(self._read(spec, weight_format)))

    def hold(self, spec: Read, tensor: Tensor) -> Tensor:
        """Registers a tensor that has been loaded by other means."""
        entry = Place(spec.part, Form(self.device, tensor.dtype, False), Rows([tensor]), 0)
        self.places.add(spec.name, spec.shape, entry)
        self.places.taken[id(tensor)] = spec.name, entry
        return tensor

    def stacked(self, specs: Sequence[Read | Tensor], fp8: bool = False) -> Rows:
        """Loads several shards into one fused weight, concatenated by rows. A tensor among them is a constant."""
        weight_format = Form(self.device, self.dtype, fp8)
        pieces = [self._read(each, weight_format) if isinstance(each, Read) else each for each in specs]
        fused = Rows([each.flatten(0, -2) if isinstance(each, Tensor) and each.dim() > 2 else each for each in pieces])
        for position, spec in enumerate(specs):
            if isinstance(spec, Read):
                self.places.add(spec.name, spec.shape, Place(spec.part, weight_format, fused, position))
        return fused

    def projection(self, matrices: Sequence[Read], biases: Sequence[Read | Tensor] = ()) -> Projection:
        """Loads the weight and the bias of a linear layer. The weight is quantized to FP8 if that is on."""
        return Projection(self.stacked(matrices, self.fp8), self.stacked(biases) if biases else None)

    def tied(self, tensor: Tensor) -> Rows:
        """A GEMM weight that is tied to a loaded tensor, as an LM head is to the embedding. An update sets both."""
        name, entry = self.places.taken[id(tensor)]
        self.places.held[name].append(entry._replace(rows=(fused := Rows([tensor]))))
        return fused

    def derived(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, recomputed in place when an input is updated. The inputs are kept, so must be small."""
        result = function(*inputs)
        self.places.others.append(result)
        for name in {self.places.taken[id(each)][0] for each in inputs}:
            self.places.followers[name].append(lambda: result.copy_(function(*inputs)))
        return result

    def _read(self, spec: Read, weight_format: Form) -> Matrix:
        given = self.source.read(spec.name, spec.shape, spec.part)
        self.on_progress(given[0].numel())
        source_memory = {each.untyped_storage().data_ptr() for each in given if each is not None}

        def own(x: Tensor) -> Tensor:
            """A contiguous tensor that shares no memory with the source, so that its files can be unmapped."""
            is_shared = x.untyped_storage().data_ptr() in source_memory
            return x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()

        return mapped(own, weight_format.of(*given))


@contextmanager
def open_weights(checkpoint: Saved, sizes: Sizes, registry: Places, parameters: int) -> Iterator[Weights]:
    """Shows a progress bar that runs up to `parameters`."""
    console, precision = Console(stderr=True), sizes.precision
    with (
        open_source(checkpoint, sizes.device, registry.rank) as source,
        Progress(console=console, disable=not console.is_terminal) as bar,
    ):
        advance = partial(bar.advance, bar.add_task("Loading weights", total=parameters))
        yield Weights(source, registry, sizes.device, precision.dtype, precision.fp8_weights, advance)
