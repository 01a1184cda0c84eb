"""Names a prompt's pages as the nodes do, so that they can be looked up in the index."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.extras import Extras
from kvrelay.protocol.keys import chain_of, hashes


class Marks(NamedTuple):
    """The hashes of those of a prompt's pages that the index would list at its current stride."""

    hashes: list[int]
    tokens: Sequence[int]  # `tokens[n]` is the length of the prefix that the first `n` hashes stand for


NO_MARKS = Marks([], [0])


class Prefixes:
    """A prompt's page hashes, as nodes compute them. They are computed on first use, which may be on another thread."""

    __slots__ = ("_extras", "_hashes", "_prompt")

    def __init__(self, prompt: list[int], extras: Extras | None) -> None:
        self._prompt, self._extras = prompt, extras
        self._hashes: dict[int, NDArray[np.int64]] = {}  # by page size

    def hashed(self, page_size: int) -> NDArray[np.int64]:
        if page_size not in self._hashes:
            chain = chain_of(self._prompt, page_size, self._extras)
            self._hashes[page_size] = hashes(chain.keys(self._reusable() // page_size))
        return self._hashes[page_size]

    def marks(self, page_size: int, stride: int) -> Marks:
        if self._reusable() < page_size:
            return NO_MARKS
        pages = self.hashed(page_size)
        if stride == 1:
            return Marks(pages.tolist(), range(0, (len(pages) + 1) * page_size, page_size))
        kept = np.flatnonzero(pages % stride == 0)
        return Marks(pages[kept].tolist(), [0, *((kept + 1) * page_size).tolist()])

    def _reusable(self) -> int:
        """How many tokens a cache could supply: not the last, nor any whose logits or hidden state are wanted."""
        tokens = len(self._prompt) - 1
        if wanted := self._extras and self._extras.wanted:
            tokens = min(tokens, wanted.prompt_from - 1) if wanted.prompt_from else tokens
            tokens = tokens if wanted.states_from is None else min(tokens, wanted.states_from)
        return tokens
