"""The interfaces around the step loop, which a real node and the simulators each implement.

The loop runs on rank 0, which alone decides. It sends orders that every rank runs in turn, and learns the outcomes of
their tasks by consensus.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay.handoff.handoffs import Handoffs
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    ComputeMask,
    NodeEvent,
    PushPages,
    RankTask,
    RoleAction,
    RunCommand,
    Send,
    TaskOutcome,
    TaskProgress,
    TierCopy,
    TransferStatus,
    VerifyTransfer,
    WriteMetadata,
)
from kvrelay.protocol.pages import CacheChange
from kvrelay.protocol.stats import QueueLengths
from kvrelay.scheduler.scheduler import OwnershipSnapshot
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult


class Role(Protocol):
    """A node's prefill or decode logic. Events and the time go in, and actions come out in `outbox`."""

    outbox: list[RoleAction]
    handoffs: Handoffs
    draining: bool
    restart_reason: str | None  # why the node should be restarted

    @property
    def is_frozen(self) -> bool: ...
    @property
    def sequences(self) -> int: ...
    @property
    def queued_tokens(self) -> int: ...

    def handle(self, event: NodeEvent, now: float) -> None: ...
    def publish(self, advanced: list[Sequence], now: float) -> None: ...
    def advance(self, now: float) -> None: ...
    def has_sessions_to_hand_over(self, now: float) -> bool: ...
    def pushes(self) -> list[PushPages]: ...
    def queues(self) -> QueueLengths: ...
    def ownership(self) -> OwnershipSnapshot: ...
    def give_up(self) -> None: ...
    def hand_all_back(self, reason: str, status: int) -> None: ...


class StepFuture(Protocol):
    """A step that was launched on the device."""

    def done(self) -> bool: ...
    def result(self) -> StepResult: ...


class LoopOutputs(NamedTuple):
    """Where the step loop sends messages, requests for grammar masks, and KV-cache events."""

    send: Callable[[Send], None]
    compute_mask: Callable[[ComputeMask], None]
    publish: Callable[[list[CacheChange]], None]


class LaunchStep(Struct, tag="Launch"):
    plan: StepPlan
    pushes: list[PushPages]


class LaunchInterStepOps(Struct, tag="Do"):
    ops: InterStepOps = msgspec.field(name="chores")


class ConnectPeer(Struct, tag="Connect"):
    peer: NodeRecord


class DisconnectPeer(Struct, tag="Disconnect"):
    peer: str


class AgreeOnTasks(Struct, tag="Agree"):
    """All-reduce the statuses of the tasks under way."""


class StopRanks(Struct, tag="Stop"):
    pass


# The orders that run beside the steps.
AsyncOrder = PushPages | WriteMetadata | VerifyTransfer | TierCopy | RunCommand | ConnectPeer | DisconnectPeer
RankOrder = LaunchStep | LaunchInterStepOps | AsyncOrder | AgreeOnTasks | StopRanks

# The only values that msgspec does not know are arrays of pages.
encode_order = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode
decode_order = msgspec.msgpack.Decoder(RankOrder, dec_hook=lambda _, data: np.frombuffer(data, np.int32)).decode


class TaskConsensus:
    """The tasks under way on one rank, and the all-reduce by which all ranks learn their outcomes in the same step.

    Every rank adds the same tasks in the same order, so their rows line up. Each column is reduced with MIN.
    """

    def __init__(self, rank: int, minimum: Callable[[np.ndarray], np.ndarray]) -> None:
        self._rank, self._minimum = rank, minimum
        self._tasks: list[tuple[RankTask, TaskProgress]] = []

    def __bool__(self) -> bool:
        return bool(self._tasks)

    @property
    def waits_for_others(self) -> bool:
        """Whether this rank has finished a task. Nothing wakes it when the other ranks finish, so it must poll."""
        return any(progress.over for _, progress in self._tasks)

    def add(self, task: RankTask, progress: TaskProgress) -> None:
        self._tasks.append((task, progress))

    def rows(self) -> np.ndarray:
        """[tasks, 5]: status, is over, no write may still land, the rank if it has failed, and pages done."""
        return np.array([self._row(progress) for _, progress in self._tasks], np.int32)

    def agree(self) -> list[TaskOutcome]:
        """A collective. Returns the tasks that have succeeded on all ranks or failed on any."""
        rows = self._minimum(self.rows()).tolist()
        outcomes = []
        for (task, progress), (status, over, all_landed, failed_rank, pages) in zip(self._tasks, rows, strict=True):
            if status == TransferStatus.FAILED:
                error = progress.error or f"it failed on rank {failed_rank}, whose log says why"
                outcomes.append(TaskOutcome(task, error, bool(over), may_still_land=not all_landed))
            elif status == TransferStatus.SUCCESS:
                outcomes.append(TaskOutcome(task, pages=pages, dropped=progress.dropped, result=progress.result))
        self._tasks = [entry for entry, (_, over, *_) in zip(self._tasks, rows, strict=True) if not over]
        return outcomes

    def _row(self, progress: TaskProgress) -> tuple[int, ...]:
        over = progress.over  # read first, as it is written last
        failed = progress.error is not None
        status = TransferStatus.FAILED if failed else TransferStatus.SUCCESS if over else TransferStatus.TRANSFERRING
        return status, over, not progress.may_still_land, self._rank if failed else 2**31 - 1, progress.pages


class RankExecutor(Protocol):
    """All tensor-parallel ranks of a node, as the step loop drives them."""

    consensus: TaskConsensus

    def all_responsive(self) -> bool: ...
    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> StepFuture: ...
    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> StepFuture: ...
    def execute(self, order: AsyncOrder) -> None: ...
    def agree_on_tasks(self) -> list[TaskOutcome]: ...
