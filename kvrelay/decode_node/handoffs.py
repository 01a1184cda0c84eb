"""The decode side of the KV hand-off: the queue, preallocation, the transfer, and quarantine.

A sequence waits in the `PreallocQueue` until its pages can be reserved. `IncomingHandoffs` then sends them to a prefill
node in a `Prefill`, and verifies what arrives. The pages of a hand-off that has failed or was cancelled stay in
quarantine until the writer is known to have stopped, and `Quarantine` deals with those that stay there long.
"""

from bisect import insort
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import ComputeMask, GrammarHandle, RoleAction, Send, TransferStatus, VerifyTransfer
from kvrelay.protocol.liveness import SilenceDetector
from kvrelay.protocol.messages import Cancel, Prefill, Probe, PromptOutputs, RefusalStatus, RoomClosed
from kvrelay.protocol.pages import NO_PAGES, PageSet
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence, queue_order, scored_tokens
from kvrelay.scheduler.step import StepResult
from kvrelay.transfer.layout import MetadataSlots

CANCEL_INTERVAL = 1.0  # seconds; a cancel is repeated, in case it or its answer was lost with a connection

_PARKING_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class DecodeConfig:
    """A decode node's settings."""

    capacity: int  # sequences, running and waiting
    local_prefill_below: int | None  # uncached tokens; None leaves it to the costs that the router has worked out
    checksum: bool
    silence_seconds: float  # for a prefill node to answer
    quarantine_seconds: float  # after which pages count as stuck
    quarantine_limit: float  # the share of the pages, or of the slots, that may be stuck
    move_after: float = float("inf")  # for tests: tokens after which a sequence is handed back


@dataclass(eq=False, slots=True)
class DecodeJob:
    """What a decode node knows of a sequence beyond what the scheduler does."""

    sequence: Sequence
    prefill: str | None
    arrived: float
    deadline: float  # for the prefill node to show up in the directory
    reported: int  # how many of the sequence's tokens the router has
    local_below: int = 0  # uncached tokens, by the router's costs
    judged_at: int = -1  # the pool's version when it was last found worth a hand-off
    grammar_handle: GrammarHandle | None = None
    grammar_position: int = 0  # how many of the sequence's tokens its grammar has consumed
    is_compiled: bool = False  # its grammar has given a mask

    def forked(self, fork: Sequence) -> "DecodeJob":
        return DecodeJob(fork, self.prefill, self.arrived, self.deadline, fork.prompt_length)

    def mask_order(self, now: float) -> ComputeMask | None:
        """Asks for the next grammar mask.

        A new handle first consumes the output so far, so a grammar survives a move.
        """
        sequence, options = self.sequence, self.sequence.options
        if not (options and options.grammar):
            return None
        if self.grammar_handle is None:
            self.grammar_handle = GrammarHandle(
                options.grammar, sequence.sampling.stop_ids, sequence.request, sequence.priority
            )
        seen = max(self.grammar_position, options.output_start)
        self.grammar_position, sequence.mask_asked_at = len(sequence.tokens), now
        return ComputeMask(sequence.room, self.grammar_handle, sequence.tokens[seen:])


@dataclass(slots=True)
class IncomingHandoff:
    """One room that a prefill node, the *writer*, writes into."""

    sequence: Sequence
    writer: str
    slot: int
    pages: PageSet  # that are written
    tests_link: bool = False
    status: TransferStatus = TransferStatus.TRANSFERRING
    error: str = ""
    refusal: RefusalStatus = RefusalStatus.FAILED  # the status that the router gets, if it has failed
    closed: RoomClosed | None = None  # once the writer has stopped
    checking: bool = False  # the ranks are reading the slot and the pages
    next_cancel: float = 0.0
    quarantined_at: float = float("inf")


