"""Host memory for the `local` backend, and copies into a peer's."""

import ctypes
from collections.abc import Callable

import msgspec
from torch import Tensor

from kvrelay.shipping.host_memory import HostBlock, HostHandle, map_host
from kvrelay.transfer.runs import Ranges


def export_host(size: int) -> tuple[Tensor, bytes, Callable[[], None]]:
    """Allocates host memory that peers can map. Returns it, its handle, and the function that frees it."""
    block = HostBlock(size)
    return block.memory, msgspec.msgpack.encode(block.handle), block.free


class Mapped:
    def __init__(self, handle: bytes) -> None:
        self._map = map_host(msgspec.msgpack.decode(handle, type=HostHandle))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def copy(self, ranges: Ranges) -> None:
        for source, destination, size in ranges.tolist():
            ctypes.memmove(destination, source, size)  # releases the GIL

    def close(self) -> None:
        self._map.close()
