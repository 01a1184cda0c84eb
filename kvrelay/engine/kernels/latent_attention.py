"""Shares a step's latent attention out between the absorbed and the expanded form, on a GPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import Layout
from kvrelay.engine.devices import HOPPER, generation
from kvrelay.engine.kernels.latent_absorbed import AbsorbedAttention
from kvrelay.engine.kernels.latent_expanded import TILE_COLUMNS, Round, choose_tiling, expanded_attention, plan_rounds
from kvrelay.engine.kernels.latent_store import store_latents
from kvrelay.engine.layers.latent import LatentAttention, LatentShape
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.planner import GraphSize, Plan, Room
from kvrelay.engine.sizing import Sizes
from kvrelay.protocol.errors import StartupError

SHORTEST_EXPANDED = 64  # tokens; a shorter span does not repay the expansion of its context
FEWEST_SCORES = 2**22  # over all such spans; fewer do not repay running without a CUDA graph
_MIN_CHUNK_TOKENS = 4096


class PagedLatents(LatentAttention):
    """MLA on a GPU. Long spans run in the expanded form (prefill), and all other rows in the absorbed form (decode).

    The expanded form takes a third of the arithmetic for each score, but first a GEMM over the whole context.
    """

    padding = {"kv_rows": -1, "rows": -1}

    def __init__(self, shape: LatentShape, cos_sin_cache: Tensor, sizes: Sizes) -> None:
        super().__init__(shape, cos_sin_cache)
        for name, size, limit in (
            ("kv_lora_rank", shape.rank, 512),
            ("qk_nope_head_dim", shape.plain, 128),
            ("qk_rope_head_dim", shape.rotated, 64),
            ("v_head_dim", shape.value, 128),
        ):
            if size.bit_count() != 1 or not 16 <= size <= limit:
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to {limit}, not {size}")
        is_hopper, dtype = generation(sizes.device) == HOPPER, sizes.precision.dtype
        self._tiling = choose_tiling(is_hopper, dtype)
        self._decode = AbsorbedAttention(shape, is_hopper, dtype, sizes.device)
        self._sizes, self._chunk_tokens = sizes, max(_MIN_CHUNK_TOKENS, sizes.step_tokens)

    def rooms(self, size: GraphSize) -> list[Room]:
        return [{"kv_rows": size.rows} | self._decode.room(size.rows)]

    def plan(self, layout: Layout) -> Plan:
        is_expanded = self._spans_to_expand(layout)
        tables = self._decode.tables(layout, np.flatnonzero(~is_expanded[layout.row_spans]))
        tables["kv_rows"] = layout.kv_rows(self.shape.place)
        if not is_expanded.any():
            return Plan(tables)
        spans = np.flatnonzero(is_expanded)
        tables["context"], tables["tiles"], chunks = plan_rounds(
            layout, spans, self.shape.place, self._chunk_tokens, self._tiling.queries
        )
        return Plan(tables, chunks)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._tables, self._pages = tables, pages
        self._chunks = [
            Round(tables["context"][context], tables["tiles"].view(-1, TILE_COLUMNS.value)[tiles])
            for context, tiles in loose or ()
        ]

    def store(self, queries: Tensor, latents: Tensor, norm: Norm, positions: Tensor, cache: Tensor) -> Tensor:
        store_latents(self.shape, queries, latents, norm, self.rotations, positions, cache, self._tables["kv_rows"])
        return torch.unflatten(queries[0], 1, (self.shape.heads, -1))

    def attend(self, queries: Tensor, kv_b_weight: Tensor, cache: Tensor) -> Tensor:
        out = queries.new_empty(len(queries), self.shape.heads, self.shape.value)
        if len(self._tables["rows"]):
            self._decode(queries, kv_b_weight, cache, out, self._tables, self._pages)
        if self._chunks:
            expanded_attention(self.shape, queries, kv_b_weight, cache, out, self._chunks, self._tiling)
        return out

    def warm_up(self, most_rows: int) -> None:
        """Compiles the prefill kernel, which a step of padding never reaches."""
        shape, sizes = self.shape, self._sizes
        zeros = partial(torch.zeros, dtype=sizes.precision.dtype, device=sizes.device)
        queries, out = zeros(1, shape.heads, shape.plain + shape.rotated), zeros(1, shape.heads, shape.value)
        kv_b_weight = zeros(shape.heads, shape.plain + shape.value, shape.rank)
        cache = zeros(1, shape.rank + shape.rotated)
        padding = Round(zeros(self._chunk_tokens, dtype=torch.int32), zeros(1, TILE_COLUMNS.value, dtype=torch.int32))
        expanded_attention(shape, queries, kv_b_weight, cache, out, [padding], self._tiling)

    def _spans_to_expand(self, layout: Layout) -> NDArray[np.bool_]:
        is_long = layout.counts >= SHORTEST_EXPANDED
        scores = self.shape.heads * layout.positions[is_long[layout.row_spans]].sum(dtype=np.int64)
        return is_long if scores >= FEWEST_SCORES else np.zeros_like(is_long)
