"""The KV connector of one rank: its sender, and its verification of what has landed.

Verification includes the link test, which finds a link that reports success but loses or garbles what is written.
Each sending rank has a random pattern for each of its heads. Until a hand-off between two nodes has passed, each one
also writes the patterns into the receivers' pools, and its metadata slot carries their checksums. With pipeline stages
on either side, `receipts.py` carries all checksums in its place.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvrelay.engine.kv_memory import CacheStore
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.directory import MAX_STAGES, NodeRecord, RankAddress, Region, StoreAddress, covers
from kvrelay.protocol.events import PushPages, TaskProgress, VerifyTransfer, WriteMetadata
from kvrelay.protocol.pages import Pages, PageSet
from kvrelay.transfer.backend import Backend, Connection, TransferError
from kvrelay.transfer.layout import (
    SLOT_BYTES,
    MetadataSlots,
    Ranges,
    Route,
    Runs,
    SlotHeader,
    byte_ranges,
    group_runs,
    page_ranges,
    route_stores,
)
from kvrelay.transfer.receipts import RECEIPT_BYTES, Receipt, Receipts, pattern_share, receipt_place

log = logging.getLogger(__name__)

_CHUNK_BYTES = 32 * 2**20

_RANGES_PER_PATTERN = 4  # as pages also go in batches of several ranges

_FAILED_LINK_TEST = (
    "the test pattern did not arrive intact, so this link loses or garbles writes: between GPUs, peer access may be "
    "broken by ACS or an IOMMU; `kvrelay doctor` checks a link"
)

_FAILED_CHECKSUM = "the pages do not match their checksum"

_MAX_PEERS = 1024  # that a rank can be writing a slot to at one time, each from one of its own last slots


def publish_pool(backend: Backend, stores: list[CacheStore], slots: int) -> tuple[RankAddress, MetadataSlots]:
    """Allocates a rank's metadata slots. Returns the addresses of its pool and slots, for peers, and the slots."""
    slots, heads = slots + _MAX_PEERS, [len(store.heads) for store in stores]
    table, receipts = (
        backend.allocate(math.prod(shape), torch.device("cpu")).zero_().view(shape)
        for shape in ((sum(heads), slots, SLOT_BYTES), (sum(heads), slots * MAX_STAGES, RECEIPT_BYTES))
    )
    addresses = tuple(
        StoreAddress(
            first_head=store.heads.start,
            bands=tuple(map(_regions, store.pages)),
            slots=_regions(copies),
            is_state=store.group > 0,
            state_pool=max(0, store.group - 1),
            patterns=() if store.link_test_patterns is None else _regions(store.link_test_patterns),
            receipts=_regions(own_receipts),
            number=store.number,
            first_byte=store.first_byte,
        )
        for store, copies, own_receipts in zip(stores, table.split(heads), receipts.split(heads), strict=True)
    )
    by_store = [Receipts(each.numpy()) for each in receipts.split(heads)]
    return RankAddress(os.getpid(), backend.endpoint(), addresses), MetadataSlots(table.numpy(), by_store)


