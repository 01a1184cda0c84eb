"""KV pages between the parts: sets of pages, page keys (block hashes), and KV cache events in SGLang 1.0's format.

A key identifies a page of KV in every cache tier, on every node, and in a router's index. It is a row of int32: a
SHA-256 digest, the first 8 bytes of the digest before it, and the page's tokens. Each digest covers the one before, so
it stands for the whole prefix. A salt and an adapter come before the first. A page in which a piece of media begins
also has that piece's digest hashed in, as its tokens are the same for all pieces.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.sampling_params import MediaPiece, SequenceOptions

_DIGEST, _PARENT, _TOKENS = slice(0, 8), slice(8, 10), slice(10, None)
# In place of the first token in a state key: whether routers are told of it, as a place where a prompt can resume.
_CHECKPOINT, _HIDDEN = -1, -2
CHECKPOINT_BIT = 1 << 56  # in which a checkpoint's hash differs from that of the KV page before it

MAX_BATCH_PAGES = 4096  # which a router takes in within a millisecond
END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


PageKeys = NDArray[np.int32]  # [pages, 10 + page size]


Pages = NDArray[np.int32]
Tier = Literal["GPU", "CPU_PINNED", "DISK", "EXTERNAL"]  # SGLang's names. The first is a node's pool, on a CPU too.
NO_PAGES: Pages = np.empty(0, np.int32)


class PageSet(Struct, frozen=True, array_like=True):
    """Some of a sequence's pages: those in the main pool, and those in each state pool."""

    main: Pages = NO_PAGES
    states: tuple[Pages, ...] = ()

    @property
    def by_group(self) -> tuple[Pages, ...]:
        return self.main, *self.states

    def size_on(self, node: NodeRecord) -> int:
        """The size of these pages on that node, in bytes."""
        return sum(len(pages) * node.page_bytes[group] for group, pages in enumerate(self.by_group))

    @staticmethod
    def joined(sets: Sequence["PageSet"]) -> "PageSet":
        main, *states = map(np.concatenate, zip(*(each.by_group for each in sets), strict=True))
        return PageSet(main, tuple(states))


class PageKeyChain:
    """The page keys of a list of tokens that may still grow. Each key is computed once, when it is first needed."""

    def __init__(self, tokens: list[int], page_size: int, salt: str = "", media: Iterable[MediaPiece] = ()) -> None:
        self.tokens, self._page_size, self._known = tokens, page_size, 0
        self._last = sha256(salt.encode()).digest() if salt else b""
        self._keys = _no_keys(page_size)
        self._media_digests: dict[int, bytes] = {}
        for piece in media:
            page, mark = piece.start // page_size, piece.start.to_bytes(4) + piece.digest
            self._media_digests[page] = self._media_digests.get(page, b"") + mark

    def keys(self, pages: int) -> PageKeys:
        if pages > self._known:
            self._extend(pages)
        return self._keys[:pages]

    def new_hashes(self, pages: int) -> list[int]:
        """The `hashes` of those of the first `pages` that have no key yet. Cheaper, as it does not build the keys."""
        found: list[int] = np.frombuffer(b"".join(self._digests(self._new_tokens(pages))), ">i8")[::4].tolist()
        return found

    def branched(self, tokens: list[int]) -> "PageKeyChain":
        """A chain for a fork, whose tokens start with all of this one's."""
        chain = copy(self)
        chain.tokens = tokens
        return chain

    def _extend(self, pages: int) -> None:
        start, size = self._known, self._page_size
        found = self._digests(tokens := self._new_tokens(pages))
        self._keys = keys = np.concatenate([self._keys, keys_from_digests(found, size)])
        keys[start:, _TOKENS] = np.frombuffer(tokens, "<i4").reshape(-1, size)
        keys[max(1, start) :, _PARENT] = keys[max(1, start) - 1 : -1, :2]
        self._known, self._last = pages, found[-1]

    def _new_tokens(self, pages: int) -> bytes:
        tokens = self.tokens[self._known * self._page_size : pages * self._page_size]
        return struct.Struct(f"<{len(tokens)}i").pack(*tokens)

    def _digests(self, new_tokens: bytes) -> list[bytes]:
        last, size = self._last, 4 * self._page_size
        contents = [new_tokens[offset : offset + size] for offset in range(0, len(new_tokens), size)]
        for page, media in self._media_digests.items():
            if 0 <= page - self._known < len(contents):
                contents[page - self._known] += media
        return [last := sha256(last + content).digest() for content in contents]