class IncomingHandoffs:
    """The KV transfers into a decode node, each from preallocation until its writer has stopped.

    A hand-off pins its sequence's pages until the writer has said, or shown by exiting, that it has stopped.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        reconciler: AdmissionState,
        slots: MetadataSlots,
        record: NodeRecord,
        config: DecodeConfig,
        outbox: list[RoleAction],
    ) -> None:
        self._scheduler = scheduler
        self._reconciler = reconciler
        self._slots = slots
        self._record = record
        self._checksum, self._silences = config.checksum, SilenceDetector(config.silence_seconds)
        self._outbox = outbox
        self._rooms: dict[int, IncomingHandoff] = {}
        self.untested: set[str] = set()  # the writers whose test pattern has not yet arrived intact

    def __contains__(self, room: int) -> bool:
        return room in self._rooms

    @property
    def sequences(self) -> list[Sequence]:
        return [handoff.sequence for handoff in self._rooms.values()]

    def expect_link_test(self, writer: NodeRecord) -> None:
        """Asks for a test pattern with this writer's hand-offs until one has passed, if the writer has patterns."""
        if any(store.patterns for store in writer.ranks[0].stores):
            self.untested.add(writer.incarnation)

    def quarantined_before(self, time: float) -> list[KvAllocation]:
        old = (handoff for handoff in self._rooms.values() if handoff.quarantined_at <= time)
        return [handoff.sequence.allocation for handoff in old if handoff.sequence.allocation]

    def may_entrust(self, writer: str, sequence: Sequence) -> bool:
        """Whether a writer may get another room.

        A frozen writer ties up its rooms' pages, so beyond one room it gets at most half the pool.
        """
        pool = self._scheduler.pool
        sequences = [handoff.sequence for handoff in self._rooms.values() if handoff.writer == writer]
        if not self._scheduler.fair_share.may_hand_off(sequence, sequences):
            return False
        held = [len(each.allocation.pages) for each in sequences if each.allocation]
        return not held or pool.share_taken_by([*held, pool.pages_for(self._scheduler.reservation(sequence))]) <= 1 / 2

    def is_stalled(self, writer: str, now: float) -> bool:
        """Whether the writer has left a `Cancel` unanswered."""
        return any(h.writer == writer and now - h.quarantined_at > CANCEL_INTERVAL for h in self._rooms.values())

    def open(self, sequence: Sequence, writer: str, now: float) -> bool:
        """Preallocates and sends the job, or does nothing if the pool is too full."""
        if not self._scheduler.reserve(sequence, now, given=len(sequence.tokens)):
            return False
        allocation, tests_link = sequence.allocation, writer in self.untested
        assert allocation is not None
        first_page, length = allocation.prefix.depth, self._scheduler.pool.pages_for(len(sequence.tokens))
        written = allocation.awaited(slice(first_page, length))
        state_pages = {
            pool * length + index: page
            for pool, state in enumerate(allocation.states)
            for index, page in state.awaited.items()
        }
        sequence.pins += 1
        self._rooms[sequence.room] = IncomingHandoff(sequence, writer, allocation.slot, written, tests_link)
        job = Prefill(
            room=sequence.room,
            tokens=list(sequence.tokens),
            sampling=sequence.sampling,
            first_page=first_page,
            pages=written.main.tolist(),
            slot=allocation.slot,
            checksum=self._checksum,
            priority=sequence.priority,
            options=sequence.options and msgspec.structs.replace(sequence.options, grammar=None),  # the mask will do
            siblings=sequence.siblings,
            mask=sequence.mask,
            state_pages=state_pages,
            weights=self._reconciler.kv_digest,
            request=sequence.request,
            tests_link=tests_link,
        )
        self._outbox.append(Send(writer, job))
        return True

    def fail(self, writer: str, room: int, reason: str, refusal: RefusalStatus = RefusalStatus.FAILED) -> None:
        if (handoff := self._open_room(writer, room)) and handoff.status == TransferStatus.TRANSFERRING:
            handoff.status, handoff.error, handoff.refusal = TransferStatus.FAILED, reason, refusal

    def read(self, writer: str, read: PromptOutputs) -> None:
        if handoff := self._open_room(writer, read.room):
            handoff.sequence.aux_outputs.extend(read.aux_outputs)

    def close(self, writer: str, closed: RoomClosed) -> None:
        room = closed.room
        if not closed.complete:
            self.fail(writer, room, "the prefill node stopped before the end")
        if handoff := self._open_room(writer, room):
            handoff.closed = closed
            if handoff.status == TransferStatus.TRANSFERRING and not handoff.sequence.ended:
                handoff.checking = True
                verify = VerifyTransfer(
                    room=room,
                    token_count=len(handoff.sequence.tokens),
                    slot=handoff.slot,
                    pages=handoff.pages,
                    needs_checksum=self._checksum,
                    tests_link=handoff.tests_link,
                )
                self._outbox.append(verify)

    def checked(self, room: int, error: str | None) -> None:
        handoff = self._rooms[room]
        handoff.checking = False
        if handoff.tests_link and not error:
            self.untested.discard(handoff.writer)
        error = error or self._implausible(handoff)
        handoff.status, handoff.error = (TransferStatus.FAILED, error) if error else (TransferStatus.SUCCESS, "")

    def lose(self, writer: str, reason: str, exited: bool) -> None:
        """Fails all hand-offs from a writer. Their pages stay in quarantine unless it has exited."""
        for room in self._rooms:
            self.fail(writer, room, reason)
            if exited:
                self.close(writer, RoomClosed(room, complete=False))

    def heard(self, writer: str) -> None:
        self._silences.heard(writer)

    def poll(self, now: float) -> list[IncomingHandoff]:
        """Acts on each room's status, and returns those that have just succeeded or failed."""
        self._probe(now)
        settled = []
        for room, handoff in list(self._rooms.items()):
            sequence = handoff.sequence
            if not sequence.ended and handoff.status != TransferStatus.TRANSFERRING:
                self._settle(handoff)
                settled.append(handoff)
            if handoff.closed and not handoff.checking:
                del self._rooms[room]
                self._scheduler.unpin(sequence)
            elif sequence.ended and not handoff.closed and now >= handoff.next_cancel:
                assert sequence.allocation is not None
                sequence.allocation.quarantined = True
                handoff.next_cancel, handoff.quarantined_at = now + CANCEL_INTERVAL, min(handoff.quarantined_at, now)
                self._outbox.append(Send(handoff.writer, Cancel(room)))
        return settled

    def _probe(self, now: float) -> None:
        """Probes the awaited writers. A writer's queue has no deadline, so only this tells it from a network cut."""
        awaited = (
            h.writer for h in self._rooms.values() if h.status == TransferStatus.TRANSFERRING and not h.sequence.ended
        )
        for writer, is_silent in self._silences.poll(now, awaited).items():
            self._outbox.append(Send(writer, Probe()))
            if is_silent:
                self.lose(writer, "the prefill node does not answer the decode node", exited=False)

    def _open_room(self, writer: str, room: int) -> IncomingHandoff | None:
        handoff = self._rooms.get(room)
        return handoff if handoff and handoff.writer == writer and not handoff.closed else None

    def _implausible(self, handoff: IncomingHandoff) -> str | None:
        """Why the metadata that has arrived cannot be right, or None."""
        sequence = handoff.sequence
        slot, first_tokens = self._slots.read(handoff.slot, head=0), self._slots.first_tokens(handoff.slot)
        choices, outputs = 1 + len(sequence.siblings), sequence.options and sequence.options.outputs
        row_bytes = outputs.row.itemsize if outputs else 0
        if (
            len(first_tokens.tokens) != choices
            or not all(0 <= token < self._scheduler.limits.vocab_size for token in first_tokens.tokens)
            or [*map(len, first_tokens.rows)] != [row_bytes] * (choices if outputs and outputs.logprobs else 0)
            or not 0 <= slot.cached_tokens < slot.token_count
        ):
            return f"the metadata slot holds {slot} and the tokens {first_tokens.tokens}"
        if len(sequence.aux_outputs.prompt) != scored_tokens(sequence) * (
            outputs.prompt_row.itemsize if outputs else 0
        ):
            return "the prompt's logprobs are not all there"
        return None

    def _settle(self, handoff: IncomingHandoff) -> None:
        if handoff.status == TransferStatus.FAILED:
            self._scheduler.counters.failed_handoffs += handoff.refusal == RefusalStatus.FAILED
            self._scheduler.end(handoff.sequence)
            return
        metadata, first_tokens = self._slots.read(handoff.slot, head=0), self._slots.first_tokens(handoff.slot)
        self._scheduler.counters.kv_bytes_received += handoff.pages.size_on(self._record)
        handoff.sequence.note_cached(metadata.cached_tokens)
        logprobs = dict(enumerate(map(AuxOutputs, first_tokens.rows)))
        self._scheduler.adopt(handoff.sequence, StepResult(first_tokens.tokens, logprobs))


