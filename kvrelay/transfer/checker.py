"""One decode rank's check of what has landed in a room."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvrelay.engine.kv_memory import Store
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.events import Check
from kvrelay.transfer.checksum import head_checksums
from kvrelay.transfer.patterns import received_checksums
from kvrelay.transfer.slot import SlotTable
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)

_FAILED_LINK_TEST = (
    "the test pattern did not arrive intact, so this link loses or garbles writes: between GPUs, peer access may be "
    "broken by ACS or an IOMMU; `kvrelay doctor` checks a link"
)


class Checker:
    """Verifies a hand-off on one decode rank: its metadata slot, and the link test and KV checksum if it has them."""

    def __init__(
        self, stores: list[Store], slots: SlotTable, wake: Callable[[], None], faults: Faults = NO_FAULTS
    ) -> None:
        self._stores, self._slots, self._wake, self._faults = stores, slots, wake, faults
        self._thread = ThreadPoolExecutor(1, "checksum")

    def check(self, task: Check) -> Progress:
        if self._faults.strikes("corrupt"):
            store = self._stores[0]
            page = int(store.among(task.pages)[0])
            store.pages[0, 0, page, 3] ^= 0xFF  # the sign and exponent of one key, in every dtype
        if self._faults.strikes("fail_check", task.room):
            return _fail(Progress(), "injected fault: fail_check")
        if reason := self._slots.objection(task.slot, task.room, task.token_count):
            return _fail(Progress(), reason)
        checksums = [self._slots.read(task.slot, head).checksum for head in range(self._slots.heads)]
        if not (task.needs_checksum or checksums[0] or task.tests_link):
            return Progress(over=True)
        progress = Progress()
        self._thread.submit(self._verify_checksums, task, checksums, progress)
        return progress

    def _verify_checksums(self, task: Check, expected: list[int], progress: Progress) -> None:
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
        checksums = zip(range(self._slots.heads), received_checksums(self._stores, slot), strict=True)
        return all(self._slots.has_digest(slot, head, checksum) for head, checksum in checksums)


def _fail(progress: Progress, error: str) -> Progress:
    log.warning("a hand-off is refused: %s", error)
    progress.error, progress.over = error, True
    return progress
