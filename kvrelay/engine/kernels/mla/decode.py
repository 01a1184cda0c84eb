"""The MLA decode kernel: attention in the absorbed form, with split-KV so that even one row fills the GPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, PageLayout, Patch, TableCapacity
from kvrelay.engine.kernels.attention.decode import last_split_patch
from kvrelay.engine.kernels.attention.online_softmax import cast_query
from kvrelay.engine.kernels.attention.shared_prefix import MEMBER_COLUMNS, PIECE_COLUMNS, SharedTiling
from kvrelay.engine.kernels.attention.verify import SPLIT_COLUMNS as VERIFY_COLUMNS
from kvrelay.engine.kernels.attention.verify import VerifyTiles, load_tile
from kvrelay.engine.kernels.mla.bmm import per_head_bmm
from kvrelay.engine.kernels.mla.splits import MERGE_COLUMNS, SPLIT_COLUMNS, SplitPlanner, merge_splits
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.quantization import FP8
from kvrelay.engine.shared_prefixes import Contexts, SharedPrefixPlanner
from kvrelay.engine.sizing import EngineSizes, Precision

BLOCK = 32  # tokens per iteration, or 16 in float32
PROGRAMS = 264  # two for each SM of an H100, which is what its shared memory holds
_WARM_UP_ROWS = 1, 64, 128  # between them, they take every tiling of the merge and the BMM after it
_SHARED_TILE_COST = 3  # in rows that read the same latents alone; a tile's time goes to its matmuls


class PageTables(NamedTuple):
    """The page tables of a step's contexts, concatenated."""

    pages: Tensor
    layout: PageLayout


def choose_shared_tiling(is_hopper: bool, precision: Precision) -> SharedTiling:
    """The largest tile whose outputs fit an SM's registers. Converting FP8 takes some of those."""
    if precision.dtype.itemsize > 2:
        return SharedTiling(16, block=16, warps=4, stages=2, programs=PROGRAMS)
    if is_hopper and precision.kv_dtype != FP8:
        return SharedTiling(64, block=64, warps=8, stages=2, programs=128)
    return SharedTiling(32, block=16, warps=8, stages=3, programs=128)


