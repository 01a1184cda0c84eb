"""What Mamba-2 computes between its two products, and how a CPU does it.

A short convolution over the tokens gives x, B and C. With its own time step t, each head then does

    state = exp(t * rate) * state + t * outer(x, B)
    y = state @ C + skip * x
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.batch import Layout
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.stops import prompt_stops, single_stops
from kvrelay.engine.planner import Plan, Planner
from kvrelay.kvcache.tail import ABSENT

Pooling = Callable[[Tensor], Tensor]  # from this rank's mean squares, as [rows, groups], to those of whole groups

_CHUNK = 64  # tokens
_FAINTEST = -50.0  # the log of a decay; fainter ones change nothing, and would make slow, subnormal numbers


class Dynamics(NamedTuple):
    """A layer's small weights, in float32. The channels are those of each slice in turn."""

    taps: Tensor  # [d_conv, channels]
    bias: Tensor  # [channels]
    step_bias: Tensor  # [heads]
    rate: Tensor
    skip: Tensor


def channel_columns(shape: Mamba) -> Tensor:
    """Where each channel's input is among a token's projections."""
    x = shape.width + torch.arange(shape.width).view(shape.slices, -1)
    vectors = 2 * shape.width + torch.arange(2 * shape.n_groups * shape.d_state).view(2, shape.n_groups, -1)
    return torch.cat([x, *vectors.repeat_interleave(shape.slices // shape.n_groups, dim=1)], dim=1).flatten()


class Recurrence(Planner, ABC):
    def __init__(self, shape: Mamba) -> None:
        self.shape = shape  # of one rank

    @abstractmethod
    def run(self, projected: Tensor, dynamics: Dynamics, cache: Tensor) -> Tensor:
        """y, as [rows, width]. The cache is [slice, page, value]."""

    @abstractmethod
    def gated_norm(self, y: Tensor, projected: Tensor, norm: Norm, pooling: Pooling | None) -> Tensor:
        """y * silu(gate), normalised by group."""


class TorchRecurrence(Recurrence):
    """It goes span by span, and works on each state where it lies, which keeps that in the processor's cache."""

    def __init__(self, shape: Mamba) -> None:
        super().__init__(shape)
        self._columns = channel_columns(shape)

    def plan(self, layout: Layout) -> Plan:
        pieces = []
        for row, source, *stops in (*single_stops(layout).tolist(), *prompt_stops(layout).tolist()):
            for end, page in zip(stops[::2], stops[1::2], strict=True):
                if end > row:
                    pieces.append((slice(row, end), source, page))
                    row, source = end, page
        return Plan({}, pieces)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._pieces: list[tuple[slice, int, int]] = loose  # rows, and the pages before and after them

    def run(self, projected: Tensor, dynamics: Dynamics, cache: Tensor) -> Tensor:
        shape, by_head = self.shape, (self.shape.slices, -1)
        states, histories = cache.transpose(0, 1).split(shape.state_values, dim=2)
        states = states.unflatten(2, (-1, shape.d_head, shape.d_state))
        histories = histories.unflatten(2, (-1, shape.channels)).transpose(1, 2)
        convolved = self._convolve(projected.index_select(1, self._columns).float(), dynamics, histories)
        x, b, c = convolved.split([shape.width // shape.slices, shape.d_state, shape.d_state], dim=2)
        x = x.unflatten(2, (-1, shape.d_head))
        steps = functional.softplus(
            projected[:, shape.projected - shape.n_heads : shape.projected] + dynamics.step_bias
        )
        decays = (steps * dynamics.rate).clamp_(min=_FAINTEST).unflatten(1, by_head)
        inputs, y = x * steps.unflatten(1, by_head)[..., None], torch.mul(x, dynamics.skip.view(*by_head, 1))

        for rows, source, page in self._pieces:
            state, before = states[page], states[source] if source != ABSENT else states[page].zero_()
            for start in range(rows.start, rows.stop, _CHUNK):
                chunk = slice(start, min(start + _CHUNK, rows.stop))
                advance = _one_token if chunk.stop == start + 1 else _several_tokens
                y[chunk] += advance(before, state, inputs[chunk], decays[chunk], b[chunk], c[chunk])
                before = state
        return y.flatten(1).to(projected.dtype)

    def gated_norm(self, y: Tensor, projected: Tensor, norm: Norm, pooling: Pooling | None) -> Tensor:
        gated = functional.silu(projected[:, : y.shape[1]].float()).mul_(y).unflatten(1, (self.shape.n_groups, -1))
        means = gated.square().mean(2)
        scales = torch.rsqrt((pooling(means) if pooling else means) + norm.eps)
        return torch.mul(gated, scales[..., None]).flatten(1).mul_(norm.weight).to(y.dtype)

    def _convolve(self, inputs: Tensor, dynamics: Dynamics, histories: Tensor) -> Tensor:
        """[rows, slice, channel]. `histories` is [page, d_conv - 1, slice, channel]."""
        inputs, kept = inputs.unflatten(1, histories.shape[2:]), histories.shape[1]
        out = dynamics.bias.view(inputs.shape[1:]).repeat(len(inputs), 1, 1)
        taps = dynamics.taps.view(-1, *inputs.shape[1:]).unbind()
        for rows, source, page in self._pieces:
            seen = torch.cat([histories[source] if source != ABSENT else histories[page].zero_(), inputs[rows]])
            histories[page], ours = seen[-kept:], out[rows]
            for first, tap in enumerate(taps):
                ours.addcmul_(seen[first : first + len(ours)], tap)
        return functional.silu(out, inplace=True)


def _one_token(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Takes `before` to `state`, which may be the same, and returns state @ C.

    states: [slice, head, d_head, d_state]; inputs, which are t * x: [token, slice, head, d_head]
    decays, as logs: [token, slice, head]; b and c: [token, slice, d_state]
    """
    torch.mul(before, decays[0, :, :, None, None].exp(), out=state).addcmul_(inputs[0, ..., None], b[0, :, None, None])
    return (c[0, :, None] @ state.flatten(1, 2).mT).view(inputs.shape)  # several times faster than state @ c


def _several_tokens(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The same in matrix products: the tokens attend to each other, and each reads what is left of `before`."""

    def faded(logs: Tensor) -> Tensor:
        return logs.clamp(_FAINTEST, 0).exp_()

    inputs, b, c = inputs.permute(1, 2, 0, 3), b.transpose(0, 1), c.transpose(0, 1)  # the tokens come last but one
    totals = decays.permute(1, 2, 0).cumsum(2)[..., None]
    weights = faded(totals - totals.mT).mul_((c @ b.mT).tril_()[:, None])
    y = (weights @ inputs).addcmul_(faded(totals), (before.flatten(1, 2) @ c.mT).unflatten(1, state.shape[1:3]).mT)
    added = (inputs * faded(totals[:, :, -1:] - totals)).mT.flatten(1, 2) @ b
    torch.addcmul(added.view(state.shape), before, faded(totals[:, :, -1:]), out=state)
    return y.permute(2, 0, 1, 3)
