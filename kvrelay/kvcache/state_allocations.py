"""The pages that one sequence holds in a state pool: a sliding window, or a recurrent state and its checkpoints."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvrelay.kvcache.groups import Checkpoints
from kvrelay.kvcache.state_pool import StatePool
from kvrelay.protocol.pages import PageKeyChain, Pages, digests

ABSENT = -1

_SPARE_SHARE = 1 / 4  # of a pool's unreserved pages, that may be held before guessed checkpoints are left out


class StateSpan(NamedTuple):
    """The recurrent states that a span reads and writes. Only the first that it writes may overwrite the source."""

    source: int  # the page with the state before its first token; `ABSENT` for a zero state
    written: list[tuple[int, int]]  # (the tokens that a state has seen, its page), in order; the last is the span's end
    later_sources: tuple[int, ...] = ()  # the source after each draft token that the step before may accept

    def source_after(self, accepted: int) -> int:
        return self.later_sources[accepted - 1] if accepted and self.later_sources else self.source

    def moved(self, accepted: int) -> "StateSpan":
        return StateSpan(self.source_after(accepted), [(end + accepted, page) for end, page in self.written])


class StateAllocation(ABC):
    """What one sequence holds in one state pool."""

    def __init__(
        self, pool: StatePool, chain: PageKeyChain, checkpoints: Checkpoints, pages: int, is_prompt: bool
    ) -> None:
        """`pages` is the sequence's number of KV pages, and `is_prompt` says that it will compute a prompt."""
        self.pool, self.checkpoints = pool, checkpoints
        self.awaited: dict[int, int] = {}  # by index, the pages that a hand-off, a fork or a load is yet to fill
        self.may_cache = True  # until the cache is flushed
        self.quota = 0
        self.next_update = 0  # with fewer computed tokens than this, `mark_computed` has nothing to do
        self._chain, self._page_size = chain, pool.retention.page_size
        self._prompt_length, self._kv_pages, self._is_prompt = len(chain.tokens), pages, is_prompt
        self._reserve(pool.retention.quota(pages, is_prompt))

    @abstractmethod
    def open(self, length: int) -> None:
        """Takes the pages to continue after `length` tokens."""

    @property
    @abstractmethod
    def pages(self) -> list[int]:
        """All pages that it holds."""

    @abstractmethod
    def page_at(self, index: int) -> int:
        """The page for an index that is needed to continue after the tokens that are scheduled."""

    def can_grow(self, pages: int) -> bool:
        pool = self.pool
        return pool.reserved - self.quota + pool.retention.quota(pages, self._is_prompt) <= pool.pages

    def grow(self, pages: int) -> None:
        self._kv_pages = pages
        self._reserve(self.pool.retention.quota(pages, self._is_prompt))

    def mark_computed(self, num_computed: int) -> bool:
        """Caches or frees the pages that have fallen behind. Returns whether that makes room for another sequence."""
        if self.awaited:
            self.awaited = {}
        makes_room = self._advance(num_computed)
        if self._is_prompt and num_computed >= self._prompt_length:
            self._is_prompt, makes_room = False, True
            self.grow(self._kv_pages)
        return makes_room

    def release(self, num_computed: int) -> None:
        """Drops all pages, after it has cached those that resume after the last whole page of computed tokens."""
        if not self.awaited:
            self._cache_end(num_computed)
        self.pool.drop(self.pages)
        self._reserve(0)

    @abstractmethod
    def _advance(self, num_computed: int) -> bool: ...

    @abstractmethod
    def _cache_end(self, num_computed: int) -> None: ...

    def _resume(self, length: int) -> dict[int, int]:
        """Holds the pages needed after `length` tokens, by index: those that are cached, and new ones to await."""
        needed = self.pool.retention.needed(length)
        whole_pages = min(length, self._prompt_length - 1) // self._page_size  # as in the radix tree's match
        names = digests(self._chain.keys(whole_pages)[needed.start :])
        found = {n: page for n, page in enumerate(map(self.pool.find, names), needed.start) if page is not None}
        for page in found.values():
            self.pool.hold(page)
        lacking = [index for index in needed if index not in found]
        self.awaited = dict(zip(lacking, self.pool.take(len(lacking)), strict=True))
        return found | self.awaited

    def _promote(self, pages: int) -> None:
        """Promotes what is cached of the checkpoint after that many whole pages."""
        self.pool.promote(digests(self._chain.keys(pages)[self.pool.retention.first(pages * self._page_size) :]))

    def _reserve(self, quota: int) -> None:
        self.pool.reserved += quota - self.quota
        self.quota = quota


