"""One rank's pages in host memory, and the copies between them and its pool."""

import weakref
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.kv_memory import Store
from kvrelay.engine.sizing import STAGING_BYTES
from kvrelay.engine.transit import upload
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Pages
from kvrelay.settings import GIB
from kvrelay.transfer.runs import group_runs


def page_bytes(stores: list[Store]) -> int:
    """The size of one page on this rank, over all stores."""
    return sum(store.pages[:, :, 0].numel() for store in stores)


def allocate_host(stores: list[Store], pages: int) -> Tensor:
    """Pinned host memory as [page, byte]. A page is contiguous, so it crosses PCIe or goes to a file in one piece."""
    memory = torch.empty(pages, page_bytes(stores), dtype=torch.uint8)
    size, pool = memory.numel(), stores[0].pages
    if pool.is_cuda:  # torch's own pinned allocator would round the size up to a power of two
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(memory.data_ptr(), size, 0)):
            raise StartupError(f"cannot pin {size / GIB:.1f} GiB for the host cache: CUDA error {error}")
        weakref.finalize(memory.untyped_storage(), runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


class Lane:
    """Blocking copies between the host cache and the KV pool, on a CUDA stream of their own. For one thread.

    Whole pages cross PCIe to a staging buffer on the device, where scattering them over the pool costs little.
    """

    def __init__(self, stores: list[Store], memory: Tensor) -> None:
        self._pools, self._host = [store.pages.view(torch.int32) for store in stores], memory.view(torch.int32)
        pool = self._pools[0]
        pages = min(len(memory), max(1, STAGING_BYTES // memory[0].numel()))
        self._buffer = pool.new_empty(pages, *self._host.shape[1:])
        self._stream = torch.cuda.Stream(pool.device, priority=-1) if pool.is_cuda else None

    def load(self, host: Pages, pages: Pages) -> None:
        self._copy(host, pages, to_host=False)

    def save(self, host: Pages, pages: Pages) -> None:
        self._copy(host, pages, to_host=True)

    def _copy(self, host: Pages, pages: Pages, to_host: bool) -> None:
        stream, size = self._stream, len(self._buffer)
        with torch.cuda.stream(stream) if stream else nullcontext():
            if stream:
                stream.wait_stream(torch.cuda.default_stream(stream.device))  # on which transfers land
            indices = upload(pages.astype(np.int64), self._buffer.device)
            for start in range(0, len(pages), size):
                self._stage(host[start : start + size], indices[start : start + size], to_host)
            if stream:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _stage(self, host: Pages, indices: Tensor, to_host: bool) -> None:
        columns = self._buffer[: len(host)].split([pool[:, :, 0].numel() for pool in self._pools], dim=1)
        pairs = [
            (pool, part.unflatten(1, pool[:, :, 0].shape).permute(1, 2, 0, 3))
            for pool, part in zip(self._pools, columns, strict=True)
        ]
        for pool, staged in pairs if to_host else ():
            staged.copy_(pool.index_select(2, indices))
        for first, at, count in group_runs(host, np.arange(len(host), dtype=np.int32)).tolist():
            on_host, in_buffer = self._host[first : first + count], self._buffer[at : at + count]
            (on_host if to_host else in_buffer).copy_(in_buffer if to_host else on_host, non_blocking=True)
        for pool, staged in () if to_host else pairs:
            pool.index_copy_(2, indices, staged)
