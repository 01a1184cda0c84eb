"""The MLA decode kernel: attention in the absorbed form, with split-KV so that even one row fills the GPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.batch import Ints, PageLayout, TableCapacity, expand_counts
from kvrelay.engine.kernels.attention.online_softmax import cast_query, mask_head_padding, padded_width
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.mla import MLAShape

_BMM_ROWS = 32  # per program
_BMM_WEIGHTS = 8192  # per program; 16 of DeepSeek's heads then make 128 programs


SPLIT_COLUMNS = tl.constexpr(6)
BLOCK = 32  # tokens per iteration, or 16 in float32
PROGRAMS = 264  # two for each SM of an H100, which is what its shared memory holds
_MERGE_WIDTH = 256  # output values that one program merges


class PageTables(NamedTuple):
    """The page tables of a step's contexts, concatenated."""

    pages: Tensor
    layout: PageLayout


class MLADecode:
    """MLA in the absorbed form, row by row: a BMM into the latent space, split-KV attention, and a BMM back."""

    def __init__(self, shape: MLAShape, is_hopper: bool, dtype: torch.dtype, device: torch.device) -> None:
        has_shared_memory = is_hopper and dtype.itemsize == 2
        self._stages = 3 if is_hopper or dtype.itemsize == 2 else 2  # other GPUs may have only 99 KiB of shared memory
        self._shape, self._block_heads = shape, 32 if has_shared_memory and shape.heads > 16 else 16  # per program
        self._target_splits = max(2, PROGRAMS // triton.cdiv(shape.heads, self._block_heads))
        self._partial = torch.empty(self._target_splits, shape.heads, shape.kv_lora_rank, device=device)
        self._lse = torch.empty(self._target_splits, shape.heads, device=device)

    def capacity(self, rows: int) -> TableCapacity:
        splits, merges = rows - 1 + self._target_splits, min(rows, self._target_splits // 2)
        return {"rows": rows, "splits": splits * SPLIT_COLUMNS.value, "merges": 2 * merges}

    def tables(self, rows: NDArray[np.intp], lengths: Ints, page_offsets: Ints) -> dict[str, Ints]:
        """The tables of rows, splits and merges, given the context's length and page table of every row of the step.

        A split is (index in `rows`, row, page table offset, begin, end, its context's split count). A merge is (first
        split, split count). Long contexts come first, so those with several splits do: merge `i` is for `rows[i]`, and
        their splits fit the buffers.
        """
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
        ends = lengths[rows]
        blocks = -(-ends // BLOCK)
        shortest = max(1, int(blocks.sum()) / self._target_splits)
        blocks_each = -(-blocks // np.maximum(1, blocks / shortest).astype(np.int32))
        counts = -(-blocks // blocks_each)
        context, index = expand_counts(counts)
        row, length = rows[context], blocks_each[context] * BLOCK
        begin, end = index * length, np.minimum((index + 1) * length, ends[context])
        splits = context, row, page_offsets[row], begin, end, counts[context]
        merges = np.stack([np.flatnonzero(index == 0), counts], axis=1, dtype=np.int32)[counts > 1]
        return {"rows": rows.astype(np.int32), "splits": np.stack(splits, axis=1, dtype=np.int32), "merges": merges}

    def __call__(
        self,
        queries: Tensor,
        kv_b_weight: Tensor,
        cache: Tensor,
        out: Tensor,
        tables: dict[str, Tensor],
        contexts: PageTables,
        scales: Tensor | None,
    ) -> None:
        """Writes the tables' rows of `out`. A split or a merge of all zeros is padding."""
        shape, rows, pdl = self._shape, tables["rows"], pdl_options(out.device)
        absorbed = queries.new_empty(len(rows), shape.heads, shape.kv_lora_rank)  # holds the queries, then the outputs
        per_head_bmm(queries, kv_b_weight[:, : shape.nope_dim], absorbed, rows, gathers=True)
        grid = (len(tables["splits"]) // SPLIT_COLUMNS.value * triton.cdiv(shape.heads, self._block_heads),)
        _mla_decode_kernel[grid](
            absorbed,
            queries,
            cache,
            tables["splits"],
            contexts.pages,
            self._partial,
            self._lse,
            queries.stride(0),
            SCALE=shape.scale * math.log2(math.e),
            HEADS=shape.heads,
            LATENT_DIM=shape.kv_lora_rank,
            NOPE_DIM=shape.nope_dim,
            ROPE_DIM=shape.rope_dim,
            CACHE_STRIDE=cache.stride(0),
            PAGE_SIZE=contexts.layout.page_size,
            PAGE_ROWS=contexts.layout.page_rows,
            TILE=self._block_heads,
            BLOCK=16 if out.itemsize > 2 else BLOCK,
            num_warps=4,
            num_stages=self._stages,
            **pdl,
        )
        if merges := len(tables["merges"]) // 2:
            width = min(_MERGE_WIDTH, shape.kv_lora_rank)
            _merge_splits_kernel[(shape.heads, merges, shape.kv_lora_rank // width)](
                absorbed,
                tables["merges"],
                self._partial,
                self._lse,
                HEADS=shape.heads,
                LATENT_DIM=shape.kv_lora_rank,
                WIDTH=width,
                **pdl,
            )
        per_head_bmm(absorbed, kv_b_weight[:, shape.nope_dim :].mT, out, rows, gathers=False, scales=scales)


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
    begin, end, count = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    latent_dims, rope_dims, tokens = tl.arange(0, LATENT_DIM), tl.arange(0, ROPE_DIM), tl.arange(0, BLOCK)
    pdl_barrier(PDL)
    if count == 0:
        return

    absorbed += (index * HEADS + heads[:, None]) * LATENT_DIM + latent_dims[None, :]
    queries += row * query_stride + heads[:, None] * (NOPE_DIM + ROPE_DIM) + NOPE_DIM + rope_dims[None, :]
    query = cast_query(tl.load(absorbed, real[:, None], 0.0), cache)
    rope_query = cast_query(tl.load(queries, real[:, None], 0.0), cache)
    row_max, row_sum = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, LATENT_DIM], tl.float32)
    slots = cache_slots(pages, begin + tokens, end, PAGE_SIZE, PAGE_ROWS)
    for start in range(begin, end, BLOCK):
        at = cache + slots.to(tl.int64)[:, None] * CACHE_STRIDE
        latents = tl.load(at + latent_dims[None, :]).to(query.dtype)
        keys = tl.load(at + LATENT_DIM + rope_dims[None, :]).to(query.dtype)
        # Looked up one iteration ahead, so that the page table costs no pipeline stage.
        slots = cache_slots(pages, start + BLOCK + tokens, end, PAGE_SIZE, PAGE_ROWS)
        scores = tl.dot(rope_query, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where((start + tokens < end)[None, :], scores * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(weights.to(query.dtype), latents, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    acc /= row_sum[:, None]
    if count == 1:
        tl.store(absorbed, acc, real[:, None])
    else:
        tl.store(partial + (split * HEADS + heads[:, None]) * LATENT_DIM + latent_dims[None, :], acc, real[:, None])
        tl.store(lse + split * HEADS + heads, row_max + tl.log2(row_sum), real)


@triton.jit
def cache_slots(
    pages: tl.tensor, positions: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    """Repeats the last slot past `end`: another sequence's could hold a NaN, which a weight of 0 does not remove."""
    read = tl.minimum(positions, end - 1).to(tl.uint32)  # unsigned division is faster
    return tl.load(pages + read // PAGE_SIZE) * PAGE_ROWS + (read % PAGE_SIZE).to(tl.int32)


@triton.jit
def _merge_splits_kernel(
    absorbed: tl.tensor,
    merges: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the splits of one head of one row. MLA's outputs are too large for the last split to merge them all."""
    AT_ONCE: tl.constexpr = 32
    head, index, latent_dims = tl.program_id(0), tl.program_id(1), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    first, count = tl.load(merges + 2 * index), tl.load(merges + 2 * index + 1)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if count == 0:
        return
    row_max, row_sum, acc = -float("inf"), 0.0, tl.zeros([WIDTH], tl.float32)
    for start in range(0, count, AT_ONCE):
        splits = start + tl.arange(0, AT_ONCE)[:, None]
        at = (first + splits) * HEADS + head
        logs = tl.load(lse + at, splits < count, -float("inf"))
        values = tl.load(partial + at * LATENT_DIM + latent_dims[None, :], splits < count, 0.0)
        new_max = tl.maximum(row_max, tl.max(logs))
        weights, rescale = tl.exp2(logs - new_max), tl.exp2(row_max - new_max)
        row_max, row_sum, acc = (
            new_max,
            row_sum * rescale + tl.sum(weights),
            acc * rescale + tl.sum(values * weights, 0),
        )
    tl.store(absorbed + (index * HEADS + head) * LATENT_DIM + latent_dims, acc / row_sum)


def per_head_bmm(
    x: Tensor, weight: Tensor, out: Tensor, rows: Tensor, gathers: bool, scales: Tensor | None = None
) -> None:
    """A batched matmul with one weight for each head.

    x: [rows, heads, inputs]; weight: [heads, inputs, outputs]; out: [rows, heads, outputs]
    It gathers `rows` of `x` if `gathers`, and otherwise scatters to `rows` of `out`. A row of -1 is padding.
    With the cache's `scales`, the result is multiplied by that of the latent.
    """
    heads, inputs, outputs = weight.shape
    tile = min(outputs, max(16, _BMM_WEIGHTS // padded_width(inputs)))
    _bmm_kernel[(outputs // tile, heads, triton.cdiv(len(rows), _BMM_ROWS))](
        x,
        weight,
        out,
        rows,
        scales,
        len(rows),
        x.stride(0),
        X_HEAD_STRIDE=x.stride(1),
        W_HEAD_STRIDE=weight.stride(0),
        W_INPUT_STRIDE=weight.stride(1),
        W_OUTPUT_STRIDE=weight.stride(2),
        INPUTS=inputs,
        WIDTH=padded_width(inputs),
        OUTPUTS=outputs,
        TILE=tile,
        ROWS=_BMM_ROWS,
        GATHERS=gathers,
        **pdl_options(x.device),
    )


@triton.jit(do_not_specialize=["count"])
def _bmm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    x_row_stride: tl.tensor,
    X_HEAD_STRIDE: tl.constexpr,
    W_HEAD_STRIDE: tl.constexpr,
    W_INPUT_STRIDE: tl.constexpr,
    W_OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # INPUTS, padded to a power of two
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    GATHERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program loads all its weights before the PDL barrier, while the previous kernel still runs."""
    head, inputs = tl.program_id(1), tl.arange(0, WIDTH)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    index = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + index, index < count, -1).to(tl.int64)
    weight = weight + head * W_HEAD_STRIDE + inputs[:, None] * W_INPUT_STRIDE + outputs * W_OUTPUT_STRIDE
    block = tl.load(weight) if WIDTH == INPUTS else tl.load(weight, inputs[:, None] < INPUTS, 0.0)
    if scales is not None:
        latent_scale = tl.load(scales + 1)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    source, destination = row if GATHERS else index, index if GATHERS else row
    x = x + source * x_row_stride + head * X_HEAD_STRIDE + inputs[None, :]
    values = tl.load(x, mask_head_padding(row >= 0, inputs[None, :], INPUTS), 0.0)
    result = tl.dot(values, block, input_precision="ieee")
    if scales is not None:
        result *= latent_scale
    tl.store(out + (destination * tl.num_programs(1) + head) * OUTPUTS + outputs, result, row >= 0)
