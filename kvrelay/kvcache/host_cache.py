"""The index of the host memory tier: which of its pages holds what, and which are evicted first.

A host page has the size of a page of the main pool. A page of a state pool is cut into several; see `state_keys`.
"""

from collections import OrderedDict
from itertools import takewhile

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.pages import CacheChange, PageKeys, Pages, blank_keys, digests


class HostCache:
    """An LRU map from digests to host pages. A page is free once it is neither cached nor pinned by a copy."""

    def __init__(self, most_pages: int, pool: PagePool) -> None:
        """It has no pages until `grow` adds them."""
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

    def grow(self, pages: int) -> None:
        """Adds free pages, up to that many in all."""
        self._allocator.free(np.arange(self.pages, pages, dtype=np.int32))
        self.pages = max(self.pages, pages)

    def match(self, names: list[bytes]) -> Pages:
        """The pages of the longest cached prefix of these digests."""
        return np.array([self._entries[name] for name in takewhile(self._entries.__contains__, names)], np.int32)

    def touch(self, names: list[bytes], will_return: bool = False) -> None:
        """Marks pages as used. The first is marked last, as a page is of no use without those before it."""
        cached = [name for name in reversed(names) if name in self._entries]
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
        names = digests(keys)
        new = [index for index, name in enumerate(names) if name not in self._entries]
        self._entries.update((names[index], int(pages[index])) for index in new)
        self._keys[pages[new]] = keys[new]
        self.pin(pages[new])
        if new:
            self._pool.changes.append(CacheChange("stored", "CPU_PINNED", keys[new]))

    def remove(self, names: list[bytes]) -> None:
        self._second_chances.difference_update(names)
        if len(pages := np.array([self._entries.pop(name) for name in names if name in self._entries], np.int32)):
            self._pool.changes.append(CacheChange("removed", "CPU_PINNED", self._keys[pages]))
            self.unpin(pages)

    def pin(self, pages: Pages) -> None:
        self._refcounts[pages] += 1

    def unpin(self, pages: Pages) -> None:
        self._refcounts[pages] -= 1
        self._allocator.free(pages[self._refcounts[pages] == 0])

    def clear(self) -> None:
        self.unpin(np.array(list(self._entries.values()), np.int32))
        self._entries.clear()
        self._second_chances.clear()

    def audit(self, pinned: int) -> None:
        """Checks for leaks. `pinned` counts the pages of all copies under way."""
        unused = self.pages - np.count_nonzero(self._refcounts)
        if self._refcounts.sum() != len(self._entries) + pinned or unused != self.free_pages:
            raise LeakError(
                f"host pages have leaked: {len(self._entries)} are cached, {pinned} pinned, {unused} unused"
            )

    def _victims(self, count: int) -> list[bytes]:
        """The least recently used entries that no copy pins. Those with a second chance use it up instead."""
        victims, spared = list[bytes](), list[bytes]()
        for name, page in self._entries.items():
            if self._refcounts[page] == 1:
                (spared if name in self._second_chances else victims).append(name)
            if len(victims) == count:
                break
        self._second_chances.difference_update(spared)
        for name in spared:
            self._entries.move_to_end(name)
        return (victims + spared)[:count]
