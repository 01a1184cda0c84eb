"""The host cache's memory on one rank, and the copies between that memory and the device's pools."""

import math
import mmap
import weakref
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.sizing import STAGING_BYTES, HostPageLayout
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.pages import Pages, PageSet
from kvrelay.settings import GIB
from kvrelay.transfer.layout import group_runs

# By their bytes. Torch gathers one element in each thread, so wide ones take less of the GPU from the steps.
_WORDS = {4: torch.int32, 8: torch.int64, 16: torch.complex128}


class HostMemory:
    """Host pages, pinned if the device is a GPU. A page is contiguous, so it crosses PCIe or goes to a file whole.

    The memory comes in equal segments, so that one thread can add and free some while others use the rest.
    """

    def __init__(self, page_bytes: int, segment_pages: int, device: torch.device) -> None:
        self.segment_pages, self.segment_bytes = segment_pages, segment_pages * page_bytes
        self._device, self._segments = device, list[Tensor]()

    @property
    def pages(self) -> int:
        return len(self._segments) * self.segment_pages

    def add_segment(self) -> None:
        mapping = mmap.mmap(-1, self.segment_bytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # huge pages are quicker to fault in and to pin, but a kernel may lack them
            mapping.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(mapping, np.uint8)
        memory = torch.from_numpy(array).view(self.segment_pages, -1)
        if self._device.type == "cuda":  # torch's own pinned allocator would round the size up to a power of two
            array[:: mmap.PAGESIZE].fill(0)  # so that the page faults are not taken under the CUDA driver's lock
            runtime = torch.cuda.cudart()
            with torch.cuda.device(self._device):
                if error := int(runtime.cudaHostRegister(memory.data_ptr(), array.size, 0)):
                    raise StartupError(f"cannot pin {array.size / GIB:.1f} GiB for the host cache: CUDA error {error}")
            weakref.finalize(array, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
        self._segments.append(memory)

    def trim(self, pages: int) -> None:
        """Gives back the segments that have none of the first `pages`."""
        del self._segments[-(-pages // self.segment_pages) :]

    def page(self, number: int) -> NDArray[np.uint8]:
        segment, row = divmod(number, self.segment_pages)
        return self._segments[segment][row].numpy()

    def runs(self, pages: Pages) -> Iterator[tuple[slice, Tensor]]:
        """The contiguous parts of these pages: where each is among them, and its memory as [page, byte]."""
        size = self.segment_pages
        spaced = pages + pages // size  # with a gap after each segment, at which a run ends
        for first, at, count in group_runs(spaced, np.arange(len(pages), dtype=np.int32)).tolist():
            segment, row = divmod(first, size + 1)
            yield slice(at, at + count), self._segments[segment][row : row + count]


class HostCopyStream:
    """Blocking copies between the host cache and the pools, on a CUDA stream of their own. For one thread.

    Whole pages cross PCIe to a staging buffer on the device, where scattering them over a pool costs little.
    """

    def __init__(self, stores: list[CacheStore], memory: HostMemory, layout: HostPageLayout, most_pages: int) -> None:
        self._memory, self._parts, device = memory, layout.parts, stores[0].pages.device
        self._word = _WORDS[math.gcd(max(_WORDS), layout.page_bytes, *(store.pages.shape[3] for store in stores))]
        self._pools = [
            [store.pages.view(self._word) for store in stores if store.group == group]
            for group in range(len(layout.parts))
        ]
        pages = max(min(most_pages, STAGING_BYTES // layout.page_bytes), *layout.parts)
        self._buffer = torch.zeros(pages, layout.page_bytes, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def copy(self, host: Pages, pages: PageSet, to_host: bool) -> None:
        """`host` has the parts of each page of each cache group, in order."""
        stream = self._stream
        with torch.cuda.stream(stream) if stream else nullcontext():
            if stream:
                stream.wait_stream(torch.cuda.default_stream(stream.device))  # on which transfers land
            for group, own in enumerate(pages.by_group):
                parts, indices = self._parts[group], upload(own.astype(np.int64), self._buffer.device)
                for batch in indices.split(len(self._buffer) // parts) if len(own) else ():
                    self._stage(self._pools[group], host[: len(batch) * parts], batch, to_host)
                    host = host[len(batch) * parts :]
            if stream:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def warm_up(self) -> None:
        """Launches each kernel once, as a first launch stalls the GPU. No page changes."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            first = torch.zeros(1, dtype=torch.int64, device=self._buffer.device)
            for pools, parts in zip(self._pools, self._parts, strict=True):
                for pool, staged in self._views(pools, parts, 1):
                    pool.index_copy_(2, first, staged.copy_(pool.index_select(2, first)))
        if self._stream:
            self._stream.synchronize()

    def _stage(self, pools: list[Tensor], host: Pages, indices: Tensor, to_host: bool) -> None:
        pairs = self._views(pools, len(host), len(indices))
        for pool, staged in pairs if to_host else ():
            staged.copy_(pool.index_select(2, indices))
        for rows, on_host in self._memory.runs(host):
            in_buffer = self._buffer[rows]
            (on_host if to_host else in_buffer).copy_(in_buffer if to_host else on_host, non_blocking=True)
        for pool, staged in () if to_host else pairs:
            pool.index_copy_(2, indices, staged)

    def _views(self, pools: list[Tensor], host_pages: int, pages: int) -> list[tuple[Tensor, Tensor]]:
        """Each store's memory, with the part of the staging buffer that has its share of that many pages."""
        rows, start, pairs = self._buffer[:host_pages].view(self._word).view(pages, -1), 0, []
        for pool in pools:
            page = pool[:, :, 0]
            pairs.append((pool, rows[:, start : start + page.numel()].unflatten(1, page.shape).permute(1, 2, 0, 3)))
            start += page.numel()
        return pairs
