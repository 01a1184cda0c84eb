"""The decode role: admits sequences from routers, has their prompts prefilled, and streams their tokens back.

A node of a pool also computes prompts for its peers, whenever routers choose it for that.
"""

from collections import Counter, defaultdict
from itertools import chain, count

from kvrelay.decode_node.prealloc_queue import DecodeConfig, DecodeJob, PreallocQueue
from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.handoff.direction import Direction
from kvrelay.handoff.handoffs import Handoffs
from kvrelay.handoff.prefill_jobs import PrefillJobs
from kvrelay.handoff.quarantine import Refusal
from kvrelay.handoff.receiving import IncomingHandoff
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    BOOTSTRAP_TIMEOUT,
    Disconnected,
    MaskReady,
    NodeEvent,
    PeerLeft,
    PushPages,
    Received,
    RoleAction,
    Send,
    TransferStatus,
)
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.messages import (
    Abort,
    AbortByRid,
    AttemptTiming,
    Probe,
    RefusalStatus,
    Refused,
    RpcMessage,
    SequenceUpdate,
    SequenceUpdates,
    Submit,
)
from kvrelay.protocol.stats import QueueLengths, SpecStats
from kvrelay.scheduler.fair_share import has_room_in_queue
from kvrelay.scheduler.scheduler import OwnershipSnapshot, Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence, precedence
from kvrelay.transfer.layout import MetadataSlots

_MAX_AUX_BYTES = 2**22  # in a message, beyond which the next update starts another


class UpdateBatcher:
    """Collects one step's updates into messages: as a rule, one for each router."""

    def __init__(self) -> None:
        self.tokens, self.spec_stats = 0, SpecStats()
        self.refusals: list[Refusal] = []
        self._messages: defaultdict[str, list[list[SequenceUpdate]]] = defaultdict(lambda: [[]])
        self._bytes = Counter[str]()

    def add(self, job: DecodeJob, handed_off: AttemptTiming | None, now: float) -> bool:
        """Adds a sequence's new tokens, and returns whether there was anything to send."""
        sequence, timing, aux_outputs = job.sequence, None, None
        if sequence.error:
            status = RefusalStatus.INVALID if sequence.has_permanent_error else RefusalStatus.FAILED
            self.refusals.append(Refusal(sequence, sequence.error, status))
            return False
        if not ((tokens := sequence.tokens[job.reported :]) or sequence.finish):
            return False
        if job.reported == sequence.prompt_length:
            start = sequence.reserved_at
            timing = handed_off or AttemptTiming(
                queue=start - job.arrived, prefill_queue=0, prefill=now - start, transfer=0, handed_off=False
            )
        job.reported += len(tokens)
        self.tokens += len(tokens)
        messages = self._messages[sequence.client]
        if sequence.options and (aux_outputs := sequence.take_aux_outputs()):
            if self._bytes[sequence.client] > _MAX_AUX_BYTES:
                messages.append([])
                del self._bytes[sequence.client]
            self._bytes[sequence.client] += len(aux_outputs.prompt) + len(aux_outputs.states)
        if spec_stats := sequence.spec_stats:
            sequence.spec_stats = None
            self.spec_stats.add(spec_stats)
        messages[-1].append(
            SequenceUpdate(
                sequence.room, tokens, sequence.cached_tokens, sequence.finish, timing, aux_outputs, spec_stats
            )
        )
        return True

    def sends(self) -> list[Send]:
        return [Send(router, SequenceUpdates(each)) for router, messages in self._messages.items() for each in messages]


