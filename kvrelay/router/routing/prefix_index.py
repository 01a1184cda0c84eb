"""The router's prefix index, for cache-aware routing: which pages each node has cached, by tier, from its KV events.

A page's hash stands for its whole prefix, so an overlap is found by bisection, and any sample of the pages will do: an
index that reaches its bound lists only the hashes that are multiples of a stride. It grows coarse, but never blind.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.protocol.pages import CHECKPOINT_BIT, CacheChange, Tier, chain_of, hashes
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.settings import DEFAULT_INDEX_PAGES


class SampledHashes(NamedTuple):
    """The hashes of those of a prompt's pages that the index would list at its current stride."""

    hashes: list[int]
    tokens: Sequence[int]  # `tokens[n]` is the length of the prefix that the first `n` hashes stand for


NO_HASHES = SampledHashes([], [0])


class PromptHashes:
    """A prompt's page hashes, as nodes compute them. They are computed on first use, which may be on another thread."""

    __slots__ = ("_hashes", "_options", "_prompt")

    def __init__(self, prompt: list[int], options: SequenceOptions | None) -> None:
        self._prompt, self._options = prompt, options
        self._hashes: dict[int, list[int]] = {}  # by page size

    def hashed(self, page_size: int) -> list[int]:
        if page_size not in self._hashes:
            chain = chain_of(self._prompt, page_size, self._options)
            self._hashes[page_size] = chain.new_hashes(self._reusable() // page_size)
        return self._hashes[page_size]

    def sampled(self, page_size: int, stride: int) -> SampledHashes:
        pages = self.hashed(page_size)
        if stride == 1:
            return SampledHashes(pages, range(0, (len(pages) + 1) * page_size, page_size))
        kept = [at for at, page in enumerate(pages) if not page % stride]
        return SampledHashes([pages[at] for at in kept], [0, *((at + 1) * page_size for at in kept)])

    def _reusable(self) -> int:
        """How many tokens a cache could supply: not the last, nor any whose logits or hidden state are wanted."""
        tokens = len(self._prompt) - 1
        if wanted := self._options and self._options.outputs:
            tokens = min(tokens, wanted.prompt_from - 1) if wanted.prompt_from else tokens
            tokens = tokens if wanted.states_from is None else min(tokens, wanted.states_from)
        return tokens


PageHashes = dict[int, int]  # by hash. Unlike a set, a dict of numbers is never gone through by the garbage collector.


class Overlap(NamedTuple):
    """How many of a prompt's sampled hashes a node has, down to each tier. A tier counts only after those above."""

    pool: int
    host: int
    storage: int


class NodeCacheIndex:
    """The hashes of the pages that one node has, by tier."""

    __slots__ = ("host", "pool", "sent", "storage", "stride")

    def __init__(self) -> None:
        self.pool: PageHashes = {}
        self.host: PageHashes = {}
        self.storage: PageHashes = {}
        self.sent: PageHashes = {}  # what is about to be in its pool, with the number of the last prompt that brings it
        self.stride = 1  # it lists only multiples of this; the index's own stride may be ahead

    def __len__(self) -> int:
        return len(self.pool) + len(self.host) + len(self.storage) + len(self.sent)

    def hashes_in(self, tier: Tier) -> PageHashes:
        return self.pool if tier == "GPU" else self.host if tier == "CPU_PINNED" else self.storage

    def overlap(self, prompt: list[int]) -> Overlap:
        pool = _first_missing(self.sent, prompt, _first_missing(self.pool, prompt, 0))
        host = _first_missing(self.host, prompt, pool) if self.host else pool
        return Overlap(pool, host, _first_missing(self.storage, prompt, host) if self.storage else host)

    def at_checkpoints(self, prompt: list[int], overlap: Overlap) -> Overlap:
        """Shortens an overlap to the places where a model with sliding windows or recurrent states can resume."""
        ends, tiers = [0], (self.pool, self.host, self.storage)
        for lowest, end in enumerate(overlap, 1):
            if end and prompt[end - 1] in self.sent:  # that prompt is about to leave checkpoints
                ends.append(end)
                continue
            candidates = range(end, ends[-1], -1)
            found = (
                next((n for n in candidates if prompt[n - 1] ^ CHECKPOINT_BIT in t), 0) for t in tiers[:lowest] if t
            )
            ends.append(max([ends[-1], *found]))
        return Overlap(*ends[1:])


class ExpectedPages(NamedTuple):
    """Pages that count as cached because a prompt with them was sent, until the node's own events confirm them."""

    cache: NodeCacheIndex
    number: int
    hashes: list[int]


class PrefixIndex:
    def __init__(self, most_pages: int = DEFAULT_INDEX_PAGES) -> None:
        self.pages, self.stride = 0, 1
        self.caches: dict[str, NodeCacheIndex] = {}  # by incarnation
        self._max_pages, self._prompts_sent = most_pages, 0
        self._settled: list[ExpectedPages] = []  # since the last tick
        self._expiring: list[ExpectedPages] = []  # settled before it, so their events will have come by the next

    def open(self, node: str) -> NodeCacheIndex:
        return self.caches.setdefault(node, NodeCacheIndex())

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
        self._add(self.caches[node].hashes_in(tier), self._sample(pages), 0)

    def remove(self, node: str, tier: Tier, pages: list[int]) -> None:
        cached = self.caches[node].hashes_in(tier)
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

    def expect(self, cache: NodeCacheIndex, sampled: SampledHashes) -> ExpectedPages:
        """Counts a prompt that was just sent as cached. Otherwise a burst would scatter before its first event came."""
        self._prompts_sent += 1
        pages = sampled.hashes[_first_missing(cache.pool, sampled.hashes, 0) :]
        self._add(cache.sent, pages, self._prompts_sent)
        return ExpectedPages(cache, self._prompts_sent, pages)

    def settle(self, expected: ExpectedPages) -> None:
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

    def _add(self, cached: PageHashes, pages: list[int], value: int) -> None:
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


def _first_missing(cached: PageHashes, prompt: list[int], start: int) -> int:
    """The index of the first hash from `start` on that is not in `cached`."""
    if start == len(prompt) or prompt[start] not in cached:
        return start
    return bisect_left(prompt, True, start + 1, key=lambda page: page not in cached)
