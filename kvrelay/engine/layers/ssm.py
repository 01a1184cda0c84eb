"""Mamba-2's state space model (SSM): the backend interface, and the torch backend.

A short causal convolution over the tokens gives x, B and C. With its own time step dt, each head then computes

    state = exp(dt * A) * state + dt * outer(x, B)
    y = state @ C + D * x
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.batch import MetadataBuilder
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.recurrent import MIN_LOG_DECAY, ConvWeights, TorchRecurrence, decay

GroupMeanReduce = Callable[[Tensor], Tensor]  # turns a rank's mean squares, [rows, groups], into those of whole groups


class SsmParams(NamedTuple):
    """A layer's SSM and convolution weights, in float32."""

    conv: ConvWeights
    dt_bias: Tensor  # [heads]
    A: Tensor  # [heads], negative
    D: Tensor  # [heads]


class SsmBackend(MetadataBuilder, ABC):
    """The convolution, SSM and gated norm of all Mamba-2 layers of a model."""

    @abstractmethod
    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        """Returns y, [rows, inner_size], from the `in_proj` output, and updates `cache`, [slice, page, value]."""

    @abstractmethod
    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        """RMSNorm of y * silu(gate), group by group. `reduce_means` is given if ranks share a group."""


class TorchSsm(TorchRecurrence, SsmBackend):
    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        shape, by_head = self.shape, (self.shape.slices, -1)
        x, b, c = self.convolve(projected, params.conv, cache)
        x = x.unflatten(2, (-1, shape.d_head))
        dt = functional.softplus(projected[:, shape.in_proj_size - shape.n_heads : shape.in_proj_size] + params.dt_bias)
        decays = (dt * params.A).clamp_(min=MIN_LOG_DECAY).unflatten(1, by_head)
        inputs, y = x * dt.unflatten(1, by_head)[..., None], torch.mul(x, params.D.view(*by_head, 1))

        for rows, before, state in self.chunks(cache, -1, shape.d_head, shape.d_state):
            advance = _state_update if rows.stop == rows.start + 1 else _chunk_scan
            y[rows] += advance(before, state, inputs[rows], decays[rows], b[rows], c[rows])
        return y.flatten(1).to(projected.dtype)

    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        gated = functional.silu(projected[:, : y.shape[1]].float()).mul_(y).unflatten(1, (self.shape.n_groups, -1))
        means = gated.square().mean(2)
        scales = torch.rsqrt((reduce_means(means) if reduce_means else means) + norm.eps)
        return torch.mul(gated, scales[..., None]).flatten(1).mul_(norm.weight).to(y.dtype)


def _state_update(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Advances `before` by one token into `state`, which may be the same tensor. Returns state @ C.

    states: [slice, head, d_head, d_state]; inputs, which are dt * x: [token, slice, head, d_head]
    decays, as logs: [token, slice, head]; b and c: [token, slice, d_state]
    """
    torch.mul(before, decays[0, :, :, None, None].exp(), out=state).addcmul_(inputs[0, ..., None], b[0, :, None, None])
    return (c[0, :, None] @ state.flatten(1, 2).mT).view(inputs.shape)  # several times faster than state @ c


def _chunk_scan(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`_state_update` for a chunk, as GEMMs (SSD): the tokens attend to each other, and read `before`, decayed."""
    inputs, b, c = inputs.permute(1, 2, 0, 3), b.transpose(0, 1), c.transpose(0, 1)  # tokens become dimension -2
    totals = decays.permute(1, 2, 0).cumsum(2)[..., None]
    weights = decay(totals - totals.mT).mul_((c @ b.mT).tril_()[:, None])
    y = (weights @ inputs).addcmul_(decay(totals), (before.flatten(1, 2) @ c.mT).unflatten(1, state.shape[1:3]).mT)
    added = (inputs * decay(totals[:, :, -1:] - totals)).mT.flatten(1, 2) @ b
    torch.addcmul(added.view(state.shape), before, decay(totals[:, :, -1:]), out=state)
    return y.permute(2, 0, 1, 3)
