"""A node's look at itself, once a second: the leak check, and a report of its load."""

from copy import deepcopy

from kvrelay.node.contracts import Role
from kvrelay.protocol.messages import Report
from kvrelay.scheduler.audit import audit
from kvrelay.scheduler.scheduler import Scheduler

REVIEW_SECONDS = 1.0


class Reviews:
    def __init__(self, role: Role, scheduler: Scheduler, seconds: float) -> None:
        self._role, self._scheduler, self._seconds = role, scheduler, seconds
        self._held_at, self._generated, self._tokens_per_second = 0.0, 0, 0.0
        self.latest = deepcopy(self.report())

    def hold_if_due(self, now: float) -> None:
        """At once, if the node's readiness has changed."""
        readiness = self._role.draining, self._scheduler.adapters.matched
        if now < self._held_at + self._seconds and readiness == (self.latest.draining, self.latest.matched):
            return
        audit(self._scheduler, self._role.books())
        generated = self._scheduler.counters.tokens_generated
        self._tokens_per_second = (generated - self._generated) / max(now - self._held_at, self._seconds)
        self._held_at, self._generated = now, generated
        self.latest = deepcopy(self.report())

    def report(self) -> Report:
        role, scheduler = self._role, self._scheduler
        return Report(
            draining=role.draining,
            sequences=role.sequences,
            queued_tokens=role.queued_tokens,
            pages=scheduler.pool.counts(),
            counters=scheduler.counters,
            spent=bool(role.spent),
            queues=role.queues(),
            transfers=scheduler.transfers,
            partners=role.partners,
            tokens_per_second=self._tokens_per_second,
            speeds=scheduler.pace.speeds(),
            tail_pages=scheduler.pool.tail_counts(),
            matched=scheduler.adapters.matched,
            adapters=scheduler.adapters.report,
        )
