"""Builds a model so that adapters can be loaded into it."""

import re
from copy import copy
from dataclasses import replace
from functools import partial

from kvrelay.engine.layers.ops import Adding, Gated, Linear
from kvrelay.engine.layers.parts import Parts, Split
from kvrelay.engine.lora.bank import Bank
from kvrelay.engine.lora.products import Products, TorchProducts

# These are given a step's rows as they are. Experts and encoders are not.
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|(mlp|feed_forward)\.(gate|up|down))_proj")
_MOST_PROJECTIONS = 3  # in one product


class AdaptedParts(Parts):
    def linear(self, block: str, bias: bool, **outputs: Split) -> Linear:
        return Parts.linear(self._for_stacked(block, outputs), block, bias, **outputs)

    def gated(self, block: str, bias: bool, **outputs: Split) -> Gated:
        return Parts.gated(self._for_stacked(block, outputs), block, bias, **outputs)

    def adding(self, name: str, bias: bool, inputs: Split) -> Adding:
        return Parts.adding(self._for({name: self._hidden()}, inputs), name, bias, inputs)

    def _for_stacked(self, block: str, outputs: dict[str, Split]) -> Parts:
        return self._for({f"{block}.{name}": split for name, split in outputs.items()}, self._hidden())

    def _for(self, outputs: dict[str, Split], inputs: Split) -> Parts:
        """The same parts, but the product that they make has room for adapters."""
        adaptable = list(filter(_ADAPTABLE.fullmatch, outputs))
        if not adaptable or len(outputs) > _MOST_PROJECTIONS:
            return self
        products, parts = self.planner(Products, self._products), copy(self)
        factors = products.bank.add(outputs, inputs, adaptable)
        self.weights.places.others += [factors.a, factors.b]
        parts.ops = replace(
            self.ops,
            linear=partial(products.linear, factors),
            gated=partial(products.gated, factors),
            adding=partial(products.adding, factors),
        )
        return parts

    def _hidden(self) -> Split:
        return self.config.hidden_size, range(self.config.hidden_size)

    def _products(self) -> Products:
        sizes = self.sizes
        assert sizes.adapters is not None
        bank = Bank(sizes.adapters, sizes.device, sizes.precision.dtype)
        if not self.has_kernels:
            return TorchProducts(bank)
        from kvrelay.engine.kernels.lora_products import TritonProducts

        return TritonProducts(bank)
