"""What the recurrent layers (Mamba-2 and the gated delta net) share: the state tables of a step, and a causal conv1d.

A layer's cache is [slice, page, value]. A page has the states of the slice's heads, and then its convolution state.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.batch import HostBatch, Ints, MetadataBuilder, StepMetadata
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.kvcache.groups import MAX_STATE_CHECKPOINTS
from kvrelay.kvcache.state_allocations import ABSENT

# A state table has a line for each sequence: its first row, and the page of the state pool that it starts from
# (`ABSENT` for a zero state). Then come its state checkpoints, each the row after it and the page to write. Only the
# first may overwrite the page that it starts from. Padding is all 0.
DECODE_COLUMNS = 2 + 2  # and two more for each draft token
PREFILL_COLUMNS = 2 + 2 * MAX_STATE_CHECKPOINTS

MIN_LOG_DECAY = -50.0  # smaller decays change nothing, and would make slow subnormal numbers
_CHUNK = 64  # tokens


class ConvWeights(NamedTuple):
    """The convolution's weights, in float32. Channels are ordered slice by slice."""

    weight: Tensor  # [d_conv, channels]
    bias: Tensor  # [channels]


def load_conv(factory: LayerFactory, name: str, config: MambaConfig, parts: list[range]) -> ConvWeights:
    """Loads a convolution. `parts` are this rank's channels of x, B and C in the checkpoint."""
    weights, local = replace(factory.weights, dtype=torch.float32), config.sharded(factory.tp_group.shard)
    size = config.inner_size + 2 * config.n_groups * config.d_state
    channels = (channel_columns(local) - local.inner_size).to(weights.device)

    def by_channel(name: str, *shape: int) -> Tensor:
        shards = [weights.load(name, (size, *shape), part) for part in parts]
        return weights.derived(lambda *each: torch.cat(each)[channels].movedim(0, -1).contiguous(), *shards)

    weight = by_channel(f"{name}.weight", 1, config.d_conv)[0]
    return ConvWeights(weight, by_channel(f"{name}.bias") if config.conv_bias else torch.zeros_like(weight[0]))


def load_decays(factory: LayerFactory, name: str, heads: int) -> tuple[Tensor, Tensor]:
    """This rank's `dt_bias` and A, in float32. At each token, a head's state decays by exp(dt * A)."""
    weights, part = replace(factory.weights, dtype=torch.float32), factory.tp_group.shard.part(heads)
    A = weights.derived(lambda log: -log.exp(), weights.load(f"{name}.A_log", (heads,), part))
    return weights.load(f"{name}.dt_bias", (heads,), part), A


def shifted(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)


def decay(logs: Tensor) -> Tensor:
    """The decays that have these logs. A positive log counts as 0, so that a triangle can be masked afterwards."""
    return logs.clamp(MIN_LOG_DECAY, 0).exp_()


def channel_columns(shape: MambaConfig) -> Tensor:
    """For each convolution channel, the column of the `in_proj` output that feeds it."""
    x = shape.inner_size + torch.arange(shape.inner_size).view(shape.slices, -1)
    vectors = 2 * shape.inner_size + torch.arange(2 * shape.n_groups * shape.d_state).view(2, shape.n_groups, -1)
    return torch.cat([x, *vectors.repeat_interleave(shape.slices // shape.n_groups, dim=1)], dim=1).flatten()


def state_lines(batch: HostBatch) -> tuple[list[list[int]], list[list[int]]]:
    """The lines of the state tables, without padding: those for single tokens, and those for spans of several.

    A draft token goes on from the state of the span before it, and so adds a checkpoint to that span's line.
    """
    decode, prefill = list[list[int]](), list[list[int]]()
    for span, row in zip(batch.spans, batch.first_rows.tolist(), strict=True):
        assert span.states is not None
        source, written, _ = span.states
        if len(span.tokens) > 1:
            prefill.append([row, source, *chain(*((row + end - span.start, page) for end, page in written))])
        elif decode and decode[-1][-1] == source:
            decode[-1] += row + 1, written[0][1]
        else:
            decode.append([row, source, row + 1, written[0][1]])
    return decode, prefill


def state_table(lines: list[list[int]], columns: int) -> Ints:
    return np.array([line + [0] * (columns - len(line)) for line in lines], np.int32).reshape(-1, columns)


class TorchRecurrence(MetadataBuilder):
    """The base of the torch backends, which run span by span and update each state in place, in the CPU's cache."""

    def __init__(self, shape: MambaConfig) -> None:
        self.shape = shape  # of one rank
        self._columns = channel_columns(shape)

    def build(self, host_batch: HostBatch) -> StepMetadata:
        segments = []
        for row, source, *checkpoints in chain(*state_lines(host_batch)):
            for end, page in zip(checkpoints[::2], checkpoints[1::2], strict=True):
                segments.append((slice(row, end), source, page))
                row, source = end, page
        return StepMetadata({}, segments)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._segments: list[tuple[slice, int, int]] = eager_data  # rows, the page read and the page written

    def convolve(self, projected: Tensor, conv: ConvWeights, cache: Tensor) -> list[Tensor]:
        """The causal conv1d and SiLU, which also write the convolution states.

        Returns x, B and C, each as [rows, slice, channel] in float32.
        """
        shape, kept = self.shape, self.shape.d_conv - 1
        conv_states = cache[..., shape.state_values[0] :].unflatten(2, (kept, -1)).movedim(0, 2)
        inputs = projected.index_select(1, self._columns).float().unflatten(1, (shape.slices, -1))
        out = conv.bias.view(inputs.shape[1:]).repeat(len(inputs), 1, 1)
        kernel = conv.weight.view(-1, *inputs.shape[1:]).unbind()
        for rows, source, page in self._segments:
            seen = torch.cat([conv_states[source] if source != ABSENT else conv_states[page].zero_(), inputs[rows]])
            conv_states[page], span_out = seen[-kept:], out[rows]
            for first, tap in enumerate(kernel):
                span_out.addcmul_(seen[first : first + len(span_out)], tap)
        return list(functional.silu(out, inplace=True).tensor_split([-2 * shape.d_state, -shape.d_state], dim=2))

    def chunks(self, cache: Tensor, *state_shape: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The step's chunks in order: their rows, the state before them, and where to write the state after them.

        A state is [slice, *state_shape]. The two may be the same tensor.
        """
        states = cache[..., : self.shape.state_values[0]].transpose(0, 1).unflatten(2, state_shape)
        for rows, source, page in self._segments:
            state, before = states[page], states[source] if source != ABSENT else states[page].zero_()
            for start in range(rows.start, rows.stop, _CHUNK):
                yield slice(start, min(start + _CHUNK, rows.stop)), before, state
                before = state
