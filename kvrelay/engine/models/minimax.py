"""MiniMax-M2: attention whose QK norm spans all heads, partial RoPE, and experts in every layer."""

from torch import Tensor

from kvrelay.checkpoint.families.glm import PartialRopeConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.moe_block import MIXTRAL_MOE_NAMES
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.layers.wide_qk_norm import WideQKNorm
from kvrelay.engine.quantization import Matrix

_MOE_NAMES = MIXTRAL_MOE_NAMES._replace(bias_in_block=True)


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, PartialRopeConfig)
    return Decoder(factory, [_layer(factory, config, number) for number in factory.stage.layers])


def _layer(factory: LayerFactory, config: PartialRopeConfig, number: int) -> DecoderLayer:
    name = f"model.layers.{number}"
    norm = factory.norm(f"{name}.input_layernorm")
    return DecoderLayer(norm, _Attention(factory, config, name, norm), *normed_mlp(factory, name, number, _MOE_NAMES))


class _Attention(SelfAttention):
    def __init__(self, factory: LayerFactory, config: PartialRopeConfig, layer: str, norm: RMSNorm) -> None:
        query, key = (
            factory.weights.load(f"{layer}.self_attn.{each}_norm.weight", (heads * config.head_dim,))
            for each, heads in (("q", config.num_attention_heads), ("k", config.num_key_value_heads))
        )
        qk_norm = QKNorm(query, key, config.rms_norm_eps)
        super().__init__(factory, layer, norm, "full", config.rope, False, qk_norm, rotary_dim=config.rotary_dim)
        # The base class bounds the keys of an FP8 cache by the norm, but must not apply it head by head.
        self._qk_norm, self._wide_norm = None, WideQKNorm(factory, qk_norm)

    def project(self, x: Matrix, batch: ForwardBatch) -> Tensor:
        qkv = super().project(x, batch)
        self._wide_norm(qkv.flatten(1))
        return qkv
