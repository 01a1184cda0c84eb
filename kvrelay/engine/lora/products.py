"""Products whose rows gain their adapters' updates: what a layer is given, and how a CPU does it."""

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
    """As in `Ops`. A step without adapters runs as if there were none."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank

    @abstractmethod
    def linear(self, factors: Factors, projection: Projection) -> Linear: ...

    @abstractmethod
    def gated(self, factors: Factors, projection: Projection, activation: Activation) -> Gated: ...

    @abstractmethod
    def adding(self, factors: Factors, projection: Projection) -> Adding: ...

    def held_by_span(self, layout: Layout) -> Ints | None:
        """[spans, 2] as in `Held`, if any has an adapter."""
        if not any(span.adapter for span in layout.spans):
            return None
        return np.array(
            [self.bank.held[span.adapter] if span.adapter else (BASE, 0) for span in layout.spans], np.int32
        )


class TorchProducts(Products):
    def plan(self, layout: Layout) -> Plan:
        held = self.held_by_span(layout)
        return Plan({}, None if held is None else (held[layout.row_spans], held))

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._groups = _grouped(loose[0]) if loose else None
        self._last_groups = _grouped(loose[1]) if loose else None

    def narrow(self) -> None:
        self._groups = self._last_groups

    def linear(self, factors: Factors, projection: Projection) -> Linear:
        product = ops.linear(projection)
        return lambda x: self._updated(product(x), values_of(x), factors)

    def gated(self, factors: Factors, projection: Projection, activation: Activation) -> Gated:
        product = self.linear(factors, projection)
        return lambda x: ops.GATES[activation](product(x))

    def adding(self, factors: Factors, projection: Projection) -> Adding:
        product = self.linear(factors, projection)
        return lambda x, _: product(x)[None]

    def _updated(self, out: Tensor, x: Tensor, factors: Factors) -> Tensor:
        if not (groups := self._groups):
            return out
        gains, counts = x.new_zeros(len(groups.rows), out.shape[1]), groups.counts
        widths = [end - start for start, end in pairwise(factors.bounds)]
        inputs = x.index_select(0, groups.rows).split(counts)
        for (slot, chunks), ours, gain in zip(groups.held, inputs, gains.split(counts), strict=True):
            for chunk in range(chunks):
                low = functional.linear(ours, factors.a[slot, chunk].flatten(0, 1)).split(CHUNK, 1)
                for part, each, b in zip(gain.split(widths, 1), low, factors.b[slot, chunk].split(widths), strict=True):
                    part.addmm_(each, b.T)
        return out.index_add_(0, groups.rows, gains)


class _Groups(NamedTuple):
    rows: Tensor  # that have an adapter, by slot
    counts: list[int]
    held: list[list[int]]


def _grouped(held: Ints) -> _Groups:
    rows = np.flatnonzero(held[:, 0] != BASE)
    rows = rows[np.argsort(held[rows, 0], kind="stable")]
    _, firsts, counts = np.unique(held[rows, 0], return_index=True, return_counts=True)
    return _Groups(torch.from_numpy(rows), counts.tolist(), held[rows[firsts]].tolist())
