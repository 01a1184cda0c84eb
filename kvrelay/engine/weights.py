"""Where a model's tensors come from: safetensors files, or a seed."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.protocol.errors import StartupError

Source = Callable[[str, tuple[int, ...]], Tensor]


@dataclass(frozen=True, slots=True)
class Weights:
    source: Source
    device: torch.device
    dtype: torch.dtype
    on_progress: Callable[[int], None]

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.source(name, shape)
        if tensor.shape != shape:
            raise StartupError(f"weight {name} has shape {tuple(tensor.shape)}, but the config implies {shape}")
        self.on_progress(math.prod(shape))
        return tensor.to(self.device, self.dtype, copy=True)  # a copy, so that the files can be unmapped


@contextmanager
def open_weights(
    files: list[Path] | None, parameters: int, device: torch.device, dtype: torch.dtype
) -> Iterator[Weights]:
    """The tensors in `files`, or random ones if there are none. A progress bar shows while they are taken."""
    with ExitStack() as stack:
        source = _saved(files, stack) if files else _random(device)
        progress = stack.enter_context(Progress(console=Console(stderr=True)))
        task = progress.add_task("Loading weights", total=parameters)
        yield Weights(source, device, dtype, lambda count: progress.advance(task, count))


def _saved(files: list[Path], stack: ExitStack) -> Source:
    by_name = {}
    for path in files:
        try:
            file = stack.enter_context(safe_open(path, framework="pt"))
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
        by_name.update(dict.fromkeys(file.keys(), file))

    def read(name: str, _shape: tuple[int, ...]) -> Tensor:
        if name not in by_name:
            raise StartupError(f"the weights in {files[0].parent} lack {name}")
        tensor: Tensor = by_name[name].get_tensor(name)
        return tensor

    return read


def _random(device: torch.device) -> Source:
    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, device=device).normal_(0, 0.02, generator=generator)

    return draw
