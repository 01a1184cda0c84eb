"""A Mamba-2 mixer, from one rank's share of the weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.checkpoint.mamba import Mamba
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.fp8 import Matrix
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.recurrence import Dynamics, Recurrence, TorchRecurrence, channel_columns
from kvrelay.engine.weights import Read

_PRODUCT_TILE = 128  # outputs; a GPU's fastest products need a multiple of it


class MambaMixer:
    def __init__(self, parts: Parts, name: str, whole: Mamba) -> None:
        shard, ours = parts.ranks.shard, whole.sharded(parts.ranks.shard)
        self._ranks, self._whole, self._groups = parts.ranks, whole, shard.kv_heads(whole.n_groups)
        self._recurrence = parts.planner(Recurrence, lambda: _recurrence(parts, ours))

        # This rank's rows of the projection: its gate, the x, B and C that are convolved, and its time steps.
        inner, vectors = shard.part(whole.width), whole.n_groups * whole.d_state
        vector = range(self._groups.start * whole.d_state, self._groups.stop * whole.d_state)
        convolved = [inner, _moved(vector, whole.width), _moved(vector, whole.width + vectors)]
        steps = _moved(shard.part(whole.n_heads), whole.projected - whole.n_heads)
        rows = [inner, *(_moved(part, whole.width) for part in convolved), steps]
        if filling := -ours.projected % _PRODUCT_TILE:
            rows.append(range(whole.projected)[:filling])  # any will do, as nothing reads their outputs

        weights, shape = parts.weights, (whole.projected, parts.config.hidden_size)
        matrices = [Read(f"{name}.in_proj.weight", shape, (part,)) for part in rows]
        biases = [Read(f"{name}.in_proj.bias", shape[:1], (part,)) for part in rows if whole.proj_bias]
        self._project = parts.ops.linear(weights.projection(matrices, biases))
        self._dynamics = _dynamics(parts, name, whole, convolved)
        self._norm = Norm(weights.take(f"{name}.norm.weight", (whole.width,), inner), parts.config.rms_norm_eps)
        self.output = parts.adding(f"{name}.out_proj", whole.proj_bias, (whole.width, inner))

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, stored: Callable[[], None]) -> Tensor:
        projected = self._project(x)
        mixed = self._recurrence.run(projected, self._dynamics, cache)
        stored()
        is_split = self._ranks.shard.ranks > self._whole.n_groups
        return self._recurrence.gated_norm(mixed, projected, self._norm, self._pooled if is_split else None)

    def _pooled(self, means: Tensor) -> Tensor:
        """[rows, 1], over all ranks that have a part of this rank's group."""
        table, ours = means.new_zeros(self._whole.n_groups, *means.shape), self._groups.start
        table[ours] = means * (self._whole.n_groups / self._ranks.shard.ranks)
        return self._ranks.sum(table)[ours]


def _moved(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)


def _dynamics(parts: Parts, name: str, whole: Mamba, convolved: list[range]) -> Dynamics:
    weights, ours = replace(parts.weights, dtype=torch.float32), whole.sharded(parts.ranks.shard)
    size = whole.projected - whole.width - whole.n_heads
    channels = (channel_columns(ours) - ours.width).to(weights.device)

    def by_channel(name: str, *shape: int) -> Tensor:
        """The channels become the last dimension."""
        taken = [weights.take(name, (size, *shape), part) for part in convolved]
        return weights.derived(lambda *each: torch.cat(each)[channels].movedim(0, -1).contiguous(), *taken)

    def by_head(name: str) -> Tensor:
        return weights.take(name, (whole.n_heads,), parts.ranks.shard.part(whole.n_heads))

    taps = by_channel(f"{name}.conv1d.weight", 1, whole.d_conv)[0]
    bias = by_channel(f"{name}.conv1d.bias") if whole.conv_bias else torch.zeros_like(taps[0])
    rate = weights.derived(lambda log: -log.exp(), by_head(f"{name}.A_log"))
    return Dynamics(taps, bias, by_head(f"{name}.dt_bias"), rate, by_head(f"{name}.D"))


def _recurrence(parts: Parts, shape: Mamba) -> Recurrence:
    if not parts.has_kernels:
        return TorchRecurrence(shape)
    from kvrelay.engine.kernels.recurrence import TritonRecurrence

    return TritonRecurrence(shape, parts.sizes.device)
