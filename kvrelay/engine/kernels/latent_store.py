"""All the element-wise work before latent attention, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.fp8 import LARGEST
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.latent import LatentShape
from kvrelay.engine.layers.ops import Norm

_HEADS = 16  # of a program


def store_latents(
    shape: LatentShape,
    queries: Tensor,
    latents: Tensor,
    norm: Norm,
    rotations: Tensor,
    positions: Tensor,
    cache: Tensor,
    kv_rows: Tensor,
) -> None:
    """As `LatentAttention.store`, which leaves the queries in their first part."""
    _store_latents[(len(kv_rows), 1 + triton.cdiv(shape.heads, _HEADS))](
        *(queries, latents, norm.weight, rotations, positions, cache, kv_rows),
        *(len(queries), queries.stride(1), len(latents), latents.stride(1), norm.eps),
        *(shape.heads, shape.rank, shape.plain, shape.rotated, shape.interleaved, _HEADS),
        **early_launch(cache.device),
    )


@triton.jit
def _store_latents(
    queries: tl.tensor,
    latents: tl.tensor,
    weight: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    kv_rows: tl.tensor,
    QUERY_PARTS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    LATENT_PARTS: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row's first program takes its latent, and the others BLOCK heads of its query each."""
    row, ranks, turning = tl.program_id(0).to(tl.int64), tl.arange(0, RANK), tl.arange(0, ROTATED)[None, :]
    angles = rotations + tl.load(positions + row) * ROTATED + tl.arange(0, ROTATED // 2)[None, :]
    cos, sin = tl.load(angles), tl.load(angles + ROTATED // 2)
    kv_row, gain = tl.load(kv_rows + row).to(tl.int64), tl.load(weight + ranks)
    await_inputs(EARLY, BRIEF=True)
    if tl.program_id(1) == 0:
        latents += row * LATENT_STRIDE
        latent = _added(latents + ranks, kv_row >= 0, LATENT_PARTS, LATENT_STRIDE)
        key = _added(latents + RANK + turning, kv_row >= 0, LATENT_PARTS, LATENT_STRIDE)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS) * gain
        key = _rotated(key, cos, sin, INTERLEAVED)
        if cache.dtype.element_ty == tl.float8e4nv:
            latent, key = tl.clamp(latent, -LARGEST, LARGEST), tl.clamp(key, -LARGEST, LARGEST)
        cache += kv_row * (RANK + ROTATED)
        tl.store(cache + ranks, latent, kv_row >= 0)
        tl.store(cache + RANK + turning, key, kv_row >= 0)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        at, real = queries + row * QUERY_STRIDE + heads * (PLAIN + ROTATED), heads < HEADS
        query = _added(at + PLAIN + turning, real, QUERY_PARTS, QUERY_STRIDE)
        if QUERY_PARTS > 1:
            plain = at + tl.arange(0, PLAIN)[None, :]
            tl.store(plain, _added(plain, real, QUERY_PARTS, QUERY_STRIDE), real)
        tl.store(at + PLAIN + turning, _rotated(query, cos, sin, INTERLEAVED), real)


@triton.jit
def _added(at: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(at, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(at + part * tl.num_programs(0) * STRIDE, inside, 0.0)
    return total


@triton.jit
def _rotated(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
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
