"""One rank's share of the adapters, in slots that never move, so that CUDA graphs can point at them."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.lora.file import Entry, SavedAdapter, Update
from kvrelay.checkpoint.lora.sources import CHUNK, AdapterRoom
from kvrelay.engine.layers.parts import Split
from kvrelay.protocol.errors import StartupError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Factors(NamedTuple):
    """Of one product, whose projections lie side by side. What an adapter lacks is 0 in its slot."""

    a: Tensor  # [slots, chunks, projections, CHUNK, inputs]
    b: Tensor  # [slots, chunks, outputs, CHUNK], scaled
    bounds: list[int]  # of the projections' outputs, from 0 to all


class Held(NamedTuple):
    slot: int
    chunks: int  # that its highest rank takes


class _Module(NamedTuple):
    a: Tensor  # its part of `Factors`
    b: Tensor
    outputs: Split
    inputs: Split


class Bank:
    def __init__(self, room: AdapterRoom, device: torch.device, dtype: torch.dtype) -> None:
        self.room, self.device, self._dtype = room, device, dtype
        self.held: dict[str, Held] = {}  # by digest
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._modules: dict[str, _Module] = {}
        self._factors: list[Factors] = []

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (module.outputs[0], module.inputs[0]) for name, module in self._modules.items()}

    def add(self, outputs: dict[str, Split], inputs: Split, adaptable: list[str]) -> Factors:
        """Makes room for a product of these modules."""
        slots, chunks = self.room.slots, self.room.chunks
        bounds = [0, *accumulate(len(ours) for _, ours in outputs.values())]
        a = torch.empty(slots, chunks, len(outputs), CHUNK, len(inputs[1]), dtype=self._dtype, device=self.device)
        b = a.new_empty(slots, chunks, bounds[-1], CHUNK)
        for n, (name, split) in enumerate(outputs.items()):
            if name in adaptable:
                self._modules[name] = _Module(a[:, :, n], b[:, :, bounds[n] : bounds[n + 1]], split, inputs)
        self._factors.append(Factors(a, b, bounds))
        return self._factors[-1]

    def check(self, saved: SavedAdapter) -> None:
        for name, update in saved.updates.items():
            self._ours(name, update, saved.data)

    def write(self, slot: int, saved: SavedAdapter) -> None:
        """Into a slot that no step uses, so on any thread, and beside the steps."""
        self.held = {digest: held for digest, held in self.held.items() if held.slot != slot}
        with torch.cuda.stream(self._stream):
            for factors in self._factors:
                factors.a[slot], factors.b[slot] = 0, 0
            for name, update in saved.updates.items():
                a, b = self._ours(name, update, saved.data)
                self._modules[name].a[slot, : len(a)], self._modules[name].b[slot, : len(b)] = a, b
        if self._stream:
            self._stream.synchronize()
        rank = max(update.a.shape[0] for update in saved.updates.values())
        self.held = self.held | {saved.digest: Held(slot, -(-rank // CHUNK))}

    def _ours(self, name: str, update: Update, data: NDArray[np.uint8]) -> tuple[Tensor, Tensor]:
        """In chunks. Other adapters' rows are multiplied by 0 with these, which only a finite value survives."""
        (_, outputs), (_, inputs) = self._modules[name][2:]
        a = _tensor(update.a, data)[:, inputs.start : inputs.stop].to(self._dtype)
        b = (_tensor(update.b, data)[outputs.start : outputs.stop].float() * update.scale).to(self._dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise StartupError(f"its values for {name} are not all finite in {self._dtype}")
        padding = -len(a) % CHUNK
        a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
        return a.unflatten(0, (-1, CHUNK)), b.unflatten(1, (-1, CHUNK)).transpose(0, 1)


def _tensor(entry: Entry, data: NDArray[np.uint8]) -> Tensor:
    return torch.frombuffer(data[slice(*entry.data_offsets)], dtype=_DTYPES[entry.dtype]).view(entry.shape)
