"""Where a hand-off's bytes go: which rank sends which heads and layers, their byte ranges, and the metadata slot.

The slot is written after all KV pages, and is the first thing that the decode node checks.
"""

import struct
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvrelay.protocol.directory import RankAddress, Region, StoreAddress, stores_by_stage
from kvrelay.protocol.events import FirstTokens
from kvrelay.protocol.pages import Pages
from kvrelay.protocol.sampling_params import MAX_CHOICES, MAX_CHOSEN_IDS, MAX_TOP_LOGPROBS
from kvrelay.transfer.receipts import Receipts

Runs = NDArray[np.int64]  # [runs, 3] of (first source page, first destination page, pages)
Ranges = NDArray[np.int64]  # [ranges, 3] of (source address, destination address, bytes)

# After the header come each choice's first token, each one's logprob, and then the rest of a row of logprobs, which
# is the same for all choices.
_HEADER = struct.Struct("<QiiQHH")
_BODY_BYTES = 4 * (2 * MAX_CHOICES + 2 * MAX_TOP_LOGPROBS + MAX_CHOSEN_IDS)
_DIGEST_BYTES = 8  # at the end. In a link test, the digest covers the test pattern and the rest of the slot.

# Whole cache lines, so that no two writers ever share one.
SLOT_BYTES = -(-(_HEADER.size + _BODY_BYTES + _DIGEST_BYTES) // 64) * 64


class HeadRoute(NamedTuple):
    """Consecutive KV heads that one prefill rank sends to one decode rank."""

    sender: int
    receiver: int
    source: slice  # of the sender's own heads
    destination: slice  # of the receiver's own heads


def route_heads(senders: Sequence[range], receivers: Sequence[range]) -> list[HeadRoute]:
    """Maps KV heads between nodes of any two tensor-parallel sizes, given the heads of each rank.

    Every replica of a head receives it exactly once. Senders that hold replicas of a head share the work.
    """
    routes = []
    for receiver, wanted in enumerate(receivers):
        holders = {head: [rank for rank, held in enumerate(senders) if head in held] for head in wanted}
        for sender, group in groupby(wanted, {h: ranks[receiver % len(ranks)] for h, ranks in holders.items()}.get):
            assert sender is not None
            heads = list(group)
            source, destination = heads[0] - senders[sender].start, heads[0] - wanted.start
            routes.append(
                HeadRoute(
                    sender, receiver, slice(source, source + len(heads)), slice(destination, destination + len(heads))
                )
            )
    return routes


class Route(NamedTuple):
    """The heads and layers of one store that one rank sends to one rank of a peer."""

    store: int  # its position among the sender's stores
    receiver: int
    here: StoreAddress
    there: StoreAddress
    source: slice  # of the sender's own heads
    destination: slice  # of the receiver's own heads
    extent: range  # the layers, as in `StoreAddress`
    part: int  # how many of the sender's stages have earlier layers for this receiver


def route_stores(senders: Sequence[RankAddress], rank: int, receivers: Sequence[RankAddress]) -> list[Route]:
    """What one of the `senders` sends, whatever the tensor-parallel sizes and the pipeline stages of the two nodes."""
    routes = []
    for position, (number, here) in enumerate(senders[rank].stores_by_number.items()):
        stages = stores_by_stage(senders, number)
        ours = stages[here.extent]
        for wanted, theirs in stores_by_stage(receivers, number).items():
            if not (extent := overlap(here.extent, wanted)):
                continue
            part = [each for each in stages if overlap(each, wanted)].index(here.extent)
            by_head = route_heads([each.heads for each in ours.values()], [each.heads for each in theirs.values()])
            for heads in (each for each in by_head if [*ours][each.sender] == rank):
                receiver = [*theirs][heads.receiver]
                routes.append(
                    Route(position, receiver, here, theirs[receiver], heads.source, heads.destination, extent, part)
                )
    return routes


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def group_runs(source: Pages, destination: Pages) -> Runs:
    """Merges pairs of pages into runs. A run goes on for as long as both sides are contiguous."""
    is_first = np.ones(len(source), np.bool_)
    is_first[1:] = (np.diff(source) != 1) | (np.diff(destination) != 1)
    firsts = np.flatnonzero(is_first)
    return np.stack([source[firsts], destination[firsts], np.diff(firsts, append=len(source))], axis=1, dtype=np.int64)


def byte_ranges(runs: Runs, sources: Sequence[Region], destinations: Sequence[Region]) -> Ranges:
    """The byte range of each run in each pair of regions."""
    pairs = list(zip(sources, destinations, strict=True))
    bases = np.array([(source.address, destination.address, 0) for source, destination in pairs], np.int64)
    strides = np.array([(ours.page_bytes, theirs.page_bytes, ours.page_bytes) for ours, theirs in pairs], np.int64)
    ranges: Ranges = bases[:, None, :] + runs[None, :, :] * strides[:, None, :]
    return ranges.reshape(-1, 3)


def page_ranges(route: Route, runs: Runs, bands: Sequence[int]) -> Ranges:
    """The byte ranges that send these of the sender's bands along a route.

    A run is one range where both sides have the same band. Where stages cut a band differently, each page has its own.
    """
    ranges = [np.empty((0, 3), np.int64)]
    ours, theirs = _band_extents(route.here), _band_extents(route.there)
    for band in bands:
        first, last = (edge - route.there.first_byte for edge in (ours[band][0], ours[band][-1]))
        for other in overlap(range(first // len(theirs[0]), last // len(theirs[0]) + 1), range(len(theirs))):
            regions = route.here.bands[band][route.source], route.there.bands[other][route.destination]
            if ours[band] == theirs[other]:
                ranges.append(byte_ranges(runs, *regions))
            else:
                shared = overlap(ours[band], theirs[other])
                trimmed = shared.start - ours[band].start, shared.start - theirs[other].start, len(shared)
                ranges.append(byte_ranges(_single_pages(runs), *regions) * (1, 1, 0) + trimmed)
    return np.concatenate(ranges)


def _band_extents(store: StoreAddress) -> list[range]:
    size = store.bands[0][0].page_bytes
    return [range(start, start + size) for start in store.extent[::size]]


def _single_pages(runs: Runs) -> Runs:
    counts = runs[:, 2]
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    pages: Runs = (runs.repeat(counts, axis=0) + within[:, None]) * (1, 1, 0) + (0, 0, 1)
    return pages


class SlotHeader(NamedTuple):
    room: int
    token_count: int  # whose KV the pages now hold
    cached_tokens: int  # of those, how many the prefill node did not compute
    checksum: int = 0  # of this head's pages; 0 is none


class MetadataSlots:
    """One rank's metadata slots.

    A slot has a copy for each KV head, so a rank can check that all its senders are done without knowing them.
    """

    def __init__(self, memory: NDArray[np.uint8], receipts: Sequence[Receipts] = ()) -> None:
        self._memory = memory  # [head, slot, SLOT_BYTES], registered with the transfer backend
        self.heads = len(memory)
        self.receipts = receipts  # by store

    def read(self, slot: int, head: int) -> SlotHeader:
        return SlotHeader(*_HEADER.unpack_from(self._memory[head, slot].data)[:4])

    def first_tokens(self, slot: int) -> FirstTokens:
        """The first token of each choice, with its row of logprobs if those were asked for."""
        memory = self._memory[0, slot]
        choices, row_bytes = _HEADER.unpack_from(memory.data)[4:]
        tokens, own, shared = np.split(memory[_HEADER.size :], [4 * choices, 8 * choices])
        rows = [each.tobytes() + shared[: row_bytes - 4].tobytes() for each in own.reshape(-1, 4)] if row_bytes else []
        return FirstTokens(tokens.view(np.int32).tolist(), rows)

    def rejection_reason(self, slot: int, room: int, token_count: int) -> str | None:
        """The reason why the slot does not hold this room's header from every sender, or None if it does."""
        copies = (self.read(slot, head) for head in range(self.heads))
        wrong = next((copy for copy in copies if (copy.room, copy.token_count) != (room, token_count)), None)
        return wrong and f"the metadata slot holds {wrong}"

    def write(self, slot: int, head: int, fields: SlotHeader, first_tokens: FirstTokens) -> None:
        tokens, rows = first_tokens.tokens, first_tokens.rows
        row = rows[0] if rows else b""
        header = _HEADER.pack(*fields, len(tokens), len(row))
        data = b"".join([header, struct.pack(f"<{len(tokens)}i", *tokens), *(each[:4] for each in rows), row[4:]])
        self._memory[head, slot].data[: len(data)] = data

    def write_digest(self, slot: int, head: int, pattern_checksum: int) -> None:
        self._memory[head, slot].data[-_DIGEST_BYTES:] = self._digest(slot, head, pattern_checksum)

    def has_digest(self, slot: int, head: int, pattern_checksum: int) -> bool:
        return self._memory[head, slot, -_DIGEST_BYTES:].tobytes() == self._digest(slot, head, pattern_checksum)

    def _digest(self, slot: int, head: int, pattern_checksum: int) -> bytes:
        return xxhash.xxh3_64_digest(self._memory[head, slot, :-_DIGEST_BYTES].data, seed=pattern_checksum)
