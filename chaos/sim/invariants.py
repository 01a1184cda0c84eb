"""Checks the invariants that concern one node, around each loop iteration and on each message that it sends."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import TYPE_CHECKING

from chaos.sim.violation import Violation
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import NodeEvent, Received, Send
from kvrelay.protocol.messages import Abort, NodeReport, Prefill, Probe, Refused, Submit
from kvrelay.scheduler.fair_share import MAX_OVERFLOW
from kvrelay.scheduler.scheduler import OwnershipSnapshot, audit
from kvrelay.scheduler.sequence import Sequence, precedence

if TYPE_CHECKING:
    from chaos.sim.node import Node


class InvariantChecker:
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
        job, generation, _ = self._promised[room]
        return self._generation(job) == generation

    def sent(self, action: Send) -> None:
        match action.message:
            case Prefill(room) as job:
                self._promised[room] = job, self._generation(job), action.peer
                self._world.jobs_offered += 1
            case Refused(status=429) if self._offered <= self._node.record.capacity:
                raise Violation(5, f"{self._node.name} answered 429 though it was not full")

    @contextmanager
    def iteration(self, events: list[NodeEvent]) -> Iterator[None]:
        node, messages = self._node, [event.message for event in events if isinstance(event, Received)]
        scheduler, was_spent = node.scheduler, node.role.restart_reason
        submits = [message for message in messages if isinstance(message, Submit)]
        self._offered = node.role.sequences + len(submits)
        self._forks |= {sibling.room for submit in submits for sibling in submit.siblings}
        if any(submit.request or submit.siblings for submit in submits):
            self._max_queued = MAX_OVERFLOW * node.record.capacity
        try:
            yield
            ownership = node.role.ownership()
            if not all(isinstance(message, Probe | NodeReport) for message in messages) or scheduler.running:
                audit(scheduler, ownership)
        except LeakError as error:
            raise Violation(2, f"on {node.name}, {error}") from error
        self._check_retractions(scheduler.retracted, scheduler.running)
        if node.spec.role == "decode":
            if any(Abort(sequence.room) in messages for sequence in ownership.live):
                raise Violation(2, f"{node.name} goes on with a sequence that was aborted")
            if sum(not (each.admitted or each.room in self._forks) for each in ownership.live) > self._max_queued:
                raise Violation(5, f"{node.name} has more sequences than its queue holds")
            self._check_quarantine(ownership, was_spent)
            self._check_writers(ownership)

    def _check_retractions(self, retracted: list[Sequence], running: list[Sequence]) -> None:
        """A request may lose its later sequences to others, but its first only to one that came before it."""
        for out in retracted:
            others = [each for each in running + retracted if each is not out]
            is_first = not any(each.request == out.request and precedence(each) <= precedence(out) for each in others)
            if is_first and any(precedence(out) < precedence(kept) for kept in running):
                raise Violation(5, f"{self._node.name} retracted a sequence for one that came after it")

    def _check_quarantine(self, ownership: OwnershipSnapshot, was_spent: str | None) -> None:
        node, now = self._node, self._world.clock.now
        self._quarantined_at = {s: self._quarantined_at.get(s, now) for s in ownership.pinned if s.ended}
        longest = now - min(self._quarantined_at.values(), default=now)
        self.spent_at = now if node.role.restart_reason else self.spent_at
        if node.role.restart_reason and not was_spent and longest < node.spec.quarantine_seconds - 0.5:
            raise Violation(10, f"{node.name} asks for a restart before its pages are stuck")

    def _check_writers(self, ownership: OwnershipSnapshot) -> None:
        node, now = self._node, self._world.clock.now
        if now < self._next_check:
            return
        self._next_check = now + 1
        entrusted = Counter(self.writer_of(sequence.room).name for sequence in ownership.pinned)
        if max(entrusted.values(), default=0) > max(1, node.spec.slots / 2):
            raise Violation(11, f"{node.name} has given most of its slots to one writer")
        waiting = [s for s in ownership.pinned if not s.ended and self._is_unresponsive(self.writer_of(s.room))]
        self._unanswered = Counter({sequence: self._unanswered[sequence] + 1 for sequence in waiting})
        if max(self._unanswered.values(), default=0) > self._world.silence_seconds + 2:
            raise Violation(6, f"{node.name} still waits for a writer that has long been silent")

    def _is_unresponsive(self, writer: "Node") -> bool:
        if self._node.ranks.process.frozen_until > self._world.clock.now:
            return False  # it may be waiting for its own check
        frozen = writer.ranks.process.frozen_until > self._world.clock.now
        return frozen or not writer.alive or self._world.network.is_cut(self._node.host, writer.host)

    def _generation(self, job: Prefill) -> list[int]:
        memory = self._node.memory
        return [memory.slot_generation[job.slot], *memory.page_generation[job.pages].tolist()]
