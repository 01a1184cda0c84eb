"""The operations that a model is given, so that one model file serves every device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.engine.layers.rope import HeadNorm, rope_and_store
from kvrelay.engine.layers.sampling import sample

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Ops:
    linear: Callable[[Tensor, Tensor | None], Linear]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, HeadNorm | None], None]
    silu_mul: Callable[[Tensor], Tensor]
    sample: Callable[[Tensor, Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: functional.linear(x, weight, bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Lays the weight out for oneDNN once. Plain BLAS does so on every call, which is most of a small batch's time."""
    if weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return linear(weight, bias)
    packed, product = torch.ops.mkldnn._reorder_linear_weight(weight), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `x` to `residual` in place, and returns the sum normalised."""
    return functional.rms_norm(residual.add_(x), weight.shape, weight, eps)


def silu_mul(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


TORCH_OPS = Ops(packed_linear, add_rms_norm, rope_and_store, silu_mul, sample)
