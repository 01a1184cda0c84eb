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
    """Mamba-2 on a GPU: prefill spans go to the chunked scan, and decode spans to the state update."""

    def __init__(self, shape: Mamba, device: torch.device) -> None:
        super().__init__(shape)
        for name, size in (("mamba_d_head", shape.d_head), ("mamba_d_state", shape.d_state)):
            if size not in (16, 32, 64, 128, 256):
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to 256, not {size}")
        self._conv1d = Convolution(shape, device)

    def rooms(self, size: GraphSize) -> list[Room]:
        return [{"decode": size.spans * SINGLE_COLUMNS, "prefill": size.tiles * PROMPT_COLUMNS}]

    def plan(self, layout: Layout) -> Plan:
        return Plan({"decode": single_stops(layout), "prefill": prompt_stops(layout)})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._decode_table = tables["decode"].view(-1, SINGLE_COLUMNS)
        self._prefill_table = tables["prefill"].view(-1, PROMPT_COLUMNS)

    def run(self, projected: Tensor, params: Dynamics, cache: Tensor) -> Tensor:
        shape, (states, conv_states) = self.shape, cache.split(self.shape.state_values, dim=2)
        convolved, y = (projected.new_empty(len(projected), n) for n in (shape.slices * shape.channels, shape.width))
        dt = projected[:, shape.projected - shape.n_heads :]
        if len(self._prefill_table):
            self._conv1d.all_rows(projected, params, convolved)
        for spans, advance in ((self._prefill_table, scan), (self._decode_table, update)):
            if len(spans):
                self._conv1d.edges(projected, params, convolved, conv_states, spans)
                advance(shape, convolved, dt, params, y, states, spans)
        return y

    def gated_norm(self, y: Tensor, projected: Tensor, norm: Norm, reduce_means: Pooling | None) -> Tensor:
        return gated_norm(y, projected, norm, self.shape.n_groups, reduce_means)
