"""Programmatic dependent launch (PDL): on Hopper and later, a kernel can start while the previous one still runs.

A decode step is some 260 short kernels, and without PDL the GPU idles for a moment between every two.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay.engine.devices import HOPPER, compute_capability_major


@cache
def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `pdl_barrier`."""
    has_pdl = compute_capability_major(device) >= HOPPER
    return {"PDL": has_pdl, "launch_pdl": has_pdl}


@triton.jit
def pdl_barrier(PDL: tl.constexpr, LAUNCH_FIRST: tl.constexpr = False) -> None:
    """Waits for the previous kernel and launches the next. Call it before touching anything that earlier kernels may.

    A short kernel sets LAUNCH_FIRST, so that the GEMM after it can prefetch its weights in the meantime.
    """
    if LAUNCH_FIRST:
        pdl_launch_dependents(PDL)
        pdl_wait(PDL)
    else:
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Prefetches the 128 bytes at each address into L2, without waiting."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def prefetch_range(address: tl.tensor, size: tl.tensor) -> None:
    """Has one thread prefetch `size` bytes into L2. Both arguments are multiples of 16. It needs Hopper or later."""
    CODE: tl.constexpr = (
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    tl.inline_asm_elementwise(CODE, "=&r,l,r", [address, size], tl.int32, False, 1)


@triton.jit
def discard(addresses: tl.tensor) -> None:
    """Makes the 128 aligned bytes at each address undefined, so that L2 need not write them back to memory."""
    tl.inline_asm_elementwise("discard.global.L2 [$1], 128; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
