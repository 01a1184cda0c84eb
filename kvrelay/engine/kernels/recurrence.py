"""Cuts a step's Mamba-2 work up for the kernels that do it on a GPU."""

from typing import Any

import torch
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.batch import Layout
from kvrelay.engine.kernels.convolution import Convolution
from kvrelay.engine.kernels.gated_norm import gated_norm
from kvrelay.engine.kernels.scan import scan
from kvrelay.engine.kernels.update import update
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.recurrence import Dynamics, Pooling, Recurrence
from kvrelay.engine.layers.stops import PROMPT_COLUMNS, SINGLE_COLUMNS, prompt_stops, single_stops
from kvrelay.engine.planner import GraphSize, Plan, Room
from kvrelay.protocol.errors import StartupError


class TritonRecurrence(Recurrence):
    def __init__(self, shape: Mamba, device: torch.device) -> None:
        super().__init__(shape)
        for name, size in (("mamba_d_head", shape.d_head), ("mamba_d_state", shape.d_state)):
            if size not in (16, 32, 64, 128, 256):
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to 256, not {size}")
        self._convolution = Convolution(shape, device)

    def rooms(self, size: GraphSize) -> list[Room]:
        return [{"singles": size.spans * SINGLE_COLUMNS, "prompts": size.tiles * PROMPT_COLUMNS}]

    def plan(self, layout: Layout) -> Plan:
        return Plan({"singles": single_stops(layout), "prompts": prompt_stops(layout)})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._singles = tables["singles"].view(-1, SINGLE_COLUMNS)
        self._prompts = tables["prompts"].view(-1, PROMPT_COLUMNS)

    def run(self, projected: Tensor, dynamics: Dynamics, cache: Tensor) -> Tensor:
        shape, (states, histories) = self.shape, cache.split(self.shape.state_values, dim=2)
        convolved, y = (projected.new_empty(len(projected), n) for n in (shape.slices * shape.channels, shape.width))
        steps = projected[:, shape.projected - shape.n_heads :]
        if len(self._prompts):
            self._convolution.all_rows(projected, dynamics, convolved)
        for spans, advance in ((self._prompts, scan), (self._singles, update)):
            if len(spans):
                self._convolution.edges(projected, dynamics, convolved, histories, spans)
                advance(shape, convolved, steps, dynamics, y, states, spans)
        return y

    def gated_norm(self, y: Tensor, projected: Tensor, norm: Norm, pooling: Pooling | None) -> Tensor:
        return gated_norm(y, projected, norm, self.shape.n_groups, pooling)
