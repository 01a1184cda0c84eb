"""One rank's copies between its pool, host memory and storage. Reads and writes have threads of their own."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from kvrelay import host
from kvrelay.engine.kv_memory import Store
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Copy
from kvrelay.scheduler.tiers import TierPlan
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage.base import Storage
from kvrelay.storage.opening import open_storage
from kvrelay.transfer.host_pool import Lane, allocate_host, page_bytes
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)

Kind = list[object]  # everything that determines a page's bytes, apart from its key and the weights

_THREAD_BY_KIND = {"load": "load", "save": "save", "count": "get", "get": "get", "put": "put", "clear": "put"}


class Copier:
    """One rank's KV copies between cache tiers. Each direction has a thread of its own."""

    def __init__(
        self, stores: list[Store], host_pages: int, storage: Storage | None, page_format: Kind, wake: Callable[[], None]
    ) -> None:
        self._memory = allocate_host(stores, host_pages)
        self._pages, self._storage, self._page_format, self._wake = self._memory.numpy(), storage, page_format, wake
        self._threads = {name: ThreadPoolExecutor(1, name) for name in _THREAD_BY_KIND.values()}
        self.attach(stores)

    def attach(self, stores: list[Store]) -> None:
        """Binds the copier to a newly allocated KV pool."""
        self._loads, self._saves = Lane(stores, self._memory), Lane(stores, self._memory)
        for copy in (self._saves.save, self._loads.load):  # warm-up: a kernel's first launch stalls the GPU
            copy(np.zeros(1, np.int32), np.zeros(1, np.int32))

    def detach(self) -> None:
        """Drops all references to the KV pool, so that it can be freed."""
        del self._loads, self._saves

    def rename(self, weights: str) -> None:
        """Switches storage to the pages of another version of the weights. No copy may be under way."""
        if self._storage:
            self._storage.rename(_storage_identity(weights, self._page_format))

    def start(self, copy: Copy) -> Progress:
        progress = Progress()
        self._threads[_THREAD_BY_KIND[copy.kind]].submit(self._run, copy, progress)
        return progress

    def _run(self, copy: Copy, progress: Progress) -> None:
        try:
            progress.pages = self._copy(copy)
            progress.dropped = self._storage.take_evicted() if self._storage else []
        except Exception:  # any failure here costs only a recompute
            log.exception("a copy between cache tiers failed")
        progress.over = True
        self._wake()

    def _copy(self, copy: Copy) -> int:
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
    stores: list[Store],
    pages: int,
    address: str,
    wake: Callable[[], None],
) -> tuple[TierPlan, Copier]:
    """Allocates a host cache of `pages` pages, and opens the storage below it if the settings name one."""
    needed = pages * page_bytes(stores) / GIB + settings.mooncake_store_gib * bool(settings.mooncake_store)
    if needed > (available := min(host.free_memory() / GIB, settings.host_memory or math.inf)):
        cause = f"the host cache and any share of a store take {needed:.1f} GiB, but this rank has {available:.1f}"
        raise StartupError(f"{cause}; lower --host-cache-tokens, --host-cache-ratio or --mooncake-store-gib")
    # The transfer backend and the protocol version are left out, as they do not affect a page's contents.
    layout = [(len(store.bands), [*store.heads]) for store in stores]
    page_format: Kind = [fingerprint.model, fingerprint.tokenizer, fingerprint.kv_dtype, fingerprint.page_size, layout]
    storage = open_storage(
        settings, _storage_identity(weights_digest, page_format), page_bytes(stores), address, fingerprint.model
    )
    plan = TierPlan(pages, settings.cache_write_policy, storage.tier if storage else None)
    return plan, Copier(stores, pages, storage, page_format, wake)


def _storage_identity(weights_digest: str, page_format: Kind) -> bytes:
    return msgspec.json.encode([weights_digest, *page_format])
