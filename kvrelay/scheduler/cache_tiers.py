"""The hierarchical prefix cache: offloading KV pages to host memory and storage, and loading them back.

The ranks make each copy as a task, beside the steps. Whatever goes wrong with one, its pages are simply a cache miss.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Literal

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.pool import KvAllocation, PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import TaskOutcome, TierCopy
from kvrelay.protocol.pages import NO_PAGES, CacheChange, PageKeys, Pages, Tier, blank_keys, digests, keys_from_digests
from kvrelay.protocol.stats import Counters, StepTimeModel
from kvrelay.scheduler.sequence import Sequence, matchable_keys, matchable_tokens

_LOOK_AHEAD = 16  # sequences; and together they may take half of the host's pages
_MIN_FETCH_SECONDS = 1.0  # seconds that a sequence waits for storage, if its prompt takes less

_WRITE_BACK_SHARE = 1 / 8  # of the pool, that is kept free or saved, so that few evictions wait for a copy
_PUT_SHARE = 1 / 2  # of the host's pages, that may wait for storage. Beyond that, pages are not stored.


WritePolicy = Literal["write_through", "selective", "write_back"]


OnCopied = Callable[[int, float], None]  # is called with the number of pages that were copied, and the time


@dataclass(frozen=True, slots=True)
class TierConfig:
    host_pages: int
    policy: WritePolicy = "write_through"
    storage: Tier | None = None


class HostCache:
    """The host memory tier: an LRU map from digests to pages. A page is free once it is neither cached nor pinned."""

    def __init__(self, pages: int, pool: PagePool) -> None:
        self.pages, self._pool, self._allocator = pages, pool, PageAllocator(pages)
        self._entries: OrderedDict[bytes, int] = OrderedDict()
        self._keys, self._refcounts = blank_keys(pages, pool.page_size), np.zeros(pages, np.int32)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    def match(self, names: list[bytes]) -> Pages:
        """The pages of the longest cached prefix of these digests."""
        return np.array([self._entries[name] for name in takewhile(self._entries.__contains__, names)], np.int32)

    def touch(self, names: list[bytes]) -> None:
        """Marks pages as used. The first is marked last, as a page is of no use without those before it."""
        for name in filter(self._entries.__contains__, reversed(names)):
            self._entries.move_to_end(name)

    def allocate(self, count: int) -> Pages:
        """Evicts as needed, and returns pinned pages: fewer than `count` if copies pin the rest."""
        unpinned = (name for name, page in self._entries.items() if self._refcounts[page] == 1)
        if victims := list(islice(unpinned, max(0, count - self._allocator.free_count))):
            evicted = np.array([self._entries.pop(name) for name in victims], np.int32)
            self._pool.changes.append(CacheChange("removed", "CPU_PINNED", self._keys[evicted]))
            self.unpin(evicted)
        pages = self._allocator.allocate(min(count, self._allocator.free_count))
        self.pin(pages)
        return pages

    def insert(self, keys: PageKeys, pages: Pages) -> None:
        names = digests(keys)
        new = [index for index, name in enumerate(names) if name not in self._entries]
        self._entries.update((names[index], int(pages[index])) for index in new)
        self._keys[pages[new]] = keys[new]
        self.pin(pages[new])
        if new:
            self._pool.changes.append(CacheChange("stored", "CPU_PINNED", keys[new]))

    def pin(self, pages: Pages) -> None:
        self._refcounts[pages] += 1

    def unpin(self, pages: Pages) -> None:
        self._refcounts[pages] -= 1
        self._allocator.free(pages[self._refcounts[pages] == 0])

    def clear(self) -> None:
        self.unpin(np.array(list(self._entries.values()), np.int32))
        self._entries.clear()

    def audit(self, pinned: int) -> None:
        """Checks for leaks. `pinned` counts the pages of all copies under way."""
        unused = self.pages - np.count_nonzero(self._refcounts)
        if self._refcounts.sum() != len(self._entries) + pinned or unused != self._allocator.free_count:
            raise LeakError(
                f"host pages have leaked: {len(self._entries)} are cached, {pinned} pinned, {unused} unused"
            )


@dataclass(slots=True)
class _Pending:
    copy: TierCopy
    on_copied: OnCopied | None


class PendingCopies:
    """The copies between cache tiers that are under way."""

    def __init__(self, host: HostCache) -> None:
        self.outbox: list[TierCopy] = []
        self._host = host
        self._pending: dict[int, _Pending] = {}  # by the copy's id

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, copy: TierCopy) -> bool:
        return id(copy) in self._pending

    @property
    def pinned_pages(self) -> int:
        return sum(len(pending.copy.host) for pending in self._pending.values())

    def of_kind(self, kind: str) -> list[TierCopy]:
        return [pending.copy for pending in self._pending.values() if pending.copy.kind == kind]

    def start(self, copy: TierCopy, on_copied: OnCopied | None = None) -> None:
        """Queues a copy, which takes over the caller's pin on its host pages."""
        self._pending[id(copy)] = _Pending(copy, on_copied)
        self.outbox.append(copy)

    def finish(self, outcome: TaskOutcome, now: float) -> None:
        pending = self._pending.pop(id(outcome.task))
        if pending.on_copied:
            pending.on_copied(outcome.pages, now)
        self._host.unpin(pending.copy.host)

    def void(self) -> None:
        """Drops the callbacks of all pending copies, so that their results are ignored."""
        for pending in self._pending.values():
            pending.on_copied = None


