"""A state pool, sized by `--tail-pages`: the pages of one cache group of sliding windows or recurrent states.

A page is cached under the digest of the KV page at the same index, outside the radix tree, and is evicted on its own.
`state_allocations.py` decides which pages a sequence holds.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Literal

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.stats import PageCounts

# The shares of the unused pages in the cache that are kept although no prompt is likely to need them
_TENTATIVE_SHARE, _FINE_SHARE = 1 / 4, 1 / 8
_EVICTED_SHARE = 1 / 256  # of a pool, that is evicted at once, as each eviction has a fixed cost and an event

OnChange = Callable[[Literal["stored", "removed"], list[bytes]], None]


class StatePool:
    def __init__(self, group: CacheGroup) -> None:
        self.pages, self.retention = group.pages, group.retention
        self.reserved = 0  # the sum of all sequences' quotas
        self.eviction_counts = np.zeros(self.pages, np.int64)  # by page, to tell that a page has been reused
        self.on_change: OnChange = lambda kind, digests: None
        self._allocator = PageAllocator(self.pages)
        self._refcounts = Counter[int]()  # by page
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}
        self._promoted: set[int] = set()  # the pages of likely checkpoints
        self._fine_pages: set[int] = set()  # those that were cached as fine checkpoints
        self._offered: set[int] = set()  # to a lower tier, since they were last used
        # The cached pages that nobody holds, by the kind of checkpoint, each the least recently used first.
        self._likely, self._tentative, self._fine = (OrderedDict[int, None]() for _ in range(3))

    @property
    def free_pages(self) -> int:
        return self._allocator.free_count

    @property
    def obtainable(self) -> int:
        return self.pages - len(self._refcounts)

    @property
    def is_full(self) -> bool:
        """Whether there is no room for a recurrent state and the cached one that it starts from."""
        return not self.retention.window and self.obtainable < self.retention.quota(1, is_prompt=True)

    @property
    def unreserved_held(self) -> int:
        """How many more pages are held than are reserved."""
        return len(self._refcounts) - self.reserved

    def has_room(self, pages: int, is_prompt: bool) -> bool:
        return self.reserved + self.retention.quota(pages, is_prompt) <= self.pages and not self.is_full

    def find(self, digest: bytes) -> int | None:
        return self._page_by_digest.get(digest)

    def finder(self, digests: list[bytes]) -> Callable[[int], bool]:
        """A test of whether the digest at an index is cached."""
        return lambda index: digests[index] in self._page_by_digest

    def take(self, count: int) -> list[int]:
        """Holds new pages, and evicts as needed."""
        if (lacking := count - self.free_pages) > 0:
            victims = max(lacking, min(int(self.pages * _EVICTED_SHARE), self.obtainable - self.free_pages))
            self._evict([self._next_victim() for _ in range(victims)])
        pages: list[int] = self._allocator.allocate(count).tolist()
        for page in pages:
            self._refcounts[page] = 1
        return pages

    def hold(self, page: int) -> None:
        """Holds a cached page."""
        self._refcounts[page] += 1
        self._queue_of(page).pop(page, None)
        self._offered.discard(page)

    def drop(self, pages: Iterable[int]) -> None:
        freed = []
        for page in pages:
            self._refcounts[page] -= 1
            if not self._refcounts[page]:
                del self._refcounts[page]
                if page in self._digest_by_page or page in self._promoted:
                    self._queue_of(page)[page] = None
                else:
                    freed.append(page)
        if freed:
            self._allocator.free(np.array(freed, np.int32))

    def cache(self, digests: list[bytes], pages: list[int], are_fine: bool = False) -> None:
        """Caches held pages, but for those whose contents another page has."""
        new = []
        for digest, page in zip(digests, pages, strict=True):
            if digest not in self._page_by_digest and page not in self._digest_by_page:
                self._page_by_digest[digest], self._digest_by_page[page] = page, digest
                new.append(digest)
                if are_fine:
                    self._fine_pages.add(page)
        if new:
            self.on_change("stored", new)

    def promote(self, digests: list[bytes]) -> None:
        """Marks the cached pages among these as those of a likely checkpoint, and as just used."""
        pages = [page for page in map(self._page_by_digest.get, digests) if page is not None]
        self._promoted.update(pages)
        for page in pages:
            if page not in self._refcounts:
                self._tentative.pop(page, None)
                self._fine.pop(page, None)
                self._likely[page] = None
                self._likely.move_to_end(page)

    def set_aside(self, page: int) -> int:
        """Drops a page that has no digest, but keeps it like a likely checkpoint. Returns its eviction count."""
        self._promoted.add(page)
        self.drop([page])
        return int(self.eviction_counts[page])

    def take_back(self, page: int, eviction_count: int) -> bool:
        """Holds a page that was set aside, unless it has been evicted since."""
        if self.eviction_counts[page] != eviction_count:
            return False
        self.hold(page)
        self._promoted.remove(page)
        return True

    def offer(self, count: int) -> list[bytes]:
        """The digests of likely checkpoints that taking `count` pages may evict, but for those offered before."""
        oldest = islice(self._likely, max(0, count - self.free_pages))
        pages = [page for page in oldest if page not in self._offered and page in self._digest_by_page]
        self._offered.update(pages)
        return [self._digest_by_page[page] for page in pages]

    def flush(self) -> None:
        self._page_by_digest, self._digest_by_page = {}, {}
        self._evict([*self._likely, *self._tentative, *self._fine])
        for each in (self._likely, self._tentative, self._fine, self._promoted, self._fine_pages):
            each.clear()

    def counts(self, quarantined: int) -> PageCounts:
        free, cached = self._allocator.free_count, self._unused
        counts = PageCounts(self.pages, free, cached, len(self._refcounts) - quarantined, quarantined)
        if free + cached != self.obtainable:
            raise LeakError(f"state pages have leaked: {counts}")
        return counts

    def audit(self, held: Iterable[int], reserved: int) -> None:
        """Checks for leaks, given the pages that all sequences hold, and the sum of their quotas."""
        if Counter(held) != self._refcounts:
            raise LeakError(f"state pages have leaked: {len(self._refcounts)} have users, but not those that hold them")
        if reserved != self.reserved:
            raise LeakError(f"quotas of state pages have leaked: {self.reserved} are reserved, and {reserved} in use")
        cached = self.counts(0).cached
        unused = len((self._digest_by_page.keys() | self._promoted).difference(self._refcounts))
        if len(self._page_by_digest) != len(self._digest_by_page) or unused != cached:
            raise LeakError(f"cached state pages have leaked: {unused} are unused, and {cached} can be evicted")

    @property
    def _unused(self) -> int:
        return len(self._likely) + len(self._tentative) + len(self._fine)

    def _queue_of(self, page: int) -> OrderedDict[int, None]:
        return self._likely if page in self._promoted else self._fine if page in self._fine_pages else self._tentative

    def _next_victim(self) -> int:
        shares = (self._fine, _FINE_SHARE), (self._tentative, _TENTATIVE_SHARE)
        over_share = (queue for queue, share in shares if len(queue) > share * self._unused)
        return next(over_share, self._likely).popitem(last=False)[0]

    def _evict(self, pages: list[int]) -> None:
        """Frees pages that have been taken out of the queues."""
        if not pages:
            return
        self._promoted.difference_update(pages)
        self._fine_pages.difference_update(pages)
        self._offered.difference_update(pages)
        self.eviction_counts[pages] += 1
        self._allocator.free(np.array(pages, np.int32))
        if digests := [self._digest_by_page.pop(page) for page in pages if page in self._digest_by_page]:
            for digest in digests:
                del self._page_by_digest[digest]
            self.on_change("removed", digests)
