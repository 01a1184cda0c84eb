"""The kernels after MLA's projections: they normalize and rotate, and write latents and index keys to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.attention.online_softmax import mask_head_padding, padded_width
from kvrelay.engine.kernels.elementwise import FP8_MAX
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.sparse_mla import IndexerShape, LayerNorm

_STORE_HEADS = 16  # query heads per program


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
    query_programs = triton.cdiv(shape.heads, _STORE_HEADS) if queries.shape[2] else 0
    _store_latents_kernel[(len(slot_mapping), 1 + query_programs)](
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
        CACHE_STRIDE=cache.stride(0),
        EPS=norm.eps,
        HEADS=shape.heads,
        LATENT_DIM=shape.kv_lora_rank,
        NOPE_DIM=shape.nope_dim,
        NOPE_WIDTH=padded_width(shape.nope_dim),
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
    CACHE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_WIDTH: tl.constexpr,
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
    cos, sin = _load_cos_sin(cos_sin_cache, positions + row, ROPE_DIM)
    slot, gain = tl.load(slot_mapping + row).to(tl.int64), tl.load(weight + latent_dims)
    if scales is not None:
        key_scale, latent_scale = tl.load(scales), tl.load(scales + 1)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if tl.program_id(1) == 0:
        latents += row * LATENT_STRIDE
        latent = _sum_splits(latents + latent_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        key = _sum_splits(latents + LATENT_DIM + rope_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + EPS) * gain
        key = apply_rope(key, cos, sin, INTERLEAVED)
        if scales is not None:
            latent, key = latent * (1 / latent_scale), key * (1 / key_scale)
        if cache.dtype.element_ty == tl.float8e4nv:
            latent, key = tl.clamp(latent, -FP8_MAX, FP8_MAX), tl.clamp(key, -FP8_MAX, FP8_MAX)
        cache += slot * CACHE_STRIDE
        tl.store(cache + latent_dims, latent, slot >= 0)
        tl.store(cache + LATENT_DIM + rope_dims, key, slot >= 0)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        at, real = queries + row * QUERY_STRIDE + heads * (NOPE_DIM + ROPE_DIM), heads < HEADS
        query = _sum_splits(at + NOPE_DIM + rope_dims, real, QUERY_SPLITS, QUERY_STRIDE)
        if QUERY_SPLITS > 1 or scales is not None:
            nope_dims = tl.arange(0, NOPE_WIDTH)[None, :]
            is_nope = mask_head_padding(real, nope_dims, NOPE_DIM)
            nope_query = _sum_splits(at + nope_dims, is_nope, QUERY_SPLITS, QUERY_STRIDE)
            if scales is not None:
                query, nope_query = query * key_scale, nope_query * latent_scale
            tl.store(at + nope_dims, nope_query, is_nope)
        tl.store(at + NOPE_DIM + rope_dims, apply_rope(query, cos, sin, INTERLEAVED), real)


def store_index_keys(
    shape: IndexerShape,
    keys: Tensor,
    norm: LayerNorm,
    cos_sin_cache: Tensor,
    positions: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
) -> None:
    """`SparseMLABackend.store_index_keys` in one launch."""
    _store_index_keys_kernel[(len(slot_mapping),)](
        keys,
        norm.weight,
        norm.bias,
        cos_sin_cache,
        positions,
        cache,
        slot_mapping,
        SPLITS=len(keys),
        KEY_STRIDE=keys.stride(1),
        CACHE_STRIDE=cache.stride(0),
        EPS=norm.eps,
        DIM=shape.head_dim,
        ROPE_DIM=shape.rope_dim,
        INTERLEAVED=shape.interleaved,
        num_warps=1,
        **pdl_options(cache.device),
    )


@triton.jit
def _store_index_keys_kernel(
    keys: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    slot_mapping: tl.tensor,
    SPLITS: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The part of a key that is rotated is loaded a second time, as a tensor in registers cannot be sliced."""
    row, dims, rope_dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM), tl.arange(0, ROPE_DIM)[None, :]
    cos, sin = _load_cos_sin(cos_sin_cache, positions + row, ROPE_DIM)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    gain, rope_gain = tl.load(weight + dims), tl.load(weight + rope_dims)
    shift, rope_shift = tl.load(bias + dims), tl.load(bias + rope_dims)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    keys, cache, real = keys + row * KEY_STRIDE, cache + slot * CACHE_STRIDE, slot >= 0
    key = _sum_splits(keys + dims, real, SPLITS, KEY_STRIDE)
    rope_key = _sum_splits(keys + rope_dims, real, SPLITS, KEY_STRIDE)
    mean = tl.sum(key) / DIM
    key, rope_key = key - mean, rope_key - mean
    scale = tl.rsqrt(tl.sum(key * key) / DIM + EPS)
    tl.store(cache + dims, key * scale * gain + shift, real & (dims >= ROPE_DIM))
    tl.store(cache + rope_dims, apply_rope(rope_key * scale * rope_gain + rope_shift, cos, sin, INTERLEAVED), real)


def rotate_index_queries(shape: IndexerShape, queries: Tensor, cos_sin_cache: Tensor, positions: Tensor) -> None:
    """Applies RoPE in place to the first values of each head. `queries` is [rows, heads, head_dim]."""
    _rotate_index_queries_kernel[(len(queries),)](
        queries,
        cos_sin_cache,
        positions,
        HEADS=shape.heads,
        DIM=shape.head_dim,
        ROPE_DIM=shape.rope_dim,
        INTERLEAVED=shape.interleaved,
        BLOCK=triton.next_power_of_2(shape.heads),
        **pdl_options(queries.device),
    )


@triton.jit
def _rotate_index_queries_kernel(
    queries: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    cos, sin = _load_cos_sin(cos_sin_cache, positions + row, ROPE_DIM)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    at = queries + (row * HEADS + heads) * DIM + tl.arange(0, ROPE_DIM)[None, :]
    tl.store(at, apply_rope(tl.load(at, heads < HEADS, 0.0).to(tl.float32), cos, sin, INTERLEAVED), heads < HEADS)


@triton.jit
def _load_cos_sin(cos_sin_cache: tl.tensor, position: tl.tensor, ROPE_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at = cos_sin_cache + tl.load(position) * ROPE_DIM + tl.arange(0, ROPE_DIM // 2)[None, :]
    return tl.load(at), tl.load(at + ROPE_DIM // 2)


@triton.jit
def _sum_splits(at: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(at + split * tl.num_programs(0) * STRIDE, mask, 0.0)
    return total


@triton.jit
def apply_rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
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
