"""The transfer backend interface. A backend moves bytes between registered memory, and knows no pages or rooms."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from kvrelay.protocol.errors import OperatorError
from kvrelay.transfer.layout import Ranges
from kvrelay.weight_sync.shared_memory import GpuBlock

_GPU_PAGE_BYTES = 2**21  # a dma-buf is exported for the whole allocation, whose size must be of whole pages


@dataclass(frozen=True, slots=True)
class BackendOptions:
    """The options for opening a backend, which raises `StartupError` for any that it cannot honour."""

    device: torch.device  # of the KV pool
    host: str = "127.0.0.1"  # where peers reach this process: an IPv4 or IPv6 address, or a name
    protocol: Literal["rdma", "tcp", "ipc"] | None = None
    ib_device: str | None = None  # `--ib-device` as given: RDMA NICs for all GPUs, or for each


class TransferError(Exception):
    """A connection or a write has failed."""

    def __init__(self, message: str, *, may_still_land: bool = False) -> None:
        super().__init__(message)
        # If true, the destination pages stay in quarantine until this process has exited.
        self.may_still_land = may_still_land


class Connection(Protocol):
    """A connection to one incarnation's memory. Only one thread ever uses it, and never the step loop's."""

    def write(self, ranges: Ranges) -> None:
        """Returns once every byte is visible to the peer. Ranges may land in any order.

        There may be any number of them, but all their sources lie in one allocation, and all their destinations in
        one. It may block for as long as the peer is stalled: deadlines are the roles' job.
        """
        ...

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def reach(self) -> str:
        """The transport's name in the fingerprint. Two nodes can connect only if theirs are equal."""
        ...

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """`size` bytes that stay registered, as source and as destination, until `free`."""
        ...

    def free(self) -> None:
        """Frees all that `allocate` returned, which must not be used again. Optional: see `why_not_free`.

        No write to it or from it may be under way, and peers must have closed their connections, which keep GPU memory
        alive. Earlier endpoints then serve only `has_exited`.
        """
        ...

    def endpoint(self) -> bytes:
        """Opaque bytes with which a peer can connect. Called after the last `allocate`."""
        ...

    def connect(self, endpoint: bytes) -> Connection:
        """Connects to a peer, and may block. It does all the set-up, so that the first write is as fast as any."""
        ...

    def has_exited(self, endpoint: bytes) -> bool:
        """True only with proof that the process behind `endpoint` will never write again. Does not block."""
        ...


def why_not_free(backend: Backend) -> str | None:
    """The reason why the backend cannot free its memory, or None if it can."""
    return None if hasattr(backend, "free") else getattr(backend, "why_no_free", "it has no way to free its memory")


def allocate_on_gpu(size: int, device: torch.device) -> GpuBlock:
    """Allocates at least `size` bytes for a KV pool, from the CUDA driver and not from torch's allocator.

    Under `expandable_segments` or `backend:cudaMallocAsync`, torch's memory cannot be shared by CUDA IPC or be
    registered for RDMA as one piece.
    """
    try:
        return GpuBlock(-(-size // _GPU_PAGE_BYTES) * _GPU_PAGE_BYTES, device)
    except OSError as error:
        if "OUT_OF_MEMORY" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise OperatorError(f"cannot allocate {size} bytes on {device} for transfers: {error}") from error
