"""The receiving side of a hand-off: preallocation, verification, and the wait for the writer to stop.

The pages of a hand-off that has failed or was cancelled stay in quarantine until the writer is known to have stopped.
"""

from dataclasses import dataclass

import msgspec

from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.direction import Direction
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import RoleAction, Send, TransferStatus, VerifyTransfer
from kvrelay.protocol.liveness import SilenceDetector
from kvrelay.protocol.messages import Cancel, Fetch, Prefill, Probe, PromptOutputs, RefusalStatus, RoomClosed
from kvrelay.protocol.pages import PageSet
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence, matchable_tokens, scored_tokens
from kvrelay.scheduler.step import StepResult
from kvrelay.transfer.layout import MetadataSlots

CANCEL_INTERVAL = 1.0  # seconds; a cancel is repeated, in case it or its answer was lost with a connection


@dataclass(slots=True, kw_only=True)
class IncomingHandoff:
    """One room that a peer, the *writer*, writes into."""

    direction: Direction
    sequence: Sequence
    writer: str
    token_count: int  # the sequence's first tokens, whose KV its pages have afterwards
    first_page: int
    pages: PageSet  # that are written
    state_pages: dict[int, int]  # as in `Prefill`
    slot: int
    tests_link: bool
    status: TransferStatus = TransferStatus.TRANSFERRING
    error: str = ""
    refusal: RefusalStatus = RefusalStatus.FAILED  # the status that the router gets, if it has failed
    closed: RoomClosed | None = None  # once the writer has stopped
    checking: bool = False  # the ranks are reading the slot and the pages
    next_cancel: float = 0.0
    quarantined_at: float = float("inf")


