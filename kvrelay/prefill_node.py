"""The prefill role: takes jobs from decode nodes, computes their prompts, and transfers the KV as it is computed.

Like the decode role it is pure: events and the time go in, and actions come out.
"""

from itertools import count

import msgspec

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.handoff.sending import OutgoingHandoff, OutgoingHandoffs
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    BOOTSTRAP_TIMEOUT,
    Disconnected,
    NodeEvent,
    PeerJoined,
    PeerLeft,
    PushPages,
    Received,
    RoleAction,
    Send,
    TaskOutcome,
    TransferStatus,
    WriteMetadata,
)
from kvrelay.protocol.liveness import SILENCE_SECONDS, SilenceDetector
from kvrelay.protocol.messages import Cancel, Prefill, PromptOutputs
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.protocol.stats import QueueLengths
from kvrelay.scheduler.scheduler import OwnershipSnapshot, Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence


class PrefillRole:
    """The `Role` that the step loop drives on a prefill node."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        reconciler: AdmissionState,
        checksum: bool = False,
        faults: Faults = NO_FAULTS,
        silence_seconds: float = SILENCE_SECONDS,
    ) -> None:
        self.outbox: list[RoleAction] = []
        self.draining = False
        self.is_frozen = False  # a pause lets the hand-offs that are under way end
        self.restart_reason: str | None = None
        self._scheduler, self._faults, self._silences = scheduler, faults, SilenceDetector(silence_seconds)
        self._handoffs = OutgoingHandoffs(scheduler, checksum, self.outbox)
        self._reconciler, self._rooms = reconciler, self._handoffs.rooms
        self._peers: dict[str, NodeRecord] = {}
        self._ages = count()

    @property
    def sequences(self) -> int:
        return len(self._rooms)

    @property
    def queued_tokens(self) -> int:
        sequences = (handoff.sequence for handoff in self._rooms.values())
        return sum(sequence.prompt_length - sequence.num_computed for sequence in sequences if not sequence.ended)

    @property
    def partners(self) -> int:
        return len(self._peers)

    def queues(self) -> QueueLengths:
        writing = sum(handoff.sequence.ended for handoff in self._rooms.values())
        return QueueLengths(
            arrival=len(self._unstarted()),
            prefill=len(self._scheduler.waiting),
            running=len(self._scheduler.running),
            transfer=writing,
        )

    def ownership(self) -> OwnershipSnapshot:
        pinned = [handoff.sequence for handoff in self._rooms.values() if handoff.status != TransferStatus.FAILED]
        unscheduled = [handoff.sequence for handoff in self._unstarted()]
        return OwnershipSnapshot([sequence for sequence in pinned if not sequence.ended], unscheduled, pinned)

    def handle(self, event: NodeEvent, now: float) -> None:
        if isinstance(event, Received):
            self._silences.heard(event.sender)
        match event:
            case Received(peer, Prefill() as job):
                self._open(peer, job, now)
            case Received(peer, Cancel(room)):
                self._handoffs.cancel(peer, room)
            case TaskOutcome(PushPages() | WriteMetadata() as task):
                self._handoffs.finish_task(task, event, now)
                if isinstance(task, PushPages) and not event.error and task.peer in self._peers:
                    self._scheduler.counters.kv_bytes_sent += task.source.size_on(self._peers[task.peer])
            case PeerJoined(record):
                self._peers[record.incarnation] = record
            case PeerLeft(peer, exited):
                self._peers.pop(peer, None)
                self._handoffs.lose(peer, "the decode node's lease ended", exited)
            case Disconnected(peer):
                self._handoffs.lose(peer, "the connection to the decode node broke")

    def advance(self, now: float) -> None:
        waiting = (peer for (peer, _), handoff in self._rooms.items() if handoff.status != TransferStatus.FAILED)
        for peer, is_silent in self._silences.poll(now, waiting).items():
            if is_silent:  # it probes us for as long as it waits, and its rooms keep pages from other peers
                self._handoffs.lose(peer, "the prefill node does not hear from the decode node")
        for handoff in self._unstarted():
            self._start(handoff, now)
        self._handoffs.poll(now)
        if self._scheduler.fair_share.is_due(now):
            self._scheduler.share_fairly()

    def has_sessions_to_hand_over(self, now: float) -> bool:
        return False

    def pushes(self) -> list[PushPages]:
        return self._handoffs.pushes()

    def publish(self, advanced: list[Sequence], now: float) -> None:
        """Sends prompt logprobs and hidden states, which have no fixed size, and fails the hand-offs with an error.

        A step's pages were pushed while it ran, and its token goes in the metadata slot.
        """
        for sequence in advanced:
            handoff, aux_outputs = self._rooms[sequence.client, sequence.room], sequence.aux_outputs
            handoff.computed_at = now
            if (failed := next((each for each in (sequence, *sequence.forks) if each.error), None)) and failed.error:
                self._handoffs.fail(handoff, failed.error, is_permanent=failed.has_permanent_error)
            elif aux_outputs.prompt or aux_outputs.states:
                of_prompt = AuxOutputs(prompt=aux_outputs.prompt, states=aux_outputs.states)
                self.outbox.append(Send(sequence.client, PromptOutputs(sequence.room, of_prompt)))
                sequence.aux_outputs = AuxOutputs(aux_outputs.output)

    def give_up(self) -> None:
        for handoff in self._rooms.values():
            self._handoffs.fail(handoff, "the prefill node is changing its role", declined=True)

    def hand_all_back(self, reason: str, status: int) -> None:
        """Does nothing: a prefill node's jobs belong to decode nodes, which cancel them."""

    def _unstarted(self) -> list[OutgoingHandoff]:
        return [handoff for handoff in self._rooms.values() if handoff.status == TransferStatus.BOOTSTRAPPING]

    def _open(self, peer: str, job: Prefill, now: float) -> None:
        if (peer, job.room) in self._rooms:
            return  # a repeat: an answer would be taken for the live job's
        sampling = msgspec.structs.replace(job.sampling, max_new_tokens=1)
        sequence = Sequence(
            room=job.room,
            client=peer,
            tokens=list(job.tokens),
            sampling=sampling,
            age=next(self._ages),
            priority=job.priority,
            options=job.options,
            siblings=job.siblings,
            request=job.request,
            mask=job.mask,
            pins=1,
        )
        handoff = OutgoingHandoff(job, sequence, next_page=job.first_page, arrived=now, last_progress=now)
        self._rooms[peer, job.room] = handoff
        reconciler = self._reconciler
        if self.draining:
            self._handoffs.fail(handoff, "the prefill node is draining", declined=True)
        elif reason := reconciler.rejection_reason(job.weights in (None, reconciler.kv_digest), despite="paused"):
            self._handoffs.fail(handoff, f"the prefill node {reason}", declined=True)
        elif not reconciler.has_adapter_for(job.options):
            self._handoffs.fail(handoff, "the prefill node does not have the adapter", declined=True)
        elif self._faults.should_fail("fail_job"):
            self._handoffs.fail(handoff, "injected fault: fail_job")

    def _start(self, handoff: OutgoingHandoff, now: float) -> None:
        peer = self._peers.get(handoff.sequence.client)
        if peer is None:
            if now > handoff.arrived + BOOTSTRAP_TIMEOUT:
                self._handoffs.fail(handoff, "the prefill node does not know the decode node")
        elif reason := self._invalid_job(handoff.job) or self._invalid_destination(handoff.job, peer):
            self._handoffs.fail(handoff, reason)
        else:
            handoff.status = TransferStatus.WAITING_FOR_INPUT
            self._scheduler.enqueue(handoff.sequence)

    def _invalid_job(self, job: Prefill) -> str | None:
        limits = self._scheduler.limits
        if (job.options and job.options.grammar) or (job.mask is not None and len(job.mask) != limits.mask_bytes):
            return "the job has a grammar, or a mask of the wrong size"
        return limits.rejection_reason(job.tokens, 1, job.options)

    def _invalid_destination(self, job: Prefill, peer: NodeRecord) -> str | None:
        wanted = self._scheduler.pool.pages_for(len(job.tokens)) - job.first_page
        if not job.pages or len(job.pages) != wanted:
            return f"the job names {len(job.pages)} pages where {wanted} are to be sent"
        pools = self._scheduler.pool.state_pools
        states = [job.state_pages_of(number) for number in range(len(pools))]
        needed = (set(pool.retention.needed(len(job.tokens))) for pool in pools)
        if sum(len(pages.keys() & indices) for pages, indices in zip(states, needed, strict=True)) < len(
            job.state_pages
        ):
            return "the job names pages of a state pool that its next token does not need"
        by_group = dict(enumerate([job.pages, *([*pages.values()] for pages in states)]))
        for store in (store for rank in peer.ranks for store in rank.stores):
            highest = max(by_group.get(store.group, ()), default=0)
            if highest >= store.bands[0][0].pages or job.slot >= store.slots[0].pages:
                return "the job names a page or a slot outside the decode node's pool"
        return None
