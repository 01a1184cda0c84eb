"""Multi-head latent attention: what a layer asks for, and how a CPU does it.

A head's keys and values are linear in the latents. So either the latents are *expanded* to keys and values, or the
expansion is *absorbed*: the query is taken to the latents' space, and their weighted sum is taken back to a value.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from kvrelay.engine.batch import Layout, Place
from kvrelay.engine.layers.fp8 import narrowed
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.rope import rotate
from kvrelay.engine.planner import Plan, Planner


class LatentShape(NamedTuple):
    """Of one rank."""

    heads: int
    rank: int  # of a latent
    plain: int  # the part of a query or a key that is not rotated
    rotated: int
    value: int
    interleaved: bool
    scale: float
    place: Place


class LatentAttention(Planner, ABC):
    """A layer's cache is [rows, rank + rotated]."""

    def __init__(self, shape: LatentShape, rotations: Tensor) -> None:
        self.shape, self.rotations = shape, rotations

    @abstractmethod
    def store(self, queries: Tensor, latents: Tensor, norm: Norm, positions: Tensor, cache: Tensor) -> Tensor:
        """Takes both as [parts, rows, values] to add up. Returns the rotated queries, as [rows, heads, values]."""

    @abstractmethod
    def attend(self, queries: Tensor, expansion: Tensor, cache: Tensor) -> Tensor:
        """[rows, heads, value], where `expansion` is [heads, plain + value, rank]."""


class _Span(NamedTuple):
    rows: slice
    context: Tensor  # rows of the cache
    visible: Tensor | None  # [1, rows, 1, context], unless all are


class GatheredLatents(LatentAttention):
    """Absorbs, for one span at a time."""

    def plan(self, layout: Layout) -> Plan:
        return Plan({"kv_rows": layout.kv_rows(self.shape.place)}, layout)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._kv_rows = tables["kv_rows"].long()
        self._spans = [self._span(loose, index) for index in range(len(loose.counts))]

    def store(self, queries: Tensor, latents: Tensor, norm: Norm, positions: Tensor, cache: Tensor) -> Tensor:
        shape, angles = self.shape, self.rotations.index_select(0, positions)
        queries, latents = queries.sum(0).unflatten(1, (shape.heads, -1)), latents.sum(0)
        rotate(queries[:, :, shape.plain :], angles, shape.interleaved)
        rotate(latents[:, None, shape.rank :], angles, shape.interleaved)
        latents[:, : shape.rank] = rms_norm(latents[:, : shape.rank], norm.weight.shape, norm.weight, norm.eps)
        cache[self._kv_rows] = narrowed(latents, cache.dtype)
        return queries

    def attend(self, queries: Tensor, expansion: Tensor, cache: Tensor) -> Tensor:
        shape = self.shape
        absorbed = torch.einsum("rhp,hpl->rhl", queries[:, :, : shape.plain], expansion[:, : shape.plain])
        absorbed = torch.cat([absorbed, queries[:, :, shape.plain :]], dim=2)
        for rows, context, visible in self._spans:
            # Rows stand in for heads and heads for rows, so that even one token makes a matrix product.
            latents = cache.index_select(0, context).to(queries.dtype)[None, None]
            absorbed[rows] = scaled_dot_product_attention(
                absorbed[None, rows], latents, latents, visible, scale=shape.scale, enable_gqa=True
            )[0]
        return torch.einsum("rhl,hvl->rhv", absorbed[:, :, : shape.rank], expansion[:, shape.plain :])

    def _span(self, layout: Layout, index: int) -> _Span:
        rows = slice(layout.first_rows[index], layout.last_rows[index] + 1)
        positions = np.arange(layout.ends[index], dtype=np.int32)
        context = layout.locate(self.shape.place, np.array(index), positions)
        visible = torch.from_numpy(positions <= layout.positions[None, rows, None, None])
        return _Span(rows, torch.from_numpy(context), visible if layout.counts[index] > 1 else None)
