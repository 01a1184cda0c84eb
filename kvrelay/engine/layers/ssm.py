"""Mamba-2's state space model (SSM): the backend interface, the state tables of a step, and the torch backend.

A short causal convolution over the tokens gives x, B and C. With its own time step dt, each head then computes

    state = exp(dt * A) * state + dt * outer(x, B)
    y = state @ C + D * x
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import MambaConfig
from kvrelay.engine.batch import HostBatch, Ints, MetadataBuilder, StepMetadata
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.kvcache.state_pool import ABSENT

# A state table has a line for each span: its first row, and the page of the state pool that it starts from (`ABSENT`
# for a zero state). Then come its state checkpoints, each the row after it and the page to write. Padding is all 0.
DECODE_COLUMNS = 2 + 2
PREFILL_COLUMNS = 2 + 2 * 4  # the page that it starts in, a saved prefix, the last whole page, the last partial one

_CHUNK = 64  # tokens
_MIN_LOG_DECAY = -50.0  # smaller decays change nothing, and would make slow subnormal numbers


GroupMeanReduce = Callable[[Tensor], Tensor]  # turns a rank's mean squares, [rows, groups], into those of whole groups


class SsmParams(NamedTuple):
    """A layer's SSM and convolution weights, in float32. Channels are ordered slice by slice."""

    conv_weight: Tensor  # [d_conv, channels]
    conv_bias: Tensor  # [channels]
    dt_bias: Tensor  # [heads]
    A: Tensor  # [heads], negative
    D: Tensor  # [heads]


class SsmBackend(MetadataBuilder, ABC):
    """The convolution, SSM and gated norm of all Mamba-2 layers of a model."""

    def __init__(self, shape: MambaConfig) -> None:
        self.shape = shape  # of one rank

    @abstractmethod
    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        """Returns y, [rows, inner_size], from the `in_proj` output, and updates `cache`, [slice, page, value]."""

    @abstractmethod
    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        """RMSNorm of y * silu(gate), group by group. `reduce_means` is given if ranks share a group."""


