"""The experts of one expert-parallel rank: it is given all ranks' tokens, and computes the few that are for its slots.

How many those are is known only on the device, and can be all of them. So the buffers are sized for the worst case, but
the launches for the expected one, and their programs loop if there is more.
"""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.expert_parallel.dispatch import SumBuffer, Tokens
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.linear import quantize_like
from kvrelay.engine.kernels.moe_gemm import ExpertStack
from kvrelay.engine.kernels.moe_routing import ExpertQueues
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_options
from kvrelay.engine.layers.moe import ExpertOptions, ExpertWeights
from kvrelay.engine.quantization import Matrix

_QUEUED_ROWS = 64  # by one program


class TritonLocalExperts(ExpertStack):
    def __init__(
        self,
        whole: MoEConfig,
        local: MoEConfig,
        experts: Iterable[ExpertWeights],
        hidden: int,
        first_slot: int,
        options: ExpertOptions,
        device: torch.device,
    ) -> None:
        """`whole` is the shape of the model's layer, and `local` has as many experts as this rank has slots."""
        counts = torch.zeros(2, local.count, dtype=torch.int64, device=device)
        super().__init__(local, experts, hidden, counts, options)
        self._whole, self._first_slot = whole, first_slot

    def prepare(self, x: Matrix) -> Matrix:
        return quantize_like(self.pad(x), self._gate_up)

    def compute(self, tokens: Tokens, into: SumBuffer | None = None) -> Tensor:
        own = range(self._first_slot, self._first_slot + self._shape.count)
        outputs = self.run(tokens.x, queue_slots(tokens.slots, tokens.weights, own), self._whole)
        return sum_slots(outputs, tokens.slots, own, into)


def queue_slots(slots: Tensor, weights: Tensor, own: range) -> ExpertQueues:
    """The queues of the slots in `own`. `slots` and `weights` may be some columns of wider matrices."""
    rows, per_token = slots.shape
    queues = ExpertQueues(
        slots.new_zeros(len(own)), slots.new_empty(len(own), rows), weights.new_empty(rows, per_token)
    )
    _queue_slots_kernel[(triton.cdiv(rows, _QUEUED_ROWS),)](
        slots,
        weights,
        *queues,
        rows,
        own.start,
        slots.stride(0),
        weights.stride(0),
        COUNT=len(own),
        PER_TOKEN=per_token,
        LANES=triton.next_power_of_2(per_token),
        ROWS=_QUEUED_ROWS,
        **pdl_options(slots.device),
    )
    return queues


def sum_slots(outputs: Tensor, slots: Tensor, own: range, into: SumBuffer | None) -> Tensor:
    """Sums [per_token, rows, hidden] over the entries whose slots are in `own`. The others were never written."""
    if into and len(slots) <= len(into.rows):
        sums, is_zero = into.rows[: len(slots)], into.is_zero
    else:
        sums, is_zero = torch.empty_like(outputs[0]), None
    options = row_launch_options(sums) | {"num_warps": 4}
    _sum_slots_kernel[(len(sums),)](
        outputs, slots, sums, is_zero, own.start, slots.stride(0), COUNT=len(own), PER_TOKEN=len(outputs), **options
    )
    return sums


@triton.jit(do_not_specialize=["slots", "weights", "rows", "first", "slots_stride", "weights_stride"])
def _queue_slots_kernel(
    slots: tl.tensor,
    weights: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    topk_weights: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    slots_stride: tl.tensor,
    weights_stride: tl.tensor,
    COUNT: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, lane = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, LANES)[None, :]
    exists, entry = (row < rows) & (lane < PER_TOKEN), row * PER_TOKEN + lane
    pdl_barrier(PDL)
    slot = tl.load(slots + row * slots_stride + lane, exists, -1) - first
    tl.store(topk_weights + entry, tl.load(weights + row * weights_stride + lane, exists), exists)
    is_own = (slot >= 0) & (slot < COUNT)
    tl.store(entries + slot * rows + tl.atomic_add(lengths + slot, 1, is_own, sem="relaxed"), entry, is_own)


@triton.jit(do_not_specialize=["slots", "first", "slots_stride"])
def _sum_slots_kernel(
    outputs: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    is_zero: tl.tensor,
    first: tl.tensor,
    slots_stride: tl.tensor,
    COUNT: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The slots and `is_zero` may be read before the PDL barrier: `_queue_slots_kernel` waited for their writers."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    was_zero = False if is_zero is None else tl.load(is_zero + row, cache_modifier=".cg")
    is_own: tl.tuple = ()
    has_own = False
    for lane in tl.static_range(PER_TOKEN):
        slot = tl.load(slots + row * slots_stride + lane, cache_modifier=".cg") - first
        is_own += ((slot >= 0) & (slot < COUNT),)
        has_own |= is_own[lane]
    pdl_barrier(PDL, LAUNCH_FIRST=True)
    if was_zero & ~has_own:
        return

    total = tl.zeros([BLOCK], tl.float32)
    for lane in tl.static_range(PER_TOKEN):
        if is_own[lane]:
            total += tl.load(outputs + (lane * tl.num_programs(0) + row) * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(sums + row * WIDTH + columns, total, columns < WIDTH)
    if is_zero is not None:
        tl.debug_barrier()  # every warp has read the flag
        tl.store(is_zero + row, ~has_own)
