"""The inner step of both attention kernels: one block of paged keys and values goes into a running softmax."""

import math

import triton
import triton.language as tl


def score_scale(head_dim: int) -> float:
    """Scores are kept in units of log 2, as the hardware's exponential has base 2."""
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def to_suit(query: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Keys and values take the query's type. FP8 widens to float16 in one instruction, and to bfloat16 in three."""
    if cache.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)
    return query


@triton.jit
def attend_block(
    query: tl.tensor,  # [queries, DIM]
    peak: tl.tensor,  # [queries], the highest score so far
    total: tl.tensor,  # [queries], the sum of weights relative to `peak`
    out: tl.tensor,  # [queries, DIM], the weighted sum of values
    keys: tl.tensor,  # points at this head's key in the cache's first row
    pages: tl.tensor,  # points at the sequence's pages
    positions: tl.tensor,  # [block]
    end: tl.tensor,  # if MASKED, positions from here on are not read
    last_visible: tl.tensor,  # if MASKED, [queries, 1] or a scalar
    MASKED: tl.constexpr,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # Past the end, the last row is read again: a stranger's could hold a NaN, which a weight of 0 does not remove.
    read = (tl.minimum(positions, end - 1) if MASKED else positions).to(tl.uint32)  # which divides faster
    rows = tl.load(pages + read // PAGE) * PAGE_ROWS + (read % PAGE).to(tl.int32)
    at = keys + rows.to(tl.int64)[:, None] * (2 * DIM) + tl.arange(0, DIM)[None, :]
    scores = tl.dot(query, tl.trans(tl.load(at).to(query.dtype)), input_precision="ieee")
    if MASKED:
        scores = tl.where(positions[None, :] <= last_visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    values = tl.load(at + DIM).to(query.dtype)
    out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), out