class PreallocQueue:
    """The sequences that hold no memory yet. Each in its turn gets a hand-off, or is prefilled on this node."""

    def __init__(self, scheduler: Scheduler, handoffs: IncomingHandoffs, local_prefill_below: int | None) -> None:
        self.jobs: list[DecodeJob] = []  # by `queue_order`
        self.parked: list[DecodeJob] = []  # they wait for a quarantine to end, and hold nobody up
        self.peers: dict[str, NodeRecord] = {}
        self._scheduler, self._handoffs, self._local_prefill_below = scheduler, handoffs, local_prefill_below

    @property
    def sequences(self) -> list[Sequence]:
        return [job.sequence for job in self.jobs + self.parked]

    @property
    def waiting(self) -> list[Sequence]:
        """This queue's sequences, and those that wait in the scheduler for a local prefill."""
        return [*self._scheduler.waiting, *self.sequences]

    def add(self, job: DecodeJob) -> None:
        self._scheduler.fair_share.note_queued(job.sequence)
        insort(self.jobs, job, key=_order)

    def remove(self, job: DecodeJob) -> None:
        for jobs in (self.jobs, self.parked):
            if job in jobs:
                jobs.remove(job)

    def park(self, job: DecodeJob) -> None:
        self.remove(job)
        if job.sequence in self._scheduler.waiting:
            self._scheduler.waiting.remove(job.sequence)
        self.parked.append(job)

    def unpark(self) -> None:
        while self.parked:
            self.add(self.parked.pop())

    def advance(self, now: float) -> None:
        """Starts the jobs that can start.

        A job that waits for pages holds up all behind it. One that waits for its prefill node holds up only that node's
        jobs, and one that waits for its grammar holds up none.
        """
        scheduler, awaited, started = self._scheduler, set[str | None](), []
        if scheduler.fair_share.is_due(now):
            in_transfer = (sequence for sequence in self._handoffs.sequences if not sequence.ended)
            if scheduler.share_fairly(in_transfer, (job.sequence for job in self.jobs)):
                self.jobs.sort(key=_order)
        for job in self.jobs:
            sequence, writer = job.sequence, job.prefill
            if writer in awaited or sequence.lacks_mask:
                continue
            if writer is None or not self._worth_a_handoff(job):
                scheduler.enqueue(sequence)
            elif self._is_unusable(writer, job, now):
                scheduler.counters.fallbacks += 1
                job.prefill = None
                scheduler.enqueue(sequence)
            elif writer not in self.peers or not self._handoffs.may_entrust(writer, sequence):
                awaited.add(writer)
                continue
            elif not (self._is_next(sequence) and self._handoffs.open(sequence, writer, now)):
                break
            started.append(job)
        for job in started:
            self.jobs.remove(job)

    def _worth_a_handoff(self, job: DecodeJob) -> bool:
        pool, tokens = self._scheduler.pool, job.sequence.tokens
        below = job.local_below if self._local_prefill_below is None else self._local_prefill_below
        if below and job.judged_at != pool.version:
            cached = self._scheduler.cached_tokens(job.sequence)
            if len(tokens) - cached < below:
                return False
            job.judged_at = pool.version
        return True

    def _is_unusable(self, writer: str, job: DecodeJob, now: float) -> bool:
        if writer not in self.peers:
            return now >= job.deadline
        if len(job.sequence.tokens) >= self.peers[writer].max_tokens:
            return True
        return self._handoffs.is_stalled(writer, now) and not self._handoffs.may_entrust(writer, job.sequence)

    def _is_next(self, sequence: Sequence) -> bool:
        first = next((other for other in self._scheduler.waiting if not other.is_fetching), None)
        return first is None or queue_order(sequence) < queue_order(first)


