"""Host memory that another process can map. It has no name in any file system, so no crash leaves it behind."""

import mmap
import os
import secrets

import msgspec
import torch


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
