"""The one object through which a sequence holds pages and a metadata slot."""

from dataclasses import dataclass

import numpy as np

from kvrelay.kvcache.radix import Branch, RadixTree
from kvrelay.kvcache.tail import Tail
from kvrelay.protocol.events import Pages
from kvrelay.protocol.keys import Chain


@dataclass(eq=False, slots=True)
class Holding:
    """All the memory that one sequence holds: KV pages, a locked prefix, state pages and a metadata slot."""

    pages: Pages  # in token order; replaced and never changed in place, as steps in flight refer to it
    prefix: Branch  # the cached pages that it has locked
    duplicates: Pages  # its own pages before the prefix's end, where another sequence cached the same tokens first
    slot: int
    found: int  # that were found in the prefix cache when it was reserved
    chain: Chain
    tree: RadixTree  # the tree of `prefix`; after a flush, an old one that no lookup reaches
    tail: Tail | None = None
    quarantined: bool = False

    @property
    def own_pages(self) -> Pages:
        return np.concatenate([self.duplicates, self.pages[self.prefix.depth :]])
