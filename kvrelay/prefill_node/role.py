"""A prefill node: computes prompts for decode nodes, and pushes the pages as they fill."""

from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Action, Disconnected, Event, PeerJoined, PeerLeft, Received, Send, Write, Written
from kvrelay.protocol.messages import Cancel, Prefill, RoomClosed, RoomFailed
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.slot import Metadata, SlotTable
from kvrelay.transfer.status import BOOTSTRAP_TIMEOUT, Status

WRITE_TIMEOUT = 60.0  # seconds in which a peer that we write to must take some write


@dataclass(slots=True)
class Handoff:
    """It pins its sequence's pages until its last write is over."""

    job: Prefill
    sequence: Sequence
    opened: float
    next_page: int  # the first that has not been pushed
    status: Status = Status.BOOTSTRAPPING
    writes: int = 0  # under way
    writing_since: float = 0.0


class PrefillRole:
    def __init__(self, scheduler: Scheduler, slots: SlotTable) -> None:
        self.outbox: list[Action] = []
        self.draining = False
        self._scheduler = scheduler
        self._slots = slots
        self._peers: dict[str, NodeRecord] = {}
        self._last_written: dict[str, float] = {}  # by peer
        self._rooms: dict[tuple[str, int], Handoff] = {}  # by decode node and room
        self._ages = count()

    @property
    def sequences(self) -> int:
        return len(self._rooms)

    @property
    def queued_tokens(self) -> int:
        return sum(len(handoff.job.tokens) - handoff.sequence.landed for handoff in self._rooms.values())

    @property
    def idle(self) -> bool:
        return not self._rooms

    def handle(self, event: Event, now: float) -> None:
        match event:
            case Received(peer, Prefill() as job):
                self._open(peer, job, now)
            case Received(peer, Cancel(room)) if (peer, room) in self._rooms:
                self._fail(self._rooms[peer, room], "it was cancelled")
            case Received(peer, Cancel(room)):
                self.outbox.append(Send(peer, RoomClosed(room, complete=False)))
            case Written():
                self._written(event, now)
            case PeerJoined(record):
                self._peers[record.incarnation] = record
            case PeerLeft(peer):
                self._peers.pop(peer, None)
                self._last_written.pop(peer, None)
                self._fail_all(peer, "the decode node's lease ended")
            case Disconnected(peer):
                self._fail_all(peer, "the connection to the decode node broke")

    def advance(self, now: float) -> None:
        for (peer, room), handoff in list(self._rooms.items()):
            if handoff.status == Status.BOOTSTRAPPING:
                self._start(handoff, now)
            if not handoff.writes:
                handoff.writing_since = now
            elif now > max(handoff.writing_since, self._last_written.get(peer, 0.0)) + WRITE_TIMEOUT:
                self._fail(handoff, f"no write to the decode node ended in {WRITE_TIMEOUT:.0f} s")
            if handoff.status in (Status.FAILED, Status.SUCCESS) and not handoff.writes:
                del self._rooms[peer, room]
                self._scheduler.unpin(handoff.sequence)
                self.outbox.append(Send(peer, RoomClosed(room, complete=handoff.status == Status.SUCCESS)))

    def publish(self, advanced: list[Sequence]) -> None:
        """Pushes the pages that a step has filled. A partial page is held back until the prompt's end."""
        pool = self._scheduler.pool
        for sequence in advanced:
            handoff, holding = self._rooms[sequence.client, sequence.room], sequence.holding
            assert holding is not None
            job, start = handoff.job, handoff.next_page
            end, slots = sequence.landed // pool.page_size, None
            if sequence.finish:
                metadata = Metadata(job.room, sequence.landed, sequence.cached_tokens, sequence.tokens[-1])
                self._slots.write(holding.slot, metadata)
                end, slots = pool.pages_for(sequence.landed), (holding.slot, job.slot)
            if end > start:
                destination = np.array(job.pages[start - job.first_page : end - job.first_page], np.int32)
                self.outbox.append(Write(sequence.client, job.room, holding.pages[start:end], destination, slots))
                handoff.status, handoff.next_page, handoff.writes = Status.TRANSFERRING, end, handoff.writes + 1

    def _open(self, peer: str, job: Prefill, now: float) -> None:
        if (peer, job.room) in self._rooms:
            return  # a repeat: an answer would be taken for the live job's
        sampling = msgspec.structs.replace(job.sampling, max_new_tokens=1)
        sequence = Sequence(job.room, peer, list(job.tokens), sampling, next(self._ages), pins=1)
        handoff = self._rooms[peer, job.room] = Handoff(job, sequence, now, job.first_page)
        if self.draining:
            self._fail(handoff, "the prefill node is draining")

    def _start(self, handoff: Handoff, now: float) -> None:
        peer = self._peers.get(handoff.sequence.client)
        if peer is None:
            if now > handoff.opened + BOOTSTRAP_TIMEOUT:
                self._fail(handoff, "the prefill node does not know the decode node")
        elif objection := self._scheduler.objection(handoff.job.tokens, 1) or self._bad_destination(handoff.job, peer):
            self._fail(handoff, objection)
        else:
            handoff.status = Status.WAITING_FOR_INPUT
            self._scheduler.waiting.append(handoff.sequence)

    def _bad_destination(self, job: Prefill, peer: NodeRecord) -> str | None:
        wanted = self._scheduler.pool.pages_for(len(job.tokens)) - job.first_page
        if not job.pages or len(job.pages) != wanted:
            return f"the job names {len(job.pages)} pages where {wanted} are to be sent"
        if any(max(job.pages) >= rank.kv[0].pages or job.slot >= rank.slots.pages for rank in peer.ranks):
            return "the job names a page or a slot outside the decode node's pool"
        return None

    def _written(self, written: Written, now: float) -> None:
        handoff = self._rooms[written.peer, written.room]
        handoff.writes -= 1
        self._scheduler.counters.kv_bytes_sent += written.kv_bytes
        if written.peer in self._peers:
            self._last_written[written.peer] = now
        if written.error:
            self._fail(handoff, written.error)
        elif handoff.status == Status.TRANSFERRING and handoff.sequence.finish and not handoff.writes:
            handoff.status = Status.SUCCESS

    def _fail_all(self, peer: str, reason: str) -> None:
        for handoff in self._rooms.values():
            if handoff.sequence.client == peer:
                self._fail(handoff, reason)

    def _fail(self, handoff: Handoff, reason: str) -> None:
        if handoff.status != Status.FAILED:
            handoff.status = Status.FAILED
            self._scheduler.end(handoff.sequence)
            self.outbox.append(Send(handoff.sequence.client, RoomFailed(handoff.job.room, reason)))
