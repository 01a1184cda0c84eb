"""The table of device-specific operations that a model is built with, so that one model file serves every device."""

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

# With an FP8 weight, a linear layer also quantizes its input, unless that is already in FP8.
Linear = Callable[[Matrix], Tensor]
# The fused gate and up projections of an MLP, and the activation: act(gate) * up.
Gated = Callable[[Matrix], Matrix]
# A row-parallel output projection (o_proj, down_proj). It may accumulate into the residual in place, if that is passed.
# It returns the split-K partial sums not yet added, as [splits, rows, hidden]; the next `add_rms_norm` reduces them.
Adding = Callable[[Matrix, Tensor | None], Tensor]


class Norm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float
    before_fp8: bool = False  # the next GEMM is in FP8, so the norm may quantize its output
    of_parts: Tensor | None = None  # Gemma: the block's output is normalized with this before it is added


@dataclass(frozen=True, slots=True)
class Ops:
    linear: Callable[[Projection], Linear]
    gated: Callable[[Projection, Activation], Gated]  # the projection has two shards: gate and up
    adding: Callable[[Projection], Adding]
    add_rms_norm: Callable[[Tensor, Tensor, Norm], Matrix]
    rope_and_store: Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor, HeadNorm | None], None]
    attention: Callable[[AttentionShape, Sizes], Attention]
    sample: Callable[[Tensor, Tensor, Tensor], Tensor]


def linear(projection: Projection) -> Linear:
    """A linear layer in torch. FP8 is emulated: it quantizes as a GPU does, but saves neither memory nor time."""
    is_fp8, gemm = isinstance(projection.weight, Scaled), projection.weights.pack(projection.bias)
    if is_fp8:
        return lambda x: gemm(quantize(values_of(x)).widened())
    return lambda x: gemm(values_of(x))


def gated(projection: Projection, activation: Activation = "silu") -> Gated:
    gemm = linear(projection)
    return lambda x: GATES[activation](gemm(x))


def adding(projection: Projection) -> Adding:
    gemm = linear(projection)
    return lambda x, _: gemm(x)[None]


def add_rms_norm(partials: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """Fused residual add and RMSNorm. Adds `partials`, [splits, rows, hidden], to `residual` in place."""
    if norm.of_parts is not None:
        partials = rms_norm(partials.sum(0, keepdim=True), norm.of_parts, norm.eps)
    for partial in partials.unbind():
        residual.add_(partial)
    return rms_norm(residual, norm.weight, norm.eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def gelu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh").mul_(up)


GATES = {"silu": silu_mul, "gelu": gelu_mul}
TORCH_OPS = Ops(linear, gated, adding, add_rms_norm, rope_and_store, GatheredAttention, sample)
