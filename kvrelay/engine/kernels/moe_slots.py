"""The experts of one expert-parallel rank: it is given all ranks' tokens, and computes the few that are for its slots.

How many those are is known only on the device, and can be all of them. So the buffers are sized for the worst case, but
the launches for the expected one, and their programs loop if there is more.

Most rows have no expert on this rank, and nearly all others have one. So the down GEMM writes a row's first output
straight to the result, only the few rows with more are summed, and rows that still hold zeros are not written again.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.checkpoint.config import MoEConfig
from kvrelay.engine.expert_parallel.dispatch import Tokens
from kvrelay.engine.kernels.elementwise import row_launch_options
from kvrelay.engine.kernels.linear import quantize_like
from kvrelay.engine.kernels.moe_gemm import ExpertStack
from kvrelay.engine.kernels.moe_routing import ExpertQueues
from kvrelay.engine.kernels.pdl import pdl_barrier, pdl_launch_dependents, pdl_options, pdl_wait
from kvrelay.engine.layers.moe import ExpertOptions, ExpertWeights
from kvrelay.engine.quantization import Matrix

_QUEUED_ROWS, _SUMMED_ROWS = 64, 8  # by one program


class SlotBuffers(NamedTuple):
    """The memory that all layers of a rank use in turn."""

    outputs: Tensor  # [per_token * most rows, hidden]; the first `most rows` only ever hold results
    is_zero: Tensor  # [most rows], bool
    lengths: Tensor  # [slots] of the queues: zeros between layers, as a step that fails within one ends the rank

    @classmethod
    def allocate(cls, local: MoEConfig, per_token: int, rows: int, like: Tensor) -> "SlotBuffers":
        """For up to this many rows like those of `like`."""
        flags, lengths = like.new_zeros(rows, dtype=torch.bool), like.new_zeros(local.count, dtype=torch.int32)
        return cls(like.new_empty(per_token * rows, like.shape[1]), flags, lengths)

    def for_rows(self, rows: int) -> "SlotBuffers":
        """Views for a step, with `outputs` as [per_token, rows, hidden]. Its first part is the last of the results."""
        per_token, start = len(self.outputs) // len(self.is_zero), len(self.is_zero) - rows
        outputs = self.outputs[start : start + per_token * rows].view(per_token, rows, -1)
        return SlotBuffers(outputs, self.is_zero[start:], self.lengths)


class TritonLocalExperts(ExpertStack):
    def __init__(
        self,
        whole: MoEConfig,
        local: MoEConfig,
        experts: Iterable[ExpertWeights],
        first_slot: int,
        options: ExpertOptions,
        buffers: SlotBuffers,
    ) -> None:
        """`whole` is the shape of the model's layer, and `local` has as many experts as this rank has slots."""
        counts = buffers.lengths.new_zeros(2, local.count, dtype=torch.int64)
        super().__init__(local, experts, buffers.outputs.shape[1], counts, options)
        self._whole, self._first_slot, self._buffers = whole, first_slot, buffers

    def prepare(self, x: Matrix) -> Matrix:
        return quantize_like(self.pad(x), self._gate_up)

    def compute(self, tokens: Tokens) -> Tensor:
        buffers = self._buffers.for_rows(len(tokens.slots))
        queues, terms = queue_slots(tokens.slots, tokens.weights, self._first_slot, buffers.lengths)
        self.run(tokens.x, queues, self._whole, buffers.outputs)
        return sum_slots(buffers, terms)


def queue_slots(slots: Tensor, weights: Tensor, first: int, lengths: Tensor) -> tuple[ExpertQueues, Tensor]:
    """The queues of the slots from `first` on, and in how many of them each row is. `lengths` must be zeros.

    A row's entries are numbered from 0. `slots` and `weights` may be some columns of wider matrices.
    """
    rows, per_token = slots.shape
    queues = ExpertQueues(lengths, slots.new_empty(len(lengths), rows), weights.new_empty(rows, per_token))
    terms = slots.new_empty(rows)
    _queue_slots_kernel[(triton.cdiv(rows, _QUEUED_ROWS),)](
        slots,
        weights,
        *queues,
        terms,
        rows,
        first,
        slots.stride(0),
        weights.stride(0),
        COUNT=len(lengths),
        PER_TOKEN=per_token,
        LANES=triton.next_power_of_2(per_token),
        ROWS=_QUEUED_ROWS,
        **pdl_options(slots.device),
    )
    return queues, terms


def sum_slots(buffers: SlotBuffers, terms: Tensor) -> Tensor:
    """Sums each row's first `terms` outputs in place, and empties the queues."""
    sums, rows = buffers.outputs[0], len(terms)
    _sum_slots_kernel[(triton.cdiv(rows, _SUMMED_ROWS),)](
        *buffers,
        terms,
        rows,
        COUNT=len(buffers.lengths),
        LANES=triton.next_power_of_2(len(buffers.lengths)),
        ROWS=_SUMMED_ROWS,
        **row_launch_options(sums) | {"num_warps": 4},
    )
    return sums


@triton.jit(do_not_specialize=["slots", "weights", "rows", "first", "slots_stride", "weights_stride"])
def _queue_slots_kernel(
    slots: tl.tensor,
    weights: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    topk_weights: tl.tensor,
    terms: tl.tensor,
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
    exists = (row < rows) & (lane < PER_TOKEN)
    pdl_barrier(PDL)
    slot = tl.load(slots + row * slots_stride + lane, exists, -1) - first
    weight = tl.load(weights + row * weights_stride + lane, exists)
    is_own = (slot >= 0) & (slot < COUNT)
    entry = row * PER_TOKEN + tl.cumsum(is_own.to(tl.int32), 1) - 1
    tl.store(entries + slot * rows + tl.atomic_add(lengths + slot, 1, is_own, sem="relaxed"), entry, is_own)
    tl.store(topk_weights + entry, weight, is_own)
    tl.store(terms + row, tl.sum(is_own.to(tl.int32), 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["is_zero", "rows"])
def _sum_slots_kernel(
    outputs: tl.tensor,
    is_zero: tl.tensor,
    lengths: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Only a sum waits for the down GEMM, which touches no row without terms. The rest is done while that runs.

    `terms` and `is_zero` may be read at once, as the kernel after `_queue_slots_kernel` waited for their writers.
    """
    own, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    pdl_launch_dependents(PDL)
    counts = tl.load(terms + own, own < rows, 1, cache_modifier=".cg")
    was_zero = tl.load(is_zero + own, own < rows, False, cache_modifier=".cg")
    counts_to_write = tl.where((counts == 0) & was_zero, 1, counts)
    for row in range(tl.program_id(0) * ROWS, (tl.program_id(0) + 1) * ROWS):
        count = tl.sum(tl.where(own == row, counts_to_write, 0))
        if count != 1:
            if count > 1:
                pdl_wait(PDL)
            total = tl.zeros([BLOCK], tl.float32)
            for term in range(count):
                total += tl.load(outputs + (term * rows + row).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
            tl.store(outputs + tl.cast(row, tl.int64) * WIDTH + columns, total, columns < WIDTH)
    tl.debug_barrier()  # every warp has read the flags
    tl.store(is_zero + own, counts == 0, own < rows)
    if tl.program_id(0) == 0:
        pdl_wait(PDL)  # so this kernel ends after the GEMM even if it has no sum, and the next can rely on both
        tl.store(lengths + tl.arange(0, LANES), 0, tl.arange(0, LANES) < COUNT)
