"""The one step loop, for both roles. It runs on a node's first rank."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from kvrelay.node.agreement import Agreement
from kvrelay.node.orders import Connect, Disconnect
from kvrelay.protocol.events import (
    Action,
    Check,
    Event,
    Outcome,
    PeerJoined,
    PeerLeft,
    Push,
    Received,
    Seal,
    Send,
    Stopping,
)
from kvrelay.protocol.messages import Drain, Probe, Report
from kvrelay.scheduler.audit import Books, audit
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepPlan, StepResult

STEPS_IN_FLIGHT = 2  # one runs, and one waits behind it, so that the device never waits for the host
AUDIT_SECONDS = 1.0
_IDLE_SECONDS = 0.25  # how late a deadline may be noticed
_AGREE_SECONDS = 0.001  # between polls of the other ranks, once our own part of a task is over


class Role(Protocol):
    outbox: list[Action]
    draining: bool
    spent: str | None  # why the node should start afresh

    @property
    def sequences(self) -> int: ...
    @property
    def queued_tokens(self) -> int: ...

    def handle(self, event: Event, now: float) -> None: ...
    def publish(self, advanced: list[Sequence]) -> None: ...
    def advance(self, now: float) -> None: ...
    def pushes(self) -> list[Push]: ...
    def books(self) -> Books: ...


class Step(Protocol):
    def done(self) -> bool: ...
    def result(self) -> StepResult: ...


class Ranks(Protocol):
    agreement: Agreement

    def all_answer(self) -> bool: ...
    def launch(self, plan: StepPlan, pushes: list[Push]) -> Step: ...
    def carry_out(self, order: Seal | Check | Connect | Disconnect) -> None: ...
    def agree(self) -> list[Outcome]: ...


class StepLoop:
    """It never waits for the device, only for news, so a long step delays no message."""

    def __init__(
        self, role: Role, scheduler: Scheduler, ranks: Ranks, send: Callable[[Send], None], drain_seconds: float
    ) -> None:
        self.cause: str | None = None  # of a drain that is to end in a fresh start
        self.pulse = 0  # goes up for as long as the loop, the device and the ranks all move
        self._role, self._scheduler, self._ranks, self._send = role, scheduler, ranks, send
        self._drain_seconds = drain_seconds
        self._in_flight: deque[Step] = deque()
        self._deadline, self._next_audit = float("inf"), 0.0

    def turn(self, events: list[Event], now: float) -> float | None:
        """Returns how long it may wait for news; None once the role has drained, or has had its time for that."""
        role, scheduler, ranks = self._role, self._scheduler, self._ranks
        for event in events:
            self._handle(event, now)
        self._carry_out()
        for outcome in ranks.agree():
            role.handle(outcome, now)
        self.pulse += ranks.all_answer() and (not self._in_flight or self._in_flight[0].done())
        while self._in_flight and self._in_flight[0].done():
            role.publish(scheduler.digest(self._in_flight.popleft().result()))
        role.advance(now)
        self._carry_out()
        plan = scheduler.plan() if len(self._in_flight) < STEPS_IN_FLIGHT else None
        if plan:
            self._in_flight.append(ranks.launch(plan, role.pushes()))
        if now >= self._next_audit:
            self._next_audit = now + AUDIT_SECONDS
            audit(scheduler, role.books())
        if self._has_drained(now):
            return None
        if scheduler.retracted or (plan and len(self._in_flight) < STEPS_IN_FLIGHT):
            return 0
        return _AGREE_SECONDS if ranks.agreement.waits_for_others else _IDLE_SECONDS

    def _handle(self, event: Event, now: float) -> None:
        role, scheduler = self._role, self._scheduler
        match event:
            case Received(asker, Probe() | Drain() as question):
                if isinstance(question, Drain) and (role.spent or not question.if_spent):
                    role.draining, self.cause = True, role.spent if question.if_spent else None
                if self._ranks.all_answer():  # a node with a frozen rank is as good as frozen
                    load = role.sequences, role.queued_tokens, scheduler.pool.counts(), scheduler.counters
                    role.outbox.append(Send(asker, Report(role.draining, *load, bool(role.spent))))
            case Stopping():
                role.draining = True
            case PeerJoined(record) if record.role == "decode":
                self._ranks.carry_out(Connect(record))
            case PeerLeft(peer):
                self._ranks.carry_out(Disconnect(peer))
        role.handle(event, now)

    def _carry_out(self) -> None:
        for action in self._role.outbox:
            if isinstance(action, Send):
                self._send(action)
            else:
                self._ranks.carry_out(action)
        self._role.outbox.clear()

    def _has_drained(self, now: float) -> bool:
        if not self._role.draining:
            return False
        self._deadline = min(self._deadline, now + self._drain_seconds)
        return now >= self._deadline or not (self._role.sequences or self._in_flight)
