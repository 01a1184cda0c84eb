"""Multi-head latent attention (MLA): the backend interface, and the torch backend.

The cache holds one latent for each token, and each head's keys and values are linear in it. So there are two forms.
The *expanded* form projects the latents up to keys and values. The *absorbed* form projects the query into the latent
space, attends there, and projects the result back up to a value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from kvrelay.engine.batch import HostBatch, MetadataBuilder, PageLayout, StepMetadata
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.layers.norm import RMSNorm
from kvrelay.engine.layers.rope import apply_rope
from kvrelay.engine.quantization import Matrix, saturating_cast

# `MLABackend.attend`, with the queries' latents and their positions in place of the queries.
FusedAttend = Callable[[Matrix, Tensor, Tensor, Tensor, Tensor | None], Tensor]


class MLAShape(NamedTuple):
    """The MLA parameters of one tensor-parallel rank."""

    heads: int
    kv_lora_rank: int  # the size of a latent
    nope_dim: int  # the part of a query or key head without RoPE
    rope_dim: int
    v_dim: int
    interleaved: bool
    scale: float
    page_layout: PageLayout


class MLABackend(MetadataBuilder, ABC):
    """MLA for all layers of a model. A layer's cache is [slots, kv_lora_rank + rope_dim], with any stride."""

    def __init__(self, shape: MLAShape, cos_sin_cache: Tensor) -> None:
        self.shape, self.cos_sin_cache = shape, cos_sin_cache

    @abstractmethod
    def bind_slots(self, slot_mapping: Tensor) -> None:
        """In place of `bind`, for a pass that only stores."""

    @abstractmethod
    def store(
        self,
        queries: Tensor,
        latents: Tensor,
        norm: RMSNorm,
        positions: Tensor,
        cache: Tensor,
        scales: Tensor | None = None,
    ) -> Tensor:
        """Applies RoPE, normalizes the latents and writes them to the cache.

        `queries` and `latents` are split-K partial sums, [splits, rows, values]. Returns the rotated queries as
        [rows, heads, nope_dim + rope_dim]. The queries may have no heads.

        `scales`, [2, 1], has the scale of the RoPE key and that of the latent. Each is stored divided by its scale, and
        the matching part of the queries is multiplied by it, so `attend` has only its output to scale.
        """

    @abstractmethod
    def attend(self, queries: Tensor, kv_b_weight: Tensor, cache: Tensor, scales: Tensor | None = None) -> Tensor:
        """Returns [rows, heads, v_dim]. `kv_b_weight` is [heads, nope_dim + v_dim, kv_lora_rank]."""

    def fused_attend(self, query_projection: Projection, rows: int) -> FusedAttend | None:
        """An `attend` that also projects and rotates the queries, if that is faster for this weight and step."""
        return None


class MLASpan(NamedTuple):
    """A span's rows, and what they attend to."""

    rows: slice
    context: Tensor  # cache slots
    visible: Tensor | None  # [1, rows, 1, context]; None for a single query


class TorchMLA(MLABackend):
    """MLA in the absorbed form, one span at a time."""

    def build(self, host_batch: HostBatch) -> StepMetadata:
        return StepMetadata({"slot_mapping": host_batch.slot_mapping(self.shape.page_layout)}, host_batch)

    def bind_slots(self, slot_mapping: Tensor) -> None:
        self._slot_mapping = slot_mapping

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self._slot_mapping = tables["slot_mapping"].long()
        self._spans = [self._span(eager_data, index) for index in range(len(eager_data.counts))]

    def store(
        self,
        queries: Tensor,
        latents: Tensor,
        norm: RMSNorm,
        positions: Tensor,
        cache: Tensor,
        scales: Tensor | None = None,
    ) -> Tensor:
        shape, cos_sin = self.shape, self.cos_sin_cache.index_select(0, positions)
        queries, latents = queries.sum(0).unflatten(1, (-1, shape.nope_dim + shape.rope_dim)), latents.sum(0)
        apply_rope(queries[:, :, shape.nope_dim :], cos_sin, shape.interleaved)
        apply_rope(latents[:, None, shape.kv_lora_rank :], cos_sin, shape.interleaved)
        compressed = latents[:, : shape.kv_lora_rank]
        compressed.copy_(rms_norm(compressed, norm.weight.shape, norm.weight, norm.eps))
        if scales is not None:
            queries[:, :, shape.nope_dim :].mul_(scales[0])
            queries[:, :, : shape.nope_dim].mul_(scales[1])
            latents = torch.cat([compressed / scales[1], latents[:, shape.kv_lora_rank :] / scales[0]], dim=1)
        cache[self._slot_mapping] = saturating_cast(latents, cache.dtype)
        return queries

    def attend(self, queries: Tensor, kv_b_weight: Tensor, cache: Tensor, scales: Tensor | None = None) -> Tensor:
        shape = self.shape
        absorbed = torch.einsum("rhp,hpl->rhl", queries[:, :, : shape.nope_dim], kv_b_weight[:, : shape.nope_dim])
        absorbed = torch.cat([absorbed, queries[:, :, shape.nope_dim :]], dim=2)
        for rows, context, visible in self._spans:
            # Rows and heads swap roles, so that even a single token makes a GEMM.
            latents = cache.index_select(0, context).to(queries.dtype)[None, None]
            absorbed[rows] = scaled_dot_product_attention(
                absorbed[None, rows], latents, latents, visible, scale=shape.scale, enable_gqa=True
            )[0]
        out = torch.einsum("rhl,hvl->rhv", absorbed[:, :, : shape.kv_lora_rank], kv_b_weight[:, shape.nope_dim :])
        return out if scales is None else out.mul_(scales[1])

    def _span(self, batch: HostBatch, index: int) -> MLASpan:
        rows = slice(batch.first_rows[index], batch.last_rows[index] + 1)
        positions = np.arange(batch.ends[index], dtype=np.int32)
        context = batch.cache_slots(self.shape.page_layout, np.array(index), positions)
        visible = torch.from_numpy(positions <= batch.positions[None, rows, None, None])
        return MLASpan(rows, torch.from_numpy(context), visible if batch.counts[index] > 1 else None)
