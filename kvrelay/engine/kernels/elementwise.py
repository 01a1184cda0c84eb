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
from kvrelay.engine.layers.attention import PLAIN_QKV, QKVLayout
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
    _copy_rows_kernel[(len(x),)](x, values, scales, INPUTS=x.shape[1], **row_launch_options(x))
    return cast(Fp8Tensor, out)


def pad_rows(x: Tensor, width: int) -> Tensor:
    """Pads each row with zeros to `width`."""
    out = x.new_empty(len(x), width)
    _copy_rows_kernel[(len(x),)](x, out, None, INPUTS=x.shape[1], **row_launch_options(out))
    return out


def scaled_copy(x: Tensor, factor: float) -> Tensor:
    """Unlike torch's kernel, this lets the GEMM after it start early."""
    out = torch.empty_like(x)
    _copy_rows_kernel[(len(x),)](x, out, None, INPUTS=x.shape[1], FACTOR=factor, **row_launch_options(x))
    return out


@triton.jit
def _copy_rows_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
    FACTOR: tl.constexpr = 1,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    values = tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32) * FACTOR
    store_row(out + row * WIDTH + columns, values, columns < WIDTH, scales)


@triton.jit
def store_row(at: tl.tensor, row: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> None:
    """Stores a row, quantized to FP8 if `scales` is given."""
    if scales is not None:
        scale = fp8_scale(row)
        tl.store(scales + tl.program_id(0), scale)
        row *= 1 / scale
    tl.store(at, row, mask)


@triton.jit
def fp8_scale(rows: tl.tensor) -> tl.tensor:
    """The scale of a row, or of each of several."""
    return tl.maximum(tl.max(tl.abs(rows), -1), MIN_AMAX) / FP8_MAX


def add_rms_norm(partials: Tensor, residual: Tensor, norm: RMSNorm) -> Matrix:
    """Fused residual add and RMSNorm. Also reduces the split-K `partials`, and quantizes if the norm asks for FP8.

    Both inputs may be some of the columns of a wider tensor.
    """
    out, values, scales = allocate_rows(residual, residual.shape[1], norm.fp8_output)
    _add_rms_norm_kernel[(len(residual),)](
        partials,
        residual,
        norm.weight,
        norm.post_norm_weight,
        norm.residual_scale,
        values,
        scales,
        EPS=norm.eps,
        SPLITS=len(partials),
        PARTIAL_STRIDE=partials.stride(1) if len(partials) else 0,
        RESIDUAL_STRIDE=residual.stride(0),
        maxnreg=128 if len(partials) > 2 else None,  # or ptxas saves registers by loading them one after another
        **row_launch_options(residual),
    )
    return out


@triton.jit
def _add_rms_norm_kernel(
    partials: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    post_norm_weight: tl.tensor,
    residual_scale: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTIAL_STRIDE: tl.constexpr,  # of a row
    RESIDUAL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < WIDTH
    residual += row * RESIDUAL_STRIDE + columns
    gain = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    if post_norm_weight is not None:
        post_gain = tl.load(post_norm_weight + columns, mask, 0.0)
    if residual_scale is not None:
        factor = tl.load(residual_scale)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    total = tl.load(residual, mask, 0.0).to(tl.float32)
    added = total if post_norm_weight is None else tl.zeros_like(total)
    for split in tl.static_range(SPLITS):
        added += tl.load(partials + (split * tl.num_programs(0) + row) * PARTIAL_STRIDE + columns, mask, 0.0)
    if post_norm_weight is None:
        total = added
    else:
        total += added * tl.rsqrt(tl.sum(added * added) / WIDTH + EPS) * post_gain
    if residual_scale is not None:
        total *= factor
    if SPLITS:
        tl.store(residual, total, mask)
    store_row(out + row * WIDTH + columns, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain, mask, scales)


def act_and_mul(
    gate_up: Tensor, interleave: int | None, fp8_output: bool, activation: Activation, limit: float | None = None
) -> Matrix:
    """act(gate) * up. Gate and up alternate every `interleave` columns, or else are the two halves of a row.

    `gate_up` may be split-K partial sums. A `limit` clamps the gate from above, and up from both sides.
    """
    partials = gate_up[None] if gate_up.dim() == 2 else gate_up
    rows, width = partials.shape[1], partials.shape[2] // 2
    out, values, scales = allocate_rows(partials[0], width, fp8_output)
    _act_and_mul_kernel[(rows,)](
        gate_up,
        values,
        scales,
        INTERLEAVE=interleave or width,
        ACTIVATION=activation,
        LIMIT=limit,
        SPLITS=len(partials),
        **row_launch_options(values),
    )
    return out


@triton.jit
def _act_and_mul_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    INTERLEAVE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    at = gate_up + 2 * start + columns + columns // INTERLEAVE * INTERLEAVE
    pdl_barrier(PDL, LAUNCH_FIRST=SPLITS > 1)
    gate, up = tl.load(at, columns < WIDTH, 0.0).to(tl.float32), tl.load(at + INTERLEAVE, columns < WIDTH, 0.0)
    for _ in tl.static_range(1, SPLITS):
        at += 2 * WIDTH * tl.num_programs(0)
        gate += tl.load(at, columns < WIDTH, 0.0)
        up = up.to(tl.float32) + tl.load(at + INTERLEAVE, columns < WIDTH, 0.0)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up.to(tl.float32), -LIMIT, LIMIT)
    store_row(out + start + columns, activate(gate, ACTIVATION) * up, columns < WIDTH, scales)


def squared_relu(x: Tensor) -> Tensor:
    """The activation of an MLP without a gate, in place."""
    _squared_relu_kernel[(len(x),)](x, **row_launch_options(x))
    return x


@triton.jit
def _squared_relu_kernel(x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    pdl_barrier(PDL)
    row = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(at, tl.where(row < 0, 0.0, row * row), columns < WIDTH)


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
    layout: QKVLayout = PLAIN_QKV,
) -> None:
    """Fused QK norm, RoPE and KV cache write. See `layers.rope.rope_and_store`."""
    (rows, row_heads, head_dim), kv_heads = qkv.shape, len(cache)
    heads = (row_heads - (len(layout.projections) - 1) * kv_heads) // (1 + layout.gated)
    all_heads, half = heads + 2 * kv_heads * (layout.projections != "q"), triton.next_power_of_2(head_dim // 2)
    query_norm, key_norm, eps, norms_values = norm or (None, None, 0.0, False)
    block = min(16, 1024 // half)
    _rope_and_store_kernel[(rows, triton.cdiv(all_heads, block))](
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
        NORMS_VALUES=norms_values,
        PROJECTIONS=layout.projections,
        GATED=layout.gated,
        ROW_HEADS=qkv.stride(0) // head_dim,
        ALL_HEADS=all_heads,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAIRS=head_dim // 2 if cos_sin_cache is None else cos_sin_cache[0].numel() // 2,
        HALF=half,
        BLOCK=block,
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
    NORMS_VALUES: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    GATED: tl.constexpr,
    ROW_HEADS: tl.constexpr,  # from one row of `qkv` to the next
    ALL_HEADS: tl.constexpr,  # to compute: the queries, and the keys and values to store
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,  # of dimensions that RoPE rotates
    HALF: tl.constexpr,  # DIM / 2, rounded up to a power of two
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK heads of one row, whether they are query, key or value heads, each as two halves."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    half = tl.arange(0, HALF)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    mask = mask_head_padding(heads < ALL_HEADS, half, DIM // 2)
    rotates = mask & ~is_value
    if HALF > DIM // 2:
        half %= DIM // 2  # so that the padding reads nothing beyond a table's end

    source = heads
    if PROJECTIONS == "qk":
        source -= tl.where(is_value, KV_HEADS, 0)
    if GATED:
        source += tl.minimum(heads, HEADS)
    head = qkv + (row * ROW_HEADS + source) * DIM
    first_dims, second_dims = half, half + DIM // 2
    if PAIRS < DIM // 2:  # each half takes half of the rotated dimensions, then half of the rest
        first_dims = half + tl.where(half < PAIRS, 0, tl.where(is_value, 0, PAIRS))
        second_dims = half + tl.where(half < PAIRS, tl.where(is_value, DIM // 2, PAIRS), DIM // 2)
    cos, sin = 1.0, 0.0
    if cos_sin_cache is not None:
        cos_sin = cos_sin_cache + tl.load(positions + row) * (2 * PAIRS) + half
        cos, sin = tl.load(cos_sin, half < PAIRS, 1.0), tl.load(cos_sin + PAIRS, half < PAIRS, 0.0)
    if query_norm is not None:
        first_gain = tl.where(is_query, tl.load(query_norm + first_dims), tl.load(key_norm + first_dims))
        second_gain = tl.where(is_query, tl.load(query_norm + second_dims), tl.load(key_norm + second_dims))
    kv_row = tl.load(slot_mapping + row).to(tl.int64)
    if scales is not None:  # a query takes the scale of its keys
        index = tl.where(is_query, heads // max(1, HEADS // KV_HEADS), heads - HEADS)
        kv_scale = tl.load(scales + index, heads < ALL_HEADS, 1.0)
        factor = tl.where(is_query, kv_scale, 1 / kv_scale)
    pdl_barrier(PDL)
    first = tl.load(head + first_dims, mask, 0.0).to(tl.float32)
    second = tl.load(head + second_dims, mask, 0.0).to(tl.float32)
    if PAIRS < DIM // 2:
        tl.debug_barrier()  # a thread writes where another has read

    x, y, changed = first, second, rotates
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + EPS)
        x, y = x * (scale * first_gain), y * (scale * second_gain)
        if NORMS_VALUES:
            first, second, changed = first * scale, second * scale, mask
    first = tl.where(rotates, x * cos - y * sin, first)
    second = tl.where(rotates, y * cos + x * sin, second)
    if scales is not None:
        first, second = first * factor, second * factor
    # Quantize in `qkv` too: cuDNN reads keys and values from there, and must see what the cache holds.
    if cache.dtype.element_ty == tl.float8e4nv:
        first, second = (
            tl.where(is_query, first, _round_to_fp8(first)),
            tl.where(is_query, second, _round_to_fp8(second)),
        )
        changed = mask
    if PROJECTIONS == "qk":  # another program may yet read a key, for its value
        changed = mask & is_query
    if scales is not None:  # cuDNN cannot scale its output, so the values in `qkv` get their scale back
        tl.store(head + half, tl.where(rotates, first, first * kv_scale), changed)
        tl.store(head + half + DIM // 2, tl.where(rotates, second, second * kv_scale), changed)
    else:
        tl.store(head + half, first, changed)
        tl.store(head + half + DIM // 2, second, changed)

    stored = mask & ~is_query & (kv_row >= 0)
    kv_head = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS).to(tl.int64)
    at = cache + kv_head * head_stride + (kv_row * 2 + tl.where(is_value, 1, 0)) * DIM + half
    tl.store(at, first, stored)
    tl.store(at + DIM // 2, second, stored)


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -FP8_MAX, FP8_MAX).to(tl.float8e4nv).to(tl.float32)
