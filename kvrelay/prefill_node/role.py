"""A prefill node: takes jobs from decode nodes, and has their prompts computed and pushed."""

from itertools import count

import msgspec

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.prefill_node.handoffs import Handoff, Handoffs
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    Action,
    Disconnected,
    Event,
    Outcome,
    PeerJoined,
    PeerLeft,
    Push,
    Received,
    Seal,
    Send,
)
from kvrelay.protocol.extras import Details
from kvrelay.protocol.figures import Queues
from kvrelay.protocol.liveness import SILENCE_SECONDS, Silences
from kvrelay.protocol.messages import Cancel, Prefill, Read
from kvrelay.scheduler.audit import Books
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.status import BOOTSTRAP_TIMEOUT, Status


class PrefillRole:
    def __init__(
        self,
        scheduler: Scheduler,
        checksum: bool = False,
        faults: Faults = NO_FAULTS,
        silence_seconds: float = SILENCE_SECONDS,
    ) -> None:
        self.outbox: list[Action] = []
        self.draining = False
        self.is_frozen = False  # a pause lets the hand-offs that are under way end
        self.spent: str | None = None
        self._scheduler, self._faults, self._silences = scheduler, faults, Silences(silence_seconds)
        self._handoffs = Handoffs(scheduler, checksum, self.outbox)
        self._rooms = self._handoffs.rooms
        self._peers: dict[str, NodeRecord] = {}
        self._ages = count()

    @property
    def sequences(self) -> int:
        return len(self._rooms)

    @property
    def queued_tokens(self) -> int:
        sequences = (handoff.sequence for handoff in self._rooms.values())
        return sum(sequence.prompt_length - sequence.landed for sequence in sequences if not sequence.ended)

    @property
    def partners(self) -> int:
        return len(self._peers)

    def queues(self) -> Queues:
        writing = sum(handoff.sequence.ended for handoff in self._rooms.values())
        return Queues(len(self._unstarted()), len(self._scheduler.waiting), len(self._scheduler.running), writing)

    def books(self) -> Books:
        pinned = [handoff.sequence for handoff in self._rooms.values() if handoff.status != Status.FAILED]
        kept = [handoff.sequence for handoff in self._unstarted()]
        return Books([sequence for sequence in pinned if not sequence.ended], kept, pinned)

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, Received):
            self._silences.heard(event.sender)
        match event:
            case Received(peer, Prefill() as job):
                self._open(peer, job, now)
            case Received(peer, Cancel(room)):
                self._handoffs.cancel(peer, room)
            case Outcome(Push() | Seal() as task):
                self._handoffs.book(task, event, now)
                if isinstance(task, Push) and not event.error and task.peer in self._peers:
                    self._scheduler.counters.kv_bytes_sent += task.source.size_on(self._peers[task.peer])
            case PeerJoined(record):
                self._peers[record.incarnation] = record
            case PeerLeft(peer, exited):
                self._peers.pop(peer, None)
                self._handoffs.lose(peer, "the decode node's lease ended", exited)
            case Disconnected(peer):
                self._handoffs.lose(peer, "the connection to the decode node broke")

    def advance(self, now: float) -> None:
        waiting = (peer for (peer, _), handoff in self._rooms.items() if handoff.status != Status.FAILED)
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

    def pushes(self) -> list[Push]:
        return self._handoffs.pushes()

    def publish(self, advanced: list[Sequence], now: float) -> None:
        """Sends prompt logprobs and hidden states, which have no fixed size, and fails the hand-offs with an error.

        A step's pages were pushed while it ran, and its token goes in the metadata slot.
        """
        for sequence in advanced:
            handoff, details = self._rooms[sequence.client, sequence.room], sequence.details
            handoff.computed_at = now
            if (failed := next((each for each in (sequence, *sequence.forks) if each.error), None)) and failed.error:
                self._handoffs.fail(handoff, failed.error, hopeless=failed.is_hopeless)
            elif details.prompt or details.states:
                self.outbox.append(
                    Send(sequence.client, Read(sequence.room, Details(b"", details.prompt, details.states)))
                )
                sequence.details = Details(details.output)

    def give_up(self) -> None:
        for handoff in self._rooms.values():
            self._handoffs.fail(handoff, "the prefill node is changing its role", declined=True)

    def hand_all_back(self, reason: str, status: int) -> None:
        """Does nothing: a prefill node's jobs belong to decode nodes, which cancel them."""

    def _unstarted(self) -> list[Handoff]:
        return [handoff for handoff in self._rooms.values() if handoff.status == Status.BOOTSTRAPPING]

    def _open(self, peer: str, job: Prefill, now: float) -> None:
        if (peer, job.room) in self._rooms:
            return  # a repeat: an answer would be taken for the live job's
        sampling = msgspec.structs.replace(job.sampling, max_new_tokens=1)
        sequence = Sequence(
            job.room, peer, list(job.tokens), sampling, next(self._ages), job.priority, request=job.request, pins=1
        )
        sequence.extras, sequence.siblings, sequence.mask = job.extras, job.siblings, job.mask
        handoff = self._rooms[peer, job.room] = Handoff(job, sequence, job.first_page, now, now)
        duty = self._scheduler.duty
        if self.draining:
            self._handoffs.fail(handoff, "the prefill node is draining", declined=True)
        elif reason := duty.objection(job.weights in (None, duty.digest), despite="paused"):
            self._handoffs.fail(handoff, f"the prefill node {reason}", declined=True)
        elif not self._scheduler.adapters.serves(job.extras):
            self._handoffs.fail(handoff, "the prefill node does not have the adapter", declined=True)
        elif self._faults.strikes("fail_job"):
            self._handoffs.fail(handoff, "injected fault: fail_job")

    def _start(self, handoff: Handoff, now: float) -> None:
        peer = self._peers.get(handoff.sequence.client)
        if peer is None:
            if now > handoff.arrived + BOOTSTRAP_TIMEOUT:
                self._handoffs.fail(handoff, "the prefill node does not know the decode node")
        elif reason := self._invalid_job(handoff.job) or self._invalid_destination(handoff.job, peer):
            self._handoffs.fail(handoff, reason)
        else:
            handoff.status = Status.WAITING_FOR_INPUT
            self._scheduler.enqueue(handoff.sequence)

    def _invalid_job(self, job: Prefill) -> str | None:
        limits = self._scheduler.limits
        if (job.extras and job.extras.grammar) or (job.mask is not None and len(job.mask) != limits.mask_bytes):
            return "the job has a grammar, or a mask of the wrong size"
        return limits.objection(job.tokens, 1, job.extras)

    def _invalid_destination(self, job: Prefill, peer: NodeRecord) -> str | None:
        wanted = self._scheduler.pool.pages_for(len(job.tokens)) - job.first_page
        if not job.pages or len(job.pages) != wanted:
            return f"the job names {len(job.pages)} pages where {wanted} are to be sent"
        tails = self._scheduler.pool.tails
        if not job.tail.keys() <= set(tails.reach.needed(len(job.tokens)) if tails else ()):
            return "the job names pages of the tail that its next token does not need"
        for store in (store for rank in peer.ranks for store in rank.stores):
            highest = max(job.tail.values() if store.is_tail else job.pages, default=0)
            if highest >= store.bands[0][0].pages or job.slot >= store.slots[0].pages:
                return "the job names a page or a slot outside the decode node's pool"
        return None
