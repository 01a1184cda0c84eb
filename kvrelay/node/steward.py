"""The step loop's side of the control plane: admin commands, node locks and the desired state."""

import msgspec
from msgspec.structs import replace

from kvrelay.node.contracts import Ranks, Role
from kvrelay.protocol.commands import (
    Command,
    Deed,
    Done,
    DropSource,
    EndUpdate,
    LoadAdapter,
    LoadWeights,
    Occupy,
    OfWeights,
    Taken,
    TakeWeights,
)
from kvrelay.protocol.events import Event, Outcome, Perform, Received, Send
from kvrelay.protocol.messages import HELD, Flush
from kvrelay.protocol.standing import Claim, Follow, Standing
from kvrelay.protocol.wishes import Wishes
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


class Steward:
    """Feeds control messages to the reconciler, and starts the commands that it or a router asks for."""

    def __init__(self, role: Role, scheduler: Scheduler, ranks: Ranks) -> None:
        self._role, self._scheduler, self._ranks, self._duty = role, scheduler, ranks, scheduler.duty
        self._flushes = 0

    @property
    def standing(self) -> Standing:
        is_still = not (self._scheduler.in_flight or self._role.queues().transfer)
        standing, tiers = self._duty.standing(self._is_idle, is_still), self._scheduler.tiers
        storage = "under_way" if self._storage_clears else "failed" if tiers and tiers.clear_has_failed else "done"
        return replace(standing, flushes=self._flushes, storage_flush=storage)

    @property
    def ends_the_incarnation(self) -> bool:
        return self._duty.needs_another_incarnation and self._is_idle and not self._storage_clears

    def handle(self, event: Event, now: float) -> None:
        match event:
            case (Wishes() as wishes) | Received(_, Follow(wishes)):
                self._scheduler.adapters.follow(wishes, now)
                self._duty.follow(wishes)
            case Received(_, Flush()):  # the step loop has done the flush
                self._flushes += 1
            case Received(_, Claim() as claim):
                self._duty.grant(claim, now)
            case Received(sender, Command(call, command) as message):
                if reason := self._rejection_reason(command):
                    self._role.outbox.append(Send(sender, Done(call, reason)))
                else:
                    self._ranks.carry_out(Perform(sender, message))

    def book(self, task: Perform, outcome: Outcome, now: float) -> None:
        """Applies the result of a command that has ended on all ranks, and answers its sender."""
        error, result = outcome.error, outcome.result
        match task.command.deed:
            case LoadAdapter():
                self._scheduler.adapters.loaded(error, now)
            case Occupy():
                self._duty.occupied(error)
            case LoadWeights() | TakeWeights() | EndUpdate():
                taken = Taken(error, True, False) if error else msgspec.msgpack.decode(result, type=Taken)
                if taken.is_begun:
                    self._scheduler.flush(clears_storage=False)  # storage keeps the pages of each version apart
                self._duty.took(taken)
                error = taken.error
        if task.sender:
            self._role.outbox.append(Send(task.sender, Done(task.command.call, error, result)))

    def advance(self, now: float) -> None:
        """Expires the node's lock, and starts the next LoRA load or other change that the desired state needs."""
        duty = self._duty
        duty.lapse(now)
        if duty.gives_work_back or (duty.is_frozen and self._role.draining):
            self._role.hand_all_back("the decode node is paused", HELD)
        if not duty.weights_are_away and (load := self._scheduler.adapters.next_load(self._sequences, now)):
            self._ranks.carry_out(Perform(None, Command(0, load)))
        if duty.state == "updating" and self._is_idle and (change := duty.next_change()):
            self._ranks.carry_out(Perform(None, Command(0, change)))

    def _rejection_reason(self, command: Deed) -> str | None:
        if isinstance(command, LoadAdapter | LoadWeights | EndUpdate | Occupy):
            return "only the node itself gives that command"
        if isinstance(command, OfWeights) and not isinstance(command, DropSource) and self._duty.weights_are_away:
            return "its weights are released; resume them first"
        return self._duty.accept(command, self._is_idle) if isinstance(command, TakeWeights) else None

    @property
    def _is_idle(self) -> bool:
        """Whether no sequence, step or copy uses the pool.

        Pages in quarantine do not count, as whatever lands in them is never read. Nor does a flush of storage.
        """
        copies = len(self._scheduler.tiers.copies) - self._storage_clears if self._scheduler.tiers else 0
        return not (self._role.books().live or self._scheduler.in_flight or copies)

    @property
    def _storage_clears(self) -> int:
        return len(self._scheduler.tiers.copies.of_kind("clear")) if self._scheduler.tiers else 0

    def _sequences(self) -> list[Sequence]:
        books = self._role.books()
        return books.live + books.pinned + self._scheduler.in_flight
