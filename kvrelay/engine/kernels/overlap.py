"""Lets a kernel be launched while the one before it still runs, which Hopper and later can do.

A decode step is some 260 short kernels, and without this the card idles for a moment between every two.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvrelay.engine.devices import HOPPER, generation


@cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `await_inputs`."""
    able = generation(device) >= HOPPER
    return {"EARLY": able, "launch_pdl": able}


@triton.jit
def await_inputs(EARLY: tl.constexpr, BRIEF: tl.constexpr = False) -> None:
    """Comes before the first access to anything that an earlier kernel of the step may touch.

    A brief kernel lets the next one in even before that, so that a product can fetch its weights in the meantime.
    """
    if BRIEF:
        admit_next(EARLY)
        await_previous(EARLY)
    else:
        await_previous(EARLY)
        admit_next(EARLY)


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def admit_next(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Asks for the 128 bytes at each address to be brought into L2, and does not wait."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
