"""The receiving side of a hand-off: preallocation, verification, and the wait for the writer to stop.

The pages of a hand-off that has failed or was cancelled stay in quarantine until the writer is known to have stopped.
"""

from dataclasses import dataclass

import msgspec

from kvrelay.handoff.config import HandoffConfig
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import RoleAction, Send, TransferStatus, VerifyTransfer
from kvrelay.protocol.liveness import SilenceDetector
from kvrelay.protocol.messages import Cancel, Prefill, Probe, PromptOutputs, RefusalStatus, RoomClosed
from kvrelay.protocol.pages import PageSet
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence, scored_tokens
from kvrelay.scheduler.step import StepResult
from kvrelay.transfer.layout import MetadataSlots

CANCEL_INTERVAL = 1.0  # seconds; a cancel is repeated, in case it or its answer was lost with a connection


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
        config: HandoffConfig,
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
