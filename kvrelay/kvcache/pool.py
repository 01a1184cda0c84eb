"""A node's pages and metadata slots: which are free, cached or held."""

from collections.abc import Iterator

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.holding import Holding
from kvrelay.kvcache.radix import Branch, RadixTree
from kvrelay.kvcache.tail import ABSENT, Tail, TailPool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import NO_PAGES, CacheChange, Pages
from kvrelay.protocol.figures import PageCounts
from kvrelay.protocol.keys import Chain

_RUN_TOKENS = 2048  # the mean length of run that an allocation aims for
_SLACK = 1 / 16  # the share of the pool that the cache may have to give up for that


class PagePool:
    """The block manager: owns a node's KV pages and metadata slots, and the prefix cache over them."""

    def __init__(self, pages: int, page_size: int, slots: int, tails: TailPool | None = None) -> None:
        self.pages, self.page_size, self.slots, self.tails = pages, page_size, slots, tails
        self.version = 0  # goes up whenever a reservation that failed might now succeed
        self.capacity = pages * page_size  # tokens
        self._run_pages = self.pages_for(_RUN_TOKENS)
        self._allocator = PageAllocator(pages)
        self._tree = RadixTree()
        self._free_slots = list(range(slots))
        self._holdings: set[Holding] = set()
        self.changes: list[CacheChange] = []  # for the step loop to take
        self.tenancy = np.zeros(pages, np.int64)  # by page, so that a copy can tell that its page was reused

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def share_taken_by(self, page_counts: list[int]) -> float:
        """The fraction of the scarcest resource (pages, slots or state pages) that sequences of these sizes take."""
        of_state_pool = (
            sum(self.tails.reach.quota(pages, False) for pages in page_counts) / self.tails.pages if self.tails else 0
        )
        return max(sum(page_counts) / self.pages, len(page_counts) / self.slots, of_state_pool)

    def cached_tokens(self, chain: Chain, matched: int) -> int:
        """How many of the first `matched` tokens a reservation made now would find in the prefix cache."""
        return self._resumable(chain, self._match(chain, matched)).depth * self.page_size

    def reserve(self, chain: Chain, matched: int, length: int, given: int = 0) -> Holding | None:
        """Takes a slot, what is cached of the first `matched` tokens, and new pages up to `length`: all, or nothing.

        The sequence goes on from the end of that prefix, unless others are to fill in the first `given` tokens.
        """
        if not self._free_slots or (self.tails and not self.tails.has_room(self.pages_for(length), not given)):
            return None
        common = self._match(chain, matched)
        checkpoint, prefix = common.depth - 1, common if given else self._resumable(chain, common)
        self._tree.lock(prefix)
        if (count := self.pages_for(length) - prefix.depth) > self._obtainable:
            self._tree.unlock(prefix)
            return None
        pages = np.concatenate([prefix.prefix_pages(), self._allocate(count)])
        holding = Holding(pages, prefix, NO_PAGES, self._free_slots.pop(), prefix.depth, chain, self._tree)
        if self.tails:
            holding.tail = Tail(np.full_like(pages, ABSENT), 0 if given else len(chain.tokens), checkpoint)
            self.tails.open(holding.tail, chain.keys(prefix.depth), given or prefix.depth * self.page_size)
        self._holdings.add(holding)
        return holding

    def grow(self, holding: Holding, length: int) -> bool:
        count = self.pages_for(length) - len(holding.pages)
        if count > self._obtainable:
            return False
        if self.tails and holding.tail and not self.tails.grow(holding.tail, len(holding.pages) + count):
            return False
        holding.pages = np.concatenate([holding.pages, self._allocate(count, after=int(holding.pages[-1]))])
        return True

    def cover(self, holding: Holding, start: int, end: int) -> Pages | None:
        """Allocates the state pages that a span writes. Returns the sequence's table of them, if the model has any."""
        if not (self.tails and holding.tail):
            return None
        self.tails.cover(holding.tail, start, end)
        return holding.tail.table

    def land(self, holding: Holding, landed: int, cache: bool) -> None:
        """Notes that the KV of that many tokens is stored, and frees the state pages that have fallen behind."""
        if holding.tail:
            holding.tail.awaited = []
        if cache:
            self.share(holding, landed)
        if self.tails and holding.tail:
            self.version += self.tails.trim(holding.tail, landed)

    def share(self, holding: Holding, landed: int) -> None:
        """Inserts the whole pages among the computed tokens into the prefix cache."""
        old, end = holding.prefix, landed // self.page_size
        if self.tails and holding.tail and self.is_findable(holding):
            self.tails.share(holding.tail, holding.chain.keys(end))
        if end <= old.depth or not self.is_findable(holding):
            return
        self.version += 1
        keys = holding.chain.keys(end)[old.depth :]
        prefix = self._tree.match(old, keys)
        holding.duplicates = np.concatenate([holding.duplicates, holding.pages[old.depth : prefix.depth]])
        if prefix.depth < end:
            prefix = self._tree.attach(prefix, keys[prefix.depth - old.depth :], holding.pages[prefix.depth : end])
            self.changes.append(CacheChange("stored", "GPU", prefix.keys))
        self._tree.lock(prefix)
        self._tree.unlock(old)
        holding.prefix = prefix

    def release(self, holding: Holding) -> None:
        if holding in self._holdings:
            self.version += 1
            self._holdings.remove(holding)
            self._allocator.free(holding.own_pages)
            holding.tree.unlock(holding.prefix)
            if not self.is_findable(holding):
                self._evict(holding.tree, holding.tree.evictable_pages)
            if self.tails and holding.tail:
                self.tails.release(holding.tail)
            self._free_slots.append(holding.slot)

    def is_findable(self, holding: Holding) -> bool:
        """False if the prefix cache has been flushed since the allocation was made."""
        return holding.tree is self._tree

    def next_to_go(self, pages: int) -> Iterator[Branch]:
        """The radix nodes from which an allocation of this many pages may evict."""
        pages += int(self.pages * _SLACK) - self._allocator.free_count
        for node in self._tree.coldest():
            if pages <= 0:
                return
            pages -= len(node.pages)
            yield node

    def flush(self) -> None:
        """Empties the prefix cache. Pages that sequences have locked stay theirs, and are freed on release."""
        old, self._tree = self._tree, RadixTree()
        self._evict(old, old.evictable_pages)
        if self.tails:
            self.tails.flush()
        self.version += 1
        self.changes.append(CacheChange("cleared", "GPU", old.root.keys))

    def counts(self) -> PageCounts:
        """Counts the pages in each state independently, so that a leaked page shows in the sum."""
        held, quarantined = self._locked_pages(), 0
        for holding in self._holdings:
            own = len(holding.duplicates) + len(holding.pages) - holding.prefix.depth
            if holding.quarantined:
                quarantined += own
            else:
                held += own
        total, free, cached = self._allocator.total, self._allocator.free_count, self._tree.evictable_pages
        counts = PageCounts(total, free, cached, held, quarantined)
        if free + cached + held + quarantined != total:
            raise LeakError(f"pages have leaked: {counts}")
        return counts

    def tail_counts(self) -> PageCounts | None:
        quarantined = sum(len(h.tail.awaited) for h in self._holdings if h.quarantined and h.tail)
        return self.tails.counts(quarantined) if self.tails else None

    def audit(self, owned: set[Holding]) -> None:
        """Checks for leaks. `owned` is all that the node's sequences hold."""
        if owned != self._holdings:
            raise LeakError(f"holdings have leaked: the pool has {len(self._holdings)}, the sequences {len(owned)}")
        if sorted(self._free_slots + [holding.slot for holding in owned]) != list(range(self.slots)):
            raise LeakError(f"slots have leaked: {len(self._free_slots)} free and {len(owned)} held, of {self.slots}")
        locked = sum(len(node.pages) for node in {node for h in owned for node in h.prefix.path()})
        if locked != self._locked_pages():
            raise LeakError(f"cached pages have leaked: {self._locked_pages()} are locked, {locked} of them in use")
        self.counts()
        if self.tails:
            self.tails.audit([holding.tail for holding in owned if holding.tail])

    @property
    def _obtainable(self) -> int:
        return self._allocator.free_count + self._tree.evictable_pages

    def _locked_pages(self) -> int:
        return sum(tree.locked_pages for tree in {self._tree, *(holding.tree for holding in self._holdings)})

    def _match(self, chain: Chain, length: int) -> Branch:
        # The last token is always computed, as its logits give the next one.
        return self._tree.match(self._tree.root, chain.keys((length - 1) // self.page_size))

    def _resumable(self, chain: Chain, prefix: Branch) -> Branch:
        """The longest part of a matched prefix from which the state pool can resume."""
        if not self.tails:
            return prefix
        return self._tree.match(self._tree.root, chain.keys(self.tails.resumable(chain.keys(prefix.depth))))

    def _evict(self, tree: RadixTree, count: int) -> None:
        if evicted := tree.evict(count):
            keys, pages = map(np.concatenate, zip(*evicted, strict=True))
            self._allocator.free(pages)
            self.tenancy[pages] += 1
            if tree is self._tree:
                self.changes.append(CacheChange("removed", "GPU", keys))

    def _allocate(self, count: int, after: int | None = None) -> Pages:
        allocator, tree = self._allocator, self._tree
        self._evict(tree, max(0, count - allocator.free_count))
        # Evicting only the shortfall would reuse the same fragments for ever. Left free, they merge into long runs.
        runs, most_free = -(-count // self._run_pages), count + int(allocator.total * _SLACK)
        while allocator.in_longest_runs(runs) < count and allocator.free_count < most_free and tree.evictable_pages:
            self._evict(tree, min(tree.evictable_pages, self._run_pages, most_free - allocator.free_count))
        return allocator.allocate(count, after)
