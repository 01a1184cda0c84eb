"""The selection of each row's best blocks of tokens by an indexer: its buffers, its tables and its two kernels."""

import numpy as np
import torch
import triton
from torch import Tensor

from kvrelay.checkpoint.families.deepseek_sparse import SCORES_PER_STEP_TOKEN
from kvrelay.engine.batch import HostBatch, PageLayout, StepMetadata, TableCapacity
from kvrelay.engine.kernels.mla import index_scores as scoring
from kvrelay.engine.kernels.mla.decode import PageTables
from kvrelay.engine.kernels.mla.top_k import ALIGNMENT, ROW_COLUMNS, select_top_k
from kvrelay.engine.layers.block_sparse import BlockIndexerShape
from kvrelay.engine.sizing import EngineSizes


class BlockSelector:
    """A context has an index key for each complete block. `layout` is that of the keys, with a block for a token."""

    def __init__(self, indexer: BlockIndexerShape, layout: PageLayout, sizes: EngineSizes) -> None:
        heads, head_dim, size, _ = self._indexer = indexer
        self._layout = layout
        self._tile_rows = scoring.prefill_tile_rows(heads, sizes.precision.dtype.itemsize * max(1, head_dim // 128))
        longest = triton.cdiv(sizes.max_tokens, size * ALIGNMENT.value) * ALIGNMENT.value
        self._capacity = sizes.step_tokens * min(longest, SCORES_PER_STEP_TOKEN)
        buffers = torch.empty(2, self._capacity + self._tile_rows * longest, dtype=torch.int32, device=sizes.device)
        self._scores, self._spare = buffers

    def capacity(self, rows: int) -> TableCapacity:
        splits = (rows + scoring.PROGRAMS) * scoring.SPLIT_COLUMNS.value
        return {"selections": rows * ROW_COLUMNS.value, "score_splits": splits}

    def build(self, batch: HostBatch) -> StepMetadata:
        """For a step in which a context has more than top-k blocks. It is eager if it needs several passes."""
        _, _, size, top_k = self._indexer
        plan = scoring.plan_scores(batch, top_k, self._tile_rows, self._capacity, size)
        selections = np.stack(
            [(batch.positions + 1) // size, batch.page_offsets[batch.row_spans], plan.offsets], axis=1
        )
        tables = {"selections": selections, "score_splits": plan.splits}
        return StepMetadata(tables, plan.passes if len(plan.passes) > 1 else None)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, passes: list[scoring.ScorePass] | None) -> None:
        self._selections, self._contexts, self._passes = tables["selections"], PageTables(pages, self._layout), passes
        self._splits = tables["score_splits"].view(-1, scoring.SPLIT_COLUMNS.value)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """The slots of the selected keys, as [rows, top_k]. A row with fewer blocks has those first."""
        contexts, slots = self._contexts, self._selections.new_empty(len(queries), self._indexer.top_k)
        for each in self._passes or [scoring.ScorePass(range(len(queries)), slice(None))]:
            scoring.index_scores(
                queries, weights, keys, contexts, self._splits[each.splits], self._scores, self._tile_rows
            )
            select_top_k(self._scores, self._spare, self._selections, each.rows, contexts, slots, None)
        return slots
