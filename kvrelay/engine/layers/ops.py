"""The table of device-specific operations that a model is built with, so that one model file serves every device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.layers.attention import AttentionBackend, AttentionShape, QKVLayout, TorchAttention
from kvrelay.engine.layers.device_tokens import apply_patches, keep_accepted, read_tokens
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.linear import (
    GatedLinear,
    Linear,
    RowParallelLinear,
    gated_linear,
    linear,
    row_parallel_linear,
    squared_relu,
)
from kvrelay.engine.layers.norm import QKNorm, RMSNorm, add_rms_norm
from kvrelay.engine.layers.rope import rope_and_store
from kvrelay.engine.quantization import Matrix
from kvrelay.engine.sampling.reference import sample
from kvrelay.engine.sizing import EngineSizes


@dataclass(frozen=True, slots=True)
class Ops:
    linear: Callable[[Projection], Linear]
    gated_linear: Callable[[Projection, Activation], GatedLinear]  # the projection has two shards: gate and up
    row_parallel_linear: Callable[[Projection], RowParallelLinear]
    squared_relu: Callable[[Tensor], Tensor]  # in place
    scaled_copy: Callable[[Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, RMSNorm], Matrix]
    rope_and_store: Callable[
        [Tensor, Tensor | None, Tensor, Tensor, Tensor, QKNorm | None, Tensor | None, QKVLayout], None
    ]
    attention: Callable[[AttentionShape, EngineSizes], AttentionBackend]
    sample: Callable[[Tensor, Tensor, Tensor], Tensor]
    read_tokens: Callable[[Tensor, Tensor, int], Tensor]
    keep_accepted: Callable[[Tensor, Tensor, Tensor, int], None]
    apply_patches: Callable[[Tensor, Tensor, Tensor], None]


TORCH_OPS = Ops(
    linear=linear,
    gated_linear=gated_linear,
    row_parallel_linear=row_parallel_linear,
    squared_relu=squared_relu,
    scaled_copy=torch.mul,
    add_rms_norm=add_rms_norm,
    rope_and_store=rope_and_store,
    attention=TorchAttention,
    sample=sample,
    read_tokens=read_tokens,
    keep_accepted=keep_accepted,
    apply_patches=apply_patches,
)
