"""The Llama family: Llama, SmolLM2, Mistral, Granite, Qwen2 (QKV bias) and Qwen3 (QK norm).

Mixtral, Qwen3-MoE and Granite MoE have MoE blocks in place of some or all of the MLPs.
"""

from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.moe_block import DEFAULT_MOE_NAMES, GRANITE_MOE_NAMES, MIXTRAL_MOE_NAMES

_EXPERT_NAMES = {"mixtral": MIXTRAL_MOE_NAMES, "granitemoe": GRANITE_MOE_NAMES}


def build(factory: LayerFactory) -> Decoder:
    return Decoder(factory, [_layer(factory, number) for number in factory.stage.layers])


def _layer(factory: LayerFactory, number: int) -> DecoderLayer:
    config, name = factory.config, f"model.layers.{number}"
    qk_norm = factory.qk_norm(f"{name}.self_attn") if config.model_type in ("qwen3", "qwen3_moe") else None
    qkv_bias = config.attention_bias or config.model_type == "qwen2"
    norm = factory.norm(f"{name}.input_layernorm")
    return DecoderLayer(
        norm,
        SelfAttention(factory, name, norm, config.kind_of(number), config.rope, qkv_bias, qk_norm),
        *normed_mlp(factory, name, number, _EXPERT_NAMES.get(config.model_type, DEFAULT_MOE_NAMES)),
    )
