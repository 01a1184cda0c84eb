"""EAGLE-3: one Llama or Qwen3 layer, whose attention reads the next token's embedding beside a hidden state.

That state is a projection of the inputs of three of the target's layers, and later the head's own output.
"""

import torch
from torch import Tensor

from kvrelay.checkpoint.draft_heads import Eagle3Config
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, normed_mlp
from kvrelay.engine.layers.draft_head import ChainHead, whole_linear
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm, rms_norm
from kvrelay.engine.quantization import Matrix


def build(factory: LayerFactory, target: Decoder) -> "Eagle3":
    config = factory.config
    assert isinstance(config, Eagle3Config)
    return Eagle3(factory.with_config(config.decoder), config, target)


class Eagle3(ChainHead):
    config: Eagle3Config

    def __init__(self, factory: LayerFactory, config: Eagle3Config, target: Decoder) -> None:
        weights, hidden = factory.weights, config.hidden_size
        name = "midlayer" if weights.source.has("midlayer.hidden_norm.weight") else "layers.0"
        self._fc = whole_linear(factory, "fc", hidden, config.input_size)
        self._fc_norms: list[Tensor] = []  # each for an equal part of the input
        if config.fc_norm:
            self._fc_norms = [weights.load(f"fc_norm.{n}.weight", (hidden,)) for n in range(len(config.target_layers))]
        elif config.norm_before_fc:
            self._fc_norms = [weights.load("input_norm.weight", (config.input_size,))]
        norm, self._state_norm = factory.norm(f"{name}.input_layernorm"), factory.norm(f"{name}.hidden_norm")
        both = RMSNorm(torch.cat([norm.weight, self._state_norm.weight]), norm.eps)  # bounds an FP8 cache's values
        qk_norm = factory.qk_norm(f"{name}.self_attn") if config.model_type == "qwen3" else None
        attention = SelfAttention(
            factory,
            name,
            both,
            "full",
            config.rope,
            config.attention_bias,
            qk_norm,
            input_size=2 * hidden,
            window=config.windows.get(0),
        )
        layer = DecoderLayer(norm, attention, *normed_mlp(factory, name, 0))
        super().__init__(factory, config, target, layer, factory.norm("norm"))

    def project(self, target_states: Tensor) -> Tensor:
        if norms := self._fc_norms:
            parts = zip(target_states.chunk(len(norms), dim=1), norms, strict=True)
            target_states = torch.cat([rms_norm(x, weight, self.config.rms_norm_eps) for x, weight in parts], dim=1)
        return self._fc(target_states)

    def combine(self, embeddings: Tensor, states: Tensor) -> tuple[Matrix, Tensor]:
        normalized = self.normalize(states, self._state_norm)
        x = torch.cat([self.normalize(embeddings, self.layers[0].mixer_norm), normalized], dim=1)
        return x, normalized if self.config.norm_before_residual else states

    def passed_on(self, residual: Tensor, normalized: Tensor) -> Tensor:
        return normalized if self.config.norm_output else residual
