"""The angles by which each position turns its queries and keys."""

import math

import torch
from torch import Tensor

from kvrelay.checkpoint.rope import Rope


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """The cosines and sines of each position, [positions, 2, head_dim / 2] in float32, with RoPE scaling applied."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type != "default":
        # High frequencies are kept, low ones are divided by the factor, and those in between are blended.
        kept = _kept_by_yarn(rope, head_dim) if rope.rope_type == "yarn" else _kept_by_llama3(rope, frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope.factor
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)


def _kept_by_llama3(rope: Rope, frequencies: Tensor) -> Tensor:
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)


def _kept_by_yarn(rope: Rope, head_dim: int) -> Tensor:
    """YaRN's ramp, linear in the dimension: from the one that makes `beta_fast` turns to that with `beta_slow`."""
    most_turns = rope.original_max_position_embeddings / (2 * math.pi)
    fast, slow = (
        head_dim / 2 * math.log(most_turns / turns, rope.rope_theta) for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)
