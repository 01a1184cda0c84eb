"""The operations that a model is given on a GPU."""

from kvrelay.engine.kernels.fused import add_rms_norm, rope_and_store, silu_mul
from kvrelay.engine.kernels.linear import linear
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.layers.ops import Ops

TRITON_OPS = Ops(linear, add_rms_norm, rope_and_store, silu_mul, sample)
