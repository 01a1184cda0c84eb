"""RMSNorm in torch: plain, fused with the residual add, and on query and key heads."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class RMSNorm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float
    fp8_output: bool = False  # the next GEMM is in FP8, so the norm may quantize its output
    post_norm_weight: Tensor | None = None  # Gemma: the block's output is normalized with this before it is added
    residual_scale: Tensor | None = None  # [1]. Gemma 4: the residual is multiplied by this after the addition


class QKNorm(NamedTuple):
    """The RMSNorm that some families apply to each query and key head before RoPE."""

    query: Tensor
    key: Tensor
    eps: float
    values: bool = False  # value heads are normalized too, without a weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm, computed in the weight's dtype, which may be wider than that of `x`."""
    if weight.dtype != x.dtype:
        return rms_norm(x.to(weight.dtype), weight, eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(partials: Tensor, residual: Tensor, norm: RMSNorm) -> Tensor:
    """Fused residual add and RMSNorm. Adds `partials`, [splits, rows, hidden], to `residual` in place."""
    if norm.post_norm_weight is not None:
        partials = rms_norm(partials.sum(0, keepdim=True), norm.post_norm_weight, norm.eps)
    for partial in partials.unbind():
        residual.add_(partial)
    if norm.residual_scale is not None:
        residual.mul_(norm.residual_scale)
    return rms_norm(residual, norm.weight, norm.eps)
