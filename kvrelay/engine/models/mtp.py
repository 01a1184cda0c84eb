"""The multi-token prediction (MTP) layer of DeepSeek-V3, GLM and Qwen3.5: one more decoder layer of its family.

Its input is a projection of the next token's embedding and the target's final hidden state.
"""

from importlib import import_module

import torch
from torch import Tensor

from kvrelay.checkpoint.draft_heads import MTPConfig
from kvrelay.engine.layers.decoder import Decoder
from kvrelay.engine.layers.draft_head import ChainHead, whole_linear
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.models.qwen3_5 import zero_centered
from kvrelay.engine.quantization import Matrix


def build(factory: LayerFactory, target: Decoder) -> "MTP":
    config = factory.config
    assert isinstance(config, MTPConfig)
    return MTP(factory.with_config(config.decoder), config, target)


class MTP(ChainHead):
    def __init__(self, factory: LayerFactory, config: MTPConfig, target: Decoder) -> None:
        prefix, family = config.prefix, import_module(f"kvrelay.engine.models.{config.decoder.code}")
        if config.decoder.code == "qwen3_5":
            names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
            norms = [zero_centered(factory, factory.norm(f"{prefix}.{name}")) for name in names]
            layer = f"{prefix}.layers.0"
        else:
            norms = [factory.norm(f"{prefix}.{name}") for name in ("enorm", "hnorm", "shared_head.norm")]
            layer = prefix
        self._embedding_norm, self._state_norm, norm = norms
        self._projection = whole_linear(factory, config.projection, config.hidden_size, 2 * config.hidden_size)
        super().__init__(factory, config, target, family.decoder_layer(factory, config.decoder, 0, layer), norm)

    def combine(self, embeddings: Tensor, states: Tensor) -> tuple[Matrix, Tensor]:
        both = [self.normalize(embeddings, self._embedding_norm), self.normalize(states, self._state_norm)]
        residual = self._projection(torch.cat(both, dim=1))
        return self.ops.add_rms_norm(residual[None][:0], residual, self.layers[0].mixer_norm), residual
