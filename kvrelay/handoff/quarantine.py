"""Pages that stay long in quarantine, because their writer is not known to have stopped."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.receiving import CANCEL_INTERVAL, IncomingHandoffs
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.messages import RefusalStatus
from kvrelay.protocol.pages import NO_PAGES
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


class Refusal(NamedTuple):
    """A sequence that is to be handed back to its router."""

    sequence: Sequence
    reason: str
    status: RefusalStatus


class QuarantinedMemory:
    """The pages and slots that some quarantined allocations tie up."""

    def __init__(self, allocations: list[KvAllocation], scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._slots = len(allocations)
        self._pages = len(np.unique(np.concatenate([NO_PAGES, *(allocation.pages for allocation in allocations)])))
        self._quotas = {
            pool: sum(allocation.states[number].quota for allocation in allocations)
            for number, pool in enumerate(self._pool.state_pools)
        }

    def __str__(self) -> str:
        return f"{self._pages} of {self._pool.pages} pages and {self._slots} of {self._pool.slots} slots"

    @property
    def share(self) -> float:
        of_state_pools = (quota / pool.pages for pool, quota in self._quotas.items())
        return max(self._pages / self._pool.pages, self._slots / self._pool.slots, *of_state_pools)

    def blocks(self, sequence: Sequence) -> bool:
        """Whether the sequence would not fit even if all other sequences ended."""
        left = self._pool.pages - self._pages if self._slots < self._pool.slots else 0
        pages = self._pool.pages_for(self._scheduler.reservation(sequence))
        return pages > left or any(
            pool.retention.quota(pages, is_prompt=True) > pool.pages - quota for pool, quota in self._quotas.items()
        )


class Quarantine:
    """Watches pages that stay in quarantine: finds the sequences that need them, and asks for a restart."""

    def __init__(self, scheduler: Scheduler, handoffs: IncomingHandoffs, config: HandoffConfig) -> None:
        self.restart_reason: str | None = None
        self._scheduler, self._handoffs, self._config = scheduler, handoffs, config
        self._next_review = 0.0

    def is_due(self, now: float) -> bool:
        has_recovered = self.restart_reason and not self._handoffs.quarantined_before(now)
        return now >= self._next_review or bool(has_recovered)

    def review(self, waiting: Iterable[Sequence], now: float) -> list[Refusal]:
        """Returns those of the waiting sequences that cannot start until a quarantine ends."""
        self._next_review, patience = now + CANCEL_INTERVAL / 2, self._config.quarantine_seconds
        if not (slow := self._handoffs.quarantined_before(now - min(CANCEL_INTERVAL, patience))):
            self.restart_reason = None
            return []
        stalled = QuarantinedMemory(slow, self._scheduler)
        stuck = QuarantinedMemory(self._handoffs.quarantined_before(now - patience), self._scheduler)
        if stuck.share > self._config.quarantine_limit:
            self.restart_reason = f"{stuck} are stuck in quarantine, which is over --quarantine-limit"
        refusals = []
        for sequence in filter(stalled.blocks, waiting):
            if stuck.blocks(sequence):
                self.restart_reason = f"{stuck} are stuck in quarantine, and a sequence needed them"
                reason = "the pages that it needs are stuck in quarantine"
                refusals.append(Refusal(sequence, reason, RefusalStatus.LEAVING))
            else:
                reason = "the pages that it needs are in quarantine"
                refusals.append(Refusal(sequence, reason, RefusalStatus.QUARANTINED))
        return refusals
