"""The operations that a model is given, so that one model file serves every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.attention import Attention, AttentionShape, GatheredAttention
from kvrelay.engine.layers.fp8 import Matrix, Scaled, quantize, values_of
from kvrelay.engine.layers.rope import HeadNorm, rms_norm, rope_and_store
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.layers.sampling import sample
from kvrelay.engine.sizing import Sizes

Linear = Callable[[Matrix], Tensor]  # with a weight in FP8, it rounds its input too, unless that has been done
Gated = Callable[[Matrix], Matrix]
# A product that belongs in the residual. It adds what it can by itself, if it is given the residual, and returns the
# rest as [parts, rows, outputs] for `add_rms_norm`.
Adding = Callable[[Matrix, Tensor | None], Tensor]


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    before_fp8: bool = False  # then it may do the rounding for the product that follows
    of_parts: Tensor | None = None  # the weight of a norm that the parts' sum goes through before it is added


@dataclass(frozen=True, slots=True)
class Ops:
    linear: Callable[[Projection], Linear]
    gated: Callable[[Projection, Activation], Gated]  # of two pieces: the gate, and what it gates
    adding: Callable[[Projection], Adding]
    add_rms_norm: Callable[[Tensor, Tensor, Norm], Matrix]
    rope_and_store: Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor, HeadNorm | None], None]
    attention: Callable[[AttentionShape, Sizes], Attention]
    sample: Callable[[Tensor, Tensor, Tensor], Tensor]


def linear(projection: Projection) -> Linear:
    """FP8 is emulated: it rounds as a GPU does, and saves nothing."""
    is_rounded, product = isinstance(projection.weight, Scaled), projection.weights.pack(projection.bias)
    if is_rounded:
        return lambda x: product(quantize(values_of(x)).widened())
    return lambda x: product(values_of(x))


def gated(projection: Projection, activation: Activation = "silu") -> Gated:
    product = linear(projection)
    return lambda x: GATES[activation](product(x))


def adding(projection: Projection) -> Adding:
    product = linear(projection)
    return lambda x, _: product(x)[None]


def add_rms_norm(parts: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """Adds `parts` to `residual` in place, and returns the sum normalised."""
    if norm.of_parts is not None:
        parts = rms_norm(parts.sum(0, keepdim=True), norm.of_parts, norm.eps)
    for part in parts.unbind():
        residual.add_(part)
    return rms_norm(residual, norm.weight, norm.eps)


def silu_mul(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def gelu_mul(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh").mul_(up)


GATES = {"silu": silu_mul, "gelu": gelu_mul}
TORCH_OPS = Ops(linear, gated, adding, add_rms_norm, rope_and_store, GatheredAttention, sample)
