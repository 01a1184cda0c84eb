"""The Mamba-2 mixer, built from one rank's shard of the checkpoint. `ssm.py` has the recurrence itself."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.recurrent import load_conv, load_decays, shifted
from kvrelay.engine.layers.ssm import SsmBackend, SsmParams, TorchSsm
from kvrelay.engine.quantization import Matrix
from kvrelay.engine.weights.loader import ShardSpec

_GEMM_ALIGNMENT = 128  # the fastest GEMMs on a GPU need a multiple of this many outputs


class Mamba2Mixer:
    """`in_proj`, the convolution and SSM, the gated norm, and a row-parallel `out_proj`. Heads are split over ranks."""

    def __init__(self, factory: LayerFactory, name: str, config: MambaConfig) -> None:
        shard, local = factory.tp_group.shard, config.sharded(factory.tp_group.shard)
        self._tp_group, self._config, self._groups = factory.tp_group, config, shard.kv_heads(config.n_groups)
        self._ssm = factory.metadata_builder(SsmBackend, lambda: _make_backend(factory, local))

        # This rank's rows of `in_proj`: the gate, then x, B and C, which are convolved, then dt.
        inner, vectors = shard.part(config.inner_size), config.n_groups * config.d_state
        vector = range(self._groups.start * config.d_state, self._groups.stop * config.d_state)
        convolved = [inner, shifted(vector, config.inner_size), shifted(vector, config.inner_size + vectors)]
        dt = shifted(shard.part(config.n_heads), config.in_proj_size - config.n_heads)
        rows = [inner, *(shifted(part, config.inner_size) for part in convolved), dt]
        if padding := -local.in_proj_size % _GEMM_ALIGNMENT:
            rows.append(range(config.in_proj_size)[:padding])  # any rows will do, as nothing reads their outputs

        weights, shape = factory.weights, (config.in_proj_size, factory.config.hidden_size)
        matrices = [ShardSpec(f"{name}.in_proj.weight", shape, (part,)) for part in rows]
        biases = [ShardSpec(f"{name}.in_proj.bias", shape[:1], (part,)) for part in rows if config.proj_bias]
        self._in_proj = factory.ops.linear(weights.load_projection(matrices, biases))
        self._params = _load_params(factory, name, config, convolved)
        self._norm = RMSNorm(
            weights.load(f"{name}.norm.weight", (config.inner_size,), inner), factory.config.rms_norm_eps
        )
        self.output = factory.row_parallel(f"{name}.out_proj", config.proj_bias, (config.inner_size, inner))

    def forward(self, x: Matrix, batch: ForwardBatch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        projected = self._in_proj(x)
        mixed = self._ssm.run(projected, self._params, cache)
        on_stored()
        is_split = self._tp_group.shard.tp_size > self._config.n_groups
        return self._ssm.gated_norm(mixed, projected, self._norm, self._reduce_means if is_split else None)

    def _reduce_means(self, means: Tensor) -> Tensor:
        """Averages the norm's mean squares, [rows, 1], over the ranks that share this rank's group."""
        table, local = means.new_zeros(self._config.n_groups, *means.shape), self._groups.start
        table[local] = means * (self._config.n_groups / self._tp_group.shard.tp_size)
        return self._tp_group.all_reduce(table)[local]


def _load_params(factory: LayerFactory, name: str, config: MambaConfig, convolved: list[range]) -> SsmParams:
    conv, heads = load_conv(factory, f"{name}.conv1d", config, convolved), config.n_heads
    dt_bias, A = load_decays(factory, name, heads)
    D = replace(factory.weights, dtype=torch.float32).load(f"{name}.D", (heads,), factory.tp_group.shard.part(heads))
    return SsmParams(conv, dt_bias, A, D)


def _make_backend(factory: LayerFactory, shape: MambaConfig) -> SsmBackend:
    if not factory.has_kernels:
        return TorchSsm(shape)
    from kvrelay.engine.kernels.mamba import TritonSsm

    return TritonSsm(shape, factory.sizes.device, factory.sizes.draft_tokens)
