"""Rotary position embedding, and the store of each token's key and value."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.fp8 import narrowed


class HeadNorm(NamedTuple):
    """Qwen3 normalises each query and key head before it is rotated."""

    query: Tensor
    key: Tensor
    eps: float


def rope_and_store(
    qkv: Tensor, rotations: Tensor, positions: Tensor, cache: Tensor, kv_rows: Tensor, norm: HeadNorm | None
) -> None:
    """Rotates the queries and keys of `qkv` in place, and writes its keys and values to `cache[:, kv_rows]`.

    qkv: [rows, heads + 2 * kv_heads, head_dim]; cache: [kv_heads, pool rows, 2, head_dim]
    """
    kv_heads = len(cache)
    if norm:
        for heads, weight in ((qkv[:, : -2 * kv_heads], norm.query), (qkv[:, -2 * kv_heads : -kv_heads], norm.key)):
            heads.copy_(functional.rms_norm(heads, weight.shape, weight, norm.eps))
    cos, sin = rotations.index_select(0, positions).chunk(2, dim=1)
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    rotated_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(rotated_first)
    stored = narrowed(qkv[:, -2 * kv_heads :], cache.dtype).unflatten(1, (2, kv_heads)).permute(2, 0, 1, 3)
    cache[:, kv_rows] = stored
