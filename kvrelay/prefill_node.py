"""The prefill role: it serves no router, and only computes the prompts that decode nodes give it.

Like the decode role it is pure: events and the time go in, and actions come out.
"""

from itertools import count

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.handoffs import Handoffs
from kvrelay.handoff.prefill_jobs import PrefillJobs
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import NodeEvent, PushPages, RoleAction
from kvrelay.protocol.stats import QueueLengths
from kvrelay.scheduler.scheduler import OwnershipSnapshot, Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence
from kvrelay.transfer.layout import MetadataSlots


class PrefillRole:
    """The `Role` that the step loop drives on a prefill node."""

    def __init__(
        self,
        scheduler: Scheduler,
        slots: MetadataSlots,
        record: NodeRecord,
        config: HandoffConfig,
        *,
        reconciler: AdmissionState,
        faults: Faults = NO_FAULTS,
    ) -> None:
        self.outbox: list[RoleAction] = []
        self.draining = False
        self.is_frozen = False  # a pause lets the hand-offs that are under way end
        self.restart_reason: str | None = None
        self.handoffs = Handoffs(scheduler, slots, record, config, reconciler, self.outbox)
        self._scheduler, self._jobs = scheduler, PrefillJobs(scheduler, self.handoffs, reconciler, faults, count())

    @property
    def sequences(self) -> int:
        return len(self._jobs.jobs)

    @property
    def queued_tokens(self) -> int:
        return self._jobs.queued_tokens

    def queues(self) -> QueueLengths:
        return QueueLengths(
            arrival=len(self._jobs.unstarted),
            prefill=len(self._scheduler.waiting),
            running=len(self._scheduler.running),
            transfer=self._jobs.transfers + len(self.handoffs.incoming.awaiting),
        )

    def ownership(self) -> OwnershipSnapshot:
        return self._jobs.ownership()

    def handle(self, event: NodeEvent, now: float) -> None:
        self.handoffs.handle(event, now)
        self._jobs.handle(event, now, self.draining)

    def advance(self, now: float) -> None:
        self._jobs.advance(self.handoffs.incoming.poll(now), now)
        if (quarantine := self.handoffs.quarantine).is_due(now):
            for refusal in quarantine.review(self._scheduler.waiting, now):
                self._jobs.refuse(refusal)
            self.restart_reason = quarantine.restart_reason
        self.handoffs.advance_writes(now)
        if self._scheduler.fair_share.is_due(now):
            self._scheduler.share_fairly(self.handoffs.incoming.awaiting)

    def has_sessions_to_hand_over(self, now: float) -> bool:
        return False

    def pushes(self) -> list[PushPages]:
        return self._jobs.pushes()

    def publish(self, advanced: list[Sequence], now: float) -> None:
        for sequence in advanced:
            self._jobs.publish(sequence, now)

    def give_up(self) -> None:
        self._jobs.give_up()

    def hand_all_back(self, reason: str, status: int) -> None:
        """Does nothing: a prefill node's jobs belong to decode nodes, which cancel them."""
