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

SHORTEST_EXPANDED = 64  # tokens of a span; fewer do not repay the expansion of their context
FEWEST_SCORES = 2**22  # of all such spans; fewer do not repay running without a CUDA graph
_SHORTEST_ROUND = 4096  # tokens


class PagedLatents(LatentAttention):
    """Expanding takes a third of the arithmetic for each score, but first a product for each token of the context."""

    padding = {"kv_rows": -1, "rows": -1}

    def __init__(self, shape: LatentShape, rotations: Tensor, sizes: Sizes) -> None:
        super().__init__(shape, rotations)
        for name, size, most in (
            ("kv_lora_rank", shape.rank, 512),
            ("qk_nope_head_dim", shape.plain, 128),
            ("qk_rope_head_dim", shape.rotated, 64),
            ("v_head_dim", shape.value, 128),
        ):
            if size.bit_count() != 1 or not 16 <= size <= most:
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to {most}, not {size}")
        is_hopper, dtype = generation(sizes.device) == HOPPER, sizes.precision.dtype
        self._tiling = choose_tiling(is_hopper, dtype)
        self._absorbed = AbsorbedAttention(shape, is_hopper, dtype, sizes.device)
        self._sizes, self._round_tokens = sizes, max(_SHORTEST_ROUND, sizes.step_tokens)

    def rooms(self, size: GraphSize) -> list[Room]:
        return [{"kv_rows": size.rows} | self._absorbed.room(size.rows)]

    def plan(self, layout: Layout) -> Plan:
        is_expanded = self._to_expand(layout)
        tables = self._absorbed.tables(layout, np.flatnonzero(~is_expanded[layout.row_spans]))
        tables["kv_rows"] = layout.kv_rows(self.shape.place)
        if not is_expanded.any():
            return Plan(tables)
        spans = np.flatnonzero(is_expanded)
        tables["context"], tables["tiles"], rounds = plan_rounds(
            layout, spans, self.shape.place, self._round_tokens, self._tiling.queries
        )
        return Plan(tables, rounds)

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        self._tables, self._pages = tables, pages
        self._rounds = [
            Round(tables["context"][context], tables["tiles"].view(-1, TILE_COLUMNS.value)[tiles])
            for context, tiles in loose or ()
        ]

    def store(self, queries: Tensor, latents: Tensor, norm: Norm, positions: Tensor, cache: Tensor) -> Tensor:
        store_latents(self.shape, queries, latents, norm, self.rotations, positions, cache, self._tables["kv_rows"])
        return torch.unflatten(queries[0], 1, (self.shape.heads, -1))

    def attend(self, queries: Tensor, expansion: Tensor, cache: Tensor) -> Tensor:
        out = queries.new_empty(len(queries), self.shape.heads, self.shape.value)
        if len(self._tables["rows"]):
            self._absorbed(queries, expansion, cache, out, self._tables, self._pages)
        if self._rounds:
            expanded_attention(self.shape, queries, expansion, cache, out, self._rounds, self._tiling)
        return out

    def warm_up(self, most_rows: int) -> None:
        """No step of padding is expanded."""
        shape, sizes = self.shape, self._sizes
        zeros = partial(torch.zeros, dtype=sizes.precision.dtype, device=sizes.device)
        queries, out = zeros(1, shape.heads, shape.plain + shape.rotated), zeros(1, shape.heads, shape.value)
        expansion = zeros(shape.heads, shape.plain + shape.value, shape.rank)
        cache = zeros(1, shape.rank + shape.rotated)
        padding = Round(zeros(self._round_tokens, dtype=torch.int32), zeros(1, TILE_COLUMNS.value, dtype=torch.int32))
        expanded_attention(shape, queries, expansion, cache, out, [padding], self._tiling)

    def _to_expand(self, layout: Layout) -> NDArray[np.bool_]:
        is_long = layout.counts >= SHORTEST_EXPANDED
        scores = self.shape.heads * layout.positions[is_long[layout.row_spans]].sum(dtype=np.int64)
        return is_long if scores >= FEWEST_SCORES else np.zeros_like(is_long)
