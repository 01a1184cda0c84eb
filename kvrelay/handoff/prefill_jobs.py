"""The prompts that a node computes for its peers. Each is a job, whose KV is pushed to the peer as it is computed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from kvrelay.faults import Faults
from kvrelay.handoff.direction import Direction
from kvrelay.handoff.handoffs import Handoffs
from kvrelay.handoff.prefix_fetch import PrefixFetcher
from kvrelay.handoff.quarantine import Refusal
from kvrelay.handoff.receiving import IncomingHandoff
from kvrelay.handoff.sending import Metadata, OutgoingHandoff, Push
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.events import (
    BOOTSTRAP_TIMEOUT,
    FirstTokens,
    NodeEvent,
    PeerLeft,
    PushPages,
    Received,
    Send,
    TransferStatus,
)
from kvrelay.protocol.messages import Prefill, PromptOutputs, RoomClosed
from kvrelay.protocol.pages import PageSet
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.scheduler.scheduler import OwnershipSnapshot, Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence, matchable_tokens


@dataclass(eq=False, kw_only=True)
class PrefillJob(OutgoingHandoff):
    """A room that is filled with a prompt's KV. It pins its sequence until it succeeds or fails."""

    direction = Direction.PROMPT

    order: Prefill
    scheduler: Scheduler
    sequence: Sequence
    next_page: int  # the first that has not been pushed
    arrived: float
    computed_at: float = 0.0

    @property
    def is_computing(self) -> bool:
        return not self.sequence.ended

    def metadata(self) -> Metadata | None:
        if not (sequence := self.sequence).finish:
            return None
        choices = [sequence, *sequence.forks]
        rows = [choice.aux_outputs.output for choice in choices if choice.aux_outputs.output]
        first_tokens = FirstTokens([choice.tokens[-1] for choice in choices], rows)
        return Metadata(sequence.num_computed, sequence.cached_tokens, first_tokens)

    def release(self) -> None:
        self.scheduler.end(self.sequence)
        self.scheduler.unpin(self.sequence)

    def completion(self) -> RoomClosed:
        start = self.sequence.reserved_at
        return RoomClosed(self.order.room, True, queued=start - self.arrived, computing=self.computed_at - start)


