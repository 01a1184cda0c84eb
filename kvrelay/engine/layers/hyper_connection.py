"""DeepSeek's manifold-constrained hyper-connections (mHC): the residual is several streams, each of the hidden size.

A block reads a weighted sum of the streams. After it, each stream becomes a mix of all streams plus a multiple of the
block's output. All weights are computed from the normalized streams, and Sinkhorn's iteration makes the rows and the
columns of the mix add up to 1.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.deepseek_v4 import DeepseekV4Config
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm, rms_norm


class HyperConnection(NamedTuple):
    """The connection before one block, or before the head. Every rank holds all of it, in float32.

    Its logits are a read gate for each stream. Before a block, a write gate for each and the mix follow.
    """

    weight: Tensor  # [logits, streams * hidden]
    bias: Tensor  # [logits]
    scales: Tensor  # of the logits of each kind
    norm: RMSNorm  # of what is read
    eps: float
    sinkhorn_iterations: int

    @property
    def has_block(self) -> bool:
        return len(self.scales) > 1


class Residual(NamedTuple):
    """The streams, and what a block that has read them has yet to add."""

    streams: Tensor  # [rows, streams, hidden]
    mix: Tensor | None = None  # [rows, 1 + streams, streams]: how much each stream gets of the block and of each stream
    partials: Tensor | None = None  # [splits, rows, hidden], of the block's output


def load_hyper_connection(factory: LayerFactory, prefix: str, norm: RMSNorm, has_block: bool = True) -> HyperConnection:
    config, weights = factory.config, replace(factory.weights, dtype=torch.float32)
    assert isinstance(config, DeepseekV4Config)
    logits = config.hc_mult * (2 + config.hc_mult if has_block else 1)
    return HyperConnection(
        weight=weights.load(f"{prefix}fn", (logits, config.hc_mult * config.hidden_size)),
        bias=weights.load(f"{prefix}base", (logits,)),
        scales=weights.load(f"{prefix}scale", (3 if has_block else 1,)),
        norm=norm,
        eps=config.hc_eps,
        sinkhorn_iterations=config.hc_sinkhorn_iters,
    )


def read_streams(residual: Residual, connection: HyperConnection) -> tuple[Tensor, Residual]:
    """Adds the block before to the streams. Returns the next block's input, and the residual that awaits its output."""
    streams, dtype, count = residual.streams.float(), residual.streams.dtype, residual.streams.shape[1]
    if residual.mix is not None and residual.partials is not None:
        streams = residual.mix.mT @ torch.cat([residual.partials.sum(0, dtype=torch.float32)[:, None], streams], dim=1)
    flat, edges = streams.flatten(1), [count, 2 * count][: len(connection.scales) - 1]
    projected = functional.linear(functional.rms_norm(flat, flat.shape[1:], eps=connection.norm.eps), connection.weight)
    kinds = zip(
        projected.tensor_split(edges, dim=1), connection.scales, connection.bias.tensor_split(edges), strict=True
    )
    read, *others = (each * scale + bias for each, scale, bias in kinds)
    x = ((read.sigmoid() + connection.eps)[:, None] @ streams)[:, 0].to(dtype)
    mix = None
    if connection.has_block:
        write, between = others
        mix = torch.cat([2 * write.sigmoid()[:, None], _sinkhorn(between.unflatten(1, (count, -1)), connection)], dim=1)
    return rms_norm(x, connection.norm.weight, connection.norm.eps), Residual(streams.to(dtype), mix)


def _sinkhorn(logits: Tensor, connection: HyperConnection) -> Tensor:
    """Normalizes rows and columns in turn. The softmax is the first turn."""
    mix = logits.softmax(2).add_(connection.eps)
    for turn in range(1, 2 * connection.sinkhorn_iterations):
        mix /= mix.sum(2 - turn % 2, keepdim=True).add_(connection.eps)
    return mix
