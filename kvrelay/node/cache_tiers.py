"""KV offloading on one rank: the size of the host cache, its storage, and the threads that copy between tiers."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import NamedTuple

import msgspec
import torch

from kvrelay import host
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.sizing import EngineSizes, HostPageLayout, has_default_host_cache, host_cache_tokens
from kvrelay.node.host_memory import HostCopyStream, HostMemory
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import TaskProgress, TierCopy
from kvrelay.scheduler.tier_copies import TierConfig
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage.base import Storage
from kvrelay.storage.disk import DiskStorage
from kvrelay.storage.mooncake_store import MooncakeStore

log = logging.getLogger(__name__)

_THREAD_BY_KIND = {"load": "load", "save": "save", "grow": "resize", "trim": "resize", "put": "put", "clear": "put"}
_THREAD_BY_KIND |= dict.fromkeys(("count", "find", "get"), "get")

# The default host cache grows by segments, to a share of the rank's host memory or a multiple of its pools.
_SEGMENT_BYTES = 2**28
_DEFAULT_SHARE, _DEFAULT_RATIO = 1 / 2, 4
# Pinned memory cannot be swapped, so it grows only while the first share of all memory is free, and shrinks to keep the
# second free. Shares of what is free would not do: each node that starts later would leave less.
_FREE_TO_GROW, _KEPT_FREE = 1 / 3, 1 / 4

PageFormat = list[object]  # everything that determines a page's bytes, apart from its key and the weights


class HostCacheSize(NamedTuple):
    layout: HostPageLayout
    pages: int
    grows: bool  # it is the default one, and has no memory at first


def host_cache_size(
    settings: NodeSettings, sizes: EngineSizes, stores: list[CacheStore], ranks: RankGroup
) -> HostCacheSize:
    """The size of this rank's host cache. Beside a number of tokens, state pools get room in proportion."""
    pools = [sizes.pages, *(group.pages for group in sizes.state_groups)]
    page_bytes = [sum(s.pages[:, :, 0].numel() for s in stores if s.group == group) for group in range(len(pools))]
    # Pipeline stages differ in their pages, but the scheduler counts one kind of host page.
    layout = HostPageLayout.of([*map(max, zip(*ranks.exchange_at_startup("page bytes", page_bytes), strict=True))])
    of_pools = sum(pages * parts for pages, parts in zip(pools, layout.parts, strict=True))
    if not has_default_host_cache(settings, sizes.device):
        pool_tokens = sizes.pages * sizes.page_size
        return HostCacheSize(layout, -(-host_cache_tokens(settings, pool_tokens) * of_pools // pool_tokens), False)
    # A node that `kvrelay up` has not placed may have a neighbour on each of the host's GPUs.
    share = (
        host.free_memory() / torch.cuda.device_count() if settings.host_memory is None else settings.host_memory * GIB
    )
    pages = int(min(share, host.free_memory()) * _DEFAULT_SHARE) // layout.page_bytes
    return HostCacheSize(layout, min(pages, _DEFAULT_RATIO * of_pools), grows=True)


class TierCopier:
    """One rank's KV copies between cache tiers. Each direction has a thread of its own."""

    def __init__(
        self,
        stores: list[CacheStore],
        size: HostCacheSize,
        storage: Storage | None,
        page_format: PageFormat,
        wake: Callable[[], None],
    ) -> None:
        self._size = size
        segment_pages = min(size.pages, -(-_SEGMENT_BYTES // size.layout.page_bytes)) if size.grows else size.pages
        self._memory = HostMemory(size.layout.page_bytes, segment_pages, stores[0].pages.device)
        if not size.grows:
            self._memory.add_segment()
        self._storage, self._page_format, self._wake = storage, page_format, wake
        self._threads = {name: ThreadPoolExecutor(1, name) for name in _THREAD_BY_KIND.values()}
        self.attach(stores)

    def attach(self, stores: list[CacheStore]) -> None:
        """Binds the copier to a newly allocated KV pool."""
        self._loads, self._saves = (
            HostCopyStream(stores, self._memory, self._size.layout, self._size.pages) for _ in range(2)
        )
        self._loads.warm_up()

    def detach(self) -> None:
        """Drops all references to the KV pool, so that it can be freed."""
        del self._loads, self._saves

    def release_host_memory(self) -> None:
        """Frees the default host cache, which no later incarnation would find anything in."""
        if self._size.grows:
            self._memory.trim(0)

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
            (self._loads if copy.kind == "load" else self._saves).copy(copy.host, copy.pages, copy.kind == "save")
            return len(copy.host)
        if copy.kind in ("grow", "trim"):
            return self._resize(copy.kept, may_grow=copy.kind == "grow")
        assert self._storage is not None
        if copy.kind == "clear":
            return int(self._storage.clear())  # the ranks agree on the lowest count, so 1 means that all have succeeded
        if copy.kind == "count":
            return self._storage.count(copy.digests)
        if copy.kind == "find":
            return _end_of_last_run(self._storage.contains(copy.digests), copy.run)
        pages = [self._memory.page(page) for page in copy.host.tolist()]
        return (self._storage.get if copy.kind == "get" else self._storage.put)(copy.digests, pages)

    def _resize(self, kept: int, may_grow: bool) -> int:
        """Returns how many of its pages the default host cache may go on to use."""
        memory = self._memory
        memory.trim(kept)
        free, total = host.free_memory(), host.total_memory()
        # With fewer pages than are kept, it has been released, and the scheduler must first forget their contents.
        if may_grow and kept <= memory.pages < self._size.pages and free - memory.segment_bytes > total * _FREE_TO_GROW:
            try:
                memory.add_segment()
            except (OSError, StartupError) as error:
                log.warning("the host cache cannot grow: %s", error)
        lacking_segments = max(0, math.ceil((total * _KEPT_FREE - free) / memory.segment_bytes))
        return max(0, memory.pages - lacking_segments * memory.segment_pages)


def open_tiers(
    settings: NodeSettings,
    fingerprint: Fingerprint,
    weights_digest: str,
    stores: list[CacheStore],
    size: HostCacheSize,
    address: str,
    wake: Callable[[], None],
) -> tuple[TierConfig, TierCopier]:
    """Allocates a host cache, and opens the storage below it if the settings name one."""
    page_bytes = size.layout.page_bytes
    needed = size.pages * page_bytes / GIB + settings.mooncake_store_gib * bool(settings.mooncake_store)
    if not size.grows and needed > (available := min(host.free_memory() / GIB, settings.host_memory or math.inf)):
        cause = f"the host cache and any share of a store take {needed:.1f} GiB, but this rank has {available:.1f}"
        raise StartupError(f"{cause}; lower --host-cache-tokens, --host-cache-ratio or --mooncake-store-gib")
    # The transfer backend and the protocol version are left out, as they do not affect a page's contents.
    layout: list[object] = [(len(store.bands), [*store.heads]) for store in stores]
    layout += [(store.number, [*store.layers], size.layout) for store in stores if store.number is not None]
    model = fingerprint.model
    page_format: PageFormat = [model, fingerprint.tokenizer, fingerprint.kv_dtype, fingerprint.page_size, layout]
    storage = open_storage(settings, _storage_identity(weights_digest, page_format), page_bytes, address, model)
    policy = settings.cache_write_policy or ("write_back" if size.grows else "write_through")
    config = TierConfig(size.pages, policy, storage.tier if storage else None, size.layout.parts, size.grows)
    return config, TierCopier(stores, size, storage, page_format, wake)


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


def _end_of_last_run(is_stored: list[bool], length: int) -> int:
    """Where the last run of `length` stored pages ends. A run from the first page on may be shorter."""
    return next((end for end in range(len(is_stored), 0, -1) if all(is_stored[max(0, end - length) : end])), 0)


def _storage_identity(weights_digest: str, page_format: PageFormat) -> bytes:
    return msgspec.json.encode([weights_digest, *page_format])
