"""Rotary position embedding, and the store of each token's key and value."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.fp8 import narrowed


class HeadNorm(NamedTuple):
    """Some families normalise each query and key head before it is rotated."""

    query: Tensor
    key: Tensor
    eps: float


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in the weight's type, which may be the wider."""
    if weight.dtype != x.dtype:
        return rms_norm(x.to(weight.dtype), weight, eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, eps)


def rotate(heads: Tensor, angles: Tensor, interleaved: bool = False) -> None:
    """In place. A head's two halves turn together, or else its neighbouring values."""
    cos, sin = angles.chunk(2, dim=1)
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)
    rotated_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(rotated_first)


def rope_and_store(
    qkv: Tensor, rotations: Tensor | None, positions: Tensor, cache: Tensor, kv_rows: Tensor, norm: HeadNorm | None
) -> None:
    """Rotates the queries and keys of `qkv` in place, and writes its keys and values to `cache[:, kv_rows]`.

    qkv: [rows, heads + 2 * kv_heads, head_dim]; cache: [kv_heads, pool rows, 2, head_dim]
    """
    kv_heads = len(cache)
    if norm:
        for heads, weight in ((qkv[:, : -2 * kv_heads], norm.query), (qkv[:, -2 * kv_heads : -kv_heads], norm.key)):
            heads.copy_(rms_norm(heads, weight, norm.eps))
    if rotations is not None:
        rotate(qkv[:, :-kv_heads], rotations.index_select(0, positions))
    stored = narrowed(qkv[:, -2 * kv_heads :], cache.dtype).unflatten(1, (2, kv_heads)).permute(2, 0, 1, 3)
    cache[:, kv_rows] = stored
