"""GPU memory that another process can map, and one kernel that copies any number of ranges into it.

The driver is called directly, because torch's own sharing counts references through files that a killed process
leaves behind.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint64

import msgspec
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import expand
from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.runs import Ranges

_PIECE_BYTES = 128 * 1024  # per program
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


def export(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    copy_ranges(np.array([(memory.data_ptr(), memory.data_ptr(), 16)]), device)  # compiles the kernel
    base, handle = c_uint64(), _Handle()  # a handle is for the whole block from which torch cut the tensor
    try:
        _call("cuMemGetAddressRange_v2", byref(base), byref(c_size_t()), c_uint64(memory.data_ptr()))
        _call("cuIpcGetMemHandle", byref(handle), base)
    except OSError as error:
        raise StartupError(f"cannot share GPU memory; torch's expandable_segments must be off: {error}") from error
    return memory, msgspec.msgpack.encode((bytes(handle), memory.data_ptr() - base.value))


class Mapped:
    def __init__(self, handle: bytes, _size: int, device: torch.device) -> None:
        opaque, offset = msgspec.msgpack.decode(handle, type=tuple[bytes, int])
        torch.cuda.set_device(device)
        self._stream = torch.cuda.Stream(device, priority=-1)  # ahead of the next step's kernels
        self._stream.synchronize()  # also binds the device's context to this thread, which the driver needs
        self._base = c_uint64()
        _call("cuIpcOpenMemHandle_v2", byref(self._base), _Handle.from_buffer_copy(opaque), _LAZY_ENABLE_PEER_ACCESS)
        self.address = self._base.value + offset

    def copy(self, ranges: Ranges) -> None:
        with torch.cuda.stream(self._stream):
            copy_ranges(ranges, self._stream.device)
        self._stream.synchronize()

    def close(self) -> None:
        _call("cuIpcCloseMemHandle", self._base)


def copy_ranges(ranges: Ranges, device: torch.device) -> None:
    """Addresses and sizes are multiples of 16 bytes, as every page is."""
    whole, index = expand((-(-ranges[:, 2] // _PIECE_BYTES)).astype(np.int32))
    pieces = ranges[whole] + index[:, None].astype(np.int64) * (_PIECE_BYTES, _PIECE_BYTES, -_PIECE_BYTES)
    pieces[:, 2] = np.minimum(pieces[:, 2], _PIECE_BYTES)
    _copy[(len(pieces),)](torch.from_numpy(pieces).to(device), 4096, num_warps=8)


@triton.jit
def _copy(pieces: tl.tensor, BLOCK: tl.constexpr) -> None:
    entry = pieces + tl.program_id(0) * 3
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int32)), 16)
    destination = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.int32)), 16)
    words = (tl.load(entry + 2) // 16).to(tl.int32) * 4
    for start in range(0, words, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(destination + at, tl.load(source + at, at // 4 < words // 4), at // 4 < words // 4)


def _call(function: str, *arguments: object) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    if status := getattr(driver, function)(*arguments):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, byref(name))
        raise OSError(f"{function} gave {(name.value or b'an unknown error').decode()}")
