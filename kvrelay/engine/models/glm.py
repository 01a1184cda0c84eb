"""GLM-4.5: grouped-query attention with partial RoPE, a few dense layers, and then DeepSeek-V3's MoE layers."""

from functools import partial

from kvrelay.checkpoint.families.glm import GlmConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, decoder_without_mtp, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, GlmConfig)
    return decoder_without_mtp(factory, partial(decoder_layer, factory, config))


def decoder_layer(factory: LayerFactory, config: GlmConfig, number: int, name: str) -> DecoderLayer:
    norm = factory.norm(f"{name}.input_layernorm")
    qk_norm = factory.qk_norm(f"{name}.self_attn") if config.use_qk_norm else None
    attention = SelfAttention(
        factory, name, norm, "full", config.rope, config.qkv_bias, qk_norm, rotary_dim=config.rotary_dim
    )
    return DecoderLayer(norm, attention, *normed_mlp(factory, name, number))
