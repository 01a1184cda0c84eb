"""A node's look at itself, once a second: the leak check, and a report of its load."""

from copy import deepcopy

from kvrelay.node.contracts import Role
from kvrelay.node.steward import Steward
from kvrelay.protocol.events import Send
from kvrelay.protocol.messages import Report
from kvrelay.scheduler.audit import audit
from kvrelay.scheduler.scheduler import Scheduler

REVIEW_SECONDS = 1.0
_PROBER_SECONDS = 2.0  # a live router probes again within this time


class Reviews:
    """A node's load reports, and its leak check, once a second."""

    def __init__(self, role: Role, scheduler: Scheduler, steward: Steward, seconds: float) -> None:
        self._role, self._scheduler, self._steward, self._seconds = role, scheduler, steward, seconds
        self._reported_at, self._generated, self._tokens_per_second = 0.0, scheduler.counters.tokens_generated, 0.0
        self._probed_at: dict[str, float] = {}  # by router or peer
        self.latest = deepcopy(self._report())

    def answer(self, prober: str, now: float) -> None:
        """Answers a probe with a fresh report."""
        self._probed_at[prober] = now
        self._role.outbox.append(Send(prober, self._report()))

    def hold_if_due(self, now: float) -> None:
        """Refreshes `latest`, at once if readiness has changed. A new status is sent to all who probed lately."""
        duty, latest = self._scheduler.duty, self.latest
        status_changed = (duty.state, duty.weights) != (latest.standing.state, latest.standing.weights)
        readiness_unchanged = (self._role.draining, self._scheduler.adapters.matched) == (
            latest.draining,
            latest.matched,
        )
        if now < self._reported_at + self._seconds and readiness_unchanged and not status_changed:
            return
        audit(self._scheduler, self._role.books())
        generated = self._scheduler.counters.tokens_generated
        self._tokens_per_second = (generated - self._generated) / max(now - self._reported_at, self._seconds)
        self._reported_at, self._generated = now, generated
        self.latest = deepcopy(self._report())
        self._probed_at = {prober: at for prober, at in self._probed_at.items() if now < at + _PROBER_SECONDS}
        self._role.outbox += [Send(prober, self.latest) for prober in self._probed_at if status_changed]

    def _report(self) -> Report:
        role, scheduler = self._role, self._scheduler
        live = role.books().live if scheduler.adapters.report.slots else ()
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
            standing=self._steward.standing,
            adapters_in_use=frozenset(each.extras.adapter for each in live if each.extras and each.extras.adapter),
        )
