"""The KV connector of one rank: a prefill rank's sender, and a decode rank's verification of what has landed.

Verification includes the link test, which finds a link that reports success but loses or garbles what is written.
Each sending rank has a random pattern for each of its heads. Until a hand-off between two nodes has passed, each one
also writes the patterns into the receivers' pools, and its metadata slot carries their checksums.
"""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvrelay.engine.kv_memory import CacheStore
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.directory import NodeRecord, RankAddress, Region, StoreAddress
from kvrelay.protocol.events import PushPages, TaskProgress, VerifyTransfer, WriteMetadata
from kvrelay.protocol.pages import Pages, PageSet
from kvrelay.transfer.backend import Backend, Connection, TransferError
from kvrelay.transfer.layout import (
    SLOT_BYTES,
    HeadRoute,
    MetadataSlots,
    Ranges,
    Runs,
    SlotHeader,
    byte_ranges,
    group_runs,
    route_heads,
)

log = logging.getLogger(__name__)

_CHUNK_BYTES = 32 * 2**20

_RANGES_PER_PATTERN = 4  # as pages also go in batches of several ranges

_FAILED_LINK_TEST = (
    "the test pattern did not arrive intact, so this link loses or garbles writes: between GPUs, peer access may be "
    "broken by ACS or an IOMMU; `kvrelay doctor` checks a link"
)

_MAX_PEERS = 1024  # that a prefill rank can be writing a slot to at one time


def publish_pool(backend: Backend, stores: list[CacheStore], slots: int) -> tuple[RankAddress, MetadataSlots]:
    """Allocates a rank's metadata slots. Returns the addresses of its pool and slots, for peers, and the slots."""
    slots, heads = max(slots, _MAX_PEERS), [len(store.heads) for store in stores]
    table = backend.allocate(sum(heads) * slots * SLOT_BYTES, torch.device("cpu")).zero_().view(sum(heads), slots, -1)
    addresses = tuple(
        StoreAddress(
            first_head=store.heads.start,
            bands=tuple(map(_regions, store.pages)),
            slots=_regions(copies),
            is_state=store.group > 0,
            state_pool=max(0, store.group - 1),
            patterns=() if store.link_test_patterns is None else _regions(store.link_test_patterns),
        )
        for store, copies in zip(stores, table.split(heads), strict=True)
    )
    return RankAddress(os.getpid(), backend.endpoint(), addresses), MetadataSlots(table.numpy())


class KvSender:
    """Sends one prefill rank's KV pages and metadata. Each peer has a thread, so a stalled peer delays no other."""

    def __init__(
        self,
        backend: Backend,
        ranks: tuple[RankAddress, ...],
        rank: int,
        stores: list[CacheStore],
        slots: MetadataSlots,
        wake: Callable[[], None],
        faults: Faults = NO_FAULTS,
    ) -> None:
        self._backend, self._ranks, self._rank = backend, ranks, rank
        self._stores, self._slots, self._wake, self._faults = stores, slots, wake, faults
        self._by_peer: dict[str, _PeerWriter] = {}
        self._closing: dict[Future[None], str] = {}  # the peer's id for each pending disconnect
        self._free_slots = list(range(ranks[rank].stores[0].slots[0].pages))  # our own slots, as sources
        self._pattern_checksums = fill_test_patterns(stores)

    def connect(self, peer: NodeRecord) -> None:
        routes = []
        for store in range(len(self._stores)):
            senders, receivers = ([rank.stores[store].heads for rank in ranks] for ranks in (self._ranks, peer.ranks))
            routes.append([route for route in route_heads(senders, receivers) if route.sender == self._rank])
        self._by_peer[peer.incarnation] = _PeerWriter(self._backend, self._ranks[self._rank], peer, routes)

    def disconnect(self, peer: str) -> None:
        """Closes a peer's connections after its queued writes. Left open, they would keep a dead peer's pool alive."""
        if writer := self._by_peer.pop(peer, None):
            self._closing = {closing: name for closing, name in self._closing.items() if not closing.done()}
            self._closing[writer.thread.submit(writer.disconnect)] = writer.peer.id

    def disconnect_all(self, seconds: float = 30) -> None:
        """Disconnects all peers, and waits until no thread holds a connection or a store. They can connect again."""
        for peer in list(self._by_peer):
            self.disconnect(peer)
        if stuck := wait(self._closing, seconds).not_done:
            names = ", ".join(sorted(self._closing[closing] for closing in stuck))
            raise TransferError(f"writes to {names} have not ended within {seconds:g} s")
        self._closing = {}

    def push(self, task: PushPages) -> tuple[TaskProgress, Callable[[range], None]]:
        """Starts to send pages. Returns the progress, and the function to call whenever bands have been stored."""
        writer, progress, unsent_bands = (
            self._by_peer[task.peer],
            TaskProgress(),
            set(range(self._stores[-1].bands.stop)),
        )
        runs = [
            group_runs(store.select_pages(task.source), store.select_pages(task.destination)) for store in self._stores
        ]
        fails = self._faults.should_fail("fail_write", task.rooms[0] if len(task.rooms) == 1 else None)

        def write(bands: range) -> None:
            for number, store in enumerate(self._stores):
                if (own := [n for n, band in enumerate(store.bands) if band in bands]) and len(runs[number]):
                    writer.write_pages(number, runs[number], own)
            if fails:
                raise TransferError("injected fault: fail_write")

        def on_bands(bands: range) -> None:
            if delay := self._faults.delay_seconds("write_delay"):
                writer.thread.submit(_sleep_until, time.monotonic() + delay)
            unsent_bands.difference_update(bands)
            writer.thread.submit(self._run_write, partial(write, bands), progress, not unsent_bands)

        return progress, on_bands

    def write_metadata(self, task: WriteMetadata) -> TaskProgress:
        """Writes the peer's metadata slot, after the test patterns if the link is to be tested."""
        writer, progress = self._by_peer[task.peer], TaskProgress()
        fails = self._faults.should_fail("fail_slot", task.room)

        def fill_and_write() -> None:
            if fails:
                raise TransferError("injected fault: fail_slot")
            checksums = (
                [0] * self._slots.heads
                if task.checksum_pages is None
                else head_checksums(self._stores, task.checksum_pages)
            )
            source_slot = self._free_slots.pop()  # writes to a peer are serial, so one for each peer is enough
            try:
                for head, checksum in enumerate(checksums):
                    header = SlotHeader(task.room, task.token_count, task.cached_tokens, checksum)
                    self._slots.write(source_slot, head, header, task.first_tokens)
                if task.tests_link:
                    writer.write_patterns(task.slot)
                    for head, checksum in enumerate(self._pattern_checksums):
                        self._slots.write_digest(source_slot, head, checksum)
                writer.write_slot(source_slot, task.slot)
            finally:
                self._free_slots.append(source_slot)

        writer.thread.submit(self._run_write, fill_and_write, progress, True)
        return progress

    def _run_write(self, write: Callable[[], None], progress: TaskProgress, is_last: bool) -> None:
        try:
            if not progress.error:
                write()
        except Exception as error:  # any failure must fail the hand-off
            log.warning("a write failed: %s", error, exc_info=not isinstance(error, TransferError))
            progress.may_still_land = not isinstance(error, TransferError) or error.may_still_land
            progress.error = f"a write failed: {error}"
        progress.over = is_last
        if is_last or progress.error:
            self._wake()


