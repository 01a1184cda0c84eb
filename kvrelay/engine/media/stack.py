"""The layers that both kinds of encoder are made of. Every rank has all of them, and none is rounded to FP8."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvrelay.checkpoint.encoders import MediaEncoder
from kvrelay.engine.layers.fp8 import values_of
from kvrelay.engine.weights import Read, Weights

Function = Callable[[Tensor], Tensor]

# Not cuDNN, which would build a new plan for each audio length while the step loop waits.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Spelling(NamedTuple):
    """The names of an encoder layer's modules in a checkpoint."""

    attention_norm: str
    mlp_norm: str
    mlp: str
    biased: str  # which of q, k and v have a bias


class _Layer(NamedTuple):
    attention_norm: Function
    qkv: Function
    output: Function
    mlp_norm: Function
    up: Function
    down: Function


class Stack:
    """Pre-norm transformer encoder layers, with bidirectional attention."""

    def __init__(self, weights: Weights, encoder: MediaEncoder, name: str, names: Spelling) -> None:
        self._heads = encoder.num_attention_heads
        self._approximation = "none" if encoder.hidden_act == "gelu" else "tanh"
        self._layers = [_layer(weights, encoder, f"{name}.{n}", names) for n in range(encoder.num_hidden_layers)]

    def __call__(self, x: Tensor) -> Tensor:
        """Transforms `x`, [pieces, positions, hidden], in place."""
        with sdpa_kernel(_ATTENTION):
            for layer in self._layers:
                qkv = layer.qkv(layer.attention_norm(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
                x += layer.output(functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
                x += layer.down(functional.gelu(layer.up(layer.mlp_norm(x)), approximate=self._approximation))
        return x


def linear(weights: Weights, name: str, *shape: int, bias: bool = True) -> Function:
    """A linear layer, or a convolution on unfolded input: cuDNN would build plans, and round float32 to TF32."""
    weight = weights.take(f"{name}.weight", shape).flatten(1)
    return partial(functional.linear, weight=weight, bias=weights.take(f"{name}.bias", shape[:1]) if bias else None)


def norm(weights: Weights, name: str, encoder: MediaEncoder) -> Function:
    shape = (encoder.hidden_size,)
    weight, bias = weights.take(f"{name}.weight", shape), weights.take(f"{name}.bias", shape)
    return partial(functional.layer_norm, normalized_shape=shape, weight=weight, bias=bias, eps=encoder.layer_norm_eps)


def _layer(weights: Weights, encoder: MediaEncoder, name: str, names: Spelling) -> _Layer:
    hidden, inner = encoder.hidden_size, encoder.intermediate_size
    parts = {part: f"{name}.self_attn.{part}_proj" for part in "qkv"}
    qkv = weights.stacked([Read(f"{each}.weight", (hidden, hidden)) for each in parts.values()])
    zeros = torch.zeros(hidden, dtype=weights.dtype, device=weights.device)
    biases = [Read(f"{each}.bias", (hidden,)) if part in names.biased else zeros for part, each in parts.items()]
    return _Layer(
        norm(weights, f"{name}.{names.attention_norm}", encoder),
        partial(functional.linear, weight=values_of(qkv.matrix), bias=values_of(weights.stacked(biases).matrix)),
        linear(weights, f"{name}.self_attn.out_proj", hidden, hidden),
        norm(weights, f"{name}.{names.mlp_norm}", encoder),
        linear(weights, f"{name}.{names.mlp}fc1", inner, hidden),
        linear(weights, f"{name}.{names.mlp}fc2", hidden, inner),
    )
