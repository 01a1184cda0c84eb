"""The gated delta net's kernels: one for a whole decode step, and for prefill a chunked scan and the gated norm.

`layers/delta_rule.py` has the equations. Each value head has its own copy of the convolution state of its key and its
query, so no two programs share any state.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.engine.devices import HOPPER, compute_capability_major, sm_count
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options, prefetch, prefetch_range
from kvrelay.engine.kernels.recurrent import (
    LOG2_E,
    TritonRecurrence,
    count_chunks,
    find_chunk,
    load_rows,
    softplus,
    used_columns,
)
from kvrelay.engine.layers import delta_rule
from kvrelay.engine.layers.delta_rule import DeltaParams, DeltaRuleBackend
from kvrelay.engine.layers.recurrent import DECODE_COLUMNS
from kvrelay.protocol.errors import StartupError

_L2_NORM_EPS = tl.constexpr(delta_rule.L2_NORM_EPS)
_MIN_CHUNK_PROGRAMS = 4  # for each span and head, as a CUDA graph does not know which of its spans is long
_PREFETCH_PROGRAMS = tl.constexpr(128)  # a decode program prefetches the state of one that starts this much later


class ScanTiling(NamedTuple):
    chunk: int  # tokens
    block: int  # value dimensions per program; Hopper's `wgmma` needs 64
    warps: int
    stages: int


# `benchmarks/delta_rule.py` times the alternatives to these.
DECODE_WARPS, SOLVE_WARPS = 4, 4
HOPPER_TILING, TILING, FLOAT32_TILING = ScanTiling(64, 64, 4, 3), ScanTiling(64, 32, 8, 2), ScanTiling(16, 16, 4, 2)
NARROW_TILING, WIDE_TILING = ScanTiling(64, 32, 8, 3), ScanTiling(64, 128, 8, 2)  # on Hopper, for few and many spans
_MAX_PADDED_ROWS = 512  # up to here a step may be a CUDA graph, whose number of spans includes padding
_DRAFT_WARPS = 8  # for decode with draft tokens, which takes more registers


class TritonDeltaRule(TritonRecurrence, DeltaRuleBackend):
    def __init__(self, shape: MambaConfig, device: torch.device, draft_tokens: int = 0) -> None:
        for name, size in (("linear_value_head_dim", shape.d_head), ("linear_key_head_dim", shape.d_state)):
            if size not in (16, 32, 64, 128):
                raise StartupError(f"on a GPU, {name} must be a power of two from 16 to 128, not {size}")
        super().__init__(shape, device, draft_tokens)
        self._has_scanned = False

    def run(self, x: Tensor, projected: Tensor, params: DeltaParams, cache: Tensor) -> Tensor:
        shape, y = self.shape, projected.new_empty(len(projected), self.shape.inner_size)
        if len(spans := self._prefill_table):
            convolved = projected.new_empty(len(projected), shape.slices * shape.conv_channels)
            self._conv1d.all_rows(projected, params.conv, convolved, skips_copies=True)
            self._conv1d.span_edges(projected, params.conv, convolved, cache[..., shape.state_values[0] :], spans)
            tiling = scan_tiling(shape, y, len(spans))
            solved = solve_chunks(shape, convolved, functional.linear(x, params.ab_weight), params, spans, tiling.chunk)
            if not self._has_scanned:  # this is warm-up, whose steps do not have every number of spans
                for each in _scan_tilings(shape, y):
                    chunk_scan(shape, convolved, solved, y, cache, torch.zeros_like(spans), each)
                self._has_scanned = True
            chunk_scan(shape, convolved, solved, y, cache, spans, tiling)
            gated_norm(y, projected, params)
        if len(self._decode_table):  # last, as the norm above overwrites all rows
            decode_step(shape, x, projected, params, y, cache, self._decode_table)
        return y


def _scan_tilings(shape: MambaConfig, y: Tensor) -> list[ScanTiling]:
    """All that a layer may use, the usual one first. They have the same chunk."""
    if y.itemsize > 2:
        return [FLOAT32_TILING]
    if compute_capability_major(y.device) != HOPPER:
        return [TILING]
    return [HOPPER_TILING, NARROW_TILING, WIDE_TILING] if shape.d_head == shape.d_state == 128 else [HOPPER_TILING]


def scan_tiling(shape: MambaConfig, y: Tensor, spans: int) -> ScanTiling:
    """Narrow tiles if the usual ones would leave half of the SMs idle, and wide ones if they would take three waves."""
    usual, *others = _scan_tilings(shape, y)
    if not others or len(y) <= _MAX_PADDED_ROWS:
        return usual
    waves = spans * shape.inner_size / usual.block / sm_count(y.device)
    return NARROW_TILING if waves <= 0.5 else WIDE_TILING if waves > 2 else usual


def decode_step(
    shape: MambaConfig,
    x: Tensor,
    projected: Tensor,
    params: DeltaParams,
    y: Tensor,
    cache: Tensor,
    spans: Tensor,
    warps: int = DECODE_WARPS,
) -> None:
    """All that lies between the layer's two GEMMs, for the decode table's spans. Each state is read once.

    Two programs fit on an SM, so that one loads while the other computes. With draft tokens, they would then spill.
    """
    has_drafts = spans.shape[1] > DECODE_COLUMNS
    warps = _DRAFT_WARPS if has_drafts else warps
    _decode_kernel[shape.n_heads, len(spans)](
        x,
        projected,
        params.conv.weight,
        params.ab_weight,
        params.dt_bias,
        params.A,
        params.norm.weight,
        y,
        cache,
        cache.stride(0),
        cache.stride(1),
        spans,
        COLUMNS=spans.shape[1],
        STRIDE=projected.stride(0),
        HIDDEN=x.shape[1],
        BLOCK=256 * warps,
        HEADS=shape.n_heads,
        GROUPS=shape.n_groups,
        D_HEAD=shape.d_head,
        D_STATE=shape.d_state,
        DIMS=max(shape.d_head, shape.d_state),
        D_CONV=shape.d_conv,
        EPS=params.norm.eps,
        GATE=params.gate,
        num_warps=warps,
        maxnreg=None if has_drafts else min(255, 1024 // warps),
        **pdl_options(y.device),
    )


@triton.jit
def _decode_kernel(
    x: tl.tensor,
    projected: tl.tensor,
    conv_weight: tl.tensor,
    ab_weight: tl.tensor,
    dt_biases: tl.tensor,
    A_ptr: tl.tensor,
    norm_weight: tl.tensor,
    y: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    STRIDE: tl.constexpr,  # of `projected`
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,  # of the hidden size
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
    DIMS: tl.constexpr,  # the larger of the two
    D_CONV: tl.constexpr,
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one head of one span, which has a checkpoint after each token: one, and any draft tokens.

    It loads its state and prefetches its weights while the GEMM before it still runs. The value, key, query and gate
    are the rows of one tile: Triton would compute smaller tensors again in every thread that needs them.
    """
    CHANNELS: tl.constexpr = D_HEAD + 2 * D_STATE
    head, span = tl.program_id(0), spans + tl.program_id(1) * COLUMNS
    first, source = tl.load(span), tl.load(span + 1).to(tl.int64)
    resumes = (tl.load(span + 2) > first) & (source >= 0)
    dims, part = tl.arange(0, DIMS), tl.arange(0, 4)[:, None]
    cache += head.to(tl.int64) * head_stride
    states = cache + dims[:, None] * D_HEAD + dims[None, :]
    in_state = (dims[:, None] < D_STATE) & (dims[None, :] < D_HEAD)
    state = tl.load(states + source * page_stride, resumes & in_state, 0.0)

    is_shared = (part == 1) | (part == 2)  # the key and the query, which are those of the head's group
    in_tile = tl.where(is_shared, dims[None, :] < D_STATE, dims[None, :] < D_HEAD)
    shared_columns = 2 * HEADS * D_HEAD + ((part - 1) * GROUPS + head // (HEADS // GROUPS)) * D_STATE
    projected += tl.where(is_shared, shared_columns, tl.where(part == 0, HEADS + head, head) * D_HEAD) + dims[None, :]
    channel, in_conv = tl.where(part == 0, 0, D_HEAD + (part - 1) * D_STATE) + dims[None, :], in_tile & (part < 3)
    conv_states = cache + D_STATE * D_HEAD + channel
    seen = load_rows(conv_states + source * page_stride, in_conv & resumes, D_CONV - 1, CHANNELS)
    taps = load_rows(conv_weight + head * CHANNELS + channel, in_conv, D_CONV, HEADS * CHANNELS)
    a_weight, b_weight = ab_weight + head * HIDDEN, ab_weight + (HEADS + head) * HIDDEN
    if PDL:
        lines = tl.minimum(tl.arange(0, 128) * 64, HIDDEN - 1)
        prefetch(a_weight + lines)
        prefetch(b_weight + lines)
    dt_bias, A, gain = tl.load(dt_biases + head), tl.load(A_ptr + head), tl.load(norm_weight + dims, dims < D_HEAD, 0.0)
    AHEAD: tl.constexpr = (_PREFETCH_PROGRAMS + HEADS - 1) // HEADS  # spans
    later_source = tl.load(span + AHEAD * COLUMNS + 1, tl.program_id(1) + AHEAD < tl.num_programs(1), -1).to(tl.int64)
    pdl_barrier(PDL)
    if PDL and later_source >= 0:
        prefetch_range(cache + later_source * page_stride, 4 * (D_STATE * D_HEAD + (D_CONV - 1) * CHANNELS))

    for token in range(COLUMNS // 2 - 1):
        if tl.load(span + 2 * token + 2) > first:
            row, page = (first + token).to(tl.int64), tl.load(span + 2 * token + 3).to(tl.int64)
            new = tl.load(projected + row * STRIDE, in_tile, 0.0).to(tl.float32)
            raw_dt, raw_beta = _project(x + row * HIDDEN, a_weight, b_weight, HIDDEN, BLOCK)
            tl.debug_barrier()  # every thread has read the convolution state, which is now overwritten
            tile, seen = _convolve(new, seen, taps, conv_states + page * page_stride, in_conv, D_CONV, CHANNELS)
            tile = tl.where(part < 3, tile, new)
            tile = tl.sigmoid(tile) * (tile if GATE == "silu" else tl.where(part < 3, tile, 1.0))
            tile *= tl.where(is_shared, tl.rsqrt(tl.sum(tile * tile, 1, keep_dims=True) + _L2_NORM_EPS), 1.0)
            even, odd = tl.split(tl.reshape(tl.trans(tile), [DIMS, 2, 2]))
            value, query = tl.split(even)
            key, gate = tl.split(odd)

            state *= tl.exp(softplus(raw_dt + dt_bias) * A)
            update = tl.sigmoid(raw_beta) * (value - tl.sum(state * key[:, None], 0))
            state += key[:, None] * update[None, :]
            tl.store(states + page * page_stride, state, in_state, eviction_policy="evict_first")
            out = tl.sum(state * query[:, None], 0) * D_STATE**-0.5
            out *= tl.rsqrt(tl.sum(out * out) / D_HEAD + EPS) * gain * gate
            tl.store(y + (row * HEADS + head) * D_HEAD + dims, out, dims < D_HEAD)


@triton.jit
def _project(
    x: tl.tensor, a_weight: tl.tensor, b_weight: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The dot products of `x` with two rows of weights."""
    a, b = tl.zeros([BLOCK // 8], tl.float32), tl.zeros([BLOCK // 8], tl.float32)  # a sum for each thread
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        inputs = tl.load(x + columns, columns < HIDDEN, 0.0).to(tl.float32)
        a += tl.sum(inputs * tl.load(a_weight + columns, columns < HIDDEN, 0.0), 1)
        b += tl.sum(inputs * tl.load(b_weight + columns, columns < HIDDEN, 0.0), 1)
    return tl.sum(a), tl.sum(b)


@triton.jit
def _convolve(
    new: tl.tensor,
    seen: tl.tuple,
    taps: tl.tuple,
    conv_state: tl.tensor,
    mask: tl.tensor,
    D_CONV: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """The conv1d of a new input after those `seen`. Writes the next convolution state, and returns it too."""
    kept: tl.tuple = ()
    window, total = seen + (new,), seen[0] * taps[0]  # noqa: RUF005 (Triton cannot unpack `*seen`)
    for tap in tl.static_range(1, D_CONV):
        total += window[tap] * taps[tap]
        kept += (window[tap],)
        tl.store(conv_state + (tap - 1) * CHANNELS, window[tap], mask)
    return total, kept


class SolvedChunks(NamedTuple):
    """What the scan needs of a chunk that does not depend on the state. A token's error is value - key @ state.

    Keys and queries stay as the convolution has left them: these factors include their scaling to unit length.
    """

    # [head, row, 2, chunk]: the weights of the chunk's errors in this token's output, and in what it adds to the state
    weights: Tensor
    # [head, row, 4], float32: the factors of key @ state (negated) and of query @ state, the decay within the chunk
    factors: Tensor


def solve_chunks(
    shape: MambaConfig,
    convolved: Tensor,
    raw_ab: Tensor,
    params: DeltaParams,
    spans: Tensor,
    chunk: int,
    warps: int = SOLVE_WARPS,
) -> SolvedChunks:
    """Prefill, part one: solves the triangular systems of all chunks in parallel. Chunks restart at each checkpoint."""
    rows, heads = len(convolved), shape.n_heads
    solved = SolvedChunks(convolved.new_empty(heads, rows, 2, chunk), params.A.new_empty(heads, rows, 4))
    programs = min(triton.cdiv(rows, chunk), max(_MIN_CHUNK_PROGRAMS, triton.cdiv(rows, chunk * len(spans))))
    _solve_kernel[heads, programs, len(spans)](
        convolved,
        raw_ab,
        params.dt_bias,
        params.A,
        solved.weights,
        solved.factors,
        rows,
        spans,
        COLUMNS=spans.shape[1],
        HEADS=heads,
        GROUPS=shape.n_groups,
        D_HEAD=shape.d_head,
        D_STATE=shape.d_state,
        CHUNK=chunk,
        LEVELS=chunk.bit_length() - 1,
        num_warps=warps,
        num_stages=1,
        **pdl_options(convolved.device),
    )
    return solved


@triton.jit(do_not_specialize=["rows"])
def _solve_kernel(
    convolved: tl.tensor,
    raw_ab: tl.tensor,
    dt_biases: tl.tensor,
    A_ptr: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,  # log2(CHUNK)
    PDL: tl.constexpr,
) -> None:
    head, span, token = tl.program_id(0), spans + tl.program_id(2) * COLUMNS, tl.arange(0, CHUNK)
    dt_bias, A, chunks = tl.load(dt_biases + head), tl.load(A_ptr + head), count_chunks(span, COLUMNS, CHUNK)
    pdl_barrier(PDL)

    # Without LICM, which would keep all masks of `_unit_lower_inverse` in registers
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), disable_licm=True):
        first, end = find_chunk(span, chunk, COLUMNS, CHUNK)
        mask, ab_at = token < end - first, raw_ab + (first + token) * (2 * HEADS) + head
        keys, queries = _load_keys_and_queries(convolved, head, first, mask, HEADS, GROUPS, D_HEAD, D_STATE)
        steps = tl.where(mask, softplus(tl.load(ab_at, mask, 0.0) + dt_bias) * (A * LOG2_E), 0.0)
        beta = tl.sigmoid(tl.load(ab_at + HEADS, mask, 0.0).to(tl.float32))
        logs, total = tl.cumsum(steps), tl.sum(steps)
        key_scale = tl.rsqrt(_squared_lengths(keys) + _L2_NORM_EPS)
        query_scale = tl.rsqrt((_squared_lengths(queries) + _L2_NORM_EPS) * D_STATE)
        since_start, solved_row = tl.exp2(logs), head.to(tl.int64) * rows + first
        factors_at = factors + solved_row * 4 + token * 4
        tl.store(factors_at, -since_start * key_scale, mask)
        tl.store(factors_at + 1, since_start * query_scale, mask)
        tl.store(factors_at + 2, since_start, mask)

        is_causal = token[:, None] >= token[None, :]
        between = tl.exp2(tl.where(is_causal, logs[:, None] - logs[None, :], -float("inf"))) * key_scale[None, :]
        system = tl.dot(keys, tl.trans(keys), input_precision="ieee") * between * (-beta * key_scale)[:, None]
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between * query_scale[:, None]
        # No entry of these matrices exceeds 1, so float16 serves also for bfloat16, with three more bits.
        dtype: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
        scores, inverse = scores.to(dtype), _unit_lower_inverse(system.to(dtype), LEVELS)
        to_output = tl.dot(scores, inverse.to(dtype), input_precision="ieee") * beta[None, :]
        to_state = inverse * beta[None, :] * (tl.exp2(total - logs) * key_scale)[:, None]
        at = weights + solved_row * (2 * CHUNK) + (token[:, None] * (2 * CHUNK) + token[None, :])
        tl.store(at, to_output, mask[:, None])
        tl.store(at + CHUNK, to_state, mask[:, None])


@triton.jit
def _load_keys_and_queries(
    convolved: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,  # row
    mask: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """All heads of a group read the copy of its first head, so that they share it in L2."""
    CHANNELS: tl.constexpr = D_HEAD + 2 * D_STATE
    convolved += (tl.cast(first, tl.int64) * HEADS + head - head % (HEADS // GROUPS)) * CHANNELS + D_HEAD
    at = convolved + (tl.arange(0, mask.shape[0])[:, None] * (HEADS * CHANNELS) + tl.arange(0, D_STATE)[None, :])
    return tl.load(at, mask[:, None], 0.0), tl.load(at + D_STATE, mask[:, None], 0.0)


@triton.jit
def _squared_lengths(vectors: tl.tensor) -> tl.tensor:
    vectors = vectors.to(tl.float32)
    return tl.sum(vectors * vectors, 1)


@triton.jit
def _unit_lower_inverse(matrix: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The float32 inverse of the identity minus the part of `matrix` below the diagonal, on tensor cores.

    Each level doubles the inverted blocks on the diagonal: [[P, 0], [-C, Q]] has the corner inv(Q) @ C @ inv(P) in its
    inverse. A power series would take as many products, but its terms are huge if keys repeat.
    """
    row, column = tl.arange(0, matrix.shape[0])[:, None], tl.arange(0, matrix.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(_in_corners(row, column, 0), matrix.to(tl.float32), 0.0))
    for level in range(1, LEVELS):
        blocks = inverse.to(matrix.dtype)
        corners = tl.where(_in_corners(row, column, level), tl.dot(blocks, matrix, input_precision="ieee"), 0.0)
        inverse = tl.dot(corners.to(matrix.dtype), blocks, inverse, input_precision="ieee")
    return inverse


@triton.jit
def _in_corners(row: tl.tensor, column: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether an entry is in the lower left quarter of a block on the diagonal, of size 2 << level."""
    return column >> level == tl.where((row >> level) % 2 == 1, (row >> level) - 1, -1)


def chunk_scan(
    shape: MambaConfig,
    convolved: Tensor,
    solved: SolvedChunks,
    y: Tensor,
    cache: Tensor,
    spans: Tensor,
    tiling: ScanTiling,
) -> None:
    """Prefill, part two: carries each state through its span's chunks in registers, and writes query @ state to `y`."""
    block = min(tiling.block, shape.d_head)
    _scan_kernel[shape.inner_size // block, len(spans)](
        convolved,
        solved.weights,
        solved.factors,
        len(y),
        y,
        cache,
        cache.stride(0),
        cache.stride(1),
        spans,
        COLUMNS=spans.shape[1],
        HEADS=shape.n_heads,
        GROUPS=shape.n_groups,
        D_HEAD=shape.d_head,
        D_STATE=shape.d_state,
        BLOCK=block,
        CHUNK=tiling.chunk,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(y.device),
    )


@triton.jit(do_not_specialize=["rows"])
def _scan_kernel(
    convolved: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    y: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    page_stride: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,  # of `spans`
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_STATE: tl.constexpr,
    BLOCK: tl.constexpr,  # value dimensions per program
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All is transposed. What depends on the state is then the left operand of each dot, which stays in registers."""
    head, span = tl.program_id(0) // (D_HEAD // BLOCK), spans + tl.program_id(1) * COLUMNS
    head_dims, token = tl.program_id(0) % (D_HEAD // BLOCK) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, CHUNK)
    cache += head.to(tl.int64) * head_stride + tl.arange(0, D_STATE)[None, :] * D_HEAD + head_dims[:, None]
    dtype: tl.constexpr = y.dtype.element_ty
    CHANNELS: tl.constexpr = D_HEAD + 2 * D_STATE
    # A dot with this transposes the values. Triton then prefetches them into shared memory, and not into registers.
    identity = (head_dims[:, None] == head_dims[None, :]).to(dtype)
    source = tl.load(span + 1).to(tl.int64)
    state = tl.load(cache + source * page_stride, (tl.load(span + 2) > tl.load(span)) & (source >= 0), 0.0)
    pdl_barrier(PDL)

    for checkpoint in range(2, used_columns(span, COLUMNS), 2):
        begin, end = tl.load(span + checkpoint - 2), tl.load(span + checkpoint)
        for first in range(begin, end, CHUNK):
            mask, in_heads = token < end - first, tl.cast(first, tl.int64) * HEADS + head
            keys, queries = _load_keys_and_queries(convolved, head, first, mask, HEADS, GROUPS, D_HEAD, D_STATE)
            at = convolved + in_heads * CHANNELS + (token[:, None] * (HEADS * CHANNELS) + head_dims[None, :])
            values, solved_row = tl.load(at, mask[:, None], 0.0), head.to(tl.int64) * rows + first
            at = weights + solved_row * (2 * CHUNK) + (token[:, None] * (2 * CHUNK) + token[None, :])
            to_output, to_state = tl.load(at, mask[:, None], 0.0), tl.load(at + CHUNK, mask[:, None], 0.0)
            at = factors + solved_row * 4 + (token[:, None] * 4 + tl.arange(0, 2)[None, :])
            key_factors, query_factors = tl.split(tl.load(at, mask[:, None], 0.0))
            chunk_decay = tl.load(factors + (solved_row + tl.minimum(CHUNK, end - first) - 1) * 4 + 2)

            rounded = state.to(dtype)
            errors = tl.dot(rounded, tl.trans(keys), input_precision="ieee") * key_factors[None, :]
            errors = tl.dot(identity, tl.trans(values), errors, input_precision="ieee").to(dtype)
            out = tl.dot(rounded, tl.trans(queries), input_precision="ieee") * query_factors[None, :]
            out = tl.dot(errors, tl.trans(to_output), out, input_precision="ieee")
            at = y + in_heads * D_HEAD + (token[:, None] * (HEADS * D_HEAD) + head_dims[None, :])
            tl.store(at, tl.trans(out.to(dtype)), mask[:, None])
            added = tl.dot(errors, tl.trans(to_state), input_precision="ieee").to(dtype)
            state = tl.dot(added, keys, state * chunk_decay, input_precision="ieee")
        tl.store(cache + tl.load(span + checkpoint + 1).to(tl.int64) * page_stride, state)


def gated_norm(y: Tensor, gates: Tensor, params: DeltaParams) -> None:
    """RMSNorm of each head of `y`, times the activated gates, in place."""
    norm, heads = params.norm, len(params.A)
    block = math.gcd(heads, 16)
    _gated_norm_kernel[len(y), heads // block](
        y,
        gates,
        norm.weight,
        GATE_STRIDE=gates.stride(0),
        HEADS=heads,
        D_HEAD=len(norm.weight),
        BLOCK=block,
        EPS=norm.eps,
        GATE=params.gate,
        **pdl_options(y.device),
    )


@triton.jit
def _gated_norm_kernel(
    y: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,  # heads per program
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, head_dims = tl.program_id(0).to(tl.int64), tl.arange(0, D_HEAD)[None, :]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None] * D_HEAD + head_dims
    gain, at = tl.load(weight + head_dims), y + row * (HEADS * D_HEAD) + columns
    pdl_barrier(PDL)
    gate = tl.load(gates + row * GATE_STRIDE + columns).to(tl.float32)
    heads, gate = tl.load(at).to(tl.float32), tl.sigmoid(gate) * (gate if GATE == "silu" else 1.0)
    tl.store(at, heads * tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / D_HEAD + EPS) * gain * gate)
