"""Gemma 2 and Gemma 3, which normalize each block's output as well as its input."""

import torch
from torch import Tensor

from kvrelay.checkpoint.families.gemma import GemmaConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, dense_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.protocol.errors import StartupError


class Gemma(Decoder):
    def __init__(self, factory: LayerFactory, layers: list[DecoderLayer], norm: RMSNorm) -> None:
        super().__init__(factory, layers, norm)
        self._scale = (
            torch.tensor(self.config.hidden_size**0.5).to(factory.weights.dtype).item()
        )  # as in `transformers`

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Scales only the looked-up embeddings. A request's input embeddings are already scaled."""
        return super().embed_tokens(tokens).mul_(self._scale)


def build(factory: LayerFactory) -> Gemma:
    config = factory.config
    assert isinstance(config, GemmaConfig)
    refuse_float16(factory)
    layers = [_layer(factory, config, number) for number in factory.stage.layers]
    return Gemma(factory, layers, _norm(factory, "model.norm", _post_mlp_norm_name(factory.stage.layers[-1])))


def refuse_float16(factory: LayerFactory) -> None:
    if factory.sizes.precision.dtype == torch.float16:
        family = factory.config.model_type
        raise StartupError(f"--dtype float16 does not work with {family}: its activations would overflow")


def _layer(factory: LayerFactory, config: GemmaConfig, number: int) -> DecoderLayer:
    name, kind, rope = f"model.layers.{number}", config.kind_of(number), config.rope_of(number)
    qk_norm = None if config.model_type == "gemma2" else factory.qk_norm(f"{name}.self_attn", zero_centered=True)
    post_norm_name = _post_mlp_norm_name(number - 1) if number - 1 in factory.stage.layers else None
    norm = _norm(factory, f"{name}.input_layernorm", post_norm_name)
    attention = SelfAttention(factory, name, norm, kind, rope, config.attention_bias, qk_norm)
    attention.output = without_residual(attention.output)
    return DecoderLayer(
        norm,
        attention,
        _norm(factory, f"{name}.pre_feedforward_layernorm", f"{name}.post_attention_layernorm"),
        without_residual(dense_mlp(factory, f"{name}.mlp", config.intermediate_size)),
    )


def _post_mlp_norm_name(number: int) -> str:
    return f"model.layers.{number}.post_feedforward_layernorm"


def _norm(factory: LayerFactory, name: str, post_norm_name: str | None) -> RMSNorm:
    """A block's input norm, fused with the previous block's output norm."""
    norm = factory.norm(name)
    post_weight = factory.one_plus(factory.norm(post_norm_name).weight) if post_norm_name else None
    return norm._replace(weight=factory.one_plus(norm.weight), post_norm_weight=post_weight)


def without_residual(block: RowParallelLinear) -> RowParallelLinear:
    """Keeps a block from accumulating into the residual: its output has to be normalized first."""
    return lambda x, _: block(x, None)
