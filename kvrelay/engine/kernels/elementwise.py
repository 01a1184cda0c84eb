"""The fused kernels between a layer's GEMMs: FP8 quantization, RMSNorm, the gated activation, and RoPE.

Each makes one pass over memory.
"""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import Activation
from kvrelay.engine import quantization
from kvrelay.engine.kernels.attention.online_softmax import mask_head_padding
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.quantization import FP8, Fp8Tensor, Matrix

FP8_MAX, MIN_AMAX = tl.constexpr(quantization.FP8_MAX), tl.constexpr(quantization.MIN_AMAX)


def allocate_rows(x: Tensor, width: int, fp8: bool) -> tuple[Matrix, Tensor, Tensor | None]:
    """Allocates an output row for each row of `x`. Returns the `Matrix`, and its values and scales for `store_row`."""
    values = x.new_empty(x.shape[0], width, dtype=FP8 if fp8 else None)
    scales = x.new_empty(x.shape[0], dtype=torch.float32) if fp8 else None
    return values if scales is None else Fp8Tensor(values, scales, x.dtype), values, scales


def row_launch_options(x: Tensor) -> dict[str, int]:
    """The launch options of a kernel in which each program holds one whole row."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(16, max(1, block // 512)), **pdl_options(x.device)}


def quantize(x: Matrix) -> Fp8Tensor:
    """Dynamic per-token FP8 quantization. An input that is already in FP8 is returned as it is."""
    if isinstance(x, Fp8Tensor):
        return x
    x = quantization.values_of(x)
    out, values, scales = allocate_rows(x, x.shape[1], fp8=True)
    _quantize_kernel[(len(x),)](x, values, scales, **row_launch_options(x))
    return cast(Fp8Tensor, out)


@triton.jit
def _quantize_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    store_row(out + at, tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32), columns < WIDTH, scales)


@triton.jit
def store_row(at: tl.tensor, row: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> None:
    """Stores a row, quantized to FP8 if `scales` is given."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), MIN_AMAX) / FP8_MAX
        tl.store(scales + tl.program_id(0), scale)
        row *= 1 / scale
    tl.store(at, row, mask)


def add_rms_norm(partials: Tensor, residual: Tensor, norm: RMSNorm) -> Matrix:
    """Fused residual add and RMSNorm. Also reduces the split-K `partials`, and quantizes if the norm asks for FP8."""
    out, values, scales = allocate_rows(residual, residual.shape[1], norm.fp8_output)
    _add_rms_norm_kernel[(len(residual),)](
        partials,
        residual,
        norm.weight,
        norm.post_norm_weight,
        values,
        scales,
        EPS=norm.eps,
        SPLITS=len(partials),
        **row_launch_options(residual),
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
    pdl_barrier(PDL, LAUNCH_FIRST=True)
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


def act_and_mul(gate_up: Tensor, interleave: int | None, fp8_output: bool, activation: Activation) -> Matrix:
    """act(gate) * up. Gate and up alternate every `interleave` columns, or else are the two halves of a row."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, values, scales = allocate_rows(gate_up, width, fp8_output)
    _act_and_mul_kernel[(rows,)](
        gate_up, values, scales, INTERLEAVE=interleave or width, ACTIVATION=activation, **row_launch_options(values)
    )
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
    pdl_barrier(PDL)
    gate, up = tl.load(at, columns < WIDTH, 0.0).to(tl.float32), tl.load(at + INTERLEAVE, columns < WIDTH, 0.0)
    store_row(out + start + columns, activate(gate, ACTIVATION) * up, columns < WIDTH, scales)


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """SiLU or tanh GELU. As (1 + tanh(x)) / 2 = sigmoid(2x), the GELU's first constant is 2 * sqrt(2 / pi)."""
    if ACTIVATION == "gelu":
        factor = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    else:
        factor = tl.sigmoid(gate)
    return gate * factor


def rope_and_store(
    qkv: Tensor,
    cos_sin_cache: Tensor | None,
    positions: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    norm: QKNorm | None,
    scales: Tensor | None = None,
) -> None:
    """Fused QK norm, RoPE and KV cache write. See `layers.rope.rope_and_store`."""
    rows, all_heads, head_dim = qkv.shape
    query_norm, key_norm, eps = norm or (None, None, 0.0)
    _rope_and_store_kernel[(rows, triton.cdiv(all_heads, 16))](
        qkv,
        cos_sin_cache,
        positions,
        cache,
        cache.stride(0),
        slot_mapping,
        query_norm,
        key_norm,
        scales,
        EPS=eps,
        ALL_HEADS=all_heads,
        KV_HEADS=len(cache),
        DIM=head_dim,
        HALF=triton.next_power_of_2(head_dim // 2),
        BLOCK=16,
        **pdl_options(qkv.device),
    )


@triton.jit
def _rope_and_store_kernel(
    qkv: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    slot_mapping: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    scales: tl.tensor,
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
    mask, is_query = mask_head_padding(heads < ALL_HEADS, half, DIM // 2), heads < first_key
    rotates = mask_head_padding(heads < first_key + KV_HEADS, half, DIM // 2)
    if HALF > DIM // 2:
        half %= DIM // 2  # so that the padding reads nothing beyond a table's end

    at = qkv + (row * ALL_HEADS + heads) * DIM + half
    cos, sin = 1.0, 0.0
    if cos_sin_cache is not None:
        cos_sin = cos_sin_cache + tl.load(positions + row) * DIM + half
        cos, sin = tl.load(cos_sin), tl.load(cos_sin + DIM // 2)
    kv_row = tl.load(slot_mapping + row).to(tl.int64)
    if scales is not None:  # a query takes the scale of its keys
        index = tl.where(is_query, heads // (first_key // KV_HEADS), heads - first_key)
        kv_scale = tl.load(scales + index, heads < ALL_HEADS, 1.0)
        factor = tl.where(is_query, kv_scale, 1 / kv_scale)
    pdl_barrier(PDL)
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
    if scales is not None:
        first, second = first * factor, second * factor
    # Quantize in `qkv` too: cuDNN reads keys and values from there, and must see what the cache holds.
    if cache.dtype.element_ty == tl.float8e4nv:
        first, second = (
            tl.where(is_query, first, _round_to_fp8(first)),
            tl.where(is_query, second, _round_to_fp8(second)),
        )
        changed = mask
    if scales is not None:  # cuDNN cannot scale its output, so the values in `qkv` get their scale back
        tl.store(at, tl.where(rotates, first, first * kv_scale), changed)
        tl.store(at + DIM // 2, tl.where(rotates, second, second * kv_scale), changed)
    else:
        tl.store(at, first, changed)
        tl.store(at + DIM // 2, second, changed)

    stored = mask & (heads >= first_key) & (kv_row >= 0)
    kv_head = tl.where(rotates, heads - first_key, heads - first_key - KV_HEADS).to(tl.int64)
    at = cache + kv_head * head_stride + (kv_row * 2 + tl.where(rotates, 0, 1)) * DIM + half
    tl.store(at, first, stored)
    tl.store(at + DIM // 2, second, stored)


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -FP8_MAX, FP8_MAX).to(tl.float8e4nv).to(tl.float32)
