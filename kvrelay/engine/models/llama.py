"""The Llama family: Llama, SmolLM2, Mistral, Granite, Qwen2 (biases on Q, K and V) and Qwen3 (normalised heads).

Mixtral, Qwen3-MoE and Granite MoE have experts in place of some or all of the MLPs.
"""

from kvrelay.engine.layers.blocks import SelfAttention, normed_mlp
from kvrelay.engine.layers.decoder import Decoder, Layer
from kvrelay.engine.layers.experts import GRANITE, MIXTRAL, USUAL
from kvrelay.engine.layers.parts import Parts

_EXPERT_NAMES = {"mixtral": MIXTRAL, "granitemoe": GRANITE}


def build(parts: Parts) -> Decoder:
    return Decoder(parts, [_layer(parts, number) for number in range(parts.config.num_hidden_layers)])


def _layer(parts: Parts, number: int) -> Layer:
    config, name = parts.config, f"model.layers.{number}"
    head_norm = parts.head_norm(f"{name}.self_attn") if config.model_type in ("qwen3", "qwen3_moe") else None
    qkv_bias = config.attention_bias or config.model_type == "qwen2"
    return Layer(
        parts.norm(f"{name}.input_layernorm"),
        SelfAttention(parts, f"{name}.self_attn", config.kind_of(number), config.rope, qkv_bias, head_norm),
        *normed_mlp(parts, name, number, _EXPERT_NAMES.get(config.model_type, USUAL)),
    )
