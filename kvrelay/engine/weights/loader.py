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

from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.quantization import Matrix, map_tensors, values_of
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.weights.registry import ShardEntry, Slices, TensorShape, WeightFormat, WeightRegistry
from kvrelay.engine.weights.sources import WeightSource, open_weight_source


class ShardSpec(NamedTuple):
    """This rank's shard of a checkpoint tensor."""

    name: str
    shape: TensorShape  # of the whole tensor
    ranges: tuple[range, ...] = ()  # of the leading dimensions; the others are read whole

    @property
    def slices(self) -> Slices:
        ranges = *self.ranges, *map(range, self.shape[len(self.ranges) :])
        return tuple(slice(each.start, each.start + len(each)) for each in ranges)


@dataclass(frozen=True, slots=True)
class WeightLoader:
    source: WeightSource
    registry: WeightRegistry
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    on_progress: Callable[[int], None]

    def load(self, name: str, shape: TensorShape, *ranges: range) -> Tensor:
        """Loads a tensor, or only the given ranges of its leading dimensions. It is never quantized."""
        spec, weight_format = ShardSpec(name, shape, ranges), WeightFormat(self.device, self.dtype, fp8=False)
        return self.register(spec, values_of(self._read(spec, weight_format)))

    def register(self, spec: ShardSpec, tensor: Tensor) -> Tensor:
        """Registers a tensor that has been loaded by other means."""
        weight_format = WeightFormat(self.device, tensor.dtype, fp8=False)
        entry = ShardEntry(spec.slices, weight_format, FusedWeight([tensor]), position=0)
        self.registry.add(spec.name, spec.shape, entry)
        self.registry.by_tensor_id[id(tensor)] = spec.name, entry
        return tensor

    def load_fused(self, specs: Sequence[ShardSpec | Tensor], fp8: bool = False) -> FusedWeight:
        """Loads several shards into one fused weight, concatenated by rows. A tensor among them is a constant."""
        weight_format = WeightFormat(self.device, self.dtype, fp8)
        pieces = [self._read(each, weight_format) if isinstance(each, ShardSpec) else each for each in specs]
        fused = FusedWeight(
            [each.flatten(0, -2) if isinstance(each, Tensor) and each.dim() > 2 else each for each in pieces]
        )
        for position, spec in enumerate(specs):
            if isinstance(spec, ShardSpec):
                self.registry.add(spec.name, spec.shape, ShardEntry(spec.slices, weight_format, fused, position))
        return fused

    def load_projection(self, matrices: Sequence[ShardSpec], biases: Sequence[ShardSpec | Tensor] = ()) -> Projection:
        """Loads the weight and the bias of a linear layer. The weight is quantized to FP8 if that is on."""
        return Projection(self.load_fused(matrices, self.fp8), self.load_fused(biases) if biases else None)

    def tied(self, tensor: Tensor) -> FusedWeight:
        """A GEMM weight that is tied to a loaded tensor, as an LM head is to the embedding. An update sets both."""
        name, entry = self.registry.by_tensor_id[id(tensor)]
        self.registry.entries[name].append(entry._replace(fused=(fused := FusedWeight([tensor]))))
        return fused

    def derived(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, recomputed in place when an input is updated. The inputs are kept, so must be small."""
        result = function(*inputs)
        self.registry.buffers.append(result)
        for name in {self.registry.by_tensor_id[id(each)][0] for each in inputs}:
            self.registry.on_update[name].append(lambda: result.copy_(function(*inputs)))
        return result

    def _read(self, spec: ShardSpec, weight_format: WeightFormat) -> Matrix:
        given = self.source.read(spec.name, spec.shape, spec.slices)
        self.on_progress(given[0].numel())
        source_memory = {each.untyped_storage().data_ptr() for each in given if each is not None}

        def own(x: Tensor) -> Tensor:
            """A contiguous tensor that shares no memory with the source, so that its files can be unmapped."""
            is_shared = x.untyped_storage().data_ptr() in source_memory
            return x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()

        return map_tensors(own, weight_format.convert(*given))


@contextmanager
def open_weight_loader(
    checkpoint: Checkpoint, sizes: EngineSizes, registry: WeightRegistry, parameters: int
) -> Iterator[WeightLoader]:
    """Shows a progress bar that runs up to `parameters`."""
    console, precision = Console(stderr=True), sizes.precision
    with (
        open_weight_source(checkpoint, sizes.device, registry.rank) as source,
        Progress(console=console, disable=not console.is_terminal) as bar,
    ):
        advance = partial(bar.advance, bar.add_task("Loading weights", total=parameters))
        yield WeightLoader(source, registry, sizes.device, precision.dtype, precision.fp8_weights, advance)
