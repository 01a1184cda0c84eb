"""The kernels before and after the all-reduce of a QK norm over all heads. See `layers/wide_qk_norm.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.pdl import pdl_barrier
from kvrelay.engine.layers.norm import QKNorm


def mean_squares(qkv: Tensor, norm: QKNorm) -> Tensor:
    means = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    _mean_squares_kernel[(len(qkv),)](qkv, means, **_launch_options(qkv, norm))
    return means


def normalize(qkv: Tensor, norm: QKNorm, means: Tensor, ranks: int) -> None:
    options = _launch_options(qkv, norm)
    _normalize_kernel[(len(qkv),)](qkv, means, norm.query, norm.key, EPS=norm.eps, RANKS=ranks, **options)


def _launch_options(qkv: Tensor, norm: QKNorm) -> dict[str, Any]:
    """A program takes the queries and the keys of one row, which are WIDTH values."""
    options = row_launch_options(qkv[:, : len(norm.query) + len(norm.key)])
    return options | {"STRIDE": qkv.stride(0), "QUERIES": len(norm.query)}


@triton.jit
def _mean_squares_kernel(
    qkv: tl.tensor,
    means: tl.tensor,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    x = tl.load(qkv + row * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(means + 2 * row, tl.sum(tl.where(columns < QUERIES, x * x, 0.0)) / QUERIES)
    tl.store(means + 2 * row + 1, tl.sum(tl.where(columns < QUERIES, 0.0, x * x)) / (WIDTH - QUERIES))


@triton.jit
def _normalize_kernel(
    qkv: tl.tensor,
    means: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    EPS: tl.constexpr,
    RANKS: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_query, real = columns < QUERIES, columns < WIDTH
    gain = tl.load(query_weight + columns, is_query, 0.0)
    gain += tl.load(key_weight + columns - QUERIES, real & (columns >= QUERIES), 0.0)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    at = qkv + row * STRIDE + columns
    query_scale = tl.rsqrt(tl.load(means + 2 * row) / RANKS + EPS)
    key_scale = tl.rsqrt(tl.load(means + 2 * row + 1) / RANKS + EPS)
    tl.store(at, tl.load(at, real, 0.0).to(tl.float32) * tl.where(is_query, query_scale, key_scale) * gain, real)
