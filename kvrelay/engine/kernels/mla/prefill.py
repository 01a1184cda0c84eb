"""The MLA prefill kernel: attention in the expanded form, for long spans.

Contexts are expanded to keys and values in chunks of bounded size, and the softmax is carried from chunk to chunk.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from kvrelay.engine.batch import HostBatch, Ints, PageLayout, expand_counts
from kvrelay.engine.layers.mla import MLAShape

TILE_COLUMNS = tl.constexpr(8)
_NO_SCORE = tl.constexpr(-1e30)  # below any score, but finite, as a mask may hide whole blocks of keys


class MLATiling(NamedTuple):
    queries: int  # per program
    keys: int  # per iteration
    warps: int
    stages: int = 3


def choose_tiling(shape: MLAShape, is_hopper: bool, dtype: torch.dtype) -> MLATiling:
    """GPUs other than Hopper may have only 99 KiB of shared memory."""
    if max(shape.nope_dim, shape.v_dim) > 128:  # GLM's heads
        if dtype == torch.float32:
            return MLATiling(16, 16, 4, stages=2)
        return MLATiling(128, 64, 8, stages=2) if is_hopper else MLATiling(64, 16, 4)
    if dtype == torch.float32:
        return MLATiling(128, 16, 16) if is_hopper else MLATiling(32, 16, 4)
    return MLATiling(128, 64, 8) if is_hopper else MLATiling(128, 32, 8)


class ContextChunk(NamedTuple):
    context: Tensor  # cache slots
    tiles: Tensor


class TokenMask(NamedTuple):
    """The tokens that each row attends to, in sparse attention."""

    bits: Tensor  # [rows, words] of int64, with a bit for each position of the row's sequence, and two spare words
    positions: Tensor  # [rows]


def plan_context_chunks(
    batch: HostBatch, spans: NDArray[np.intp], page_layout: PageLayout, chunk_tokens: int, tile_rows: int
) -> tuple[Ints, Ints, list[tuple[slice, slice]]]:
    """Returns the cache slots of these spans' contexts, concatenated; the tile table; and each chunk's slice of both.

    A tile is (first query row, queries, the first query's own key, first key, end of the keys, whether an earlier chunk
    had keys for it, whether a later one has, chunk). Key indices are relative to the chunk.
    """
    ends, counts = batch.ends[spans], batch.counts[spans]
    owner, positions = expand_counts(ends)
    context = batch.cache_slots(page_layout, spans[owner].astype(np.int32), positions)

    owner, index = expand_counts(-(-counts // tile_rows))
    rows = batch.first_rows[spans][owner] + index * tile_rows
    queries, begin = np.minimum(tile_rows, counts[owner] - index * tile_rows), (np.cumsum(ends) - ends)[owner]
    own = begin + batch.positions[rows]
    tile, later = expand_counts((own + queries - 1) // chunk_tokens - begin // chunk_tokens + 1)
    chunk = begin[tile] // chunk_tokens + later
    own, begin = own[tile] - chunk * chunk_tokens, np.maximum(0, begin[tile] - chunk * chunk_tokens)
    end = own + queries[tile]
    columns = rows[tile], queries[tile], own, begin, np.minimum(end, chunk_tokens), later > 0, end > chunk_tokens, chunk
    tiles = np.stack(columns, axis=1, dtype=np.int32)[np.lexsort((begin - end, chunk))]  # long ones first in each
    edges = np.searchsorted(tiles[:, -1], np.arange(chunk.max() + 2))
    slices = [
        (slice(n * chunk_tokens, (n + 1) * chunk_tokens), slice(*edges[n : n + 2])) for n in range(len(edges) - 1)
    ]
    return context, tiles, slices


def mla_prefill(
    shape: MLAShape,
    queries: Tensor,
    kv_b_weight: Tensor,
    cache: Tensor,
    out: Tensor,
    chunks: list[ContextChunk],
    tiling: MLATiling,
    scales: Tensor | None,
    mask: TokenMask | None,
) -> None:
    """Writes the tiles' rows of `out`. A tile of all zeros is padding."""
    partial = torch.empty_like(out, dtype=torch.float32)  # carried from one chunk to the next
    lse = partial.new_empty(out.shape[:2])
    nope_width = 1 << shape.nope_dim.bit_length() - 1
    for context, tiles in chunks:
        # Gathered as integers, because torch cannot gather every dtype that the cache may have.
        latents = cache.view(torch.int64).index_select(0, context).view(cache.dtype).to(out.dtype)
        _mla_prefill_kernel[(shape.heads, len(tiles))](
            queries,
            queries.stride(0),
            linear(latents[:, : shape.kv_lora_rank], kv_b_weight.flatten(0, 1)),
            latents,
            out,
            tiles,
            partial,
            lse,
            scales,
            *(mask or (None, None)),
            MASK_WORDS=mask.bits.stride(0) if mask else 0,
            SCALE=shape.scale * math.log2(math.e),
            HEADS=shape.heads,
            LATENT_DIM=shape.kv_lora_rank,
            NOPE_DIM=shape.nope_dim,
            NOPE_WIDTH=nope_width,
            ROPE_DIM=shape.rope_dim,
            V_DIM=shape.v_dim,
            TILE=tiling.queries,
            BLOCK=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


@triton.jit
def _mla_prefill_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    expanded: tl.tensor,  # [keys, HEADS, NOPE_DIM + V_DIM]
    latents: tl.tensor,  # [keys, LATENT_DIM + ROPE_DIM]
    out: tl.tensor,
    tiles: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    positions: tl.tensor,
    MASK_WORDS: tl.constexpr,
    SCALE: tl.constexpr,  # includes log2(e), for `exp2`
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_WIDTH: tl.constexpr,  # the largest power of two in NOPE_DIM; any rest has a matmul of its own
    ROPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, entry = tl.program_id(0), tiles + tl.program_id(1) * TILE_COLUMNS
    first_row, count, own = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    begin, end, resumes, has_more = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6)
    index, tokens = tl.arange(0, TILE), tl.arange(0, BLOCK)
    nope_dims, rope_dims, v_dims = (
        tl.arange(0, NOPE_WIDTH)[None, :],
        tl.arange(0, ROPE_DIM)[None, :],
        tl.arange(0, V_DIM)[None, :],
    )
    rows, real = (first_row + index).to(tl.int64), index < count
    queries += rows[:, None] * query_stride + head * (NOPE_DIM + ROPE_DIM)
    nope_query, rope_query = (
        tl.load(queries + nope_dims, real[:, None], 0.0),
        tl.load(queries + NOPE_DIM + rope_dims, real[:, None], 0.0),
    )
    if NOPE_DIM > NOPE_WIDTH:
        rest_dims = NOPE_WIDTH + tl.arange(0, NOPE_DIM - NOPE_WIDTH)[None, :]
        rest_query = tl.load(queries + rest_dims, real[:, None], 0.0)
    if mask is not None:
        mask += rows * MASK_WORDS
        origin = own - tl.load(positions + first_row)  # the key of the sequence's first token
        low, high = _load_mask_words(mask, begin - origin, real)

    # The output of the earlier chunks counts as one key, whose score is their log-sum-exp.
    out_row = rows * HEADS + head
    row_max = tl.load(lse + out_row, real & (resumes != 0), _NO_SCORE)
    acc = tl.load(partial + out_row[:, None] * V_DIM + v_dims, real[:, None] & (resumes != 0), 0.0)
    row_sum = tl.full([TILE], 1.0, tl.float32)
    # Keys before the diagonal need no mask.
    diagonal = begin + (tl.minimum(tl.maximum(own, begin), end) - begin) // BLOCK * BLOCK
    for masked in tl.static_range(2):
        for start in range(diagonal if masked else begin, end if masked else diagonal, BLOCK):
            keys = start + tokens
            # Repeat the last key past the end: another sequence's could hold a NaN, which a weight of 0 leaves one.
            read = (tl.minimum(keys, end - 1) if masked else keys).to(tl.int64)[:, None]
            at = expanded + (read * HEADS + head) * (NOPE_DIM + V_DIM)
            rope_keys = tl.load(latents + read * (LATENT_DIM + ROPE_DIM) + LATENT_DIM + rope_dims)
            scores = tl.dot(nope_query, tl.trans(tl.load(at + nope_dims)), input_precision="ieee")
            scores = tl.dot(rope_query, tl.trans(rope_keys), scores, input_precision="ieee")
            if NOPE_DIM > NOPE_WIDTH:
                scores = tl.dot(rest_query, tl.trans(tl.load(at + rest_dims)), scores, input_precision="ieee")
            if mask is not None:
                scores = tl.where(_mask_bits(low, high, start - origin, tokens), scores, -float("inf"))
                low, high = _load_mask_words(mask, start + BLOCK - origin, real)  # one iteration ahead
            if masked:
                scores = tl.where(keys[None, :] <= tl.minimum(own + index, end - 1)[:, None], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
            weights, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
            block = tl.load(at + NOPE_DIM + v_dims)
            acc = tl.dot(weights.to(block.dtype), block, acc * rescale[:, None], input_precision="ieee")
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    acc /= row_sum[:, None]
    if has_more:
        tl.store(partial + out_row[:, None] * V_DIM + v_dims, acc, real[:, None])
        tl.store(lse + out_row, row_max + tl.log2(row_sum), real)
    else:
        if scales is not None:
            acc *= tl.load(scales + 1)
        tl.store(out + out_row[:, None] * V_DIM + v_dims, acc, real[:, None])


@triton.jit
def _load_mask_words(mask: tl.tensor, position: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two words of each row that hold the bits of the 64 tokens from `position` on."""
    at = mask + position // 64
    return tl.load(at, real, 0).to(tl.uint64), tl.load(at + 1, real, 0).to(tl.uint64)


@triton.jit
def _mask_bits(low: tl.tensor, high: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Whether each row attends to each of the `tokens` from `position` on."""
    shift = (position % 64).to(tl.uint64)
    bits = (low >> shift) | (high << 1 << (63 - shift))  # in two steps, as a shift by 64 is undefined
    return (bits[:, None] >> tokens[None, :].to(tl.uint64)).to(tl.int32) & 1 != 0
