"""The angles by which each position turns its queries and keys."""

import math

import torch
from torch import Tensor

from kvrelay.checkpoint.rope import Rope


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
