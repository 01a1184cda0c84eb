"""Shared prefixes: finds the KV that several of a step's rows attend to, and divides it among a kernel's programs.

Rows that have one page at the same place of their main page tables have the same tokens up to there, and so the same
KV in every layer. That holds for samples of one prompt, for hits in the prefix cache, and for a sequence's draft
tokens. The prefixes form a tree, and each edge that is worth it becomes a *segment*, which is read once for all the
rows below it. Each row then reads the rest of its context alone, and merges the partial results.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvrelay.engine.batch import HostBatch, Ints, TableCapacity, expand_counts

# Of one layer's KV. Less does not repay a launch and the planning, as repeated reads of so little come from L2.
MIN_SAVED_BYTES = 96 * 2**20
MIN_SEGMENT_TOKENS = 32  # a shorter segment costs a row more in partial results than it saves in KV
MIN_SAVED_TOKENS = 128  # by one segment, which must repay the start of a program's pipeline
MIN_LANE_TOKENS = 128  # below this, merging costs more than splitting gains
SEGMENTS_PER_ROW = 3  # on average. It bounds the tables; a deeper tree loses its shortest segments.
HIDDEN_RATIO = 4  # rows that read this many times as many tokens alone hide a pass that has only half of the GPU
PIECE_COLUMNS, MEMBER_COLUMNS = 5, 3


class Contexts(NamedTuple):
    """What some rows of a step attend to, in one kind of layer."""

    rows: Ints
    spans: Ints  # that the rows belong to
    begins: Ints  # the first position that each sees
    ends: Ints
    page_offsets: Ints  # of their page tables for this kind of layer


class Segment(NamedTuple):
    """Positions that the contexts `first` to `last` (exclusive) of the sorted order share."""

    first: int
    last: int
    begin: int
    end: int


class SharedPlan(NamedTuple):
    """The shared pass of one step, and by context what it leaves to the rows' own pass."""

    tables: dict[str, Ints]
    begins: Ints  # of what the row reads alone, which is at least its own token
    first_partials: Ints  # the row's partial results are consecutive
    partial_counts: Ints


class _Work(NamedTuple):
    """A shared pass by places in the sorted order. It has no rows or page tables, so later steps can use it too."""

    lanes: Ints
    pieces: Ints  # with a place whose page table has the piece's pages, instead of that table's offset
    members: Ints  # a place for each line
    begins: Ints  # by place, of what the row reads alone


