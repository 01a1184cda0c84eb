"""The interfaces that the step loop depends on. A real node and the simulators each implement them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvrelay.node.ranks.agreement import Agreement
from kvrelay.node.ranks.orders import Assignment
from kvrelay.protocol.events import (
    Action,
    CacheChange,
    Event,
    FindMask,
    Outcome,
    Push,
    Send,
)
from kvrelay.protocol.figures import Queues
from kvrelay.scheduler.audit import Books
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Chores, StepPlan, StepResult


class Role(Protocol):
    """A node's prefill or decode logic. Events and the time go in, and actions come out in `outbox`."""

    outbox: list[Action]
    draining: bool
    spent: str | None  # why the node should be restarted

    @property
    def is_frozen(self) -> bool: ...
    @property
    def sequences(self) -> int: ...
    @property
    def queued_tokens(self) -> int: ...
    @property
    def partners(self) -> int: ...

    def handle(self, event: Event, now: float) -> None: ...
    def publish(self, advanced: list[Sequence], now: float) -> None: ...
    def advance(self, now: float) -> None: ...
    def has_sessions_to_hand_over(self, now: float) -> bool: ...
    def pushes(self) -> list[Push]: ...
    def queues(self) -> Queues: ...
    def books(self) -> Books: ...
    def give_up(self) -> None: ...
    def hand_all_back(self, reason: str, status: int) -> None: ...


class Step(Protocol):
    """A step that was launched on the device."""

    def done(self) -> bool: ...
    def result(self) -> StepResult: ...


class Ranks(Protocol):
    """All tensor-parallel ranks of a node, as the step loop drives them."""

    agreement: Agreement

    def all_answer(self) -> bool: ...
    def launch(self, plan: StepPlan, pushes: list[Push]) -> Step: ...
    def do(self, chores: Chores) -> Step: ...
    def carry_out(self, order: Assignment) -> None: ...
    def agree(self) -> list[Outcome]: ...


class Outlets(NamedTuple):
    """Where the step loop sends messages, requests for grammar masks, and KV-cache events."""

    send: Callable[[Send], None]
    find_mask: Callable[[FindMask], None]
    publish: Callable[[list[CacheChange]], None]
