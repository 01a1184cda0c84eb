"""Products whose rows gain their adapters' updates: what a layer is given, and how a CPU does it."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.checkpoint.lora.sources import CHUNK
from kvrelay.engine.batch import Ints, Layout
from kvrelay.engine.layers import ops
from kvrelay.engine.layers.fp8 import Matrix, values_of
from kvrelay.engine.layers.ops import Adding, Gated, Linear
from kvrelay.engine.lora.bank import Bank, Factors
from kvrelay.engine.planner import Plan, Planner

BASE = -1  # the slot of a row without an adapter


class Products(Planner, ABC):
    """As in `Ops`. A step without adapters runs as if there were none."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank

    @abstractmethod
    def linear(self, factors: Factors, weight: Matrix, bias: Tensor | None) -> Linear: ...

    @abstractmethod
    def gated(self, factors: Factors, weight: Matrix, bias: Tensor | None, activation: Activation) -> Gated: ...

    @abstractmethod
    def adding(self, factors: Factors, weight: Matrix, bias: Tensor | None) -> Adding: ...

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
        self._groups, self._last_groups = map(_groups, loose) if loose else ([], [])

    def narrow(self) -> None:
        self._groups = self._last_groups

    def linear(self, factors: Factors, weight: Matrix, bias: Tensor | None) -> Linear:
        product = ops.linear(weight, bias)
        return lambda x: self._updated(product(x), values_of(x), factors)

    def gated(self, factors: Factors, weight: Matrix, bias: Tensor | None, activation: Activation) -> Gated:
        product = self.linear(factors, weight, bias)
        return lambda x: ops.GATES[activation](product(x))

    def adding(self, factors: Factors, weight: Matrix, bias: Tensor | None) -> Adding:
        product = self.linear(factors, weight, bias)
        return lambda x, _: product(x)[None]

    def _updated(self, out: Tensor, x: Tensor, factors: Factors) -> Tensor:
        for slot, chunks, rows in self._groups:
            a, b = factors.a[slot, :chunks], factors.b[slot, :chunks]
            low = (x.index_select(0, rows) @ a.flatten(0, 2).T).view(len(rows), chunks, -1, CHUNK).transpose(0, 1)
            parts = [low[:, :, n] @ b[:, start:end].mT for n, (start, end) in enumerate(pairwise(factors.bounds))]
            out.index_add_(0, rows, torch.cat(parts, 2).sum(0))
        return out


def _groups(held: Ints) -> list[tuple[int, int, Tensor]]:
    """Each slot, with its chunks and its rows."""
    used = (each for each in np.unique(held, axis=0).tolist() if each[0] != BASE)
    return [(slot, chunks, torch.from_numpy(np.flatnonzero(held[:, 0] == slot))) for slot, chunks in used]
