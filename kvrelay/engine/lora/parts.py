"""The layer factory that builds a model with slots for LoRA adapters."""

import re
from copy import copy
from dataclasses import replace
from functools import partial

from kvrelay.engine.layers.ops import Adding, Gated, Linear
from kvrelay.engine.layers.parts import Parts, Split
from kvrelay.engine.lora.bank import Bank
from kvrelay.engine.lora.products import Products, TorchProducts

# Only these modules get a step's rows in their order. Experts and media encoders do not.
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|(mlp|feed_forward)\.(gate|up|down))_proj")
_MAX_PROJECTIONS = 3  # fused into one linear layer


class AdaptedParts(Parts):
    def linear(self, block: str, bias: bool, **outputs: Split) -> Linear:
        return Parts.linear(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def gated(self, block: str, bias: bool, **outputs: Split) -> Gated:
        return Parts.gated(self._for_column_parallel(block, outputs), block, bias, **outputs)

    def adding(self, name: str, bias: bool, inputs: Split) -> Adding:
        return Parts.adding(self._with_lora({name: self._hidden()}, inputs), name, bias, inputs)

    def _for_column_parallel(self, block: str, outputs: dict[str, Split]) -> Parts:
        return self._with_lora({f"{block}.{name}": split for name, split in outputs.items()}, self._hidden())

    def _with_lora(self, outputs: dict[str, Split], inputs: Split) -> Parts:
        """A copy of this factory whose ops add LoRA to the layer with these modules, if any of them can be adapted."""
        adaptable = list(filter(_ADAPTABLE.fullmatch, outputs))
        if not adaptable or len(outputs) > _MAX_PROJECTIONS:
            return self
        backend, factory = self.planner(Products, self._make_backend), copy(self)
        lora = backend.bank.add(outputs, inputs, adaptable)
        self.weights.places.others += [lora.a, lora.b]
        factory.ops = replace(
            self.ops,
            linear=partial(backend.linear, lora),
            gated=partial(backend.gated, lora),
            adding=partial(backend.adding, lora),
        )
        return factory

    def _hidden(self) -> Split:
        return self.config.hidden_size, range(self.config.hidden_size)

    def _make_backend(self) -> Products:
        sizes = self.sizes
        assert sizes.adapters is not None
        bank = Bank(sizes.adapters, sizes.device, sizes.precision.dtype)
        if not self.has_kernels:
            return TorchProducts(bank)
        from kvrelay.engine.kernels.lora_products import TritonProducts

        return TritonProducts(bank)