class MLADecode:
    """MLA in the absorbed form, row by row: a BMM into the latent space, split-KV attention, and a BMM back.

    If decode rows share enough of their prefixes, one more launch attends to those. Otherwise, if a tile has room for
    the heads of several rows, a sequence's draft tokens read its latents together.
    """

    def __init__(
        self,
        shape: MLAShape,
        is_hopper: bool,
        sizes: EngineSizes,
        shares_prefixes: bool,
        tiling: SharedTiling | None = None,
        verify_tiling: SharedTiling | None = None,
    ) -> None:
        dtype = sizes.precision.dtype
        has_shared_memory = is_hopper and dtype.itemsize == 2
        self._stages = 3 if is_hopper or dtype.itemsize == 2 else 2  # other GPUs may have only 99 KiB of shared memory
        self._shape, self._block_heads = shape, 32 if has_shared_memory and shape.heads > 16 else 16  # per program
        self._kernel, programs, block = _mla_decode_kernel, PROGRAMS, BLOCK
        self._options = {"BLOCK": BLOCK if dtype.itemsize == 2 else 16, "num_warps": 4, "num_stages": self._stages}
        if is_hopper and sizes.device.type != "cpu":
            from kvrelay.engine.kernels.mla import decode_hopper as hopper  # which imports this module

            if hopper.suits_hopper_kernel(shape, sizes.precision):
                self._kernel, self._block_heads, programs = hopper.mla_hopper_decode_kernel, hopper.TILE, PROGRAMS // 2
                self._options, block = hopper.OPTIONS, hopper.BLOCK
        self._splits = SplitPlanner(max(2, programs // triton.cdiv(shape.heads, self._block_heads)), block)
        self._tiling = tiling = tiling or choose_shared_tiling(is_hopper, sizes.precision)
        self._planner = SharedPrefixPlanner(
            lanes=tiling.programs,
            tile_members=tiling.queries // shape.heads,
            tile_cost=_SHARED_TILE_COST,
            block=tiling.block,
            token_bytes=(shape.kv_lora_rank + shape.rope_dim) * sizes.precision.kv_dtype.itemsize,
            max_context=sizes.max_tokens if shares_prefixes else 0,
        )
        shared = self._planner.max_partials(sizes.max_spans)
        self._first_shared = self._splits.max_partials + (sizes.max_spans if shared else 0)  # after the splits' results
        results = self._first_shared + shared
        self._verify_tiling = narrow = verify_tiling or SharedTiling(
            32 if has_shared_memory else 16, BLOCK if dtype.itemsize == 2 else 16, 4, self._stages, PROGRAMS
        )
        self._verify: VerifyTiles | None = None
        if sizes.spec_config and shares_prefixes and narrow.queries >= 2 * shape.heads:
            self._verify = VerifyTiles(narrow.queries // shape.heads, narrow.programs, narrow.block, shape.page_layout)
            results = max(results, self._verify.max_partials)
        self._partial = torch.empty(results, shape.heads, shape.kv_lora_rank, device=sizes.device)
        self._lse = torch.empty(results, shape.heads, device=sizes.device)

    def capacities(self, rows: int, spans: int, only_decodes: bool = False) -> list[TableCapacity]:
        """For rows alone, then for rows with draft tokens, and then with the shared pass, where each can be used."""
        splits, merges = rows - 1 + self._splits.lanes, min(rows, self._splits.lanes)
        plain = {"rows": rows, "splits": splits * SPLIT_COLUMNS.value, "merges": merges * MERGE_COLUMNS.value}
        options = [plain]
        if self._verify and only_decodes and rows > 1:
            options.append(self._verify.capacity(rows, rows) | {"rows": rows, "merges": rows * MERGE_COLUMNS.value})
        if shared := self._planner.capacity(spans):
            options.append(plain | shared | {"merges": min(rows, merges + spans) * MERGE_COLUMNS.value})
        return options

    def tables(self, batch: HostBatch, rows: NDArray[np.intp], lengths: Ints, page_offsets: Ints) -> dict[str, Ints]:
        """The tables of rows, splits and merges, given the context's length and page table of every row of the step.

        A split is (index in `rows`, row, page table offset, begin, end, how many results its context has, its result).
        A merge is the first and the number of the results of a context's splits, and the same for the shared pass.
        Contexts with several results come first: merge `i` is for `rows[i]`, and their results fit the buffers.
        """
        if self._verify and batch.has_drafts and batch.only_single_tokens and not self._has_shared_prefixes(batch):
            tables, merges = self._verify.tables(batch), np.zeros((len(rows), MERGE_COLUMNS.value), np.int32)
            merged = tables.pop("verify_merges")
            merges[merged[:, 0], :2] = merged[:, 1:]
            return tables | {"rows": rows.astype(np.int32), "merges": merges}
        spans, ends = batch.row_spans[rows], lengths[rows]
        begins, first_shared, shared = np.zeros((3, len(rows)), np.int32)
        decoding = np.flatnonzero(batch.counts[spans] == 1).astype(np.int32)
        contexts = Contexts(decoding, spans[decoding], begins[decoding], ends[decoding], page_offsets[rows[decoding]])
        if plan := self._planner.plan(batch, contexts):
            begins[decoding], shared[decoding] = plan.begins, plan.partial_counts
            first_shared[decoding] = self._first_shared + plan.first_partials
        context, begin, end = self._splits.plan(ends - begins)
        counts = np.bincount(context, minlength=len(rows))
        is_merged = counts + shared > 1
        order = np.argsort(~is_merged, kind="stable")
        place, row = order.argsort(), rows[context]  # a place is an index in the table of rows
        result = np.lexsort((begin, place[context])).argsort()  # a context's results follow each other
        splits = place[context], row, page_offsets[row], begins[context] + begin, begins[context] + end
        columns = counts[order].cumsum() - counts[order], counts[order], first_shared[order], shared[order]
        tables = {
            "rows": rows[order].astype(np.int32),
            "splits": np.stack([*splits, (counts + shared)[context], result], axis=1, dtype=np.int32),
            "merges": np.stack(columns, axis=1, dtype=np.int32)[is_merged[order]],
        }
        if plan:  # a member names its row by the index in `rows`
            plan.tables["members"][:, 0] = place[plan.tables["members"][:, 0]]
            tables |= plan.tables
        return tables

    def patches(self, batch: HostBatch, tables: dict[str, Ints], lengths: Ints) -> dict[str, Patch]:
        """`lengths` are those of each span's context, for each move."""
        if self._verify and "verify_splits" in tables:
            return self._verify.patches(batch)
        return {"splits": last_split_patch(batch, tables["splits"], lengths, row_column=1, end_column=4)}

    def warm_up(self, precision: Precision) -> None:
        """Compiles the kernels after attention in all their tilings, as a step without a graph may need any."""
        shape, zeros = self._shape, self._partial.new_zeros
        weight = zeros(shape.heads, shape.nope_dim + shape.v_dim, shape.kv_lora_rank, dtype=precision.dtype)
        out = weight.new_zeros(1, shape.heads, shape.v_dim)
        scales = zeros(2, 1) if precision.kv_dtype == FP8 else None
        for count in _WARM_UP_ROWS:
            absorbed = weight.new_zeros(count, shape.heads, shape.kv_lora_rank)
            merges = zeros(count * MERGE_COLUMNS.value, dtype=torch.int32)
            self._finish(absorbed, weight, out, merges, rows=merges.new_full([count], -1), scales=scales)

    def _has_shared_prefixes(self, batch: HostBatch) -> bool:
        """Whether the step's sequences gain from the shared pass, even without their draft tokens."""
        spans = np.flatnonzero(batch.draft_rounds == 0).astype(np.int32)
        contexts = Contexts(spans, spans, np.zeros_like(spans), batch.ends[spans], batch.page_offsets[spans])
        return self._planner.plan(batch, contexts) is not None

    def __call__(
        self,
        queries: Tensor,
        kv_b_weight: Tensor,
        cache: Tensor,
        out: Tensor,
        tables: dict[str, Tensor],
        contexts: PageTables,
        scales: Tensor | None,
        absorbed: Tensor | None = None,
    ) -> None:
        """Writes the tables' rows of `out`. A split or a merge of all zeros is padding.

        `absorbed` has those rows' queries in the latent space, if they have been computed. It then holds their outputs.
        """
        shape, rows, pdl = self._shape, tables["rows"], pdl_options(out.device)
        if absorbed is None:
            absorbed = queries.new_empty(len(rows), shape.heads, shape.kv_lora_rank)
            per_head_bmm(queries, kv_b_weight[:, : shape.nope_dim], absorbed, rows, gathers=True)
        constants = pdl | {
            "SCALE": shape.scale * math.log2(math.e),
            "HEADS": shape.heads,
            "LATENT_DIM": shape.kv_lora_rank,
            "NOPE_DIM": shape.nope_dim,
            "ROPE_DIM": shape.rope_dim,
            "CACHE_STRIDE": cache.stride(0),
            "PAGE_SIZE": contexts.layout.page_size,
            "PAGE_ROWS": contexts.layout.page_rows,
        }
        if "lanes" in tables:
            _mla_shared_prefix_kernel[(len(tables["lanes"]) - 1,)](
                absorbed,
                queries,
                cache,
                rows,
                tables["lanes"],
                tables["pieces"],
                tables["members"],
                contexts.pages,
                self._partial[self._first_shared :],
                self._lse[self._first_shared :],
                queries.stride(0),
                TILE=self._tiling.queries,
                BLOCK=self._tiling.block,
                num_warps=self._tiling.warps,
                num_stages=self._tiling.stages,
                **constants,
            )
        buffers = contexts.pages, self._partial, self._lse, queries.stride(0)
        if "verify_splits" in tables:
            _mla_verify_kernel[(len(tables["verify_splits"]) // VERIFY_COLUMNS.value,)](
                absorbed,
                queries,
                cache,
                tables["verify_splits"],
                tables["context_ends"],
                *buffers,
                TILE=self._verify_tiling.queries,
                BLOCK=self._verify_tiling.block,
                num_warps=self._verify_tiling.warps,
                num_stages=self._verify_tiling.stages,
                **constants,
            )
        else:
            grid = (len(tables["splits"]) // SPLIT_COLUMNS.value * triton.cdiv(shape.heads, self._block_heads),)
            self._kernel[grid](
                absorbed,
                queries,
                cache,
                tables["splits"],
                *buffers,
                TILE=self._block_heads,
                **self._options,
                **constants,
            )
        self._finish(absorbed, kv_b_weight, out, tables["merges"], rows, scales)

    def _finish(
        self, absorbed: Tensor, kv_b_weight: Tensor, out: Tensor, merges: Tensor, rows: Tensor, scales: Tensor | None
    ) -> None:
        """Merges the splits' results, and projects them out of the latent space."""
        merge_splits(absorbed, merges, self._partial, self._lse)
        per_head_bmm(absorbed, kv_b_weight[:, self._shape.nope_dim :].mT, out, rows, gathers=False, scales=scales)


@triton.jit
def _mla_decode_kernel(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    splits: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    query_stride: tl.tensor,
    SCALE: tl.constexpr,  # includes log2(e), for `exp2`
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,  # heads per program
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A latent is both key and value for all heads, so each block of latents is read once for two matmuls."""
    TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    split, heads = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    entry, real = splits + split * SPLIT_COLUMNS, heads < HEADS
    index, row, pages = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), pages + tl.load(entry + 2)
    begin, end, count, result = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6)
    latent_dims, rope_dims = tl.arange(0, LATENT_DIM), tl.arange(0, ROPE_DIM)
    pdl_barrier(PDL)
    if count == 0:
        return

    absorbed += (index * HEADS + heads[:, None]) * LATENT_DIM + latent_dims[None, :]
    queries += row * query_stride + heads[:, None] * (NOPE_DIM + ROPE_DIM) + NOPE_DIM + rope_dims[None, :]
    acc, log_sum = _attend_latents(
        absorbed, queries, real, cache, pages, begin, end, SCALE, CACHE_STRIDE, PAGE_SIZE, PAGE_ROWS, BLOCK
    )
    if count == 1:
        tl.store(absorbed, acc, real[:, None])
    else:
        tl.store(partial + (result * HEADS + heads[:, None]) * LATENT_DIM + latent_dims[None, :], acc, real[:, None])
        tl.store(lse + result * HEADS + heads, log_sum, real)


@triton.jit
def _mla_verify_kernel(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    splits: tl.tensor,
    context_ends: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    query_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,  # all heads of several rows
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one split of `VerifyTiles`."""
    entry, heads = splits + tl.program_id(0) * VERIFY_COLUMNS, tl.arange(0, TILE) % HEADS
    pages, begin, count = pages + tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 6)
    rows, real, own_ends, end, result = load_tile(entry, context_ends, tl.arange(0, TILE) // HEADS)
    latent_dims, rope_dims = tl.arange(0, LATENT_DIM)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    pdl_barrier(PDL)
    if count == 0:
        return

    absorbed += (rows * HEADS + heads)[:, None] * LATENT_DIM + latent_dims
    queries += (rows * query_stride + heads * (NOPE_DIM + ROPE_DIM) + NOPE_DIM)[:, None] + rope_dims
    acc, log_sum = _attend_latents(
        absorbed, queries, real, cache, pages, begin, end, SCALE, CACHE_STRIDE, PAGE_SIZE, PAGE_ROWS, BLOCK, own_ends
    )
    if count == 1:
        tl.store(absorbed, acc, real[:, None])
    else:
        tl.store(partial + (result * HEADS + heads)[:, None] * LATENT_DIM + latent_dims, acc, real[:, None])
        tl.store(lse + result * HEADS + heads, log_sum, real)


@triton.jit
def _mla_shared_prefix_kernel(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    pieces: tl.tensor,
    members: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    query_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,  # all heads of several rows
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes the pieces of one lane of a `SharedPrefixPlanner`."""
    first, last = tl.load(lanes + tl.program_id(0)), tl.load(lanes + tl.program_id(0) + 1)
    numbers, heads = tl.arange(0, TILE) // HEADS, tl.arange(0, TILE) % HEADS
    latent_dims, rope_dims = tl.arange(0, LATENT_DIM)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    pdl_barrier(PDL)
    for number in range(first, last):
        piece = pieces + number * PIECE_COLUMNS
        member, real = members + (tl.load(piece + 3) + numbers) * MEMBER_COLUMNS, numbers < tl.load(piece + 4)
        index = tl.load(member, real, 0)
        rope_at = tl.load(rows + index, real, 0).to(tl.int64) * query_stride + heads * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
        latent_at = (index * HEADS + heads) * LATENT_DIM
        acc, log_sum = _attend_latents(
            absorbed + latent_at[:, None] + latent_dims, queries + rope_at[:, None] + rope_dims, real,
            cache, pages + tl.load(piece), tl.load(piece + 1), tl.load(piece + 2),
            SCALE, CACHE_STRIDE, PAGE_SIZE, PAGE_ROWS, BLOCK,
        )  # fmt: skip
        at = tl.load(member + 1, real, 0) * HEADS + heads
        tl.store(partial + at[:, None] * LATENT_DIM + latent_dims, acc, real[:, None])
        tl.store(lse + at, log_sum, real)


@triton.jit
def _attend_latents(
    absorbed: tl.tensor,  # [queries, latent_dim], pointers
    rope_queries: tl.tensor,  # [queries, rope_dim], pointers
    real: tl.tensor,  # [queries]
    cache: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    own_ends: tl.tensor = None,  # [queries], if some see only a part of the range, or none of it
) -> tuple[tl.tensor, tl.tensor]:
    """Attention over a range of positions, and its log-sum-exp in base 2."""
    TILE: tl.constexpr = absorbed.shape[0]
    LATENT_DIM: tl.constexpr = absorbed.shape[1]
    latent_dims, rope_dims, tokens = tl.arange(0, LATENT_DIM), tl.arange(0, rope_queries.shape[1]), tl.arange(0, BLOCK)
    query = cast_query(tl.load(absorbed, real[:, None], 0.0), cache)
    rope_query = cast_query(tl.load(rope_queries, real[:, None], 0.0), cache)
    row_max, row_sum = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, LATENT_DIM], tl.float32)
    if own_ends is not None:
        row_max = tl.full([TILE], -1e30, tl.float32)  # as inf - inf is NaN
    slots = cache_slots(pages, begin + tokens, end, PAGE_SIZE, PAGE_ROWS)
    for start in range(begin, end, BLOCK):
        at = cache + slots.to(tl.int64)[:, None] * CACHE_STRIDE
        latents = tl.load(at + latent_dims[None, :]).to(query.dtype)
        keys = tl.load(at + LATENT_DIM + rope_dims[None, :]).to(query.dtype)
        # Looked up one iteration ahead, so that the page table costs no pipeline stage.
        slots = cache_slots(pages, start + BLOCK + tokens, end, PAGE_SIZE, PAGE_ROWS)
        scores = tl.dot(rope_query, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee")
        seen_until = end if own_ends is None else tl.minimum(own_ends, end)[:, None]
        scores = tl.where((start + tokens)[None, :] < seen_until, scores * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(weights.to(query.dtype), latents, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    if own_ends is not None:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def cache_slots(
    pages: tl.tensor, positions: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    """Repeats the last slot past `end`: another sequence's could hold a NaN, which a weight of 0 does not remove."""
    read = tl.minimum(positions, end - 1).to(tl.uint32)  # unsigned division is faster
    return tl.load(pages + read // PAGE_SIZE) * PAGE_ROWS + (read % PAGE_SIZE).to(tl.int32)
