"""Qwen4's gated residual (a hyper-connection): the residual is several streams, each of the hidden size.

A block reads the mean of the normalized streams, each value under a gate of low rank. Its output is added to every
stream, times a rate for that stream. Both the gates and the rates are computed from the normalized streams.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.qwen4 import Qwen4Config
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import values_of
from kvrelay.engine.weights.loader import ShardSpec


class BlockOutput(NamedTuple):
    """What a block has yet to add to the streams."""

    partials: Tensor  # [splits, rows, hidden]
    rate_logits: Tensor  # [rows, streams]; a rate is twice the sigmoid


class GatedResidual:
    """The connection before one block, or before the head. Every rank holds all of it, and it is never quantized."""

    def __init__(self, factory: LayerFactory, name: str, config: Qwen4Config, has_block: bool = True) -> None:
        weights, width, self._rank = factory.weights, config.hc_count * config.hidden_size, config.hc_lowrank
        self.norm = stream_norm(factory, f"{name}.hc_norm", config)
        down = [ShardSpec(f"{name}.input_mix_weight_down.weight", (self._rank, width))]
        down += [ShardSpec(f"{name}.block_inject_weight.weight", (config.hc_count, width))] * has_block
        padding = -sum(spec.shape[0] for spec in down) % 8  # tensor cores need aligned rows of outputs
        zeros = torch.zeros(padding, width, dtype=weights.dtype, device=weights.device)
        self._down = values_of(weights.load_fused([*down, zeros]).matrix)
        self._up = weights.load(f"{name}.input_mix_weight_up.weight", (width, self._rank))
        self._add_and_norm, self._gated_mean = stream_ops(factory)

    def read(self, streams: Tensor, before: BlockOutput | None) -> tuple[Tensor, Tensor]:
        """Adds the block before to `streams`, [rows, streams, hidden]. Returns this block's input and rate logits."""
        normed, count = self._add_and_norm(streams, before, self.norm), streams.shape[1]
        projected = functional.linear(normed.flatten(1), self._down).div_(count)
        gate_logits = functional.linear(functional.silu(projected[:, : self._rank]), self._up)
        return self._gated_mean(normed, gate_logits.view_as(normed)), projected[:, self._rank : self._rank + count]


def stream_norm(factory: LayerFactory, name: str, config: Qwen4Config) -> RMSNorm:
    """A zero-centered RMSNorm of each stream, with weights for each."""
    weight = factory.weights.load(f"{name}.weight", (config.hc_count * config.hidden_size,))
    return RMSNorm(factory.one_plus(weight), config.rms_norm_eps)


def stream_ops(
    factory: LayerFactory,
) -> tuple[Callable[[Tensor, BlockOutput | None, RMSNorm], Tensor], Callable[[Tensor, Tensor], Tensor]]:
    """The two functions below, or their kernels."""
    if not factory.has_kernels:
        return add_and_norm, gated_mean
    from kvrelay.engine.kernels import gated_residual as kernels

    return kernels.add_and_norm, kernels.gated_mean


def add_and_norm(streams: Tensor, block: BlockOutput | None, norm: RMSNorm) -> Tensor:
    """Adds a block's output to the streams in place, and returns the RMSNorm of each."""
    if block:
        streams.addcmul_(block.partials.sum(0)[:, None], block.rate_logits.sigmoid()[..., None], value=2)
    normed = functional.rms_norm(streams.float(), streams.shape[2:], eps=norm.eps)
    return normed.mul_(norm.weight.view(streams.shape[1:])).to(streams.dtype)


def gated_mean(normed: Tensor, gate_logits: Tensor) -> Tensor:
    return gate_logits.sigmoid_().mul_(normed).mean(1)
