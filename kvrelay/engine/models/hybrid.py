"""Granite 4 and Bamba: Mamba-2 in most layers, and attention with full, partial or no RoPE in the others."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.hybrid import HybridConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, Mixer, SelfAttention, dense_mlp, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.mamba2 import Mamba2Mixer
from kvrelay.engine.layers.moe_block import GRANITE_MOE_NAMES, fused_gate_up_specs
from kvrelay.engine.layers.norm import RMSNorm


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, HybridConfig)
    layers, cos_sin_cache = [], _padded_cos_sin_cache(factory, config)
    factory.weights.registry.buffers.append(cos_sin_cache)
    for number, kind in enumerate(config.layer_kinds):
        name = f"model.layers.{number}"
        norm = factory.norm(f"{name}.input_layernorm")
        mixer: Mixer = (
            Mamba2Mixer(factory, f"{name}.mamba", config.mamba)
            if kind == "recurrent"
            else _PartialRopeAttention(factory, name, norm, config, cos_sin_cache)
        )
        layers.append(DecoderLayer(norm, mixer, *_mlp(factory, name, number)))
    return Decoder(factory, layers, factory.norm("model.final_layernorm") if config.model_type == "bamba" else None)


class _PartialRopeAttention(SelfAttention):
    """Attention with RoPE on only a part of each head, through the kernel for full RoPE.

    That kernel pairs a head's first half with its second. So the dimensions are permuted: each half gets half of the
    rotary ones, then half of the rest. Scores do not change, because queries and keys get the same permutation.
    """

    def __init__(
        self, factory: LayerFactory, layer: str, norm: RMSNorm, config: HybridConfig, cos_sin_cache: Tensor
    ) -> None:
        super().__init__(factory, layer, norm, "full", config.rope, config.attention_bias)
        self.cos_sin_cache = cos_sin_cache
        if 0 < config.rotated < 1:
            local, dim, project = config.sharded(factory.tp_group.shard), config.head_dim, self._qkv
            order = torch.arange(local.qkv_size, device=cos_sin_cache.device)
            heads = order.view(-1, dim)[: -local.num_key_value_heads]
            rotary, rest = (part.unflatten(1, (2, -1)) for part in heads.tensor_split([config.rotated_dim], dim=1))
            heads.copy_(torch.cat([rotary, rest], dim=2).flatten(1))
            self._qkv = lambda x: project(x).index_select(1, order)


def _padded_cos_sin_cache(factory: LayerFactory, config: HybridConfig) -> Tensor:
    """The cos/sin cache for a whole head, with an angle of 0 for the dimensions without RoPE."""
    cos, sin = factory.cos_sin_cache(config.rope, config.rotated_dim).unbind(1)
    rest = 0, (config.head_dim - config.rotated_dim) // 2
    return torch.stack([functional.pad(cos, rest, value=1), functional.pad(sin, rest)], dim=1)


def _mlp(factory: LayerFactory, layer: str, number: int) -> tuple[RMSNorm, RowParallelLinear]:
    if factory.config.model_type == "bamba":
        mlp = dense_mlp(factory, f"{layer}.feed_forward", factory.config.intermediate_size)
        return factory.norm(f"{layer}.pre_ff_layernorm"), mlp
    if factory.config.has_experts(number):
        return normed_mlp(factory, layer, number, GRANITE_MOE_NAMES)
    return factory.norm(f"{layer}.post_attention_layernorm"), _shared_mlp(factory, layer)


def _shared_mlp(factory: LayerFactory, layer: str) -> RowParallelLinear:
    inner, name = factory.sharded_dim(factory.config.intermediate_size), f"{layer}.shared_mlp"
    specs = fused_gate_up_specs(f"{name}.input_linear.weight", inner, factory.config.hidden_size)
    gate_up = factory.gated_linear(factory.weights.load_projection(specs), f"{name}.output_linear", inner[0], "silu")
    down = factory.row_parallel(f"{name}.output_linear", False, inner)
    return lambda x, residual: down(gate_up(x), residual)
