"""Host and GPU memory that another process can map. Every failure is an `OSError`.

The CUDA driver is called directly, because torch's own sharing counts references through files that a killed process
leaves behind.
"""

import ctypes
import mmap
import os
import secrets
from ctypes import byref, c_size_t, c_uint64

import msgspec
import torch
from torch import Tensor

HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1


class HostHandle(msgspec.Struct, frozen=True, tag="memfd"):
    pid: int
    descriptor: int
    name: str
    size: int


class HostBlock:
    """Host memory that another process can map. As a memfd it has no path, so no crash leaves it behind."""

    def __init__(self, size: int) -> None:
        name = f"kvrelay-{secrets.token_hex(8)}"
        self.handle = HostHandle(os.getpid(), os.memfd_create(name), name, size)
        os.ftruncate(self.handle.descriptor, size)
        self._map = mmap.mmap(self.handle.descriptor, size)
        self.memory = torch.frombuffer(self._map, dtype=torch.uint8)

    def free(self) -> None:
        """Returns the pages at once. A process that still maps them then reads zeros."""
        self._map.madvise(mmap.MADV_REMOVE)
        os.close(self.handle.descriptor)
        del self._map, self.memory


def map_host(handle: HostHandle) -> mmap.mmap:
    # O_PATH pins the file without opening it. If the pid has been reused, it could be anything.
    pinned = os.open(f"/proc/{handle.pid}/fd/{handle.descriptor}", os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{pinned}") != f"/memfd:{handle.name} (deleted)":
            raise FileNotFoundError(f"process {handle.pid} no longer has {handle.name}")
        if not 0 < handle.size <= os.fstat(pinned).st_size:
            raise OSError(f"{handle.name} does not have {handle.size} bytes")
        with open(f"/proc/self/fd/{pinned}", "r+b") as file:
            return mmap.mmap(file.fileno(), handle.size)
    finally:
        os.close(pinned)


class _CudaIpcMemHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * HANDLE_BYTES),)


class GpuHandle(msgspec.Struct, frozen=True, tag="cuda"):
    handle: bytes  # the driver's, for a whole allocation
    offset: int  # in that allocation
    size: int


class GpuBlock:
    """GPU memory that another process can map by CUDA IPC.

    The driver allocates it, so it can be shared however torch's allocator is set up, and is not cached once freed.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._base = device, c_uint64()
        _bind_context(device)
        if torch.cuda.mem_get_info(device)[0] < 2 * size:
            torch.cuda.empty_cache()
        _call_driver("cuMemAlloc_v2", byref(self._base), c_size_t(size))
        self.handle = share_gpu(self._base.value, size)
        self.memory = tensor_at(self._base.value, size, device)

    def free(self) -> None:
        del self.memory
        _bind_context(self._device)
        _call_driver("cuMemFree_v2", self._base)


class GpuMapping:
    def __init__(self, handle: GpuHandle, device: torch.device) -> None:
        if len(handle.handle) != HANDLE_BYTES:
            raise OSError(f"a CUDA IPC handle has {HANDLE_BYTES} bytes, not {len(handle.handle)}")
        self._device, self._base, opaque = device, c_uint64(), _CudaIpcMemHandle.from_buffer_copy(handle.handle)
        _bind_context(device)
        _call_driver("cuIpcOpenMemHandle_v2", byref(self._base), opaque, _LAZY_ENABLE_PEER_ACCESS)
        self.address = self._base.value + handle.offset

    def holds(self, size: int) -> bool:
        """Whether so many bytes from `address` on are mapped."""
        base, mapped = _allocation_of(self._base.value)
        return base <= self.address < self.address + size <= base + mapped

    def close(self) -> None:
        _bind_context(self._device)
        _call_driver("cuIpcCloseMemHandle", self._base)


def share_gpu(address: int, size: int) -> GpuHandle:
    base, opaque = _allocation_of(address)[0], _CudaIpcMemHandle()
    _call_driver("cuIpcGetMemHandle", byref(opaque), c_uint64(base))
    return GpuHandle(bytes(opaque), address - base, size)


def tensor_at(address: int, size: int, device: torch.device) -> Tensor:
    """A uint8 tensor over device memory that torch does not own."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


def _bind_context(device: torch.device) -> None:
    """The driver needs the device's context to be current on the calling thread."""
    torch.cuda.set_device(device)
    torch.cuda.Stream(device, priority=-1).synchronize()  # set_device alone may leave the context unbound


def _allocation_of(address: int) -> tuple[int, int]:
    base, size = c_uint64(), c_size_t()
    _call_driver("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
    return base.value, size.value


def _call_driver(function: str, *arguments: object) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    if status := getattr(driver, function)(*arguments):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, byref(name))
        raise OSError(f"{function} gave {(name.value or b'an unknown error').decode()}")
