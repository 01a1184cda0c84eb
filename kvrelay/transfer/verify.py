"""Hashes pages where they lie."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvrelay.engine.kv_memory import CacheStore
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.directory import Region
from kvrelay.protocol.events import Pages, PageSet, VerifyTransfer
from kvrelay.transfer.backend import TransferError
from kvrelay.transfer.metadata import MetadataSlots
from kvrelay.transfer.ranges import Ranges, byte_ranges
from kvrelay.transfer.status import TaskProgress

log = logging.getLogger(__name__)

_CHUNK_BYTES = 32 * 2**20

_RANGES_PER_PATTERN = 4  # as pages also go in batches of several ranges

_FAILED_LINK_TEST = (
    "the test pattern did not arrive intact, so this link loses or garbles writes: between GPUs, peer access may be "
    "broken by ACS or an IOMMU; `kvrelay doctor` checks a link"
)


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


def _fail(progress: TaskProgress, error: str) -> TaskProgress:
    log.warning("a hand-off is refused: %s", error)
    progress.error, progress.over = error, True
    return progress
