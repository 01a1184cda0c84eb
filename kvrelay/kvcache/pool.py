"""The KV page pool: which of a node's pages and metadata slots are free, in the prefix cache, or held by a sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from kvrelay.kvcache.allocator import PageAllocator
from kvrelay.kvcache.groups import CacheGroup, Checkpoints, resumable
from kvrelay.kvcache.prefix_cache import RadixNode, RadixTree
from kvrelay.kvcache.state_allocations import RecurrentAllocation, StateAllocation, WindowAllocation
from kvrelay.kvcache.state_pool import StatePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.pages import (
    NO_PAGES,
    CacheChange,
    PageKeyChain,
    Pages,
    PageSet,
    digests,
    keys_from_digests,
    state_keys,
)
from kvrelay.protocol.stats import PageCounts

_RUN_TOKENS = 2048  # the mean length of run that an allocation aims for
_SLACK = 1 / 16  # the share of the pool that the cache may have to give up for that


@dataclass(eq=False, slots=True)
class KvAllocation:
    """All the memory that one sequence holds: KV pages, a locked prefix, state pages and a metadata slot."""

    pages: Pages  # in token order; replaced and never changed in place, as steps in flight refer to it
    prefix: RadixNode  # the cached pages that it has locked
    duplicates: Pages  # its own pages for tokens that another sequence cached first; a step in flight may read them
    slot: int
    hit_pages: int  # that were found in the prefix cache when it was reserved
    chain: PageKeyChain
    tree: RadixTree  # the tree of `prefix`; after a flush, an old one that no lookup reaches
    states: tuple[StateAllocation, ...] = ()  # one for each state pool; the next two fields have them by kind
    windows: tuple[WindowAllocation, ...] = ()
    recurrent: RecurrentAllocation | None = None
    window_tables: tuple[Pages, ...] = ()  # of its last span; they serve any that ends by `window_end` too
    window_end: int = 0
    quarantined: bool = False

    @property
    def own_pages(self) -> Pages:
        return np.concatenate([self.duplicates, self.pages[self.prefix.depth :]])

    def schedule_windows(self, start: int, end: int) -> tuple[Pages, ...]:
        """Takes the pages that a span writes for each group of sliding windows, and returns their page tables."""
        if self.windows and end > self.window_end:
            self.window_tables = tuple([state.schedule(start, end) for state in self.windows])
            self.window_end = end + -end % self.windows[0].pool.retention.page_size
        return self.window_tables

    def awaited(self, main: slice) -> PageSet:
        """The pages that others are to fill: these of the main pool, and all that it awaits in the state pools."""
        states = (np.array([*state.awaited.values()], np.int32) for state in self.states)
        return PageSet(self.pages[main], tuple(states))


class CachedPages(NamedTuple):
    """Pages of the prefix cache that are read without a lock, and what shows later whether they were still there."""

    pages: PageSet
    tree: RadixTree
    eviction_counts: list[list[int]]  # by cache group


class PagePool:
    """The block manager: owns a node's KV pages and metadata slots, and the prefix cache over them."""

    def __init__(self, pages: int, page_size: int, slots: int, groups: Iterable[CacheGroup] = ()) -> None:
        """`groups` are the cache groups other than the main pool's. One of recurrent states comes last."""
        self.pages, self.page_size, self.slots = pages, page_size, slots
        self.state_pools = [StatePool(group) for group in groups]
        if self.state_pools:
            self.state_pools[-1].on_change = self._publish_checkpoints
        self.version = 0  # goes up whenever a reservation that failed might now succeed
        self.capacity = pages * page_size  # tokens
        self._run_pages = self.pages_for(_RUN_TOKENS)
        self._allocator = PageAllocator(pages)
        self._tree = RadixTree()
        self._free_slots = list(range(slots))
        self._allocations: set[KvAllocation] = set()
        self.changes: list[CacheChange] = []  # for the step loop to take
        self.eviction_counts = np.zeros(pages, np.int64)  # by page, so that a copy can tell that its page was reused

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def share_taken_by(self, page_counts: list[int]) -> float:
        """The fraction of the scarcest resource (pages, slots or state pages) that sequences of these sizes take."""
        share = max(sum(page_counts) / self.pages, len(page_counts) / self.slots)
        for pool in self.state_pools:
            share = max(share, sum(pool.retention.quota(pages, is_prompt=False) for pages in page_counts) / pool.pages)
        return share

    @property
    def free_pages(self) -> int:
        return self._allocator.free_count

    def shared_pages(self, chain: PageKeyChain, matched: int) -> int:
        """How many pages of the first `matched` tokens the main pool has, whatever the state pools have."""
        return self._match(chain, matched).depth

    def cached_tokens(self, chain: PageKeyChain, matched: int) -> int:
        """How many of the first `matched` tokens a reservation made now would find in the prefix cache."""
        return self._resumable(chain, self._match(chain, matched)).depth * self.page_size

    def offer(self, chain: PageKeyChain, matched: int) -> int:
        """`cached_tokens` in pages, for a peer that may ask for them. Their state pages count as just used."""
        end = self.cached_tokens(chain, matched) // self.page_size
        for pool in self.state_pools:
            pool.promote(digests(chain.keys(end)[pool.retention.first(end * self.page_size) :]))
        return end

    def find(self, chain: PageKeyChain, main: range, states: Iterable[Iterable[int]]) -> CachedPages | None:
        """The cached pages at these indices of the main pool, and of each state pool. None if any is not cached."""
        keys = chain.keys(main.stop)
        prefix = self._tree.match(self._tree.root, keys)
        pools = zip(self.state_pools, states, strict=True)
        in_states = [list(map(pool.find, digests(keys[list(indices)]))) for pool, indices in pools]
        if prefix.depth < main.stop or any(None in pages for pages in in_states):
            return None
        pages = PageSet(prefix.prefix_pages()[main.start :], tuple(np.array(each, np.int32) for each in in_states))
        return CachedPages(pages, self._tree, self._eviction_counts_of(pages))

    def still_has(self, found: CachedPages) -> bool:
        """Whether the pages have been in the cache all the time since they were found."""
        return found.tree is self._tree and found.eviction_counts == self._eviction_counts_of(found.pages)

    def reserve(
        self,
        chain: PageKeyChain,
        matched: int,
        length: int,
        given: int = 0,
        shared: int = 0,
        stop_ids: frozenset[int] = frozenset(),
    ) -> KvAllocation | None:
        """Takes a slot, what is cached of the first `matched` tokens, and new pages up to `length`: all, or nothing.

        The sequence goes on from the end of that prefix, unless others are to fill in the first `given` tokens. Its
        first `shared` pages are known to be those of an earlier prompt, even if the pool no longer has them. Its
        `stop_ids` show where the messages of a chat end.
        """
        size, is_prompt = self.pages_for(length), not given or given < len(chain.tokens) - 1
        if not (self._free_slots and all(pool.has_room(size, is_prompt) for pool in self.state_pools)):
            return None
        common = self._match(chain, matched)
        prefix = common if given else self._resumable(chain, common)
        shared = max(shared, common.depth)  # before any of it is evicted
        self._tree.lock(prefix)
        if (count := size - prefix.depth) > self._obtainable:
            self._tree.unlock(prefix)
            return None
        pages = np.concatenate([prefix.prefix_pages(), self._allocate(count)])
        allocation = KvAllocation(pages, prefix, NO_PAGES, self._free_slots.pop(), prefix.depth, chain, self._tree)
        if self.state_pools:
            resumed = given or prefix.depth * self.page_size
            checkpoints = Checkpoints.of_prompt(
                chain.tokens, resumed // self.page_size, shared, self.page_size, stop_ids if is_prompt else frozenset()
            )
            self._open_states(allocation, resumed, checkpoints, is_prompt)
        self._allocations.add(allocation)
        return allocation

    def grow(self, allocation: KvAllocation, length: int) -> bool:
        size = self.pages_for(length)
        count = size - len(allocation.pages)
        if count > self._obtainable or not all(state.can_grow(size) for state in allocation.states):
            return False
        for state in allocation.states:
            state.grow(size)
        allocation.window_end = 0
        allocation.pages = np.concatenate([allocation.pages, self._allocate(count, after=int(allocation.pages[-1]))])
        return True

    def mark_computed(self, allocation: KvAllocation, num_computed: int, cache: bool) -> None:
        """Notes that the KV of that many tokens is stored, and frees the state pages that have fallen behind."""
        if cache:
            self.cache_prefix(allocation, num_computed)
        for state in allocation.states:
            if num_computed >= state.next_update:
                self.version += state.mark_computed(num_computed)

    def reject_drafts(self, allocation: KvAllocation) -> None:
        """Frees the recurrent states of the draft tokens that were not accepted."""
        if recurrent := allocation.recurrent:
            self.version += recurrent.reject_drafts()

    def cache_prefix(self, allocation: KvAllocation, num_computed: int) -> None:
        """Inserts the whole pages among the computed tokens into the prefix cache."""
        old, end = allocation.prefix, num_computed // self.page_size
        if end <= old.depth or not self.is_in_current_tree(allocation):
            return
        self.version += 1
        keys = allocation.chain.keys(end)[old.depth :]
        prefix = self._tree.match(old, keys)
        if prefix is not old:  # from now on it reads the cached pages, so that attention sees what sequences share
            pages = allocation.pages
            allocation.duplicates = np.concatenate([allocation.duplicates, pages[old.depth : prefix.depth]])
            allocation.pages = np.concatenate([prefix.prefix_pages(), pages[prefix.depth :]])
        if prefix.depth < end:
            prefix = self._tree.attach(prefix, keys[prefix.depth - old.depth :], allocation.pages[prefix.depth : end])
            self.changes.append(CacheChange("stored", "GPU", prefix.keys))
        self._tree.lock(prefix)
        self._tree.unlock(old)
        allocation.prefix = prefix

    def release(self, allocation: KvAllocation, num_computed: int = 0) -> None:
        """Frees all that a sequence holds. The state pools keep a checkpoint at the end of its computed tokens."""
        if allocation in self._allocations:
            self.version += 1
            self._allocations.remove(allocation)
            self._allocator.free(allocation.own_pages)
            allocation.tree.unlock(allocation.prefix)
            if not self.is_in_current_tree(allocation):
                self._evict(allocation.tree, allocation.tree.evictable_pages)
            for state in allocation.states:
                state.release(num_computed)
            self._free_slots.append(allocation.slot)

    def is_in_current_tree(self, allocation: KvAllocation) -> bool:
        """False if the prefix cache has been flushed since the allocation was made."""
        return allocation.tree is self._tree

    def eviction_candidates(self, pages: int) -> Iterator[RadixNode]:
        """The radix nodes from which an allocation of this many pages may evict."""
        pages += int(self.pages * _SLACK) - self._allocator.free_count
        for node in self._tree.eviction_order():
            if pages <= 0:
                return
            pages -= len(node.pages)
            yield node

    def flush(self) -> None:
        """Empties the prefix cache. Pages that sequences have locked stay theirs, and are freed on release."""
        old, self._tree = self._tree, RadixTree()
        self._evict(old, old.evictable_pages)
        for pool in self.state_pools:
            pool.flush()
        for state in (state for allocation in self._allocations for state in allocation.states):
            state.may_cache = False
        self.version += 1
        self.changes.append(CacheChange("cleared", "GPU", old.root.keys))

    def counts(self) -> PageCounts:
        """Counts the pages in each state independently, so that a leaked page shows in the sum."""
        held, quarantined = self._locked_pages(), 0
        for allocation in self._allocations:
            own = len(allocation.duplicates) + len(allocation.pages) - allocation.prefix.depth
            if allocation.quarantined:
                quarantined += own
            else:
                held += own
        total, free, cached = self._allocator.total, self._allocator.free_count, self._tree.evictable_pages
        counts = PageCounts(total, free, cached, held, quarantined)
        if free + cached + held + quarantined != total:
            raise LeakError(f"pages have leaked: {counts}")
        return counts

    def state_counts(self) -> PageCounts | None:
        """The counts of the state pool with the highest usage, if there is any."""
        quarantined = [allocation for allocation in self._allocations if allocation.quarantined]
        counts = (
            pool.counts(sum(len(allocation.states[number].awaited) for allocation in quarantined))
            for number, pool in enumerate(self.state_pools)
        )
        return max(counts, key=lambda each: each.usage, default=None)

    def audit(self, owned: set[KvAllocation]) -> None:
        """Checks for leaks. `owned` is all that the node's sequences hold."""
        if owned != self._allocations:
            raise LeakError(
                f"allocations have leaked: the pool has {len(self._allocations)}, the sequences {len(owned)}"
            )
        if sorted(self._free_slots + [allocation.slot for allocation in owned]) != list(range(self.slots)):
            raise LeakError(f"slots have leaked: {len(self._free_slots)} free and {len(owned)} held, of {self.slots}")
        locked = sum(len(node.pages) for node in {node for h in owned for node in h.prefix.path()})
        if locked != self._locked_pages():
            raise LeakError(f"cached pages have leaked: {self._locked_pages()} are locked, {locked} of them in use")
        self.counts()
        for number, pool in enumerate(self.state_pools):
            states = [allocation.states[number] for allocation in owned]
            pool.audit((page for state in states for page in state.pages), sum(state.quota for state in states))
            if pool.retention.window and any(len(state.pages) > state.quota for state in states):
                raise LeakError("a sliding window holds more pages than it has reserved")

    @property
    def _obtainable(self) -> int:
        return self._allocator.free_count + self._tree.evictable_pages

    def _eviction_counts_of(self, pages: PageSet) -> list[list[int]]:
        counts = self.eviction_counts, *(pool.eviction_counts for pool in self.state_pools)
        return [each[own].tolist() for each, own in zip(counts, pages.by_group, strict=True)]

    def _locked_pages(self) -> int:
        return sum(tree.locked_pages for tree in {self._tree, *(allocation.tree for allocation in self._allocations)})

    def _match(self, chain: PageKeyChain, length: int) -> RadixNode:
        # The last token is always computed, as its logits give the next one.
        return self._tree.match(self._tree.root, chain.keys((length - 1) // self.page_size))

    def _resumable(self, chain: PageKeyChain, prefix: RadixNode) -> RadixNode:
        """The longest part of a matched prefix from which all state pools can resume."""
        if not self.state_pools:
            return prefix
        names = digests(chain.keys(prefix.depth))
        end = resumable([(pool.retention, pool.finder(names)) for pool in self.state_pools], prefix.depth)
        return self._tree.match(self._tree.root, chain.keys(end))

    def _publish_checkpoints(self, kind: Literal["stored", "removed"], names: list[bytes]) -> None:
        """Tells routers where a prompt can resume. The last cache group has the fewest such places."""
        self.changes.append(CacheChange(kind, "GPU", state_keys(keys_from_digests(names, self.page_size))))

    def _open_states(self, allocation: KvAllocation, resumed: int, checkpoints: Checkpoints, is_prompt: bool) -> None:
        """Takes the state pages for a sequence that goes on after `resumed` tokens."""
        for pool in self.state_pools:
            arguments = pool, allocation.chain, checkpoints, len(allocation.pages), is_prompt
            if pool.retention.window:
                allocation.windows += (WindowAllocation(*arguments),)
            else:
                allocation.recurrent = RecurrentAllocation(*arguments)
        allocation.states = (*allocation.windows, *filter(None, [allocation.recurrent]))
        for state in allocation.states:
            state.open(resumed)

    def _evict(self, tree: RadixTree, count: int) -> None:
        if evicted := tree.evict(count):
            keys, pages = map(np.concatenate, zip(*evicted, strict=True))
            self._allocator.free(pages)
            self.eviction_counts[pages] += 1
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
