"""The kernels for `layers/device_tokens.py`. Each is one launch, where torch takes up to a dozen.

None uses PDL, because later kernels read a step's tables before they wait.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.spec_decode.acceptance import accepted_counts
from kvrelay.scheduler.step import VERIFIED_BASE

_BLOCK = tl.constexpr(128)


def read_tokens(tokens: Tensor, device_tokens: Tensor, max_token: int) -> Tensor:
    out = torch.empty_like(tokens)
    _read_tokens_kernel[_grid(tokens)](tokens, device_tokens, out, len(tokens), max_token)
    return out


@triton.jit(do_not_specialize=["rows", "max_token"])
def _read_tokens_kernel(
    tokens: tl.tensor, device_tokens: tl.tensor, out: tl.tensor, rows: tl.tensor, max_token: tl.tensor
) -> None:
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    token = tl.load(tokens + row, row < rows, 0)
    token = tl.load(device_tokens + (-1 - token), token < 0, token)
    tl.store(out + row, tl.minimum(tl.maximum(token, 0), max_token), row < rows)


def keep_accepted(inputs: Tensor, rules: Tensor, device_tokens: Tensor, most: int) -> None:
    newest = device_tokens[VERIFIED_BASE:]
    _accept_kernel[_grid(rules)](inputs, device_tokens, rules, accepted_counts(newest), newest, len(rules), MOST=most)


@triton.jit(do_not_specialize=["rows"])
def _accept_kernel(
    inputs: tl.tensor,
    sampled: tl.tensor,
    rules: tl.tensor,
    accepted: tl.tensor,
    newest: tl.tensor,
    rows: tl.tensor,
    MOST: tl.constexpr,
) -> None:
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    count = tl.zeros([_BLOCK], tl.int32)
    for before in tl.static_range(MOST):
        draft = row + before + 1
        is_equal = tl.load(inputs + draft, draft < rows, 0) == tl.load(sampled + draft - 1, draft < rows, 0)
        has_passed = tl.load(rules + draft, draft < rows, 0) + is_equal.to(tl.int32) > 1
        count += (has_passed & (count == before)).to(tl.int32)
    tl.store(accepted + row, count, row < rows)
    tl.store(newest + row, tl.load(sampled + row + count, row < rows), row < rows)


def apply_patches(accepted: Tensor, buffer: Tensor, patches: Tensor) -> None:
    _patch_kernel[_grid(patches)](accepted, buffer, patches, *patches.shape)


@triton.jit(do_not_specialize=["rows", "columns"], do_not_specialize_on_alignment=["patches"])
def _patch_kernel(
    accepted: tl.tensor, buffer: tl.tensor, patches: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    patch, is_real = patches + row * columns, row < rows
    count = tl.load(accepted + tl.load(patch + 1, is_real, 0))
    tl.store(buffer + tl.load(patch, is_real, 0), tl.load(patch + 2 + count, is_real), is_real)


def _grid(rows: Tensor) -> tuple[int]:
    return (max(1, triton.cdiv(len(rows), _BLOCK.value)),)
