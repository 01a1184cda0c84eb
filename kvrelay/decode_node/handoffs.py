"""The rooms into which prefill nodes write, from preallocation until the writer has stopped."""

from dataclasses import dataclass

import msgspec
import numpy as np

from kvrelay.decode_node.policy import Policy
from kvrelay.kvcache.holding import Holding
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Action, Check, PageSet, Send
from kvrelay.protocol.extras import Details
from kvrelay.protocol.liveness import Silences
from kvrelay.protocol.messages import Cancel, Prefill, Probe, Read, RoomClosed
from kvrelay.scheduler.readings import scored_tokens
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.transfer.slot import SlotTable
from kvrelay.transfer.status import Status

CANCEL_INTERVAL = 1.0  # seconds; a cancel is repeated, in case it or its answer was lost with a connection


@dataclass(slots=True)
class Handoff:
    """One room that a prefill node, the *writer*, writes into."""

    sequence: Sequence
    writer: str
    slot: int
    pages: PageSet  # that are written
    tests_link: bool = False
    status: Status = Status.TRANSFERRING
    error: str = ""
    refusal: int = 502  # the status that the router gets, if it has failed
    closed: RoomClosed | None = None  # once the writer has stopped
    checking: bool = False  # the ranks are reading the slot and the pages
    next_cancel: float = 0.0
    quarantined_at: float = float("inf")


