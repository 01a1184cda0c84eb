"""Where a model's tensors come from: safetensors files, or a seed."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.names import bare
from kvrelay.checkpoint.quantization import Block
from kvrelay.engine.layers.fp8 import FP8, Matrix, Scaled, quantize
from kvrelay.engine.sizing import Sizes
from kvrelay.protocol.errors import StartupError

Part = tuple[slice, ...]
# (name, whole shape, part) -> values, and for 8-bit ones their scales, as [rows, 1] or one for each value
Source = Callable[[str, tuple[int, ...], Part], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, slots=True)
class Weights:
    source: Source
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    on_progress: Callable[[int], None]

    def take(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Reads only `part` of the leading dimensions."""
        return self._widened(*self._read(name, shape, part))

    def matrix(self, name: str, shape: tuple[int, int], *part: range) -> Matrix:
        """The same for a layer's product. Saved FP8 stays as it is, unless its scales change along a row."""
        values, scales = self._read(name, shape, part)
        if self.fp8 and values.dtype == FP8 and scales is not None and scales.shape[1] == 1:
            return Scaled(values, scales[:, 0].contiguous(), self.dtype)
        return quantize(self._widened(values, scales)) if self.fp8 else self._widened(values, scales)

    def _read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> tuple[Tensor, Tensor | None]:
        values, scales = self.source(name, shape, tuple(slice(each.start, each.stop) for each in part))
        self.on_progress(values.numel())
        # A copy, so that the files can be unmapped.
        values = values.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return values, None if scales is None else scales.to(self.device, torch.float32, copy=True)

    def _widened(self, values: Tensor, scales: Tensor | None) -> Tensor:
        return (values if scales is None else values.float() * scales).to(self.dtype)


@contextmanager
def open_weights(files: list[Path], config: ModelConfig, sizes: Sizes) -> Iterator[Weights]:
    """The tensors in `files`, or random ones if there are none. A progress bar shows while they are taken."""
    with ExitStack() as stack:
        block = config.fp8.block if config.fp8 else None
        source: Source = _Saved(files, block, stack).read if files else partial(_draw, sizes.device)
        console = Console(stderr=True)
        progress = stack.enter_context(Progress(console=console, disable=not console.is_terminal))
        advance = partial(progress.advance, progress.add_task("Loading weights", total=config.parameters))
        yield Weights(source, sizes.device, sizes.precision.dtype, sizes.precision.fp8_weights, advance)


class _Saved:
    def __init__(self, files: list[Path], block: Block | None, stack: ExitStack) -> None:
        self._folder, self._block = files[0].parent, block
        self._places: dict[str, tuple[safe_open, str]] = {}  # by bare name: the file, and the name in it
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            self._places |= {bare(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> tuple[Tensor, Tensor | None]:
        if bare(name) not in self._places:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        file, name = self._places[bare(name)]
        saved = file.get_slice(name)
        if tuple(saved.get_shape()) != shape:
            raise StartupError(f"weight {name} has shape {tuple(saved.get_shape())}, but the config implies {shape}")
        values: Tensor = saved[part or slice(None)]
        if not values.is_floating_point():
            raise StartupError(f"weight {name} is {values.dtype}; integer weights are not supported")
        return values, self._scales(name, shape, part) if values.itemsize == 1 else None

    def _scales(self, weight: str, shape: tuple[int, ...], part: Part) -> Tensor:
        # In spite of its name, the second is a multiplier too.
        name = next((each for each in (f"{weight}_scale", f"{weight}_scale_inv") if bare(each) in self._places), None)
        if name is None:
            raise StartupError(f"the weights in {self._folder} lack {weight}_scale")
        file, name = self._places[bare(name)]
        scales: Tensor = file.get_tensor(name)
        if scales.shape in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
            return scales.reshape(-1, 1).expand(shape[0], 1)[part[:1]]
        if self._block:
            rows, columns = torch.arange(shape[0]) // self._block[0], torch.arange(shape[1]) // self._block[1]
            if scales.shape == (int(rows[-1]) + 1, int(columns[-1]) + 1):
                return scales[rows[part[:1]]][:, columns[part[1:]]]
        raise StartupError(f"{name} has shape {tuple(scales.shape)}, which fits neither rows nor the config's blocks")


def _draw(device: torch.device, name: str, shape: tuple[int, ...], part: Part) -> tuple[Tensor, None]:
    """Each tensor is drawn whole, so that the model is the same however it is split."""
    if name.endswith("norm.weight"):
        return torch.ones(shape, device=device)[part], None
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(0, 0.02, generator=generator)[part], None
