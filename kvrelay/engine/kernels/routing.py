"""Sends each token to its experts: one kernel for the router's logits, and one that chooses and fills the queues."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.experts import Experts, Groups
from kvrelay.engine.kernels.overlap import await_inputs, early_launch
from kvrelay.engine.layers.mixture import Router

_FEW_ROWS = 256  # up to these, the router's product is cut along its inputs, or few multiprocessors would have work
_BARRED = tl.constexpr(-(2**31))


class Queues(NamedTuple):
    """A token has a slot for each of its experts, and an entry is `row * slots + slot`.

    The order within a queue is left to chance. No result depends on it, as a product treats all its rows alike.
    """

    lengths: Tensor  # [experts], the shared ones too
    entries: Tensor  # [experts, rows]
    shares: Tensor  # [rows, slots]


def route(shape: Experts, x: Tensor, router: Router, real_rows: Tensor) -> Queues:
    (rows, hidden), experts, slots = x.shape, shape.count + shape.shared, shape.per_token + shape.shared
    lengths, entries = x.new_empty(experts, dtype=torch.int32), x.new_empty(experts, rows, dtype=torch.int32)
    queues = Queues(lengths, entries, x.new_empty(rows, slots, dtype=torch.float32))
    few, lanes = rows <= _FEW_ROWS, triton.next_power_of_2(shape.count)
    tile_rows, tile, block = (16, 32, 512 // x.itemsize) if few else (64, min(128, max(16, lanes)), 128 // x.itemsize)
    block = math.gcd(block, hidden)
    parts = math.gcd(8, hidden // block) if few else 1
    logits = x.new_empty(parts, rows, shape.count, dtype=torch.float32)
    _logits[(triton.cdiv(rows, tile_rows), triton.cdiv(shape.count, tile), parts)](
        *(x, router.weight, logits, lengths, real_rows, rows, shape.count, experts, triton.next_power_of_2(experts)),
        *(hidden, hidden // parts, tile_rows, tile, block),
        **early_launch(x.device),
    )
    groups = shape.groups or Groups(1, 1, 1)
    _choose[(rows,)](
        *(logits, router.bias, *queues, real_rows, parts, shape.count, lanes, shape.per_token, slots),
        *(groups.count, triton.next_power_of_2(groups.count), groups.per_token, groups.judged_by),
        *(shape.scoring == "softmax", shape.normalized, shape.scale),
        num_warps=1,
        **early_launch(x.device),
    )
    return queues


@triton.jit(do_not_specialize=["rows"])
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    lengths: tl.tensor,
    real_rows: tl.tensor,
    rows: tl.tensor,
    ROUTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    HIDDEN: tl.constexpr,
    PART: tl.constexpr,  # of the inputs
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It also empties the routed experts' queues. The shared ones' will have every token."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert, real = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :], tl.load(real_rows)
    inputs = tl.program_id(2) * PART + tl.arange(0, BLOCK)
    x += row.to(tl.int64) * HIDDEN + inputs[None, :]
    weight += tl.minimum(expert, ROUTED - 1) * HIDDEN + inputs[:, None]
    block = tl.load(weight)
    await_inputs(EARLY)

    total = tl.dot(tl.load(x, row < real, 0.0), block, input_precision="ieee")
    for start in range(BLOCK, PART, BLOCK):
        total = tl.dot(tl.load(x + start, row < real, 0.0), tl.load(weight + start), total, input_precision="ieee")
    tl.store(logits + (tl.program_id(2) * rows + row) * ROUTED + expert, total, (row < real) & (expert < ROUTED))
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        lane = tl.arange(0, LANES)
        tl.store(lengths + lane, tl.where(lane < ROUTED, 0, real), lane < EXPERTS)


@triton.jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    shares: tl.tensor,
    real_rows: tl.tensor,
    PARTS: tl.constexpr,
    ROUTED: tl.constexpr,
    LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    JUDGED_BY: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, rows, expert, real = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES), tl.load(real_rows)
    exists = expert < ROUTED
    offsets = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    await_inputs(EARLY, BRIEF=True)
    if row >= real:
        return

    total = tl.zeros([LANES], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(logits + (part * rows + row) * ROUTED + expert, exists, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(total - tl.max(total))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(total)
    merits, allowed = scores + offsets, exists
    if GROUPS > GROUPS_PER_TOKEN:
        allowed = _in_best_groups(merits, ROUTED // GROUPS, GROUPS, GROUP_LANES, GROUPS_PER_TOKEN, JUDGED_BY)
    slot = _ranks(merits, allowed, PER_TOKEN)
    chosen = slot < PER_TOKEN
    place = tl.atomic_add(lengths + expert, 1, chosen, sem="relaxed")
    if NORMALIZED:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(shares + row * SLOTS + slot, scores * SCALE, chosen)
    tl.store(entries + expert * rows + place, row * SLOTS + slot, chosen)
    for shared in tl.static_range(PER_TOKEN, SLOTS):
        tl.store(shares + row * SLOTS + shared, 1.0)
        tl.store(entries + (ROUTED + shared - PER_TOKEN) * rows + row, row * SLOTS + shared)


@triton.jit
def _in_best_groups(
    merits: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    BEST: tl.constexpr,
    JUDGED_BY: tl.constexpr,
) -> tl.tensor:
    expert, group = tl.arange(0, merits.shape[0])[None, :], tl.arange(0, LANES)
    belongs = expert // SIZE == group[:, None]
    members = tl.where(belongs, merits[None, :], -float("inf"))
    worth, first = tl.max(members, 1, return_indices=True)
    if JUDGED_BY == 2:
        worth += tl.max(tl.where(expert == first[:, None], -float("inf"), members), 1)
    is_best = _ranks(worth, group < GROUPS, BEST) < BEST
    return tl.max((belongs & is_best[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _ranks(values: tl.tensor, allowed: tl.tensor, BEST: tl.constexpr) -> tl.tensor:
    """From 0 for the largest allowed value, and BEST for all beyond. Each rank is given once, even among NaNs."""
    LANES: tl.constexpr = values.shape[0]
    bits, lane = values.to(tl.int32, bitcast=True), tl.arange(0, LANES)
    # Integers in the same order, of which a warp finds the largest in one instruction.
    keys = tl.where(allowed, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _BARRED + 1), _BARRED)
    ranks = tl.full([LANES], BEST, tl.int32)
    for rank in tl.static_range(BEST):
        is_next = lane == tl.min(tl.where(keys == tl.max(keys), lane, LANES))
        keys, ranks = tl.where(is_next, _BARRED, keys), tl.where(is_next, rank, ranks)
    return ranks
