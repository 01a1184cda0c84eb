"""Describes and checks the tensors of a weight update: their data types, their shapes, and that they are finite."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvrelay.protocol.commands import TensorSpec
from kvrelay.protocol.errors import RequestError

_MAX_DIMENSIONS = 8
_MAX_BYTES = 2**40
_DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype) and name[0] != "q"}


def parse_dtype(name: str) -> torch.dtype:
    """Parses a dtype's name, such as "bfloat16" or "torch.bfloat16"."""
    if (dtype := _DTYPES.get(name.removeprefix("torch."))) is None:
        raise RequestError(f"{name[:80]!r} is not a dtype, such as bfloat16")
    return dtype


def tensor_spec(name: str, tensor: Tensor) -> TensorSpec:
    return name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def tensor_bytes(name: str, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """A tensor's size in bytes. Refuses a shape that no weight can have."""
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > _MAX_BYTES:
        raise RequestError(f"{name[:200]!r} has a shape that no weight can have")
    return math.prod(shape) * dtype.itemsize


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
