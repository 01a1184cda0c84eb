"""The host memory tier of the prefix cache: an LRU map from page digests to pages."""

from collections import OrderedDict
from itertools import islice, takewhile

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import CacheChange, Pages
from kvrelay.protocol.page_keys import PageKeys, blank_keys, digests


class HostCache:
    """Reference-counted pages. A page is free once it is neither cached nor pinned by a copy."""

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
