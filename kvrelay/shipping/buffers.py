"""A sender's buffer as a receiver sees it: mapped from a handle, and cut into tensors."""

import re
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvrelay.protocol.errors import RequestError
from kvrelay.shipping.gpu_memory import HANDLE_BYTES, GpuHandle, GpuMapping, tensor_at
from kvrelay.shipping.host_memory import HostHandle, map_host
from kvrelay.shipping.specs import dtype_named, size_of

_REBUILD = "torch.multiprocessing.reductions.rebuild_cuda_tensor"
_COUNTERS = 10_000  # in each of torch's files of reference counts


class Unmap(msgspec.Struct, tag="unmap"):
    """Asks receivers to unmap the buffer, so that the sender can free it before it makes a larger one."""


class Entry(msgspec.Struct):
    """Where one tensor lies in the buffer."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class _ReducedTensor(msgspec.Struct, array_like=True):
    """What torch's `reduce_tensor` gives for a tensor on a GPU."""

    tensor_class: str
    shape: tuple[int]
    strides: tuple[int]
    offset: int
    storage_class: str
    dtype: str
    device: int
    handle: bytes
    storage_size: int
    storage_offset: int
    requires_grad: bool
    counter_file: bytes
    counter: int


class Buffer:
    """The receiver's mapping of the sender's buffer. There is one mapping at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: Tensor | None = None
        self._mapping: GpuMapping | None = None
        self._reduced: _ReducedTensor | None = None

    def map(self, message: Any) -> None:
        self.unmap()
        handle: HostHandle | GpuHandle | Unmap
        if isinstance(message, tuple) and len(message) == 2 and message[0] == _REBUILD:
            self._reduced = _convert_message(message[1], _ReducedTensor)
            handle = _handle_in(self._reduced)
        else:
            handle = _convert_message(message, HostHandle | GpuHandle | Unmap)
        try:
            if isinstance(handle, HostHandle):  # it is unmapped with its last view, so none can dangle
                self._memory = torch.frombuffer(map_host(handle), dtype=torch.uint8)
            elif isinstance(handle, GpuHandle):
                self._memory = self._map_gpu(handle)
        except OSError as error:
            raise RequestError(f"cannot map the sender's buffer, which must be on this host: {error}") from error

    def cut(self, message: Any) -> list[tuple[str, Tensor]]:
        if (memory := self._memory) is None:
            raise RequestError("the sender listed tensors without a buffer; does another process use its address?")
        return [(entry.name, _view(memory, entry)) for entry in _convert_message(message, list[Entry])]

    def settle(self) -> None:
        """Waits for whatever still reads the buffer."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def unmap(self) -> None:
        mapping, reduced = self._mapping, self._reduced
        self._memory = self._mapping = self._reduced = None
        if mapping:
            self.settle()
            mapping.close()
        if mapping and reduced:  # or the sender's torch would never free the buffer
            torch.UntypedStorage._release_ipc_counter_cuda(reduced.counter_file, reduced.counter)

    def _map_gpu(self, handle: GpuHandle) -> Tensor:
        if self._device.type != "cuda":
            raise RequestError(f"the sender's buffer is on a GPU, and this rank is on {self._device}")
        self._mapping = GpuMapping(handle, self._device)
        if not self._mapping.holds(handle.size):
            raise OSError(f"its allocation does not have {handle.size} bytes at offset {handle.offset}")
        return tensor_at(self._mapping.address, handle.size, self._device)


def _handle_in(reduced: _ReducedTensor) -> GpuHandle:
    if (reduced.dtype, reduced.strides) != ("torch.uint8", (1,)):
        raise RequestError("the sender's buffer must be a contiguous tensor of uint8")
    # A version byte, and then "c" for memory from cudaMalloc.
    if len(reduced.handle) != HANDLE_BYTES and reduced.handle[1:2] != b"c":
        raise RequestError("cannot map the sender's buffer: its torch must have expandable_segments off")
    if not (re.fullmatch(rb"/torch_[\d_]{1,60}", reduced.counter_file) and 0 <= reduced.counter < _COUNTERS):
        raise RequestError("the sender's buffer has a reference count that is not torch's")
    return GpuHandle(reduced.handle[-HANDLE_BYTES:], reduced.storage_offset + reduced.offset, reduced.shape[0])


def _view(memory: Tensor, entry: Entry) -> Tensor:
    dtype, name = dtype_named(entry.dtype), entry.name[:200]
    end = entry.offset + size_of(name, dtype, entry.shape)
    if not 0 <= entry.offset <= end <= len(memory):
        raise RequestError(f"{name!r} lies outside the sender's buffer of {len(memory)} bytes")
    if entry.offset % dtype.itemsize or memory.data_ptr() % dtype.itemsize:
        raise RequestError(f"{name!r} is not aligned to the {dtype.itemsize} bytes of its dtype")
    return memory[entry.offset : end].view(dtype).view(entry.shape).data  # a view would hold its base once emptied


def _convert_message(message: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(message, kind, builtin_types=(bytes,))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"the sender's message is malformed: {str(error)[:200]}") from error
