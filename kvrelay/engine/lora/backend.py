"""Linear layers with LoRA: the backend interface, and the torch backend."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.checkpoint.lora import RANK_CHUNK
from kvrelay.engine.batch import HostBatch, Ints
from kvrelay.engine.layers import linear
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear
from kvrelay.engine.lora.bank import LoRABank, LoRAWeights
from kvrelay.engine.metadata import MetadataBuilder, StepMetadata
from kvrelay.engine.quantization import values_of

NO_ADAPTER = -1  # the slot of a row without an adapter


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

    def build(self, batch: HostBatch) -> StepMetadata:
        slots = self.span_slots(batch)
        return StepMetadata({}, None if slots is None else (slots[batch.row_spans], slots))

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
