"""Rotary position embedding, and the store of each token's key and value."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Rope
from kvrelay.engine.layers.fp8 import narrowed


class HeadNorm(NamedTuple):
    """Qwen3 normalises each query and key head before it is rotated."""

    query: Tensor
    key: Tensor
    eps: float


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, 2, head_dim / 2] of cosines and sines, in float32."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched, and between is a blend.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope.factor
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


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
