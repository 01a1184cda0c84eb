"""Gemma 2 and Gemma 3, which normalise what each block puts out as well as what it takes in."""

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
    def __init__(self, parts: Parts, layers: list[Layer], norm: Norm) -> None:
        super().__init__(parts, layers, norm)
        self._scale = torch.tensor(self.config.hidden_size**0.5).to(self.embedding.dtype).item()  # as in `transformers`

    def look_up(self, tokens: Tensor) -> Tensor:
        """Embeddings that a request brings along have been scaled already."""
        return super().look_up(tokens).mul_(self._scale)


def build(parts: Parts) -> Gemma:
    config = parts.config
    assert isinstance(config, GemmaConfig)
    if parts.sizes.precision.dtype == torch.float16:
        raise StartupError(f"--dtype float16 does not work with {config.model_type}: its activations would overflow")
    parts.weights.places.unused.append(r"(vision_tower|multi_modal_projector)\..*")
    layers = [_layer(parts, config, number) for number in range(config.num_hidden_layers)]
    return Gemma(parts, layers, _norm(parts, "model.norm", _after_mlp(len(layers) - 1)))


def _layer(parts: Parts, config: GemmaConfig, number: int) -> Layer:
    name, kind, rope = f"model.layers.{number}", config.kind_of(number), config.rope_of(number)
    head_norm = None if config.model_type == "gemma2" else _head_norm(parts, f"{name}.self_attn")
    attention = SelfAttention(parts, f"{name}.self_attn", kind, rope, config.attention_bias, head_norm)
    attention.output = _held_back(attention.output)
    return Layer(
        _norm(parts, f"{name}.input_layernorm", _after_mlp(number - 1) if number else None),
        attention,
        _norm(parts, f"{name}.pre_feedforward_layernorm", f"{name}.post_attention_layernorm"),
        _held_back(dense_mlp(parts, f"{name}.mlp", config.intermediate_size)),
    )


def _after_mlp(number: int) -> str:
    return f"model.layers.{number}.post_feedforward_layernorm"


def _norm(parts: Parts, name: str, after_last_block: str | None) -> Norm:
    """One block's closing norm is done in the same pass as the next one's opening norm."""
    norm = parts.norm(name)
    closing = _gain(parts, parts.norm(after_last_block).weight) if after_last_block else None
    return norm._replace(weight=_gain(parts, norm.weight), of_parts=closing)


def _head_norm(parts: Parts, name: str) -> HeadNorm:
    query, key, eps = parts.head_norm(name)
    return HeadNorm(_gain(parts, query), _gain(parts, key), eps)


def _gain(parts: Parts, weight: Tensor) -> Tensor:
    """In float32, as 16 bits would lose most of a small weight."""
    return parts.weights.derived(lambda each: 1 + each.float(), weight)


def _held_back(block: Adding) -> Adding:
    """Nothing may reach the residual before it has been normalised."""
    return lambda x, _: block(x, None)
