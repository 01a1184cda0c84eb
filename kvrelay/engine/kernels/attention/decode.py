"""The paged decode attention kernel. It uses split-KV (flash-decoding), so that any mix of contexts fills the GPU."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, Patch, TableCapacity, expand_counts
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.online_softmax import (
    LOG2_E,
    MAX_ACCUMULATOR_WIDTH,
    apply_gate,
    attend_block,
    attention_constants,
    cast_query,
    mask_head_padding,
    padded_width,
)
from kvrelay.engine.kernels.attention.shared_prefix import SharedTiling, choose_tiling, shared_prefix_attention
from kvrelay.engine.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from kvrelay.engine.layers.attention import AttentionShape
from kvrelay.engine.quantization import FP8
from kvrelay.engine.shared_prefixes import Contexts, SharedPlan, SharedPrefixPlanner
from kvrelay.engine.sizing import EngineSizes

SPLIT_COLUMNS = tl.constexpr(8)
BLOCK = 32  # tokens per iteration; see `_launch_options` for the exceptions
PROGRAMS = 256  # enough to saturate memory bandwidth; an FP8 cache takes twice as many, as each reads half the bytes
MIN_SPLIT_TOKENS = 64  # below this, merging costs more than splitting gains
# Long contexts get up to this many times as many programs. Short ones then fill in, and none is left to finish alone.
MAX_OVERSUBSCRIPTION, LONG_SPLIT_TOKENS = 8, 1024
# The time that one SM takes for a token, as a multiple of prefill attention's time for a whole tile of queries.
OWN_TOKEN_COST, SHARED_TOKEN_COST = 0.5, 2.0
SHARED_TILE_COST = 1.5  # in rows that read the same KV alone, and partly find it in L2
STAGES = 5  # loads through a page table need five pipeline stages to have two in flight


class DecodeAttention:
    """Cuts contexts into splits of about equal length. The last split of a context to finish merges them all.

    If contexts share enough of their prefixes, a launch before that attends to those, and its results are merged too.
    With PDL the two launches run at once, and only the merge waits.
    """

    def __init__(self, shape: AttentionShape, sizes: EngineSizes, tiling: SharedTiling | None = None) -> None:
        self._shape, self._constants = shape, attention_constants(shape)
        kv_dtype, device = sizes.precision.kv_dtype, sizes.device
        self._target_splits = max(1, PROGRAMS * (2 if kv_dtype == FP8 else 1) // shape.kv_heads)
        self._tiling = tiling = tiling or choose_tiling(shape, sizes.precision.dtype, kv_dtype, device)
        self._planner = SharedPrefixPlanner(
            lanes=max(1, tiling.programs // shape.kv_heads),
            tile_members=tiling.queries // (shape.heads // shape.kv_heads),
            tile_cost=SHARED_TILE_COST,
            block=tiling.block,
            token_bytes=2 * shape.kv_heads * shape.head_dim * kv_dtype.itemsize,
            max_context=min(sizes.max_tokens, shape.window or sizes.max_tokens),
            overlaps=pdl_options(device)["PDL"],
        )
        # Sparse attention has a context for each row, but those that are split come first, in under twice the most.
        # The shared pass's results follow those of the splits.
        most = MAX_OVERSUBSCRIPTION * self._target_splits
        self._max_splits = max(sizes.max_spans, most) + most
        partials = self._max_splits + self._planner.max_partials(sizes.max_spans)
        self._partial = torch.empty(partials, shape.heads, padded_width(shape.head_dim), device=device)
        self._lse = torch.empty(partials, shape.heads, device=device)
        self._finished = torch.zeros(self._max_splits, shape.kv_heads, dtype=torch.int32, device=device)

    def capacities(self, spans: int) -> list[TableCapacity]:
        """Without the shared pass, and then with it, if that many spans can gain from it."""
        plain = {"splits": (spans + self._most_splits(spans)) * SPLIT_COLUMNS.value}
        return [plain, plain | shared] if (shared := self._planner.capacity(spans)) else [plain]

    def tables(self, batch: HostBatch) -> dict[str, Ints]:
        contexts = self._contexts(batch, batch.counts == 1)
        shared = self._plan_shared_pass(batch, contexts)
        return {"splits": self.split_table(contexts, shared)} | (shared.tables if shared else {})

    def has_shared_prefixes(self, batch: HostBatch) -> bool:
        """Whether the step's sequences gain from the shared pass, even without their draft tokens."""
        contexts = self._contexts(batch, (batch.counts == 1) & (batch.draft_rounds == 0))
        return self._plan_shared_pass(batch, contexts) is not None

    def patch(self, batch: HostBatch, splits: Ints) -> Patch:
        """A move lengthens a context's last split, and with a window it shortens the first."""
        ends = last_split_patch(batch, splits, batch.moved(batch.ends), row_column=0, end_column=3)
        if not (window := self._shape.window):
            return ends
        first = np.flatnonzero(splits[:, 4] == np.arange(len(splits))).astype(np.int32)  # in the order of `ends`
        begins = Patch(first * SPLIT_COLUMNS.value + 2, ends.spans, np.maximum(0, ends.values - window))
        return Patch(*map(np.concatenate, zip(ends, begins, strict=True)))

    def cost(self, tables: dict[str, Ints]) -> float:
        """The SM time of these tables' work, in keys that a prefill tile would attend to in that time."""
        own, shared = tables["splits"], tables.get("pieces", np.empty((0, 3)))
        own_tokens, shared_tokens = (own[:, 3] - own[:, 2]).sum(), (shared[:, 2] - shared[:, 1]).sum()
        return float(self._shape.kv_heads * (OWN_TOKEN_COST * own_tokens + SHARED_TOKEN_COST * shared_tokens))

    def _most_splits(self, contexts: int) -> int:
        """The most splits to aim for. Few contexts get few, as their CUDA graph launches all, even for short ones."""
        return self._target_splits * min(MAX_OVERSUBSCRIPTION, 1 + contexts // 4)

    def _contexts(self, batch: HostBatch, is_included: NDArray[np.bool_]) -> Contexts:
        spans = is_included.nonzero()[0].astype(np.int32)
        ends, offsets = batch.ends[spans], batch.page_table_offsets(self._shape.page_layout)[spans]
        begins = ends - np.minimum(ends, self._shape.window or ends)
        return Contexts(batch.first_rows[spans], spans, begins, ends, offsets)

    def _plan_shared_pass(self, batch: HostBatch, contexts: Contexts) -> SharedPlan | None:
        """A shared segment is not moved, so it could begin in a page that a moved window has left."""
        return None if self._shape.window and batch.moves is not None else self._planner.plan(batch, contexts)

    def split_table(self, contexts: Contexts, shared: SharedPlan | None = None) -> Ints:
        """One line per split: (query row, page table offset, begin, end), and four columns about its context.

        Those are the first and the number of its splits, and the first and the number of its shared pass's results.
        """
        begins = shared.begins if shared else contexts.begins
        seen = contexts.ends - begins
        target = min(max(self._target_splits, int(seen.sum()) // LONG_SPLIT_TOKENS), self._most_splits(len(seen)))
        lengths, counts = split_lengths(seen, target, BLOCK)
        order = (-seen).argsort(kind="stable")  # long ones first, so that short ones fill in
        place, index = expand_counts(counts[order])
        context = order[place]
        length = lengths[context]
        begin = begins[context] + index * length
        end, first_split = np.minimum(begin + length, contexts.ends[context]), np.arange(len(index)) - index
        table = np.zeros((len(index), SPLIT_COLUMNS.value), np.int32)
        table.T[:6] = contexts.rows[context], contexts.page_offsets[context], begin, end, first_split, counts[context]
        if shared:
            table.T[6:] = self._max_splits + shared.first_partials[context], shared.partial_counts[context]
        return table

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        out: Tensor,
        tables: dict[str, Tensor],
        pages: Tensor,
        scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Writes the decode rows of `out`. The tables are flat, and padded with zeros."""
        if "lanes" in tables:
            results = self._partial[self._max_splits :], self._lse[self._max_splits :]
            shared_prefix_attention(self._shape, self._tiling, qkv, cache, tables, pages, *results, scales)
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        group = triton.next_power_of_2(heads // kv_heads)
        _decode_attention_kernel[(kv_heads, len(tables["splits"]) // SPLIT_COLUMNS.value)](
            qkv,
            cache,
            cache.stride(0),
            out,
            tables["splits"],
            pages,
            self._partial,
            self._lse,
            self._finished,
            scales,
            sinks,
            int("lanes" in tables),
            GROUP=group,
            TILE=max(16, group),
            **self._constants,
            **_launch_options(qkv, cache, group, self._shape.qkv_layout.gated),
            **pdl_options(qkv.device),
        )


def split_lengths(seen: Ints, target_splits: int, block: int) -> tuple[Ints, Ints]:
    """For contexts of these many tokens: the length of each one's splits, in whole blocks, and their number."""
    longest = max(MIN_SPLIT_TOKENS, int(seen.sum()) / target_splits)
    blocks = -(-seen // block)
    blocks_each = -(-blocks // np.maximum(1, np.rint(seen / longest)).astype(np.int32))
    return blocks_each * block, -(-blocks // blocks_each)


def last_split_patch(batch: HostBatch, splits: Ints, ends: Ints, row_column: int, end_column: int) -> Patch:
    """Moves the end of the last split of each span's last row. `ends` are those of its context, for each move."""
    spans = batch.row_spans[splits[:, row_column]]
    last = np.flatnonzero(splits[:, end_column] == ends[spans, 0]).astype(np.int32)
    return Patch(last * splits.shape[1] + end_column, spans[last], ends[spans[last]])


def _launch_options(qkv: Tensor, cache: Tensor, group: int, is_gated: bool) -> dict[str, int]:
    width = padded_width(qkv.shape[2])
    block, stages = max(16, min(BLOCK, 8192 // (width * qkv.itemsize))), STAGES
    # Several warps share a wider accumulator. The gates take as many registers as it does.
    is_wide = width * (1 + is_gated) > MAX_ACCUMULATOR_WIDTH
    warps = (4 if group <= 16 else 8) if is_wide else min(8, max(1, group // 16))
    if width >= 256 and qkv.itemsize == cache.itemsize == 2:  # one large block beats two small ones in flight
        block, warps, stages = BLOCK, max(2, warps), 3
    elif is_wide and qkv.itemsize > 2 and compute_capability_major(qkv.device) != HOPPER:
        stages = 1  # in float32, only Hopper has the shared memory for a pipeline
    return {"BLOCK": block, "WARPS": warps, "num_warps": warps, "num_stages": stages}


@triton.jit(do_not_specialize=["after_shared_pass"])
def _decode_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    finished: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    after_shared_pass: tl.tensor,  # which lets this kernel start only once the queries and the KV are written
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    GATED: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads per KV head, rounded up to a power of two
    TILE: tl.constexpr,  # GROUP, but at least the 16 rows that `tl.dot` needs
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one split of one KV head, with all the query heads that share it."""
    kv_head, split = tl.program_id(0), tl.program_id(1)
    entry = splits + split * SPLIT_COLUMNS
    row, pages = tl.load(entry), pages + tl.load(entry + 1)
    begin, end, first_split, count = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    first_shared, shared = tl.load(entry + 6), tl.load(entry + 7)
    if scales is not None:
        value_scale = tl.load(scales + KV_HEADS + kv_head)
    if after_shared_pass == 0 and (count > 0 or split == 0):  # padding makes way at once, unless all is padding
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    if count == 0:
        return

    keys, first_head = cache + kv_head.to(tl.int64) * head_stride, kv_head * (HEADS // KV_HEADS)
    heads, real = first_head + tl.arange(0, TILE), tl.arange(0, TILE) < HEADS // KV_HEADS
    dims = tl.arange(0, WIDTH)[None, :]
    mask = mask_head_padding(real[:, None], dims, DIM)
    query_at = qkv + (row * ROW_HEADS + heads[:, None] * (1 + GATED)) * DIM + dims
    query = cast_query(tl.load(query_at, mask, 0.0, cache_modifier=".cg"), cache)
    row_max = tl.full([TILE], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    if sinks is not None:  # a context's first split starts from the sink, as from a key whose value is 0
        row_max = tl.load(sinks + heads, real & (split == first_split), -float("inf")).to(tl.float32) * LOG2_E
        row_sum += 1
    for start in range(begin, end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        row_max, row_sum, acc = attend_block(
            query, row_max, row_sum, acc, keys, pages, tl.minimum(positions, end - 1), positions[None, :] <= end - 1,
            None, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
        )  # fmt: skip
    acc /= (row_sum if scales is None else row_sum / value_scale)[:, None]
    if GATED:
        acc = apply_gate(acc, query_at + DIM, mask)

    out += row * HEADS * DIM
    if count + shared == 1:
        tl.store(out + heads[:, None] * DIM + dims, acc, mask)
    else:
        tl.store(partial + (split * HEADS + heads[:, None]) * WIDTH + dims, acc, real[:, None])
        tl.store(lse + split * HEADS + heads, row_max + tl.log2(row_sum), real)
        tl.debug_barrier()  # every thread's stores come before the one thread's atomic
        counter, before = finished + first_split * KV_HEADS + kv_head, 0
        if count > 1:
            before = tl.atomic_add(counter, 1, sem="acq_rel")
        if before == count - 1:
            tl.store(counter, 0)
            pdl_wait(PDL)  # for the shared pass's results
            merge_splits(
                out, partial, lse, first_split, count, first_shared, shared, first_head,
                HEADS, KV_HEADS, DIM, WIDTH, GROUP, WARPS,
            )  # fmt: skip


@triton.jit
def merge_splits(
    out: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    first_split: tl.tensor,
    count: tl.tensor,
    first_shared: tl.tensor,
    shared: tl.tensor,
    first_head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    WARPS: tl.constexpr = 1,
) -> None:
    """Merges partial results by their log-sum-exp, a few at a time. Others wrote them, so the loads bypass L1."""
    AT_ONCE: tl.constexpr = max(1, min(8, 4096 * WARPS // (GROUP * WIDTH)))  # more would not fit into the registers
    members, dims = tl.arange(0, GROUP), tl.arange(0, WIDTH)
    heads = first_head + tl.minimum(members, HEADS // KV_HEADS - 1)
    row_max = tl.full([GROUP], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([GROUP], tl.float32), tl.zeros([GROUP, WIDTH], tl.float32)
    for start in range(0, count + shared, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)[:, None]
        at = (index + tl.where(index < count, first_split, first_shared - count)) * HEADS + heads  # [AT_ONCE, GROUP]
        real = index < count + shared
        logs = tl.load(lse + at, real, -float("inf"), cache_modifier=".cg")
        values = tl.load(partial + at[:, :, None] * WIDTH + dims, real[:, :, None], 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(logs, 0))
        weights, rescale = tl.exp2(logs - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(values * weights[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
    mask = mask_head_padding(members[:, None] < HEADS // KV_HEADS, dims, DIM)
    tl.store(out + heads[:, None] * DIM + dims, acc / row_sum[:, None], mask)