class IncomingHandoffs:
    """The KV transfers into a node, each from preallocation until its writer has stopped.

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
        self.rooms: dict[int, IncomingHandoff] = {}
        self.untested: set[str] = set()  # the writers whose test pattern has not yet arrived intact

    def __contains__(self, room: int) -> bool:
        return room in self.rooms

    @property
    def sequences(self) -> list[Sequence]:
        return [handoff.sequence for handoff in self.rooms.values()]

    @property
    def awaiting(self) -> list[Sequence]:
        """The sequences that still want their pages."""
        return [handoff.sequence for handoff in self.rooms.values() if not handoff.sequence.ended]

    def prompt_awaited_from(self, writer: str, room: int) -> Sequence | None:
        handoff = self._open_room(writer, room)
        return handoff.sequence if handoff and handoff.direction == Direction.PROMPT else None

    def expect_link_test(self, writer: NodeRecord) -> None:
        """Asks for a test pattern with this writer's hand-offs until one has passed, if the writer has patterns."""
        if any(store.patterns for store in writer.ranks[0].stores):
            self.untested.add(writer.incarnation)

    def quarantined_before(self, time: float) -> list[KvAllocation]:
        old = (handoff for handoff in self.rooms.values() if handoff.quarantined_at <= time)
        return [handoff.sequence.allocation for handoff in old if handoff.sequence.allocation]

    def may_entrust(self, writer: str, sequence: Sequence) -> bool:
        """Whether a writer may get another room.

        A frozen writer ties up its rooms' pages, so beyond one room it gets at most half the pool.
        """
        pool = self._scheduler.pool
        sequences = [handoff.sequence for handoff in self.rooms.values() if handoff.writer == writer]
        if not self._scheduler.fair_share.may_hand_off(sequence, sequences):
            return False
        held = [len(each.allocation.pages) for each in sequences if each.allocation]
        return not held or pool.share_taken_by([*held, pool.pages_for(self._scheduler.reservation(sequence))]) <= 1 / 2

    def is_stalled(self, writer: str, now: float) -> bool:
        """Whether the writer has left a `Cancel` unanswered."""
        return any(h.writer == writer and now - h.quarantined_at > CANCEL_INTERVAL for h in self.rooms.values())

    def open_prompt(self, sequence: Sequence, writer: str, now: float, offers_prefix: bool) -> bool:
        """Preallocates for all tokens and sends the job, or does nothing if the pool is too full."""
        if not (handoff := self._open(Direction.PROMPT, sequence.room, sequence, writer, len(sequence.tokens), now)):
            return False
        pool, has_offer = self._scheduler.pool, offers_prefix and handoff.first_page
        offered_pages = pool.offer(sequence.chain(pool.page_size), matchable_tokens(sequence)) if has_offer else 0
        job = Prefill(
            room=sequence.room,
            tokens=list(sequence.tokens),
            sampling=sequence.sampling,
            first_page=handoff.first_page,
            pages=handoff.pages.main.tolist(),
            slot=handoff.slot,
            checksum=self._checksum,
            priority=sequence.priority,
            options=sequence.options and msgspec.structs.replace(sequence.options, grammar=None),  # the mask will do
            siblings=sequence.siblings,
            mask=sequence.mask,
            state_pages=handoff.state_pages,
            weights=self._reconciler.kv_digest,
            request=sequence.request,
            tests_link=handoff.tests_link,
            offered_pages=offered_pages,
        )
        self._outbox.append(Send(writer, job))
        return True

    def open_fetch(self, sequence: Sequence, room: int, now: float) -> bool:
        """Preallocates for a job and asks for the prefix that it offers, or does nothing if the pool is too full."""
        if not (handoff := self._open(Direction.FETCH, room, sequence, sequence.client, sequence.offered_tokens, now)):
            return False
        fetch = Fetch(
            room=room,
            job=sequence.room,
            first_page=handoff.first_page,
            pages=handoff.pages.main.tolist(),
            state_pages=handoff.state_pages,
            slot=handoff.slot,
            weights=self._reconciler.kv_digest,
            checksum=self._checksum,
            tests_link=handoff.tests_link,
        )
        self._outbox.append(Send(handoff.writer, fetch))
        return True

    def fail(self, writer: str, room: int, reason: str, refusal: RefusalStatus = RefusalStatus.FAILED) -> None:
        if (handoff := self._open_room(writer, room)) and handoff.status == TransferStatus.TRANSFERRING:
            handoff.status, handoff.error, handoff.refusal = TransferStatus.FAILED, reason, refusal

    def read(self, writer: str, read: PromptOutputs) -> None:
        if sequence := self.prompt_awaited_from(writer, read.room):
            sequence.aux_outputs.extend(read.aux_outputs)

    def close(self, writer: str, closed: RoomClosed) -> None:
        if not (handoff := self._open_room(writer, closed.room)):
            return
        if not closed.complete:
            self.fail(writer, closed.room, handoff.direction.explain("{writer} stopped before the end"))
        handoff.closed = closed
        if handoff.status == TransferStatus.TRANSFERRING and not handoff.sequence.ended:
            handoff.checking = True
            verify = VerifyTransfer(
                room=closed.room,
                token_count=handoff.token_count,
                slot=handoff.slot,
                pages=handoff.pages,
                needs_checksum=self._checksum,
                tests_link=handoff.tests_link,
            )
            self._outbox.append(verify)

    def checked(self, room: int, error: str | None) -> None:
        handoff = self.rooms[room]
        handoff.checking = False
        if handoff.tests_link and not error:
            self.untested.discard(handoff.writer)
        if handoff.direction == Direction.PROMPT:
            error = error or self._implausible(handoff)
        handoff.status, handoff.error = (TransferStatus.FAILED, error) if error else (TransferStatus.SUCCESS, "")

    def lose(self, writer: str, reason: str, exited: bool = False) -> None:
        """Fails all hand-offs from a writer. Their pages stay in quarantine unless it has exited.

        The reason is for `Direction.explain`.
        """
        for room, handoff in self.rooms.items():
            self.fail(writer, room, handoff.direction.explain(reason))
            if exited:
                self.close(writer, RoomClosed(room, complete=False))

    def heard(self, writer: str) -> None:
        self._silences.heard(writer)

    def poll(self, now: float) -> list[IncomingHandoff]:
        """Acts on each room's status, and returns those that have just succeeded or failed.

        The sequence of each then runs, or has ended.
        """
        self._probe(now)
        settled = []
        for room, handoff in list(self.rooms.items()):
            sequence = handoff.sequence
            if not sequence.ended and handoff.status != TransferStatus.TRANSFERRING:
                self._settle(handoff)
                settled.append(handoff)
            if handoff.closed and not handoff.checking:
                del self.rooms[room]
                self._scheduler.unpin(sequence)
            elif sequence.ended and not handoff.closed and now >= handoff.next_cancel:
                assert sequence.allocation is not None
                sequence.allocation.quarantined = True
                handoff.next_cancel, handoff.quarantined_at = now + CANCEL_INTERVAL, min(handoff.quarantined_at, now)
                self._outbox.append(Send(handoff.writer, Cancel(room)))
        return settled

    def _open(
        self, direction: Direction, room: int, sequence: Sequence, writer: str, token_count: int, now: float
    ) -> IncomingHandoff | None:
        if not self._scheduler.reserve(sequence, now, given=token_count):
            return None
        allocation, length = sequence.allocation, self._scheduler.pool.pages_for(token_count)
        assert allocation is not None
        sequence.pins += 1
        self.rooms[room] = handoff = IncomingHandoff(
            direction=direction,
            sequence=sequence,
            writer=writer,
            token_count=token_count,
            first_page=allocation.prefix.depth,
            pages=allocation.awaited(slice(allocation.prefix.depth, length)),
            state_pages={
                pool * length + index: page
                for pool, state in enumerate(allocation.states)
                for index, page in state.awaited.items()
            },
            slot=allocation.slot,
            tests_link=writer in self.untested,
        )
        return handoff

    def _probe(self, now: float) -> None:
        """Probes the awaited writers. A writer's queue has no deadline, so only this tells it from a network cut."""
        awaited = (
            h.writer for h in self.rooms.values() if h.status == TransferStatus.TRANSFERRING and not h.sequence.ended
        )
        for writer, is_silent in self._silences.poll(now, awaited).items():
            self._outbox.append(Send(writer, Probe()))
            if is_silent:
                self.lose(writer, "{writer} does not answer {receiver}")

    def _open_room(self, writer: str, room: int) -> IncomingHandoff | None:
        handoff = self.rooms.get(room)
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
        sequence, scheduler, counters = handoff.sequence, self._scheduler, self._scheduler.counters
        is_fetch = handoff.direction == Direction.FETCH
        if handoff.status == TransferStatus.FAILED:
            if is_fetch:
                counters.failed_fetches += 1
            elif handoff.refusal == RefusalStatus.FAILED:
                counters.failed_handoffs += 1
            scheduler.end(sequence)
        elif is_fetch:
            counters.kv_bytes_fetched += handoff.pages.size_on(self._record)
            scheduler.adopt_prefix(sequence, handoff.token_count)
        else:
            metadata, first_tokens = self._slots.read(handoff.slot, head=0), self._slots.first_tokens(handoff.slot)
            counters.kv_bytes_received += handoff.pages.size_on(self._record)
            sequence.note_cached(metadata.cached_tokens)
            logprobs = dict(enumerate(map(AuxOutputs, first_tokens.rows)))
            scheduler.adopt(sequence, StepResult(first_tokens.tokens, logprobs))
