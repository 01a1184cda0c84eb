"""The element-wise work between a layer's matrix products, one pass over memory each."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine.kernels.fp8 import LARGEST, empty_rows, one_row_each, store_row
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.kernels.softmax import within
from kvrelay.engine.layers.fp8 import Matrix
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.rope import HeadNorm


def add_rms_norm(parts: Tensor, residual: Tensor, norm: Norm) -> Matrix:
    out, values, scales = empty_rows(residual, residual.shape[1], norm.before_fp8)
    _add_rms_norm[(len(residual),)](
        parts, residual, norm.weight, norm.of_parts, values, scales, norm.eps, len(parts), **one_row_each(residual)
    )
    return out


@triton.jit
def _add_rms_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    parts_weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(EARLY, BRIEF=True)
    total = tl.load(residual + at, inside, 0.0).to(tl.float32)
    added = total if parts_weight is None else tl.zeros_like(total)
    for part in tl.static_range(PARTS):
        added += tl.load(parts + part * tl.num_programs(0).to(tl.int64) * WIDTH + at, inside, 0.0)
    if parts_weight is None:
        total = added
    else:
        total += added * tl.rsqrt(tl.sum(added * added) / WIDTH + EPS) * tl.load(parts_weight + columns, inside, 0.0)
    if PARTS:
        tl.store(residual + at, total, inside)
    store_row(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain, inside, scales)


def gate_mul(gate_and_up: Tensor, run: int | None, before_fp8: bool, activation: Activation) -> Matrix:
    """The two alternate in runs of this length, or else come one after the other."""
    rows, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out, values, scales = empty_rows(gate_and_up, width, before_fp8)
    _gate_mul[(rows,)](gate_and_up, values, scales, run or width, activation, **one_row_each(values))
    return out


@triton.jit
def _gate_mul(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    at = gate_and_up + 2 * start + columns + columns // RUN * RUN
    await_inputs(EARLY)
    gate, up = tl.load(at, columns < WIDTH, 0.0).to(tl.float32), tl.load(at + RUN, columns < WIDTH, 0.0)
    store_row(out + start + columns, activated(gate, ACTIVATION) * up, columns < WIDTH, scales)


@triton.jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """(1 + tanh(x)) / 2 is sigmoid(2x), so the GELU's first constant is twice the root of 2 / pi."""
    if ACTIVATION == "gelu":
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    else:
        share = tl.sigmoid(gate)
    return gate * share


def rope_and_store(
    qkv: Tensor, rotations: Tensor | None, positions: Tensor, cache: Tensor, kv_rows: Tensor, norm: HeadNorm | None
) -> None:
    rows, all_heads, head_dim = qkv.shape
    query_norm, key_norm, eps = norm or (None, None, 0.0)
    _rope_and_store[(rows, triton.cdiv(all_heads, 16))](
        *(qkv, rotations, positions, cache, cache.stride(0), kv_rows, query_norm, key_norm),
        *(eps, all_heads, len(cache), head_dim, triton.next_power_of_2(head_dim // 2), 16),
        **early_launch(qkv.device),
    )


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    kv_rows: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,  # of DIM, rounded up to a power of two
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program takes BLOCK heads of one row, be they queries, keys or values."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, HALF)[None, :]
    first_key = ALL_HEADS - 2 * KV_HEADS
    inside, is_query = within(heads < ALL_HEADS, half, DIM // 2), heads < first_key
    rotates = within(heads < first_key + KV_HEADS, half, DIM // 2)
    if HALF > DIM // 2:
        half %= DIM // 2  # so that the padding reads nothing beyond a table's end

    at = qkv + (row * ALL_HEADS + heads) * DIM + half
    cos, sin = 1.0, 0.0
    if rotations is not None:
        angles = rotations + tl.load(positions + row) * DIM + half
        cos, sin = tl.load(angles), tl.load(angles + DIM // 2)
    kv_row = tl.load(kv_rows + row).to(tl.int64)
    await_inputs(EARLY)
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = tl.load(at + DIM // 2, inside, 0.0).to(tl.float32)

    x, y = first, second
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + EPS)
        x *= scale * tl.where(is_query, tl.load(query_norm + half), tl.load(key_norm + half))
        y *= scale * tl.where(is_query, tl.load(query_norm + DIM // 2 + half), tl.load(key_norm + DIM // 2 + half))
    first = tl.where(rotates, x * cos - y * sin, first)
    second = tl.where(rotates, y * cos + x * sin, second)
    changed = rotates
    if cache.dtype.element_ty == tl.float8e4nv:  # attention that does not go through the pages must see the same
        first, second = tl.where(is_query, first, _rounded(first)), tl.where(is_query, second, _rounded(second))
        changed = inside
    tl.store(at, first, changed)
    tl.store(at + DIM // 2, second, changed)

    stored = inside & (heads >= first_key) & (kv_row >= 0)
    kv_head = tl.where(rotates, heads - first_key, heads - first_key - KV_HEADS).to(tl.int64)
    at = cache + kv_head * head_stride + (kv_row * 2 + tl.where(rotates, 0, 1)) * DIM + half
    tl.store(at, first, stored)
    tl.store(at + DIM // 2, second, stored)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -LARGEST, LARGEST).to(tl.float8e4nv).to(tl.float32)
