"""KV cache events, which a node publishes in the format of SGLang 1.0."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from msgspec import Struct

from kvrelay.protocol.events import CacheChange, Tier
from kvrelay.protocol.page_keys import hashes, parents, tokens_of

MAX_BATCH_PAGES = 4096  # which a router takes in within a millisecond
END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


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


def events_of(change: CacheChange, with_tokens: bool) -> Iterator[KvEvent]:
    if change.kind == "cleared":
        yield AllBlocksCleared()
        return
    for start in range(0, len(change.keys), MAX_BATCH_PAGES):
        keys = change.keys[start : start + MAX_BATCH_PAGES]
        own = hashes(keys)
        if change.kind == "removed":
            yield BlockRemoved(own.tolist(), change.tier)
            continue
        before, tokens = parents(keys), tokens_of(keys)
        breaks = np.flatnonzero(before[1:] != own[:-1]) + 1  # a lower tier takes pages of many prefixes at once
        for first, end in pairwise([0, *breaks.tolist(), len(keys)]):
            ids = tokens[first:end].ravel().tolist() if with_tokens else []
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
