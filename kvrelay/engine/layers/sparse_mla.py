"""DeepSeek sparse attention (DSA): the backend interface, and the torch backend.

An indexer scores each token of a query's context, and MLA attends only to the `top_k` best. A token has one small index
key, and its score is the sum, over the indexer's heads, of `weight * relu(query . key)`. Only the order of the scores
matters, so the paper's constant factors are left out.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from kvrelay.engine.layers.mla import MLABackend, MLAShape, MLASpan, TorchMLA
from kvrelay.engine.layers.rope import apply_rope

_PRODUCTS_AT_ONCE = 2**22  # of a query head and a key


class IndexerShape(NamedTuple):
    """The parameters of an indexer. Every tensor-parallel rank has all its heads, and so selects the same tokens."""

    heads: int
    head_dim: int
    rope_dim: int  # the first values of a head, which are rotated
    interleaved: bool
    top_k: int


class LayerNorm(NamedTuple):
    """The parameters of a LayerNorm, in float32."""

    weight: Tensor
    bias: Tensor
    eps: float


class SparseMLABackend(MLABackend):
    """MLA in which `attend` follows the step's last `select`. A layer's cache of index keys is [slots, head_dim]."""

    indexer: IndexerShape
    needs_selection: bool  # whether any context of this step is longer than `top_k`. If not, attention is dense.

    @abstractmethod
    def store_index_keys(self, keys: Tensor, norm: LayerNorm, positions: Tensor, cache: Tensor) -> None:
        """Normalizes and rotates the keys, which are split-K partial sums, and writes them to the cache.

        The norm must keep them within the range of the cache's dtype.
        """

    @abstractmethod
    def select(self, queries: Tensor, weights: Tensor, positions: Tensor, cache: Tensor) -> None:
        """Selects each row's tokens. `queries`, [rows, heads, head_dim], is rotated in place.

        `weights` is [rows, heads]. To be called only if `needs_selection`.
        """


class TorchSparseMLA(TorchMLA, SparseMLABackend):
    """A single query gathers only its selected latents, and a longer span masks the others."""

    def __init__(self, shape: MLAShape, cos_sin_cache: Tensor, indexer: IndexerShape) -> None:
        super().__init__(shape, cos_sin_cache)
        self.indexer = indexer

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        super().bind(tables, pages, eager_data)
        self._dense_spans = self._spans
        self.needs_selection = any(len(span.context) > self.indexer.top_k for span in self._spans)

    def store_index_keys(self, keys: Tensor, norm: LayerNorm, positions: Tensor, cache: Tensor) -> None:
        keys = layer_norm(keys.sum(0, dtype=torch.float32), norm.weight.shape, *norm)
        self._rotate(keys[:, None], positions)
        cache[self._slot_mapping] = keys.to(cache.dtype)

    def select(self, queries: Tensor, weights: Tensor, positions: Tensor, cache: Tensor) -> None:
        self._rotate(queries, positions)
        self._spans = [
            self._narrow(span, queries[span.rows], weights[span.rows], cache)
            if len(span.context) > self.indexer.top_k
            else span
            for span in self._dense_spans
        ]

    def _rotate(self, heads: Tensor, positions: Tensor) -> None:
        cos_sin = self.cos_sin_cache.index_select(0, positions)
        apply_rope(heads[:, :, : self.indexer.rope_dim], cos_sin, self.indexer.interleaved)

    def _narrow(self, span: MLASpan, queries: Tensor, weights: Tensor, cache: Tensor) -> MLASpan:
        keys, top_k = cache.index_select(0, span.context).float().T, self.indexer.top_k
        rows = max(1, _PRODUCTS_AT_ONCE // (self.indexer.heads * len(span.context)))
        blocks = zip(queries.float().split(rows), weights.float()[:, None].split(rows), strict=True)
        scores = (weight @ (query @ keys).relu_() for query, weight in blocks)  # each is [rows, 1, context]
        if span.visible is None:
            return span._replace(context=span.context[next(scores).flatten().topk(top_k, sorted=False).indices])
        selected = torch.zeros_like(span.visible)
        for block, causal, chosen in zip(scores, span.visible[0].split(rows), selected[0].split(rows), strict=True):
            chosen.scatter_(2, block.masked_fill_(~causal, -torch.inf).topk(top_k, sorted=False).indices, True)
        return span._replace(visible=selected & span.visible)
