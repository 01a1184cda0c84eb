"""KV offloading on one rank: the host cache's memory, and copies between the pool, that memory and storage."""

import logging
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from hashlib import sha256

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvrelay import host
from kvrelay.engine.devices import upload
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.sizing import STAGING_BYTES
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import TaskProgress, TierCopy
from kvrelay.protocol.pages import Pages
from kvrelay.scheduler.cache_tiers import TierConfig
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage.base import Storage
from kvrelay.storage.disk import DiskStorage
from kvrelay.storage.mooncake_store import MooncakeStore
from kvrelay.transfer.layout import group_runs

log = logging.getLogger(__name__)

_THREAD_BY_KIND = {"load": "load", "save": "save", "count": "get", "get": "get", "put": "put", "clear": "put"}

PageFormat = list[object]  # everything that determines a page's bytes, apart from its key and the weights


def page_bytes(stores: list[CacheStore]) -> int:
    """The size of one page on this rank, over all stores."""
    return sum(store.pages[:, :, 0].numel() for store in stores)


def allocate_host_cache(stores: list[CacheStore], pages: int) -> Tensor:
    """Pinned host memory as [page, byte]. A page is contiguous, so it crosses PCIe or goes to a file in one piece."""
    memory = torch.empty(pages, page_bytes(stores), dtype=torch.uint8)
    size, pool = memory.numel(), stores[0].pages
    if pool.is_cuda:  # torch's own pinned allocator would round the size up to a power of two
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(memory.data_ptr(), size, 0)):
            raise StartupError(f"cannot pin {size / GIB:.1f} GiB for the host cache: CUDA error {error}")
        weakref.finalize(memory.untyped_storage(), runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


class HostCopyStream:
    """Blocking copies between the host cache and the KV pool, on a CUDA stream of their own. For one thread.

    Whole pages cross PCIe to a staging buffer on the device, where scattering them over the pool costs little.
    """

    def __init__(self, stores: list[CacheStore], memory: Tensor) -> None:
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


class TierCopier:
    """One rank's KV copies between cache tiers. Each direction has a thread of its own."""

    def __init__(
        self,
        stores: list[CacheStore],
        host_pages: int,
        storage: Storage | None,
        page_format: PageFormat,
        wake: Callable[[], None],
    ) -> None:
        self._memory = allocate_host_cache(stores, host_pages)
        self._pages, self._storage, self._page_format, self._wake = self._memory.numpy(), storage, page_format, wake
        self._threads = {name: ThreadPoolExecutor(1, name) for name in _THREAD_BY_KIND.values()}
        self.attach(stores)

    def attach(self, stores: list[CacheStore]) -> None:
        """Binds the copier to a newly allocated KV pool."""
        self._loads, self._saves = HostCopyStream(stores, self._memory), HostCopyStream(stores, self._memory)
        for copy in (self._saves.save, self._loads.load):  # warm-up: a kernel's first launch stalls the GPU
            copy(np.zeros(1, np.int32), np.zeros(1, np.int32))

    def detach(self) -> None:
        """Drops all references to the KV pool, so that it can be freed."""
        del self._loads, self._saves

    def set_weights_digest(self, weights: str) -> None:
        """Switches storage to the pages of another version of the weights. No copy may be under way."""
        if self._storage:
            self._storage.set_identity(_storage_identity(weights, self._page_format))

    def start(self, copy: TierCopy) -> TaskProgress:
        progress = TaskProgress()
        self._threads[_THREAD_BY_KIND[copy.kind]].submit(self._run, copy, progress)
        return progress

    def _run(self, copy: TierCopy, progress: TaskProgress) -> None:
        try:
            progress.pages = self._copy(copy)
            progress.dropped = self._storage.take_evicted() if self._storage else []
        except Exception:  # any failure here costs only a recompute
            log.exception("a copy between cache tiers failed")
        progress.over = True
        self._wake()

    def _copy(self, copy: TierCopy) -> int:
        """Returns how many of the leading pages were copied or found."""
        if copy.kind in ("load", "save"):
            (self._loads.load if copy.kind == "load" else self._saves.save)(copy.host, copy.pages)
            return len(copy.host)
        assert self._storage is not None
        if copy.kind == "clear":
            return int(self._storage.clear())  # the ranks agree on the lowest count, so 1 means that all have succeeded
        if copy.kind == "count":
            return self._storage.count(copy.digests)
        pages = [self._pages[page] for page in copy.host]
        return (self._storage.get if copy.kind == "get" else self._storage.put)(copy.digests, pages)


def open_tiers(
    settings: NodeSettings,
    fingerprint: Fingerprint,
    weights_digest: str,
    stores: list[CacheStore],
    pages: int,
    address: str,
    wake: Callable[[], None],
) -> tuple[TierConfig, TierCopier]:
    """Allocates a host cache of `pages` pages, and opens the storage below it if the settings name one."""
    needed = pages * page_bytes(stores) / GIB + settings.mooncake_store_gib * bool(settings.mooncake_store)
    if needed > (available := min(host.free_memory() / GIB, settings.host_memory or math.inf)):
        cause = f"the host cache and any share of a store take {needed:.1f} GiB, but this rank has {available:.1f}"
        raise StartupError(f"{cause}; lower --host-cache-tokens, --host-cache-ratio or --mooncake-store-gib")
    # The transfer backend and the protocol version are left out, as they do not affect a page's contents.
    layout = [(len(store.bands), [*store.heads]) for store in stores]
    model = fingerprint.model
    page_format: PageFormat = [model, fingerprint.tokenizer, fingerprint.kv_dtype, fingerprint.page_size, layout]
    storage = open_storage(settings, _storage_identity(weights_digest, page_format), page_bytes(stores), address, model)
    config = TierConfig(pages, settings.cache_write_policy, storage.tier if storage else None)
    return config, TierCopier(stores, pages, storage, page_format, wake)


def open_storage(
    settings: NodeSettings, identity: bytes, page_bytes: int, host: str, model: str = ""
) -> Storage | None:
    """The storage that the settings name, if any.

    `identity` is everything but the key that determines a page's bytes: the weights, the fingerprint and this rank's
    heads. `model` is the same for all versions of the weights, and says which pages a flush removes.
    """
    model = sha256(model.encode()).hexdigest()[:16]
    if settings.disk_cache and settings.mooncake_store:
        raise StartupError("give --disk-cache or --mooncake-store, not both")
    if settings.disk_cache:
        return DiskStorage(settings.disk_cache, int(settings.disk_cache_gib * GIB), model, identity, page_bytes)
    if settings.mooncake_store:
        return MooncakeStore(settings, model, identity, page_bytes, host)
    return None


def _storage_identity(weights_digest: str, page_format: PageFormat) -> bytes:
    return msgspec.json.encode([weights_digest, *page_format])
