"""cuDNN's causal attention, for the start of a long prompt, where no key has to come from a page."""

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import Ints, Layout

STRIDE = 1024  # cuDNN compiles a plan for each length, so it gets only multiples of this
SHORTEST = 2048  # below this, the paged kernel is faster


def dense_lengths(layout: Layout, window: int | None) -> Ints:
    """How many of each span's tokens go to cuDNN: the start of a long prompt, where no key has to come from a page."""
    counts = np.minimum(layout.counts, window or layout.counts)
    return np.where((layout.starts == 0) & (counts >= SHORTEST), counts // STRIDE * STRIDE, 0)


def dense_attention(qkv: Tensor, out: Tensor, scale: float) -> None:
    """Causal attention over a sequence's first tokens.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]; out: [tokens, heads, head_dim]
    """
    heads = out.shape[1]
    kv_heads = (qkv.shape[1] - heads) // 2
    query, key, value = qkv[None].transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        result = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    out.copy_(result[0].transpose(0, 1))
