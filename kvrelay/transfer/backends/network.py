"""The base of network backends: registration, peer identity, warm-up, batching and the detection of exits.

A backend for another library implements `Library` and `Link`.
"""

import time
from collections.abc import Callable
from typing import Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvrelay.net.ports import listening_ports, reset_connections_to, resolve
from kvrelay.protocol.addresses import is_wildcard
from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import TransferError, allocate_on_gpu
from kvrelay.transfer.backends.beacon import Beacon, ExitDetector, Identity, Line
from kvrelay.transfer.layout import Ranges

_SCRATCH_BYTES = 64  # for warm-up writes; in every allocation, as libraries map a peer's allocations one by one
# Mooncake keeps four sockets to a peer's port. Each must be opened, or fail once if it led to the peer's predecessor.
_WARMING_RANGES, _WARMING_TRIES = 16, 5
_SOCKETS_SECONDS = 3  # for a library to open all its sockets; Mooncake waits a second after one has failed


class Segment(msgspec.Struct, frozen=True):
    """One allocation, in its owner's address space."""

    address: int
    size: int
    gpu: int | None


class Link(Protocol):
    """A library's connection to one peer."""

    def write(self, ranges: Ranges, source: Segment, destination: Segment) -> None:
        """Returns once the batch is visible to the peer, or raises `OSError`."""
        ...

    def close(self) -> None: ...


class Library(Protocol):
    """A transfer library that writes to registered memory at remote addresses."""

    batch_ranges: int  # the most that one `Link.write` takes; at least 16

    def register(self, segment: Segment) -> None: ...

    def deregister(self, segment: Segment) -> None:
        """Optional. Without it the backend has no `free`."""
        ...

    def describe(self) -> bytes:
        """Opaque bytes that a peer passes to its `link`."""
        ...

    def link(self, peer: Identity, description: bytes, line: Line) -> Link:
        """Connects to a peer, or raises `OSError`.

        The peer has just answered on `line`, whose `greeting` changes whenever the peer has freed its memory.
        """
        ...


class _Endpoint(msgspec.Struct):
    identity: Identity
    segments: list[Segment]
    description: bytes
    generation: int
    ports: list[int] = []  # on which its library may be listening


def own_address(host: str) -> str:
    """The numeric address at which peers reach this process."""
    address = resolve(host)
    if is_wildcard(address):
        raise StartupError(f"peers cannot send KV to {host}: give an address or a name of this host")
    return address


class NetworkBackend:
    def __init__(self, reach: str, address: str, library: Library, why_no_free: str | None = None) -> None:
        self.reach = f"{reach} on IPv6" if ":" in address else reach  # neither library crosses between the families
        self.library = library
        self._beacon = Beacon(address)
        self._exits = ExitDetector()
        # Each block and its `free`. They are kept even if the caller drops them, as a peer may still write.
        self._memory: list[tuple[Tensor, Callable[[], None]]] = []
        self._segments: list[Segment] = []
        if why_no_free:
            self.why_no_free = why_no_free
        elif hasattr(library, "deregister"):
            self.free = self._free

    def allocate(self, size: int, device: torch.device) -> Tensor:
        gpu, whole = None, size + _SCRATCH_BYTES
        if device.type == "cuda":
            block = allocate_on_gpu(whole, device)
            memory, free, gpu = block.memory[:whole], block.free, block.memory.device.index
        else:
            memory, free = torch.empty(whole, dtype=torch.uint8), lambda: None
        self.library.register(Segment(memory.data_ptr(), whole, gpu))
        self._memory.append((memory, free))
        self._segments.append(Segment(memory.data_ptr(), size, gpu))
        return memory[:size]

    def endpoint(self) -> bytes:
        identity, generation = self._beacon.identity, self._beacon.generation
        ports = sorted(set(listening_ports().values()) - {identity.port})
        return msgspec.msgpack.encode(_Endpoint(identity, self._segments, self.library.describe(), generation, ports))

    def connect(self, endpoint: bytes) -> "NetworkConnection":
        return NetworkConnection(self.library, self._segments, msgspec.msgpack.decode(endpoint, type=_Endpoint))

    def has_exited(self, endpoint: bytes) -> bool:
        return self._exits.has_exited(msgspec.msgpack.decode(endpoint, type=_Endpoint).identity)

    def _free(self) -> None:
        self._beacon.next_generation()  # NIXL would let a peer with an old endpoint write where the memory was
        while self._segments:
            address, size, gpu = msgspec.structs.astuple(self._segments[-1])
            self.library.deregister(Segment(address, size + _SCRATCH_BYTES, gpu))
            self._segments.pop()
            self._memory.pop()[1]()


