"""A second pool, for what a sequence needs only to go on from where it is: a sliding window, or a recurrent state.

A page is cached under the digest of the main page at the same place. Each sequence is promised the most that it can
need at once, and takes pages as it goes, so no step ever finds the pool empty.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.reach import Reach
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import Pages
from kvrelay.protocol.figures import PageCounts
from kvrelay.protocol.keys import Keys, digests

ABSENT = -1


@dataclass(eq=False, slots=True)
class Tail:
    """The state pages that one sequence holds."""

    table: Pages  # one entry for each KV page; replaced and never changed in place, as steps in flight refer to it
    prompt_length: int  # 0 once the prompt has been computed
    checkpoint: int = ABSENT  # the last page that the prompt has in common with the cache
    first: int = 0  # the index before which it holds no page
    quota: int = 0
    awaited: list[int] = field(default_factory=list)  # indices of pages that others are yet to fill

    @property
    def pages(self) -> list[int]:
        held = self.table[self.first :]
        return list(held[held != ABSENT].tolist())


class TailPool:
    def __init__(self, pages: int, reach: Reach) -> None:
        self.pages, self.reach = pages, reach
        self._allocator, self._reserved = PageAllocator(pages), 0
        self._refcounts = Counter[int]()  # by page
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, the least recently used first

    def resumable(self, keys: Keys) -> int:
        """The most of these pages after which the cache has all that the next token reads."""
        end, names = len(keys), digests(keys)
        for index in reversed(range(end)):
            if names[index] not in self._page_by_digest:
                end = index
            elif index <= self.reach.first(end * self.reach.page_size):
                return end
        return 0

    def has_room(self, pages: int, is_prompt: bool) -> bool:
        return self._reserved + self.reach.quota(pages, is_prompt) <= self.pages

    def open(self, tail: Tail, keys: Keys, length: int) -> None:
        """Takes the pages needed after `length` tokens: cached ones among `keys`, or else new ones to await."""
        needed = self.reach.needed(length)
        found = {
            n: self._page_by_digest.get(name) for n, name in enumerate(digests(keys[needed.start :]), needed.start)
        }
        tail.first, tail.awaited = needed.start, [index for index in needed if found.get(index) is None]
        self._reserve_quota(tail, len(tail.table))
        for index, page in found.items():
            if page is not None:
                tail.table[index] = page
                self._refcounts[page] += 1
                self._evictable.pop(page, None)
        self._take(tail, tail.awaited)

    def grow(self, tail: Tail, pages: int) -> bool:
        """Extends the table to that many entries, if the larger quota can be reserved."""
        if self._reserved - tail.quota + self.reach.quota(pages, tail.prompt_length > 0) > self.pages:
            return False
        if pages > len(tail.table):
            tail.table = np.concatenate([tail.table, np.full(pages - len(tail.table), ABSENT, np.int32)])
        self._reserve_quota(tail, pages)
        return True

    def cover(self, tail: Tail, start: int, end: int) -> None:
        if end - start > 1 or tail.table[start // self.reach.page_size] == ABSENT:
            self._take(tail, [n for n in self.reach.written(start, end, tail.checkpoint) if tail.table[n] == ABSENT])

    def share(self, tail: Tail, keys: Keys) -> None:
        """Caches the sequence's state pages that have one of these keys."""
        if tail.awaited:
            return
        indices = tail.first + np.flatnonzero(tail.table[tail.first : len(keys)] != ABSENT)
        for name, page in zip(digests(keys[indices]), tail.table[indices].tolist(), strict=True):
            if name not in self._page_by_digest and page not in self._digest_by_page:
                self._page_by_digest[name], self._digest_by_page[page] = page, name

    def trim(self, tail: Tail, landed: int) -> bool:
        """Frees the pages that have fallen behind.

        Returns whether the quota has shrunk, which makes room for others.
        """
        if (first := self.reach.first_kept(landed)) > tail.first:
            self._drop_before(tail, first)
        if not 0 < tail.prompt_length <= landed:
            return False
        tail.prompt_length = 0
        self._reserve_quota(tail, len(tail.table))
        return True

    def release(self, tail: Tail) -> None:
        self._drop_before(tail, len(tail.table))
        self._reserve_quota(tail, 0)

    def flush(self) -> None:
        self._allocator.free(np.array(list(self._evictable), np.int32))
        self._page_by_digest, self._digest_by_page, self._evictable = {}, {}, OrderedDict()

    def counts(self, quarantined: int) -> PageCounts:
        free, held = self._allocator.free_count, len(self._refcounts) - quarantined
        counts = PageCounts(self.pages, free, len(self._evictable), held, quarantined)
        if free + len(self._evictable) + len(self._refcounts) != self.pages:
            raise LeakError(f"tail pages have leaked: {counts}")
        return counts

    def audit(self, tails: list[Tail]) -> None:
        if Counter(page for tail in tails for page in tail.pages) != self._refcounts:
            raise LeakError(f"tail pages have leaked: {len(self._refcounts)} have users, but not those that hold them")
        if sum(tail.quota for tail in tails) != self._reserved or any(len(t.pages) > t.quota for t in tails):
            raise LeakError(f"promises of tail pages have leaked: {self._reserved} are on the books")
        unused = len(self._digest_by_page) - sum(page in self._digest_by_page for page in self._refcounts)
        if not (len(self._page_by_digest) == len(self._digest_by_page) and unused == len(self._evictable)):
            raise LeakError(
                f"cached tail pages have leaked: {unused} are unused, and {len(self._evictable)} can be evicted"
            )

    def _reserve_quota(self, tail: Tail, pages: int) -> None:
        self._reserved -= tail.quota
        tail.quota = self.reach.quota(pages, tail.prompt_length > 0)
        self._reserved += tail.quota

    def _take(self, tail: Tail, indices: list[int]) -> None:
        if not indices:
            return
        evicted = [self._evictable.popitem(last=False)[0] for _ in range(len(indices) - self._allocator.free_count)]
        for page in evicted:
            del self._page_by_digest[self._digest_by_page.pop(page)]
        self._allocator.free(np.array(evicted, np.int32))
        tail.table = tail.table.copy()
        tail.table[indices] = pages = self._allocator.allocate(len(indices))
        self._refcounts.update(pages.tolist())

    def _drop_before(self, tail: Tail, first: int) -> None:
        """Drops the pages before `first`. The table may go on naming them, as nothing reads that far back."""
        behind, freed, tail.first = tail.table[tail.first : first], [], first
        for page in behind[behind != ABSENT].tolist():
            self._refcounts[page] -= 1
            if not self._refcounts[page]:
                del self._refcounts[page]
                if page in self._digest_by_page:
                    self._evictable[page] = None
                else:
                    freed.append(page)
        self._allocator.free(np.array(freed, np.int32))
