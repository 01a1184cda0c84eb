"""The one step loop, for both roles. It runs on a node's first rank."""

from collections import deque
from typing import NamedTuple

from kvrelay.node.contracts import Outlets, Ranks, Role, Step
from kvrelay.node.ranks.orders import Connect, Disconnect
from kvrelay.node.reviews import REVIEW_SECONDS, Reviews
from kvrelay.node.steward import Steward
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.events import (
    Copy,
    Event,
    FindMask,
    Outcome,
    PeerJoined,
    PeerLeft,
    Perform,
    Received,
    Send,
    Stopping,
)
from kvrelay.protocol.messages import ChangeRole, Drain, Flush, Question, Report
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.step import StepPlan

STEPS_IN_FLIGHT = 2  # one runs and one is queued behind it, so that the device never waits for the host
_IDLE_SECONDS = 0.25  # how late a deadline may be noticed
AGREE_SECONDS = 0.001  # between polls of the other ranks, once this rank has finished a task


class _InFlightStep(NamedTuple):
    step: Step
    plan: StepPlan  # empty for inter-step ops
    time: float


class StepLoop:
    """The engine loop of both roles: receive, process finished steps, advance hand-offs, schedule, launch.

    It runs on rank 0. It never blocks on the device, so a long step delays no message.
    """

    def __init__(
        self,
        role: Role,
        scheduler: Scheduler,
        ranks: Ranks,
        outputs: Outlets,
        drain_seconds: float,
        review_seconds: float = REVIEW_SECONDS,
    ) -> None:
        self.cause: str | None = None  # set if the drain is to end in a restart of the process
        self.pulse = 0  # for the watchdog: increases while the loop, the device and the ranks all make progress
        self._role, self._scheduler, self._ranks, self._outputs = role, scheduler, ranks, outputs
        self._drain_seconds = drain_seconds
        self._in_flight: deque[_InFlightStep] = deque()
        self._last_step_at, self._step_seconds = 0.0, 0.0
        self._drain_deadline = float("inf")
        self.next_role: RoleName | None = None  # the role to take once this one has drained
        self._steward = Steward(role, scheduler, ranks)
        self._reporter = Reviews(role, scheduler, self._steward, review_seconds)

    @property
    def report(self) -> Report:
        """The latest load report. Any thread may read it."""
        return self._reporter.latest

    @property
    def is_empty(self) -> bool:
        """Whether nothing can read or write the KV pool any more."""
        return not (self._role.sequences or self._role.books().pinned or self._in_flight or self._ranks.agreement)

    def turn(self, events: list[Event], now: float) -> float | None:
        """Runs one iteration. Returns how long the caller may wait for events, or None if the incarnation is over."""
        role, ranks = self._role, self._ranks
        for event in events:
            self._handle(event, now)
        self._flush_outbox()
        for outcome in ranks.agree():
            self._handle_outcome(outcome, now)
        self.pulse += ranks.all_answer() and (not self._in_flight or self._in_flight[0].step.done())
        while self._in_flight and self._in_flight[0].step.done():
            self._process_oldest_step(now)
        role.advance(now)
        self._steward.advance(now)
        self._reporter.hold_if_due(now)
        self._flush_outbox()
        wait = self._launch(now)
        self._advance_caches(now)
        if self._has_drained(now) or (self._steward.ends_the_incarnation and not role.draining):
            return None
        return min(wait, AGREE_SECONDS) if ranks.agreement.waits_for_others else wait

    def _launch(self, now: float) -> float:
        """Schedules and launches the next step, if it can. Returns how long the loop may sleep."""
        scheduler, in_flight = self._scheduler, self._in_flight
        is_frozen = self._role.is_frozen  # a paused node still makes a fork's copies, which pin pages until then
        if len(in_flight) >= STEPS_IN_FLIGHT or (is_frozen and not scheduler.todo.copying):
            return _IDLE_SECONDS
        # While a step runs, the next loses nothing by waiting for grammar masks, for up to half of a step's time.
        if in_flight and (wait := scheduler.todo.last_mask_asked_at() + self._step_seconds / 2 - now) > 0:
            return min(wait, _IDLE_SECONDS)
        if chores := scheduler.chores():
            in_flight.append(_InFlightStep(self._ranks.do(chores), [], now))
        if plan := [] if is_frozen else scheduler.plan(now):
            in_flight.append(_InFlightStep(self._ranks.launch(plan, self._role.pushes()), plan, now))
        return 0 if scheduler.retracted or (plan and len(in_flight) < STEPS_IN_FLIGHT) else _IDLE_SECONDS

    def _advance_caches(self, now: float) -> None:
        pool, tiers = self._scheduler.pool, self._scheduler.tiers
        if tiers:
            tiers.advance(self._scheduler.waiting, now)
            while tiers.copies.outbox:
                self._ranks.carry_out(tiers.copies.outbox.pop(0))
        if changes := pool.changes:
            pool.changes = []
            self._outputs.publish(changes)

    def _process_oldest_step(self, now: float) -> None:
        step, plan, launched = self._in_flight.popleft()
        self._role.publish(self._scheduler.digest(step.result()), now)
        if plan:
            self._step_seconds, self._last_step_at = now - max(launched, self._last_step_at), now
            self._scheduler.pace.note_step(sum(len(span.tokens) for span in plan), len(plan), self._step_seconds)

    def _handle_outcome(self, outcome: Outcome, now: float) -> None:
        if isinstance(task := outcome.task, Copy):
            self._scheduler.copied(outcome, now)
        elif not isinstance(task, Perform):
            self._role.handle(outcome, now)
        elif outcome.over:
            self._steward.book(task, outcome, now)

    def _handle(self, event: Event, now: float) -> None:
        role = self._role
        match event:
            case Stopping() | Received(_, Drain(if_spent=False)):
                role.draining, self.next_role = True, None
            case Received(_, Drain()) if role.spent:
                role.draining, self.next_role, self.cause = True, None, role.spent
            case Received(_, ChangeRole(next_role)) if not role.draining:
                role.draining, self.next_role = True, next_role
            case Received(_, Flush()):
                self._scheduler.flush()
            case PeerJoined(record) if record.role == "decode":
                self._ranks.carry_out(Connect(record))
            case PeerLeft(peer):
                self._ranks.carry_out(Disconnect(peer))
        self._steward.handle(event, now)
        role.handle(event, now)
        # A node with an unresponsive rank cannot serve, so it does not answer probes either.
        if isinstance(event, Received) and isinstance(event.message, Question) and self._ranks.all_answer():
            self._reporter.answer(event.sender, now)

    def _flush_outbox(self) -> None:
        for action in self._role.outbox:
            if isinstance(action, Send):
                self._outputs.send(action)
            elif isinstance(action, FindMask):
                self._outputs.find_mask(action)
            else:
                self._ranks.carry_out(action)
        self._role.outbox.clear()

    def _has_drained(self, now: float) -> bool:
        if not self._role.draining:
            return False
        self._drain_deadline = min(self._drain_deadline, now + self._drain_seconds)
        is_copying = self._scheduler.tiers and self._scheduler.tiers.copies
        is_busy = self._role.sequences or self._in_flight or is_copying or self._role.has_sessions_to_hand_over(now)
        return now >= self._drain_deadline or not is_busy
