"""The state pool, sized by `--tail-pages`: pages for sliding-window KV and recurrent (SSM) states.

A sequence needs these only to continue from where it is. A state page is cached under the digest of the KV page at the
same index. Each sequence reserves a quota, the most that it can need at once, and takes pages as it goes, so no step
ever finds the pool empty.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.pages import PageKeys, Pages, digests
from kvrelay.protocol.stats import PageCounts

_DECODED_AHEAD = 17  # tokens in flight, with the most draft tokens
_STATES_OF_A_STREAM = 3  # the last whole page's, the growing one, and the next
_STATES_OF_A_PROMPT = 7  # the first two, two for each step in flight, and one where the prompt leaves the cache


ABSENT = -1


class RetentionPolicy(NamedTuple):
    """The retention policy: which pages of the state pool a sequence needs at each position.

    With a `window`, the layers have sliding-window attention. Without one they are recurrent (SSM), and a page holds
    the state after its last computed token.
    """

    page_size: int
    step_tokens: int
    window: int | None = None

    def first(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(0, position - (self.window or 2) + 1) // self.page_size

    def needed(self, length: int) -> range:
        """The pages that are needed to continue after this many tokens."""
        return range(self.first(length), -(-length // self.page_size))

    def first_kept(self, length: int) -> int:
        """The first page that a sequence keeps: enough for another to resume from its last whole page."""
        return self.first(length // self.page_size * self.page_size)

    def written(self, start: int, end: int, checkpoint: int) -> list[int]:
        """The pages that a span fills. A recurrent state is kept only where some sequence is likely to resume."""
        pages = range(start // self.page_size, -(-end // self.page_size))
        if self.window:
            return list(pages)
        return [page for page in {checkpoint, end // self.page_size - 1, pages[-1]} if page in pages]

    def quota(self, pages: int, is_prompt: bool) -> int:
        """The most state pages that a sequence of that many KV pages holds at one time."""
        if not self.window:
            return min(pages, _STATES_OF_A_PROMPT if is_prompt else _STATES_OF_A_STREAM)
        ahead = max(_DECODED_AHEAD, 2 * self.step_tokens * is_prompt)
        return min(pages, -(-(self.window + ahead) // self.page_size) + 2)


@dataclass(eq=False, slots=True)
class StateAllocation:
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


class StatePool:
    def __init__(self, pages: int, retention: RetentionPolicy) -> None:
        self.pages, self.retention = pages, retention
        self._allocator, self._reserved = PageAllocator(pages), 0
        self._refcounts = Counter[int]()  # by page
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, the least recently used first

    def resumable(self, keys: PageKeys) -> int:
        """The most of these pages after which the cache has all that the next token reads."""
        end, names = len(keys), digests(keys)
        for index in reversed(range(end)):
            if names[index] not in self._page_by_digest:
                end = index
            elif index <= self.retention.first(end * self.retention.page_size):
                return end
        return 0

    def has_room(self, pages: int, is_prompt: bool) -> bool:
        return self._reserved + self.retention.quota(pages, is_prompt) <= self.pages

    def open(self, state: StateAllocation, keys: PageKeys, length: int) -> None:
        """Takes the pages needed after `length` tokens: cached ones among `keys`, or else new ones to await."""
        needed = self.retention.needed(length)
        found = {
            n: self._page_by_digest.get(name) for n, name in enumerate(digests(keys[needed.start :]), needed.start)
        }
        state.first, state.awaited = needed.start, [index for index in needed if found.get(index) is None]
        self._reserve_quota(state, len(state.table))
        for index, page in found.items():
            if page is not None:
                state.table[index] = page
                self._refcounts[page] += 1
                self._evictable.pop(page, None)
        self._take(state, state.awaited)

    def grow(self, state: StateAllocation, pages: int) -> bool:
        """Extends the table to that many entries, if the larger quota can be reserved."""
        if self._reserved - state.quota + self.retention.quota(pages, state.prompt_length > 0) > self.pages:
            return False
        if pages > len(state.table):
            state.table = np.concatenate([state.table, np.full(pages - len(state.table), ABSENT, np.int32)])
        self._reserve_quota(state, pages)
        return True

    def allocate_for_span(self, state: StateAllocation, start: int, end: int) -> None:
        if end - start > 1 or state.table[start // self.retention.page_size] == ABSENT:
            self._take(
                state, [n for n in self.retention.written(start, end, state.checkpoint) if state.table[n] == ABSENT]
            )

    def cache(self, state: StateAllocation, keys: PageKeys) -> None:
        """Caches the sequence's state pages that have one of these keys."""
        if state.awaited:
            return
        indices = state.first + np.flatnonzero(state.table[state.first : len(keys)] != ABSENT)
        for name, page in zip(digests(keys[indices]), state.table[indices].tolist(), strict=True):
            if name not in self._page_by_digest and page not in self._digest_by_page:
                self._page_by_digest[name], self._digest_by_page[page] = page, name

    def trim(self, state: StateAllocation, num_computed: int) -> bool:
        """Frees the pages that have fallen behind.

        Returns whether the quota has shrunk, which makes room for others.
        """
        if (first := self.retention.first_kept(num_computed)) > state.first:
            self._drop_before(state, first)
        if not 0 < state.prompt_length <= num_computed:
            return False
        state.prompt_length = 0
        self._reserve_quota(state, len(state.table))
        return True

    def release(self, state: StateAllocation) -> None:
        self._drop_before(state, len(state.table))
        self._reserve_quota(state, 0)

    def flush(self) -> None:
        self._allocator.free(np.array(list(self._evictable), np.int32))
        self._page_by_digest, self._digest_by_page, self._evictable = {}, {}, OrderedDict()

    def counts(self, quarantined: int) -> PageCounts:
        free, held = self._allocator.free_count, len(self._refcounts) - quarantined
        counts = PageCounts(self.pages, free, len(self._evictable), held, quarantined)
        if free + len(self._evictable) + len(self._refcounts) != self.pages:
            raise LeakError(f"state pages have leaked: {counts}")
        return counts

    def audit(self, states: list[StateAllocation]) -> None:
        if Counter(page for state in states for page in state.pages) != self._refcounts:
            raise LeakError(f"state pages have leaked: {len(self._refcounts)} have users, but not those that hold them")
        if sum(state.quota for state in states) != self._reserved or any(len(t.pages) > t.quota for t in states):
            raise LeakError(f"quotas of state pages have leaked: {self._reserved} are reserved")
        unused = len(self._digest_by_page) - sum(page in self._digest_by_page for page in self._refcounts)
        if not (len(self._page_by_digest) == len(self._digest_by_page) and unused == len(self._evictable)):
            raise LeakError(
                f"cached state pages have leaked: {unused} are unused, and {len(self._evictable)} can be evicted"
            )

    def _reserve_quota(self, state: StateAllocation, pages: int) -> None:
        self._reserved -= state.quota
        state.quota = self.retention.quota(pages, state.prompt_length > 0)
        self._reserved += state.quota

    def _take(self, state: StateAllocation, indices: list[int]) -> None:
        if not indices:
            return
        evicted = [self._evictable.popitem(last=False)[0] for _ in range(len(indices) - self._allocator.free_count)]
        for page in evicted:
            del self._page_by_digest[self._digest_by_page.pop(page)]
        self._allocator.free(np.array(evicted, np.int32))
        state.table = state.table.copy()
        state.table[indices] = pages = self._allocator.allocate(len(indices))
        self._refcounts.update(pages.tolist())

    def _drop_before(self, state: StateAllocation, first: int) -> None:
        """Drops the pages before `first`. The table may go on naming them, as nothing reads that far back."""
        behind, freed, state.first = state.table[state.first : first], [], first
        for page in behind[behind != ABSENT].tolist():
            self._refcounts[page] -= 1
            if not self._refcounts[page]:
                del self._refcounts[page]
                if page in self._digest_by_page:
                    self._evictable[page] = None
                else:
                    freed.append(page)
        self._allocator.free(np.array(freed, np.int32))
