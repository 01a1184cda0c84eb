"""Rotary position embedding, and the store of each token's key and value."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.fp8 import narrowed


class HeadNorm(NamedTuple):
    """The RMSNorm that some families apply to each query and key head before RoPE."""

    query: Tensor
    key: Tensor
    eps: float


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm, computed in the weight's dtype, which may be wider than that of `x`."""
    if weight.dtype != x.dtype:
        return rms_norm(x.to(weight.dtype), weight, eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, eps)


def rotate(heads: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
    """Rotates in place. Pairs are from a head's two halves (NeoX style), or neighbours if `interleaved` (GPT-J)."""
    cos, sin = cos_sin.chunk(2, dim=1)
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)
    rotated_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(rotated_first)


def rope_and_store(
    qkv: Tensor, cos_sin_cache: Tensor | None, positions: Tensor, cache: Tensor, kv_rows: Tensor, norm: HeadNorm | None
) -> None:
    """Applies RoPE to the queries and keys of `qkv` in place, and writes the keys and values to the KV cache.

    qkv: [rows, heads + 2 * kv_heads, head_dim]; cache: [kv_heads, slots, 2, head_dim]
    """
    kv_heads = len(cache)
    if norm:
        for heads, weight in ((qkv[:, : -2 * kv_heads], norm.query), (qkv[:, -2 * kv_heads : -kv_heads], norm.key)):
            heads.copy_(rms_norm(heads, weight, norm.eps))
    if cos_sin_cache is not None:
        rotate(qkv[:, :-kv_heads], cos_sin_cache.index_select(0, positions))
    stored = narrowed(qkv[:, -2 * kv_heads :], cache.dtype).unflatten(1, (2, kv_heads)).permute(2, 0, 1, 3)
    cache[:, kv_rows] = stored