@dataclass(slots=True)
class _Fetch:
    copy: TierCopy
    deadline: float


class StoragePrefetcher:
    """Prefetches the pages of the sequences that are next in the queue from storage into host memory."""

    def __init__(
        self, pool: PagePool, host: HostCache, copies: PendingCopies, step_times: StepTimeModel, counters: Counters
    ) -> None:
        self._pool, self._host, self._copies = pool, host, copies
        self._step_times, self._counters = step_times, counters
        self._fetches: dict[Sequence, _Fetch] = {}

    def ready(self, waiting: Iterable[Sequence], now: float) -> list[Sequence]:
        """Starts prefetches for the first waiting sequences, and returns those that do not wait for storage."""
        self._fetches = {sequence: fetch for sequence, fetch in self._fetches.items() if fetch.copy in self._copies}
        ready, pages_left = [], self._host.pages // 2
        for position, sequence in enumerate(islice(waiting, _LOOK_AHEAD)):
            pages_left -= self._pool.pages_for(len(sequence.tokens))
            if position and pages_left < 0:
                break
            sequence.is_looked_up = sequence.is_looked_up or self._look_up(sequence, now)
            fetch = self._fetches.get(sequence)
            sequence.is_fetching = not sequence.is_looked_up or bool(fetch and now < fetch.deadline)
            if not sequence.is_fetching:
                ready.append(sequence)
        return ready

    def _look_up(self, sequence: Sequence, now: float) -> bool:
        """Starts a prefetch if one is worthwhile. Returns False while another sequence fetches the same pages.

        Storage is first asked what it has, so that no host page is evicted for nothing.
        """
        if self._copies.of_kind("clear") or any(now > fetch.deadline for fetch in self._fetches.values()):
            return True
        size = self._pool.page_size
        depth = self._pool.cached_tokens(sequence.chain(size), matchable_tokens(sequence)) // size
        keys = matchable_keys(sequence, size)[depth : depth + self._host.pages]
        names = digests(keys)
        in_host = len(self._host.match(names))
        if in_host == len(names):
            return True
        if any(fetch.copy.digests[0] == names[in_host] for fetch in self._fetches.values()):
            return False
        if self._step_times.beats_prefill(self._step_times.storage, self._step_times.host):
            self._host.touch(names[:in_host])
            timeout = max(_MIN_FETCH_SECONDS, self._step_times.prefill.time_for((len(names) - in_host) * size))
            fetch = self._fetches[sequence] = _Fetch(
                TierCopy("count", NO_PAGES, NO_PAGES, names[in_host:]), now + timeout
            )
            self._copies.start(fetch.copy, partial(self._get, sequence, fetch, keys[in_host:], names))
        return True

    def _get(
        self, sequence: Sequence, fetch: _Fetch, keys: PageKeys, names: list[bytes], found: int, began: float
    ) -> None:
        if not len(host := self._host.allocate(found if began < fetch.deadline and not sequence.ended else 0)):
            return

        def on_copied(done: int, now: float) -> None:
            self._host.insert(keys[:done], host[:done])
            self._host.touch(names)
            self._counters.storage_hit_tokens += done * self._pool.page_size
            self._step_times.storage.add_load(done * self._pool.page_size, began, now)

        fetch.copy = TierCopy("get", host, NO_PAGES, fetch.copy.digests[: len(host)])
        self._copies.start(fetch.copy, on_copied)


