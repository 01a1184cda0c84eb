"""Mixtral, Qwen3-MoE and Granite MoE: Llama's layers, with experts in place of some or all of the MLPs."""

from kvrelay.engine.layers.blocks import SelfAttention, dense_mlp
from kvrelay.engine.layers.decoder import Decoder, Layer
from kvrelay.engine.layers.experts import GRANITE, MIXTRAL, USUAL, sparse_mlp
from kvrelay.engine.layers.ops import Adding, Norm
from kvrelay.engine.layers.parts import Parts

_NAMES = {"mixtral": MIXTRAL, "granitemoe": GRANITE, "qwen3_moe": USUAL}


def build(parts: Parts) -> Decoder:
    return Decoder(parts, [_layer(parts, number) for number in range(parts.config.num_hidden_layers)])


def _layer(parts: Parts, number: int) -> Layer:
    config, name = parts.config, f"model.layers.{number}"
    head_norm = parts.head_norm(f"{name}.self_attn") if config.model_type == "qwen3_moe" else None
    return Layer(
        parts.norm(f"{name}.input_layernorm"),
        SelfAttention(
            parts, f"{name}.self_attn", config.kind_of(number), config.rope, config.attention_bias, head_norm
        ),
        *_mlp(parts, name, number),
    )


def _mlp(parts: Parts, name: str, number: int) -> tuple[Norm, Adding]:
    config, norm = parts.config, parts.norm(f"{name}.post_attention_layernorm")
    if not config.has_experts(number):
        return norm, dense_mlp(parts, f"{name}.mlp", config.intermediate_size)
    unrounded = norm._replace(before_fp8=False)  # for the router
    return unrounded, sparse_mlp(parts, name, number, _NAMES[config.model_type])
