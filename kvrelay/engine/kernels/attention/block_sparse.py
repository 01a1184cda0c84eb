"""The GPU backend of Qwen sparse attention: DeepSeek's kernels select the blocks, and the decode kernel reads them."""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.batch import GraphSize, HostBatch, PageLayout, StepMetadata, TableCapacity
from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.mla.backend import require_power_of_two
from kvrelay.engine.kernels.mla.selector import BlockSelector
from kvrelay.engine.kernels.mla.top_k import MAX_TOP_K
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.engine.layers.block_sparse import BlockIndexerShape, BlockSparseBackend
from kvrelay.engine.shared_prefixes import Contexts
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

_MAX_HEADS = 32
_ROW_TABLES = "slot_mapping", "blocks", "block_starts", "block_slots"


class TritonBlockSparse(BlockSparseBackend, TritonAttention):
    """A step in which no context has more than top-k blocks is dense, and has CUDA graphs of its own.

    In any other step every row, also of a prompt, is a context of the decode kernel. Its page table is its selection,
    with a block for a page.
    """

    padding = {"slot_mapping": -1, "block_slots": -1}
    is_movable = False

    def __init__(self, indexer: BlockIndexerShape, shape: AttentionShape, sizes: EngineSizes) -> None:
        super().__init__(indexer, shape, sizes)
        heads, head_dim, size, top_k = indexer
        require_power_of_two("indexer_head_dim", head_dim, 256)
        for name, value, limit in (
            ("indexer_n_heads", heads, _MAX_HEADS),
            ("indexer_budget", top_k * size, MAX_TOP_K * size),
        ):
            if value > limit:
                raise StartupError(f"on a GPU, {name} must be at most {limit}, not {value}")
        layout = shape.page_layout
        by_block = layout._replace(page_size=layout.page_size // size, page_rows=layout.page_rows // size)
        self._selector = BlockSelector(indexer, by_block, sizes)
        self._sparse = DecodeAttention(shape._replace(page_layout=PageLayout(size, size)), sizes)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        by_row = dict.fromkeys(_ROW_TABLES, size.rows)
        dense = [each | by_row for each in super().capacities(size)]
        sparse = self._selector.capacity(size.rows) | by_row
        sparse["selected_splits"] = self._sparse.capacities(size.rows)[0]["splits"]
        return dense if self._is_dense(self.sizes.max_tokens) else [*dense, sparse]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        slots, (_, _, size, top_k) = host_batch.slot_mapping(self.shape.page_layout), self.indexer
        tables = {"slot_mapping": slots} | self._block_tables(host_batch, slots)
        if self._is_dense(int(host_batch.ends.max())):
            dense, eager_data = super().build(host_batch)
            return StepMetadata(dense | tables, eager_data)
        selection = self._selector.build(host_batch)
        (complete, tails), spans = np.divmod(host_batch.positions + 1, size), host_batch.row_spans
        rows, lengths = np.arange(len(slots), dtype=np.int32), np.minimum(complete, top_k) * size + tails
        contexts = Contexts(rows, spans, np.zeros_like(rows), lengths, rows * (top_k + 1))
        tables["selected_splits"] = self._sparse.split_table(contexts)
        return selection._replace(tables=tables | selection.tables)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._bind_blocks(tables)
        self.needs_selection = "selections" in tables
        if self.needs_selection:
            self.slot_mapping, self._tables = tables["slot_mapping"], tables
            self._selector.bind(tables, pages, eager_data)
        else:
            super().bind(tables, pages, eager_data)

    def store(self, keys: Tensor, cache: Tensor, slots: Tensor) -> None:
        _store_rows_kernel[(len(keys),)](keys, cache, slots, **row_launch_options(keys))

    def select(self, queries: Tensor, block_keys: Tensor) -> None:
        (rows, heads, _), top_k, selections = queries.shape, self.indexer.top_k, self._tables["selections"]
        chosen = self._selector.select(queries, queries.new_ones(rows, heads), block_keys)
        after_chosen = selections.view(rows, -1)[:, :1].clamp(max=top_k).long()  # comes the incomplete block
        self._chosen = functional.pad(chosen, (0, 1)).scatter_(1, after_chosen, self.blocks[:, None])

    def attend(self, qkv: Tensor, cache: Tensor, scales: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
        if not self.needs_selection:
            return super().attend(qkv, cache, scales, sinks)
        out = qkv.new_empty(len(qkv), self.shape.heads, self.shape.head_dim)
        self._sparse(qkv, cache, out, {"splits": self._tables["selected_splits"]}, self._chosen, scales, sinks)
        return out


@triton.jit
def _store_rows_kernel(
    keys: tl.tensor, cache: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    pdl_barrier(PDL)
    mask = (columns < WIDTH) & (slot >= 0)
    tl.store(cache + slot * WIDTH + columns, tl.load(keys + row * WIDTH + columns, mask), mask)
