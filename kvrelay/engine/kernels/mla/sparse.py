"""The GPU backend of DeepSeek sparse attention: the indexer's kernels, and then those of dense MLA."""

from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.checkpoint.families.deepseek_sparse import SCORES_PER_STEP_TOKEN
from kvrelay.engine.batch import GraphSize, HostBatch, Ints, PageLayout, Patch, StepMetadata, TableCapacity
from kvrelay.engine.kernels.mla import index_scores as scoring
from kvrelay.engine.kernels.mla.backend import TritonMLA, require_power_of_two
from kvrelay.engine.kernels.mla.decode import PageTables
from kvrelay.engine.kernels.mla.prefill import TokenMask
from kvrelay.engine.kernels.mla.store import rotate_index_queries, store_index_keys
from kvrelay.engine.kernels.mla.top_k import ALIGNMENT, MAX_TOP_K, ROW_COLUMNS, select_top_k
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.layers.sparse_mla import IndexerShape, LayerNorm, SparseMLABackend
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

_MAX_HEADS = 128
_MASKED_CONTEXTS = 8  # times top-k; by an estimate, masking costs as much as gathering at 7 to 14, by the rank's heads
_SLOTS = PageLayout(1, 1)  # a list of cache slots is a page table with pages of one token


class _EagerStep(NamedTuple):
    """What a step needs beyond its tables. The defaults are those of a CUDA graph."""

    chunks: Any = None  # of dense MLA
    passes: list[scoring.ScorePass] | None = None  # if there are several
    tile_rows: int = 1
    needs_mask: bool = False


