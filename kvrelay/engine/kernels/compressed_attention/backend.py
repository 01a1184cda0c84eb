"""The GPU backend of DeepSeek-V4's attention."""

from typing import Any

import numpy as np
from torch import Tensor

from kvrelay.engine.batch import GraphSize, HostBatch, StepMetadata, TableCapacity
from kvrelay.engine.kernels.compressed_attention import store as kernels
from kvrelay.engine.kernels.compressed_attention.attend import attend
from kvrelay.engine.kernels.mla.backend import require_power_of_two
from kvrelay.engine.kernels.mla.selector import BlockSelector
from kvrelay.engine.kernels.mla.top_k import MAX_TOP_K
from kvrelay.engine.layers.block_sparse import BlockIndexerShape
from kvrelay.engine.layers.compressed_attention import CompressedAttentionBackend, CompressedAttentionShape, Compressor
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

_MAX_INDEX_HEADS = 128


class TritonCompressedAttention(CompressedAttentionBackend):
    """A step in which no context has more than top-k entries runs no indexer, and has CUDA graphs of its own."""

    def __init__(self, shape: CompressedAttentionShape, cos_sin_cache: Tensor, sizes: EngineSizes) -> None:
        super().__init__(shape, cos_sin_cache)
        require_power_of_two("head_dim", shape.head_dim, 512)
        self._layouts, self._may_select = [shape.window_layout] * 3, self._selects(sizes.max_tokens)
        if not (cache := shape.compressed):
            return
        self._layouts[1:] = cache.entry_layout, cache.pending_layout
        if cache.compression.is_sparse:
            require_power_of_two("index_head_dim", cache.index_head_dim, 128)
        if self._may_select:
            limits = ("index_n_heads", cache.index_heads, _MAX_INDEX_HEADS), ("index_topk", cache.top_k, MAX_TOP_K)
            for name, size, limit in limits:
                if size > limit:
                    raise StartupError(f"on a GPU, {name} must be at most {limit}, not {size}")
            indexer = BlockIndexerShape(cache.index_heads, cache.index_head_dim, cache.compression.ratio, cache.top_k)
            layout = cache.entry_layout._replace(page_size=sizes.page_size // indexer.block_size)
            self._selector = BlockSelector(indexer, layout, sizes)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        dense = {"contexts": size.rows * kernels.CONTEXT_COLUMNS.value}
        return [dense, dense | self._selector.capacity(size.rows)] if self._may_select else [dense]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        offsets = (host_batch.page_table_offsets(layout)[host_batch.row_spans] for layout in self._layouts)
        tables = {"contexts": np.stack([host_batch.positions + 1, *offsets], axis=1)}
        if not self._selects(int(host_batch.ends.max())):
            return StepMetadata(tables)
        selection = self._selector.build(host_batch)
        return selection._replace(tables=tables | selection.tables)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._contexts = kernels.RowContexts(tables["contexts"], pages, self.cos_sin_cache)
        self._selected: Tensor | None = None
        self.needs_selection = "selections" in tables
        if self.needs_selection:
            self._selector.bind(tables, pages, eager_data)

    def rotate(self, heads: Tensor, eps: float | None = None) -> None:
        kernels.rotate(heads, eps, self._contexts)

    def store(self, partials: Tensor, norm: RMSNorm, window: Tensor) -> None:
        kernels.store_window(partials, norm, window, self.shape.window_layout, self._contexts)

    def store_pending(self, projected: Tensor, pending: Tensor) -> None:
        assert self.shape.compressed
        kernels.store_pending(projected, pending, self.shape.compressed.pending_layout, self._contexts)

    def compress(self, compressor: Compressor, pending: Tensor, entries: Tensor) -> None:
        assert self.shape.compressed
        kernels.compress(compressor, pending, entries, self.shape.compressed, self._contexts)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor) -> None:
        self._selected = self._selector.select(queries, weights, keys)

    def attend(self, queries: Tensor, window: Tensor, entries: Tensor | None, sinks: Tensor) -> Tensor:
        return attend(self.shape, queries, window, entries, self._selected, sinks, self._contexts)
