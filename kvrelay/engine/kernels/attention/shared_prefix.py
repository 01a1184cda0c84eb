"""The shared-prefix attention kernel: the queries of many decode rows attend to one range of KV, on tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine import shared_prefixes
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.online_softmax import (
    MAX_ACCUMULATOR_WIDTH,
    apply_gate,
    attend_block,
    attention_constants,
    cast_query,
    mask_head_padding,
    padded_width,
)
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.attention import AttentionShape

PIECE_COLUMNS = tl.constexpr(shared_prefixes.PIECE_COLUMNS)
MEMBER_COLUMNS = tl.constexpr(shared_prefixes.MEMBER_COLUMNS)
PROGRAMS = 256  # nearly two for each SM of an H100; a power of two, so that equal groups are cut alike


class SharedTiling(NamedTuple):
    """The kernel's tile sizes. A query is one head of one row."""

    queries: int  # per tile
    block: int  # tokens per iteration
    warps: int
    stages: int
    programs: int  # as many as the GPU runs at once


def choose_tiling(
    shape: AttentionShape, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
) -> SharedTiling:
    """With 64 queries, the matmuls hide behind the reads even if few are real. FP8 leaves no time for more."""
    width, is_hopper = padded_width(shape.head_dim), compute_capability_major(device) == HOPPER
    stages = 5 if is_hopper else 3  # other GPUs may have only 99 KiB of shared memory
    if dtype.itemsize > 2:
        return SharedTiling(16, block=16, warps=8, stages=1, programs=PROGRAMS)
    if width > MAX_ACCUMULATOR_WIDTH:
        return SharedTiling(32, block=16, warps=8, stages=stages, programs=PROGRAMS // 2)
    if width > 128:
        return SharedTiling(64, block=32 if is_hopper else 16, warps=4, stages=3, programs=PROGRAMS)
    if is_hopper and kv_dtype.itemsize == 2 and shape.heads >= 4 * shape.kv_heads:
        return SharedTiling(128, block=64, warps=8, stages=stages, programs=PROGRAMS // 2)
    return SharedTiling(64, block=64, warps=4, stages=stages, programs=PROGRAMS)


def shared_prefix_attention(
    shape: AttentionShape,
    tiling: SharedTiling,
    qkv: Tensor,
    cache: Tensor,
    tables: dict[str, Tensor],
    pages: Tensor,
    partial: Tensor,
    lse: Tensor,
    scales: Tensor | None,
) -> None:
    """Writes the partial results of a `SharedPrefixPlanner`'s tables, which may be all zeros."""
    _shared_prefix_kernel[(shape.kv_heads, len(tables["lanes"]) - 1)](
        qkv,
        cache,
        cache.stride(0),
        tables["lanes"],
        tables["pieces"],
        tables["members"],
        pages,
        partial,
        lse,
        scales,
        WINDOWED=shape.window is not None,
        TILE=tiling.queries,
        BLOCK=tiling.block,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **attention_constants(shape),
        **pdl_options(qkv.device),
    )


@triton.jit
def _shared_prefix_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    lanes: tl.tensor,
    pieces: tl.tensor,
    members: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scales: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    WINDOWED: tl.constexpr,
    GATED: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes the pieces of one lane, for one KV head. So the grid is the same for any groups."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, lane = tl.program_id(0), lanes + tl.program_id(1)
    first, last = tl.load(lane), tl.load(lane + 1)
    keys, queries, dims = cache + kv_head.to(tl.int64) * head_stride, tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    heads = kv_head * GROUP + queries % GROUP
    pdl_barrier(PDL)
    for index in range(first, last):
        piece = pieces + index * PIECE_COLUMNS
        table, begin, end = pages + tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
        member = members + (tl.load(piece + 3) + queries // GROUP) * MEMBER_COLUMNS
        real = queries // GROUP < tl.load(piece + 4)
        mask = mask_head_padding(real[:, None], dims, DIM)
        query_at = qkv + (tl.load(member, real, 0) * ROW_HEADS + heads * (1 + GATED))[:, None] * DIM + dims
        query = cast_query(tl.load(query_at, mask, 0.0), cache)
        if WINDOWED:
            first_seen = tl.load(member + 2, real, 0)[:, None]
        row_max = tl.full([TILE], -1e30, tl.float32)  # finite: a window may hide the whole piece, and inf - inf is NaN
        row_sum, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
        for start in range(begin, end, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            visible = positions[None, :] < end
            if WINDOWED:
                visible = visible & (positions[None, :] >= first_seen)
            row_max, row_sum, acc = attend_block(
                query, row_max, row_sum, acc, keys, table, tl.minimum(positions, end - 1), visible,
                None, SCALE, SOFTCAP_SCALE, DIM, PAGE_SIZE, PAGE_ROWS,
            )  # fmt: skip
        if WINDOWED:
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        acc *= ((1.0 if scales is None else tl.load(scales + KV_HEADS + kv_head)) / row_sum)[:, None]
        if GATED:
            acc = apply_gate(acc, query_at + DIM, mask)
        at = tl.load(member + 1, real, 0) * HEADS + heads
        tl.store(partial + at[:, None] * WIDTH + dims, acc, real[:, None])
        tl.store(lse + at, row_max + tl.log2(row_sum), real)
