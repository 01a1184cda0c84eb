"""MoE routing: one kernel computes the router logits, and one selects the top-k experts and fills their queues."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import ExpertGroups, MoEConfig
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.kernels.recurrent import softplus
from kvrelay.engine.layers.moe import MoEGate

_FEW_ROWS = 256  # up to this many rows, the router GEMM is split-K, or few SMs would have work
_EXCLUDED = tl.constexpr(-(2**31))


class ExpertQueues(NamedTuple):
    """The rows routed to each expert. A token has a slot for each of its experts, and an entry is `row * slots + slot`.

    The order within a queue is not deterministic. No result depends on it, as a GEMM treats all its rows alike.
    """

    lengths: Tensor  # [experts], including the shared experts
    entries: Tensor  # [experts, rows]
    topk_weights: Tensor  # [rows, slots]


def route_tokens(
    shape: MoEConfig, x: Tensor, router: MoEGate, real_rows: Tensor, given_ids: Tensor | None = None
) -> ExpertQueues:
    rows, experts, slots = len(x), shape.count + shape.shared_experts, shape.per_token + shape.shared_experts
    lengths, entries = x.new_empty(experts, dtype=torch.int32), x.new_empty(experts, rows, dtype=torch.int32)
    queues = ExpertQueues(lengths, entries, x.new_empty(rows, slots, dtype=torch.float32))
    _route(shape, x, router, real_rows, given_ids, queues)
    return queues


def route_to_slots(
    shape: MoEConfig,
    x: Tensor,
    router: MoEGate,
    real_rows: Tensor,
    given_ids: Tensor | None,
    routes: Tensor,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """For expert parallelism: each row's slots, by `routes`, and their weights. It adds the load to `counts`."""
    slots, weights = (x.new_empty(len(x), shape.per_token, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _route(
        shape,
        x,
        router,
        real_rows,
        given_ids,
        ExpertQueues(slots.new_empty(shape.count), slots, weights),
        routes,
        counts,
    )
    return slots, weights


def _route(
    shape: MoEConfig,
    x: Tensor,
    router: MoEGate,
    real_rows: Tensor,
    given_ids: Tensor | None,
    queues: ExpertQueues,
    routes: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    """Fills the queues. With `routes`, their entries get each row's slots instead."""
    (rows, hidden), experts, slots = x.shape, len(queues.lengths), queues.topk_weights.shape[1]
    lanes = triton.next_power_of_2(shape.count)
    tile_rows, tile, block, splits = _router_tiling(rows, lanes, hidden, x.itemsize)
    outputs = len(router.weight)
    logits = x.new_empty(splits, rows, outputs, dtype=torch.float32)
    _router_logits_kernel[(triton.cdiv(rows, tile_rows), triton.cdiv(outputs, tile), splits)](
        x,
        router.weight,
        logits,
        queues.lengths,
        real_rows,
        rows,
        OUTPUTS=outputs,
        ROUTED=shape.count,
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        HIDDEN=hidden,
        SPLIT_SIZE=hidden // splits,
        ROWS=tile_rows,
        TILE=tile,
        BLOCK=block,
        **pdl_options(x.device),
    )
    groups = shape.groups or ExpertGroups(1, 1, 1)
    _select_experts_kernel[(rows,)](
        logits,
        router.bias,
        router.logit_bias,
        router.expert_scales,
        given_ids,
        queues.lengths,
        queues.entries,
        queues.topk_weights,
        real_rows,
        routes,
        counts,
        ROUTE_COLUMNS=0 if routes is None else routes.shape[1],
        SPLITS=splits,
        OUTPUTS=outputs,
        ROUTED=shape.count,
        LANES=lanes,
        TOP_K=shape.per_token,
        SLOTS=slots,
        GROUPS=groups.count,
        GROUP_LANES=triton.next_power_of_2(groups.count),
        GROUPS_PER_TOKEN=groups.per_token,
        GROUP_SCORE_TOP=groups.judged_by,
        SCORING=shape.scoring,
        NORMALIZED=shape.normalized,
        SCALE=shape.scale,
        num_warps=1,
        maxnreg=168,  # or ptxas saves registers by loading the splits one after another
        **pdl_options(x.device),
    )


def queue_tokens(experts: int, topk_ids: Tensor, topk_weights: Tensor, real_rows: Tensor) -> ExpertQueues:
    """The queues for experts that the model's own router has chosen."""
    rows, slots = topk_ids.shape
    lengths, entries = real_rows.new_empty(experts), real_rows.new_empty(experts, rows)
    _queue_kernel[(experts,)](topk_ids.contiguous(), lengths, entries, real_rows, rows, SLOTS=slots, BLOCK=1024)
    return ExpertQueues(lengths, entries, topk_weights.float().contiguous())


@triton.jit(do_not_specialize=["rows"])
def _queue_kernel(
    topk_ids: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    real_rows: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program collects the entries of one expert. A router that repeats an expert cannot overrun its queue."""
    expert, count, length = tl.program_id(0), tl.load(real_rows) * SLOTS, 0
    for start in range(0, count, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        chosen = tl.load(topk_ids + entry, entry < count, -1) == expert
        position = length + tl.cumsum(chosen.to(tl.int32)) - 1
        tl.store(entries + expert * rows + position, entry, chosen & (position < rows))
        length += tl.sum(chosen.to(tl.int32))
    tl.store(lengths + expert, tl.minimum(length, rows))


def _router_tiling(rows: int, lanes: int, hidden: int, value_bytes: int) -> tuple[int, int, int, int]:
    """The rows, experts and inputs of a tile of the router GEMM, and the number of equal splits of its inputs."""
    if rows > _FEW_ROWS:
        return 64, min(128, max(16, lanes)), math.gcd(128 // value_bytes, hidden), 1
    is_large = rows > 32 and hidden > 4096  # then it pays to read the weight fewer times, and in more splits
    block = math.gcd((256 if is_large else 512) // value_bytes, hidden)
    blocks = hidden // block
    splits = max(n for n in range(1, 16) if blocks % n == 0) if is_large or blocks % 2 else math.gcd(8, blocks)
    return 64 if is_large else 16, 32, block, splits


@triton.jit(do_not_specialize=["rows"])
def _router_logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    lengths: tl.tensor,
    real_rows: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,  # inputs per split
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also resets the queue lengths: to 0 for routed experts, and to all real rows for shared experts."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert, real = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :], tl.load(real_rows)
    inputs = tl.program_id(2) * SPLIT_SIZE + tl.arange(0, BLOCK)
    x += row.to(tl.int64) * HIDDEN + inputs[None, :]
    weight += expert * HIDDEN + inputs[:, None]
    block = tl.load(weight, expert < OUTPUTS, 0.0)
    pdl_barrier(PDL)

    total = tl.dot(tl.load(x, row < real, 0.0), block, input_precision="ieee")
    for start in range(BLOCK, SPLIT_SIZE, BLOCK):
        x_block, weights = tl.load(x + start, row < real, 0.0), tl.load(weight + start, expert < OUTPUTS, 0.0)
        total = tl.dot(x_block, weights, total, input_precision="ieee")
    tl.store(logits + (tl.program_id(2) * rows + row) * OUTPUTS + expert, total, (row < real) & (expert < OUTPUTS))
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        lane = tl.arange(0, LANES)
        tl.store(lengths + lane, tl.where(lane < ROUTED, 0, real), lane < EXPERTS)


@triton.jit
def _select_experts_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    given_ids: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    topk_weights: tl.tensor,
    real_rows: tl.tensor,
    routes: tl.tensor,
    counts: tl.tensor,
    ROUTE_COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of the router: one more than ROUTED if the shared experts have a gate
    ROUTED: tl.constexpr,
    LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    GROUP_SCORE_TOP: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, rows, expert, real = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES), tl.load(real_rows)
    exists = expert < ROUTED
    offsets = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    total = tl.zeros([LANES], tl.float32)
    if logit_bias is not None:
        total += tl.load(logit_bias + expert, exists, 0.0)
    if expert_scales is not None:
        factors = tl.load(expert_scales + expert, exists, 0.0).to(tl.float32)
    if routes is not None:
        copies = tl.load(routes + expert * ROUTE_COLUMNS + row % ROUTE_COLUMNS, exists)
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if row >= real:
        if routes is not None:
            tl.store(entries + row * SLOTS + expert, -1, expert < SLOTS)
        return

    shared_logit = 0.0
    for split in tl.static_range(SPLITS):
        total += tl.load(logits + (split * rows + row) * OUTPUTS + expert, exists, -float("inf"))
        if OUTPUTS > ROUTED:
            shared_logit += tl.load(logits + (split * rows + row) * OUTPUTS + ROUTED)
    if SCORING == "softmax":
        scores = tl.exp(total - tl.max(total))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(total)
    else:
        scores = tl.sqrt(softplus(total))
    biased_scores, allowed = scores + offsets, exists
    if given_ids is not None:  # as in `select_experts`
        biased_scores = tl.zeros([LANES], tl.float32)
        for given in tl.static_range(TOP_K):
            biased_scores += tl.where(expert == tl.load(given_ids + row * TOP_K + given), 1.0, 0.0)
        scores *= biased_scores
    if GROUPS > GROUPS_PER_TOKEN:
        allowed = _in_best_groups(
            biased_scores, ROUTED // GROUPS, GROUPS, GROUP_LANES, GROUPS_PER_TOKEN, GROUP_SCORE_TOP
        )
    ids = _top_k(biased_scores, allowed, TOP_K)
    slot = tl.arange(0, ids.shape[0])
    entry, is_slot = row * SLOTS + slot, slot < TOP_K
    position = tl.atomic_add(lengths + ids, 1, is_slot, sem="relaxed")
    weights = tl.gather(scores, ids, 0)
    if NORMALIZED:
        weights /= tl.sum(tl.where(is_slot, weights, 0.0)) + 1e-20
    weights *= SCALE if expert_scales is None else SCALE * tl.gather(factors, ids, 0)
    tl.store(topk_weights + entry, weights, is_slot)
    if routes is None:
        tl.store(entries + ids * rows + position, entry, is_slot)
    else:
        tl.store(entries + entry, tl.gather(copies, ids, 0), is_slot)
        tl.atomic_add(counts + ids, 1, is_slot, sem="relaxed")
        tl.atomic_add(counts + ROUTED + ids, 1, is_slot & (position == 0), sem="relaxed")
    for shared in tl.static_range(TOP_K, SLOTS):
        tl.store(topk_weights + row * SLOTS + shared, tl.sigmoid(shared_logit) if OUTPUTS > ROUTED else 1.0)
        tl.store(entries + (ROUTED + shared - TOP_K) * rows + row, row * SLOTS + shared)


@triton.jit
def _in_best_groups(
    biased_scores: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    BEST: tl.constexpr,
    GROUP_SCORE_TOP: tl.constexpr,
) -> tl.tensor:
    """Group-limited routing: whether each expert is in one of the BEST groups with the highest scores."""
    IS_WHOLE: tl.constexpr = biased_scores.shape[0] == SIZE * GROUPS  # then both are powers of two
    group = tl.arange(0, LANES)
    if IS_WHOLE:
        members = tl.reshape(biased_scores, [GROUPS, SIZE])
    else:
        belongs = tl.arange(0, biased_scores.shape[0])[None, :] // SIZE == group[:, None]
        members = tl.where(belongs, biased_scores[None, :], -float("inf"))
    group_scores = tl.max(members, 1)
    if GROUP_SCORE_TOP == 2:
        is_top = members == group_scores[:, None]
        runners_up = tl.max(tl.where(is_top, -float("inf"), members), 1)
        group_scores += tl.where(tl.sum(is_top.to(tl.int32), 1) > 1, group_scores, runners_up)
    keys = _sort_keys(group_scores, group < GROUPS)
    is_ahead = tl.where(group[None, :] < group[:, None], keys[None, :] >= keys[:, None], keys[None, :] > keys[:, None])
    is_best = tl.sum(is_ahead.to(tl.int32), 1, keep_dims=True) < BEST
    if IS_WHOLE:
        allowed = tl.reshape(tl.broadcast_to(is_best, members.shape), biased_scores.shape)
    else:
        allowed = tl.max((belongs & is_best).to(tl.int32), 0) > 0
    return allowed


@triton.jit
def _top_k(values: tl.tensor, allowed: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The indices of the K largest allowed values, padded with zeros to a power of two. None repeats, even for NaNs."""
    LANES: tl.constexpr = values.shape[0]
    keys, lane, ranks = _sort_keys(values, allowed), tl.arange(0, LANES), tl.arange(0, triton.next_power_of_2(K))
    indices = tl.zeros_like(ranks)
    for rank in tl.static_range(K):
        best = tl.min(tl.where(keys == tl.max(keys), lane, LANES))
        keys, indices = tl.where(lane == best, _EXCLUDED, keys), tl.where(ranks == rank, best, indices)
    return indices


@triton.jit
def _sort_keys(values: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, of which a warp finds the largest in one instruction."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(allowed, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _EXCLUDED + 1), _EXCLUDED)
