"""How a tensor is described before its bytes come."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.protocol.commands import Spec
from kvrelay.protocol.errors import RequestError

_MAX_DIMENSIONS = 8
_MAX_BYTES = 2**40
_DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype) and name[0] != "q"}


def dtype_named(name: str) -> torch.dtype:
    """From "bfloat16" or "torch.bfloat16"."""
    if (dtype := _DTYPES.get(name.removeprefix("torch."))) is None:
        raise RequestError(f"{name[:80]!r} is not a dtype, such as bfloat16")
    return dtype


def spec_of(name: str, tensor: Tensor) -> Spec:
    return name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def size_of(name: str, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """A tensor's size in bytes. Refuses a shape that no weight can have."""
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > _MAX_BYTES:
        raise RequestError(f"{name[:200]!r} has a shape that no weight can have")
    return math.prod(shape) * dtype.itemsize