class DecodeRole:
    """The `Role` that the step loop drives on a decode node."""

    def __init__(
        self,
        scheduler: Scheduler,
        slots: MetadataSlots,
        record: NodeRecord,
        config: DecodeConfig,
        *,
        reconciler: AdmissionState,
        faults: Faults = NO_FAULTS,
        rpc_handler: RpcHandler | None = None,
    ) -> None:
        self.outbox: list[RoleAction] = []
        self.draining = False
        self.restart_reason: str | None = None
        self._scheduler, self._reconciler, self._config = scheduler, reconciler, config
        self.handoffs = Handoffs(scheduler, slots, record, config, reconciler, self.outbox)
        self._jobs: dict[int, DecodeJob] = {}  # by room
        self._probed_at: dict[str, float] = {}  # by router: one that is still reading a request must get its abort
        self._queue = PreallocQueue(scheduler, self.handoffs, config.local_prefill_below)
        self._ages, self._rpc_handler = count(), rpc_handler or RpcHandler()
        self._peer_jobs = PrefillJobs(scheduler, self.handoffs, reconciler, faults, self._ages)

    @property
    def is_frozen(self) -> bool:
        return self._reconciler.is_frozen

    @property
    def sequences(self) -> int:
        return len(self._jobs)

    @property
    def queued_tokens(self) -> int:
        own = sum(max(0, job.sequence.prompt_length - job.sequence.num_computed) for job in self._jobs.values())
        return own + self._peer_jobs.queued_tokens

    def queues(self) -> QueueLengths:
        return QueueLengths(
            arrival=len(self._queue.sequences),
            prefill=len(self._scheduler.waiting),
            running=len(self._scheduler.running),
            transfer=len(self.handoffs.incoming.awaiting) + self._peer_jobs.transfers,
            grammar=sum(not job.is_compiled for job in self._jobs.values() if job.grammar_handle),
        )

    def ownership(self) -> OwnershipSnapshot:
        live, unscheduled, pinned = self._peer_jobs.ownership()
        own = [job.sequence for job in self._jobs.values()]
        return OwnershipSnapshot(own + live, self._queue.sequences + unscheduled, pinned)

    def handle(self, event: NodeEvent, now: float) -> None:
        self.handoffs.handle(event, now)
        self._peer_jobs.handle(event, now, self.draining)
        match event:
            case Received(router, Submit() as submit):
                self._submit(router, submit, now)
            case Received(router, Abort(room)) if room in self._jobs and self._jobs[room].sequence.client == router:
                self._drop(room)
            case Received(router, Probe()) if router not in self.handoffs.peers:
                if router not in self._probed_at:
                    self._probed_at = {each: at for each, at in self._probed_at.items() if now < at + SILENCE_SECONDS}
                self._probed_at[router] = now
            case Received(_, message) if isinstance(message, RpcMessage):
                routers = (job.sequence.client for job in self._jobs.values())
                interrupted = self._reconciler.interrupted
                self.outbox += self._rpc_handler.serve(event, chain(routers, interrupted, self._probed_at), now)
                if message == AbortByRid(None):
                    interrupted.clear()
            case MaskReady(room, handle) if (job := self._jobs.get(room)) and job.grammar_handle is handle:
                job.take_masks(event)
                if event.error:
                    self._hand_back(job.sequence, event.error, RefusalStatus.INVALID)
                else:
                    self._ask_for_masks(job, now)
            case PeerLeft(writer):
                for job in self._jobs.values():
                    if job.prefill == writer:
                        job.deadline = now  # it is not late, so there is nothing to wait for
            case Disconnected(peer):
                # A router that has redialled already may not know that these are lost, so it is told.
                for job in [job for job in self._jobs.values() if job.sequence.client == peer]:
                    self._hand_back(job.sequence, "the connection to the decode node broke", RefusalStatus.FAILED)

    def advance(self, now: float) -> None:
        settled = self.handoffs.incoming.poll(now)
        self._peer_jobs.advance(settled, now)
        settled = [handoff for handoff in settled if handoff.direction == Direction.PROMPT]
        timings = {
            handoff.sequence: self._timing(handoff, now)
            for handoff in settled
            if handoff.status == TransferStatus.SUCCESS
        }
        self._publish(list(timings), now, timings)
        for handoff in settled:
            if handoff.status == TransferStatus.FAILED:
                status = handoff.refusal
                reason = f"the hand-off failed: {handoff.error}" if status == RefusalStatus.FAILED else handoff.error
                self._hand_back(handoff.sequence, reason, status, by_prefill=status == RefusalStatus.LEAVING)
        while self._scheduler.retracted:
            if (sequence := self._scheduler.retracted.pop()).is_for_peer:
                self._peer_jobs.decline(sequence, "needs the pages for its own sequences")
                continue
            job, tiers = self._jobs[sequence.room], self._scheduler.tiers
            if tiers and tiers.can_hold(job.sequence):
                job.prefill = None  # its pages are being saved, and it resumes from there
            self._queue.add(job)
        if self.handoffs.quarantine.is_due(now):
            for refusal in self._queue.review(self._jobs, now):
                if refusal.sequence.is_for_peer:
                    self._peer_jobs.refuse(refusal)
                else:
                    self._hand_back(refusal.sequence, refusal.reason, refusal.status)
            self.restart_reason = self.handoffs.quarantine.restart_reason
        if self._reconciler.is_frozen:
            self._peer_jobs.decline_all("is paused")
        else:
            self._queue.advance(now)
            self._peer_jobs.avoid_deadlock()
        self.handoffs.advance_writes(now)
        self._rpc_handler.advance(now)

    def has_sessions_to_hand_over(self, now: float) -> bool:
        return self._rpc_handler.is_needed(now)

    def pushes(self) -> list[PushPages]:
        return self._peer_jobs.pushes()

    def publish(self, advanced: list[Sequence], now: float) -> None:
        self._publish(advanced, now, {})

    def give_up(self) -> None:
        self.hand_all_back("the decode node is changing its role", RefusalStatus.LEAVING)
        self._peer_jobs.give_up()

    def hand_all_back(self, reason: str, status: int) -> None:
        for job in list(self._jobs.values()):
            self._hand_back(job.sequence, reason, status)

    def _publish(self, advanced: list[Sequence], now: float, handed_off: dict[Sequence, AttemptTiming]) -> None:
        batcher = UpdateBatcher()
        for sequence in advanced:
            if sequence.is_for_peer:
                self._peer_jobs.publish(sequence, now)
                continue
            job, timing = self._jobs[sequence.room], handed_off.get(sequence)
            self._add_update(job, batcher, timing, now)
            while sequence.forks:
                fork = sequence.forks.pop(0)
                if self._is_in_use(fork.room):  # only a broken router would use it twice
                    self._scheduler.end(fork)
                else:
                    self._jobs[fork.room] = job.forked(fork)
                    self._add_update(self._jobs[fork.room], batcher, timing, now)
        self._scheduler.counters.tokens_generated += batcher.tokens
        self._scheduler.counters.spec_stats.add(batcher.spec_stats)
        self.outbox += batcher.sends()
        for refusal in batcher.refusals:  # after the tokens, with which a router learns of forks
            self._hand_back(refusal.sequence, refusal.reason, refusal.status)

    def _add_update(self, job: DecodeJob, batcher: UpdateBatcher, handed_off: AttemptTiming | None, now: float) -> None:
        if batcher.add(job, handed_off, now):
            if job.sequence.finish:
                del self._jobs[job.sequence.room]
            elif job.reported - job.sequence.prompt_length >= self._config.move_after:
                batcher.refusals.append(Refusal(job.sequence, "injected fault: move_after", RefusalStatus.LEAVING))
            elif job.sequence.options:
                self._ask_for_masks(job, now)
        elif job.sequence.draft and not job.sequence.ended:
            self._ask_for_masks(job, now)

    def _ask_for_masks(self, job: DecodeJob, now: float) -> None:
        if order := job.mask_order(now):
            self.outbox.append(order)

    def _timing(self, handoff: IncomingHandoff, now: float) -> AttemptTiming:
        sequence, closed = handoff.sequence, handoff.closed
        assert closed is not None
        transfer = max(0, now - sequence.reserved_at - closed.queued - closed.computing)
        self._scheduler.transfers.add(transfer)
        queue = sequence.reserved_at - self._jobs[sequence.room].arrived
        return AttemptTiming(
            queue=queue, prefill_queue=closed.queued, prefill=closed.computing, transfer=transfer, handed_off=True
        )

    def _submit(self, router: str, submit: Submit, now: float) -> None:
        room, new_tokens = submit.room, submit.sampling.max_new_tokens
        # While it finishes its own answers before an update, it also finishes those that another node has lost.
        is_finishing = submit.admitted and self._jobs and not self._reconciler.is_frozen
        has_the_weights = submit.weights in (None, self._reconciler.weights)
        if self.draining:
            self._refuse(router, room, "the decode node is draining", RefusalStatus.LEAVING)
        elif reason := self._reconciler.rejection_reason(has_the_weights, despite="updating" if is_finishing else None):
            self._refuse(router, room, f"the decode node {reason}", RefusalStatus.HELD)
        elif not self._reconciler.has_adapter_for(submit.options):
            self._refuse(router, room, "the decode node does not have the adapter", RefusalStatus.LEAVING)
        elif self._is_in_use(room):
            self._refuse(router, room, f"room {room} is in use", RefusalStatus.FAILED)
        elif reason := self._scheduler.limits.rejection_reason(submit.prompt, new_tokens, submit.options):
            self._refuse(router, room, reason, RefusalStatus.INVALID)
        else:
            self._enqueue(router, submit, now)

    def _enqueue(self, router: str, submit: Submit, now: float) -> None:
        """Queues a new sequence. If the queue is then too long, its least urgent sequence is refused."""
        sequence = Sequence(
            room=submit.room,
            client=router,
            tokens=list(submit.prompt),
            sampling=submit.sampling,
            age=next(self._ages),
            priority=submit.priority,
            admitted=submit.admitted,
            options=submit.options,
            siblings=submit.siblings,
            request=submit.request,
        )
        self._jobs[submit.room] = job = DecodeJob(
            sequence,
            prefill=submit.prefill if submit.sampling.max_new_tokens else None,
            arrived=now,
            deadline=now + BOOTSTRAP_TIMEOUT,
            reported=len(submit.prompt),
            local_below=submit.local_below,
        )
        self._queue.add(job)
        self._ask_for_masks(job, now)
        if not (submit.admitted or self._has_room_for(sequence)):
            own = (each for each in self._queue.waiting if not each.is_for_peer)
            unstarted = (s for s in own if not s.admitted and len(s.tokens) == s.prompt_length)
            self._hand_back(max(unstarted, key=precedence), "the decode node's queue is full", RefusalStatus.QUEUE_FULL)

    def _has_room_for(self, newcomer: Sequence) -> bool:
        capacity, sequences = self._config.capacity, (job.sequence for job in self._jobs.values())
        return len(self._jobs) <= capacity or has_room_in_queue(newcomer, sequences, capacity)

    def _is_in_use(self, room: int) -> bool:
        return room in self._jobs or room in self.handoffs.incoming

    def _hand_back(self, sequence: Sequence, reason: str, status: int, by_prefill: bool = False) -> None:
        """Drops a sequence and refuses it, so that its router can retry it elsewhere."""
        self._drop(sequence.room)
        if self._reconciler.is_frozen:
            self._reconciler.interrupted.add(sequence.client)
        self._refuse(sequence.client, sequence.room, reason, status, by_prefill)

    def _drop(self, room: int) -> None:
        job = self._jobs.pop(room)
        self._queue.remove(job)
        if job.grammar_handle:
            job.grammar_handle.dropped = True
        self._scheduler.end(job.sequence)

    def _refuse(self, router: str, room: int, reason: str, status: int, by_prefill: bool = False) -> None:
        self.outbox.append(Send(router, Refused(room, reason, status, by_prefill)))
