"""Gemma 2 and Gemma 3, which normalize each block's output as well as its input."""

import torch
from torch import Tensor

from kvrelay.checkpoint.families.gemma import GemmaConfig
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, SelfAttention, dense_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import RowParallelLinear
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.protocol.errors import StartupError


class Gemma(Decoder):
    def __init__(self, factory: LayerFactory, layers: list[DecoderLayer], norm: RMSNorm) -> None:
        super().__init__(factory, layers, norm)
        self._scale = torch.tensor(self.config.hidden_size**0.5).to(self.embedding.dtype).item()  # as in `transformers`

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Scales only the looked-up embeddings. A request's input embeddings are already scaled."""
        return super().embed_tokens(tokens).mul_(self._scale)


def build(factory: LayerFactory) -> Gemma:
    config = factory.config
    assert isinstance(config, GemmaConfig)
    if factory.sizes.precision.dtype == torch.float16:
        raise StartupError(f"--dtype float16 does not work with {config.model_type}: its activations would overflow")
    factory.weights.registry.ignored_patterns.append(r"(vision_tower|multi_modal_projector)\..*")
    layers = [_layer(factory, config, number) for number in range(config.num_hidden_layers)]
    return Gemma(factory, layers, _norm(factory, "model.norm", _post_mlp_norm_name(len(layers) - 1)))


def _layer(factory: LayerFactory, config: GemmaConfig, number: int) -> DecoderLayer:
    name, kind, rope = f"model.layers.{number}", config.kind_of(number), config.rope_of(number)
    qk_norm = None if config.model_type == "gemma2" else _qk_norm(factory, f"{name}.self_attn")
    norm = _norm(factory, f"{name}.input_layernorm", _post_mlp_norm_name(number - 1) if number else None)
    attention = SelfAttention(factory, name, norm, kind, rope, config.attention_bias, qk_norm)
    attention.output = _without_residual(attention.output)
    return DecoderLayer(
        norm,
        attention,
        _norm(factory, f"{name}.pre_feedforward_layernorm", f"{name}.post_attention_layernorm"),
        _without_residual(dense_mlp(factory, f"{name}.mlp", config.intermediate_size)),
    )


def _post_mlp_norm_name(number: int) -> str:
    return f"model.layers.{number}.post_feedforward_layernorm"


def _norm(factory: LayerFactory, name: str, post_norm_name: str | None) -> RMSNorm:
    """A block's input norm, fused with the previous block's output norm."""
    norm = factory.norm(name)
    post_weight = _one_plus(factory, factory.norm(post_norm_name).weight) if post_norm_name else None
    return norm._replace(weight=_one_plus(factory, norm.weight), post_norm_weight=post_weight)


def _qk_norm(factory: LayerFactory, name: str) -> QKNorm:
    query, key, eps = factory.qk_norm(name)
    return QKNorm(_one_plus(factory, query), _one_plus(factory, key), eps)


def _one_plus(factory: LayerFactory, weight: Tensor) -> Tensor:
    """Gemma's norms multiply by 1 + weight. That is kept in float32, as 16 bits would lose most of a small weight."""
    return factory.weights.derived(lambda each: 1 + each.float(), weight)


def _without_residual(block: RowParallelLinear) -> RowParallelLinear:
    """Keeps a block from accumulating into the residual: its output has to be normalized first."""
    return lambda x, _: block(x, None)