class CacheTiers:
    """Decides which pages are saved to host memory and storage, and when a sequence waits for pages from them."""

    def __init__(self, plan: TierConfig, pool: PagePool, step_times: StepTimeModel, counters: Counters) -> None:
        self.loading: dict[int, Sequence] = {}  # by its copy's id
        self._config, self._pool, self._step_times = plan, pool, step_times
        self._host = HostCache(plan.host_pages, pool)
        self.copies = PendingCopies(self._host)
        self._fetches = StoragePrefetcher(pool, self._host, self.copies, step_times, counters) if plan.storage else None
        self._saving: set[bytes] = set()
        self._scanned_at = -1
        self.clear_has_failed = False  # the latest flush has left pages in storage

    def can_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._host.pages * self._pool.page_size

    def host_pages(self, sequence: Sequence, depth: int) -> Pages:
        """The host pages that continue the first `depth` pages of the sequence."""
        return self._host.match(digests(matchable_keys(sequence, self._pool.page_size)[depth:]))

    def advance(self, waiting: Iterable[Sequence], now: float) -> None:
        self.first_ready(waiting, now)
        if self._config.policy == "write_back" and self._scanned_at != self._pool.version:
            self._scanned_at = self._pool.version
            self._write_back(int(self._pool.pages * _WRITE_BACK_SHARE))

    def first_ready(self, waiting: Iterable[Sequence], now: float) -> Sequence | None:
        """The first waiting sequence whose pages are not on their way from storage."""
        return next(iter(self._fetches.ready(waiting, now) if self._fetches else waiting), None)

    def may_evict(self, pages: int) -> bool:
        """Whether allocating that many pages would spare all that are being saved. A save takes milliseconds."""
        if self._config.policy == "write_back":
            self._write_back(pages)
        saves = [copy.pages for copy in self.copies.of_kind("save")]
        evicted = [node.pages for node in self._pool.eviction_candidates(pages)] if saves else []
        return not (evicted and np.isin(np.concatenate(saves), np.concatenate(evicted)).any())

    def load(self, sequence: Sequence, now: float) -> bool:
        """Starts loading host pages into a new allocation. Returns False if computing them would be faster."""
        assert sequence.allocation is not None
        depth = sequence.allocation.prefix.depth
        host = self.host_pages(sequence, depth)
        if not len(host) or not self._step_times.beats_prefill(self._step_times.host):
            return False
        self._host.touch(digests(matchable_keys(sequence, self._pool.page_size)))
        self._host.pin(host)
        copy, size = TierCopy("load", host, sequence.allocation.pages[depth : depth + len(host)]), self._pool.page_size
        self.copies.start(copy, lambda done, ended: self._step_times.host.add_load(done * size, now, ended))
        self.loading[id(copy)] = sequence
        return True

    def released(self, allocation: KvAllocation, is_retracted: bool) -> None:
        """Saves a released sequence's pages by the write policy, as the pool may now evict them."""
        if not self._pool.is_in_current_tree(allocation):
            return
        depth = allocation.prefix.depth
        saved = {"write_through": depth, "selective": allocation.hit_pages, "write_back": 0}[self._config.policy]
        keys = allocation.chain.keys(depth)
        self._save(keys, allocation.prefix.prefix_pages()[: depth if is_retracted else saved])

    def finish(self, outcome: TaskOutcome, now: float) -> tuple[Sequence, int] | None:
        """Completes a copy. For a load, returns its sequence and the tokens that it has gained."""
        self.copies.finish(outcome, now)
        if isinstance(outcome.task, TierCopy) and outcome.task.kind == "clear":
            self.clear_has_failed = not outcome.pages
        if outcome.dropped and self._config.storage:
            dropped = keys_from_digests(outcome.dropped, self._pool.page_size)
            self._pool.changes.append(CacheChange("removed", self._config.storage, dropped))
        sequence = self.loading.pop(id(outcome.task), None)
        return (sequence, outcome.pages * self._pool.page_size) if sequence else None

    def flush(self, clears_storage: bool) -> None:
        self.copies.void()
        self._saving.clear()
        self._host.clear()
        if self._config.storage and clears_storage:
            self.copies.start(TierCopy("clear", NO_PAGES, NO_PAGES))

    def audit(self) -> None:
        self._host.audit(self.copies.pinned_pages)

    def _write_back(self, pages: int) -> None:
        for node in self._pool.eviction_candidates(pages):
            if not node.is_offered:
                node.is_offered = True
                self._save(node.prefix_keys(), node.prefix_pages())

    def _save(self, keys: PageKeys, pages: Pages) -> None:
        """Copies `pages`, which have the first of `keys`, to the host.

        They are not pinned; any evicted are discarded.
        """
        names = digests(keys[: self._host.pages])
        self._host.touch(names)
        lacking = [
            at for at, name in enumerate(names[: len(pages)]) if not (name in self._host or name in self._saving)
        ]
        if not len(host := self._host.allocate(len(lacking))):
            self._put(keys, names)
            return
        lacking = lacking[: len(host)]
        new, pages, evictions = keys[lacking], pages[lacking], self._pool.eviction_counts[pages[lacking]]
        self._saving.update(digests(new))

        def on_copied(done: int, _now: float) -> None:
            self._saving.difference_update(digests(new))
            intact = np.flatnonzero(self._pool.eviction_counts[pages] == evictions) if done else NO_PAGES
            self._host.insert(new[intact], host[intact])
            self._host.touch(names)
            self._put(keys, names)

        self.copies.start(TierCopy("save", host, pages), on_copied)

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
            self.copies.start(TierCopy("put", host, NO_PAGES, names[: len(host)]), on_copied)