def chain_of(tokens: list[int], page_size: int, options: SequenceOptions | None) -> PageKeyChain:
    return (
        PageKeyChain(tokens, page_size, options.cache_scope, options.media)
        if options
        else PageKeyChain(tokens, page_size)
    )


def blank_keys(pages: int, page_size: int) -> PageKeys:
    return np.zeros((pages, _TOKENS.start + page_size), np.int32)


@cache
def _no_keys(page_size: int) -> PageKeys:
    return blank_keys(0, page_size)


def keys_from_digests(names: Iterable[bytes], page_size: int) -> PageKeys:
    """Keys in which only the digest is set."""
    words = np.frombuffer(b"".join(names), np.int32).reshape(-1, 8)
    keys = blank_keys(len(words), page_size)
    keys[:, _DIGEST] = words
    return keys


def state_keys(keys: PageKeys, pool: int = 0, parts: int = 1) -> PageKeys:
    """Keys for a state pool's pages at the indices of `keys`, each cut into `parts`. Pools count from the last one.

    They name such pages in the lower tiers, so they must not change. The first part in pool 0 stands for a checkpoint.
    """
    derived, numbers = keys.repeat(parts, axis=0), np.tile(np.arange(parts, dtype=np.int32), len(keys)) + (pool << 24)
    derived[:, 0] ^= numbers + 1
    derived[:, _TOKENS.start] = np.where(numbers, _HIDDEN, _CHECKPOINT)
    return derived


def digests(keys: PageKeys) -> list[bytes]:
    return list(np.ascontiguousarray(keys[:, _DIGEST]).view("V32").ravel().tolist())


def hashes(keys: PageKeys) -> NDArray[np.int64]:
    """The signed first 64 bits of each digest, as SGLang's events have them."""
    return np.ascontiguousarray(keys[:, :2]).view(">i8").ravel().astype(np.int64)


def parents(keys: PageKeys) -> NDArray[np.int64]:
    """The hash of the page before each; 0 for a first page."""
    return hashes(keys[:, _PARENT])


def tokens_of(keys: PageKeys) -> NDArray[np.int32]:
    return keys[:, _TOKENS]


@dataclass(frozen=True, slots=True)
class CacheChange:
    """Pages that have entered or left a cache tier. Removed keys need only a digest; `cleared` covers all tiers."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Tier
    keys: PageKeys


class BlockStored(Struct, tag="BlockStored"):
    block_hashes: list[int]  # each page continues the one before
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: Tier


class BlockRemoved(Struct, tag="BlockRemoved"):
    block_hashes: list[int]
    medium: Tier


class AllBlocksCleared(Struct, tag="AllBlocksCleared"):
    pass


KvEvent = BlockStored | BlockRemoved | AllBlocksCleared


class KvEventBatch(Struct, array_like=True):
    ts: float
    events: list[KvEvent]
    attn_dp_rank: int = 0


def events_of(change: CacheChange, for_routers: bool) -> Iterator[KvEvent]:
    """A change as events. Routers get no token ids, and other subscribers no checkpoints."""
    if change.kind == "cleared":
        yield AllBlocksCleared()
        return
    marks = change.keys[:, _TOKENS.start]
    published = change.keys[marks >= (_CHECKPOINT if for_routers else 0)] if marks.min(initial=0) < 0 else change.keys
    for start in range(0, len(published), MAX_BATCH_PAGES):
        keys = published[start : start + MAX_BATCH_PAGES]
        own = hashes(keys)
        if change.kind == "removed":
            yield BlockRemoved(own.tolist(), change.tier)
            continue
        before, tokens = parents(keys), tokens_of(keys)
        # A lower tier takes pages of many prefixes at once. Checkpoints continue nothing, and go in one event.
        breaks = np.flatnonzero((before[1:] != own[:-1]) & (tokens[1:, 0] != _CHECKPOINT)) + 1
        for first, end in pairwise([0, *breaks.tolist(), len(keys)]):
            ids = [] if for_routers else tokens[first:end].ravel().tolist()
            yield BlockStored(
                own[first:end].tolist(), int(before[first]) or None, ids, tokens.shape[1], None, change.tier
            )


def in_batches(events: list[KvEvent]) -> Iterator[list[KvEvent]]:
    batch: list[KvEvent] = []
    pages = 0
    for event in events:
        size = 1 if isinstance(event, AllBlocksCleared) else len(event.block_hashes)
        if batch and pages + size > MAX_BATCH_PAGES:
            yield batch
            batch, pages = [], 0
        batch.append(event)
        pages += size
    if batch:
        yield batch
