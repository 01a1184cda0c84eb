"""The `Ops` table for a GPU."""

from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.kernels.device_tokens import apply_patches, keep_accepted, read_tokens
from kvrelay.engine.kernels.elementwise import add_rms_norm, rope_and_store, scaled_copy, squared_relu
from kvrelay.engine.kernels.linear import TritonGatedLinear, linear, row_parallel_linear
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.layers.ops import Ops

TRITON_OPS = Ops(
    linear=linear,
    gated_linear=TritonGatedLinear,
    row_parallel_linear=row_parallel_linear,
    squared_relu=squared_relu,
    scaled_copy=scaled_copy,
    add_rms_norm=add_rms_norm,
    rope_and_store=rope_and_store,
    attention=TritonAttention,
    sample=sample,
    read_tokens=read_tokens,
    keep_accepted=keep_accepted,
    apply_patches=apply_patches,
)