class Handoffs:
    """The KV transfers into a decode node, each from preallocation until its writer has stopped.

    A hand-off pins its sequence's pages until the writer has said, or shown by exiting, that it has stopped.
    """

    def __init__(
        self, scheduler: Scheduler, slots: SlotTable, record: NodeRecord, policy: Policy, outbox: list[Action]
    ) -> None:
        self._scheduler = scheduler
        self._slots = slots
        self._record = record
        self._checksum, self._silences = policy.checksum, Silences(policy.silence_seconds)
        self._outbox = outbox
        self._rooms: dict[int, Handoff] = {}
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

    def quarantined_before(self, time: float) -> list[Holding]:
        old = (handoff for handoff in self._rooms.values() if handoff.quarantined_at <= time)
        return [handoff.sequence.holding for handoff in old if handoff.sequence.holding]

    def may_entrust(self, writer: str, sequence: Sequence) -> bool:
        """Whether a writer may get another room.

        A frozen one ties up its pages, so beyond one it gets half the pool.
        """
        pool = self._scheduler.pool
        holdings = [h.sequence.holding for h in self._rooms.values() if h.writer == writer and h.sequence.holding]
        sizes = [*(len(holding.pages) for holding in holdings), pool.pages_for(self._scheduler.reservation(sequence))]
        return not holdings or pool.share_taken_by(sizes) <= 1 / 2

    def is_stalled(self, writer: str, now: float) -> bool:
        """Whether the writer has left a `Cancel` unanswered."""
        return any(h.writer == writer and now - h.quarantined_at > CANCEL_INTERVAL for h in self._rooms.values())

    def open(self, sequence: Sequence, writer: str, now: float) -> bool:
        """Preallocates and sends the job, or does nothing if the pool is too full."""
        if not self._scheduler.reserve(sequence, now, given=len(sequence.tokens)):
            return False
        assert sequence.holding is not None
        first_page, slot = sequence.holding.prefix.depth, sequence.holding.slot
        pages = sequence.holding.pages[first_page : self._scheduler.pool.pages_for(len(sequence.tokens))]
        sequence.pins += 1
        tail = {n: int(own.table[n]) for n in own.awaited} if (own := sequence.holding.tail) else {}
        tests_link = writer in self.untested
        self._rooms[sequence.room] = Handoff(
            sequence, writer, slot, PageSet(pages, np.array([*tail.values()], np.int32)), tests_link
        )
        # the prefill node needs only the first mask
        extras = sequence.extras and msgspec.structs.replace(sequence.extras, grammar=None)
        work = sequence.room, list(sequence.tokens), sequence.sampling, first_page, pages.tolist(), slot
        terms = self._checksum, sequence.priority, extras, sequence.siblings, sequence.mask, tail
        job = Prefill(*work, *terms, self._scheduler.duty.digest, sequence.request, tests_link=tests_link)
        self._outbox.append(Send(writer, job))
        return True

    def fail(self, writer: str, room: int, reason: str, refusal: int = 502) -> None:
        if (handoff := self._open_room(writer, room)) and handoff.status == Status.TRANSFERRING:
            handoff.status, handoff.error, handoff.refusal = Status.FAILED, reason, refusal

    def read(self, writer: str, read: Read) -> None:
        if handoff := self._open_room(writer, read.room):
            handoff.sequence.details.extend(read.details)

    def close(self, writer: str, closed: RoomClosed) -> None:
        room = closed.room
        if not closed.complete:
            self.fail(writer, room, "the prefill node stopped before the end")
        if handoff := self._open_room(writer, room):
            handoff.closed = closed
            if handoff.status == Status.TRANSFERRING and not handoff.sequence.ended:
                handoff.checking, tokens = True, len(handoff.sequence.tokens)
                self._outbox.append(
                    Check(room, tokens, handoff.slot, handoff.pages, self._checksum, handoff.tests_link)
                )

    def checked(self, room: int, error: str | None) -> None:
        handoff = self._rooms[room]
        handoff.checking = False
        if handoff.tests_link and not error:
            self.untested.discard(handoff.writer)
        error = error or self._implausible(handoff)
        handoff.status, handoff.error = (Status.FAILED, error) if error else (Status.SUCCESS, "")

    def lose(self, writer: str, reason: str, exited: bool) -> None:
        """Fails all hand-offs from a writer. Their pages stay in quarantine unless it has exited."""
        for room in self._rooms:
            self.fail(writer, room, reason)
            if exited:
                self.close(writer, RoomClosed(room, complete=False))

    def heard(self, writer: str) -> None:
        self._silences.heard(writer)

    def poll(self, now: float) -> list[Handoff]:
        """Acts on each room's status, and returns those that have just succeeded or failed."""
        self._probe(now)
        settled = []
        for room, handoff in list(self._rooms.items()):
            sequence = handoff.sequence
            if not sequence.ended and handoff.status != Status.TRANSFERRING:
                self._settle(handoff)
                settled.append(handoff)
            if handoff.closed and not handoff.checking:
                del self._rooms[room]
                self._scheduler.unpin(sequence)
            elif sequence.ended and not handoff.closed and now >= handoff.next_cancel:
                assert sequence.holding is not None
                sequence.holding.quarantined = True
                handoff.next_cancel, handoff.quarantined_at = now + CANCEL_INTERVAL, min(handoff.quarantined_at, now)
                self._outbox.append(Send(handoff.writer, Cancel(room)))
        return settled

    def _probe(self, now: float) -> None:
        """Probes the awaited writers. A writer's queue has no deadline, so only this tells it from a network cut."""
        awaited = (h.writer for h in self._rooms.values() if h.status == Status.TRANSFERRING and not h.sequence.ended)
        for writer, is_silent in self._silences.poll(now, awaited).items():
            self._outbox.append(Send(writer, Probe()))
            if is_silent:
                self.lose(writer, "the prefill node does not answer the decode node", exited=False)

    def _open_room(self, writer: str, room: int) -> Handoff | None:
        handoff = self._rooms.get(room)
        return handoff if handoff and handoff.writer == writer and not handoff.closed else None

    def _implausible(self, handoff: Handoff) -> str | None:
        """Why the metadata that has arrived cannot be right, or None."""
        sequence, slot, firsts = handoff.sequence, self._slots.read(handoff.slot, 0), self._slots.firsts(handoff.slot)
        choices, wanted = 1 + len(sequence.siblings), sequence.extras and sequence.extras.wanted
        row_bytes = wanted.row.itemsize if wanted else 0
        if (
            len(firsts.tokens) != choices
            or not all(0 <= token < self._scheduler.limits.vocab_size for token in firsts.tokens)
            or [*map(len, firsts.rows)] != [row_bytes] * (choices if wanted and wanted.logprobs else 0)
            or not 0 <= slot.cached_tokens < slot.token_count
        ):
            return f"the metadata slot holds {slot} and the tokens {firsts.tokens}"
        if len(sequence.details.prompt) != scored_tokens(sequence) * row_bytes:
            return "the prompt's logprobs are not all there"
        return None

    def _settle(self, handoff: Handoff) -> None:
        if handoff.status == Status.FAILED:
            self._scheduler.counters.failed_handoffs += handoff.refusal == 502
            self._scheduler.end(handoff.sequence)
            return
        metadata, firsts = self._slots.read(handoff.slot, head=0), self._slots.firsts(handoff.slot)
        self._scheduler.counters.kv_bytes_received += handoff.pages.size_on(self._record)
        handoff.sequence.note_cached(metadata.cached_tokens)
        self._scheduler.adopt(handoff.sequence, StepResult(firsts.tokens, dict(enumerate(map(Details, firsts.rows)))))
