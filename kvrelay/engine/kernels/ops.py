"""The operations that a model is given on a GPU."""

from kvrelay.engine.kernels.attention import PagedAttention
from kvrelay.engine.kernels.fused import add_rms_norm, rope_and_store
from kvrelay.engine.kernels.linear import GatedProduct, adding, linear
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.layers.ops import Ops

TRITON_OPS = Ops(linear, GatedProduct, adding, add_rms_norm, rope_and_store, PagedAttention, sample)
