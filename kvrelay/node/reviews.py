"""A node's look at itself, once a second: the leak check, and a report of its load."""

from copy import deepcopy

from kvrelay.node.contracts import Role
from kvrelay.node.steward import Steward
from kvrelay.protocol.events import Send
from kvrelay.protocol.messages import Report
from kvrelay.scheduler.audit import audit
from kvrelay.scheduler.scheduler import Scheduler

REVIEW_SECONDS = 1.0
_ASKER_SECONDS = 2.0  # in which a router that is alive has probed again


class Reviews:
    def __init__(self, role: Role, scheduler: Scheduler, steward: Steward, seconds: float) -> None:
        self._role, self._scheduler, self._steward, self._seconds = role, scheduler, steward, seconds
        self._held_at, self._generated, self._tokens_per_second = 0.0, scheduler.counters.tokens_generated, 0.0
        self._askers: dict[str, float] = {}  # when each last did
        self.latest = deepcopy(self._report())

    def answer(self, asker: str, now: float) -> None:
        self._askers[asker] = now
        self._role.outbox.append(Send(asker, self._report()))

    def hold_if_due(self, now: float) -> None:
        """At once, if the node's readiness has changed. Routers hear of a new standing without having to ask."""
        duty, latest = self._scheduler.duty, self.latest
        stands_anew = (duty.state, duty.weights) != (latest.standing.state, latest.standing.weights)
        is_as_ready = (self._role.draining, self._scheduler.adapters.matched) == (latest.draining, latest.matched)
        if now < self._held_at + self._seconds and is_as_ready and not stands_anew:
            return
        audit(self._scheduler, self._role.books())
        generated = self._scheduler.counters.tokens_generated
        self._tokens_per_second = (generated - self._generated) / max(now - self._held_at, self._seconds)
        self._held_at, self._generated = now, generated
        self.latest = deepcopy(self._report())
        self._askers = {asker: at for asker, at in self._askers.items() if now < at + _ASKER_SECONDS}
        self._role.outbox += [Send(asker, self.latest) for asker in self._askers if stands_anew]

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
