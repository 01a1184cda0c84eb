"""All the element-wise work before latent attention, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.fp8 import LARGEST
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.latent import LatentShape
from kvrelay.engine.layers.ops import Norm

_STORE_HEADS = 16  # query heads per program


def store_latents(
    shape: LatentShape,
    queries: Tensor,
    latents: Tensor,
    norm: Norm,
    cos_sin_cache: Tensor,
    positions: Tensor,
    cache: Tensor,
    kv_rows: Tensor,
) -> None:
    """`MLABackend.store` in one launch. The summed and rotated queries are left in their first split."""
    _store_latents_kernel[(len(kv_rows), 1 + triton.cdiv(shape.heads, _STORE_HEADS))](
        *(queries, latents, norm.weight, cos_sin_cache, positions, cache, kv_rows),
        *(len(queries), queries.stride(1), len(latents), latents.stride(1), norm.eps),
        *(shape.heads, shape.rank, shape.plain, shape.rotated, shape.interleaved, _STORE_HEADS),
        **early_launch(cache.device),
    )


@triton.jit
def _store_latents_kernel(
    queries: tl.tensor,
    latents: tl.tensor,
    weight: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    kv_rows: tl.tensor,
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
    slot, gain = tl.load(kv_rows + row).to(tl.int64), tl.load(weight + latent_dims)
    await_inputs(PDL, LAUNCH_FIRST=True)
    if tl.program_id(1) == 0:
        latents += row * LATENT_STRIDE
        latent = _sum_splits(latents + latent_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        key = _sum_splits(latents + LATENT_DIM + rope_dims, slot >= 0, LATENT_SPLITS, LATENT_STRIDE)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + EPS) * gain
        key = _apply_rope(key, cos, sin, INTERLEAVED)
        if cache.dtype.element_ty == tl.float8e4nv:
            latent, key = tl.clamp(latent, -LARGEST, LARGEST), tl.clamp(key, -LARGEST, LARGEST)
        cache += slot * (LATENT_DIM + ROPE_DIM)
        tl.store(cache + latent_dims, latent, slot >= 0)
        tl.store(cache + LATENT_DIM + rope_dims, key, slot >= 0)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        at, real = queries + row * QUERY_STRIDE + heads * (NOPE_DIM + ROPE_DIM), heads < HEADS
        query = _sum_splits(at + NOPE_DIM + rope_dims, real, QUERY_SPLITS, QUERY_STRIDE)
        if QUERY_SPLITS > 1:
            nope = at + tl.arange(0, NOPE_DIM)[None, :]
            tl.store(nope, _sum_splits(nope, real, QUERY_SPLITS, QUERY_STRIDE), real)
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
