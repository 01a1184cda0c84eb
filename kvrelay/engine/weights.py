"""Where a model's tensors come from: safetensors files, or a seed."""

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

Source = Callable[[str, tuple[int, ...], tuple[slice, ...]], Tensor]  # (name, whole shape, part)


@dataclass(frozen=True, slots=True)
class Weights:
    source: Source
    device: torch.device
    dtype: torch.dtype
    on_progress: Callable[[int], None]

    def take(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Reads only `part` of the leading dimensions."""
        tensor = self.source(name, shape, tuple(slice(each.start, each.stop) for each in part) or (slice(None),))
        self.on_progress(tensor.numel())
        # A copy, so that the files can be unmapped.
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def open_weights(
    files: list[Path] | None, parameters: int, device: torch.device, dtype: torch.dtype
) -> Iterator[Weights]:
    """The tensors in `files`, or random ones if there are none. A progress bar shows while they are taken."""
    with ExitStack() as stack:
        source = _saved(files, stack) if files else _random(device)
        console = Console(stderr=True)
        progress = stack.enter_context(Progress(console=console, disable=not console.is_terminal))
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

    def read(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in by_name:
            raise StartupError(f"the weights in {files[0].parent} lack {name}")
        saved = by_name[name].get_slice(name)
        if tuple(saved.get_shape()) != shape:
            raise StartupError(f"weight {name} has shape {tuple(saved.get_shape())}, but the config implies {shape}")
        tensor: Tensor = saved[part]
        return tensor

    return read


def _random(device: torch.device) -> Source:
    def draw(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """Each tensor is drawn whole, so that the model is the same however it is split."""
        if name.endswith("norm.weight"):
            return torch.ones(shape, device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, device=device).normal_(0, 0.02, generator=generator)[part]

    return draw
