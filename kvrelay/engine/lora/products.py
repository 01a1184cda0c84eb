"""Linear layers with LoRA: the backend interface, and the torch backend."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.checkpoint.lora.sources import CHUNK
from kvrelay.engine.batch import Ints, Layout
from kvrelay.engine.layers import ops
from kvrelay.engine.layers.fp8 import values_of
from kvrelay.engine.layers.ops import Adding, Gated, Linear
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.lora.bank import Bank, Factors
from kvrelay.engine.planner import Plan, Planner

BASE = -1  # the slot of a row without an adapter


class Products(Planner, ABC):
    """The linear layers of `Ops`, with LoRA. A step without adapters runs exactly as the base model does."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank

    @abstractmethod
    def linear(self, lora: Factors, projection: Projection) -> Linear: ...

    @abstractmethod
    def gated(self, lora: Factors, projection: Projection, activation: Activation) -> Gated: ...

    @abstractmethod
    def adding(self, lora: Factors, projection: Projection) -> Adding: ...

    def held_by_span(self, layout: Layout) -> Ints | None:
        """Each span's `AdapterSlot` as [spans, 2], or None if no span has an adapter."""
        if not any(span.adapter for span in layout.spans):
            return None
        return np.array(
            [self.bank.held[span.adapter] if span.adapter else (BASE, 0) for span in layout.spans], np.int32
        )


class TorchProducts(Products):
    def plan(self, layout: Layout) -> Plan:
        slots = self.held_by_span(layout)
        return Plan({}, None if slots is None else (slots[layout.row_spans], slots))

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._groups = _group_by_slot(loose[0]) if loose else None
        self._last_groups = _group_by_slot(loose[1]) if loose else None

    def narrow(self) -> None:
        self._groups = self._last_groups

    def linear(self, lora: Factors, projection: Projection) -> Linear:
        base = ops.linear(projection)
        return lambda x: self._add_lora(base(x), values_of(x), lora)

    def gated(self, lora: Factors, projection: Projection, activation: Activation) -> Gated:
        base = self.linear(lora, projection)
        return lambda x: ops.GATES[activation](base(x))

    def adding(self, lora: Factors, projection: Projection) -> Adding:
        base = self.linear(lora, projection)
        return lambda x, _: base(x)[None]

    def _add_lora(self, out: Tensor, x: Tensor, lora: Factors) -> Tensor:
        if not (groups := self._groups):
            return out
        deltas, counts = x.new_zeros(len(groups.rows), out.shape[1]), groups.counts
        widths = [end - start for start, end in pairwise(lora.bounds)]
        inputs = x.index_select(0, groups.rows).split(counts)
        for (slot, chunks), rows_of_slot, delta in zip(groups.slots, inputs, deltas.split(counts), strict=True):
            for chunk in range(chunks):
                shrunk = functional.linear(rows_of_slot, lora.a[slot, chunk].flatten(0, 1)).split(CHUNK, 1)
                for part, each, b in zip(
                    delta.split(widths, 1), shrunk, lora.b[slot, chunk].split(widths), strict=True
                ):
                    part.addmm_(each, b.T)
        return out.index_add_(0, groups.rows, deltas)


class _SlotGroups(NamedTuple):
    rows: Tensor  # the rows that have an adapter, sorted by slot
    counts: list[int]
    slots: list[list[int]]  # an `AdapterSlot` for each group


def _group_by_slot(slots: Ints) -> _SlotGroups:
    rows = np.flatnonzero(slots[:, 0] != BASE)
    rows = rows[np.argsort(slots[rows, 0], kind="stable")]
    _, firsts, counts = np.unique(slots[rows, 0], return_index=True, return_counts=True)
    return _SlotGroups(torch.from_numpy(rows), counts.tolist(), slots[rows[firsts]].tolist())
