"""gpt-oss: attention with sinks, a short window on alternate layers, and experts with biases and clamping."""

from copy import copy
from dataclasses import replace

from kvrelay.checkpoint.families.gpt_oss import GptOssConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.moe import ClampedSwiGLU, ExpertOptions, MoEGate
from kvrelay.engine.layers.moe_block import expert_layer, expert_shard
from kvrelay.engine.weights.loader import ShardSpec


def build(factory: LayerFactory) -> Decoder:
    config, for_attention = factory.config, copy(factory)
    assert isinstance(config, GptOssConfig)
    if config.quantizes_only_experts and not factory.checkpoint.files:  # random weights have no formats of their own
        for_attention.weights = replace(factory.weights, quantization=None)
    layers = []
    for number in factory.stage.layers:
        name, kind = f"model.layers.{number}", config.kind_of(number)
        norm = factory.norm(f"{name}.input_layernorm")
        attention = SelfAttention(for_attention, name, norm, kind, config.rope, config.attention_bias, sinks=True)
        mlp_norm = factory.norm(f"{name}.post_attention_layernorm")._replace(fp8_output=False)
        layers.append(DecoderLayer(norm, attention, mlp_norm, _moe(factory, config, f"{name}.mlp", number)))
    return Decoder(factory, layers)


def _moe(factory: LayerFactory, config: GptOssConfig, name: str, number: int) -> RowParallelLinear:
    """Each matrix and bias is one tensor for all experts, in which gate and up rows alternate."""
    weights, shard = factory.weights, expert_shard(factory)
    count, width, hidden = config.experts.count, config.experts.width, config.hidden_size
    columns = config.expert_columns(shard)
    rows = range(2 * columns.start, 2 * columns.stop)
    gate_up, down = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
    specs = [
        [
            ShardSpec(f"{gate_up}.weight", (count, 2 * width, hidden), (range(n, n + 1), rows)),
            ShardSpec(f"{down}.weight", (count, hidden, width), (range(n, n + 1), range(hidden), columns)),
        ]
        for n in range(count)
    ]
    router = MoEGate(
        weights.load(f"{name}.router.weight", (count, hidden)),
        bias=None,
        logit_bias=weights.load(f"{name}.router.bias", (count,)),
    )
    weights.registry.shapes[f"{down}_bias"] = count, hidden
    options = ExpertOptions(
        ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit),
        gate_up_bias=weights.load(f"{gate_up}_bias", (count, 2 * width), range(count), rows),
        down_bias=None if shard.rank else weights.load(f"{down}_bias", (count, hidden)),
    )
    scheme = weights.choose_scheme(specs[0])
    moe = expert_layer(factory, number, config.sharded(shard).experts, router, specs, scheme, options)
    for tensor in gate_up, down:  # `transformers` holds them as [experts, inputs, outputs]
        weights.registry.add_transposed_alias(tensor, f"{tensor}.weight")
    return factory.tp_group.with_all_reduce(moe)
