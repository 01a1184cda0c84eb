"""The yardstick for a hand-off: the transfer library called directly, with ranges of 1 MiB that are not adjacent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvrelay.transfer.backend import Backend
from kvrelay.transfer.backends.network import NetworkBackend
from kvrelay.transfer.runs import Ranges

RANGE_BYTES = 2**20


def spaced_ranges(source: int, destination: int, size: int) -> Ranges:
    """Ranges of 1 MiB with a gap of 1 MiB after each, so that none can be merged. They hold `size` bytes in all."""
    offsets = np.arange(0, 2 * size - RANGE_BYTES, 2 * RANGE_BYTES, dtype=np.int64)
    return np.stack([source + offsets, destination + offsets, np.full_like(offsets, RANGE_BYTES)], axis=1)


def describe(backend: Backend) -> bytes:
    return backend.library.describe() if isinstance(backend, NetworkBackend) else backend.endpoint()


def bare_writer(name: str, backend: Backend, peer: bytes, ranges: Ranges, gpu: int | None) -> Callable[[], None]:
    """The baseline for a hand-off: a function that writes `ranges` by calling the transfer library directly.

    `peer` comes from `library_endpoint`. A backend that wraps no library is its own baseline.
    """
    if not isinstance(backend, NetworkBackend):
        return partial(backend.connect(peer).write, ranges)
    return {"mooncake": _mooncake, "nixl": _nixl}[name](backend.library, peer, ranges, gpu)


def _mooncake(library: Any, peer: bytes, ranges: Ranges, _gpu: int | None) -> Callable[[], None]:
    batches = [ranges[first : first + 1024].T.tolist() for first in range(0, len(ranges), 1024)]

    def write() -> None:
        for batch in batches:
            status = library.engine.batch_transfer_sync_write(peer.decode(), *batch)
            assert status == 0, f"Mooncake reports {status}"

    return write


def _nixl(library: Any, peer: bytes, ranges: Ranges, gpu: int | None) -> Callable[[], None]:
    api, agent = library.api, library.agent
    name, kind = agent.loadRemoteMD(peer).decode(), api.DRAM_SEG if gpu is None else api.VRAM_SEG
    ours, theirs = (
        api.nixlXferDList(kind, [(row[side], row[2], gpu or 0) for row in ranges.tolist()]) for side in (0, 1)
    )

    def write() -> None:
        request = agent.createXferReq(api.NIXL_WRITE, ours, theirs, name, b"", [])
        status = agent.postXferReq(request, b"")
        while status == api.NIXL_IN_PROG:
            status = agent.getXferStatus(request)
        agent.releaseXferReq(request)
        assert status == api.NIXL_SUCCESS, f"NIXL reports {status}"

    return write
