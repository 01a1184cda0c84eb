"""A node's pages and metadata slots, and the one object through which a sequence holds them."""

from dataclasses import dataclass

import numpy as np

from kvrelay.kvcache.allocator import NO_PAGES, PageAllocator
from kvrelay.kvcache.radix import Branch, Keys, RadixTree
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import Pages
from kvrelay.protocol.messages import PageCounts

_RUN_TOKENS = 2048  # the mean length of run that an allocation aims for
_SLACK = 1 / 16  # the share of the pool that the cache may have to give up for that


@dataclass(eq=False, slots=True)
class Holding:
    """All that one sequence holds."""

    pages: Pages  # in token order; replaced and never changed in place, as steps in flight refer to it
    prefix: Branch  # the cached pages that it has locked
    duplicates: Pages  # its own pages before the prefix's end, where another sequence cached the same tokens first
    slot: int
    quarantined: bool = False

    @property
    def own_pages(self) -> Pages:
        return np.concatenate([self.duplicates, self.pages[self.prefix.depth :]])


class PagePool:
    def __init__(self, pages: int, page_size: int, slots: int) -> None:
        self.pages, self.page_size, self.slots = pages, page_size, slots
        self.version = 0  # goes up whenever a reservation that failed might now succeed
        self.capacity = pages * page_size  # tokens
        self._run_pages = self.pages_for(_RUN_TOKENS)
        self._allocator = PageAllocator(pages)
        self._tree = RadixTree()
        self._free_slots = list(range(slots))
        self._holdings: set[Holding] = set()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def cached_tokens(self, tokens: list[int]) -> int:
        """How many of `tokens` a reservation made now would find in the cache."""
        return self._match(tokens).depth * self.page_size

    def reserve(self, tokens: list[int], length: int) -> Holding | None:
        """Takes a slot, the cached prefix of `tokens` and new pages up to `length` tokens: all, or nothing."""
        if not self._free_slots:
            return None
        prefix = self._match(tokens)
        self._tree.lock(prefix)
        new_pages = self._allocate(self.pages_for(length) - prefix.depth)
        if new_pages is None:
            self._tree.unlock(prefix)
            return None
        holding = Holding(np.concatenate([prefix.prefix_pages(), new_pages]), prefix, NO_PAGES, self._free_slots.pop())
        self._holdings.add(holding)
        return holding

    def grow(self, holding: Holding, length: int) -> bool:
        new_pages = self._allocate(self.pages_for(length) - len(holding.pages), after=int(holding.pages[-1]))
        if new_pages is not None:
            holding.pages = np.concatenate([holding.pages, new_pages])
        return new_pages is not None

    def share(self, holding: Holding, tokens: list[int], landed: int) -> None:
        """Puts the whole pages among the first `landed` tokens into the cache."""
        old, end = holding.prefix, landed // self.page_size
        if end <= old.depth:
            return
        self.version += 1
        keys = self._keys(tokens, old.depth, end)
        prefix = self._tree.match(old, keys)
        holding.duplicates = np.concatenate([holding.duplicates, holding.pages[old.depth : prefix.depth]])
        if prefix.depth < end:
            prefix = self._tree.attach(prefix, keys[prefix.depth - old.depth :], holding.pages[prefix.depth : end])
        self._tree.lock(prefix)
        self._tree.unlock(old)
        holding.prefix = prefix

    def release(self, holding: Holding) -> None:
        if holding in self._holdings:
            self.version += 1
            self._holdings.remove(holding)
            self._allocator.free(holding.own_pages)
            self._tree.unlock(holding.prefix)
            self._free_slots.append(holding.slot)

    def counts(self) -> PageCounts:
        """Counts each state from its own books, so that a leaked page shows."""
        held, quarantined = self._tree.locked_pages, 0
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

    def audit(self, owned: set[Holding]) -> None:
        """`owned` is all that the node's sequences hold."""
        if owned != self._holdings:
            raise LeakError(f"holdings have leaked: the pool has {len(self._holdings)}, the sequences {len(owned)}")
        if sorted(self._free_slots + [holding.slot for holding in owned]) != list(range(self.slots)):
            raise LeakError(f"slots have leaked: {len(self._free_slots)} free and {len(owned)} held, of {self.slots}")
        locked = sum(len(branch.pages) for branch in {branch for h in owned for branch in h.prefix.path()})
        if locked != self._tree.locked_pages:
            raise LeakError(f"cached pages have leaked: {self._tree.locked_pages} are locked, {locked} of them in use")
        self.counts()

    def _match(self, tokens: list[int]) -> Branch:
        # The last token is always computed, as its logits give the next one.
        return self._tree.match(self._tree.root, self._keys(tokens, 0, (len(tokens) - 1) // self.page_size))

    def _keys(self, tokens: list[int], first_page: int, end_page: int) -> Keys:
        size = self.page_size
        return np.array(tokens[first_page * size : end_page * size], np.int32).reshape(-1, size)

    def _allocate(self, count: int, after: int | None = None) -> Pages | None:
        allocator, tree = self._allocator, self._tree
        if count > allocator.free_count + tree.evictable_pages:
            return None
        allocator.free(tree.evict(max(0, count - allocator.free_count)))
        # Evicting no more than is lacking would hand the same slivers round for ever. Left free, they grow together.
        runs, most_free = -(-count // self._run_pages), count + int(allocator.total * _SLACK)
        while allocator.in_longest_runs(runs) < count and allocator.free_count < most_free and tree.evictable_pages:
            allocator.free(tree.evict(min(tree.evictable_pages, self._run_pages, most_free - allocator.free_count)))
        return allocator.allocate(count, after)
