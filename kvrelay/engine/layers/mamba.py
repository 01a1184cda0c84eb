"""The Mamba-2 mixer, built from one rank's shard of the checkpoint. `ssm.py` has the recurrence itself."""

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

_GEMM_ALIGNMENT = 128  # the fastest GEMMs on a GPU need a multiple of this many outputs


class MambaMixer:
    def __init__(self, factory: Parts, name: str, config: Mamba) -> None:
        shard, local = factory.ranks.shard, config.sharded(factory.ranks.shard)
        self._tp_group, self._config, self._groups = factory.ranks, config, shard.kv_heads(config.n_groups)
        self._ssm = factory.planner(Recurrence, lambda: _make_backend(factory, local))

        # This rank's rows of `in_proj`: the gate, then x, B and C, which are convolved, then dt.
        inner, vectors = shard.part(config.width), config.n_groups * config.d_state
        vector = range(self._groups.start * config.d_state, self._groups.stop * config.d_state)
        convolved = [inner, _shifted(vector, config.width), _shifted(vector, config.width + vectors)]
        dt = _shifted(shard.part(config.n_heads), config.projected - config.n_heads)
        rows = [inner, *(_shifted(part, config.width) for part in convolved), dt]
        if padding := -local.projected % _GEMM_ALIGNMENT:
            rows.append(range(config.projected)[:padding])  # any rows will do, as nothing reads their outputs

        weights, shape = factory.weights, (config.projected, factory.config.hidden_size)
        matrices = [Read(f"{name}.in_proj.weight", shape, (part,)) for part in rows]
        biases = [Read(f"{name}.in_proj.bias", shape[:1], (part,)) for part in rows if config.proj_bias]
        self._in_proj = factory.ops.linear(weights.projection(matrices, biases))
        self._params = _load_params(factory, name, config, convolved)
        self._norm = Norm(weights.take(f"{name}.norm.weight", (config.width,), inner), factory.config.rms_norm_eps)
        self.output = factory.adding(f"{name}.out_proj", config.proj_bias, (config.width, inner))

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        projected = self._in_proj(x)
        mixed = self._ssm.run(projected, self._params, cache)
        on_stored()
        is_split = self._tp_group.shard.ranks > self._config.n_groups
        return self._ssm.gated_norm(mixed, projected, self._norm, self._reduce_means if is_split else None)

    def _reduce_means(self, means: Tensor) -> Tensor:
        """Averages the norm's mean squares, [rows, 1], over the ranks that share this rank's group."""
        table, local = means.new_zeros(self._config.n_groups, *means.shape), self._groups.start
        table[local] = means * (self._config.n_groups / self._tp_group.shard.ranks)
        return self._tp_group.sum(table)[local]


def _shifted(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)


def _load_params(factory: Parts, name: str, config: Mamba, convolved: list[range]) -> Dynamics:
    weights, local = replace(factory.weights, dtype=torch.float32), config.sharded(factory.ranks.shard)
    size = config.projected - config.width - config.n_heads
    channels = (channel_columns(local) - local.width).to(weights.device)

    def by_channel(name: str, *shape: int) -> Tensor:
        """Loads a convolution weight, with the channels last and in the order of the state's slices."""
        shards = [weights.take(name, (size, *shape), part) for part in convolved]
        return weights.derived(lambda *each: torch.cat(each)[channels].movedim(0, -1).contiguous(), *shards)

    def by_head(name: str) -> Tensor:
        return weights.take(name, (config.n_heads,), factory.ranks.shard.part(config.n_heads))

    conv_weight = by_channel(f"{name}.conv1d.weight", 1, config.d_conv)[0]
    conv_bias = by_channel(f"{name}.conv1d.bias") if config.conv_bias else torch.zeros_like(conv_weight[0])
    A = weights.derived(lambda log: -log.exp(), by_head(f"{name}.A_log"))
    return Dynamics(conv_weight, conv_bias, by_head(f"{name}.dt_bias"), A, by_head(f"{name}.D"))


def _make_backend(factory: Parts, shape: Mamba) -> Recurrence:
    if not factory.has_kernels:
        return TorchRecurrence(shape)
    from kvrelay.engine.kernels.recurrence import TritonRecurrence

    return TritonRecurrence(shape, factory.sizes.device)
