"""What pages that stay in quarantine cost a node, and what it does about the sequences that need them."""

import numpy as np

from kvrelay.decode_node.handoffs import CANCEL_INTERVAL, Handoffs
from kvrelay.decode_node.job import Job
from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.queue import Queue
from kvrelay.kvcache.holding import Holding
from kvrelay.protocol.events import NO_PAGES
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence

Refusal = tuple[Sequence, str, int]  # with the reason and the status

_PARKING_SECONDS = 1.0


class Loss:
    """The pages and slots that some quarantined allocations tie up."""

    def __init__(self, holdings: list[Holding], scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._slots = len(holdings)
        self._pages = len(np.unique(np.concatenate([NO_PAGES, *(holding.pages for holding in holdings)])))
        self._state_pages = sum(holding.tail.quota for holding in holdings if holding.tail)

    def __str__(self) -> str:
        return f"{self._pages} of {self._pool.pages} pages and {self._slots} of {self._pool.slots} slots"

    @property
    def share(self) -> float:
        of_state_pool = self._state_pages / self._pool.tails.pages if self._pool.tails else 0
        return max(self._pages / self._pool.pages, self._slots / self._pool.slots, of_state_pool)

    def blocks(self, sequence: Sequence) -> bool:
        """Whether the sequence would not fit even if all other sequences ended."""
        left = self._pool.pages - self._pages if self._slots < self._pool.slots else 0
        pages, tails = self._pool.pages_for(self._scheduler.reservation(sequence)), self._pool.tails
        return pages > left or bool(
            tails and tails.reach.quota(pages, is_prompt=True) > tails.pages - self._state_pages
        )


class Quarantine:
    """Watches pages that stay in quarantine: parks or refuses the sequences that need them, and asks for a restart."""

    def __init__(self, scheduler: Scheduler, handoffs: Handoffs, queue: Queue, policy: Policy) -> None:
        self.spent: str | None = None
        self._scheduler, self._handoffs, self._queue, self._policy = scheduler, handoffs, queue, policy
        self._next_review = 0.0

    def review(self, jobs: dict[int, Job], now: float) -> list[Refusal]:
        """Returns the sequences to refuse.

        One that is blocked is parked first, then refused, as another node may be free.
        """
        has_recovered = self.spent and not self._handoffs.quarantined_before(now)
        if now < self._next_review and not has_recovered:
            return []
        self._next_review, patience = now + CANCEL_INTERVAL / 2, self._policy.quarantine_seconds
        self._queue.unpark()
        if not (slow := self._handoffs.quarantined_before(now - min(CANCEL_INTERVAL, patience))):
            self.spent = None
            return []
        stalled = Loss(slow, self._scheduler)
        stuck = Loss(self._handoffs.quarantined_before(now - patience), self._scheduler)
        if stuck.share > self._policy.quarantine_limit:
            self.spent = f"{stuck} are stuck in quarantine, which is over --quarantine-limit"
        refusals = []
        for sequence in filter(stalled.blocks, self._queue.waiting):
            if stuck.blocks(sequence):
                self.spent = f"{stuck} are stuck in quarantine, and a sequence needed them"
                refusals.append((sequence, "the pages that it needs are stuck in quarantine", 503))
            elif now > jobs[sequence.room].arrived + _PARKING_SECONDS:
                refusals.append((sequence, "the pages that it needs are in quarantine", 507))
            else:
                self._queue.park(jobs[sequence.room])
        return refusals
