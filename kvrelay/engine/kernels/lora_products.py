"""Linear layers with LoRA on a GPU. Each batch size has one CUDA graph with adapters and one without."""

from typing import Any

import numpy as np
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.batch import Ints, Layout
from kvrelay.engine.kernels import linear
from kvrelay.engine.kernels.lora import GROUP, HEAD, Choices, expand, shrink
from kvrelay.engine.kernels.lora_product import adapted_product
from kvrelay.engine.layers.fp8 import Matrix, values_of
from kvrelay.engine.layers.ops import Adding, Gated, Linear
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.lora.bank import Factors
from kvrelay.engine.lora.products import BASE, Products
from kvrelay.engine.planner import GraphSize, Plan, Room

_FEW_ROWS = 512  # up to this many rows, the shrink is split-K, or most SMs would have no work


class TritonProducts(Products):
    padding = {"slots": BASE, "last_slots": BASE}

    def rooms(self, size: GraphSize) -> list[Room]:
        def table(rows: int) -> int:
            return int(-(-rows // GROUP.value) * (HEAD.value + self.bank.room.slots))

        rows, spans, _ = size
        return [{}, {"slots": rows, "groups": table(rows), "last_slots": spans, "last_groups": table(spans)}]

    def plan(self, layout: Layout) -> Plan:
        if (last := self.held_by_span(layout)) is None:
            return Plan({})
        row_slots, last_groups = last[layout.row_spans], groups_of(last, self.bank.room.slots)
        groups = last_groups if layout.only_single_tokens else groups_of(row_slots, self.bank.room.slots)
        return Plan({"slots": row_slots[:, 0], "groups": groups, "last_slots": last[:, 0], "last_groups": last_groups})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._mapping = Choices(tables["slots"], tables["groups"]) if tables else None
        self._last_mapping = Choices(tables["last_slots"], tables["last_groups"]) if tables else None

    def narrow(self) -> None:
        self._mapping = self._last_mapping

    def linear(self, lora: Factors, projection: Projection) -> Linear:
        weight, bias = projection.weight, projection.bias
        base, tiling = linear.linear(projection), linear.tiling_for(weight, max_splits=1)

        def run(x: Matrix) -> Tensor:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                return adapted_product(linear.to_suit(x, weight), weight, bias, lora, mapping, *tiling)[0]
            return _add_lora(base(x), x, lora, mapping)

        return run

    def adding(self, lora: Factors, projection: Projection) -> Adding:
        weight, bias = projection.weight, projection.bias
        base, tiling = linear.adding(projection), linear.tiling_for(weight, max_splits=4)

        def run(x: Matrix, residual: Tensor | None) -> Tensor:
            if not (mapping := self._mapping):
                return base(x, residual)
            if tiling and _is_one_group(x):
                return adapted_product(linear.to_suit(x, weight), weight, bias, lora, mapping, *tiling)
            partials = base(x, residual)
            _add_lora(partials[0] if len(partials) or residual is None else residual, x, lora, mapping)
            return partials

        return run

    def gated(self, lora: Factors, projection: Projection, activation: Activation) -> Gated:
        base = linear.GatedProduct(projection, activation)
        weight, bias, tiling = base.weight, base.bias, base.tiling

        def run(x: Matrix) -> Matrix:
            if not (mapping := self._mapping):
                return base(x)
            if tiling and _is_one_group(x):
                x = linear.to_suit(x, weight)
                return adapted_product(x, weight, bias, lora, mapping, *tiling, activation)[0]
            return base.gate(_add_lora(linear.library_product(x, weight, bias), x, lora, mapping, bool(tiling)))

        return run


def groups_of(row_slots: Ints, slots: int) -> Ints:
    """Builds each group's table of the slots in use, from each row's (slot, chunks)."""
    group = np.arange(len(row_slots)) // GROUP.value
    chunks = np.zeros((group[-1] + 1, slots + 1), np.int32)  # the last column is the base model's
    chunks[group, row_slots[:, 0]] = row_slots[:, 1]
    is_unused = chunks[:, :slots] == 0
    used_first = np.argsort(is_unused, axis=1, kind="stable")
    return np.column_stack([slots - is_unused.sum(1), chunks.max(1), used_first]).astype(np.int32)


def _is_one_group(x: Matrix) -> bool:
    return len(values_of(x)) <= int(GROUP.value)


def _add_lora(out: Tensor, x: Matrix, lora: Factors, mapping: Choices, is_interleaved: bool = False) -> Tensor:
    splits = 4 if len(out) <= _FEW_ROWS else 1
    return expand(out, shrink(x, lora, mapping, splits), lora, mapping, is_interleaved)