class KvSender:
    """Sends one rank's KV pages and metadata. Each peer has a thread, so a stalled peer delays no other."""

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
        self._free_slots = list(range(ranks[rank].stores[0].slots[0].pages)[-_MAX_PEERS:])  # no sequence has these
        self._pattern_checksums = fill_test_patterns(stores)

    def connect(self, peer: NodeRecord) -> None:
        routes = route_stores(self._ranks, self._rank, peer.ranks)
        self._by_peer[peer.incarnation] = _PeerWriter(self._backend, peer, routes)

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

    def push_cached(self, task: PushPages) -> TaskProgress:
        """Starts to send pages that no step has to fill."""
        progress, on_bands = self.push(task)
        on_bands(range(self._stores[-1].bands.stop))
        return progress

    def write_metadata(self, task: WriteMetadata) -> TaskProgress:
        """Writes the peer's metadata slot, after the test patterns if the link is to be tested."""
        writer, progress = self._by_peer[task.peer], TaskProgress()
        fails = self._faults.should_fail("fail_slot", task.room)

        def fill_and_write() -> None:
            if fails:
                raise TransferError("injected fault: fail_slot")
            has_receipts = self._ranks[self._rank].is_stage or any(rank.is_stage for rank in writer.peer.ranks)
            checksums = (
                [0] * self._slots.heads
                if task.checksum_pages is None or has_receipts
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
                for route in writer.routes if has_receipts else ():
                    self._fill_receipts(task, route, source_slot)
                    writer.write_receipts(route, source_slot, task.slot)
                writer.write_slot(source_slot, task.slot)
            finally:
                self._free_slots.append(source_slot)

        writer.thread.submit(self._run_write, fill_and_write, progress, True)
        return progress

    def _fill_receipts(self, task: WriteMetadata, route: Route, source_slot: int) -> None:
        store, extent = self._stores[route.store], route.extent
        for head in range(len(store.heads))[route.source]:
            checksum = _part_checksum(store, head, extent, task.checksum_pages) if task.checksum_pages else 0
            pattern = _pattern_checksum(store, head, -1, extent, route.there.extent) if task.tests_link else 0
            receipt = Receipt(task.room, task.token_count, extent.start, extent.stop, checksum, pattern)
            self._slots.receipts[route.store].write(source_slot, head, route.part, receipt)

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

    def __init__(self, backend: Backend, peer: NodeRecord, routes: list[Route]) -> None:
        self._backend, self.peer, self.routes = backend, peer, routes
        self._connections: dict[int, Connection] = {}
        self._closed = False
        self.thread = ThreadPoolExecutor(1, f"write-{peer.incarnation}")
        for receiver in sorted({route.receiver for route in routes}):
            self.thread.submit(self._connect, receiver)  # on failure, the first write retries and reports it

    def write_pages(self, store: int, runs: Runs, bands: list[int]) -> None:
        for route in self.routes:
            if route.store == store and len(ranges := page_ranges(route, runs, bands)):
                self._connect(route.receiver).write(ranges)

    def write_patterns(self, peer_slot: int) -> None:
        for route in self.routes:
            ours, theirs = route.here.patterns[route.source], route.there.patterns[route.destination]
            share = pattern_share(route.extent, route.there.extent, ours[0].page_bytes)
            self._connect(route.receiver).write(pattern_ranges(ours, theirs, peer_slot, share))

    def write_receipts(self, route: Route, slot: int, peer_slot: int) -> None:
        ours, theirs = route.here.receipts[route.source], route.there.receipts[route.destination]
        source, destination = receipt_place(slot, route.part), receipt_place(peer_slot, route.part)
        _check_place("a receipt", ours, theirs, destination)
        self._connect(route.receiver).write(byte_ranges(np.array([(source, destination, 1)], np.int64), ours, theirs))

    def write_slot(self, slot: int, peer_slot: int) -> None:
        """Of several stages that send a rank its layers, the first writes the slot."""
        run = np.array([(slot, peer_slot, 1)], np.int64)
        for route in (each for each in self.routes if not each.part):
            ours, theirs = route.here.slots[route.source], route.there.slots[route.destination]
            self._connect(route.receiver).write(byte_ranges(run, ours, theirs))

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
    """Verifies a hand-off on one rank: its metadata slot, and the link test and KV checksum if it has them."""

    def __init__(
        self, stores: list[CacheStore], slots: MetadataSlots, wake: Callable[[], None], faults: Faults = NO_FAULTS
    ) -> None:
        self._stores, self._slots, self._wake, self._faults = stores, slots, wake, faults
        self._thread = ThreadPoolExecutor(1, "checksum")

    def verify(self, task: VerifyTransfer) -> TaskProgress:
        if self._faults.should_fail("corrupt"):
            for store in [each for each in self._stores if len(each.select_pages(task.pages))][:1]:
                page = int(store.select_pages(task.pages)[0])
                store.pages[0, 0, page, 3] ^= 0xFF  # the sign and exponent of one key, in every dtype
        if self._faults.should_fail("fail_check", task.room):
            return _fail(TaskProgress(), "injected fault: fail_check")
        if reason := self._slots.rejection_reason(task.slot, task.room, task.token_count):
            return _fail(TaskProgress(), reason)
        if any(each.of_room(task.slot, 0, task.room, task.token_count) for each in self._slots.receipts):
            find_fault = partial(self._fault_in_receipts, task)
        else:
            checksums = [self._slots.read(task.slot, head).checksum for head in range(self._slots.heads)]
            if not (task.needs_checksum or checksums[0] or task.tests_link):
                return TaskProgress(over=True)
            find_fault = partial(self._fault_in_checksums, task, checksums)
        progress = TaskProgress()
        self._thread.submit(self._run, find_fault, progress)
        return progress

    def _run(self, find_fault: Callable[[], str | None], progress: TaskProgress) -> None:
        try:
            if fault := find_fault():
                _fail(progress, fault)
        except Exception as error:  # any failure must fail the hand-off
            _fail(progress, f"the checksum failed: {error}")
        progress.over = True
        self._wake()

    def _fault_in_checksums(self, task: VerifyTransfer, expected: list[int]) -> str | None:
        if task.tests_link and not self._has_patterns(task.slot):
            return _FAILED_LINK_TEST
        if (task.needs_checksum or expected[0]) and head_checksums(self._stores, task.pages) != expected:
            return _FAILED_CHECKSUM
        return None

    def _fault_in_receipts(self, task: VerifyTransfer) -> str | None:
        for store, table in zip(self._stores, self._slots.receipts, strict=True):
            for head in range(len(store.heads)):
                receipts = table.of_room(task.slot, head, task.room, task.token_count)
                if not covers([each.extent for each in receipts], store.extent):
                    return "the receipt of a pipeline stage is missing"
                for each in receipts:
                    pattern = partial(_pattern_checksum, store, head, task.slot, each.extent, store.extent)
                    if task.tests_link and pattern() != each.pattern_checksum:
                        return _FAILED_LINK_TEST
                    has_checksum = task.needs_checksum or each.checksum
                    if has_checksum and _part_checksum(store, head, each.extent, task.pages) != each.checksum:
                        return _FAILED_CHECKSUM
        return None

    def _has_patterns(self, slot: int) -> bool:
        checksums = zip(range(self._slots.heads), received_pattern_checksums(self._stores, slot), strict=True)
        return all(self._slots.has_digest(slot, head, checksum) for head, checksum in checksums)


def head_checksums(stores: list[CacheStore], pages: PageSet) -> list[int]:
    """The checksum of the pages for each head of each store, never 0. It blocks, so it is not for the step loop."""
    return [checksum for store in stores for checksum in region_checksums(store.pages, store.select_pages(pages))]


def _part_checksum(store: CacheStore, head: int, extent: range, pages: PageSet) -> int:
    """The checksum of some layers of one head. It goes layer by layer, as the two sides may have different bands."""
    layers = [layer[head : head + 1] for layer in store.pages_by_layer(extent)]
    return region_checksums(layers, store.select_pages(pages))[0]


def _pattern_checksum(store: CacheStore, head: int, slot: int, part: range, whole: range) -> int:
    """The checksum of the share of a slot's test pattern that goes with `part` of the receiver's layers."""
    patterns = store.link_test_patterns
    assert patterns is not None
    return _checksums(patterns[head, slot, pattern_share(part, whole, patterns.shape[2])][None, None], 0)[0]


def region_checksums(memory: Tensor | Sequence[Tensor], pages: Pages) -> list[int]:
    """The checksum of the pages for each head of `memory`, which is [band, head, page, byte]."""
    (heads, _, page_bytes), device = memory[0].shape, memory[0].device
    hashers = [xxhash.xxh3_64() for _ in range(heads)]
    # On a stream of its own: the pages are complete, and the steps in flight need not be waited for.
    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    if stream:
        stream.wait_stream(torch.cuda.default_stream(device))  # where a transfer library's last copy may be
    with torch.cuda.stream(stream):
        indices = torch.from_numpy(pages.astype("int64")).to(device)
        chunks = indices.split(max(1, _CHUNK_BYTES // page_bytes))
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


def pattern_ranges(sources: tuple[Region, ...], destinations: tuple[Region, ...], slot: int, share: slice) -> Ranges:
    """The byte ranges that write a share of each source's own pattern to the slot's place in its destination."""
    _check_place("a test pattern", sources, destinations, slot + 1)  # the last place has the peer's own pattern
    whole = byte_ranges(np.array([(sources[0].pages - 1, slot, 1)], np.int64), sources, destinations)
    size = (share.stop - share.start) // _RANGES_PER_PATTERN
    parts = np.array([(start, start, size) for start in range(share.start, share.stop, size)])
    ranges: Ranges = (whole * (1, 1, 0))[:, None] + parts
    return ranges.reshape(-1, 3)


def _check_place(what: str, sources: tuple[Region, ...], destinations: tuple[Region, ...], page: int) -> None:
    size = sources[0].page_bytes
    if len(sources) != len(destinations) or any(d.page_bytes != size or page >= d.pages for d in destinations):
        raise TransferError(f"the peer needs {what}, but has no place for it")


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
