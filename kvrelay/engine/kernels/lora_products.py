"""Products with adapters on a GPU. Each size of step has a CUDA graph with them, and one without."""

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

_FEW_ROWS = 512  # give most multiprocessors no work, unless the inputs are cut into parts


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
        held, last_groups = last[layout.row_spans], groups_of(last, self.bank.room.slots)
        groups = last_groups if layout.only_single_tokens else groups_of(held, self.bank.room.slots)
        return Plan({"slots": held[:, 0], "groups": groups, "last_slots": last[:, 0], "last_groups": last_groups})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._choices = Choices(tables["slots"], tables["groups"]) if tables else None
        self._last = Choices(tables["last_slots"], tables["last_groups"]) if tables else None

    def narrow(self) -> None:
        self._choices = self._last

    def linear(self, factors: Factors, projection: Projection) -> Linear:
        weight, bias = projection.weight, projection.bias
        plain, tiling = linear.linear(projection), linear.tiling_for(weight, most_parts=1)

        def run(x: Matrix) -> Tensor:
            if not (choices := self._choices):
                return plain(x)
            if tiling and _is_one_group(x):
                return adapted_product(linear.to_suit(x, weight), weight, bias, factors, choices, *tiling)[0]
            return _updated(plain(x), x, factors, choices)

        return run

    def adding(self, factors: Factors, projection: Projection) -> Adding:
        weight, bias = projection.weight, projection.bias
        plain, tiling = linear.adding(projection), linear.tiling_for(weight, most_parts=4)

        def run(x: Matrix, residual: Tensor | None) -> Tensor:
            if not (choices := self._choices):
                return plain(x, residual)
            if tiling and _is_one_group(x):
                return adapted_product(linear.to_suit(x, weight), weight, bias, factors, choices, *tiling)
            parts = plain(x, residual)
            _updated(parts[0] if len(parts) or residual is None else residual, x, factors, choices)
            return parts

        return run

    def gated(self, factors: Factors, projection: Projection, activation: Activation) -> Gated:
        plain = linear.GatedProduct(projection, activation)
        weight, bias, tiling = plain.weight, plain.bias, plain.tiling

        def run(x: Matrix) -> Matrix:
            if not (choices := self._choices):
                return plain(x)
            if tiling and _is_one_group(x):
                x = linear.to_suit(x, weight)
                return adapted_product(x, weight, bias, factors, choices, *tiling, activation)[0]
            return plain.gate(_updated(linear.library_product(x, weight, bias), x, factors, choices, bool(tiling)))

        return run


def groups_of(held: Ints, slots: int) -> Ints:
    """The table of each group of rows, from each row's slot and chunks."""
    group = np.arange(len(held)) // GROUP.value
    chunks = np.zeros((group[-1] + 1, slots + 1), np.int32)  # the last column is the base model's
    chunks[group, held[:, 0]] = held[:, 1]
    is_unused = chunks[:, :slots] == 0
    used_first = np.argsort(is_unused, axis=1, kind="stable")
    return np.column_stack([slots - is_unused.sum(1), chunks.max(1), used_first]).astype(np.int32)


def _is_one_group(x: Matrix) -> bool:
    return len(values_of(x)) <= int(GROUP.value)


def _updated(out: Tensor, x: Matrix, factors: Factors, choices: Choices, is_paired: bool = False) -> Tensor:
    parts = 4 if len(out) <= _FEW_ROWS else 1
    return expand(out, shrink(x, factors, choices, parts), factors, choices, is_paired)
