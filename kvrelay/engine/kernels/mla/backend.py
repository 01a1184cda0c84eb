"""The GPU MLA backend, which divides a step between MLA decode and MLA prefill, and its kernel that stores latents."""

from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import GraphSize, HostBatch, StepMetadata, TableCapacity
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.elementwise import FP8_MAX
from kvrelay.engine.kernels.mla.decode import MLADecode
from kvrelay.engine.kernels.mla.prefill import (
    TILE_COLUMNS,
    ContextChunk,
    choose_tiling,
    mla_prefill,
    plan_context_chunks,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.mla import MLABackend, MLAShape
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import FP8
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

_STORE_HEADS = 16  # query heads per program


MIN_EXPANDED_SPAN = 64  # tokens; a shorter span does not repay the expansion of its context
MIN_EXPANDED_SCORES = 2**22  # over all such spans; fewer do not repay running without a CUDA graph
_MIN_CHUNK_TOKENS = 4096


class TritonMLA(MLABackend):
    """MLA on a GPU. Long spans run in the expanded form (prefill), and all other rows in the absorbed form (decode).

    The expanded form takes a third of the arithmetic for each score, but first a GEMM over the whole context.
    """

    padding = {"slot_mapping": -1, "rows": -1}

    def __init__(self, shape: MLAShape, cos_sin_cache: Tensor, sizes: EngineSizes) -> None:
        super().__init__(shape, cos_sin_cache)
        for name, size, limit in (
            ("kv_lora_rank", shape.kv_lora_rank, 512),
            ("qk_nope_head_dim", shape.nope_dim, 128),
            ("qk_rope_head_dim", shape.rope_dim, 64),
            ("v_head_dim", shape.v_dim, 128),
        ):
            if size.bit_count() != 1 or not 16 <= size <= limit:
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to {limit}, not {size}")
        is_hopper, dtype = compute_capability_major(sizes.device) == HOPPER, sizes.precision.dtype
        self._tiling = choose_tiling(is_hopper, dtype)
        self._decode = MLADecode(shape, is_hopper, dtype, sizes.device)
        self._sizes, self._chunk_tokens = sizes, max(_MIN_CHUNK_TOKENS, sizes.step_tokens)

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        return [{"slot_mapping": size.rows} | self._decode.capacity(size.rows)]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        is_expanded = self._spans_to_expand(host_batch)
        tables = self._decode.tables(host_batch, np.flatnonzero(~is_expanded[host_batch.row_spans]))
        tables["slot_mapping"] = host_batch.slot_mapping(self.shape.page_layout)
        if not is_expanded.any():
            return StepMetadata(tables)
        spans = np.flatnonzero(is_expanded)
        tables["context"], tables["tiles"], chunks = plan_context_chunks(
            host_batch, spans, self.shape.page_layout, self._chunk_tokens, self._tiling.queries
        )
        return StepMetadata(tables, chunks)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._tables, self._pages = tables, pages
        self._chunks = [
            ContextChunk(tables["context"][context], tables["tiles"].view(-1, TILE_COLUMNS.value)[tiles])
            for context, tiles in eager_data or ()
        ]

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
        return torch.unflatten(queries[0], 1, (self.shape.heads, -1))

    def attend(self, queries: Tensor, kv_b_weight: Tensor, cache: Tensor, scales: Tensor | None = None) -> Tensor:
        out = queries.new_empty(len(queries), self.shape.heads, self.shape.v_dim)
        if len(self._tables["rows"]):
            self._decode(queries, kv_b_weight, cache, out, self._tables, self._pages, scales)
        if self._chunks:
            mla_prefill(self.shape, queries, kv_b_weight, cache, out, self._chunks, self._tiling, scales)
        return out

    def warm_up(self, max_rows: int) -> None:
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
        mla_prefill(shape, queries, kv_b_weight, cache, out, [padding], self._tiling, scales)

    def _spans_to_expand(self, batch: HostBatch) -> NDArray[np.bool_]:
        is_long = batch.counts >= MIN_EXPANDED_SPAN
        scores = self.shape.heads * batch.positions[is_long[batch.row_spans]].sum(dtype=np.int64)
        return is_long if scores >= MIN_EXPANDED_SCORES else np.zeros_like(is_long)


def store_latents(
    shape: MLAShape,
    queries: Tensor,
    latents: Tensor,
    norm: RMSNorm,
    cos_sin_cache: Tensor,
    positions: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    scales: Tensor | None,
) -> None:
    """`MLABackend.store` in one launch. The summed and rotated queries are left in their first split."""
    _store_latents_kernel[(len(slot_mapping), 1 + triton.cdiv(shape.heads, _STORE_HEADS))](
        queries,
        latents,
        norm.weight,
        cos_sin_cache,
        positions,
        cache,
        slot_mapping,
        scales,
        QUERY_SPLITS=len(queries),
        QUERY_STRIDE=queries.stride(1),
        LATENT_SPLITS=len(latents),
        LATENT_STRIDE=latents.stride(1),
        EPS=norm.eps,
        HEADS=shape.heads,
        LATENT_DIM=shape.kv_lora_rank,
        NOPE_DIM=shape.nope_dim,
        ROPE_DIM=shape.rope_dim,
        INTERLEAVED=shape.interleaved,
        BLOCK=_STORE_HEADS,
        **pdl_options(cache.device),
    )


@triton.jit
def _store_latents_kernel(
    queries: tl.tensor,
    latents: tl.tensor,
    weight: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    slot_mapping: tl.tensor,
    scales: tl.tensor,
    QUERY_SPLITS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    LATENT_SPLITS: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's first program takes its latent, and each of the others takes BLOCK heads of its query."""
    row, latent_dims, rope_dims = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, LATENT_DIM),
        tl.arange(0, ROPE_DIM)[None, :],
    )
    cos_sin = cos_sin_cache + tl.load(positions + row) * ROPE_DIM + tl.arange(0, ROPE_DIM // 2)[None, :]
    cos, sin = tl.load(cos_sin), tl.load(cos_sin + ROPE_DIM // 2)
    slot, gain = tl.load(slot_mapping + row).to(tl.int64), tl.load(weight + latent_dims)
    if scales is not None:
        key_scale, latent_scale = tl.load(scales), tl.load(scales + 1)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if tl.program_id(1) == 0:
        latents += row * LATENT_STRIDE
        latent = _sum_splits(latents + latent_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        key = _sum_splits(latents + LATENT_DIM + rope_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + EPS) * gain
        key = _apply_rope(key, cos, sin, INTERLEAVED)
        if scales is not None:
            latent, key = latent * (1 / latent_scale), key * (1 / key_scale)
        if cache.dtype.element_ty == tl.float8e4nv:
            latent, key = tl.clamp(latent, -FP8_MAX, FP8_MAX), tl.clamp(key, -FP8_MAX, FP8_MAX)
        cache += slot * (LATENT_DIM + ROPE_DIM)
        tl.store(cache + latent_dims, latent, slot >= 0)
        tl.store(cache + LATENT_DIM + rope_dims, key, slot >= 0)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        at, real = queries + row * QUERY_STRIDE + heads * (NOPE_DIM + ROPE_DIM), heads < HEADS
        query = _sum_splits(at + NOPE_DIM + rope_dims, real, QUERY_SPLITS, QUERY_STRIDE)
        if QUERY_SPLITS > 1 or scales is not None:
            nope = at + tl.arange(0, NOPE_DIM)[None, :]
            nope_query = _sum_splits(nope, real, QUERY_SPLITS, QUERY_STRIDE)
            if scales is not None:
                query, nope_query = query * key_scale, nope_query * latent_scale
            tl.store(nope, nope_query, real)
        tl.store(at + NOPE_DIM + rope_dims, _apply_rope(query, cos, sin, INTERLEAVED), real)


@triton.jit
def _sum_splits(at: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(at + split * tl.num_programs(0) * STRIDE, mask, 0.0)
    return total


@triton.jit
def _apply_rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    HEADS: tl.constexpr = x.shape[0]
    HALF: tl.constexpr = x.shape[1] // 2
    if INTERLEAVED:
        first, second = tl.split(tl.reshape(x, [HEADS, HALF, 2]))
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, [HEADS, 2, HALF]), (0, 2, 1)))
    pairs = tl.join(first * cos - second * sin, second * cos + first * sin)
    if not INTERLEAVED:
        pairs = tl.permute(pairs, (0, 2, 1))
    return tl.reshape(pairs, [HEADS, 2 * HALF])
