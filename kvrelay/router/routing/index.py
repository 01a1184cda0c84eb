"""Which pages each node has cached, by tier, as its events have told.

A page's hash stands for its whole prefix, so an overlap is found by bisection, and any sample of the pages will do: an
index that reaches its bound lists only the hashes that are multiples of a stride. It grows coarse, but never blind.
"""

from bisect import bisect_left
from typing import NamedTuple

from kvrelay.protocol.events import CacheChange, Tier
from kvrelay.protocol.keys import hashes
from kvrelay.router.routing.prefixes import Marks
from kvrelay.settings import DEFAULT_INDEX_PAGES

Shelf = dict[int, int]  # by hash. Unlike a set, a dict of numbers is never gone through by the garbage collector.


class Overlap(NamedTuple):
    """How many of a prompt's sampled hashes a node has, down to each tier. A tier counts only after those above."""

    pool: int
    host: int
    storage: int


class Cache:
    """The hashes of the pages that one node has, by tier."""

    __slots__ = ("host", "pool", "sent", "storage", "stride")

    def __init__(self) -> None:
        self.pool: Shelf = {}
        self.host: Shelf = {}
        self.storage: Shelf = {}
        self.sent: Shelf = {}  # what is about to be in its pool, with the number of the last prompt that brings it
        self.stride = 1  # it lists only multiples of this; the index's own stride may be ahead

    def __len__(self) -> int:
        return len(self.pool) + len(self.host) + len(self.storage) + len(self.sent)

    def shelf(self, tier: Tier) -> Shelf:
        return self.pool if tier == "GPU" else self.host if tier == "CPU_PINNED" else self.storage

    def overlap(self, prompt: list[int]) -> Overlap:
        pool = _first_missing(self.sent, prompt, _first_missing(self.pool, prompt, 0))
        host = _first_missing(self.host, prompt, pool)
        return Overlap(pool, host, _first_missing(self.storage, prompt, host))


class Promise(NamedTuple):
    """Pages that count as cached because a prompt with them was sent, until the node's own events confirm them."""

    cache: Cache
    number: int
    hashes: list[int]


class PrefixIndex:
    def __init__(self, most_pages: int = DEFAULT_INDEX_PAGES) -> None:
        self.pages, self.stride = 0, 1
        self.caches: dict[str, Cache] = {}  # by incarnation
        self._max_pages, self._prompts_sent = most_pages, 0
        self._settled: list[Promise] = []  # since the last tick
        self._expiring: list[Promise] = []  # settled before it, so their events will have come by the next

    def open(self, node: str) -> Cache:
        return self.caches.setdefault(node, Cache())

    def forget(self, node: str) -> None:
        self.clear(node)
        del self.caches[node]

    def note(self, node: str, changes: list[CacheChange]) -> None:
        """Applies cache changes directly. The simulator has them without their being published as events."""
        for change in changes if node in self.caches else ():
            if change.kind == "cleared":
                self.clear(node)
            else:
                apply = self.store if change.kind == "stored" else self.remove
                apply(node, change.tier, hashes(change.keys).tolist())

    def store(self, node: str, tier: Tier, pages: list[int]) -> None:
        self._add(self.caches[node].shelf(tier), self._sample(pages), 0)

    def remove(self, node: str, tier: Tier, pages: list[int]) -> None:
        cached = self.caches[node].shelf(tier)
        self.pages -= len(cached)
        for page in pages:
            cached.pop(page, None)
        self.pages += len(cached)

    def clear(self, node: str) -> None:
        cache = self.caches[node]
        self.pages -= len(cache)
        cache.pool, cache.host, cache.storage, cache.sent, cache.stride = {}, {}, {}, {}, 1
        if self.stride > 1 and not self.pages:
            self.stride = 1
            for cache in self.caches.values():
                cache.stride = 1

    def promise(self, cache: Cache, sampled: Marks) -> Promise:
        """Counts a prompt that was just sent as cached. Otherwise a burst would scatter before its first event came."""
        self._prompts_sent += 1
        pages = sampled.hashes[_first_missing(cache.pool, sampled.hashes, 0) :]
        self._add(cache.sent, pages, self._prompts_sent)
        return Promise(cache, self._prompts_sent, pages)

    def settle(self, expected: Promise) -> None:
        """Lets expected pages expire, once their prompt has been computed or never will be."""
        self._settled.append(expected)

    def tick(self) -> None:
        for cache, number, pages in self._expiring:
            sent = cache.sent
            self.pages -= len(sent)
            for page in pages:
                if sent.get(page) == number:
                    del sent[page]
            self.pages += len(sent)
        self._expiring, self._settled = self._settled, []

    def _sample(self, pages: list[int]) -> list[int]:
        return pages if self.stride == 1 else [page for page in pages if not page % self.stride]

    def _add(self, cached: Shelf, pages: list[int], value: int) -> None:
        self.pages -= len(cached)
        cached.update(dict.fromkeys(pages, value))
        self.pages += len(cached)
        while self.pages > self._max_pages:
            self._thin_out()

    def _thin_out(self) -> None:
        """Halves the sample of one node's pages. All nodes at once would hold up the event loop."""
        cache = next((cache for cache in self.caches.values() if cache.stride < self.stride), None)
        if cache is None:
            self.stride *= 2
            return
        self.pages -= len(cache)
        cache.stride = stride = self.stride
        cache.pool, cache.host, cache.storage, cache.sent = (
            {page: value for page, value in cached.items() if not page % stride}
            for cached in (cache.pool, cache.host, cache.storage, cache.sent)
        )
        self.pages += len(cache)


def _first_missing(cached: Shelf, prompt: list[int], start: int) -> int:
    """The index of the first hash from `start` on that is not in `cached`."""
    if start == len(prompt) or prompt[start] not in cached:
        return start
    return bisect_left(prompt, True, start + 1, key=lambda page: page not in cached)
