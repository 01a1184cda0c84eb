"""A trainer's tensors, as buckets that can be sent."""

from collections.abc import Iterable, Mapping

import torch
from safetensors.torch import save
from torch import Tensor
from torch.distributed.tensor import DTensor

from kvrelay.client.connection import ControlError
from kvrelay.shipping.finite import why_not_finite

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Bucket = list[tuple[str, Tensor]]

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}  # of torch.compile, and of activation checkpointing


def checked(named_tensors: NamedTensors) -> Bucket:
    """The tensors, detached and under their names in `transformers`. Nothing is copied."""
    found: dict[str, Tensor] = {}
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        match pair:
            case str() as given, Tensor() as tensor:
                name = ".".join(part for part in given.split(".") if part not in _WRAPPERS)
            case _:
                raise ControlError("tensors come as a state dict, or as pairs of a name and a tensor")
        if name in found or tensor.is_meta:
            raise ControlError(f"{name!r} {'is given twice' if name in found else 'is on the meta device'}")
        found[name] = tensor.detach()
    if not found:
        raise ControlError("there are no tensors; an iterator such as `named_parameters()` can be used only once")
    return list(found.items())


def check_finite(tensors: Bucket) -> None:
    """Rejects NaN and infinity before an update begins, as a GPU that takes weights by IPC keeps no backup."""
    floats = [(name, each) for name, each in tensors if each.is_floating_point() and each.itemsize > 1]
    for device in {each.device for _, each in floats}:
        if cause := why_not_finite((name, each, each.dtype) for name, each in floats if each.device == device):
            raise ControlError(cause)


def is_sharded(tensors: Bucket) -> bool:
    return any(isinstance(tensor, DTensor) for _, tensor in tensors)


def outline(tensors: Bucket) -> dict[str, list[object]]:
    """Names, dtypes and shapes, with which a node rejects a wrong tensor before it writes any."""
    specs = ((name, str(tensor.dtype), [*tensor.shape]) for name, tensor in tensors)
    return dict(zip(("names", "dtypes", "shapes"), map(list, zip(*specs, strict=True)), strict=True))


def buckets(tensors: Bucket, max_bytes: float) -> list[Bucket]:
    """Groups the tensors by size, in order. A tensor above `max_bytes` gets a bucket of its own."""
    found: list[Bucket] = []
    size = 0
    for name, tensor in tensors:
        own = tensor.numel() * tensor.element_size()  # of a DTensor, the whole
        if not found or size + own > max_bytes:
            found.append([])
            size = 0
        found[-1].append((name, tensor))
        size += own
    return found


def whole(tensor: Tensor) -> Tensor:
    """Gathers a DTensor, which is a collective. Other tensors are returned as they are."""
    gathered: Tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered


def serialized(bucket: Bucket) -> bytes:
    """A bucket as safetensors. Each tensor is copied, as that format takes neither views nor shared memory."""
    if is_sharded(bucket):
        raise ControlError("DTensors cannot be sent this way; gather them with `full_tensor()`")
    return save({name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each) for name, each in bucket})
