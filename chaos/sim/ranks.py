"""A simulated node's ranks: steps that take random times, and KV writes that land after random delays."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from chaos.sim.memory import PAGE
from chaos.sim.violation import Violation
from kvrelay.node.rank_protocol import AsyncOrder, TaskConsensus
from kvrelay.protocol.events import Pages, PushPages, RankTask, TaskOutcome, VerifyTransfer, WriteMetadata
from kvrelay.scheduler.step import DEFERRED_BASE, InterStepOps, StepPlan, StepResult
from kvrelay.sim.cluster import SimulatedProcess
from kvrelay.transfer.metadata import SlotHeader
from kvrelay.transfer.ranges import route_heads
from kvrelay.transfer.status import TaskProgress

if TYPE_CHECKING:
    from chaos.sim.node import Node


@dataclass(slots=True)
class Step:
    plan: StepPlan | InterStepOps
    written: Pages
    generation: list[int]  # of the written pages, at the launch
    writes: list[Callable[[], None]]
    tokens: StepResult | None = None

    def done(self) -> bool:
        return self.tokens is not None

    def result(self) -> StepResult:
        assert self.tokens is not None
        return self.tokens


class Ranks:
    def __init__(self, node: "Node") -> None:
        self.process = SimulatedProcess()  # apart from the loop's, as a rank can freeze alone
        self.on_the_wire = 0  # writes that will land even if this node dies
        self.timed_out: set[int] = set()  # rooms
        self._node, self._clock, self._rng = node, node.world.clock, node.world.rng
        self._minimum = np.empty(0)
        self._agreements = [TaskConsensus(rank, lambda _: self._minimum) for rank in range(node.spec.tp)]
        self.consensus = self._agreements[0]
        self._steps: deque[Step] = deque()
        self._sampled = [0] * (DEFERRED_BASE + node.spec.slots)
        self._writes: defaultdict[tuple[int, str], deque[tuple[PushPages | WriteMetadata, TaskProgress, bool]]] = (
            defaultdict(deque)
        )

    def all_responsive(self) -> bool:
        return self.process.frozen_until <= self._clock.now

    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> Step:
        written = np.concatenate([s.pages[s.start // PAGE : (s.start + len(s.tokens) - 1) // PAGE + 1] for s in plan])
        writes = [write for push in pushes for write in self._writes_of(push)]
        return self._start(plan, written, writes)

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Step:
        return self._start(inter_step_ops, np.array(inter_step_ops.copies, np.int32).reshape(-1, 2)[:, 1], [])

    def _start(self, plan: StepPlan | InterStepOps, written: Pages, writes: list[Callable[[], None]]) -> Step:
        self._steps.append(step := Step(plan, written, self._node.memory.page_generation[written].tolist(), writes))
        if len(self._steps) == 1:
            self._start_step()
        return step

    def execute(self, order: AsyncOrder) -> None:
        if isinstance(order, WriteMetadata):
            for write in self._writes_of(order):
                write()
        elif isinstance(order, VerifyTransfer):
            for progress, slots, faults in zip(self._add(order), self._node.slots, self._node.faults, strict=True):
                error = slots.rejection_reason(order.slot, order.room, order.token_count)
                error = "injected" if faults.should_fail("fail_check", order.room) else error
                self._clock.after(self._rng.random() / 100, partial(self._finish, progress, error), self.process)

    def agree_on_tasks(self) -> list[TaskOutcome]:
        if not self.consensus:
            return []
        self._minimum = np.minimum.reduce([consensus.rows() for consensus in self._agreements])
        outcomes = [consensus.agree() for consensus in self._agreements]
        return outcomes[0]

    def _add(self, task: RankTask) -> list[TaskProgress]:
        parts = [TaskProgress() for _ in range(self._node.spec.tp)]
        for consensus, progress in zip(self._agreements, parts, strict=True):
            consensus.add(task, progress)
        return parts

    def _finish(self, progress: TaskProgress, error: str | None) -> None:
        progress.error, progress.over = error, True
        self._node.wake()

    def _start_step(self) -> None:
        seconds = self._node.spec.step_seconds / (20 if isinstance(self._steps[0].plan, InterStepOps) else 1)
        self._clock.after(seconds * (0.5 + self._rng.random()), self._end_step, self.process)

    def _end_step(self) -> None:
        step, memory = self._steps.popleft(), self._node.memory
        if memory.page_generation[step.written].tolist() != step.generation:
            raise Violation(3, f"a step of {self._node.name} wrote to a page that had been given up")
        step.tokens = self._do(step.plan) if isinstance(step.plan, InterStepOps) else self._compute(step.plan)
        for write in step.writes:
            write()
        if self._steps:
            self._start_step()
        self._node.wake()

    def _compute(self, plan: StepPlan) -> StepResult:
        result, likeliest = StepResult([]), 0
        for span in plan:
            if span.draft_round:  # a draft model is often right
                tokens = [likeliest if self._rng.random() < 0.7 else 0]
            else:
                tokens = [token if token >= 0 else self._sampled[~token] for token in span.tokens]
            likeliest = self._node.memory.compute(span, tokens, result)
            result.draft_tokens += (
                tokens[:1] if (spec_config := self._node.spec.spec_config) and spec_config.uses_draft_model else []
            )
        self._sampled[: len(plan)] = result.tokens
        return result

    def _do(self, inter_step_ops: InterStepOps) -> StepResult:
        result, memory = StepResult([]), self._node.memory
        for pairs, copies in (
            (inter_step_ops.copies, memory.copies),
            (inter_step_ops.state_copies, memory.state_copies),
        ):
            for (source, destination), copy in product(pairs, copies.values()):
                copy[destination] = copy[source]
        for draw in inter_step_ops.samples:
            memory.draw(draw, result)
            self._sampled[DEFERRED_BASE + draw.slot] = result.tokens[-len(draw.samplings)]
        return result

    def _writes_of(self, task: PushPages | WriteMetadata) -> list[Callable[[], None]]:
        """A function for each rank that starts its write, to call once the pages are computed."""
        if isinstance(task, WriteMetadata):
            fails = [faults.should_fail("fail_slot", task.room) for faults in self._node.faults]
        else:
            room = task.rooms[0] if len(task.rooms) == 1 else None
            fails = [faults.should_fail("fail_write", room) for faults in self._node.faults]
        return [partial(self._queue, rank, task, part, fails[rank]) for rank, part in enumerate(self._add(task))]

    def _queue(self, rank: int, task: PushPages | WriteMetadata, progress: TaskProgress, fails: bool) -> None:
        self._writes[rank, task.peer].append((task, progress, fails))
        if len(self._writes[rank, task.peer]) == 1:
            self._send(rank, task.peer)

    def _send(self, rank: int, name: str) -> None:
        """Starts the next write of a rank to a peer, one at a time. A write that times out still lands later."""
        queue, node, peer = self._writes[rank, name], self._node, self._node.world.incarnations[name]
        task, progress, fails = queue[0]
        times_out = self._rng.random() < node.spec.timeouts

        def end(error: str | None) -> None:
            progress.may_still_land = times_out
            self._finish(progress, error)
            queue.popleft()
            if queue:
                self._send(rank, name)

        def land() -> None:
            if node.world.network.is_cut(node.host, peer.host):
                self._clock.after(0.5, land)
                return
            self.on_the_wire -= 1
            if peer.alive:
                self._copy(rank, task, peer)
            if not times_out:
                error = "injected" if fails else None if peer.alive else "the peer has gone"
                self._clock.after(0, partial(end, error), self.process)

        def commit() -> None:
            self.on_the_wire += 1
            self._clock.after(self._rng.expovariate(1 if times_out else 500), land)
            if times_out:
                self.timed_out.update(_rooms(task))
                end("timed out")

        self._clock.after(
            node.faults[rank].delay_seconds("write_delay") * isinstance(task, PushPages), commit, self.process
        )

    def _copy(self, rank: int, task: PushPages | WriteMetadata, peer: "Node") -> None:
        node = self._node
        self._clock.trace(node.name, "rank", rank, "lands", task)
        if node.memory.weights != peer.memory.weights:
            raise Violation(8, f"{node.name} wrote to {peer.name}, which has other weights")
        for room in _rooms(task):
            if not peer.checker.still_holds(room):
                raise Violation(3, f"{node.name} wrote for room {room} to memory that {peer.name} had given up")
        for sender, receiver, source, destination in route_heads(node.heads, peer.heads):
            for index, head in enumerate(node.heads[sender][source] if sender == rank else (), destination.start):
                if isinstance(task, PushPages):
                    pages = node.memory.copies[rank, head][task.source.main]
                    peer.memory.copies[receiver, head][task.destination.main] = pages
                    pages = node.memory.state_copies[rank, head][task.source.state]
                    peer.memory.state_copies[receiver, head][task.destination.state] = pages
                else:
                    metadata = SlotHeader(task.room, task.token_count, task.cached_tokens)
                    peer.slots[receiver].write(task.slot, index, metadata, task.first_tokens)


def _rooms(task: PushPages | WriteMetadata) -> list[int]:
    return task.rooms if isinstance(task, PushPages) else [task.room]
