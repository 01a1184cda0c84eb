"""One rank's shard of the LoRA weights, in slots that never move, so that CUDA graphs can point at them."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.lora import RANK_CHUNK, LoRACapacity, LoRADelta, SafetensorsEntry, SavedAdapter
from kvrelay.engine.layers.linear import ShardedDim
from kvrelay.protocol.errors import CheckpointError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class LoRAWeights(NamedTuple):
    """The A and B matrices of all slots, for one fused linear layer. What an adapter lacks is 0 in its slot.

    The LoRA rank is cut into chunks of `RANK_CHUNK`, so that an adapter of low rank costs no more than it needs.
    """

    a: Tensor  # [slots, chunks, projections, RANK_CHUNK, inputs]
    b: Tensor  # [slots, chunks, outputs, RANK_CHUNK], with the adapter's scale applied
    bounds: list[int]  # where each projection's outputs begin, and then their total


class AdapterSlot(NamedTuple):
    slot: int
    chunks: int  # the rank chunks that the adapter's highest rank needs


class _Module(NamedTuple):
    a: Tensor  # this module's view of `LoRAWeights.a`
    b: Tensor
    outputs: ShardedDim
    inputs: ShardedDim


class LoRABank:
    """One rank's shard of the adapters, in slots that never move, so that CUDA graphs can point at them."""

    def __init__(self, capacity: LoRACapacity, device: torch.device, dtype: torch.dtype) -> None:
        self.capacity, self.device, self._dtype = capacity, device, dtype
        self.loaded: dict[str, AdapterSlot] = {}  # by digest
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._modules: dict[str, _Module] = {}
        self._weights: list[LoRAWeights] = []

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (module.outputs[0], module.inputs[0]) for name, module in self._modules.items()}

    def add(self, outputs: dict[str, ShardedDim], inputs: ShardedDim, adaptable: list[str]) -> LoRAWeights:
        """Allocates the LoRA weights for a linear layer that fuses these modules."""
        slots, chunks = self.capacity.slots, self.capacity.chunks
        bounds = [0, *accumulate(len(local) for _, local in outputs.values())]
        a = torch.empty(slots, chunks, len(outputs), RANK_CHUNK, len(inputs[1]), dtype=self._dtype, device=self.device)
        b = a.new_empty(slots, chunks, bounds[-1], RANK_CHUNK)
        for n, (name, split) in enumerate(outputs.items()):
            if name in adaptable:
                self._modules[name] = _Module(a[:, :, n], b[:, :, bounds[n] : bounds[n + 1]], split, inputs)
        self._weights.append(LoRAWeights(a, b, bounds))
        return self._weights[-1]

    def check(self, saved: SavedAdapter) -> None:
        for name, delta in saved.deltas.items():
            self._shard(name, delta, saved.data)

    def write(self, slot: int, saved: SavedAdapter) -> None:
        """Loads an adapter into a slot that no step uses. It may therefore run on any thread, while steps run."""
        self.loaded = {digest: entry for digest, entry in self.loaded.items() if entry.slot != slot}
        with torch.cuda.stream(self._stream):
            for lora in self._weights:
                lora.a[slot], lora.b[slot] = 0, 0
            for name, delta in saved.deltas.items():
                a, b = self._shard(name, delta, saved.data)
                self._modules[name].a[slot, : len(a)], self._modules[name].b[slot, : len(b)] = a, b
        if self._stream:
            self._stream.synchronize()
        rank = max(delta.a.shape[0] for delta in saved.deltas.values())
        self.loaded = self.loaded | {saved.digest: AdapterSlot(slot, -(-rank // RANK_CHUNK))}

    def _shard(self, name: str, delta: LoRADelta, data: NDArray[np.uint8]) -> tuple[Tensor, Tensor]:
        """This rank's A and B, in rank chunks. They must be finite: kernels mask other adapters' rows by a factor 0."""
        (_, outputs), (_, inputs) = self._modules[name].outputs, self._modules[name].inputs
        a = _tensor(delta.a, data)[:, inputs.start : inputs.stop].to(self._dtype)
        b = (_tensor(delta.b, data)[outputs.start : outputs.stop].float() * delta.scale).to(self._dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise CheckpointError(f"its values for {name} are not all finite in {self._dtype}")
        padding = -len(a) % RANK_CHUNK
        a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
        return a.unflatten(0, (-1, RANK_CHUNK)), b.unflatten(1, (-1, RANK_CHUNK)).transpose(0, 1)


def _tensor(entry: SafetensorsEntry, data: NDArray[np.uint8]) -> Tensor:
    return torch.frombuffer(data[slice(*entry.data_offsets)], dtype=_DTYPES[entry.dtype]).view(entry.shape)
