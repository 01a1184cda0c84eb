"""Granite 4 and Bamba: Mamba-2 in most layers, and attention with full, partial or no RoPE in the others."""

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
    layers = []
    for number in factory.stage.layers:
        name = f"model.layers.{number}"
        norm = factory.norm(f"{name}.input_layernorm")
        mixer: Mixer = (
            Mamba2Mixer(factory, f"{name}.mamba", config.mamba)
            if config.kind_of(number) == "recurrent"
            else SelfAttention(
                factory,
                name,
                norm,
                config.store_of(number),
                config.rope,
                config.attention_bias,
                rotary_dim=config.rotary_dim,
            )
        )
        layers.append(DecoderLayer(norm, mixer, *_mlp(factory, name, number)))
    return Decoder(factory, layers, factory.norm("model.final_layernorm") if config.model_type == "bamba" else None)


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
