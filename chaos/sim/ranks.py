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
from kvrelay.node.ranks.agreement import Agreement
from kvrelay.node.ranks.orders import Assignment
from kvrelay.protocol.events import Check, Outcome, Pages, Push, Seal, Task
from kvrelay.scheduler.step import DRAWN, Chores, StepPlan, StepResult
from kvrelay.sim.clock import Process
from kvrelay.transfer.heads import route_heads
from kvrelay.transfer.slot import Metadata
from kvrelay.transfer.status import Progress

if TYPE_CHECKING:
    from chaos.sim.node import Node


@dataclass(slots=True)
class Step:
    plan: StepPlan | Chores
    written: Pages
    tenancy: list[int]  # of the written pages, at the launch
    writes: list[Callable[[], None]]
    tokens: StepResult | None = None

    def done(self) -> bool:
        return self.tokens is not None

    def result(self) -> StepResult:
        assert self.tokens is not None
        return self.tokens


class Ranks:
    def __init__(self, node: "Node") -> None:
        self.process = Process()  # apart from the loop's, as a rank can freeze alone
        self.on_the_wire = 0  # writes that will land even if this node dies
        self.timed_out: set[int] = set()  # rooms
        self._node, self._clock, self._dice = node, node.world.clock, node.world.dice
        self._minimum = np.empty(0)
        self._agreements = [Agreement(rank, lambda _: self._minimum) for rank in range(node.spec.tp)]
        self.agreement = self._agreements[0]
        self._steps: deque[Step] = deque()
        self._sampled = [0] * (DRAWN + node.spec.slots)
        self._writes: defaultdict[tuple[int, str], deque[tuple[Push | Seal, Progress, bool]]] = defaultdict(deque)

    def all_answer(self) -> bool:
        return self.process.frozen_until <= self._clock.now

    def launch(self, plan: StepPlan, pushes: list[Push]) -> Step:
        written = np.concatenate([s.pages[s.start // PAGE : (s.start + len(s.tokens) - 1) // PAGE + 1] for s in plan])
        writes = [write for push in pushes for write in self._writes_of(push)]
        return self._start(plan, written, writes)

    def do(self, chores: Chores) -> Step:
        return self._start(chores, np.array(chores.copies, np.int32).reshape(-1, 2)[:, 1], [])

    def _start(self, plan: StepPlan | Chores, written: Pages, writes: list[Callable[[], None]]) -> Step:
        self._steps.append(step := Step(plan, written, self._node.memory.page_tenancy[written].tolist(), writes))
        if len(self._steps) == 1:
            self._start_step()
        return step

    def carry_out(self, order: Assignment) -> None:
        if isinstance(order, Seal):
            for write in self._writes_of(order):
                write()
        elif isinstance(order, Check):
            for progress, slots, faults in zip(self._add(order), self._node.slots, self._node.faults, strict=True):
                error = slots.objection(order.slot, order.room, order.token_count)
                error = "injected" if faults.strikes("fail_check", order.room) else error
                self._clock.after(self._dice.random() / 100, partial(self._finish, progress, error), self.process)

    def agree(self) -> list[Outcome]:
        if not self.agreement:
            return []
        self._minimum = np.minimum.reduce([agreement.rows() for agreement in self._agreements])
        outcomes = [agreement.reach() for agreement in self._agreements]
        return outcomes[0]

    def _add(self, task: Task) -> list[Progress]:
        parts = [Progress() for _ in range(self._node.spec.tp)]
        for agreement, progress in zip(self._agreements, parts, strict=True):
            agreement.add(task, progress)
        return parts

    def _finish(self, progress: Progress, error: str | None) -> None:
        progress.error, progress.over = error, True
        self._node.wake()

    def _start_step(self) -> None:
        seconds = self._node.spec.step_seconds / (20 if isinstance(self._steps[0].plan, Chores) else 1)
        self._clock.after(seconds * (0.5 + self._dice.random()), self._end_step, self.process)

    def _end_step(self) -> None:
        step, memory = self._steps.popleft(), self._node.memory
        if memory.page_tenancy[step.written].tolist() != step.tenancy:
            raise Violation(3, f"a step of {self._node.name} wrote to a page that had been given up")
        step.tokens = self._do(step.plan) if isinstance(step.plan, Chores) else self._compute(step.plan)
        for write in step.writes:
            write()
        if self._steps:
            self._start_step()
        self._node.wake()

    def _compute(self, plan: StepPlan) -> StepResult:
        result, likeliest = StepResult([]), 0
        for span in plan:
            if span.round:  # a draft model is often right
                tokens = [likeliest if self._dice.random() < 0.7 else 0]
            else:
                tokens = [token if token >= 0 else self._sampled[~token] for token in span.tokens]
            likeliest = self._node.memory.compute(span, tokens, result)
            result.drafted += tokens[:1] if (guessing := self._node.spec.guessing) and guessing.is_drafted else []
        self._sampled[: len(plan)] = result.tokens
        return result

    def _do(self, chores: Chores) -> StepResult:
        result, memory = StepResult([]), self._node.memory
        for pairs, copies in ((chores.copies, memory.copies), (chores.tail_copies, memory.tail_copies)):
            for (source, destination), copy in product(pairs, copies.values()):
                copy[destination] = copy[source]
        for draw in chores.draws:
            memory.draw(draw, result)
            self._sampled[DRAWN + draw.slot] = result.tokens[-len(draw.samplings)]
        return result

    def _writes_of(self, task: Push | Seal) -> list[Callable[[], None]]:
        """A function for each rank that starts its write, to call once the pages are computed."""
        if isinstance(task, Seal):
            fails = [faults.strikes("fail_slot", task.room) for faults in self._node.faults]
        else:
            room = task.rooms[0] if len(task.rooms) == 1 else None
            fails = [faults.strikes("fail_write", room) for faults in self._node.faults]
        return [partial(self._queue, rank, task, part, fails[rank]) for rank, part in enumerate(self._add(task))]

    def _queue(self, rank: int, task: Push | Seal, progress: Progress, fails: bool) -> None:
        self._writes[rank, task.peer].append((task, progress, fails))
        if len(self._writes[rank, task.peer]) == 1:
            self._send(rank, task.peer)

    def _send(self, rank: int, name: str) -> None:
        """Starts the next write of a rank to a peer, one at a time. A write that times out still lands later."""
        queue, node, peer = self._writes[rank, name], self._node, self._node.world.incarnations[name]
        task, progress, fails = queue[0]
        times_out = self._dice.random() < node.spec.timeouts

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
            self._clock.after(self._dice.expovariate(1 if times_out else 500), land)
            if times_out:
                self.timed_out.update(_rooms(task))
                end("timed out")

        self._clock.after(node.faults[rank].seconds("write_delay") * isinstance(task, Push), commit, self.process)

    def _copy(self, rank: int, task: Push | Seal, peer: "Node") -> None:
        node = self._node
        self._clock.note(node.name, "rank", rank, "lands", task)
        if node.memory.weights != peer.memory.weights:
            raise Violation(8, f"{node.name} wrote to {peer.name}, which has other weights")
        for room in _rooms(task):
            if not peer.watch.still_holds(room):
                raise Violation(3, f"{node.name} wrote for room {room} to memory that {peer.name} had given up")
        for sender, receiver, source, destination in route_heads(node.heads, peer.heads):
            for index, head in enumerate(node.heads[sender][source] if sender == rank else (), destination.start):
                if isinstance(task, Push):
                    pages = node.memory.copies[rank, head][task.source.main]
                    peer.memory.copies[receiver, head][task.destination.main] = pages
                    pages = node.memory.tail_copies[rank, head][task.source.tail]
                    peer.memory.tail_copies[receiver, head][task.destination.tail] = pages
                else:
                    metadata = Metadata(task.room, task.token_count, task.cached_tokens)
                    peer.slots[receiver].write(task.slot, index, metadata, task.firsts)


def _rooms(task: Push | Seal) -> list[int]:
    return task.rooms if isinstance(task, Push) else [task.room]
