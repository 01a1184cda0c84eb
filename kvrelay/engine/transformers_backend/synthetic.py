"""Synthetic weights in float32, on which a model's code is traced and checked before any real weight is read.

They take almost no memory, so every rank has the whole model, whatever its size and however it is quantized.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import ACT_AND_MUL, GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.layers.moe import RoutedExperts
from kvrelay.engine.quantization import values_of
from kvrelay.engine.transformers_backend.plan import Experts
from kvrelay.engine.transformers_backend.structure import weights_of

_GAIN = 0.6  # of a matrix. Below 1, so that a deep model does not amplify rounding errors.


class SyntheticWeights:
    """`Weights` that depend only on their names."""

    def __init__(self, module: Any, factory: LayerFactory) -> None:
        self._empty, self._device, self._shard = weights_of(module), factory.sizes.device, factory.tp_group.shard

    def tensor(self, name: str) -> Tensor:
        """A matrix's rows are overlapping views of one random vector.

        Stacked matrices are all equal, so that a router's near tie between two experts changes nothing.
        """
        empty, generator = self._empty[name], torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(sum(empty.shape[-2:]) + 1, generator=generator).to(self._device)
        if empty.dim() > 1:
            strides = (0,) * (empty.dim() - 2) + (1, 1)
            return values.mul_(_GAIN * empty.shape[-1] ** -0.5).as_strided(empty.shape, strides)
        return 0.1 * values[: empty.numel()].view(empty.shape) + (0 if name.endswith("bias") else _GAIN)

    def one_plus(self, weight: Tensor) -> Tensor:
        return 1 + weight

    def linear(self, outputs: dict[str, ShardedDim]) -> Linear:
        parts = [(self._linear(name, slice(None)), rows) for name, (_, rows) in outputs.items()]
        return lambda x: torch.cat([linear(x)[:, rows.start : rows.stop] for linear, rows in parts], dim=1)

    def gated_linear(self, outputs: dict[str, ShardedDim], down: str, activation: Activation) -> GatedLinear:
        gate_up = self.linear(outputs)
        return lambda x: ACT_AND_MUL[activation](gate_up(x))

    def row_parallel(self, name: str, inputs: ShardedDim) -> RowParallelLinear:
        linear = self._linear(name, slice(inputs[1].start, inputs[1].stop), with_bias=not self._shard.rank)
        return lambda x, _: linear(x)[None]

    def experts(self, name: str, experts: Experts) -> RoutedExperts:
        gate_up, down = (self.tensor(f"{name}.{each}")[0] for each in ("gate_up_proj", "down_proj"))
        own = slice((columns := self._shard.part(down.shape[1])).start, columns.stop)

        def run(x: Tensor, _: Tensor, topk_weights: Tensor) -> Tensor:
            inner = ACT_AND_MUL[experts.activation](functional.linear(x, gate_up))
            return (functional.linear(inner[:, own], down[:, own]) * topk_weights.sum(1, keepdim=True))[None]

        return run

    def _linear(self, name: str, columns: slice, with_bias: bool = True) -> Linear:
        weight = self.tensor(f"{name}.weight")[:, columns]
        bias = self.tensor(f"{name}.bias") if with_bias and f"{name}.bias" in self._empty else None
        return lambda x: functional.linear(values_of(x), weight, bias)
