"""Rotary position embedding (RoPE) in torch, with linear, Llama 3 and YaRN scaling, and the KV cache write after it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.rope import ProportionalRopeConfig, RopeConfig
from kvrelay.engine.layers.attention import PLAIN_QKV, QKVLayout
from kvrelay.engine.layers.norm import QKNorm, rms_norm
from kvrelay.engine.quantization import saturating_cast


def make_cos_sin_cache(rope: RopeConfig, head_dim: int, positions: int) -> Tensor:
    """The cosines and sines of each position, [positions, 2, head_dim / 2] in float32, with RoPE scaling applied."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type != "default":
        # High frequencies are kept, low ones are divided by the factor, and those in between are blended.
        kept = _kept_by_yarn(rope, head_dim) if rope.rope_type == "yarn" else _kept_by_llama3(rope, frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope.factor
    if isinstance(rope, ProportionalRopeConfig):
        frequencies[int(rope.turning * head_dim // 2) :] = 0
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.cos_sin_scale)


def _kept_by_llama3(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)


def _kept_by_yarn(rope: RopeConfig, head_dim: int) -> Tensor:
    """YaRN's ramp, linear in the dimension: from the one that makes `beta_fast` turns to that with `beta_slow`."""
    most_turns = rope.original_max_position_embeddings / (2 * math.pi)
    fast, slow = (
        head_dim / 2 * math.log(most_turns / turns, rope.rope_theta) for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)


def apply_rope(heads: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
    """Rotates in place. Pairs are from a head's two halves (NeoX style), or neighbours if `interleaved` (GPT-J)."""
    cos, sin = cos_sin.chunk(2, dim=1)
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)
    rotated_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(rotated_first)


def rope_and_store(
    qkv: Tensor,
    cos_sin_cache: Tensor | None,
    positions: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    norm: QKNorm | None,
    scales: Tensor | None = None,
    layout: QKVLayout = PLAIN_QKV,
) -> None:
    """Applies the QK norm and RoPE to `qkv` in place, and writes the keys and values to the KV cache.

    qkv: [rows, heads as in `layout`, head_dim]; cache: [kv_heads, slots, 2, head_dim]; scales: [2, kv_heads]

    With `scales`, keys and values are stored divided by their head's scale. Queries are multiplied by their keys'
    scale, so the scores stay the same and attention has only the values' scale to apply.
    """
    queries, _, keys, values = layout.split(qkv, len(cache))
    if layout.projections == "qk":
        values = values.clone()
    if norm:
        for heads, weight in ((queries, norm.query), (keys, norm.key)):
            heads.copy_(rms_norm(heads, weight, norm.eps))
        if norm.values:
            values.copy_(functional.rms_norm(values, values.shape[-1:], eps=norm.eps))
    if cos_sin_cache is not None:
        cos_sin = cos_sin_cache.index_select(0, positions)
        for heads in (queries, keys):
            _rotate_leading(heads, cos_sin)
    if scales is not None:
        queries.unflatten(1, (len(cache), queries.shape[1] // len(cache))).mul_(scales[0, :, None, None])
    if layout.projections != "q":
        stored = torch.stack([keys, values], dim=1)
        stored = stored if scales is None else stored / scales[:, :, None]
        cache[:, slot_mapping] = saturating_cast(stored, cache.dtype).permute(2, 0, 1, 3)


def _rotate_leading(heads: Tensor, cos_sin: Tensor) -> None:
    """RoPE on as many leading dimensions as `cos_sin` has.

    If that is a part of the head, the result is reordered as the kernel holds it: each half of the head gets half of
    the rotated dimensions, then half of the rest. Scores do not change, as queries and keys are reordered alike.
    """
    rotated, rest = heads.tensor_split([2 * cos_sin.shape[-1]], dim=-1)
    apply_rope(rotated, cos_sin)
    if rest.numel():
        heads.copy_(torch.cat([part.unflatten(-1, (2, -1)) for part in (rotated, rest)], dim=-1).flatten(-2))
