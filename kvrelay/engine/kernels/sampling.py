"""The sampling kernel: temperature, top-k, top-p and min-p with no sort, by a search for each row's threshold."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import SAMPLING_COLUMNS
from kvrelay.scheduler.step import NO_TOKEN

# How many of a float32's leading bits a logit of each type can set.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_LOG2_E = tl.constexpr(math.log2(math.e))


def sample(logits: Tensor, sampling: Tensor, saved_logits: Tensor) -> Tensor:
    """See `sampling.reference.sample`."""
    rows, vocab = logits.shape
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    block = min(8192, triton.next_power_of_2(vocab))
    bits = _SIGNIFICANT_BITS[logits.dtype]
    _sample_kernel[(rows,)](
        logits,
        sampling,
        saved_logits,
        tokens,
        COLUMNS=SAMPLING_COLUMNS,
        BITS=bits,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=16,
    )
    return tokens


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    sampling: tl.tensor,
    saved_logits: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    entry = sampling + row * COLUMNS
    temperature, top_p = tl.load(entry).to(tl.float32, bitcast=True), tl.load(entry + 1).to(tl.float32, bitcast=True)
    log_min_p, top_k, saved_row = (
        tl.load(entry + 2).to(tl.float32, bitcast=True),
        tl.load(entry + 3),
        tl.load(entry + 6),
    )
    key_low, key_high = tl.load(entry + 4).to(tl.uint32, bitcast=True), tl.load(entry + 5).to(tl.uint32, bitcast=True)
    if saved_row > 0:
        is_finite = _save_logits(logits, saved_logits + (saved_row - 1).to(tl.int64) * VOCAB, VOCAB, BLOCK)
        tl.store(tokens + row, tl.where(is_finite, 0, _NO_TOKEN))
        return

    threshold = tl.full([], -float("inf"), tl.float32)
    max_logit, token = _argmax(logits, threshold, 0.0, 1.0, key_low, key_high, False, VOCAB, BLOCK)
    if tl.abs(max_logit) == float("inf"):
        tl.store(tokens + row, _NO_TOKEN)
        return

    if temperature > 0:
        scale = 1 / temperature
        if (top_k > 0) & (top_k < VOCAB):
            threshold = _search_threshold(logits, top_k.to(tl.float32), max_logit, scale, False, BITS, VOCAB, BLOCK)
        if top_p < 1:
            # The likeliest token has a mass of 1, so any goal up to that keeps just it.
            goal = tl.maximum(top_p * _mass_above(logits, threshold, max_logit, scale, True, VOCAB, BLOCK), 0.5)
            threshold = _search_threshold(logits, goal, max_logit, scale, True, BITS, VOCAB, BLOCK)
        threshold = tl.maximum(threshold, max_logit + temperature * log_min_p)
        _, token = _argmax(logits, threshold, max_logit, scale, key_low, key_high, True, VOCAB, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _save_logits(logits: tl.tensor, destination: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Copies the logits for deferred sampling. Returns whether the highest logit of the copy is finite."""
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        tokens = start + tl.arange(0, BLOCK)
        copied = tl.load(logits + tokens, tokens < VOCAB, -float("inf")).to(tl.float32).to(destination.dtype.element_ty)
        tl.store(destination + tokens, copied, tokens < VOCAB)
        best = tl.maximum(best, _nan_as_inf(copied.to(tl.float32)))
    return tl.abs(tl.max(best)) < float("inf")


@triton.jit
def _nan_as_inf(scores: tl.tensor) -> tl.tensor:
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def _argmax(
    logits: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
    NOISY: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The best score, with Gumbel noise if NOISY, and the lowest token that has it. A NaN counts as infinity."""
    best, best_tokens = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=1 if NOISY else 8):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)
        if NOISY:
            bits = _mix(_mix(tokens.to(tl.uint32) ^ key_low) + key_high)
            uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
            scores = tl.where(
                scores >= threshold, (scores - max_logit) * scale - tl.log(-tl.log(uniform)), -float("inf")
            )
        else:
            scores = _nan_as_inf(scores)
        best_tokens = tl.where(scores > best, tokens, best_tokens)
        best = tl.where(scores > best, scores, best)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_tokens, VOCAB))


@triton.jit
def _search_threshold(
    logits: tl.tensor,
    goal: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    WEIGHTED: tl.constexpr,
    BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold at which `_mass_above` still reaches `goal`, by binary search over the bits of a float."""
    rank, bit = tl.full([], 0, tl.int64), tl.full([], 1 << 31, tl.int64)
    threshold = tl.full([], -float("inf"), tl.float32)
    for _ in range(BITS):
        tried = rank | bit
        candidate = tl.where(tried >> 31 == 1, tried - (1 << 31), ~tried).to(tl.int32).to(tl.float32, bitcast=True)
        reached = _mass_above(logits, candidate, max_logit, scale, WEIGHTED, VOCAB, BLOCK) >= goal
        rank, threshold = tl.where(reached, tried, rank), tl.where(reached, candidate, threshold)
        bit >>= 1
    return threshold


@triton.jit
def _mass_above(
    logits: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The count of the logits at or above `threshold`, or their unnormalized probability if WEIGHTED."""
    total = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):  # or each load would wait for the one before
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)
        total += tl.where(
            scores >= threshold, tl.exp2((scores - max_logit) * (scale * _LOG2_E)) if WEIGHTED else 1.0, 0.0
        )
    return tl.sum(total)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
