"""cuDNN's causal attention, for the start of a long prompt, where no key has to come from a page."""

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import Ints, Layout

STRIDE = 1024  # cuDNN compiles a plan for each length, so it gets only multiples of this
SHORTEST = 2048  # below this, the paged kernel is faster


def dense_lengths(layout: Layout) -> Ints:
    """How many of each span's tokens to attend densely. The paged kernel does the rest."""
    return np.where((layout.starts == 0) & (layout.counts >= SHORTEST), layout.counts // STRIDE * STRIDE, 0)


def dense_attention(qkv: Tensor, out: Tensor) -> None:
    """qkv: [tokens, heads + 2 * kv_heads, head_dim], a sequence's first tokens; out: [tokens, heads, head_dim]"""
    heads = out.shape[1]
    kv_heads = (qkv.shape[1] - heads) // 2
    query, key, value = qkv[None].transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out.copy_(scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[0].transpose(0, 1))