def channel_columns(shape: MambaConfig) -> Tensor:
    """For each convolution channel, the column of the `in_proj` output that feeds it."""
    x = shape.inner_size + torch.arange(shape.inner_size).view(shape.slices, -1)
    vectors = 2 * shape.inner_size + torch.arange(2 * shape.n_groups * shape.d_state).view(2, shape.n_groups, -1)
    return torch.cat([x, *vectors.repeat_interleave(shape.slices // shape.n_groups, dim=1)], dim=1).flatten()


def decode_state_table(batch: HostBatch) -> Ints:
    """The state table of the spans of one token, which have one checkpoint each."""
    pages = batch.pages[batch.state_offsets + batch.starts // batch.page_size]
    table: Ints = np.stack([batch.first_rows, _initial_pages(batch), batch.first_rows + 1, pages], axis=1)
    return table.compress(batch.counts == 1, axis=0)


def prefill_state_table(batch: HostBatch) -> Ints:
    """The state table of the spans of several tokens."""
    spans, size = np.flatnonzero(batch.counts > 1), batch.page_size
    table = np.zeros((len(spans), PREFILL_COLUMNS), np.int32)
    table[:, 0], table[:, 1] = batch.first_rows[spans], _initial_pages(batch)[spans]
    for line, span in zip(table, spans, strict=True):
        start, end, pages = batch.starts[span], batch.ends[span], batch.pages[batch.state_offsets[span] :]
        written = start // size + np.flatnonzero(pages[start // size : -(-end // size)] != ABSENT)
        checkpoints = line[2:].reshape(-1, 2)[: len(written)]
        checkpoints[:, 0], checkpoints[:, 1] = line[0] + np.minimum((written + 1) * size, end) - start, pages[written]
    return table


def _initial_pages(batch: HostBatch) -> Ints:
    pages = batch.pages[batch.state_offsets + (batch.starts - 1) // batch.page_size]
    return np.where(batch.starts > 0, pages, np.int32(ABSENT))


class TorchSsm(SsmBackend):
    """The SSM in torch. It runs span by span and updates each state in place, which keeps it in the CPU's cache."""

    def __init__(self, shape: MambaConfig) -> None:
        super().__init__(shape)
        self._columns = channel_columns(shape)

    def build(self, host_batch: HostBatch) -> StepMetadata:
        segments = []
        for row, source, *checkpoints in (
            *decode_state_table(host_batch).tolist(),
            *prefill_state_table(host_batch).tolist(),
        ):
            for end, page in zip(checkpoints[::2], checkpoints[1::2], strict=True):
                if end > row:
                    segments.append((slice(row, end), source, page))
                    row, source = end, page
        return StepMetadata({}, segments)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._segments: list[tuple[slice, int, int]] = eager_data  # rows, the page read and the page written

    def run(self, projected: Tensor, params: SsmParams, cache: Tensor) -> Tensor:
        shape, by_head = self.shape, (self.shape.slices, -1)
        states, conv_states = cache.transpose(0, 1).split(shape.state_values, dim=2)
        states = states.unflatten(2, (-1, shape.d_head, shape.d_state))
        conv_states = conv_states.unflatten(2, (-1, shape.conv_channels)).transpose(1, 2)
        convolved = self._convolve(projected.index_select(1, self._columns).float(), params, conv_states)
        x, b, c = convolved.split([shape.inner_size // shape.slices, shape.d_state, shape.d_state], dim=2)
        x = x.unflatten(2, (-1, shape.d_head))
        dt = functional.softplus(projected[:, shape.in_proj_size - shape.n_heads : shape.in_proj_size] + params.dt_bias)
        decays = (dt * params.A).clamp_(min=_MIN_LOG_DECAY).unflatten(1, by_head)
        inputs, y = x * dt.unflatten(1, by_head)[..., None], torch.mul(x, params.D.view(*by_head, 1))

        for rows, source, page in self._segments:
            state, before = states[page], states[source] if source != ABSENT else states[page].zero_()
            for start in range(rows.start, rows.stop, _CHUNK):
                chunk = slice(start, min(start + _CHUNK, rows.stop))
                advance = _state_update if chunk.stop == start + 1 else _chunk_scan
                y[chunk] += advance(before, state, inputs[chunk], decays[chunk], b[chunk], c[chunk])
                before = state
        return y.flatten(1).to(projected.dtype)

    def gated_norm(self, y: Tensor, projected: Tensor, norm: RMSNorm, reduce_means: GroupMeanReduce | None) -> Tensor:
        gated = functional.silu(projected[:, : y.shape[1]].float()).mul_(y).unflatten(1, (self.shape.n_groups, -1))
        means = gated.square().mean(2)
        scales = torch.rsqrt((reduce_means(means) if reduce_means else means) + norm.eps)
        return torch.mul(gated, scales[..., None]).flatten(1).mul_(norm.weight).to(y.dtype)

    def _convolve(self, inputs: Tensor, params: SsmParams, conv_states: Tensor) -> Tensor:
        """The causal conv1d, as [rows, slice, channel]. `conv_states` is [page, d_conv - 1, slice, channel]."""
        inputs, kept = inputs.unflatten(1, conv_states.shape[2:]), conv_states.shape[1]
        out = params.conv_bias.view(inputs.shape[1:]).repeat(len(inputs), 1, 1)
        kernel = params.conv_weight.view(-1, *inputs.shape[1:]).unbind()
        for rows, source, page in self._segments:
            seen = torch.cat([conv_states[source] if source != ABSENT else conv_states[page].zero_(), inputs[rows]])
            conv_states[page], span_out = seen[-kept:], out[rows]
            for first, tap in enumerate(kernel):
                span_out.addcmul_(seen[first : first + len(span_out)], tap)
        return functional.silu(out, inplace=True)


def _state_update(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Advances `before` by one token into `state`, which may be the same tensor. Returns state @ C.

    states: [slice, head, d_head, d_state]; inputs, which are dt * x: [token, slice, head, d_head]
    decays, as logs: [token, slice, head]; b and c: [token, slice, d_state]
    """
    torch.mul(before, decays[0, :, :, None, None].exp(), out=state).addcmul_(inputs[0, ..., None], b[0, :, None, None])
    return (c[0, :, None] @ state.flatten(1, 2).mT).view(inputs.shape)  # several times faster than state @ c


def _chunk_scan(before: Tensor, state: Tensor, inputs: Tensor, decays: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`_state_update` for a chunk, as GEMMs (SSD): the tokens attend to each other, and read `before`, decayed."""

    def decay(logs: Tensor) -> Tensor:
        return logs.clamp(_MIN_LOG_DECAY, 0).exp_()

    inputs, b, c = inputs.permute(1, 2, 0, 3), b.transpose(0, 1), c.transpose(0, 1)  # tokens become dimension -2
    totals = decays.permute(1, 2, 0).cumsum(2)[..., None]
    weights = decay(totals - totals.mT).mul_((c @ b.mT).tril_()[:, None])
    y = (weights @ inputs).addcmul_(decay(totals), (before.flatten(1, 2) @ c.mT).unflatten(1, state.shape[1:3]).mT)
    added = (inputs * decay(totals[:, :, -1:] - totals)).mT.flatten(1, 2) @ b
    torch.addcmul(added.view(state.shape), before, decay(totals[:, :, -1:]), out=state)
    return y.permute(2, 0, 1, 3)