class _PeerWriter:
    """Writes to the ranks of one peer. Its thread ends once nothing refers to it."""

    def __init__(self, backend: Backend, source: RankAddress, peer: NodeRecord, routes: list[list[HeadRoute]]) -> None:
        """`routes` are by store."""
        self._backend, self._source, self.peer, self._routes = backend, source, peer, routes
        self._connections: dict[int, Connection] = {}
        self._closed = False
        self.thread = ThreadPoolExecutor(1, f"write-{peer.incarnation}")
        for receiver in sorted({route.receiver for each in routes for route in each}):
            self.thread.submit(self._connect, receiver)  # on failure, the first write retries and reports it

    def write_pages(self, store: int, runs: Runs, bands: list[int]) -> None:
        for _, receiver, source, destination in self._routes[store]:
            here, there = self._source.stores[store], self.peer.ranks[receiver].stores[store]
            ours = [region for band in bands for region in here.bands[band][source]]
            theirs = [region for band in bands for region in there.bands[band][destination]]
            self._connect(receiver).write(byte_ranges(runs, ours, theirs))

    def write_patterns(self, peer_slot: int) -> None:
        for store, routes in enumerate(self._routes):
            for _, receiver, source, destination in routes:
                ours, theirs = self._source.stores[store].patterns, self.peer.ranks[receiver].stores[store].patterns
                self._connect(receiver).write(pattern_ranges(ours[source], theirs[destination], peer_slot))

    def write_slot(self, slot: int, peer_slot: int) -> None:
        run = np.array([(slot, peer_slot, 1)], np.int64)
        for store, routes in enumerate(self._routes):
            for _, receiver, source, destination in routes:
                theirs = self.peer.ranks[receiver].stores[store].slots[destination]
                self._connect(receiver).write(byte_ranges(run, self._source.stores[store].slots[source], theirs))

    def disconnect(self) -> None:
        self._closed = True
        while self._connections:
            self._connections.popitem()[1].close()

    def _connect(self, rank: int) -> Connection:
        if self._closed:
            raise TransferError(f"{self.peer.id!r} has left")
        if rank not in self._connections:
            self._connections[rank] = self._backend.connect(self.peer.ranks[rank].endpoint)
        return self._connections[rank]