def _order(job: DecodeJob) -> tuple[float, ...]:
    return queue_order(job.sequence)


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
    """Watches pages that stay in quarantine: parks or refuses the sequences that need them, and asks for a restart."""

    def __init__(
        self, scheduler: Scheduler, handoffs: IncomingHandoffs, queue: PreallocQueue, config: DecodeConfig
    ) -> None:
        self.restart_reason: str | None = None
        self._scheduler, self._handoffs, self._queue, self._config = scheduler, handoffs, queue, config
        self._next_review = 0.0

    def review(self, jobs: dict[int, DecodeJob], now: float) -> list[Refusal]:
        """Returns the sequences to refuse.

        A sequence that needs quarantined pages is parked for a moment, and then refused, as another node may be free.
        """
        has_recovered = self.restart_reason and not self._handoffs.quarantined_before(now)
        if now < self._next_review and not has_recovered:
            return []
        self._next_review, patience = now + CANCEL_INTERVAL / 2, self._config.quarantine_seconds
        self._queue.unpark()
        if not (slow := self._handoffs.quarantined_before(now - min(CANCEL_INTERVAL, patience))):
            self.restart_reason = None
            return []
        stalled = QuarantinedMemory(slow, self._scheduler)
        stuck = QuarantinedMemory(self._handoffs.quarantined_before(now - patience), self._scheduler)
        if stuck.share > self._config.quarantine_limit:
            self.restart_reason = f"{stuck} are stuck in quarantine, which is over --quarantine-limit"
        refusals = []
        for sequence in filter(stalled.blocks, self._queue.waiting):
            if stuck.blocks(sequence):
                self.restart_reason = f"{stuck} are stuck in quarantine, and a sequence needed them"
                reason = "the pages that it needs are stuck in quarantine"
                refusals.append(Refusal(sequence, reason, RefusalStatus.LEAVING))
            elif now > jobs[sequence.room].arrived + _PARKING_SECONDS:
                refusals.append(
                    Refusal(sequence, "the pages that it needs are in quarantine", RefusalStatus.QUARANTINED)
                )
            else:
                self._queue.park(jobs[sequence.room])
        return refusals
