"""Checks the invariants that concern one node, around each loop iteration and on each message that it sends."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import TYPE_CHECKING

from chaos.sim.violation import Violation
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import Event, Received, Send
from kvrelay.protocol.messages import Abort, Prefill, Probe, Refused, Report, Submit
from kvrelay.scheduler.audit import Books, audit
from kvrelay.scheduler.fair_share import MAX_OVERFLOW
from kvrelay.scheduler.sequence import Sequence, precedence

if TYPE_CHECKING:
    from chaos.sim.node import Node


class Watch:
    def __init__(self, node: "Node") -> None:
        self._node, self._world = node, node.world
        self._promised: dict[int, tuple[Prefill, list[int], str]] = {}  # by room: job, page generations, writer
        self._unanswered = Counter[Sequence]()  # seconds
        self._quarantined_at: dict[Sequence, float] = {}
        self._next_check, self._offered, self._forks = 0.0, 0, set[int]()
        self.spent_at = -inf  # when the node last asked for a restart
        self._max_queued = node.record.capacity  # until some request has several sequences

    def writer_of(self, room: int) -> "Node":
        return self._world.incarnations[self._promised[room][2]]

    def still_holds(self, room: int) -> bool:
        job, tenancy, _ = self._promised[room]
        return self._tenancy(job) == tenancy

    def sent(self, action: Send) -> None:
        match action.message:
            case Prefill(room) as job:
                self._promised[room] = job, self._tenancy(job), action.peer
                self._world.jobs_offered += 1
            case Refused(status=429) if self._offered <= self._node.record.capacity:
                raise Violation(5, f"{self._node.name} answered 429 though it was not full")

    @contextmanager
    def turn(self, events: list[Event]) -> Iterator[None]:
        node, messages = self._node, [event.message for event in events if isinstance(event, Received)]
        scheduler, was_spent = node.scheduler, node.role.spent
        submits = [message for message in messages if isinstance(message, Submit)]
        self._offered = node.role.sequences + len(submits)
        self._forks |= {sibling.room for submit in submits for sibling in submit.siblings}
        if any(submit.request or submit.siblings for submit in submits):
            self._max_queued = MAX_OVERFLOW * node.record.capacity
        try:
            yield
            books = node.role.books()
            if not all(isinstance(message, Probe | Report) for message in messages) or scheduler.running:
                audit(scheduler, books)
        except LeakError as error:
            raise Violation(2, f"on {node.name}, {error}") from error
        self._check_retractions(scheduler.retracted, scheduler.running)
        if node.spec.role == "decode":
            if any(Abort(sequence.room) in messages for sequence in books.live):
                raise Violation(2, f"{node.name} goes on with a sequence that was aborted")
            if sum(not (each.admitted or each.room in self._forks) for each in books.live) > self._max_queued:
                raise Violation(5, f"{node.name} has more sequences than its queue holds")
            self._check_quarantine(books, was_spent)
            self._check_writers(books)

    def _check_retractions(self, retracted: list[Sequence], running: list[Sequence]) -> None:
        """A request may lose its later sequences to others, but its first only to one that came before it."""
        for out in retracted:
            others = [each for each in running + retracted if each is not out]
            is_first = not any(each.request == out.request and precedence(each) <= precedence(out) for each in others)
            if is_first and any(precedence(out) < precedence(kept) for kept in running):
                raise Violation(5, f"{self._node.name} retracted a sequence for one that came after it")

    def _check_quarantine(self, books: Books, was_spent: str | None) -> None:
        node, now = self._node, self._world.clock.now
        self._quarantined_at = {s: self._quarantined_at.get(s, now) for s in books.pinned if s.ended}
        longest = now - min(self._quarantined_at.values(), default=now)
        self.spent_at = now if node.role.spent else self.spent_at
        if node.role.spent and not was_spent and longest < node.spec.quarantine_seconds - 0.5:
            raise Violation(10, f"{node.name} asks for a restart before its pages are stuck")

    def _check_writers(self, books: Books) -> None:
        node, now = self._node, self._world.clock.now
        if now < self._next_check:
            return
        self._next_check = now + 1
        entrusted = Counter(self.writer_of(sequence.room).name for sequence in books.pinned)
        if max(entrusted.values(), default=0) > max(1, node.spec.slots / 2):
            raise Violation(11, f"{node.name} has given most of its slots to one writer")
        waiting = [s for s in books.pinned if not s.ended and self._is_mute(self.writer_of(s.room))]
        self._unanswered = Counter({sequence: self._unanswered[sequence] + 1 for sequence in waiting})
        if max(self._unanswered.values(), default=0) > self._world.silence_seconds + 2:
            raise Violation(6, f"{node.name} still waits for a writer that has long been silent")

    def _is_mute(self, writer: "Node") -> bool:
        if self._node.ranks.process.frozen_until > self._world.clock.now:
            return False  # it may be waiting for its own check
        frozen = writer.ranks.process.frozen_until > self._world.clock.now
        return frozen or not writer.alive or self._world.network.is_cut(self._node.host, writer.host)

    def _tenancy(self, job: Prefill) -> list[int]:
        memory = self._node.memory
        return [memory.slot_tenancy[job.slot], *memory.page_tenancy[job.pages].tolist()]