class SharedPrefixPlanner:
    """Plans a shared pass, in which each of `lanes` programs works through an equal share of the segments (stream-K).

    A segment's rows are cut into tiles, and a *piece* is one tile with a range of positions. The tables are:

    - `lanes`: the first piece of each lane, and then the number of pieces.
    - `pieces`: (page table offset, begin, end, first line in `members`, number of lines).
    - `members`: (row, where its partial result goes, the first position that it sees).
    """

    def __init__(
        self,
        lanes: int,
        tile_members: int,
        tile_cost: float,
        block: int,
        token_bytes: int,
        max_context: int,
        overlaps: bool = False,
    ) -> None:
        """A tile takes as long as `tile_cost` rows alone.

        `block` is the kernel's tokens per iteration, and `token_bytes` one token's KV in one layer. With
        `overlaps`, the rows' own pass runs at the same time, on the SMs that this one leaves.
        """
        self.lanes, self._tile_members, self._tile_cost, self._block = lanes, tile_members, tile_cost, block
        self._max_context, self._min_saved = max_context, MIN_SAVED_BYTES // token_bytes
        self._overlaps = overlaps
        self._cached_work = lru_cache(4)(self._work)  # the tree stays the same while the same sequences decode

    def max_partials(self, rows: int) -> int:
        """The most partial results of that many rows. It is 0 if they can never gain from sharing."""
        if self._tile_members <= self._tile_cost or (rows - 1) * self._max_context <= self._min_saved:
            return 0
        return SEGMENTS_PER_ROW * rows + self.lanes * min(rows, self._tile_members)

    def capacity(self, rows: int) -> TableCapacity:
        if not (partials := self.max_partials(rows)):
            return {}
        pieces = SEGMENTS_PER_ROW * rows + self.lanes
        return {"lanes": self.lanes + 1, "pieces": pieces * PIECE_COLUMNS, "members": partials * MEMBER_COLUMNS}

    def plan(self, batch: HostBatch, contexts: Contexts) -> SharedPlan | None:
        """None if too little is shared, which is quickly seen if nothing is."""
        count, seen = len(contexts.rows), contexts.ends - contexts.begins
        if not self.max_partials(count) or seen.sum() - seen.max() <= self._min_saved:
            return None
        if not (found := _sort_by_prefix(batch, contexts)):
            return None
        order, common = found
        tree = tuple(common), tuple(contexts.begins[order].tolist()), count
        if not (work := self._cached_work(*tree, self.lanes)):
            return None
        alone = seen.sum() - (work.begins - contexts.begins[order]).sum()
        if self._overlaps and alone >= HIDDEN_RATIO * (work.pieces[:, 2] - work.pieces[:, 1]).sum():
            work = self._cached_work(*tree, self.lanes // 2) or work
        begins, pieces, context = contexts.begins.copy(), work.pieces.copy(), order[work.members]
        begins[order], pieces[:, 0] = work.begins, contexts.page_offsets[order[pieces[:, 0]]]
        partials = np.empty_like(context)
        partials[context.argsort(kind="stable")] = np.arange(len(context))
        members = np.stack([contexts.rows[context], partials, contexts.begins[context]], axis=1, dtype=np.int32)
        counts = np.bincount(context, minlength=count).astype(np.int32)
        tables = {"lanes": work.lanes, "pieces": pieces, "members": members}
        return SharedPlan(tables, begins, counts.cumsum(dtype=np.int32) - counts, counts)

    def _work(self, common: tuple[int, ...], begins: tuple[int, ...], rows: int, most_lanes: int) -> _Work | None:
        segments = _choose_segments(common, begins, SEGMENTS_PER_ROW * rows)
        if not segments or max(0, sum(map(self._saved_tokens, segments))) < self._min_saved:
            return None
        own_begins, readers = np.array(begins, np.int32), []
        for first, last, _, end in segments:  # a segment comes after those above it
            own_begins[first:last] = end
            readers.append(begins.index(min(begins[first:last]), first))  # its window has all of the segment's pages
        lanes, pieces = self._cut(np.array(segments, np.int32), np.array(readers, np.int32), most_lanes)
        piece, index = expand_counts(pieces[:, 4])
        members = pieces[piece, 3] + index
        pieces[:, 3] = np.flatnonzero(index == 0)
        return _Work(lanes, pieces, members, np.maximum(own_begins, begins, dtype=np.int32))

    def _saved_tokens(self, segment: Segment) -> float:
        members = segment.last - segment.first
        tiles = -(-members // self._tile_members)
        return (members - tiles * self._tile_cost) * (segment.end - segment.begin)

    def _cut(self, segments: Ints, readers: Ints, most_lanes: int) -> tuple[Ints, Ints]:
        """The lanes and pieces of `_Work`, but with each piece's first member as a place in the sorted order."""
        first, last, begin, end = segments.T
        tile_counts = -(-(last - first) // self._tile_members)
        segment, index = expand_counts(tile_counts)
        low, high = (first[segment] + (last - first)[segment] * at // tile_counts[segment] for at in (index, index + 1))
        # All tiles' blocks are laid in a line, each after one block that stands for the cost of starting it.
        costs = 1 - (begin - end)[segment] // self._block
        total, starts = int(costs.sum()), costs.cumsum() - costs
        used = max(1, min(most_lanes, total * self._block // MIN_LANE_TOKENS))
        cuts = np.minimum(np.arange(self.lanes + 1) * total // used, total)
        edges = np.union1d(cuts, starts + 1)
        tile = starts.searchsorted(edges[:-1], "right") - 1
        is_work = edges[:-1] > starts[tile]
        tile, left, right = tile[is_work], edges[:-1][is_work], edges[1:][is_work]
        segment = segment[tile]
        origin = begin[segment] - (starts[tile] + 1) * self._block
        positions = origin + left * self._block, np.minimum(origin + right * self._block, end[segment])
        pieces = np.stack([readers[segment], *positions, low[tile], (high - low)[tile]], axis=1, dtype=np.int32)
        return left.searchsorted(cuts).astype(np.int32), pieces


def _sort_by_prefix(batch: HostBatch, contexts: Contexts) -> tuple[Ints, list[int]] | None:
    """The contexts that may share a prefix, sorted by their pages, and the tokens that each shares with the next."""
    pages, size = batch.pages, batch.page_size
    order = np.flatnonzero(contexts.ends > MIN_SEGMENT_TOKENS).astype(np.int32)
    offsets = batch.page_offsets[contexts.spans]
    if len(set(pages[offsets[order] + (MIN_SEGMENT_TOKENS - 1) // size].tolist())) == len(order):
        return None
    keys = [batch.spans[span].pages.tobytes() for span in contexts.spans.tolist()]
    order = np.array(sorted(order.tolist(), key=keys.__getitem__), np.int32)

    # A binary search for all neighbours at once. It passes over a page only if the two have that very page.
    this, following = order[:-1], order[1:]
    most = np.minimum(contexts.ends[this], contexts.ends[following]) - 1
    limit, equal = -(-most // size), np.zeros_like(most)
    these, those = offsets[this] - 1, offsets[following] - 1
    for bit in reversed(range(int(limit.max()).bit_length())):
        tried = np.minimum(equal + (1 << bit), limit)
        equal = np.where(pages[these + tried] == pages[those + tried], tried, equal)
    common = np.minimum(equal * size, most)
    common[common <= np.maximum(contexts.begins[this], contexts.begins[following])] = 0  # it has left a window
    return order, common.tolist()


def _choose_segments(common: tuple[int, ...], begins: tuple[int, ...], max_members: int) -> list[Segment]:
    """The segments that are worth sharing, parents first. One that is left out is read with each of its children."""
    nodes, shortest = _tree_nodes(common), MIN_SEGMENT_TOKENS
    while True:
        segments, above = list[Segment](), list[Segment]()
        for first, last, end in nodes:
            while above and not above[-1].first <= first < above[-1].last:
                above.pop()
            begin = max(above[-1].end if above else 0, min(begins[first:last]))
            if end - begin >= shortest and (last - first - 1) * (end - begin) >= MIN_SAVED_TOKENS:
                above.append(Segment(first, last, begin, end))
                segments.append(above[-1])
        if sum(segment.last - segment.first for segment in segments) <= max_members:
            return segments
        shortest *= 2


def _tree_nodes(common: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The prefix tree's inner nodes as (first context, last + 1, depth), each before all that are below it."""
    nodes, open_nodes = [], [(0, 0)]
    for index, depth in enumerate([*common, 0]):
        first = index
        while open_nodes[-1][1] > depth:
            first, deeper = open_nodes.pop()
            nodes.append((first, index + 1, deeper))
        if open_nodes[-1][1] < depth:
            open_nodes.append((first, depth))
    return nodes[::-1]
