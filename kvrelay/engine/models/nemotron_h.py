"""Nemotron-H: Mamba-2, attention without RoPE, and MLPs and experts with a squared ReLU and no gate."""

from copy import copy
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from kvrelay.checkpoint.families.nemotron_h import ATTENTION, EXPERTS, MAMBA, NemotronHConfig, UngatedMoEConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.mamba2 import Mamba2Mixer
from kvrelay.engine.layers.moe import ExpertOptions
from kvrelay.engine.layers.moe_block import MoEWeightNames, load_router, routed_experts
from kvrelay.engine.quantization import Matrix, values_of

_MOE_NAMES = MoEWeightNames("mixer.gate", ("mixer.experts.{}.up_proj", "mixer.experts.{}.down_proj"), block="mixer")


def build(factory: LayerFactory) -> Decoder:
    config, layers = factory.config, list[DecoderLayer]()
    assert isinstance(config, NemotronHConfig)
    factory.weights.registry.ignored_patterns.append(r"mtp\..*")
    for number in config.saved_range(factory.stage.layers):
        name, block = f"model.layers.{number}", config.blocks[number]
        norm = factory.norm(f"{name}.norm")
        if block == MAMBA:
            layers.append(DecoderLayer(norm, Mamba2Mixer(factory, f"{name}.mixer", config.mamba)))
        elif block == ATTENTION:
            attention = SelfAttention(
                factory, name, norm, "full", config.rope, False, rotary_dim=0, block="mixer", norm_name="norm"
            )
            layers.append(DecoderLayer(norm, attention))
        elif block == EXPERTS and config.experts:
            moe = _moe(factory, name, number, config.experts)
            layers[-1] = layers[-1]._replace(mlp_norm=norm._replace(fp8_output=False), mlp=moe)
        else:
            mlp = _mlp(factory, f"{name}.mixer", config.intermediate_size)
            layers[-1] = layers[-1]._replace(mlp_norm=norm, mlp=mlp)
    return Decoder(factory, layers, factory.norm("model.norm_f"), embedding="model.embeddings")


def _mlp(factory: LayerFactory, name: str, width: int) -> RowParallelLinear:
    inner, bias, squared_relu = factory.sharded_dim(width), factory.config.mlp_bias, factory.ops.squared_relu
    up = factory.column_parallel(name, bias, up_proj=inner)
    down = factory.row_parallel(f"{name}.down_proj", bias, inner)
    return lambda x, residual: down(squared_relu(up(x)), residual)


def _moe(factory: LayerFactory, layer: str, number: int, config: UngatedMoEConfig) -> RowParallelLinear:
    unreduced = copy(factory)  # whose layers leave their sums to the one all-reduce below
    unreduced.tp_group = replace(factory.tp_group, group=None)
    routed = _routed_experts(unreduced, layer, number, config.latent_size)
    shared = _mlp(unreduced, f"{layer}.mixer.shared_experts", config.dense_width)
    return factory.tp_group.with_all_reduce(lambda x, _: torch.cat([routed(x, None), shared(x, None)]))


def _routed_experts(factory: LayerFactory, layer: str, number: int, latent_size: int | None) -> RowParallelLinear:
    router, options = load_router(factory, layer, _MOE_NAMES), ExpertOptions("relu2", latent_size=latent_size)
    if not latent_size:
        return routed_experts(factory, layer, number, _MOE_NAMES, router, options)
    latent, whole = copy(factory), (latent_size, range(latent_size))
    latent.config = msgspec.structs.replace(factory.config, hidden_size=latent_size)
    experts = routed_experts(latent, layer, number, _MOE_NAMES, router, options)
    to_latent = factory.column_parallel(f"{layer}.mixer", False, fc1_latent_proj=whole)
    from_latent = factory.row_parallel(f"{layer}.mixer.fc2_latent_proj", False, whole)

    def run(x: Matrix, _: Tensor | None) -> Tensor:
        return from_latent(experts(to_latent(x), None, router_input=values_of(x)).sum(0), None)

    return run
