"""Qwen3.5 and Qwen3-Next: three gated delta nets to one layer of gated attention. The norms multiply by 1 + weight."""

from kvrelay.checkpoint.families.qwen3_5 import Qwen35Config
from kvrelay.engine.layers.attention import QKVLayout
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, Mixer, SelfAttention, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.gated_delta_net import GatedDeltaNet
from kvrelay.engine.layers.moe_block import DEFAULT_MOE_NAMES
from kvrelay.engine.layers.norm import RMSNorm

MOE_NAMES = DEFAULT_MOE_NAMES._replace(
    shared=tuple(f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")),
    shared_gate="mlp.shared_expert_gate",
)


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, Qwen35Config)
    factory.weights.registry.ignored_patterns.append(r"mtp\..*")
    layers = [decoder_layer(factory, config, n, f"model.layers.{n}") for n in factory.stage.layers]
    return Decoder(factory, layers, zero_centered(factory, factory.norm("model.norm")))


def decoder_layer(factory: LayerFactory, config: Qwen35Config, number: int, name: str) -> DecoderLayer:
    norm = zero_centered(factory, factory.norm(f"{name}.input_layernorm"))
    mixer: Mixer
    if config.kind_of(number) == "recurrent":
        norm = norm._replace(fp8_output=False)
        mixer = GatedDeltaNet(factory, f"{name}.linear_attn", config.mamba, config.model_type == "qwen3_next")
    else:
        mixer = SelfAttention(
            factory,
            name,
            norm,
            "full",
            config.rope,
            config.attention_bias,
            factory.qk_norm(f"{name}.self_attn", zero_centered=True),
            rotary_dim=config.rotary_dim,
            layout=QKVLayout(gated=True),
        )
    mlp_norm, mlp = normed_mlp(factory, name, number, MOE_NAMES)
    return DecoderLayer(norm, mixer, zero_centered(factory, mlp_norm), mlp)


def zero_centered(factory: LayerFactory, norm: RMSNorm) -> RMSNorm:
    return norm._replace(weight=factory.one_plus(norm.weight))
