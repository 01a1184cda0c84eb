"""GPU memory for the `local` backend, shared by CUDA IPC, and a kernel that copies any number of ranges to a peer."""

from collections.abc import Callable

import msgspec
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.batch import expand_counts
from kvrelay.transfer.backend import allocate_on_gpu
from kvrelay.transfer.layout import Ranges
from kvrelay.weight_sync.shared_memory import GpuHandle, GpuMapping

_PIECE_BYTES = 128 * 1024  # per program


def export(size: int, device: torch.device) -> tuple[Tensor, bytes, Callable[[], None]]:
    """Allocates GPU memory that peers can map. Returns it, its handle, and the function that frees it."""
    block = allocate_on_gpu(size, device)
    memory = block.memory[:size]
    copy_ranges(np.array([(memory.data_ptr(), memory.data_ptr(), 16)]), device)  # compiles the kernel
    return memory, msgspec.msgpack.encode(block.handle), block.free


class CudaIpcMapping:
    def __init__(self, handle: bytes, device: torch.device) -> None:
        self._mapping = GpuMapping(msgspec.msgpack.decode(handle, type=GpuHandle), device)
        self._stream = torch.cuda.Stream(device, priority=-1)  # ahead of the next step's kernels
        self.address = self._mapping.address

    def copy(self, ranges: Ranges) -> None:
        with torch.cuda.stream(self._stream):
            copy_ranges(ranges, self._stream.device)
        self._stream.synchronize()

    def close(self) -> None:
        self._mapping.close()


def copy_ranges(ranges: Ranges, device: torch.device) -> None:
    """Copies all ranges in one launch. Addresses and sizes are multiples of 16 bytes, as every page is."""
    whole, index = expand_counts((-(-ranges[:, 2] // _PIECE_BYTES)).astype(np.int32))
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
