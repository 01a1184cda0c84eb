"""The GPU MLA backend, which divides a step between MLA decode and MLA prefill."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import GraphSize, HostBatch, Ints, Patch, StepMetadata, TableCapacity
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.group_tensor import GroupTensor
from kvrelay.engine.kernels.elementwise import quantize
from kvrelay.engine.kernels.mla.decode import MLADecode, PageTables
from kvrelay.engine.kernels.mla.prefill import (
    TILE_COLUMNS,
    ContextChunk,
    TokenMask,
    choose_tiling,
    mla_prefill,
    plan_context_chunks,
)
from kvrelay.engine.kernels.mla.queries_hopper import project_queries, suits_query_kernel
from kvrelay.engine.kernels.mla.store import store_latents
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.mla import FusedAttend, MLABackend, MLAShape
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import FP8, Matrix
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

MIN_EXPANDED_SPAN = 64  # tokens; a shorter span does not repay the expansion of its context
MIN_EXPANDED_SCORES = 2**22  # over all such spans; fewer do not repay running without a CUDA graph
_MIN_CHUNK_TOKENS = 4096
_NOPE_DIMS = 16, 32, 48, 64, 96, 128, 192  # the prefill kernel takes a power of two, or the sum of two


class TritonMLA(MLABackend):
    """MLA on a GPU. Long spans run in the expanded form (prefill), and all other rows in the absorbed form (decode).

    The expanded form takes a third of the arithmetic for each score, but first a GEMM over the whole context.
    """

    padding = {"slot_mapping": -1, "rows": -1, "absorbed_index": -1}
    shares_prefixes = is_movable = True

    def __init__(self, shape: MLAShape, cos_sin_cache: Tensor, sizes: EngineSizes) -> None:
        super().__init__(shape, cos_sin_cache)
        require_power_of_two("kv_lora_rank", shape.kv_lora_rank, 512)
        require_power_of_two("qk_rope_head_dim", shape.rope_dim, 64)
        require_power_of_two("v_head_dim", shape.v_dim, 256)
        if shape.nope_dim not in _NOPE_DIMS:
            raise StartupError(f"on a GPU, qk_nope_head_dim must be one of {_NOPE_DIMS}, not {shape.nope_dim}")
        is_hopper, dtype = compute_capability_major(sizes.device) == HOPPER, sizes.precision.dtype
        self._tiling = choose_tiling(shape, is_hopper, dtype)
        self._decode = MLADecode(shape, is_hopper, sizes, self.shares_prefixes)
        self._sizes, self._chunk_tokens = sizes, max(_MIN_CHUNK_TOKENS, sizes.step_tokens)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [
            {"slot_mapping": size.rows, "absorbed_index": size.rows} | each
            for each in self._decode.capacities(size.rows, size.spans, only_decodes=not size.tiles)
        ]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        is_expanded = self._spans_to_expand(host_batch)
        rows = np.flatnonzero(~is_expanded[host_batch.row_spans])
        tables = self._decode.tables(host_batch, rows, *self._absorbed_contexts(host_batch))
        tables["slot_mapping"] = host_batch.slot_mapping(self.shape.page_layout)
        tables["absorbed_index"] = np.full(len(host_batch.positions), -1, np.int32)  # the inverse of "rows"
        tables["absorbed_index"][tables["rows"]] = np.arange(len(rows))
        if not is_expanded.any():
            return StepMetadata(tables)
        spans = np.flatnonzero(is_expanded)
        tables["context"], tables["tiles"], chunks = plan_context_chunks(
            host_batch, spans, self.shape.page_layout, self._chunk_tokens, self._tiling.queries
        )
        return StepMetadata(tables, chunks)

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        ends = self._decode.patches(host_batch, tables, self._absorbed_lengths(host_batch.moved(host_batch.ends)))
        return {"slot_mapping": host_batch.slot_patch(self.shape.page_layout)} | ends

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._tables, self._contexts = tables, PageTables(pages, self.shape.page_layout)
        self._mask: TokenMask | None = None
        self._chunks = [
            ContextChunk(tables["context"][context], tables["tiles"].view(-1, TILE_COLUMNS.value)[tiles])
            for context, tiles in eager_data or ()
        ]

    def bind_slots(self, slot_mapping: Tensor) -> None:
        self._tables = {"slot_mapping": slot_mapping}

    def store(
        self,
        queries: Tensor,
        latents: Tensor,
        norm: RMSNorm,
        positions: Tensor,
        cache: Tensor,
        scales: Tensor | None = None,
    ) -> Tensor:
        store_latents(
            self.shape,
            queries,
            latents,
            norm,
            self.cos_sin_cache,
            positions,
            cache,
            self._tables["slot_mapping"],
            scales,
        )
        return torch.unflatten(queries[0], 1, (-1, self.shape.nope_dim + self.shape.rope_dim))

    def attend(
        self,
        queries: Tensor,
        kv_b_weight: Tensor,
        cache: Tensor,
        scales: Tensor | None = None,
        absorbed: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(len(queries), self.shape.heads, self.shape.v_dim)
        if len(self._tables["rows"]):
            self._decode(queries, kv_b_weight, cache, out, self._tables, self._contexts, scales, absorbed)
        if self._chunks:
            mla_prefill(self.shape, queries, kv_b_weight, cache, out, self._chunks, self._tiling, scales, self._mask)
        return out

    def fused_attend(self, query_projection: Projection, rows: int) -> FusedAttend | None:
        weight = query_projection.weight
        if isinstance(weight, GroupTensor) and suits_query_kernel(self.shape, weight, rows):
            return partial(self._project_and_attend, weight)
        return None

    def _project_and_attend(
        self,
        weight: GroupTensor,
        x: Matrix,
        positions: Tensor,
        kv_b_weight: Tensor,
        cache: Tensor,
        scales: Tensor | None,
    ) -> Tensor:
        index, count = self._tables["absorbed_index"], len(self._tables["rows"])
        queries, absorbed = project_queries(
            self.shape, quantize(x), weight, kv_b_weight, self.cos_sin_cache, positions, index, count, scales
        )
        return self.attend(queries, kv_b_weight, cache, scales, absorbed)

    def warm_up(self, max_rows: int) -> None:
        self._decode.warm_up(self._sizes.precision)
        self._warm_up_prefill(mask=None)

    def _warm_up_prefill(self, mask: TokenMask | None) -> None:
        """Compiles the prefill kernel, which a step of padding never reaches."""
        shape, sizes = self.shape, self._sizes
        zeros = partial(torch.zeros, dtype=sizes.precision.dtype, device=sizes.device)
        queries, out = zeros(1, shape.heads, shape.nope_dim + shape.rope_dim), zeros(1, shape.heads, shape.v_dim)
        kv_b_weight = zeros(shape.heads, shape.nope_dim + shape.v_dim, shape.kv_lora_rank)
        cache = zeros(1, shape.kv_lora_rank + shape.rope_dim)
        padding = ContextChunk(
            zeros(self._chunk_tokens, dtype=torch.int32), zeros(1, TILE_COLUMNS.value, dtype=torch.int32)
        )
        scales = zeros(2, 1, dtype=torch.float32) if sizes.precision.kv_dtype == FP8 else None
        mla_prefill(shape, queries, kv_b_weight, cache, out, [padding], self._tiling, scales, mask)

    def _absorbed_contexts(self, batch: HostBatch) -> tuple[Ints, Ints]:
        """For each row, how many tokens it attends to, and where their page table begins."""
        return batch.positions + 1, batch.page_offsets[batch.row_spans]

    def _absorbed_lengths(self, context_lengths: Ints) -> Ints:
        """How many tokens of such contexts are attended to."""
        return context_lengths

    def _spans_to_expand(self, batch: HostBatch) -> NDArray[np.bool_]:
        is_long = batch.counts >= MIN_EXPANDED_SPAN
        scores = self.shape.heads * batch.positions[is_long[batch.row_spans]].sum(dtype=np.int64)
        return is_long if scores >= MIN_EXPANDED_SCORES else np.zeros_like(is_long)


def require_power_of_two(name: str, size: int, limit: int) -> None:
    if size.bit_count() != 1 or not 16 <= size <= limit:
        raise StartupError(f"on a GPU, {name} must be a power of two from 16 to {limit}, not {size}")
