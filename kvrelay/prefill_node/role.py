"""A prefill node: computes prompts for decode nodes, and pushes the pages as they fill."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    Action,
    Disconnected,
    Event,
    Outcome,
    Pages,
    PeerJoined,
    PeerLeft,
    Push,
    Received,
    Seal,
    Send,
)
from kvrelay.protocol.liveness import SILENCE_SECONDS, Silences
from kvrelay.protocol.messages import Cancel, Prefill, Queues, RoomClosed, RoomFailed
from kvrelay.scheduler.audit import Books
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.status import BOOTSTRAP_TIMEOUT, Status

WRITE_TIMEOUT = 60.0  # seconds for which pages that are computed may wait with no write to their peer ending


@dataclass(slots=True)
class Handoff:
    """It pins its sequence's pages until it has succeeded or failed, and stays until its last task is over."""

    job: Prefill
    sequence: Sequence
    next_page: int  # the first that has not been pushed
    arrived: float
    last_progress: float
    computed_at: float = 0.0
    status: Status = Status.BOOTSTRAPPING
    tasks: int = 0  # under way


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
        self.spent: str | None = None
        self._scheduler, self._checksum, self._faults = scheduler, checksum, faults
        self._peers: dict[str, NodeRecord] = {}
        self._rooms: dict[tuple[str, int], Handoff] = {}  # by decode node and room
        self._never_closed: set[tuple[str, int]] = set()  # rooms with a failed write that may still land
        self._silences = Silences(silence_seconds)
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
        unknown = sum(handoff.status == Status.BOOTSTRAPPING for handoff in self._rooms.values())
        writing = sum(handoff.sequence.ended for handoff in self._rooms.values())
        return Queues(unknown, len(self._scheduler.waiting), len(self._scheduler.running), writing)

    def books(self) -> Books:
        pinned = [handoff.sequence for handoff in self._rooms.values() if handoff.status != Status.FAILED]
        kept = [handoff.sequence for handoff in self._rooms.values() if handoff.status == Status.BOOTSTRAPPING]
        return Books([sequence for sequence in pinned if not sequence.ended], kept, pinned)

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, Received):
            self._silences.heard(event.sender)
        match event:
            case Received(peer, Prefill() as job):
                self._open(peer, job, now)
            case Received(peer, Cancel(room)) if (peer, room) in self._rooms:
                self._fail(self._rooms[peer, room], "it was cancelled")
            case Received(peer, Cancel(room)):
                self._close(peer, RoomClosed(room, complete=False))
            case Outcome(Push(peer, rooms, source)):
                self._book(peer, rooms, event, now)
                if not event.error and peer in self._peers:
                    self._scheduler.counters.kv_bytes_sent += len(source) * self._peers[peer].page_bytes
            case Outcome(Seal(peer, room)):
                self._book(peer, [room], event, now)
                if self._rooms[peer, room].status != Status.FAILED:
                    self._rooms[peer, room].status = Status.SUCCESS
            case PeerJoined(record):
                self._peers[record.incarnation] = record
            case PeerLeft(peer, exited):
                self._peers.pop(peer, None)
                self._fail_all(peer, "the decode node's lease ended")
                if exited:
                    self._never_closed = {key for key in self._never_closed if key[0] != peer}
            case Disconnected(peer):
                self._fail_all(peer, "the connection to the decode node broke")

    def advance(self, now: float) -> None:
        waiting = (peer for (peer, _), handoff in self._rooms.items() if handoff.status != Status.FAILED)
        for peer, is_silent in self._silences.poll(now, waiting).items():
            if is_silent:  # it probes us for as long as it waits, and its rooms keep pages from other peers
                self._fail_all(peer, "the prefill node does not hear from the decode node")
        for (peer, room), handoff in list(self._rooms.items()):
            sequence = handoff.sequence
            if handoff.status == Status.BOOTSTRAPPING:
                self._start(handoff, now)
            elif not handoff.tasks or not sequence.ended:
                handoff.last_progress = now  # it waits for our own device, if for anything
            elif now > handoff.last_progress + WRITE_TIMEOUT:
                self._fail(handoff, f"no write to the decode node ended in {WRITE_TIMEOUT:.0f} s")
            if handoff.tasks:
                continue
            if handoff.status == Status.TRANSFERRING and sequence.finish:
                self._seal(handoff)
            elif handoff.status == Status.FAILED:
                del self._rooms[peer, room]
                self._close(peer, RoomClosed(room, complete=False))
            elif handoff.status == Status.SUCCESS:
                del self._rooms[peer, room]
                self._scheduler.unpin(sequence)
                start = sequence.reserved_at
                self._close(peer, RoomClosed(room, True, start - handoff.arrived, handoff.computed_at - start))

    def pushes(self) -> list[Push]:
        """The pages that the step just planned will fill, for each peer. A partial page waits for the prompt's end."""
        pool = self._scheduler.pool
        parts: defaultdict[str, list[tuple[int, Pages, list[int]]]] = defaultdict(list)
        for sequence in self._scheduler.running:
            handoff = self._rooms[sequence.client, sequence.room]
            job, start, is_last = handoff.job, handoff.next_page, sequence.planned == sequence.prompt_length
            end = pool.pages_for(sequence.planned) if is_last else sequence.planned // pool.page_size
            if sequence.holding and end > start:
                destination = job.pages[start - job.first_page : end - job.first_page]
                parts[sequence.client].append((job.room, sequence.holding.pages[start:end], destination))
                handoff.status, handoff.next_page, handoff.tasks = Status.TRANSFERRING, end, handoff.tasks + 1
        columns = {peer: zip(*each, strict=True) for peer, each in parts.items()}
        return [
            Push(peer, list(rooms), np.concatenate(sources), np.concatenate(destinations, dtype=np.int32))
            for peer, (rooms, sources, destinations) in columns.items()
        ]

    def publish(self, advanced: list[Sequence], now: float) -> None:
        """A step's pages left while it ran, and its token leaves in the slot."""
        for sequence in advanced:
            self._rooms[sequence.client, sequence.room].computed_at = now

    def give_up(self) -> None:
        for handoff in self._rooms.values():
            self._fail(handoff, "the prefill node is changing its role")

    def _open(self, peer: str, job: Prefill, now: float) -> None:
        if (peer, job.room) in self._rooms:
            return  # a repeat: an answer would be taken for the live job's
        sampling = msgspec.structs.replace(job.sampling, max_new_tokens=1)
        sequence = Sequence(job.room, peer, list(job.tokens), sampling, next(self._ages), job.priority, pins=1)
        handoff = self._rooms[peer, job.room] = Handoff(job, sequence, job.first_page, now, now)
        if self.draining:
            self._fail(handoff, "the prefill node is draining", declined=True)
        elif self._faults.strikes("fail_job"):
            self._fail(handoff, "injected fault: fail_job")

    def _start(self, handoff: Handoff, now: float) -> None:
        peer = self._peers.get(handoff.sequence.client)
        if peer is None:
            if now > handoff.last_progress + BOOTSTRAP_TIMEOUT:
                self._fail(handoff, "the prefill node does not know the decode node")
        elif objection := self._scheduler.objection(handoff.job.tokens, 1) or self._bad_destination(handoff.job, peer):
            self._fail(handoff, objection)
        else:
            handoff.status = Status.WAITING_FOR_INPUT
            self._scheduler.enqueue(handoff.sequence)

    def _bad_destination(self, job: Prefill, peer: NodeRecord) -> str | None:
        wanted = self._scheduler.pool.pages_for(len(job.tokens)) - job.first_page
        if not job.pages or len(job.pages) != wanted:
            return f"the job names {len(job.pages)} pages where {wanted} are to be sent"
        if any(max(job.pages) >= rank.kv[0][0].pages or job.slot >= rank.slots[0].pages for rank in peer.ranks):
            return "the job names a page or a slot outside the decode node's pool"
        return None

    def _seal(self, handoff: Handoff) -> None:
        """Only once every page has landed, from every rank."""
        job, sequence, holding = handoff.job, handoff.sequence, handoff.sequence.holding
        assert holding is not None
        summed = holding.pages[job.first_page : handoff.next_page] if job.checksum or self._checksum else None
        metadata = sequence.landed, sequence.cached_tokens, sequence.tokens[-1]
        self.outbox.append(Seal(sequence.client, job.room, *metadata, job.slot, summed))
        handoff.tasks += 1

    def _book(self, peer: str, rooms: list[int], outcome: Outcome, now: float) -> None:
        for room in rooms:
            handoff = self._rooms[peer, room]
            handoff.tasks -= outcome.over
            if outcome.error:
                self._fail(handoff, outcome.error)
            if outcome.may_still_land:
                self._never_closed.add((peer, room))
        for handoff in self._rooms.values():
            if handoff.tasks and handoff.sequence.client == peer:
                handoff.last_progress = now  # waiting behind other rooms' writes is not a stall

    def _close(self, peer: str, closed: RoomClosed) -> None:
        if (peer, closed.room) not in self._never_closed:
            self.outbox.append(Send(peer, closed))

    def _fail_all(self, peer: str, reason: str) -> None:
        for handoff in self._rooms.values():
            if handoff.sequence.client == peer:
                self._fail(handoff, reason)

    def _fail(self, handoff: Handoff, reason: str, declined: bool = False) -> None:
        if handoff.status != Status.FAILED:
            handoff.status = Status.FAILED
            self._scheduler.end(handoff.sequence)
            # A stalled write must not keep pages from other peers. Whatever it reads later lands in quarantine.
            self._scheduler.unpin(handoff.sequence)
            self.outbox.append(Send(handoff.sequence.client, RoomFailed(handoff.job.room, reason, declined)))
