"""What pages that stay in quarantine cost a node."""

import numpy as np

from kvrelay.kvcache.allocator import NO_PAGES
from kvrelay.kvcache.pool import Holding
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


class Loss:
    def __init__(self, holdings: list[Holding], scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._slots = len(holdings)
        self._pages = len(np.unique(np.concatenate([NO_PAGES, *(holding.pages for holding in holdings)])))

    def __str__(self) -> str:
        return f"{self._pages} of {self._pool.pages} pages and {self._slots} of {self._pool.slots} slots"

    @property
    def share(self) -> float:
        return max(self._pages / self._pool.pages, self._slots / self._pool.slots)

    def blocks(self, sequence: Sequence) -> bool:
        """Whether it would not fit even if all other sequences ended."""
        left = self._pool.pages - self._pages if self._slots < self._pool.slots else 0
        return self._pool.pages_for(self._scheduler.reservation(sequence)) > left
