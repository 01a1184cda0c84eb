"""Counts the tokens that go to each expert. It always does, so that a step is the same whether or not anybody asks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.checkpoint.experts import Experts
from kvrelay.engine.batch import Layout
from kvrelay.engine.planner import GraphSize, Plan, Planner, Room


class Tally(Planner):
    """Counts the tokens routed to each expert. It is always on, so that recording does not change a step.

    It also tells the kernels how many of a step's rows are real, because padding must be routed to no expert.
    """

    real_rows: Tensor  # [1]

    def __init__(self, shape: Experts, device: torch.device) -> None:
        self.layers = shape.layers
        self.rehearse: Callable[[int], object] = lambda _: None  # runs an MoE layer on this many rows of padding
        # [layers, 2, experts]: the tokens routed to the expert, and the steps in which it had any.
        self.counts = torch.zeros(len(shape.layers), 2, shape.count, dtype=torch.int64, device=device)

    def of(self, layer: int) -> Tensor:
        return self.counts[self.layers.index(layer)]

    def add(self, layer: int, tokens: Tensor) -> None:
        self.of(layer).add_(torch.stack([tokens, tokens > 0]))

    def rooms(self, size: GraphSize) -> list[Room]:
        return [{"rows": 1, "spans": 1}]

    def plan(self, layout: Layout) -> Plan:
        rows, spans = np.array([[len(layout.tokens)], [len(layout.spans)]], np.int32)
        return Plan({"rows": rows, "spans": spans})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self.real_rows, self._spans = tables["rows"], tables["spans"]

    def narrow(self) -> None:
        self.real_rows = self._spans

    def warm_up(self, most_rows: int) -> None:
        """Runs each power of two, because the kernels' tile sizes double with the number of rows."""
        self.real_rows = self.counts.new_zeros(1, dtype=torch.int32)
        for power in range(most_rows.bit_length()):
            self.rehearse(2**power)