class PrefillJobs:
    """Takes `Prefill` jobs from peers, and has the scheduler compute what is neither cached here nor fetched."""

    def __init__(
        self, scheduler: Scheduler, handoffs: Handoffs, reconciler: AdmissionState, faults: Faults, ages: Iterator[int]
    ) -> None:
        self._scheduler, self._handoffs, self._outgoing = scheduler, handoffs, handoffs.outgoing
        self._reconciler, self._faults, self._ages = reconciler, faults, ages
        self._fetcher = PrefixFetcher(scheduler, handoffs.incoming, handoffs.record.incarnation)
        scheduler.fetch_prefix = self._fetcher.start

    @property
    def jobs(self) -> list[PrefillJob]:
        return [handoff for handoff in self._outgoing.rooms.values() if isinstance(handoff, PrefillJob)]

    @property
    def unstarted(self) -> list[PrefillJob]:
        return [job for job in self.jobs if job.status == TransferStatus.BOOTSTRAPPING]

    @property
    def queued_tokens(self) -> int:
        sequences = (job.sequence for job in self.jobs if job.is_computing)
        return sum(each.prompt_length - max(each.num_computed, each.offered_tokens) for each in sequences)

    @property
    def transfers(self) -> int:
        """How many jobs have only writes left."""
        return sum(not job.is_computing for job in self.jobs)

    def ownership(self) -> OwnershipSnapshot:
        """That of the jobs, and of all hand-offs into this node."""
        incoming, pinned = self._handoffs.incoming, [j.sequence for j in self.jobs if j.status != TransferStatus.FAILED]
        return OwnershipSnapshot(
            live=[sequence for sequence in pinned if not sequence.ended],
            unscheduled=[job.sequence for job in self.unstarted] + incoming.awaiting,
            pinned=pinned + incoming.sequences,
        )

    def handle(self, event: NodeEvent, now: float, is_draining: bool) -> None:
        match event:
            case Received(peer, Prefill() as order):
                self._open(peer, order, now, is_draining)
            case PeerLeft(peer):
                self._fetcher.forget(peer)

    def advance(self, settled: list[IncomingHandoff], now: float) -> None:
        """Starts the jobs that can start. `settled` are the hand-offs into this node that have just ended."""
        for fetch in (handoff for handoff in settled if handoff.direction == Direction.FETCH):
            self._fetcher.settle(fetch, now)
            if fetch.status == TransferStatus.FAILED:  # its sequence keeps the pages, which may be in quarantine
                job = self._job_of(fetch.sequence)
                self._scheduler.unpin(fetch.sequence)
                job.sequence = _new_sequence(job.peer, job.order, fetch.sequence.age)
                self._scheduler.enqueue(job.sequence)
        for job in self.unstarted:
            self._start(job, now)

    def pushes(self) -> list[PushPages]:
        """The pages that the step just planned will fill, by peer. A partial page and the state pages go last."""
        if not self._outgoing.rooms:
            return []
        pool, loading = self._scheduler.pool, self._scheduler.loading
        by_peer: defaultdict[str, list[Push]] = defaultdict(list)
        for sequence in (each for each in self._scheduler.running if each.is_for_peer):
            job, is_last = self._job_of(sequence), sequence.num_scheduled == sequence.prompt_length
            end = pool.pages_for(sequence.num_scheduled) if is_last else sequence.num_scheduled // pool.page_size
            # A failed load takes the sequence's pages away.
            if sequence.allocation and (main := range(job.next_page, end)) and sequence not in loading:
                states = self._outgoing.state_pages(job.order) if is_last else [{} for _ in pool.state_pools]
                by_peer[job.peer].append(Push(job, _pages(sequence.allocation, main, states), main, states))
                job.next_page = end
        return list(map(self._outgoing.push, by_peer.values()))

    def publish(self, sequence: Sequence, now: float) -> None:
        """Sends prompt logprobs and hidden states, which have no fixed size, or fails the job if it has an error.

        A step's pages were pushed while it ran, and its token goes in the metadata slot.
        """
        job, aux_outputs = self._job_of(sequence), sequence.aux_outputs
        job.computed_at = now
        if (failed := next((each for each in (sequence, *sequence.forks) if each.error), None)) and failed.error:
            self._outgoing.fail(job, failed.error, is_permanent=failed.has_permanent_error)
        elif aux_outputs.prompt or aux_outputs.states:
            of_prompt = AuxOutputs(prompt=aux_outputs.prompt, states=aux_outputs.states)
            self._handoffs.outbox.append(Send(job.peer, PromptOutputs(sequence.room, of_prompt)))
            sequence.aux_outputs = AuxOutputs(aux_outputs.output)

    def decline(self, sequence: Sequence, reason: str) -> None:
        """Ends a job so that its router tries another node, at the cost of no attempt."""
        self._outgoing.fail(self._job_of(sequence), f"the prefill node {reason}", declined=True)

    def decline_all(self, reason: str) -> None:
        for job in self.jobs:
            self.decline(job.sequence, reason)

    def give_up(self) -> None:
        """Declines all jobs, as the incarnation ends."""
        self.decline_all("is changing its role")
        self._scheduler.fetch_prefix = None  # or a reference cycle would keep the metadata slots mapped

    def refuse(self, refusal: Refusal) -> None:
        self.decline(refusal.sequence, f"cannot start the job, as {refusal.reason}")

    def avoid_deadlock(self) -> None:
        """Declines the waiting jobs if only the end of this node's own hand-offs can make room for them.

        The nodes that it waits for may be waiting for it in the same way.
        """
        scheduler = self._scheduler
        if scheduler.running or not (jobs := [each for each in scheduler.waiting if each.is_for_peer]):
            return
        is_full = any(sequence.denied_at == scheduler.pool.version for sequence in scheduler.waiting)
        if is_full and not all(sequence.is_for_peer for sequence in self._handoffs.incoming.awaiting):
            for sequence in jobs:
                self.decline(sequence, "has no room while it waits for other prefill nodes")

    def _job_of(self, sequence: Sequence) -> PrefillJob:
        job = self._outgoing.rooms[sequence.client, sequence.room]
        assert isinstance(job, PrefillJob)
        return job

    def _open(self, peer: str, order: Prefill, now: float, is_draining: bool) -> None:
        sequence, reconciler = _new_sequence(peer, order, next(self._ages)), self._reconciler
        job = PrefillJob(
            peer=peer,
            order=order,
            scheduler=self._scheduler,
            sequence=sequence,
            next_page=order.first_page,
            arrived=now,
            last_progress=now,
        )
        if not self._outgoing.open(job):
            return
        if is_draining:
            self.decline(sequence, "is draining")
        elif reason := reconciler.rejection_reason(order.weights in (None, reconciler.kv_digest), despite="paused"):
            self.decline(sequence, reason)
        elif not reconciler.has_adapter_for(order.options):
            self.decline(sequence, "does not have the adapter")
        elif not self._outgoing.backoff.allows(peer):
            self.decline(sequence, "takes no new peer for now, as its writes have timed out")
        elif self._faults.should_fail("fail_job"):
            self._outgoing.fail(job, "injected fault: fail_job")

    def _start(self, job: PrefillJob, now: float) -> None:
        order, sequence, page_size = job.order, job.sequence, self._scheduler.pool.page_size
        if job.peer not in self._outgoing.receivers:
            if now > job.arrived + BOOTSTRAP_TIMEOUT:
                self._outgoing.fail(job, "the prefill node does not know the decode node")
        elif reason := self._invalid_job(order) or self._outgoing.invalid_destination(job, len(order.tokens)):
            self._outgoing.fail(job, reason)
        else:
            if self._handoffs.config.fetches:
                pages = min(order.offered_pages, order.first_page, (matchable_tokens(sequence) - 1) // page_size)
                sequence.offered_tokens = pages * page_size
            job.status = TransferStatus.WAITING_FOR_INPUT
            self._scheduler.enqueue(sequence)

    def _invalid_job(self, order: Prefill) -> str | None:
        limits, options = self._scheduler.limits, order.options
        if (options and options.grammar) or (order.mask is not None and len(order.mask) != limits.mask_bytes):
            return "the job has a grammar, or a mask of the wrong size"
        if not order.pages:
            return "the job names 0 pages where at least one is to be sent"
        return limits.rejection_reason(order.tokens, 1, options)


def _new_sequence(peer: str, order: Prefill, age: int) -> Sequence:
    return Sequence(
        room=order.room,
        client=peer,
        tokens=list(order.tokens),
        sampling=msgspec.structs.replace(order.sampling, max_new_tokens=1),
        age=age,
        priority=order.priority,
        options=order.options,
        siblings=order.siblings,
        request=order.request,
        is_for_peer=True,
        mask=order.mask,
        pins=1,
    )


def _pages(allocation: KvAllocation, main: range, states: list[dict[int, int]]) -> PageSet:
    """A sequence's own pages at these indices of the main pool, and at the keys of `states` in each state pool."""
    pairs = zip(allocation.states, states, strict=True)
    in_states = tuple(np.array([*map(state.page_at, indices)], np.int32) for state, indices in pairs)
    return PageSet(allocation.pages[main.start : main.stop], in_states)
