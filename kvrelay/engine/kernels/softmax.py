"""The inner step of both attention kernels: one block of paged keys and values goes into a running softmax."""

import math

import triton
import triton.language as tl

from kvrelay.engine.layers.attention import AttentionShape


def constants(shape: AttentionShape) -> dict[str, float | None]:
    """What both kernels are compiled for. Scores are in units of log 2, as the hardware's exponential has base 2."""
    return {
        "SCALE": math.log2(math.e) * (shape.softcap or shape.scale),
        "SQUEEZE": shape.scale / shape.softcap if shape.softcap else None,
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "DIM": shape.head_dim,
        "WIDTH": padded_width(shape.head_dim),
        "PAGE": shape.place.page_size,
        "PAGE_ROWS": shape.place.page_rows,
    }


def padded_width(head_dim: int) -> int:
    """Of a head in the registers, where the rest is zeros."""
    return max(16, 1 << (head_dim - 1).bit_length())


@triton.jit
def within(mask: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Leaves a head's padding out."""
    if dims.numel > DIM:
        mask = mask & (dims < DIM)
    return mask


@triton.jit
def to_suit(query: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Keys and values take the query's type. FP8 widens to float16 in one instruction, and to bfloat16 in three."""
    if cache.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)
    return query


@triton.jit
def attend_block(
    query: tl.tensor,  # [queries, WIDTH]
    peak: tl.tensor,  # [queries], the highest score so far
    total: tl.tensor,  # [queries], the sum of weights relative to `peak`
    out: tl.tensor,  # [queries, WIDTH], the weighted sum of values
    keys: tl.tensor,  # points at this head's key in the cache's first row
    pages: tl.tensor,  # points at the sequence's pages
    positions: tl.tensor,  # [block]
    visible: tl.tensor,  # [queries or 1, block], or None if all are
    SCALE: tl.constexpr,
    SQUEEZE: tl.constexpr,  # with a cap, a score is SCALE * tanh(SQUEEZE * product)
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """All `positions` must be the sequence's own: a stranger's could hold a NaN, which a weight of 0 leaves one."""
    read = positions.to(tl.uint32)  # which divides faster
    rows = tl.load(pages + read // PAGE) * PAGE_ROWS + (read % PAGE).to(tl.int32)
    at = keys + rows.to(tl.int64)[:, None] * (2 * DIM) + tl.arange(0, query.shape[1])[None, :]
    scores = tl.dot(query, tl.trans(_load_heads(at, DIM).to(query.dtype)), input_precision="ieee")
    if SQUEEZE is not None:
        scores = 2 * tl.sigmoid(scores * (2 * SQUEEZE)) - 1
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    values = _load_heads(at + DIM, DIM).to(query.dtype)
    out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), out


@triton.jit
def _load_heads(at: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = at.shape[1]
    return tl.load(at) if WIDTH == DIM else tl.load(at, tl.arange(0, WIDTH)[None, :] < DIM, 0.0)
