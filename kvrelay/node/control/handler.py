"""The step loop's side of the control plane: admin commands, node locks and the desired state."""

import msgspec
from msgspec.structs import replace

from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.interfaces import RankExecutor, Role
from kvrelay.protocol.commands import (
    Command,
    CommandResult,
    DropSource,
    EndUpdate,
    LoadAdapter,
    LoadWeights,
    RankCommand,
    ReceiveWeights,
    SetReleasedMemory,
    WeightCommand,
    WeightWriteResult,
    reads_all_replicas,
)
from kvrelay.protocol.desired_state import DesiredState, NodeLock, NodeStatus, SetDesiredState
from kvrelay.protocol.events import NodeEvent, Received, RunCommand, Send, TaskOutcome
from kvrelay.protocol.messages import Flush, RefusalStatus
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


class ControlHandler:
    """Feeds control messages to the reconciler, and starts the commands that it or a router asks for."""

    def __init__(self, role: Role, scheduler: Scheduler, ranks: RankExecutor, reconciler: NodeReconciler) -> None:
        self._role, self._scheduler, self._ranks, self._reconciler = role, scheduler, ranks, reconciler
        self._flushes = 0

    @property
    def status(self) -> NodeStatus:
        is_still = not (self._scheduler.in_flight or self._role.queues().transfer)
        status, tiers = self._reconciler.status(self.is_idle, is_still), self._scheduler.tiers
        storage = "under_way" if self._storage_clears else "failed" if tiers and tiers.clear_has_failed else "done"
        return replace(status, flushes=self._flushes, storage_flush=storage)

    @property
    def needs_new_incarnation(self) -> bool:
        return self._reconciler.needs_another_incarnation and self.is_idle and not self._storage_clears

    def handle(self, event: NodeEvent, now: float) -> None:
        match event:
            case (DesiredState() as desired_state) | Received(_, SetDesiredState(desired_state)):
                self._reconciler.lora.follow(desired_state, now)
                self._reconciler.follow(desired_state)
            case Received(_, Flush()):  # the step loop has done the flush
                self._flushes += 1
            case Received(_, NodeLock() as lock):
                self._reconciler.grant_lock(lock, now)
            case Received(sender, Command(call, command) as message):
                if reason := self._rejection_reason(command):
                    self._role.outbox.append(Send(sender, CommandResult(call, reason)))
                else:
                    self._ranks.execute(RunCommand(sender, message))
                    if reads_all_replicas(command) and self._reconciler.replicas.others:
                        self._reconciler.replicas.relayed.append(command)

    def finish_command(self, task: RunCommand, outcome: TaskOutcome, now: float) -> None:
        """Applies the result of a command that has ended on all ranks, and answers its sender."""
        error, result = outcome.error, outcome.result
        match task.command.rank_command:
            case LoadAdapter():
                self._reconciler.lora.loaded(error, now)
            case SetReleasedMemory():
                self._reconciler.finish_memory_change(error)
            case LoadWeights() | ReceiveWeights() | EndUpdate():
                if error:
                    write = WeightWriteResult(error, is_begun=True, is_complete=False)
                else:
                    write = msgspec.msgpack.decode(result, type=WeightWriteResult)
                if write.is_begun:
                    self._scheduler.flush(clears_storage=False)  # storage keeps the pages of each version apart
                self._reconciler.finish_weight_write(write)
                error = write.error
        if task.sender:
            self._role.outbox.append(Send(task.sender, CommandResult(task.command.call, error, result)))

    def advance(self, now: float) -> None:
        """Expires the node's lock, and starts the next LoRA load or other change that the desired state needs."""
        reconciler = self._reconciler
        reconciler.expire_lock(now)
        if reconciler.gives_work_back or (reconciler.is_frozen and self._role.draining):
            self._role.hand_all_back("the decode node is paused", RefusalStatus.HELD)
        if not reconciler.weights_are_released and (load := reconciler.lora.next_load(self._sequences, now)):
            self._ranks.execute(RunCommand(None, Command(0, load)))
        if reconciler.state == "updating" and self.is_idle and (change := reconciler.next_change()):
            self._ranks.execute(RunCommand(None, Command(0, change)))

    def _rejection_reason(self, command: RankCommand) -> str | None:
        if isinstance(command, LoadAdapter | LoadWeights | EndUpdate | SetReleasedMemory):
            return "only the node itself gives that command"
        needs_weights = isinstance(command, WeightCommand) and not isinstance(command, DropSource)
        if needs_weights and self._reconciler.weights_are_released:
            return "its weights are released; resume them first"
        if reads_all_replicas(command) and self._reconciler.replicas.rank:
            return "it has only some of the experts; name the first replica of its node"
        if reads_all_replicas(command) and not self._reconciler.replicas.have_our_weights:
            return "the replicas of its node have different weights"
        return self._reconciler.accept(command, self.is_idle) if isinstance(command, ReceiveWeights) else None

    @property
    def is_idle(self) -> bool:
        """Whether no sequence, step or copy uses the pool.

        Pages in quarantine do not count, as whatever lands in them is never read. Nor does a flush of storage.
        """
        is_copying = self._scheduler.tiers and self._scheduler.tiers.is_copying
        return not (self._role.ownership().live or self._scheduler.in_flight or is_copying)

    @property
    def _storage_clears(self) -> int:
        return len(self._scheduler.tiers.copies.of_kind("clear")) if self._scheduler.tiers else 0

    def _sequences(self) -> list[Sequence]:
        ownership = self._role.ownership()
        return ownership.live + ownership.pinned + self._scheduler.in_flight
