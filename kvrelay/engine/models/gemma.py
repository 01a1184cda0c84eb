"""Gemma 2 and Gemma 3, which normalize each block's output as well as its input."""

import torch
from torch import Tensor

from kvrelay.checkpoint.families.gemma import GemmaConfig
from kvrelay.engine.layers.blocks import SelfAttention, dense_mlp
from kvrelay.engine.layers.decoder import Decoder, Layer
from kvrelay.engine.layers.ops import Adding, Norm
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.rope import HeadNorm
from kvrelay.protocol.errors import StartupError


class Gemma(Decoder):
    def __init__(self, factory: Parts, layers: list[Layer], norm: Norm) -> None:
        super().__init__(factory, layers, norm)
        self._scale = torch.tensor(self.config.hidden_size**0.5).to(self.embedding.dtype).item()  # as in `transformers`

    def look_up(self, tokens: Tensor) -> Tensor:
        """Scales only the looked-up embeddings. A request's input embeddings are already scaled."""
        return super().look_up(tokens).mul_(self._scale)


def build(factory: Parts) -> Gemma:
    config = factory.config
    assert isinstance(config, GemmaConfig)
    if factory.sizes.precision.dtype == torch.float16:
        raise StartupError(f"--dtype float16 does not work with {config.model_type}: its activations would overflow")
    factory.weights.places.unused.append(r"(vision_tower|multi_modal_projector)\..*")
    layers = [_layer(factory, config, number) for number in range(config.num_hidden_layers)]
    return Gemma(factory, layers, _norm(factory, "model.norm", _post_mlp_norm_name(len(layers) - 1)))


def _layer(factory: Parts, config: GemmaConfig, number: int) -> Layer:
    name, kind, rope = f"model.layers.{number}", config.kind_of(number), config.rope_of(number)
    qk_norm = None if config.model_type == "gemma2" else _qk_norm(factory, f"{name}.self_attn")
    attention = SelfAttention(factory, f"{name}.self_attn", kind, rope, config.attention_bias, qk_norm)
    attention.output = _without_residual(attention.output)
    return Layer(
        _norm(factory, f"{name}.input_layernorm", _post_mlp_norm_name(number - 1) if number else None),
        attention,
        _norm(factory, f"{name}.pre_feedforward_layernorm", f"{name}.post_attention_layernorm"),
        _without_residual(dense_mlp(factory, f"{name}.mlp", config.intermediate_size)),
    )


def _post_mlp_norm_name(number: int) -> str:
    return f"model.layers.{number}.post_feedforward_layernorm"


def _norm(factory: Parts, name: str, post_norm_name: str | None) -> Norm:
    """A block's input norm, fused with the previous block's output norm."""
    norm = factory.norm(name)
    post_weight = _one_plus(factory, factory.norm(post_norm_name).weight) if post_norm_name else None
    return norm._replace(weight=_one_plus(factory, norm.weight), of_parts=post_weight)


def _qk_norm(factory: Parts, name: str) -> HeadNorm:
    query, key, eps = factory.head_norm(name)
    return HeadNorm(_one_plus(factory, query), _one_plus(factory, key), eps)


def _one_plus(factory: Parts, weight: Tensor) -> Tensor:
    """Gemma's norms multiply by 1 + weight. That is kept in float32, as 16 bits would lose most of a small weight."""
    return factory.weights.derived(lambda each: 1 + each.float(), weight)


def _without_residual(block: Adding) -> Adding:
    """Keeps a block from accumulating into the residual: its output has to be normalized first."""
    return lambda x, _: block(x, None)
