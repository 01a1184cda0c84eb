"""Ministral 3: Llama, with queries that are scaled by their position."""

from torch import Tensor

from kvrelay.checkpoint.families.mistral3 import Ministral3Config
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.query_scaling import query_scaler
from kvrelay.engine.quantization import Matrix


def build(factory: LayerFactory) -> Decoder:
    config = factory.config
    assert isinstance(config, Ministral3Config)
    return Decoder(factory, [_layer(factory, config, number) for number in factory.stage.layers])


def _layer(factory: LayerFactory, config: Ministral3Config, number: int) -> DecoderLayer:
    name = f"model.layers.{number}"
    norm = factory.norm(f"{name}.input_layernorm")
    return DecoderLayer(norm, _Attention(factory, config, name, number, norm), *normed_mlp(factory, name, number))


class _Attention(SelfAttention):
    def __init__(self, factory: LayerFactory, config: Ministral3Config, layer: str, number: int, norm: RMSNorm) -> None:
        super().__init__(factory, layer, norm, config.kind_of(number), config.rope, qkv_bias=False)
        self._heads = len(factory.tp_group.shard.part(config.num_attention_heads))
        self._scaler = query_scaler(factory, config.query_scaling)

    def project(self, x: Matrix, batch: ForwardBatch) -> Tensor:
        qkv = super().project(x, batch)
        if self._scaler:
            self._scaler.scale(qkv[:, : self._heads])
        return qkv
