"""Granite 4 and Bamba: Mamba-2 in most layers, and in the others attention that rotates all, half or none of a head."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.hybrids import HybridConfig
from kvrelay.engine.layers.blocks import SelfAttention, dense_mlp, normed_mlp
from kvrelay.engine.layers.decoder import Decoder, Layer, Mixer
from kvrelay.engine.layers.experts import GRANITE, halves
from kvrelay.engine.layers.mamba import MambaMixer
from kvrelay.engine.layers.ops import Adding, Norm
from kvrelay.engine.layers.parts import Parts


def build(parts: Parts) -> Decoder:
    config = parts.config
    assert isinstance(config, HybridConfig)
    layers, rotations = [], _rotations(parts, config)
    parts.weights.places.others.append(rotations)
    for number, kind in enumerate(config.layer_kinds):
        name = f"model.layers.{number}"
        mixer: Mixer = (
            MambaMixer(parts, f"{name}.mamba", config.mamba)
            if kind == "recurrent"
            else _PartlyRotated(parts, f"{name}.self_attn", config, rotations)
        )
        layers.append(Layer(parts.norm(f"{name}.input_layernorm"), mixer, *_mlp(parts, name, number)))
    return Decoder(parts, layers, parts.norm("model.final_layernorm") if config.model_type == "bamba" else None)


class _PartlyRotated(SelfAttention):
    """Rope pairs a head's first half with its second, so each half gets half of what turns, and then half of the rest.

    A score is the same in any order that queries and keys have in common.
    """

    def __init__(self, parts: Parts, name: str, config: HybridConfig, rotations: Tensor) -> None:
        super().__init__(parts, name, "full", config.rope, config.attention_bias)
        self.rotations = rotations
        if 0 < config.rotated < 1:
            ours, dim, project = config.sharded(parts.ranks.shard), config.head_dim, self._qkv
            order = torch.arange(ours.qkv_size, device=rotations.device)
            heads = order.view(-1, dim)[: -ours.num_key_value_heads]
            turning, rest = (part.unflatten(1, (2, -1)) for part in heads.tensor_split([config.rotated_dim], dim=1))
            heads.copy_(torch.cat([turning, rest], dim=2).flatten(1))
            self._qkv = lambda x: project(x).index_select(1, order)


def _rotations(parts: Parts, config: HybridConfig) -> Tensor:
    """By an angle of 0 where nothing turns."""
    cos, sin = parts.rotations(config.rope, config.rotated_dim).unbind(1)
    rest = 0, (config.head_dim - config.rotated_dim) // 2
    return torch.stack([functional.pad(cos, rest, value=1), functional.pad(sin, rest)], dim=1)


def _mlp(parts: Parts, layer: str, number: int) -> tuple[Norm, Adding]:
    if parts.config.model_type == "bamba":
        mlp = dense_mlp(parts, f"{layer}.feed_forward", parts.config.intermediate_size)
        return parts.norm(f"{layer}.pre_ff_layernorm"), mlp
    if parts.config.has_experts(number):
        return normed_mlp(parts, layer, number, GRANITE)
    return parts.norm(f"{layer}.post_attention_layernorm"), _shared_mlp(parts, layer)


def _shared_mlp(parts: Parts, layer: str) -> Adding:
    inner, name = parts.split(parts.config.intermediate_size), f"{layer}.shared_mlp"
    both = halves(f"{name}.input_linear.weight", inner, parts.config.hidden_size)
    gated = parts.ops.gated(parts.weights.projection(both), "silu")
    down = parts.adding(f"{name}.output_linear", False, inner)
    return lambda x, residual: down(gated(x), residual)
