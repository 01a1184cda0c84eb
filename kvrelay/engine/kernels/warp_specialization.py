"""What the warp-specialized Gluon kernels for Hopper share. Each has two consumer warpgroups."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(barriers.index(number), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_ring_barriers(STAGES: gl.constexpr) -> gl.tuple:
    """For each stage of a ring buffer: a barrier that its producer signals, and one that both consumers signal."""
    return allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """The following stage of a ring buffer, and the phase of its barriers, which flips with each round."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> Any:
    """The layout of a warpgroup's accumulator, for operands of this many bits."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.jit
def split_columns(accumulator: gl.tensor) -> gl.tuple:
    """The column numbers, [1, columns], as the sum of a part that all threads share and a thread's own (bits 1 and 2).

    A mask that compares only the first part with a bound needs no registers for it, as it is known at compile time.
    """
    columns = gl.arange(0, accumulator.shape[1], gl.SliceLayout(0, accumulator.type.layout))[None, :]
    return columns & ~6, columns & 6
