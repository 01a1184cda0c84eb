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
    """One sequence's."""

    table: Pages  # as long as its main pages; replaced and never changed in place, as steps in flight refer to it
    prompt_length: int  # 0 once the prompt has been computed
    checkpoint: int = ABSENT  # the last page that the prompt has in common with the cache
    first: int = 0  # all before it are absent
    quota: int = 0
    awaited: list[int] = field(default_factory=list)  # indices of pages that others are yet to fill

    @property
    def pages(self) -> list[int]:
        held = self.table[self.first :]
        return list(held[held != ABSENT].tolist())


class TailPool:
    def __init__(self, pages: int, reach: Reach) -> None:
        self.pages, self.reach = pages, reach
        self._allocator, self._promised = PageAllocator(pages), 0
        self._users = Counter[int]()  # by page
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, the least recently used first

    def resumable(self, keys: Keys) -> int:
        """After how many of these pages, at most, the cache has all that the next token reads."""
        end, names = len(keys), digests(keys)
        for index in reversed(range(end)):
            if names[index] not in self._by_name:
                end = index
            elif index <= self.reach.first(end * self.reach.page_size):
                return end
        return 0

    def has_room(self, pages: int, is_prompt: bool) -> bool:
        return self._promised + self.reach.quota(pages, is_prompt) <= self.pages

    def open(self, tail: Tail, keys: Keys, length: int) -> None:
        """Takes what is needed after `length` tokens: from the cache, among `keys`, and else new pages to wait for."""
        needed = self.reach.needed(length)
        found = {n: self._by_name.get(name) for n, name in enumerate(digests(keys[needed.start :]), needed.start)}
        tail.first, tail.awaited = needed.start, [index for index in needed if found.get(index) is None]
        self._promise(tail, len(tail.table))
        for index, page in found.items():
            if page is not None:
                tail.table[index] = page
                self._users[page] += 1
                self._idle.pop(page, None)
        self._take(tail, tail.awaited)

    def grow(self, tail: Tail, pages: int) -> bool:
        """To that many entries."""
        if self._promised - tail.quota + self.reach.quota(pages, tail.prompt_length > 0) > self.pages:
            return False
        if pages > len(tail.table):
            tail.table = np.concatenate([tail.table, np.full(pages - len(tail.table), ABSENT, np.int32)])
        self._promise(tail, pages)
        return True

    def cover(self, tail: Tail, start: int, end: int) -> None:
        """For a span."""
        if end - start > 1 or tail.table[start // self.reach.page_size] == ABSENT:
            self._take(tail, [n for n in self.reach.written(start, end, tail.checkpoint) if tail.table[n] == ABSENT])

    def share(self, tail: Tail, keys: Keys) -> None:
        """Puts its pages among these into the cache."""
        if tail.awaited:
            return
        indices = tail.first + np.flatnonzero(tail.table[tail.first : len(keys)] != ABSENT)
        for name, page in zip(digests(keys[indices]), tail.table[indices].tolist(), strict=True):
            if name not in self._by_name and page not in self._names:
                self._by_name[name], self._names[page] = page, name

    def trim(self, tail: Tail, landed: int) -> bool:
        """Lets go of what has fallen behind. Returns whether that has made room for others."""
        if (first := self.reach.first_kept(landed)) > tail.first:
            self._let_go(tail, first)
        if not 0 < tail.prompt_length <= landed:
            return False
        tail.prompt_length = 0
        self._promise(tail, len(tail.table))
        return True

    def release(self, tail: Tail) -> None:
        self._let_go(tail, len(tail.table))
        self._promise(tail, 0)

    def flush(self) -> None:
        self._allocator.free(np.array(list(self._idle), np.int32))
        self._by_name, self._names, self._idle = {}, {}, OrderedDict()

    def counts(self, quarantined: int) -> PageCounts:
        free, held = self._allocator.free_count, len(self._users) - quarantined
        counts = PageCounts(self.pages, free, len(self._idle), held, quarantined)
        if free + len(self._idle) + len(self._users) != self.pages:
            raise LeakError(f"tail pages have leaked: {counts}")
        return counts

    def audit(self, tails: list[Tail]) -> None:
        if Counter(page for tail in tails for page in tail.pages) != self._users:
            raise LeakError(f"tail pages have leaked: {len(self._users)} have users, but not those that hold them")
        if sum(tail.quota for tail in tails) != self._promised or any(len(t.pages) > t.quota for t in tails):
            raise LeakError(f"promises of tail pages have leaked: {self._promised} are on the books")
        unused = len(self._names) - sum(page in self._names for page in self._users)
        if not (len(self._by_name) == len(self._names) and unused == len(self._idle)):
            raise LeakError(f"cached tail pages have leaked: {unused} are unused, and {len(self._idle)} can be evicted")

    def _promise(self, tail: Tail, pages: int) -> None:
        self._promised -= tail.quota
        tail.quota = self.reach.quota(pages, tail.prompt_length > 0)
        self._promised += tail.quota

    def _take(self, tail: Tail, indices: list[int]) -> None:
        if not indices:
            return
        evicted = [self._idle.popitem(last=False)[0] for _ in range(len(indices) - self._allocator.free_count)]
        for page in evicted:
            del self._by_name[self._names.pop(page)]
        self._allocator.free(np.array(evicted, np.int32))
        tail.table = tail.table.copy()
        tail.table[indices] = pages = self._allocator.allocate(len(indices))
        self._users.update(pages.tolist())

    def _let_go(self, tail: Tail, first: int) -> None:
        """Its table may go on naming those pages, as nothing reads that far back."""
        behind, freed, tail.first = tail.table[tail.first : first], [], first
        for page in behind[behind != ABSENT].tolist():
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._names:
                    self._idle[page] = None
                else:
                    freed.append(page)
        self._allocator.free(np.array(freed, np.int32))
