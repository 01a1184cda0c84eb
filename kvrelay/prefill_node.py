"""The prefill role: takes jobs from decode nodes, computes their prompts, and transfers the KV as it is computed.

Like the decode role it is pure: events and the time go in, and actions come out.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

import msgspec
import numpy as np

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    BOOTSTRAP_TIMEOUT,
    Disconnected,
    FirstTokens,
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
from kvrelay.protocol.messages import Cancel, Prefill, PromptOutputs, RoomClosed, RoomFailed
from kvrelay.protocol.pages import PageSet
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.protocol.stats import QueueLengths
from kvrelay.scheduler.scheduler import OwnershipSnapshot, Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence

WRITE_TIMEOUT = 60.0  # seconds for which pages that are computed may wait with no write to their peer ending


@dataclass(slots=True)
class OutgoingHandoff:
    """One room that this node writes into.

    It pins its sequence until it succeeds or fails, and stays until no task runs.
    """

    job: Prefill
    sequence: Sequence
    next_page: int  # the first that has not been pushed
    arrived: float
    last_progress: float
    computed_at: float = 0.0
    status: TransferStatus = TransferStatus.BOOTSTRAPPING
    tasks: int = 0  # under way
    # The pages of each push. The sequence itself moves on to any cached pages that have the same tokens.
    sent: list[PageSet] = field(default_factory=list)


class OutgoingHandoffs:
    """The KV transfers of a prefill node, each from its job's arrival until its last write is over."""

    def __init__(self, scheduler: Scheduler, checksum: bool, outbox: list[RoleAction]) -> None:
        self.rooms: dict[tuple[str, int], OutgoingHandoff] = {}  # by decode node and room
        self._scheduler, self._checksum, self._outbox = scheduler, checksum, outbox
        self._never_closed: set[tuple[str, int]] = set()  # rooms with a failed write that may still land

    def pushes(self) -> list[PushPages]:
        """The pages that the step just planned will fill, by peer. A partial page and the state pages go last."""
        pool, loading = self._scheduler.pool, self._scheduler.loading
        parts: defaultdict[str, list[tuple[int, PageSet, PageSet]]] = defaultdict(list)
        for sequence in self._scheduler.running:
            handoff = self.rooms[sequence.client, sequence.room]
            job, start, is_last = handoff.job, handoff.next_page, sequence.num_scheduled == sequence.prompt_length
            end = pool.pages_for(sequence.num_scheduled) if is_last else sequence.num_scheduled // pool.page_size
            if sequence.allocation and end > start and sequence not in loading:  # a failed load takes its pages away
                states = [job.state_pages_of(number) if is_last else {} for number in range(len(pool.state_pools))]
                source = _pages(sequence.allocation, slice(start, end), states)
                destination = PageSet(
                    main=np.array(job.pages[start - job.first_page : end - job.first_page], np.int32),
                    states=tuple(np.array([*pages.values()], np.int32) for pages in states),
                )
                handoff.sent.append(source)
                parts[sequence.client].append((job.room, source, destination))
                handoff.status, handoff.next_page, handoff.tasks = TransferStatus.TRANSFERRING, end, handoff.tasks + 1
        columns = {peer: zip(*each, strict=True) for peer, each in parts.items()}
        return [
            PushPages(peer, list(rooms), PageSet.joined(sources), PageSet.joined(destinations))
            for peer, (rooms, sources, destinations) in columns.items()
        ]

    def finish_task(self, task: PushPages | WriteMetadata, outcome: TaskOutcome, now: float) -> None:
        for room in task.rooms if isinstance(task, PushPages) else [task.room]:
            handoff = self.rooms[task.peer, room]
            handoff.tasks -= outcome.over
            if outcome.error:
                self.fail(handoff, outcome.error)
            if outcome.may_still_land:
                self._never_closed.add((task.peer, room))
            if isinstance(task, WriteMetadata) and handoff.status != TransferStatus.FAILED:
                handoff.status = TransferStatus.SUCCESS
        for handoff in self.rooms.values():
            if handoff.tasks and handoff.sequence.client == task.peer:
                handoff.last_progress = now  # waiting behind other rooms' writes is not a stall

    def poll(self, now: float) -> None:
        """Times out stalled writes, writes the metadata of finished prompts, and closes the rooms that are done."""
        for (peer, room), handoff in list(self.rooms.items()):
            sequence = handoff.sequence
            if not handoff.tasks or not sequence.ended:
                handoff.last_progress = now  # it waits for our own device, if for anything
            elif now > handoff.last_progress + WRITE_TIMEOUT:
                self.fail(handoff, f"no write to the decode node ended in {WRITE_TIMEOUT:.0f} s")
            if handoff.tasks:
                continue
            if handoff.status == TransferStatus.TRANSFERRING and sequence.finish:
                self._write_metadata(handoff)
            elif handoff.status == TransferStatus.FAILED:
                del self.rooms[peer, room]
                self._close(peer, RoomClosed(room, complete=False))
            elif handoff.status == TransferStatus.SUCCESS:
                del self.rooms[peer, room]
                self._scheduler.unpin(sequence)
                start = sequence.reserved_at
                queued, computing = start - handoff.arrived, handoff.computed_at - start
                self._close(peer, RoomClosed(room, complete=True, queued=queued, computing=computing))

    def cancel(self, peer: str, room: int) -> None:
        if handoff := self.rooms.get((peer, room)):
            self.fail(handoff, "it was cancelled")
        else:
            self._close(peer, RoomClosed(room, complete=False))

    def fail(self, handoff: OutgoingHandoff, reason: str, declined: bool = False, is_permanent: bool = False) -> None:
        if handoff.status != TransferStatus.FAILED:
            handoff.status = TransferStatus.FAILED
            self._scheduler.end(handoff.sequence)
            # A stalled write must not keep pages from other peers. Whatever it reads later lands in quarantine.
            self._scheduler.unpin(handoff.sequence)
            failed = RoomFailed(handoff.job.room, reason, declined=declined, is_permanent=is_permanent)
            self._outbox.append(Send(handoff.sequence.client, failed))

    def lose(self, peer: str, reason: str, exited: bool = False) -> None:
        """Fails all hand-offs to a decode node."""
        for handoff in self.rooms.values():
            if handoff.sequence.client == peer:
                self.fail(handoff, reason)
        if exited:
            self._never_closed = {key for key in self._never_closed if key[0] != peer}

    def _write_metadata(self, handoff: OutgoingHandoff) -> None:
        """Fills the decode node's metadata slot. Call it only once every page has landed, from every rank."""
        job, sequence = handoff.job, handoff.sequence
        choices = [sequence, *sequence.forks]
        rows = [choice.aux_outputs.output for choice in choices if choice.aux_outputs.output]
        task = WriteMetadata(
            peer=sequence.client,
            room=job.room,
            token_count=sequence.num_computed,
            cached_tokens=sequence.cached_tokens,
            first_tokens=FirstTokens([choice.tokens[-1] for choice in choices], rows),
            slot=job.slot,
            checksum_pages=PageSet.joined(handoff.sent) if job.checksum or self._checksum else None,
            tests_link=job.tests_link,
        )
        self._outbox.append(task)
        handoff.tasks += 1

    def _close(self, peer: str, closed: RoomClosed) -> None:
        if (peer, closed.room) not in self._never_closed:
            self._outbox.append(Send(peer, closed))


def _pages(allocation: KvAllocation, main: slice, states: list[dict[int, int]]) -> PageSet:
    """A sequence's own pages for a slice of the main pool, and for the keys of `states` in each state pool."""
    pairs = zip(allocation.states, states, strict=True)
    in_states = tuple(np.array([*map(state.page_at, indices)], np.int32) for state, indices in pairs)
    return PageSet(allocation.pages[main], in_states)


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
