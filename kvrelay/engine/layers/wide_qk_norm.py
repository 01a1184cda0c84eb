"""A QK norm over all heads together. The heads are split over ranks, so the mean squares are all-reduced."""

import torch
from torch import Tensor

from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.norm import QKNorm


class WideQKNorm:
    def __init__(self, factory: LayerFactory, whole: QKNorm) -> None:
        """`whole` has the weights for the heads of all ranks."""
        config, shard, self._tp_group = factory.config, factory.tp_group.shard, factory.tp_group
        heads = shard.part(config.num_attention_heads), shard.kv_heads(config.num_key_value_heads)
        query, key = (
            weight[local.start * config.head_dim : local.stop * config.head_dim]
            for weight, local in zip((whole.query, whole.key), heads, strict=True)
        )
        self._norm, self._ranks = QKNorm(query, key, whole.eps), shard.tp_size
        self._mean_squares, self._normalize = mean_squares, normalize
        if factory.has_kernels:
            from kvrelay.engine.kernels import wide_qk_norm

            self._mean_squares, self._normalize = wide_qk_norm.mean_squares, wide_qk_norm.normalize

    def __call__(self, qkv: Tensor) -> None:
        """Normalizes the queries and the keys that each row of `qkv` begins with, in place.

        The mean of the ranks' means is right also if several ranks have the same KV head, as all heads have as many.
        """
        self._normalize(qkv, self._norm, self._tp_group.all_reduce(self._mean_squares(qkv, self._norm)), self._ranks)


def mean_squares(qkv: Tensor, norm: QKNorm) -> Tensor:
    """Those of the queries and of the keys, as [rows, 2] in float32."""
    return torch.stack([part.float().square().mean(1) for part in _queries_and_keys(qkv, norm)], dim=1)


def normalize(qkv: Tensor, norm: QKNorm, means: Tensor, ranks: int) -> None:
    """`means` is the sum of the `mean_squares` of all ranks."""
    scales = (means / ranks + norm.eps).rsqrt().split(1, dim=1)
    for part, scale, weight in zip(_queries_and_keys(qkv, norm), scales, (norm.query, norm.key), strict=True):
        part.copy_(part * scale * weight)


def _queries_and_keys(qkv: Tensor, norm: QKNorm) -> tuple[Tensor, Tensor]:
    return qkv[:, : len(norm.query)], qkv[:, len(norm.query) : len(norm.query) + len(norm.key)]
