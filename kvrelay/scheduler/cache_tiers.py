"""The hierarchical prefix cache: offloading KV pages to host memory and storage, and loading them back.

The ranks make each copy as a task, beside the steps. Whatever goes wrong with one, its pages are simply a cache miss.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvrelay.kvcache.host_cache import HostCache
from kvrelay.kvcache.pool import KvAllocation, PagePool
from kvrelay.kvcache.state_pool import StatePool
from kvrelay.protocol.events import TaskOutcome, TierCopy
from kvrelay.protocol.pages import NO_PAGES, CacheChange, PageKeys, Pages, PageSet, digests, keys_from_digests
from kvrelay.protocol.stats import Counters, HostCacheTokens, StepTimeModel
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.storage_prefetch import StoragePrefetcher
from kvrelay.scheduler.tier_copies import HostLookup, PendingCopies, TierConfig

_WRITE_BACK_SHARE = 1 / 8  # of a pool, that is kept free or saved, so that few evictions wait for a copy
_PUT_SHARE = 1 / 2  # of the host's pages, that may wait for storage. Beyond that, pages are not stored.
_SPARE_SHARE = 1 / 4  # of a pool, for which a growing host cache keeps free pages
_GROWTH_PAUSE = 60.0  # seconds, after the host has had no memory to give
_TRIM_INTERVAL = 0.5  # seconds between checks of whether the host needs memory back


class Load(NamedTuple):
    """A load from host memory, which a sequence waits for."""

    sequence: Sequence
    end: int  # the tokens that it then has
    gained: int  # how many of those the pools alone would not have given it
    names: list[bytes]  # of the host pages


class CacheTiers:
    """Decides which pages are saved to host memory and storage, and when a sequence waits for pages from them."""

    def __init__(self, config: TierConfig, pool: PagePool, step_times: StepTimeModel, counters: Counters) -> None:
        self.loading: dict[int, Load] = {}  # by its copy's id
        self._config, self._pool, self._step_times = config, pool, step_times
        self._host = host = HostCache(config.host_pages, pool)
        host.resize(0 if config.grows else config.host_pages)
        self.copies, self._lookup = PendingCopies(host), HostLookup(config, pool, host)
        self._fetches = (
            StoragePrefetcher(config, pool, host, self.copies, step_times, counters) if config.storage else None
        )
        self._pools: list[PagePool | StatePool] = [pool, *pool.state_pools]  # by cache group
        self._next_growth, self._next_trim, self._is_resizing = 0.0, 0.0, False
        self._saving: set[bytes] = set()
        self._scanned_at = -1
        self.clear_has_failed = False  # the latest flush has left pages in storage

    @property
    def is_copying(self) -> bool:
        """Whether any copy under way reads or writes pages."""
        return len(self.copies) > len(self.copies.of_kind("clear")) + self._is_resizing

    @property
    def host_tokens(self) -> HostCacheTokens:
        host, size = self._host, self._pool.page_size
        return HostCacheTokens(total=host.pages * size, used=(host.pages - host.free_pages) * size)

    def can_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._host.pages * self._pool.page_size

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens are cached, in the pools or in host memory."""
        return self._lookup.match(sequence).resumable * self._pool.page_size

    def advance(self, waiting: Iterable[Sequence], now: float) -> None:
        if self._fetches:
            self._fetches.ready(waiting, now)
        if self._config.grows and not self._is_resizing:
            self._start_resize(now)
        if self._config.policy == "write_back" and self._scanned_at != self._pool.version:
            self._scanned_at = self._pool.version
            self._write_back(int(self._pool.pages * _WRITE_BACK_SHARE))
            for group, pool in enumerate(self._pool.state_pools, 1):
                if self._host.pages and (names := pool.offer(math.ceil(pool.pages * _WRITE_BACK_SHARE))):
                    self._save_states(group, keys_from_digests(names, self._pool.page_size))

    def first_ready(self, waiting: Iterable[Sequence], now: float) -> Sequence | None:
        """The first waiting sequence whose pages are not on their way from storage."""
        return next(iter(self._fetches.ready(waiting, now) if self._fetches else waiting), None)

    def may_evict(self, pages: int) -> bool:
        """Whether allocating that many pages would spare all that are being saved. A save takes milliseconds."""
        if self._config.policy == "write_back":
            self._write_back(pages)
        saves = [copy.pages.main for copy in self.copies.of_kind("save")]
        evicted = [node.pages for node in self._pool.eviction_candidates(pages)] if saves else []
        return not (evicted and np.isin(np.concatenate(saves), np.concatenate(evicted)).any())

    def tokens_to_load(self, sequence: Sequence, in_pools: int) -> int:
        """The tokens that a load would bring a sequence up to, from `in_pools`. 0 if computing them would be faster."""
        local = self._lookup.match(sequence)
        sequence.shared_pages = max(sequence.shared_pages, local.in_host)
        tokens = local.resumable * self._pool.page_size
        return tokens if tokens > in_pools and self._step_times.beats_prefill(self._step_times.host) else 0

    def load(self, sequence: Sequence, end: int, gained: int, now: float) -> None:
        """Starts to fill a new allocation from host memory, up to `tokens_to_load`."""
        allocation = sequence.allocation
        assert allocation is not None
        keys, main = allocation.chain.keys(end // self._pool.page_size), slice(allocation.prefix.depth, None)
        by_group = [keys[main], *(keys[list(state.awaited)] for state in allocation.states)]
        names = digests(np.concatenate([self._config.host_keys(*each) for each in enumerate(by_group)]))
        self._host.touch(digests(keys) + names)
        self._host.pin(host := self._host.match(names))
        copy = TierCopy("load", host, allocation.awaited(slice(main.start, len(keys))))
        self.copies.start(copy, lambda done, ended: self._step_times.host.add_load(gained * bool(done), now, ended))
        self.loading[id(copy)] = Load(sequence, end, gained, names)

    def released(self, sequence: Sequence, allocation: KvAllocation) -> None:
        """Saves a released sequence's pages by the write policy, as the pools may now evict them."""
        if not self._pool.is_in_current_tree(allocation):
            return
        depth, policy = allocation.prefix.depth, self._config.policy if sequence.ended else "write_through"
        saved = {"write_through": depth, "selective": allocation.hit_pages, "write_back": 0}[policy]
        # A prompt that mostly went on from an earlier one is a turn of a conversation, which is expected to go on.
        will_return = allocation.prefix.will_return = 2 * sequence.cached_tokens >= sequence.prompt_length
        keys = allocation.chain.keys(depth)
        if policy != "write_back":
            self._save(0, keys, allocation.prefix.prefix_pages()[:saved], will_return)
        last = depth if will_return else saved
        for group, state in enumerate(allocation.states, 1):
            ends = (end * self._pool.page_size for end in {*state.checkpoints.likely, depth} if end <= last)
            indices = sorted({index for end in ends for index in state.pool.retention.needed(end)}, reverse=True)
            self._save_states(group, keys[indices], will_return)

    def finish(self, outcome: TaskOutcome, now: float) -> Load | None:
        """Completes a copy, and returns it if it was a load."""
        self.copies.finish(outcome, now)
        assert isinstance(outcome.task, TierCopy)
        if outcome.task.kind == "clear":
            self.clear_has_failed = not outcome.pages
        elif outcome.task.kind in ("grow", "trim"):
            self._finish_resize(outcome.task, outcome.pages, now)
        if outcome.dropped and self._config.storage:
            dropped = keys_from_digests(outcome.dropped, self._pool.page_size)
            self._pool.changes.append(CacheChange("removed", self._config.storage, dropped))
        load = self.loading.pop(id(outcome.task), None)
        if load and not outcome.pages:
            self._host.remove(load.names)
        elif load and self._config.policy == "write_back":
            self._host.demote(load.names)  # the pools have them now, and will offer them again
        return load

    def flush(self, clears_storage: bool) -> None:
        self.copies.void()
        self._saving.clear()
        self._host.clear()
        if self._config.storage and clears_storage:
            self.copies.start(TierCopy("clear"))

    def audit(self) -> None:
        self._host.audit(self.copies.pinned_pages)

    def _start_resize(self, now: float) -> None:
        grows = self._host.pages < self._config.host_pages and now >= self._next_growth and self._needs_memory()
        if grows or now >= self._next_trim:
            self._is_resizing = True
            self.copies.start(TierCopy("grow" if grows else "trim", kept=self._host.extent))

    def _finish_resize(self, copy: TierCopy, affordable: int, now: float) -> None:
        """Pages are dropped here first. Their memory goes back with a later `trim`, once no copy uses them."""
        host = self._host
        pages = min(affordable, self._config.host_pages if copy.kind == "grow" else host.pages)
        if pages < host.pages or (copy.kind == "grow" and pages == host.pages):
            self._next_growth = now + _GROWTH_PAUSE
        self._is_resizing, self._next_trim = False, now if pages < host.pages else now + _TRIM_INTERVAL
        host.resize(pages)

    def _needs_memory(self) -> bool:
        """With `write_back`, nothing is saved from a pool that is still half empty."""
        pools, saves_at_once = zip(self._pools, self._config.parts, strict=True), self._config.policy != "write_back"
        filling = sum(pool.pages * parts for pool, parts in pools if saves_at_once or pool.free_pages < pool.pages / 2)
        return self._host.free_pages < filling * _SPARE_SHARE

    def _write_back(self, pages: int) -> None:
        for node in self._pool.eviction_candidates(pages) if self._host.pages else ():
            if not node.is_offered:
                for saved in node.path():  # a prompt has a node for each chunk, and is saved once for all of them
                    saved.is_offered = True
                self._save(0, node.prefix_keys(), node.prefix_pages(), node.will_return)

    def _save_states(self, group: int, keys: PageKeys, will_return: bool = False) -> None:
        """Saves those of a state pool's pages with these keys that it still has."""
        pages = list(map(self._pool.state_pools[group - 1].find, digests(keys)))
        if cached := [at for at, page in enumerate(pages) if page is not None]:
            self._save(group, keys[cached], np.array([pages[at] for at in cached], np.int32), will_return)

    def _save(self, group: int, keys: PageKeys, pages: Pages, will_return: bool) -> None:
        """Copies a cache group's `pages`, which have the first of `keys`, to the host.

        They are not pinned; any evicted are discarded.
        """
        parts, eviction_counts = self._config.parts[group], self._pools[group].eviction_counts
        keys = self._config.host_keys(group, keys[: self._host.pages // parts])
        self._host.touch(names := digests(keys), will_return)
        is_lacking = ~self._host.contains(names) & ~np.fromiter(map(self._saving.__contains__, names), np.bool_)
        lacking = np.flatnonzero(is_lacking.reshape(-1, parts)[: len(pages)].any(axis=1))
        host = self._host.allocate(len(lacking) * parts)
        if odd := len(host) % parts:
            self._host.unpin(host[-odd:])
        lacking, host = lacking[: len(host) // parts], host[: len(host) - odd]
        if not len(host):
            self._put(keys, names)
            return
        new, pages = keys[(lacking[:, None] * parts + np.arange(parts)).ravel()], pages[lacking]
        evictions = eviction_counts[pages]
        self._saving.update(new_names := digests(new))

        def on_copied(done: int, _now: float) -> None:
            self._saving.difference_update(new_names)
            intact = np.flatnonzero((eviction_counts[pages] == evictions).repeat(parts)) if done else NO_PAGES
            self._host.insert(new[intact], host[intact])
            self._host.touch(names, will_return)
            self._put(keys, names)

        main, *states = *[NO_PAGES] * group, pages
        self.copies.start(TierCopy("save", host, PageSet(main, tuple(states))), on_copied)

    def _put(self, keys: PageKeys, names: list[bytes]) -> None:
        """Writes a whole prefix to storage, which may have lost its start.

        Pages that it has are only marked as used.
        """
        behind = sum(len(copy.host) for copy in self.copies.of_kind("put"))
        if (
            (tier := self._config.storage)
            and behind <= self._host.pages * _PUT_SHARE
            and len(host := self._host.match(names))
        ):

            def on_copied(done: int, _now: float) -> None:
                self._pool.changes += [CacheChange("stored", tier, keys[:done])] if done else []

            self._host.pin(host)
            self.copies.start(TierCopy("put", host, digests=names[: len(host)]), on_copied)