class TritonSparseMLA(TritonMLA, SparseMLABackend):
    """Sparse MLA on a GPU. A step in which no context is longer than top-k is dense, and has CUDA graphs of its own.

    In any other step the absorbed form reads only each row's selected latents. The expanded form masks the other
    tokens. It reads each key once for many rows, so it serves the long spans of contexts up to a few times top-k.
    """

    shares_prefixes = False  # each row selects its own tokens

    def __init__(self, shape: MLAShape, cos_sin_cache: Tensor, indexer: IndexerShape, sizes: EngineSizes) -> None:
        super().__init__(shape, cos_sin_cache, sizes)
        require_power_of_two("index_head_dim", indexer.head_dim, 128)
        for name, size, limit in ("index_n_heads", indexer.heads, _MAX_HEADS), ("index_topk", indexer.top_k, MAX_TOP_K):
            if size > limit:
                raise StartupError(f"on a GPU, {name} must be at most {limit}, not {size}")
        self.indexer, self._max_masked = indexer, _MASKED_CONTEXTS * indexer.top_k
        self._prefill_tile_rows = scoring.prefill_tile_rows(indexer.heads, sizes.precision.dtype.itemsize)
        self._mask_words = -(-self._max_masked // 64) + 2
        longest = -(-sizes.max_tokens // ALIGNMENT.value) * ALIGNMENT.value
        self._capacity = sizes.step_tokens * min(longest, SCORES_PER_STEP_TOKEN)
        size = self._capacity + self._prefill_tile_rows * longest
        self._scores, self._spare = torch.empty(2, size, dtype=torch.int32, device=sizes.device)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        """The dense graph comes first, and fits every dense step that the sparse one does."""
        [dense] = super().capacities(size)
        splits = (size.rows + scoring.PROGRAMS) * scoring.SPLIT_COLUMNS.value
        sparse = dense | {"selections": size.rows * ROW_COLUMNS.value, "score_splits": splits}
        return [dense, sparse] if self._sizes.max_tokens > self.indexer.top_k else [dense]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        tables, chunks = super().build(host_batch)
        if self._is_dense(host_batch):
            return StepMetadata(tables, chunks and _EagerStep(chunks))
        tile_rows = self._prefill_tile_rows if super()._spans_to_expand(host_batch).any() else 1
        plan = scoring.plan_scores(_moved_furthest(host_batch), self.indexer.top_k, tile_rows, self._capacity)
        tables["selections"] = np.stack([*super()._absorbed_contexts(host_batch), plan.offsets], axis=1)
        tables["score_splits"] = plan.splits
        needs_mask = bool((host_batch.ends[self._spans_to_expand(host_batch)] > self.indexer.top_k).any())
        step = _EagerStep(chunks, plan.passes if len(plan.passes) > 1 else None, tile_rows, needs_mask)
        return StepMetadata(tables, None if step == _EagerStep() else step)

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        """The scores are for the longest that a context can get, and the selection reads as many as it has."""
        patches = super().patches(host_batch, tables)
        if "selections" in tables:
            lengths = host_batch.row_patch(host_batch.moved(host_batch.ends))
            patches["selections"] = lengths._replace(entries=lengths.entries * ROW_COLUMNS.value)
        return patches

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._step: _EagerStep = eager_data or _EagerStep()
        super().bind(tables, pages, self._step.chunks)
        self._whole_contexts, self.needs_selection = self._contexts, "selections" in tables

    def store_index_keys(self, keys: Tensor, norm: LayerNorm, positions: Tensor, cache: Tensor) -> None:
        store_index_keys(self.indexer, keys, norm, self.cos_sin_cache, positions, cache, self._tables["slot_mapping"])

    def select(self, queries: Tensor, weights: Tensor, positions: Tensor, cache: Tensor) -> None:
        step, contexts, rows = self._step, self._whole_contexts, len(queries)
        slots = positions.new_empty(rows, self.indexer.top_k)
        bits = positions.new_zeros(rows, self._mask_words, dtype=torch.int64) if step.needs_mask else None
        splits = self._tables["score_splits"].view(-1, scoring.SPLIT_COLUMNS.value)
        rotate_index_queries(self.indexer, queries, self.cos_sin_cache, positions)
        for each in step.passes or [scoring.ScorePass(range(rows), slice(None))]:
            scoring.index_scores(queries, weights, cache, contexts, splits[each.splits], self._scores, step.tile_rows)
            select_top_k(self._scores, self._spare, self._tables["selections"], each.rows, contexts, slots, bits)
        self._contexts, self._mask = PageTables(slots, _SLOTS), None if bits is None else TokenMask(bits, positions)

    def warm_up(self, max_rows: int) -> None:
        """Also compiles the forms of the kernels that only long spans use."""
        super().warm_up(max_rows)
        if self._sizes.max_tokens <= self.indexer.top_k:
            return
        shape, indexer, precision = self.shape, self.indexer, self._sizes.precision
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._sizes.device)
        tables = {"selections": zeros(ROW_COLUMNS.value), "score_splits": zeros(scoring.SPLIT_COLUMNS.value)}
        self.bind(tables, zeros(1), _EagerStep(tile_rows=self._prefill_tile_rows, needs_mask=True))
        queries = zeros(1, indexer.heads, indexer.head_dim, dtype=precision.dtype)
        cache = zeros(1, shape.kv_lora_rank + shape.rope_dim + indexer.head_dim, dtype=precision.kv_dtype)
        self.select(queries, queries.new_zeros(1, indexer.heads), zeros(1), cache[:, -indexer.head_dim :])
        self._warm_up_prefill(self._mask)

    def _is_dense(self, batch: HostBatch) -> bool:
        return bool(_moved_furthest(batch).ends.max() <= self.indexer.top_k)

    def _absorbed_contexts(self, batch: HostBatch) -> tuple[Ints, Ints]:
        if self._is_dense(batch):
            return super()._absorbed_contexts(batch)
        offsets = np.arange(len(batch.positions), dtype=np.int32) * self.indexer.top_k
        return self._absorbed_lengths(batch.positions + 1), offsets

    def _absorbed_lengths(self, context_lengths: Ints) -> Ints:
        return np.minimum(context_lengths, self.indexer.top_k)

    def _spans_to_expand(self, batch: HostBatch) -> NDArray[np.bool_]:
        return np.where(batch.ends <= self._max_masked, super()._spans_to_expand(batch), False)


def _moved_furthest(batch: HostBatch) -> HostBatch:
    """The step's ends and positions if the one before it accepts all its draft tokens."""
    if batch.moves is None:
        return batch
    moved, most = copy(batch), batch.moves[:, -1]
    moved.ends, moved.positions = batch.ends + most, batch.positions + most[batch.row_spans]
    return moved
