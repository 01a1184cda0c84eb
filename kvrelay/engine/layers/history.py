"""A history: the values of a sequence's last few tokens, which are kept in its recurrent state.

A layer that reads a fixed number of tokens back uses one. The same torch ops run on every device, and in CUDA graphs.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import GraphSize, HostBatch, MetadataBuilder, StepMetadata, TableCapacity
from kvrelay.engine.layers.recurrent import state_lines
from kvrelay.kvcache.groups import MAX_STATE_CHECKPOINTS
from kvrelay.kvcache.state_allocations import ABSENT


class History(MetadataBuilder):
    """A *line* is a sequence's rows in this step, as in a state table."""

    padding: ClassVar = {"sources": ABSENT, "written_pages": ABSENT}

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        written = min(size.rows, size.spans + size.tiles * MAX_STATE_CHECKPOINTS)
        by_row = {"lines": size.rows, "offsets": size.rows}
        return [by_row | {"sources": size.spans, "written_rows": written, "written_pages": written}]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        decode, prefill = state_lines(host_batch)
        ordered, rows = sorted(decode + prefill), np.arange(len(host_batch.tokens), dtype=np.int32)
        first_rows, sources = np.array([line[:2] for line in ordered], np.int32).T
        ends, pages = np.array([each for line in ordered for each in line[2:]], np.int32).reshape(-1, 2).T
        lines = (first_rows.searchsorted(rows, side="right") - 1).astype(np.int32)
        by_row = {"lines": lines, "offsets": rows - first_rows[lines]}
        return StepMetadata(by_row | {"sources": sources, "written_rows": ends - 1, "written_pages": pages})

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._tables = tables

    def advance(self, values: Tensor, states: Tensor, stride: int = 1) -> Tensor:
        """Writes the step's states, and returns every `stride`th of the values before each row, the oldest first.

        `values` is [rows, width], `states` is [page, kept, width], and the result is [kept / stride, rows, width].
        Values before the start of a sequence are 0.
        """
        tables, kept = self._tables, states.shape[1]
        sources, lags = tables["sources"], torch.arange(kept, -1, -1, device=values.device)[:, None]
        initial = states[sources.clamp(min=0)].to(values.dtype).masked_fill_(sources[:, None, None] == ABSENT, 0)
        known = torch.cat([values, initial.flatten(0, 1)])
        in_step = torch.arange(len(values), device=values.device) - lags
        in_state = len(values) + (tables["lines"] + 1) * kept + tables["offsets"] - lags
        places = torch.where(tables["offsets"] >= lags, in_step, in_state)  # in `known`, by lag and row

        # Padding repeats the first write. In a step of nothing else, that puts back what page 0 has.
        is_real = tables["written_pages"] != ABSENT
        rows, pages = (torch.where(is_real, tables[x], tables[x][:1]) for x in ("written_rows", "written_pages"))
        states[pages.clamp(min=0)] = torch.where(is_real[0], known[places[1:, rows].T], states[0])
        return known[places[:-1:stride]]
