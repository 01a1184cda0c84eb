"""The inner step of the decode and prefill kernels: one block of paged KV goes into an online softmax."""

import math

import triton
import triton.language as tl

from kvrelay.engine.layers.attention import AttentionShape

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_ACCUMULATOR_WIDTH = 256  # 16 rows of this many float32 values take half of a warp's registers


def attention_constants(shape: AttentionShape) -> dict[str, float | None]:
    """The constexprs that both kernels share. Scores are in base 2, like the hardware's exponential."""
    layout = shape.qkv_layout
    return {
        "SCALE": LOG2_E.value * (shape.softcap or shape.scale),
        "SOFTCAP_SCALE": shape.scale / shape.softcap if shape.softcap else None,
        "GATED": layout.gated,
        "ROW_HEADS": shape.heads * (1 + layout.gated) + shape.kv_heads * (len(layout.projections) - 1),  # of `qkv`
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "DIM": shape.head_dim,
        "WIDTH": padded_width(shape.head_dim),
        "PAGE_SIZE": shape.page_layout.page_size,
        "PAGE_ROWS": shape.page_layout.page_rows,
    }


def padded_width(head_dim: int) -> int:
    """The head size in registers: a power of two, padded with zeros."""
    return max(16, 1 << (head_dim - 1).bit_length())


@triton.jit
def mask_head_padding(mask: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Narrows `mask` to the real dimensions of a padded head."""
    if dims.numel > DIM:
        mask = mask & (dims < DIM)
    return mask


@triton.jit
def cast_query(query: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Picks the dtype that KV is cast to. FP8 converts to float16 in one instruction, and to bfloat16 in three."""
    if cache.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)
    return query


@triton.jit
def apply_gate(out: tl.tensor, gates: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return out * tl.sigmoid(tl.load(gates, mask, 0.0).to(tl.float32))


@triton.jit
def attend_block(
    query: tl.tensor,  # [queries, WIDTH]
    row_max: tl.tensor,  # [queries], the highest score so far
    row_sum: tl.tensor,  # [queries], the sum of weights relative to `row_max`
    acc: tl.tensor,  # [queries, WIDTH or a part of it], the weighted sum of values
    keys: tl.tensor,  # points at this head's key in the cache's first slot
    pages: tl.tensor,  # points at the sequence's page table
    positions: tl.tensor,  # [block]
    visible: tl.tensor,  # [queries or 1, block], or None if all are
    first_dim: tl.tensor,  # of the part that `acc` has, or None if it has whole heads
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,  # with soft-capping, a score is SCALE * tanh(SOFTCAP_SCALE * q . k)
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """All `positions` must be the sequence's own: another's could hold a NaN, which a weight of 0 does not remove."""
    read = positions.to(tl.uint32)  # unsigned division is faster
    slots = tl.load(pages + read // PAGE_SIZE) * PAGE_ROWS + (read % PAGE_SIZE).to(tl.int32)
    heads = keys + slots.to(tl.int64)[:, None] * (2 * DIM)
    at = heads + tl.arange(0, query.shape[1])[None, :]
    scores = tl.dot(query, tl.trans(_load_heads(at, DIM).to(query.dtype)), input_precision="ieee")
    if SOFTCAP_SCALE is not None:
        scores = 2 * tl.sigmoid(scores * (2 * SOFTCAP_SCALE)) - 1
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    if first_dim is not None:
        at = heads + first_dim + tl.arange(0, acc.shape[1])[None, :]
    values = _load_heads(at + DIM, DIM).to(query.dtype)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def _load_heads(at: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = at.shape[1]
    return tl.load(at) if WIDTH <= DIM else tl.load(at, tl.arange(0, WIDTH)[None, :] < DIM, 0.0)