class WindowAllocation(StateAllocation):
    """A sliding window's pages, which are taken as the sequence goes. A prompt's are cached as they fall behind."""

    def open(self, length: int) -> None:
        # One entry for each KV page. It is replaced and never changed in place, as steps in flight refer to it.
        self._table = np.full(self._kv_pages, ABSENT, np.int32)
        self._first = self.pool.retention.first(length)  # the index before which it holds no page
        self._cached = 0  # the tokens whose pages have been offered to the cache
        held = self._resume(length)
        self._table[list(held)] = list(held.values())

    @property
    def pages(self) -> list[int]:
        return self._held_before(len(self._table))

    def page_at(self, index: int) -> int:
        return int(self._table[index])

    def grow(self, pages: int) -> None:
        super().grow(pages)
        self._table = np.concatenate([self._table, np.full(pages - len(self._table), ABSENT, np.int32)])

    def schedule(self, start: int, end: int) -> Pages:
        """Takes the pages that a span writes. Returns the page table, in which only the span's own pages are valid."""
        first, last = start // self._page_size, -(-end // self._page_size)
        if lacking := [index for index, page in enumerate(self._table[first:last].tolist(), first) if page == ABSENT]:
            self._table = self._table.copy()
            self._table[lacking] = self.pool.take(len(lacking))
        return self._table

    def _advance(self, num_computed: int) -> bool:
        if self._cached < self._prompt_length:
            self._cache(num_computed)
        # It keeps enough for another sequence to resume from its last whole page.
        whole = num_computed // self._page_size * self._page_size
        if (first := self.pool.retention.first(whole)) > self._first:
            self.pool.drop(self._held_before(first))
            self._first = first
        if num_computed >= self._prompt_length:
            self.next_update = whole + self._page_size
        return False

    def _cache_end(self, num_computed: int) -> None:
        self._cache(num_computed)
        self._promote(num_computed // self._page_size)

    def _cache(self, num_computed: int) -> None:
        before, end, self._cached = self._cached // self._page_size, num_computed // self._page_size, num_computed
        if self.may_cache:
            keys = self._chain.keys(end)
            indices = self._first + np.flatnonzero(self._table[self._first : end] != ABSENT)
            self.pool.cache(digests(keys[indices]), self._table[indices].tolist())
            for pages in sorted(pages for pages in self.checkpoints.likely if before < pages <= end):
                self._promote(pages)

    def _held_before(self, end: int) -> list[int]:
        return [page for page in self._table[self._first : end].tolist() if page != ABSENT]


class _LeftState(NamedTuple):
    """A state that a sequence has moved on from."""

    position: int  # the tokens that it has seen. Only if they fill whole pages is it a checkpoint.
    page: int
    until: int  # it is held until that many tokens are computed, as a step in flight writes or reads it


class RecurrentAllocation(StateAllocation):
    """A recurrent state, which is updated in place, in the one page that the sequence reserves.

    To leave a checkpoint, the sequence goes on in a new page. Draft tokens also get a page each, and that of the last
    accepted one becomes the sequence's own. Both do without if the pool has none to spare. A step that is queued behind
    draft tokens cannot know which state to update, so a page for its first token is taken along with theirs.
    """

    def open(self, length: int) -> None:
        # The page with the state after the scheduled tokens. Until the first span, it may be a cached one.
        self._newest, self._position = next(iter(self._resume(length).values()), ABSENT), length
        self._own = self._newest if self.awaited else self.pool.take(1)[0]
        self._left: list[_LeftState] = []
        self._drafts: list[int] = []
        self._spare: list[int] = []  # that page, until such a step is scheduled
        self._queued: list[int] = []  # then that page, and those of its own draft tokens
        # The answer's last checkpoint so far, with its page's eviction count. Only the final one is worth a digest.
        self._set_aside: tuple[_LeftState, int] | None = None

    @property
    def pages(self) -> list[int]:
        shared = {self._newest} - {self._own, ABSENT}
        return [self._own, *shared, *(state.page for state in self._left), *self._drafts, *self._spare, *self._queued]

    def page_at(self, index: int) -> int:
        return self._newest

    def schedule(self, start: int, end: int) -> StateSpan:
        if self._drafts:
            self._queued, self._spare = self._spare, []
            return StateSpan(self._own, [(end, self._queued[0])], tuple(self._drafts))
        span, size, pool = StateSpan(self._newest, []), self._page_size, self.pool
        if span.source == self._own:
            if start % size == 0 and pool.obtainable:
                self._leave(start, end)
        elif span.source != ABSENT:
            self._left.append(_LeftState(start, span.source, end))
        if end - start > 1:
            for position in self._checkpoints_within(start, end):
                span.written.append((position, self._own))
                self._leave(position, end)
        span.written.append((end, self._own))
        self._newest, self._position = self._own, end
        return span

    def schedule_drafts(self, count: int) -> list[StateSpan]:
        """The spans of that many draft tokens after the scheduled ones. The pool must have one page more."""
        pages, self._spare = self.pool.take(count), self.pool.take(1)
        chain = enumerate(pairwise((self._queued or [self._own]) + pages), self._position + len(self._queued) + 1)
        (self._queued or self._drafts).extend(pages)
        return [StateSpan(source, [(end, page)]) for end, (source, page) in chain]

    def reject_drafts(self) -> bool:
        """Frees the pages of the draft tokens that were not accepted. Returns whether that makes room."""
        was_full = self.pool.is_full
        self.pool.drop(self._drafts)
        if self._queued:  # from here on, that step is like one that was scheduled now
            self._drafts, self._queued = self._queued, []
            self._go_on_in_next_draft()
        else:
            self.pool.drop(self._spare)
            self._drafts, self._spare = [], []
        return was_full

    def _go_on_in_next_draft(self) -> None:
        self._left.append(_LeftState(self._position, self._own, self._position + 1))
        self._own = self._newest = self._drafts.pop(0)
        self._position += 1

    def _checkpoints_within(self, start: int, end: int) -> list[int]:
        """The positions within a span at which it leaves a state: as many as the pool can spare, the likely first."""
        pool, size = self.pool, self._page_size
        likely, guessed = (
            [n * size for n in each if start < n * size < end]
            for each in (sorted(self.checkpoints.likely, reverse=True), self.checkpoints.guessed)
        )
        spare = max(0, int((pool.pages - pool.reserved) * _SPARE_SHARE) - pool.unreserved_held - len(likely))
        return sorted((likely + guessed[:spare])[: pool.obtainable])

    def _leave(self, position: int, until: int) -> None:
        self._left.append(_LeftState(position, self._own, until))
        [self._own] = self.pool.take(1)

    def _advance(self, num_computed: int) -> bool:
        if not self._left and num_computed <= self._position:
            return False
        was_full = self.pool.is_full
        if num_computed > self._position:  # a draft token has been accepted
            self._go_on_in_next_draft()
        while self._left and self._left[0].until <= num_computed:
            self._settle(self._left.pop(0))
        return was_full

    def _settle(self, state: _LeftState) -> None:
        """Drops a state that no step uses any more, into the cache."""
        pages = state.position // self._page_size
        if state.position % self._page_size:
            self.pool.drop([state.page])
        elif pages in self.checkpoints.likely or pages in self.checkpoints.guessed:
            self._cache(state.position, state.page, is_likely=pages in self.checkpoints.likely)
            self.pool.drop([state.page])
        else:
            self.pool.drop(earlier.page for earlier in self._take_back())
            self._set_aside = state, self.pool.set_aside(state.page)

    def _cache_end(self, num_computed: int) -> None:
        # A step that ran beyond the last token has left states that are of no use.
        self._left[:0] = self._take_back()
        states = [*self._left, _LeftState(self._position, self._newest, 0)]
        usable = [state for state in states if 0 < state.position <= num_computed]
        if last := max((state for state in usable if state.position % self._page_size == 0), default=None):
            self._cache(last.position, last.page, is_likely=True)

    def _cache(self, position: int, page: int, is_likely: bool) -> None:
        if self.may_cache:
            pages = position // self._page_size
            self.pool.cache(digests(self._chain.keys(pages)[-1:]), [page], are_fine=pages in self.checkpoints.fine)
            if is_likely:
                self._promote(pages)

    def _take_back(self) -> list[_LeftState]:
        """Holds the state that was set aside, if it is still there."""
        aside, self._set_aside = self._set_aside, None
        return [aside[0]] if aside and self.pool.take_back(aside[0].page, aside[1]) else []
