"""Where a model's tensors come from: safetensors files, a sharded save, or a seed."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.checkpoint.names import bare
from kvrelay.checkpoint.quantization import Block
from kvrelay.checkpoint.saved import Saved
from kvrelay.checkpoint.shards import find_shards
from kvrelay.engine.places import Part, Shape
from kvrelay.engine.sharded import ShardedSource
from kvrelay.protocol.errors import CheckpointError


class Source(Protocol):
    def has(self, name: str) -> bool: ...

    def check(self, name: str, shape: Shape, slices: Part) -> None:
        """Raises what `read` would, at little cost."""

    def read(self, name: str, shape: Shape, slices: Part) -> tuple[Tensor, Tensor | None]:
        """A slice of a tensor, and for FP8 its scales: one for each row or each value. Both may be views of a file."""


@contextmanager
def open_source(checkpoint: Saved, device: torch.device, rank: int) -> Iterator[Source]:
    with ExitStack() as stack:
        block = checkpoint.config.fp8.block if checkpoint.config.fp8 else None
        if checkpoint.is_sharded:
            yield ShardedSource(find_shards(checkpoint.folder), rank, stack)
        else:
            yield _SafetensorsSource(checkpoint.files, block, stack) if checkpoint.files else _RandomSource(device)


class _SafetensorsSource:
    def __init__(self, files: list[Path], block: Block | None, stack: ExitStack) -> None:
        self._folder, self._block = files[0].parent, block
        self._locations: dict[str, tuple[safe_open, str]] = {}  # by name without the prefix: the file and the full name
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error
            self._locations |= {bare(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def has(self, name: str) -> bool:
        return bare(name) in self._locations

    def check(self, name: str, shape: Shape, slices: Part) -> None:
        self.read(name, shape, tuple(slice(each.start, each.start + 1) for each in slices))

    def read(self, name: str, shape: Shape, slices: Part) -> tuple[Tensor, Tensor | None]:
        if bare(name) not in self._locations:
            raise CheckpointError(f"the weights in {self._folder} lack {name}")
        file, name = self._locations[bare(name)]
        saved = file.get_slice(name)
        if tuple(saved.get_shape()) != shape:
            raise CheckpointError(f"weight {name} has shape {tuple(saved.get_shape())}, but the config implies {shape}")
        values: Tensor = saved[slices] if slices else file.get_tensor(name)
        if not values.is_floating_point():
            raise CheckpointError(f"weight {name} is {values.dtype}; integer weights are not supported")
        return values, self._scales(name, shape, slices) if values.itemsize == 1 else None

    def _scales(self, weight: str, shape: Shape, slices: Part) -> Tensor:
        # In spite of its name, `_scale_inv` is a multiplier too.
        name = next(
            (each for each in (f"{weight}_scale", f"{weight}_scale_inv") if bare(each) in self._locations), None
        )
        if name is None:
            raise CheckpointError(f"the weights in {self._folder} lack {weight}_scale")
        file, name = self._locations[bare(name)]
        scales: Tensor = file.get_tensor(name)
        if scales.shape in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
            return scales.reshape(-1, 1).expand(shape[0], 1)[slices[:1]]
        if self._block and len(shape) == 2:
            rows, columns = torch.arange(shape[0]) // self._block[0], torch.arange(shape[1]) // self._block[1]
            if scales.shape == (int(rows[-1]) + 1, int(columns[-1]) + 1):
                return scales[rows[slices[:1]]][:, columns[slices[1:]]]
        raise CheckpointError(
            f"{name} has shape {tuple(scales.shape)}, which fits neither rows nor the config's blocks"
        )


class _RandomSource:
    """Random weights for `--load-format dummy`, seeded by each tensor's name."""

    def __init__(self, device: torch.device) -> None:
        self._random_tensor = partial(_random_tensor, device)
        self._cached_tensor = lru_cache(2)(
            self._random_tensor
        )  # a layer's experts may be read from two tensors in turn

    def has(self, name: str) -> bool:
        return True

    def check(self, name: str, shape: Shape, slices: Part) -> None:
        """Any tensor can be generated."""

    def read(self, name: str, shape: Shape, slices: Part) -> tuple[Tensor, None]:
        return (self._cached_tensor if len(shape) == 3 else self._random_tensor)(name, shape)[slices], None


def _random_tensor(device: torch.device, name: str, shape: Shape) -> Tensor:
    """Each tensor is generated whole, so that the model is the same at every tensor-parallel size."""
    if name.endswith("norm.weight"):
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(0, 0.02, generator=generator)
