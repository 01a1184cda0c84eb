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


def add_rms_norm(partials: Tensor, residual: Tensor, norm: Norm) -> Matrix:
    """Fused residual add and RMSNorm. Also reduces the split-K `partials`, and quantizes if the norm asks for FP8."""
    out, values, scales = empty_rows(residual, residual.shape[1], norm.before_fp8)
    _add_rms_norm_kernel[(len(residual),)](
        partials,
        residual,
        norm.weight,
        norm.of_parts,
        values,
        scales,
        norm.eps,
        len(partials),
        **one_row_each(residual),
    )
    return out


@triton.jit
def _add_rms_norm_kernel(
    partials: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    post_norm_weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    await_inputs(PDL, LAUNCH_FIRST=True)
    total = tl.load(residual + at, mask, 0.0).to(tl.float32)
    added = total if post_norm_weight is None else tl.zeros_like(total)
    for split in tl.static_range(SPLITS):
        added += tl.load(partials + split * tl.num_programs(0).to(tl.int64) * WIDTH + at, mask, 0.0)
    if post_norm_weight is None:
        total = added
    else:
        total += added * tl.rsqrt(tl.sum(added * added) / WIDTH + EPS) * tl.load(post_norm_weight + columns, mask, 0.0)
    if SPLITS:
        tl.store(residual + at, total, mask)
    store_row(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain, mask, scales)


def gate_mul(gate_up: Tensor, interleave: int | None, before_fp8: bool, activation: Activation) -> Matrix:
    """act(gate) * up. Gate and up alternate every `interleave` columns, or else are the two halves of a row."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, values, scales = empty_rows(gate_up, width, before_fp8)
    _act_and_mul_kernel[(rows,)](gate_up, values, scales, interleave or width, activation, **one_row_each(values))
    return out


@triton.jit
def _act_and_mul_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    INTERLEAVE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    at = gate_up + 2 * start + columns + columns // INTERLEAVE * INTERLEAVE
    await_inputs(PDL)
    gate, up = tl.load(at, columns < WIDTH, 0.0).to(tl.float32), tl.load(at + INTERLEAVE, columns < WIDTH, 0.0)
    store_row(out + start + columns, activated(gate, ACTIVATION) * up, columns < WIDTH, scales)


@triton.jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """SiLU or tanh GELU. As (1 + tanh(x)) / 2 = sigmoid(2x), the GELU's first constant is 2 * sqrt(2 / pi)."""
    if ACTIVATION == "gelu":
        factor = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    else:
        factor = tl.sigmoid(gate)
    return gate * factor


def rope_and_store(
    qkv: Tensor, cos_sin_cache: Tensor | None, positions: Tensor, cache: Tensor, kv_rows: Tensor, norm: HeadNorm | None
) -> None:
    """Fused QK norm, RoPE and KV cache write. See `layers.rope.rope_and_store`."""
    rows, all_heads, head_dim = qkv.shape
    query_norm, key_norm, eps = norm or (None, None, 0.0)
    _rope_and_store_kernel[(rows, triton.cdiv(all_heads, 16))](
        *(qkv, cos_sin_cache, positions, cache, cache.stride(0), kv_rows, query_norm, key_norm),
        *(eps, all_heads, len(cache), head_dim, triton.next_power_of_2(head_dim // 2), 16),
        **early_launch(qkv.device),
    )


@triton.jit
def _rope_and_store_kernel(
    qkv: tl.tensor,
    cos_sin_cache: tl.tensor,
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
    HALF: tl.constexpr,  # DIM / 2, rounded up to a power of two
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK heads of one row, whether they are query, key or value heads."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, HALF)[None, :]
    first_key = ALL_HEADS - 2 * KV_HEADS
    mask, is_query = within(heads < ALL_HEADS, half, DIM // 2), heads < first_key
    rotates = within(heads < first_key + KV_HEADS, half, DIM // 2)
    if HALF > DIM // 2:
        half %= DIM // 2  # so that the padding reads nothing beyond a table's end

    at = qkv + (row * ALL_HEADS + heads) * DIM + half
    cos, sin = 1.0, 0.0
    if cos_sin_cache is not None:
        cos_sin = cos_sin_cache + tl.load(positions + row) * DIM + half
        cos, sin = tl.load(cos_sin), tl.load(cos_sin + DIM // 2)
    kv_row = tl.load(kv_rows + row).to(tl.int64)
    await_inputs(PDL)
    first = tl.load(at, mask, 0.0).to(tl.float32)
    second = tl.load(at + DIM // 2, mask, 0.0).to(tl.float32)

    x, y = first, second
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + EPS)
        x *= scale * tl.where(is_query, tl.load(query_norm + half), tl.load(key_norm + half))
        y *= scale * tl.where(is_query, tl.load(query_norm + DIM // 2 + half), tl.load(key_norm + DIM // 2 + half))
    first = tl.where(rotates, x * cos - y * sin, first)
    second = tl.where(rotates, y * cos + x * sin, second)
    changed = rotates
    # Quantize in `qkv` too: cuDNN reads keys and values from there, and must see what the cache holds.
    if cache.dtype.element_ty == tl.float8e4nv:
        first, second = (
            tl.where(is_query, first, _round_to_fp8(first)),
            tl.where(is_query, second, _round_to_fp8(second)),
        )
        changed = mask
    tl.store(at, first, changed)
    tl.store(at + DIM // 2, second, changed)

    stored = mask & (heads >= first_key) & (kv_row >= 0)
    kv_head = tl.where(rotates, heads - first_key, heads - first_key - KV_HEADS).to(tl.int64)
    at = cache + kv_head * head_stride + (kv_row * 2 + tl.where(rotates, 0, 1)) * DIM + half
    tl.store(at, first, stored)
    tl.store(at + DIM // 2, second, stored)


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -LARGEST, LARGEST).to(tl.float8e4nv).to(tl.float32)
