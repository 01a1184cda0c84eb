"""The layer factory that builds a model with slots for LoRA adapters."""

import re
from copy import copy
from dataclasses import replace
from functools import partial

from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.linear import GatedLinear, Linear, RowParallelLinear, ShardedDim
from kvrelay.engine.lora.backend import LoRABackend, TorchLoRA
from kvrelay.engine.lora.bank import LoRABank

# Only these modules get a step's rows in their order. Experts and media encoders do not.
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|(mlp|feed_forward)\.(gate|up|down))_proj")
_MAX_PROJECTIONS = 3  # fused into one linear layer


class LoRALayerFactory(LayerFactory):
    """A `LayerFactory` whose linear layers have slots for LoRA adapters."""

    def column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> Linear:
        return LayerFactory.column_parallel(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def gated_column_parallel(self, block: str, bias: bool, **outputs: ShardedDim) -> GatedLinear:
        return LayerFactory.gated_column_parallel(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def row_parallel(self, name: str, bias: bool, inputs: ShardedDim) -> RowParallelLinear:
        return LayerFactory.row_parallel(self._with_lora({name: self._hidden()}, inputs), name, bias, inputs)

    def _for_column_parallel(self, block: str, outputs: dict[str, ShardedDim]) -> LayerFactory:
        return self._with_lora({f"{block}.{name}": split for name, split in outputs.items()}, self._hidden())

    def _with_lora(self, outputs: dict[str, ShardedDim], inputs: ShardedDim) -> LayerFactory:
        """A copy of this factory whose ops add LoRA to the layer with these modules, if any of them can be adapted."""
        adaptable = list(filter(_ADAPTABLE.fullmatch, outputs))
        if not adaptable or len(outputs) > _MAX_PROJECTIONS:
            return self
        backend, factory = self.metadata_builder(LoRABackend, self._make_backend), copy(self)
        lora = backend.bank.add(outputs, inputs, adaptable)
        self.weights.registry.buffers += [lora.a, lora.b]
        factory.ops = replace(
            self.ops,
            linear=partial(backend.linear, lora),
            gated_linear=partial(backend.gated_linear, lora),
            row_parallel_linear=partial(backend.row_parallel_linear, lora),
        )
        return factory

    def _hidden(self) -> ShardedDim:
        return self.config.hidden_size, range(self.config.hidden_size)

    def _make_backend(self) -> LoRABackend:
        sizes = self.sizes
        assert sizes.adapters is not None
        bank = LoRABank(sizes.adapters, sizes.device, sizes.precision.dtype)
        if not self.has_kernels:
            return TorchLoRA(bank)
        from kvrelay.engine.kernels.lora import TritonLoRA

        return TritonLoRA(bank)
