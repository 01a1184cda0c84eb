"""The index of the host memory tier: which of its pages holds what, and which are evicted first.

A host page has the size of a page of the main pool. A page of a state pool is cut into several; see `state_keys`.
"""

from collections import OrderedDict
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.pages import CacheChange, PageKeys, Pages, blank_keys, digests


class HostCache:
    """An LRU map from digests to host pages. A page is free once it is neither cached nor pinned by a copy."""

    def __init__(self, most_pages: int, pool: PagePool) -> None:
        """It has no pages until `resize` adds them."""
        self.pages, self._pool, self._allocator = 0, pool, PageAllocator(most_pages)
        self._allocator.allocate(most_pages)
        self._entries: OrderedDict[bytes, int] = OrderedDict()
        self._second_chances: set[bytes] = set()  # entries that go to the back of the queue once, in place of eviction
        self._keys, self._refcounts = blank_keys(most_pages, pool.page_size), np.zeros(most_pages, np.int32)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    @property
    def free_pages(self) -> int:
        return self._allocator.free_count

    @property
    def extent(self) -> int:
        """How many of the first pages need memory: its own, and any that a copy has pinned since before it shrank."""
        return self.pages + int(self._refcounts[self.pages :].nonzero()[0].max(initial=-1)) + 1

    def resize(self, pages: int) -> None:
        """Adds free pages, or drops the last ones with their contents."""
        before, self.pages = self.pages, pages
        if pages >= before:
            self._allocator.free(np.arange(before, pages, dtype=np.int32)[self._refcounts[before:pages] == 0])
            return
        free = self._allocator.allocate(self.free_pages)
        self._allocator.free(free[free < pages])
        self.remove([name for name in digests(self._keys[pages:before]) if self._entries.get(name, -1) >= pages])

    def contains(self, names: list[bytes]) -> NDArray[np.bool_]:
        return np.fromiter(map(self._entries.__contains__, names), np.bool_, len(names))

    def match(self, names: list[bytes]) -> Pages:
        """The pages of the longest cached prefix of these digests."""
        return np.array([self._entries[name] for name in takewhile(self._entries.__contains__, names)], np.int32)

    def touch(self, names: list[bytes], will_return: bool = False) -> None:
        """Marks pages as used. The first is marked last, as a page is of no use without those before it."""
        cached = list(filter(self._entries.__contains__, reversed(names)))
        for name in cached:
            self._entries.move_to_end(name)
        if will_return:
            self._second_chances.update(cached)

    def demote(self, names: list[bytes]) -> None:
        """Makes pages the first to be evicted."""
        self._second_chances.difference_update(names)
        for name in filter(self._entries.__contains__, names):
            self._entries.move_to_end(name, last=False)

    def allocate(self, count: int) -> Pages:
        """Evicts as needed, and returns pinned pages: fewer than `count` if copies pin the rest."""
        if count > self.free_pages:
            self.remove(self._victims(count - self.free_pages))
        pages = self._allocator.allocate(min(count, self.free_pages))
        self.pin(pages)
        return pages

    def insert(self, keys: PageKeys, pages: Pages) -> None:
        is_new = (pages < self.pages) & ~self.contains(digests(keys))
        keys, pages = keys[is_new], pages[is_new]
        self._entries.update(zip(digests(keys), pages.tolist(), strict=True))
        self._keys[pages] = keys
        self.pin(pages)
        if len(pages):
            self._pool.changes.append(CacheChange("stored", "CPU_PINNED", keys))

    def remove(self, names: list[bytes]) -> None:
        self._second_chances.difference_update(names)
        if len(pages := np.array([self._entries.pop(name) for name in names if name in self._entries], np.int32)):
            self._pool.changes.append(CacheChange("removed", "CPU_PINNED", self._keys[pages]))
            self.unpin(pages)

    def pin(self, pages: Pages) -> None:
        self._refcounts[pages] += 1

    def unpin(self, pages: Pages) -> None:
        self._refcounts[pages] -= 1
        unused = pages[self._refcounts[pages] == 0]
        self._allocator.free(unused[unused < self.pages])

    def clear(self) -> None:
        self.unpin(np.array(list(self._entries.values()), np.int32))
        self._entries.clear()
        self._second_chances.clear()

    def audit(self, pinned: int) -> None:
        """Checks for leaks. `pinned` counts the pages of all copies under way."""
        unused = self.pages - np.count_nonzero(self._refcounts[: self.pages])
        if self._refcounts.sum() != len(self._entries) + pinned or unused != self.free_pages:
            raise LeakError(
                f"host pages have leaked: {len(self._entries)} are cached, {pinned} pinned, {unused} unused"
            )

    def _victims(self, count: int) -> list[bytes]:
        """The least recently used entries that no copy pins. Those with a second chance use it up instead."""
        victims, spared, refcounts = list[bytes](), list[bytes](), self._refcounts.data
        for name, page in self._entries.items():
            if refcounts[page] == 1:
                (spared if name in self._second_chances else victims).append(name)
                if len(victims) == count:
                    break
        self._second_chances.difference_update(spared)
        for name in spared:
            self._entries.move_to_end(name)
        return (victims + spared)[:count]
