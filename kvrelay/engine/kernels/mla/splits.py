"""Split-KV for MLA decode: how contexts are cut so that every SM has work, and the kernel that merges the results."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import Ints, expand_counts
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options

SPLIT_COLUMNS, MERGE_COLUMNS = tl.constexpr(7), tl.constexpr(4)
# Costs, in the time for one token of a split. They are fitted to an H100.
SPLIT_COST = 192  # of starting and ending a split
PARTIAL_COST = 440  # of writing and merging one partial result for each lane


class Splits(NamedTuple):
    """Ranges of contexts' tokens, in the order in which their programs start."""

    contexts: Ints
    begins: Ints
    ends: Ints


class SplitPlanner(NamedTuple):
    """The GPU runs `lanes` splits at once, and starts the next split when one ends."""

    lanes: int
    block: int  # a context is cut at multiples of this many tokens

    @property
    def max_partials(self) -> int:
        """The most splits of contexts that have several."""
        return 2 * self.lanes

    def plan(self, lengths: Ints) -> Splits:
        """Even splits, unless they would leave lanes idle for longer than more partial results would take."""
        blocks = -(-lengths // self.block)
        contexts, begins, ends = self._cut_evenly(blocks)
        more_partials = self.lanes + min(self.lanes, len(blocks)) - int((ends - begins < blocks[contexts]).sum())
        work = int(blocks.sum()) * self.block + (len(blocks) + self.lanes) * SPLIT_COST + more_partials * PARTIAL_COST
        if self._duration((ends - begins) * self.block + SPLIT_COST) > work / self.lanes:
            contexts, begins, ends = self._fill_lanes(blocks)
        return Splits(contexts, begins * self.block, np.minimum(ends * self.block, lengths[contexts]))

    def _cut_evenly(self, blocks: Ints) -> Splits:
        """Cuts each context into equal splits of at least a lane's share. Long splits start first."""
        shortest = max(1, int(blocks.sum()) / self.lanes)
        each = -(-blocks // np.maximum(1, blocks / shortest).astype(np.int32))
        contexts, index = expand_counts(-(-blocks // each))
        begins = index * each[contexts]
        ends = np.minimum(begins + each[contexts], blocks[contexts])
        order = np.argsort(begins - ends, kind="stable")
        return Splits(contexts[order], begins[order], ends[order])

    def _duration(self, costs: Ints) -> int:
        """An estimate for falling costs: the lane that ends a wave first takes the longest split of the next wave."""
        waves = np.zeros((-(-len(costs) // self.lanes), self.lanes), np.int64)
        waves.flat[: len(costs)] = costs
        return int((waves[::2].sum(0) + waves[1::2, ::-1].sum(0)).max())

    def _fill_lanes(self, blocks: Ints) -> Splits:
        """Lays the contexts end to end, and cuts them where a lane is full (McNaughton's wrap-around rule)."""
        setup = SPLIT_COST // self.block
        firsts = (blocks + setup).cumsum() - blocks  # where each context's first block lies
        share = -(-int(firsts[-1] + blocks[-1]) // self.lanes)
        lane_begins = np.arange(1, self.lanes) * share
        cut = np.maximum(0, firsts.searchsorted(lane_begins) - 1)
        offsets = lane_begins - firsts[cut]
        is_inside = (offsets > 0) & (offsets < blocks[cut])
        contexts = np.concatenate([np.arange(len(blocks)), cut[is_inside]], dtype=np.int32)
        begins = np.concatenate([np.zeros_like(blocks), offsets[is_inside]])
        at = firsts[contexts] + begins
        ends = np.minimum(begins + share - at % share, blocks[contexts])
        order = np.argsort(at % share, kind="stable")
        return Splits(contexts[order], begins[order], ends[order])


class MergeTiling(NamedTuple):
    """What one program loads at once, and how many rows are merged at once."""

    splits: int
    heads: int
    width: int
    rows: int


def choose_tiling(heads: int, merges: int) -> MergeTiling:
    """Few rows have many splits each. Many rows have few, or none, and the next kernel waits for every program."""
    if heads * merges <= 512:
        return MergeTiling(splits=32, heads=1, width=256, rows=merges)
    if heads <= 16:
        return MergeTiling(splits=4, heads=1, width=512, rows=merges)
    return MergeTiling(splits=4, heads=4, width=512, rows=min(merges, triton.cdiv(2048, heads)))  # one wave


def merge_splits(out: Tensor, merges: Tensor, partial: Tensor, lse: Tensor) -> None:
    """Writes row `i` of `out`, [rows, heads, latent_dim], from the partial results that merge `i` lists."""
    (_, heads, latent_dim), count = out.shape, len(merges) // MERGE_COLUMNS.value
    if not count:
        return
    tiling = choose_tiling(heads, count)
    width = min(tiling.width, latent_dim)
    _merge_splits_kernel[(triton.cdiv(heads, tiling.heads), tiling.rows, latent_dim // width)](
        out,
        merges,
        partial,
        lse,
        count,
        HEADS=heads,
        LATENT_DIM=latent_dim,
        AT_ONCE=tiling.splits,
        TILE=tiling.heads,
        WIDTH=width,
        **pdl_options(out.device),
    )


@triton.jit(do_not_specialize=["rows"])
def _merge_splits_kernel(
    out: tl.tensor,
    merges: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the splits of some heads, row by row. MLA's outputs are too large for the last split to merge them."""
    heads = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), HEADS - 1)[None, :, None]
    latent_dims = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    for index in range(tl.program_id(1), rows, tl.num_programs(1)):
        entry = merges + index * MERGE_COLUMNS
        first, own, first_shared = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        count = own + tl.load(entry + 3)
        pdl_barrier(PDL, LAUNCH_FIRST=True)
        if count > 0:
            row_max, row_sum = tl.full([1, TILE, 1], -float("inf"), tl.float32), tl.zeros([1, TILE, 1], tl.float32)
            acc = tl.zeros([1, TILE, WIDTH], tl.float32)
            for start in range(0, count, AT_ONCE):
                splits = start + tl.arange(0, AT_ONCE)[:, None, None]
                at = (splits + tl.where(splits < own, first, first_shared - own)) * HEADS + heads
                logs = tl.load(lse + at, splits < count, -float("inf"))
                values = tl.load(partial + at * LATENT_DIM + latent_dims, splits < count, 0.0)
                new_max = tl.maximum(row_max, tl.max(logs, 0, keep_dims=True))
                weights, rescale = tl.exp2(logs - new_max), tl.exp2(row_max - new_max)
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0, keep_dims=True)
                acc = acc * rescale + tl.sum(values * weights, 0, keep_dims=True)
            tl.store(out + (index * HEADS + heads) * LATENT_DIM + latent_dims, acc / row_sum)
