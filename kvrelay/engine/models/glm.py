"""GLM-4.5: grouped-query attention with partial RoPE, a few dense layers, and then DeepSeek-V3's MoE layers."""

from kvrelay.checkpoint.families.glm import GlmConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, GlmConfig)
    # The extra layer is the multi-token prediction (MTP) head, which is loaded apart, as a draft head.
    factory.weights.registry.ignored_patterns.append(rf"layers\.{config.num_hidden_layers}\..*")
    return Decoder(
        factory, [decoder_layer(factory, config, n, f"model.layers.{n}") for n in range(config.num_hidden_layers)]
    )


def decoder_layer(factory: LayerFactory, config: GlmConfig, number: int, name: str) -> DecoderLayer:
    norm = factory.norm(f"{name}.input_layernorm")
    qk_norm = factory.qk_norm(f"{name}.self_attn") if config.use_qk_norm else None
    attention = SelfAttention(
        factory, name, norm, "full", config.rope, config.qkv_bias, qk_norm, rotary_dim=config.rotary_dim
    )
    return DecoderLayer(norm, attention, *normed_mlp(factory, name, number))
