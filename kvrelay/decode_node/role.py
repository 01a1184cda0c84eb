"""A decode node: takes sequences from routers, has their prompts computed, and streams their tokens."""

from itertools import chain, count

from kvrelay.decode_node.desk import Desk
from kvrelay.decode_node.handoffs import Handoff, Handoffs
from kvrelay.decode_node.job import Job
from kvrelay.decode_node.news import News
from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.quarantine import Quarantine
from kvrelay.decode_node.queue import Queue
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errands import Recall
from kvrelay.protocol.events import (
    Action,
    Check,
    Disconnected,
    Event,
    MaskFound,
    Outcome,
    PeerJoined,
    PeerLeft,
    Push,
    Received,
    Send,
)
from kvrelay.protocol.figures import Queues
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.messages import HELD, Abort, Probe, Read, Refused, Report, RoomClosed, RoomFailed, Submit, Timing
from kvrelay.scheduler.audit import Books
from kvrelay.scheduler.fair_share import has_room_in_queue
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence, precedence
from kvrelay.transfer.slot import SlotTable
from kvrelay.transfer.status import BOOTSTRAP_TIMEOUT, Status


class DecodeRole:
    def __init__(
        self, scheduler: Scheduler, slots: SlotTable, record: NodeRecord, policy: Policy, desk: Desk | None = None
    ) -> None:
        self.outbox: list[Action] = []
        self.draining = False
        self.spent: str | None = None
        self._scheduler, self._duty, self._config = scheduler, scheduler.duty, policy
        self._handoffs = Handoffs(scheduler, slots, record, policy, self.outbox)
        self._jobs: dict[int, Job] = {}  # by room
        self._probed_at: dict[str, float] = {}  # by router: one that is still reading a request must get its abort
        self._queue = Queue(scheduler, self._handoffs, policy.local_prefill_below)
        self._quarantine = Quarantine(scheduler, self._handoffs, self._queue, policy)
        self._ages, self._desk = count(), desk or Desk()

    @property
    def is_frozen(self) -> bool:
        return self._duty.is_frozen

    @property
    def sequences(self) -> int:
        return len(self._jobs)

    @property
    def queued_tokens(self) -> int:
        return sum(max(0, job.sequence.prompt_length - job.sequence.landed) for job in self._jobs.values())

    @property
    def partners(self) -> int:
        return len(self._queue.peers)

    def queues(self) -> Queues:
        in_transfer = sum(not sequence.ended for sequence in self._handoffs.sequences)
        return Queues(
            len(self._queue.sequences), len(self._scheduler.waiting), len(self._scheduler.running), in_transfer
        )

    def books(self) -> Books:
        pinned = self._handoffs.sequences
        kept = self._queue.sequences + [sequence for sequence in pinned if not sequence.ended]
        return Books([job.sequence for job in self._jobs.values()], kept, pinned)

    def handle(self, event: Event, now: float) -> None:
        match event:
            case Received(router, Submit() as submit):
                self._submit(router, submit, now)
            case Received(router, Abort(room)) if room in self._jobs and self._jobs[room].sequence.client == router:
                self._drop(room)
            case Received(writer, RoomFailed(room, reason, declined, hopeless)):
                self._handoffs.fail(writer, room, reason, 503 if declined else 400 if hopeless else 502)
            case Received(writer, Read() as read):
                self._handoffs.read(writer, read)
            case Received(writer, RoomClosed() as closed):
                self._handoffs.close(writer, closed)
            case Received(writer, Report()):
                self._handoffs.heard(writer)
            case Received(router, Probe()):
                if router not in self._probed_at:
                    self._probed_at = {each: at for each, at in self._probed_at.items() if now < at + SILENCE_SECONDS}
                self._probed_at[router] = now
            case Received():
                routers, interrupted = (job.sequence.client for job in self._jobs.values()), self._duty.interrupted
                self.outbox += self._desk.serve(event, chain(routers, interrupted, self._probed_at), now)
                if event.message == Recall(None):
                    interrupted.clear()
            case Outcome(Check(room), error, over=True):
                self._handoffs.checked(room, error)
            case MaskFound(room, guide, mask, error) if (job := self._jobs.get(room)) and job.guide is guide:
                job.sequence.mask = mask
                if error:
                    self._hand_back(job.sequence, error, 400)
            case PeerJoined(record):
                self._queue.peers[record.incarnation] = record
                self._handoffs.expect_link_test(record)
            case PeerLeft(writer, exited):
                self._queue.peers.pop(writer, None)
                self._handoffs.untested.discard(writer)
                self._handoffs.lose(writer, "the prefill node is gone", exited)
                for job in self._jobs.values():
                    if job.prefill == writer:
                        job.deadline = now  # it is not late, so there is nothing to wait for
            case Disconnected(peer):
                self._handoffs.lose(peer, "the connection to the prefill node broke", exited=False)
                # A router that has redialled already may not know that these are lost, so it is told.
                for job in [job for job in self._jobs.values() if job.sequence.client == peer]:
                    self._hand_back(job.sequence, "the connection to the decode node broke", 502)

    def advance(self, now: float) -> None:
        settled = self._handoffs.poll(now)
        timings = {
            handoff.sequence: self._timing(handoff, now) for handoff in settled if handoff.status == Status.SUCCESS
        }
        self._publish(list(timings), now, timings)
        for handoff in settled:
            if handoff.status == Status.FAILED:
                reason = f"the hand-off failed: {handoff.error}" if handoff.refusal == 502 else handoff.error
                self._hand_back(handoff.sequence, reason, handoff.refusal, by_prefill=handoff.refusal == 503)
        while self._scheduler.retracted:
            job, tiers = self._jobs[self._scheduler.retracted.pop().room], self._scheduler.tiers
            if tiers and tiers.can_hold(job.sequence):
                job.prefill = None  # its pages are being saved, and it resumes from there
            self._queue.add(job)
        for refusal in self._quarantine.review(self._jobs, now):
            self._hand_back(*refusal)
        self.spent = self._quarantine.spent
        if not self._duty.is_frozen:
            self._queue.advance(now)
        self._desk.advance(now)

    def has_sessions_to_hand_over(self, now: float) -> bool:
        return self._desk.is_needed(now)

    def pushes(self) -> list[Push]:
        return []

    def publish(self, advanced: list[Sequence], now: float) -> None:
        self._publish(advanced, now, {})

    def give_up(self) -> None:
        self.hand_all_back("the decode node is changing its role", 503)

    def hand_all_back(self, reason: str, status: int) -> None:
        for job in list(self._jobs.values()):
            self._hand_back(job.sequence, reason, status)

    def _publish(self, advanced: list[Sequence], now: float, handed_off: dict[Sequence, Timing]) -> None:
        batcher = News()
        for sequence in advanced:
            job, timing = self._jobs[sequence.room], handed_off.get(sequence)
            self._report(job, batcher, timing, now)
            while sequence.forks:
                fork = sequence.forks.pop(0)
                if self._is_in_use(fork.room):  # only a broken router would use it twice
                    self._scheduler.end(fork)
                else:
                    self._jobs[fork.room] = job.forked(fork)
                    self._report(self._jobs[fork.room], batcher, timing, now)
        self._scheduler.counters.tokens_generated += batcher.tokens
        self._scheduler.counters.guesses.add(batcher.guesses)
        self.outbox += batcher.sends()
        for refusal in batcher.refusals:  # after the tokens, with which a router learns of forks
            self._hand_back(*refusal)

    def _report(self, job: Job, batcher: News, handed_off: Timing | None, now: float) -> None:
        if batcher.add(job, handed_off, now):
            if job.sequence.finish:
                del self._jobs[job.sequence.room]
            elif job.reported - job.sequence.prompt_length >= self._config.move_after:
                batcher.refusals.append((job.sequence, "injected fault: move_after", 503))
            elif job.sequence.extras and (order := job.mask_order(now)):
                self.outbox.append(order)

    def _timing(self, handoff: Handoff, now: float) -> Timing:
        sequence, closed = handoff.sequence, handoff.closed
        assert closed is not None
        transfer = max(0, now - sequence.reserved_at - closed.queued - closed.computing)
        self._scheduler.transfers.add(transfer)
        queue = sequence.reserved_at - self._jobs[sequence.room].arrived
        return Timing(queue, closed.queued, closed.computing, transfer, handed_off=True)

    def _submit(self, router: str, submit: Submit, now: float) -> None:
        room, new_tokens = submit.room, submit.sampling.max_new_tokens
        # While it finishes its own answers before an update, it also finishes those that another node has lost.
        is_finishing = submit.admitted and self._jobs and not self._duty.is_frozen
        has_the_weights = submit.weights in (None, self._duty.weights)
        if self.draining:
            self._refuse(router, room, "the decode node is draining", 503)
        elif reason := self._duty.objection(has_the_weights, despite="updating" if is_finishing else None):
            self._refuse(router, room, f"the decode node {reason}", HELD)
        elif not self._scheduler.adapters.serves(submit.extras):
            self._refuse(router, room, "the decode node does not have the adapter", 503)
        elif self._is_in_use(room):
            self._refuse(router, room, f"room {room} is in use", 502)
        elif reason := self._scheduler.limits.objection(submit.prompt, new_tokens, submit.extras):
            self._refuse(router, room, reason, 400)
        else:
            sequence = Sequence(
                room,
                router,
                list(submit.prompt),
                submit.sampling,
                age=next(self._ages),
                priority=submit.priority,
                admitted=submit.admitted,
                extras=submit.extras,
                siblings=submit.siblings,
                request=submit.request,
            )
            times = now, now + BOOTSTRAP_TIMEOUT
            self._jobs[room] = job = Job(sequence, submit.prefill if new_tokens else None, *times, len(submit.prompt))
            job.local_below = submit.local_below
            self._queue.add(job)
            self.outbox += filter(None, [job.mask_order(now)])
            if not (submit.admitted or self._has_room_for(sequence)):
                untouched = (s for s in self._queue.waiting if not s.admitted and len(s.tokens) == s.prompt_length)
                self._hand_back(max(untouched, key=precedence), "the decode node's queue is full", 429)

    def _has_room_for(self, newcomer: Sequence) -> bool:
        capacity, sequences = self._config.capacity, (job.sequence for job in self._jobs.values())
        return len(self._jobs) <= capacity or has_room_in_queue(newcomer, sequences, capacity)

    def _is_in_use(self, room: int) -> bool:
        return room in self._jobs or room in self._handoffs

    def _hand_back(self, sequence: Sequence, reason: str, status: int, by_prefill: bool = False) -> None:
        """Drops a sequence and refuses it, so that its router can retry it elsewhere."""
        self._drop(sequence.room)
        if self._duty.is_frozen:
            self._duty.interrupted.add(sequence.client)
        self._refuse(sequence.client, sequence.room, reason, status, by_prefill)

    def _drop(self, room: int) -> None:
        job = self._jobs.pop(room)
        self._queue.remove(job)
        if job.guide:
            job.guide.dropped = True
        self._scheduler.end(job.sequence)

    def _refuse(self, router: str, room: int, reason: str, status: int, by_prefill: bool = False) -> None:
        self.outbox.append(Send(router, Refused(room, reason, status, by_prefill)))
