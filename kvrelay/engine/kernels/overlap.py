"""Lets a kernel be launched while the one before it still runs, which Hopper and later can do.

A decode step is some 260 short kernels, and without this the card idles for a moment between every two.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `await_inputs`."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY": able, "launch_pdl": able}


@triton.jit
def await_inputs(EARLY: tl.constexpr, BRIEF: tl.constexpr = False) -> None:
    """Comes before the first access to anything that an earlier kernel of the step may touch.

    A brief kernel lets the next one in even before that, so that a product can fetch its weights in the meantime.
    """
    if EARLY and BRIEF:
        gdc_launch_dependents()
        gdc_wait()
    elif EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Asks for the 128 bytes at each address to be brought into L2, and does not wait."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
