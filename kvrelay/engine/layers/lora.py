"""Multi-LoRA serving: the bank of adapter weights, the backend interface, and the torch backend.

Each row of a step gets the low-rank update of its own adapter. `LoRALayerFactory` builds a model with these layers.
"""

from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.checkpoint.lora import RANK_CHUNK, LoRACapacity, LoRADelta, SafetensorsEntry, SavedAdapter
from kvrelay.engine.batch import HostBatch, Ints, MetadataBuilder, StepMetadata
from kvrelay.engine.layers import linear
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.quantization import values_of
from kvrelay.protocol.errors import CheckpointError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


NO_ADAPTER = -1  # the slot of a row without an adapter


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
        self.shapes: dict[str, tuple[int, int]] = {}  # of the modules of all pipeline stages, once they have met

    def add(self, outputs: dict[str, ShardedDim], inputs: ShardedDim, adaptable: list[str]) -> LoRAWeights:
        """Allocates the LoRA weights for a linear layer that fuses these modules."""
        slots, chunks = self.capacity.slots, self.capacity.chunks
        bounds = [0, *accumulate(len(local) for _, local in outputs.values())]
        a = torch.empty(slots, chunks, len(outputs), RANK_CHUNK, len(inputs[1]), dtype=self._dtype, device=self.device)
        b = a.new_empty(slots, chunks, bounds[-1], RANK_CHUNK)
        for n, (name, split) in enumerate(outputs.items()):
            if name in adaptable:
                self._modules[name] = _Module(a[:, :, n], b[:, :, bounds[n] : bounds[n + 1]], split, inputs)
                self.shapes[name] = split[0], inputs[0]
        self._weights.append(LoRAWeights(a, b, bounds))
        return self._weights[-1]

    def check(self, saved: SavedAdapter) -> None:
        for name, delta in self._own_deltas(saved):
            self._shard(name, delta, saved.data)

    def saved_matrices(self, saved: SavedAdapter, name: str) -> tuple[Tensor, Tensor] | None:
        """This rank's A and B for a module, if the adapter has any."""
        return _joined(*self._shard(name, saved.deltas[name], saved.data)) if name in saved.deltas else None

    def loaded_matrices(self, slot: int, name: str) -> tuple[Tensor, Tensor] | None:
        """The same for the adapter in a slot."""
        return _joined(module.a[slot], module.b[slot]) if (module := self._modules.get(name)) else None

    def write(self, slot: int, saved: SavedAdapter) -> None:
        """Loads an adapter into a slot that no step uses. It may therefore run on any thread, while steps run."""
        self.loaded = {digest: entry for digest, entry in self.loaded.items() if entry.slot != slot}
        with torch.cuda.stream(self._stream):
            for lora in self._weights:
                lora.a[slot], lora.b[slot] = 0, 0
            for name, delta in self._own_deltas(saved):
                a, b = self._shard(name, delta, saved.data)
                self._modules[name].a[slot, : len(a)], self._modules[name].b[slot, : len(b)] = a, b
        if self._stream:
            self._stream.synchronize()
        rank = max(delta.a.shape[0] for delta in saved.deltas.values())
        self.loaded = self.loaded | {saved.digest: AdapterSlot(slot, -(-rank // RANK_CHUNK))}

    def _own_deltas(self, saved: SavedAdapter) -> list[tuple[str, LoRADelta]]:
        return [(name, delta) for name, delta in saved.deltas.items() if name in self._modules]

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


def _joined(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A and B in rank chunks, as [rank, inputs] and [outputs, rank]."""
    return a.flatten(0, 1), b.transpose(0, 1).flatten(1)


def _tensor(entry: SafetensorsEntry, data: NDArray[np.uint8]) -> Tensor:
    return torch.frombuffer(data[slice(*entry.data_offsets)], dtype=_DTYPES[entry.dtype]).view(entry.shape)


class LoRABackend(MetadataBuilder, ABC):
    """The linear layers of `Ops`, with LoRA. A step without adapters runs exactly as the base model does."""

    def __init__(self, bank: LoRABank) -> None:
        self.bank = bank

    @abstractmethod
    def linear(self, lora: LoRAWeights, projection: Projection) -> Linear: ...

    @abstractmethod
    def gated_linear(self, lora: LoRAWeights, projection: Projection, activation: Activation) -> GatedLinear: ...

    @abstractmethod
    def row_parallel_linear(self, lora: LoRAWeights, projection: Projection) -> RowParallelLinear: ...

    def span_slots(self, batch: HostBatch) -> Ints | None:
        """Each span's `AdapterSlot` as [spans, 2], or None if no span has an adapter."""
        if not any(span.adapter for span in batch.spans):
            return None
        return np.array(
            [self.bank.loaded[span.adapter] if span.adapter else (NO_ADAPTER, 0) for span in batch.spans], np.int32
        )


class TorchLoRA(LoRABackend):
    """LoRA in torch: sorts the rows by adapter, and runs shrink and expand once for each adapter."""

    def build(self, host_batch: HostBatch) -> StepMetadata:
        slots = self.span_slots(host_batch)
        return StepMetadata({}, None if slots is None else (slots[host_batch.row_spans], slots))

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._groups = _group_by_slot(eager_data[0]) if eager_data else None
        self._last_groups = _group_by_slot(eager_data[1]) if eager_data else None

    def keep_last_rows(self) -> None:
        self._groups = self._last_groups

    def linear(self, lora: LoRAWeights, projection: Projection) -> Linear:
        base = linear.linear(projection)
        return lambda x: self._add_lora(base(x), values_of(x), lora)

    def gated_linear(self, lora: LoRAWeights, projection: Projection, activation: Activation) -> GatedLinear:
        base = self.linear(lora, projection)
        return lambda x: linear.ACT_AND_MUL[activation](base(x))

    def row_parallel_linear(self, lora: LoRAWeights, projection: Projection) -> RowParallelLinear:
        base = self.linear(lora, projection)
        return lambda x, _: base(x)[None]

    def _add_lora(self, out: Tensor, x: Tensor, lora: LoRAWeights) -> Tensor:
        if not (groups := self._groups):
            return out
        deltas, counts = x.new_zeros(len(groups.rows), out.shape[1]), groups.counts
        widths = [end - start for start, end in pairwise(lora.bounds)]
        inputs = x.index_select(0, groups.rows).split(counts)
        for (slot, chunks), rows_of_slot, delta in zip(groups.slots, inputs, deltas.split(counts), strict=True):
            for chunk in range(chunks):
                shrunk = functional.linear(rows_of_slot, lora.a[slot, chunk].flatten(0, 1)).split(RANK_CHUNK, 1)
                b_by_projection = lora.b[slot, chunk].split(widths)
                for part, each, b in zip(delta.split(widths, 1), shrunk, b_by_projection, strict=True):
                    part.addmm_(each, b.T)
        return out.index_add_(0, groups.rows, deltas)


class _SlotGroups(NamedTuple):
    rows: Tensor  # the rows that have an adapter, sorted by slot
    counts: list[int]
    slots: list[list[int]]  # an `AdapterSlot` for each group


def _group_by_slot(slots: Ints) -> _SlotGroups:
    rows = np.flatnonzero(slots[:, 0] != NO_ADAPTER)
    rows = rows[np.argsort(slots[rows, 0], kind="stable")]
    _, firsts, counts = np.unique(slots[rows, 0], return_index=True, return_counts=True)
    return _SlotGroups(torch.from_numpy(rows), counts.tolist(), slots[rows[firsts]].tolist())
