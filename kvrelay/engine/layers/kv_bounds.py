"""Bounds on the keys and values that a layer can store, and the FP8 KV cache's scales that are made from them.

An RMSNorm's output, before its weight, has a length of at most the root of its size. By the Cauchy-Schwarz inequality,
that bounds each output of the projection after it. The sums are in float64, so that all devices find the same scales.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kvrelay.checkpoint.rope import RopeConfig
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.quantization import dequantized
from kvrelay.engine.weights.kv_scales import SCALE_NAMES, KvBound, KvScale
from kvrelay.engine.weights.loader import ShardSpec, WeightLoader, WeightRegistry


class NormWeight(NamedTuple):
    """The tensor that an RMSNorm multiplies by, and the name of the module whose weight sets it."""

    module: str
    weight: Tensor

    @classmethod
    def of_input(cls, layer: str, norm: RMSNorm) -> Self:
        return cls(f"{layer}.input_layernorm", norm.weight)


def rope_growth(rope: RopeConfig) -> float:
    """The factor by which RoPE can enlarge the larger value of a pair."""
    return math.sqrt(2) * max(1, rope.cos_sin_scale)


def norm_bound(norm: NormWeight, heads: int, growth: float = 1) -> KvBound:
    """The bound on an RMSNorm's output, which is the same for all heads."""

    def compute() -> Tensor:
        return (norm.weight.double().abs().max() * math.sqrt(len(norm.weight)) * growth).expand(heads)

    return KvBound(frozenset([f"{norm.module}.weight"]), compute)


def projection_bound(
    registry: WeightRegistry, module: str, norm: NormWeight, heads: int, growth: float = 1, first_row: int = 0
) -> KvBound:
    """The bound on the outputs of a loaded projection, from `first_row` on, whose input is that of `norm`."""
    weight, bias = f"{module}.weight", f"{module}.bias"
    length = math.sqrt(len(norm.weight))

    def held(name: str) -> Tensor:
        return dequantized(registry.entries[name][0].slot.get()).double()

    def by_head(by_row: Tensor) -> Tensor:
        return by_row[first_row:].view(heads, -1).amax(1) * growth

    def compute() -> Tensor:
        by_row = torch.linalg.vector_norm(held(weight) * norm.weight, dim=1) * length
        return by_head(by_row + held(bias).abs() if bias in registry.entries else by_row)

    def of_adapter(a: Tensor, b: Tensor) -> Tensor:
        """The lengths of the rows of B @ A, without that product."""
        a, b = a.to(norm.weight.device).double() * norm.weight, b.to(norm.weight.device).double()
        return by_head((b @ (a @ a.T) * b).sum(1).clamp(min=0).sqrt() * length)

    return KvBound(frozenset([weight, bias, f"{norm.module}.weight"]), compute, module, of_adapter)


def register_kv_scales(
    weights: WeightLoader,
    block: str,
    total_heads: int,
    heads: range,
    bounds: tuple[KvBound, KvBound],
    calibrated_names: tuple[tuple[str, ...], tuple[str, ...]] = ((), ()),
) -> Tensor:
    """An attention block's scales, as [key or value, heads]. They are filled in once the model has been built."""
    scales = torch.ones(2, len(heads), device=weights.device)
    for name, values, bound, calibrated in zip(SCALE_NAMES, scales, bounds, calibrated_names, strict=True):
        weights.register(spec := ShardSpec(f"{block}.{name}", (total_heads,), (heads,)), values)
        weights.registry.kv_scales[spec.name] = KvScale(
            name=spec.name,
            total_heads=total_heads,
            heads=heads,
            values=values,
            bound=bound,
            calibrated_names=tuple(f"{block}.{each}" for each in calibrated),
        )
    return scales