class TransferVerifier:
    """Verifies a hand-off on one decode rank: its metadata slot, and the link test and KV checksum if it has them."""

    def __init__(
        self, stores: list[CacheStore], slots: MetadataSlots, wake: Callable[[], None], faults: Faults = NO_FAULTS
    ) -> None:
        self._stores, self._slots, self._wake, self._faults = stores, slots, wake, faults
        self._thread = ThreadPoolExecutor(1, "checksum")

    def verify(self, task: VerifyTransfer) -> TaskProgress:
        if self._faults.should_fail("corrupt"):
            store = self._stores[0]
            page = int(store.select_pages(task.pages)[0])
            store.pages[0, 0, page, 3] ^= 0xFF  # the sign and exponent of one key, in every dtype
        if self._faults.should_fail("fail_check", task.room):
            return _fail(TaskProgress(), "injected fault: fail_check")
        if reason := self._slots.rejection_reason(task.slot, task.room, task.token_count):
            return _fail(TaskProgress(), reason)
        checksums = [self._slots.read(task.slot, head).checksum for head in range(self._slots.heads)]
        if not (task.needs_checksum or checksums[0] or task.tests_link):
            return TaskProgress(over=True)
        progress = TaskProgress()
        self._thread.submit(self._verify_checksums, task, checksums, progress)
        return progress

    def _verify_checksums(self, task: VerifyTransfer, expected: list[int], progress: TaskProgress) -> None:
        try:
            if task.tests_link and not self._has_patterns(task.slot):
                _fail(progress, _FAILED_LINK_TEST)
            elif (task.needs_checksum or expected[0]) and head_checksums(self._stores, task.pages) != expected:
                _fail(progress, "the pages do not match their checksum")
        except Exception as error:  # any failure must fail the hand-off
            _fail(progress, f"the checksum failed: {error}")
        progress.over = True
        self._wake()

    def _has_patterns(self, slot: int) -> bool:
        checksums = zip(range(self._slots.heads), received_pattern_checksums(self._stores, slot), strict=True)
        return all(self._slots.has_digest(slot, head, checksum) for head, checksum in checksums)


def head_checksums(stores: list[CacheStore], pages: PageSet) -> list[int]:
    """The checksum of the pages for each head of each store, never 0. It blocks, so it is not for the step loop."""
    return [checksum for store in stores for checksum in region_checksums(store.pages, store.select_pages(pages))]


def region_checksums(memory: Tensor, pages: Pages) -> list[int]:
    """The checksum of the pages for each head of `memory`, which is [band, head, page, byte]."""
    hashers = [xxhash.xxh3_64() for _ in range(memory.shape[1])]
    # On a stream of its own: the pages are complete, and the steps in flight need not be waited for.
    stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None
    if stream:
        stream.wait_stream(torch.cuda.default_stream(memory.device))  # where a transfer library's last copy may be
    with torch.cuda.stream(stream):
        indices = torch.from_numpy(pages.astype("int64")).to(memory.device)
        chunks = indices.split(max(1, _CHUNK_BYTES // memory.shape[3]))
        for band in memory:
            for hasher, region in zip(hashers, band, strict=True):
                for chunk in chunks:
                    hasher.update(region.index_select(0, chunk).cpu().numpy().data)
    return [hasher.intdigest() | 1 for hasher in hashers]


def fill_test_patterns(stores: list[CacheStore]) -> list[int]:
    """Fills this rank's own test patterns, which lie after those of the slots, and returns their checksums."""
    checksums = []
    for own in (store.link_test_patterns[:, -1:] for store in stores if store.link_test_patterns is not None):
        drawn = torch.frombuffer(bytearray(os.urandom(own.numel())), dtype=torch.uint8).view(own.shape)
        own.copy_(drawn)
        checksums += _checksums(drawn, 0)
    return checksums


def received_pattern_checksums(stores: list[CacheStore], slot: int) -> list[int]:
    """The checksum of the slot's pattern for each head of each store. It blocks, so it is not for the step loop."""
    return [
        each
        for store in stores
        if store.link_test_patterns is not None
        for each in _checksums(store.link_test_patterns, slot)
    ]


def pattern_ranges(sources: tuple[Region, ...], destinations: tuple[Region, ...], slot: int) -> Ranges:
    """The byte ranges that write each source's own pattern to the slot's place in its destination."""
    size = sources[0].page_bytes
    if len(sources) != len(destinations) or any(d.page_bytes != size or slot >= d.pages - 1 for d in destinations):
        raise TransferError("the peer asks for a test pattern, but has no place for it")
    whole = byte_ranges(np.array([(sources[0].pages - 1, slot, 1)], np.int64), sources, destinations)
    parts = np.arange(_RANGES_PER_PATTERN)[:, None] * (size // _RANGES_PER_PATTERN) * (1, 1, 0)
    ranges: Ranges = (whole // (1, 1, _RANGES_PER_PATTERN))[:, None] + parts
    return ranges.reshape(-1, 3)


def _checksums(patterns: Tensor, slot: int) -> list[int]:
    return region_checksums(patterns[None], np.array([slot], np.int32))


def _regions(memory: Tensor) -> tuple[Region, ...]:
    """memory: [region, page, byte]"""
    return tuple(Region(region.data_ptr(), region.shape[1], len(region)) for region in memory)


def _fail(progress: TaskProgress, error: str) -> TaskProgress:
    log.warning("a hand-off is refused: %s", error)
    progress.error, progress.over = error, True
    return progress


def _sleep_until(due: float) -> None:
    time.sleep(max(0, due - time.monotonic()))
