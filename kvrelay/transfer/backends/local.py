"""The `local` backend: maps the peer's memory into this process, as a memfd or by CUDA IPC, and copies into it."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.layout import Ranges
from kvrelay.weight_sync.shared_memory import HostBlock, HostHandle, map_host


class PeerMapping(Protocol):
    """A peer's memory, mapped into this process."""

    address: int

    def copy(self, ranges: Ranges) -> None: ...

    def close(self) -> None: ...


class SharedMemoryMapping:
    def __init__(self, handle: bytes) -> None:
        self._map = map_host(msgspec.msgpack.decode(handle, type=HostHandle))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def copy(self, ranges: Ranges) -> None:
        for source, destination, size in ranges.tolist():
            ctypes.memmove(destination, source, size)  # releases the GIL

    def close(self) -> None:
        self._map.close()


class _Segment(msgspec.Struct):
    address: int  # in its owner's address space
    size: int
    on_gpu: bool
    handle: bytes


class _Endpoint(msgspec.Struct):
    pid: int
    started: int | None  # tells the process from a later one with the same pid
    segments: list[_Segment]


class LocalBackend:
    def __init__(self, options: BackendOptions) -> None:
        if options.protocol not in (None, "ipc") or options.ib_device is not None:
            flag = f"--transfer-protocol {options.protocol}" if options.ib_device is None else "--ib-device"
            raise StartupError(f"--transfer local stays on one host: {flag} needs --transfer mooncake or nixl")
        self._device = options.device
        # Each block and its `free`. They are kept even if the caller drops them, as a peer may still write.
        self._blocks: list[tuple[Tensor, Callable[[], None]]] = []
        self._endpoint = _Endpoint(os.getpid(), start_time(os.getpid()), [])

    @property
    def reach(self) -> str:
        return f"local {self._device.type} ({this_host()})"

    def allocate(self, size: int, device: torch.device) -> Tensor:
        on_gpu = device.type == "cuda"
        memory, handle, free = _export(size, device)
        self._blocks.append((memory, free))
        self._endpoint.segments.append(_Segment(memory.data_ptr(), size, on_gpu, handle))
        return memory

    def free(self) -> None:
        self._endpoint.segments.clear()
        while self._blocks:
            self._blocks.pop()[1]()

    def endpoint(self) -> bytes:
        return msgspec.msgpack.encode(self._endpoint)

    def connect(self, endpoint: bytes) -> "LocalConnection":
        return LocalConnection(msgspec.msgpack.decode(endpoint, type=_Endpoint).segments, self._device)

    def has_exited(self, endpoint: bytes) -> bool:
        peer = msgspec.msgpack.decode(endpoint, type=_Endpoint)
        return start_time(peer.pid) != peer.started


class LocalConnection:
    def __init__(self, segments: list[_Segment], device: torch.device) -> None:
        self._mappings: list[tuple[_Segment, PeerMapping]] = []
        try:
            for segment in segments:
                self._mappings.append((segment, _map(segment, device)))
        except OSError as error:
            self.close()
            hint = "; GPUs without peer access need --transfer nixl or mooncake" * ("PEER_ACCESS" in str(error))
            raise TransferError(f"cannot map the peer's memory: {error}{hint}") from error

    def write(self, ranges: Ranges) -> None:
        if not len(ranges):
            return None
        start, end = ranges[:, 1].min(), (ranges[:, 1] + ranges[:, 2]).max()
        for segment, mapping in self._mappings:
            if segment.address <= start and end <= segment.address + segment.size:
                return mapping.copy(ranges + (0, mapping.address - segment.address, 0))  # noqa: RUF005
        raise TransferError("the ranges are not inside one block of the peer's registered memory")

    def close(self) -> None:
        while self._mappings:
            self._mappings.pop()[1].close()


def _export(size: int, device: torch.device) -> tuple[Tensor, bytes, Callable[[], None]]:
    """Allocates memory that peers can map. Returns it, its handle, and the function that frees it."""
    if device.type != "cuda":
        block = HostBlock(size)
        return block.memory, msgspec.msgpack.encode(block.handle), block.free
    from kvrelay.transfer.backends import cuda_ipc  # imports Triton, which is slow

    return cuda_ipc.export(size, device)


def _map(segment: _Segment, device: torch.device) -> PeerMapping:
    if not segment.on_gpu:
        return SharedMemoryMapping(segment.handle)
    from kvrelay.transfer.backends import cuda_ipc

    return cuda_ipc.CudaIpcMapping(segment.handle, device)


def this_host() -> str:
    """A name that is equal for processes which can see each other's pids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"boot {boot}, {os.readlink('/proc/self/ns/pid')}"


def start_time(pid: int) -> int | None:
    """A process's start time in clock ticks since boot, or None once its last thread has gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return None if state == b"Z" and threads <= 1 else started
