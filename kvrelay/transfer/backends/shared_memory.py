"""Host memory that another process can map. It has no name in any file system, so no crash leaves it behind."""

import ctypes
import mmap
import os
import secrets

import msgspec
import torch
from torch import Tensor

from kvrelay.transfer.runs import Ranges


def export(size: int, _device: torch.device) -> tuple[Tensor, bytes]:
    name = f"kvrelay-{secrets.token_hex(8)}"
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, size)
    memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    return memory, msgspec.msgpack.encode((os.getpid(), descriptor, name))


class Mapped:
    def __init__(self, handle: bytes, size: int, _device: torch.device) -> None:
        pid, descriptor, name = msgspec.msgpack.decode(handle, type=tuple[int, int, str])
        # O_PATH pins the file without opening it. If the pid has been reused, it could be anything.
        pinned = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
        try:
            if os.readlink(f"/proc/self/fd/{pinned}") != f"/memfd:{name} (deleted)":
                raise FileNotFoundError(f"process {pid} no longer has {name}")
            with open(f"/proc/self/fd/{pinned}", "r+b") as file:
                self._map = mmap.mmap(file.fileno(), size)
        finally:
            os.close(pinned)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def copy(self, ranges: Ranges) -> None:
        for source, destination, size in ranges.tolist():
            ctypes.memmove(destination, source, size)  # releases the GIL

    def close(self) -> None:
        self._map.close()
