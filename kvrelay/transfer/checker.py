"""One decode rank's check of what has landed in a room."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from kvrelay.protocol.events import Check
from kvrelay.transfer.checksum import head_checksums
from kvrelay.transfer.slot import SlotTable
from kvrelay.transfer.status import Progress

log = logging.getLogger(__name__)


class Checker:
    def __init__(self, memory: Tensor, slots: SlotTable, wake: Callable[[], None]) -> None:
        self._memory, self._slots, self._wake = memory, slots, wake
        self._thread = ThreadPoolExecutor(1, "checksum")

    def check(self, task: Check) -> Progress:
        slots = [self._slots.read(task.slot, head) for head in range(self._slots.heads)]
        for slot in slots:
            if (slot.room, slot.token_count) != (task.room, task.token_count):
                return _failed(Progress(), f"the metadata slot holds {slot}")
        if not task.needs_checksum and not slots[0].checksum:
            return Progress(over=True)
        progress = Progress()
        self._thread.submit(self._verify, task, [slot.checksum for slot in slots], progress)
        return progress

    def _verify(self, task: Check, expected: list[int], progress: Progress) -> None:
        try:
            if head_checksums(self._memory, task.pages) != expected:
                _failed(progress, "the pages do not match their checksum")
        except Exception as error:  # whatever it was, the room must hear of it
            _failed(progress, f"the checksum failed: {error}")
        progress.over = True
        self._wake()


def _failed(progress: Progress, error: str) -> Progress:
    log.warning("a hand-off is refused: %s", error)
    progress.error, progress.over = error, True
    return progress
