"""The prefix cache: a radix tree from whole pages of tokens to the pages that hold their KV, with LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvrelay.protocol.pages import NO_PAGES, PageKeys, Pages


@dataclass(eq=False, slots=True)
class RadixNode:
    """A run of cached pages that follow those of `parent`."""

    keys: PageKeys
    pages: Pages
    parent: "RadixNode | None"
    depth: int  # pages from the root to the end of this node
    locks: int = 0  # holders of this node or of one below it
    is_offered: bool = False  # to a lower tier, since it was last used
    will_return: bool = False  # it ends a turn of a conversation
    children: dict[bytes, "RadixNode"] = field(default_factory=dict)  # by their first key

    def path(self) -> list["RadixNode"]:
        """This node and those above it, upwards, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes

    def prefix_keys(self) -> PageKeys:
        return np.concatenate([node.keys for node in reversed(self.path())])

    def prefix_pages(self) -> Pages:
        return np.concatenate([NO_PAGES, *(node.pages for node in reversed(self.path()))])


class RadixTree:
    def __init__(self) -> None:
        self.root = RadixNode(np.empty((0, 0), np.int32), NO_PAGES, None, 0)
        self.locked_pages = 0
        self.evictable_pages = 0
        # Least recently used first. Unlocking goes upwards, so a node comes before its parent and the
        # first entry is always a leaf.
        self._evictable: OrderedDict[RadixNode, None] = OrderedDict()

    def match(self, start: RadixNode, keys: PageKeys) -> RadixNode:
        """Follows `keys` down from `start` as far as they are cached. The node returned ends just there."""
        node = start
        while len(keys) and (child := node.children.get(keys[0].tobytes())):
            compared = min(len(keys), len(child.keys))
            differing = np.flatnonzero((keys[:compared] != child.keys[:compared]).any(axis=1))
            common = int(differing[0]) if len(differing) else compared
            node = child if common == len(child.keys) else self._split(child, common)
            keys = keys[common:]
        return node

    def attach(self, parent: RadixNode, keys: PageKeys, pages: Pages) -> RadixNode:
        """Takes over `pages` as a new leaf. The caller locks it before anything is evicted."""
        leaf = RadixNode(keys.copy(), pages.copy(), parent, parent.depth + len(pages))
        parent.children[keys[0].tobytes()] = leaf
        self._evictable[leaf] = None
        self.evictable_pages += len(pages)
        return leaf

    def lock(self, end: RadixNode) -> None:
        for node in end.path():
            if not node.locks:
                del self._evictable[node]
                self.evictable_pages -= len(node.pages)
                self.locked_pages += len(node.pages)
            node.locks, node.is_offered = node.locks + 1, False

    def unlock(self, end: RadixNode) -> None:
        for node in end.path():
            node.locks -= 1
            if not node.locks:
                self._evictable[node] = None
                self.evictable_pages += len(node.pages)
                self.locked_pages -= len(node.pages)

    def eviction_order(self) -> Iterator[RadixNode]:
        return iter(self._evictable)

    def evict(self, count: int) -> list[tuple[PageKeys, Pages]]:
        """Evicts the `count` least recently used pages, from the ends of their prefixes."""
        evicted = []
        self.evictable_pages -= count
        while count:
            leaf = next(iter(self._evictable))
            assert leaf.parent is not None and not leaf.children
            taken = min(count, len(leaf.pages))
            if taken == len(leaf.pages):
                del self._evictable[leaf], leaf.parent.children[leaf.keys[0].tobytes()]
            evicted.append((leaf.keys[-taken:], leaf.pages[-taken:]))
            leaf.keys, leaf.pages, leaf.depth = leaf.keys[:-taken], leaf.pages[:-taken], leaf.depth - taken
            count -= taken
        return evicted

    def _split(self, lower: RadixNode, at: int) -> RadixNode:
        """Moves a node's first `at` pages to a new parent. Holders of `lower` keep all that they held."""
        assert lower.parent is not None
        upper = RadixNode(lower.keys[:at].copy(), lower.pages[:at], lower.parent, lower.parent.depth + at, lower.locks)
        lower.parent.children[upper.keys[0].tobytes()] = upper
        lower.keys, lower.pages, lower.parent = lower.keys[at:], lower.pages[at:], upper
        upper.children[lower.keys[0].tobytes()] = lower
        if not upper.locks:
            # Keep it before its own ancestors. They have just been matched, so they count as used too.
            self._evictable[upper] = None
            for ancestor in upper.path():
                if not ancestor.locks:
                    self._evictable.move_to_end(ancestor)
        return upper
