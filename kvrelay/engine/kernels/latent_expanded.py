"""Latent attention in the expanded form, for long spans. Their contexts are expanded in rounds of bounded size."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from kvrelay.engine.batch import Ints, Layout, Place, expand
from kvrelay.engine.layers.latent import LatentShape

TILE_COLUMNS = tl.constexpr(8)
STAGES = 3


class Tiling(NamedTuple):
    queries: int  # of a program
    keys: int  # at a time
    warps: int


def choose_tiling(is_hopper: bool, dtype: torch.dtype) -> Tiling:
    """Cards other than Hopper may have only 99 KiB of shared memory."""
    if dtype == torch.float32:
        return Tiling(128, 16, 16) if is_hopper else Tiling(32, 16, 4)
    return Tiling(128, 64, 8) if is_hopper else Tiling(128, 32, 8)


class Round(NamedTuple):
    context: Tensor  # rows of the cache
    tiles: Tensor


def plan_rounds(
    layout: Layout, spans: NDArray[np.intp], place: Place, size: int, tile_rows: int
) -> tuple[Ints, Ints, list[tuple[slice, slice]]]:
    """The cache's rows for these spans' contexts, one after the other; the tiles; and each round's part of both.

    A tile is (first query row, queries, the first query's own key, first key, end of the keys, whether it has had keys
    before, whether it has more to come, round). Keys are counted from the start of the round.
    """
    ends, counts = layout.ends[spans], layout.counts[spans]
    owner, positions = expand(ends)
    context = layout.locate(place, spans[owner].astype(np.int32), positions)

    owner, index = expand(-(-counts // tile_rows))
    rows = layout.first_rows[spans][owner] + index * tile_rows
    queries, begin = np.minimum(tile_rows, counts[owner] - index * tile_rows), (np.cumsum(ends) - ends)[owner]
    own = begin + layout.positions[rows]
    tile, later = expand((own + queries - 1) // size - begin // size + 1)
    number = begin[tile] // size + later
    own, begin = own[tile] - number * size, np.maximum(0, begin[tile] - number * size)
    end = own + queries[tile]
    columns = rows[tile], queries[tile], own, begin, np.minimum(end, size), later > 0, end > size, number
    tiles = np.stack(columns, axis=1, dtype=np.int32)[np.lexsort((begin - end, number))]  # long ones first in each
    edges = np.searchsorted(tiles[:, -1], np.arange(number.max() + 2))
    return context, tiles, [(slice(n * size, (n + 1) * size), slice(*edges[n : n + 2])) for n in range(len(edges) - 1)]


def expanded_attention(
    shape: LatentShape,
    queries: Tensor,
    expansion: Tensor,
    cache: Tensor,
    out: Tensor,
    rounds: list[Round],
    tiling: Tiling,
) -> None:
    """A row of zeros in the tiles is padding."""
    partial = torch.empty_like(out, dtype=torch.float32)  # from one round to the next
    log_totals = partial.new_empty(out.shape[:2])
    for context, tiles in rounds:
        # As integers, which torch can gather whatever the cache's type.
        latents = cache.view(torch.int64).index_select(0, context).view(cache.dtype).to(out.dtype)
        _attend_expanded[(shape.heads, len(tiles))](
            *(queries, queries.stride(0), linear(latents[:, : shape.rank], expansion.flatten(0, 1)), latents, out),
            *(tiles, partial, log_totals, shape.scale * math.log2(math.e), *shape[:5], tiling.queries, tiling.keys),
            num_warps=tiling.warps,
            num_stages=STAGES,
        )


@triton.jit
def _attend_expanded(
    queries: tl.tensor,
    query_stride: tl.tensor,
    expanded: tl.tensor,  # [keys, HEADS, PLAIN + VALUE]
    latents: tl.tensor,  # [keys, RANK + ROTATED]
    out: tl.tensor,
    tiles: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    SCALE: tl.constexpr,  # to units of log 2
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTATED: tl.constexpr,
    VALUE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, entry = tl.program_id(0), tiles + tl.program_id(1) * TILE_COLUMNS
    first_row, count, own = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    begin, end, goes_on, has_more = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6)
    index, tokens = tl.arange(0, TILE), tl.arange(0, BLOCK)
    plains, turning, values = tl.arange(0, PLAIN)[None, :], tl.arange(0, ROTATED)[None, :], tl.arange(0, VALUE)[None, :]
    rows, real = (first_row + index).to(tl.int64), index < count
    queries += rows[:, None] * query_stride + head * (PLAIN + ROTATED)
    plain, rotated = (
        tl.load(queries + plains, real[:, None], 0.0),
        tl.load(queries + PLAIN + turning, real[:, None], 0.0),
    )

    # What the rounds before have given counts as one key, whose score is their log total.
    place = rows * HEADS + head
    peak = tl.load(log_totals + place, real & (goes_on != 0), -float("inf"))
    result = tl.load(partial + place[:, None] * VALUE + values, real[:, None] & (goes_on != 0), 0.0)
    total = tl.full([TILE], 1.0, tl.float32)
    diagonal = begin + (tl.minimum(tl.maximum(own, begin), end) - begin) // BLOCK * BLOCK  # all see all before this
    for masked in tl.static_range(2):
        for start in range(diagonal if masked else begin, end if masked else diagonal, BLOCK):
            keys = start + tokens
            # Past the end, the last is read again: a stranger's could hold a NaN, which a weight of 0 does not remove.
            read = (tl.minimum(keys, end - 1) if masked else keys).to(tl.int64)[:, None]
            at = expanded + (read * HEADS + head) * (PLAIN + VALUE)
            shared = tl.load(latents + read * (RANK + ROTATED) + RANK + turning)
            scores = tl.dot(plain, tl.trans(tl.load(at + plains)), input_precision="ieee")
            scores = tl.dot(rotated, tl.trans(shared), scores, input_precision="ieee")
            if masked:
                scores = tl.where(keys[None, :] <= tl.minimum(own + index, end - 1)[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
            block = tl.load(at + PLAIN + values)
            result = tl.dot(weights.to(block.dtype), block, result * decay[:, None], input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
    result /= total[:, None]
    if has_more:
        tl.store(partial + place[:, None] * VALUE + values, result, real[:, None])
        tl.store(log_totals + place, peak + tl.log2(total), real)
    else:
        tl.store(out + place[:, None] * VALUE + values, result, real[:, None])
