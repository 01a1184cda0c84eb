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

Kind = list[object]  # all that shapes a page's bytes, but for its key and the weights

_THREADS = {"load": "load", "save": "save", "count": "get", "get": "get", "put": "put", "clear": "put"}


class Copier:
    def __init__(
        self, stores: list[Store], host_pages: int, storage: Storage | None, kind: Kind, wake: Callable[[], None]
    ) -> None:
        self._memory = allocate_host(stores, host_pages)
        self._pages, self._storage, self._kind, self._wake = self._memory.numpy(), storage, kind, wake
        self._threads = {name: ThreadPoolExecutor(1, name) for name in _THREADS.values()}
        self.attach(stores)

    def attach(self, stores: list[Store]) -> None:
        self._loads, self._saves = Lane(stores, self._memory), Lane(stores, self._memory)
        for copy in (self._saves.save, self._loads.load):  # a kernel that is used for the first time stalls the GPU
            copy(np.zeros(1, np.int32), np.zeros(1, np.int32))

    def detach(self) -> None:
        del self._loads, self._saves

    def rename(self, weights: str) -> None:
        """With no copy under way."""
        if self._storage:
            self._storage.rename(_identity(weights, self._kind))

    def start(self, copy: Copy) -> Progress:
        progress = Progress()
        self._threads[_THREADS[copy.kind]].submit(self._attempt, copy, progress)
        return progress

    def _attempt(self, copy: Copy, progress: Progress) -> None:
        try:
            progress.pages = self._do(copy)
            progress.dropped = self._storage.take_evicted() if self._storage else []
        except Exception:  # whatever it was, it costs only a recompute
            log.exception("a copy between cache tiers failed")
        progress.over = True
        self._wake()

    def _do(self, copy: Copy) -> int:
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
    ours: Fingerprint,
    weights: str,
    stores: list[Store],
    pages: int,
    address: str,
    wake: Callable[[], None],
) -> tuple[TierPlan, Copier]:
    needed = pages * page_bytes(stores) / GIB + settings.mooncake_store_gib * bool(settings.mooncake_store)
    if needed > (available := min(host.free_memory() / GIB, settings.host_memory or math.inf)):
        cause = f"the host cache and any share of a store take {needed:.1f} GiB, but this rank has {available:.1f}"
        raise StartupError(f"{cause}; lower --host-cache-tokens, --host-cache-ratio or --mooncake-store-gib")
    # How pages travel, and what nodes say to each other, has no bearing on what a page holds.
    layout = [(len(store.bands), [*store.heads]) for store in stores]
    kind: Kind = [ours.model, ours.tokenizer, ours.kv_dtype, ours.page_size, layout]
    storage = open_storage(settings, _identity(weights, kind), page_bytes(stores), address, ours.model)
    plan = TierPlan(pages, settings.cache_write_policy, storage.tier if storage else None)
    return plan, Copier(stores, pages, storage, kind, wake)


def _identity(weights: str, kind: Kind) -> bytes:
    return msgspec.json.encode([weights, *kind])
