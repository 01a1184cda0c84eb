"""The one step loop, for both roles."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Protocol

from kvrelay.engine.runner import Runner
from kvrelay.node.mailbox import Mailbox
from kvrelay.protocol.events import Action, Event, Received, Send
from kvrelay.protocol.messages import Probe, Report
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult

STEPS_IN_FLIGHT = 2  # one runs, and one waits behind it, so that the device never waits for the host
_IDLE_SECONDS = 0.25  # how late a deadline may be noticed


class Role(Protocol):
    outbox: list[Action]
    draining: bool

    @property
    def sequences(self) -> int: ...
    @property
    def queued_tokens(self) -> int: ...
    @property
    def idle(self) -> bool: ...

    def handle(self, event: Event, now: float) -> None: ...
    def publish(self, advanced: list[Sequence]) -> None: ...
    def advance(self, now: float) -> None: ...


class StepLoop:
    """It waits in one place only, for a message or a finished step, so a long step delays no message."""

    def __init__(self, role: Role, scheduler: Scheduler, runner: Runner, mailbox: Mailbox) -> None:
        self._role, self._scheduler, self._runner, self._mailbox = role, scheduler, runner, mailbox
        self._in_flight: deque[Future[StepResult]] = deque()

    def run(self) -> None:
        """Returns once the role has drained."""
        busy = False
        while not (self._role.draining and self._role.idle and not self._in_flight):
            busy = self._step(self._mailbox.receive(0 if busy else _IDLE_SECONDS), time.monotonic())

    def _step(self, events: list[Event], now: float) -> bool:
        """True if there may be more to do at once."""
        role, scheduler = self._role, self._scheduler
        for event in events:
            if isinstance(event, Received) and isinstance(event.message, Probe):
                role.outbox.append(Send(event.sender, self._report()))
            else:
                role.handle(event, now)
        while self._in_flight and self._in_flight[0].done():
            role.publish(scheduler.digest(self._in_flight.popleft().result()))
        role.advance(now)
        self._mailbox.carry_out(role.outbox)
        role.outbox.clear()
        if len(self._in_flight) < STEPS_IN_FLIGHT and (plan := scheduler.plan()):
            self._in_flight.append(self._runner.launch(plan))
            self._in_flight[-1].add_done_callback(lambda _: self._mailbox.wake())
            return len(self._in_flight) < STEPS_IN_FLIGHT
        return bool(scheduler.retracted)

    def _report(self) -> Report:
        role, scheduler = self._role, self._scheduler
        return Report(role.draining, role.sequences, role.queued_tokens, scheduler.pool.counts(), scheduler.counters)
