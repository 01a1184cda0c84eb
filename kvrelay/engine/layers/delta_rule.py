"""The gated delta rule: the backend interface, and the torch backend.

A short causal convolution over the tokens gives values, keys and queries, as it gives x, B and C in Mamba-2. Keys and
queries are scaled to unit length. With its own time step dt and its rate beta, each head then computes

    state = exp(dt * A) * state
    state = state + outer(key, beta * (value - key @ state))
    y = rms_norm(query @ state / sqrt(d_state)) * silu(gate)

A slice of the cache is one value head, whose state is [d_state, d_head].
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.batch import MetadataBuilder
from kvrelay.engine.layers.norm import RMSNorm, rms_norm
from kvrelay.engine.layers.recurrent import MIN_LOG_DECAY, ConvWeights, TorchRecurrence, decay

L2_NORM_EPS = 1e-6  # added to the squared length of a key or a query

Gate = Literal["silu", "sigmoid"]  # the activation of the output gate


class DeltaParams(NamedTuple):
    """A layer's weights between its two large projections."""

    conv: ConvWeights
    ab_weight: Tensor  # [2 * heads, hidden]: projects the layer's input to the raw dt of each head, then the raw beta
    dt_bias: Tensor  # [heads], float32
    A: Tensor  # [heads], float32, negative
    norm: RMSNorm  # of one head's output
    gate: Gate = "silu"


class DeltaRuleBackend(MetadataBuilder, ABC):
    """The convolution, delta rule and gated norm of all gated delta net layers of a model."""

    @abstractmethod
    def run(self, x: Tensor, projected: Tensor, params: DeltaParams, cache: Tensor) -> Tensor:
        """Returns y, [rows, inner_size], and updates `cache`, [head, page, value].

        `x` is the layer's input, and `projected` has its gates, values, keys and queries, in this order.
        """


class TorchDeltaRule(TorchRecurrence, DeltaRuleBackend):
    def run(self, x: Tensor, projected: Tensor, params: DeltaParams, cache: Tensor) -> Tensor:
        shape = self.shape
        values, keys, queries = (each.transpose(0, 1) for each in self.convolve(projected, params.conv, cache))
        keys, queries = _unit_length(keys), _unit_length(queries).mul_(shape.d_state**-0.5)
        raw_dt, raw_beta = functional.linear(x, params.ab_weight).float().chunk(2, dim=1)
        decays = (functional.softplus(raw_dt + params.dt_bias) * params.A).clamp_(min=MIN_LOG_DECAY)
        by_token = queries, keys, values, decays.T[..., None], raw_beta.sigmoid().T[..., None]

        y = values.new_empty(len(x), shape.n_heads, shape.d_head)
        for rows, before, state in self.chunks(cache, shape.d_state, shape.d_head):
            advance = _state_update if rows.stop == rows.start + 1 else _chunk_scan
            y[rows] = advance(before, state, *(each[:, rows] for each in by_token)).transpose(0, 1)
        gates = (functional.silu if params.gate == "silu" else torch.sigmoid)(projected[:, : shape.inner_size].float())
        return gates.mul_(rms_norm(y, params.norm.weight, params.norm.eps).flatten(1)).to(projected.dtype)


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def _state_update(
    before: Tensor, state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, betas: Tensor
) -> Tensor:
    """Advances `before` by one token into `state`, which may be the same tensor. Returns query @ state.

    states: [head, d_state, d_head]; queries, keys and values: [head, token, size]
    decays, as logs, and betas: [head, token, 1]
    """
    torch.mul(before, decays.exp(), out=state)
    return queries @ state.addcmul_(keys.mT, betas * (values - keys @ state))


def _chunk_scan(
    before: Tensor, state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, betas: Tensor
) -> Tensor:
    """`_state_update` for a chunk, as GEMMs.

    A token's update, beta * (value - key @ state), depends linearly on those before it. So a triangular system gives
    all updates at once, and the tokens then attend to them.
    """
    totals = decays.cumsum(1)
    between, since_start = decay(totals - totals.mT).tril_(), decay(totals)
    errors = values - since_start * (keys @ before)
    system = (keys @ keys.mT).mul_(between).mul_(betas)
    updates = torch.linalg.solve_triangular(system, errors.mul_(betas), upper=False, unitriangular=True)
    y = torch.baddbmm(since_start * (queries @ before), (queries @ keys.mT).mul_(between), updates)
    torch.addcmul((keys * between[:, -1:].mT).mT @ updates, before, since_start[:, -1:], out=state)
    return y