class NetworkConnection:
    """A link to a peer, guarded by its beacon. After a failure the next write reconnects, and checks who is there."""

    def __init__(self, library: Library, own: list[Segment], peer: _Endpoint) -> None:
        self._library, self._own, self._peer = library, own, peer
        self._name = f"the peer at {peer.identity.address}"
        self._line: Line | None = None
        self._link: Link | None = None
        self._ensure_connected()

    def write(self, ranges: Ranges) -> None:
        if not len(ranges):
            return
        source = _segment_containing(self._own, ranges[:, 0], ranges[:, 2], "our")
        destination = _segment_containing(self._peer.segments, ranges[:, 1], ranges[:, 2], "the peer's")
        line, link = self._ensure_connected()
        limit = self._library.batch_ranges
        try:
            for first in range(0, len(ranges), limit):
                if first:
                    line.check()
                link.write(ranges[first : first + limit], source, destination)
        except OSError as error:
            self.close()
            raise TransferError(f"cannot write to {self._name}: {error}", may_still_land=True) from error

    def close(self) -> None:
        for part in (self._link, self._line):
            if part:
                part.close()
        self._line = self._link = None

    def _ensure_connected(self) -> tuple[Line, Link]:
        if self._line and self._link:
            try:
                self._line.check()
                return self._line, self._link
            except OSError:
                self.close()
        try:
            # Mooncake's first contact holds a lock that all writes need, so a frozen peer must be noticed before it.
            self._line = Line(self._peer.identity)
            self._line.await_greeting(self._peer.generation)
            self._link = self._library.link(self._peer.identity, self._peer.description, self._line)
            self._warm_up(self._line, self._link)
            self._reset_sockets_on_exit(self._line, self._link)
        except OSError as error:
            self.close()
            raise TransferError(f"cannot connect to {self._name}: {error}") from error
        return self._line, self._link

    def _reset_sockets_on_exit(self, line: Line, link: Link) -> None:
        """Keeps the kernel from retransmitting a write after this process exits, as that exit ends a quarantine.

        A library that opens its sockets one by one as it needs them says in `sockets_per_peer` how many to wait for.
        """
        wanted = getattr(self._library, "sockets_per_peer", 0) if self._peer.ports else 0
        address, deadline = self._peer.identity.address, time.monotonic() + _SOCKETS_SECONDS
        while reset_connections_to(address, self._peer.ports) < wanted and time.monotonic() < deadline:
            self._warm_up(line, link)

    def _warm_up(self, line: Line, link: Link) -> None:
        """Writes to the scratch bytes of each of the peer's allocations, so that the library finishes its set-up."""
        for theirs in self._peer.segments:
            ours = next((own for own in self._own if (own.gpu is None) == (theirs.gpu is None)), None)
            if ours is None:
                continue
            scratch = np.array([(ours.address + ours.size, theirs.address + theirs.size, _SCRATCH_BYTES)], np.int64)
            for tries_left in reversed(range(_WARMING_TRIES)):
                try:
                    link.write(scratch.repeat(_WARMING_RANGES, axis=0), ours, theirs)
                    break
                except OSError:
                    line.check()
                    if not tries_left:
                        raise


def _segment_containing(segments: list[Segment], starts: Ranges, sizes: Ranges, whose: str) -> Segment:
    start, end = int(starts.min()), int((starts + sizes).max())
    for segment in segments:
        if segment.address <= start and end <= segment.address + segment.size:
            return segment
    raise TransferError(f"the ranges are not inside one block of {whose} registered memory")
