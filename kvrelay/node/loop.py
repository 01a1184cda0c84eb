"""The one step loop, for both roles. It runs on a node's first rank."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Protocol

from kvrelay.node.mailbox import Mailbox
from kvrelay.node.orders import Connect, Disconnect
from kvrelay.node.rank import Rank
from kvrelay.protocol.events import Action, Event, PeerJoined, PeerLeft, Push, Received, Send
from kvrelay.protocol.messages import Probe, Report
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.settings import DRAIN_SECONDS

STEPS_IN_FLIGHT = 2  # one runs, and one waits behind it, so that the device never waits for the host
_IDLE_SECONDS = 0.25  # how late a deadline may be noticed
_AGREE_SECONDS = 0.001  # between polls of the other ranks, once our own part of a task is over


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
    def pushes(self) -> list[Push]: ...


class StepLoop:
    """It never waits for the device, only for news, so a long step delays no message."""

    def __init__(self, role: Role, scheduler: Scheduler, rank: Rank, mailbox: Mailbox) -> None:
        self._role, self._scheduler, self._rank, self._mailbox = role, scheduler, rank, mailbox
        self._in_flight: deque[Future[StepResult]] = deque()
        self._deadline = float("inf")

    def drain(self) -> None:
        """From a signal handler."""
        self._role.draining = True
        self._deadline = min(self._deadline, time.monotonic() + DRAIN_SECONDS)
        self._mailbox.wake()

    def run(self) -> None:
        """Returns once the role has drained, or has had its time for that."""
        patience, now = 0.0, 0.0
        while now < self._deadline and not (self._role.draining and self._role.idle and not self._in_flight):
            events, now = self._mailbox.receive(patience), time.monotonic()
            busy = self._step(events, now)
            patience = 0 if busy else _AGREE_SECONDS if self._rank.agreement.waits_for_others else _IDLE_SECONDS

    def _step(self, events: list[Event], now: float) -> bool:
        """True if there may be more to do at once."""
        role, scheduler, rank = self._role, self._scheduler, self._rank
        for event in events:
            self._handle(event, now)
        self._carry_out()
        for outcome in rank.agree():
            role.handle(outcome, now)
        while self._in_flight and self._in_flight[0].done():
            role.publish(scheduler.digest(self._in_flight.popleft().result()))
        role.advance(now)
        self._carry_out()
        if len(self._in_flight) < STEPS_IN_FLIGHT and (plan := scheduler.plan()):
            self._in_flight.append(rank.launch(plan, role.pushes()))
            return len(self._in_flight) < STEPS_IN_FLIGHT
        return bool(scheduler.retracted)

    def _handle(self, event: Event, now: float) -> None:
        role, scheduler = self._role, self._scheduler
        match event:
            case Received(asker, Probe()):
                load = role.sequences, role.queued_tokens, scheduler.pool.counts(), scheduler.counters
                role.outbox.append(Send(asker, Report(role.draining, *load)))
            case PeerJoined(record) if record.role == "decode":
                self._rank.carry_out(Connect(record))
            case PeerLeft(peer):
                self._rank.carry_out(Disconnect(peer))
        role.handle(event, now)

    def _carry_out(self) -> None:
        for action in self._role.outbox:
            if isinstance(action, Send):
                self._mailbox.send(action)
            else:
                self._rank.carry_out(action)
        self._role.outbox.clear()
