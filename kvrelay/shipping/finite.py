"""Finds weights that are NaN or infinite, or that would overflow the type that they are kept in."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


def why_not_finite(tensors: Iterable[tuple[str, Tensor, torch.dtype]]) -> str | None:
    """Names the first tensor that is not finite in the type given with it. All must be on one device.

    Each tensor is read once, and the host waits for the device once for all of them.
    """
    checked, extremes = list[tuple[str, torch.dtype]](), list[Tensor]()
    for name, tensor, dtype in tensors:
        if tensor.numel():
            checked += [(name, dtype)] * 2
            extremes += torch.aminmax(tensor)  # both are NaN if any value is
    for (name, dtype), value in zip(checked, torch.stack(extremes).tolist() if extremes else [], strict=True):
        if not math.isfinite(value):
            return f"weight {name} has a value that is not finite: {value}"
        if abs(value) > torch.finfo(dtype).max:
            return f"weight {name} has the value {value:g}, which overflows {dtype}"
    return None
