"""A node's one rank, which takes as long over steps and writes as a profile says, and computes nothing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from kvrelay.node.ranks.agreement import Agreement
from kvrelay.node.ranks.orders import Assignment
from kvrelay.protocol.events import Check, Outcome, Push, Seal, Task
from kvrelay.scheduler.step import Chores, StepPlan, StepResult
from kvrelay.sim.clock import Clock
from kvrelay.sim.profile import Profile, Work
from kvrelay.sim.strides import StridingScheduler
from kvrelay.transfer.slot import Metadata, SlotTable
from kvrelay.transfer.status import Progress


@dataclass(slots=True)
class Step:
    spans: int
    seconds: float
    growth: float  # seconds added by each repeat of the step, as its contexts grow
    end: float
    is_over: bool = False

    def done(self) -> bool:
        return self.is_over

    def result(self) -> StepResult:
        return StepResult([0] * self.spans)


class Links:
    """The KV transfer links. Each node has one; a write occupies both of its ends, so writes queue up."""

    def __init__(self, profile: Profile) -> None:
        self.slots: dict[str, SlotTable] = {}  # by node
        self._link, self._free_at = profile.link, dict[str, float]()

    def write(self, ends: tuple[str, str], size: int, start: float, end: float) -> float:
        """The time when a write completes, if a step produces its bytes band by band between `start` and `end`."""
        link, free_at = self._link, self._free_at
        assert link is not None
        seconds = size / link.bytes_per_second
        begun = max(start + (end - start) / link.bands, *(free_at.get(node, 0.0) for node in ends))
        free_at.update(dict.fromkeys(ends, begun + seconds))
        return max(begun + seconds, end + seconds / link.bands) + link.write_seconds

    @property
    def write_seconds(self) -> float:
        return self._link.write_seconds if self._link else 0.0


class Device:
    """A node's only rank. Steps and writes take as long as the profile says, and nothing is computed."""

    def __init__(
        self,
        name: str,
        clock: Clock,
        profile: Profile,
        scheduler: StridingScheduler,
        links: Links,
        wake: Callable[[], None],
    ) -> None:
        self.agreement = Agreement(0, lambda rows: rows)
        self._name, self._clock, self._scheduler, self._links, self._wake = name, clock, scheduler, links, wake
        self._times, self._page_bytes = profile.steps, profile.token_bytes * scheduler.pool.page_size
        self._steps: deque[Step] = deque()
        self._repeats = 0

    def catch_up(self) -> None:
        """Completes the steps whose time is over, and accounts for skipped ones. Called before each loop iteration."""
        now, steps = self._clock.now, self._steps
        if self._repeats and steps[0].end <= now:
            first, second = steps
            skipped, seconds, growth = 0, 0.0, first.growth
            while skipped < self._repeats and first.end <= now:
                skipped, seconds = skipped + 1, seconds + first.seconds
                first.seconds += growth
                first.end += first.seconds
            second.seconds = first.seconds + growth
            second.end = first.end + second.seconds
            self._scheduler.skip(skipped, seconds)
        while steps and steps[0].end <= now:
            steps.popleft().is_over = True

    def next_news(self, fast_forward: bool) -> float:
        """The time when the next step ends that the loop must see. Called after each loop iteration."""
        if not self._steps:
            return inf
        self._repeats = repeats = self._scheduler.repeats() if fast_forward else 0
        first = self._steps[0]
        return first.end + repeats * (first.seconds + first.growth * (repeats + 1) / 2)

    def all_answer(self) -> bool:
        return True

    def launch(self, plan: StepPlan, pushes: list[Push]) -> Step:
        start = self._steps[-1].end if self._steps else self._clock.now
        spans = [(span.start, len(span.tokens)) for span in plan]
        seconds = self._times.seconds(Work.of(spans))
        growth = self._times.seconds(Work.of([(first + length, length) for first, length in spans])) - seconds
        self._steps.append(step := Step(len(plan), seconds, growth, start + seconds))
        for push in pushes:
            landed = self._links.write(
                (self._name, push.peer), len(push.source.main) * self._page_bytes, start, step.end
            )
            self._finish(push, landed - self._clock.now)
        return step

    def do(self, chores: Chores) -> Step:
        raise NotImplementedError("a profile has no times for deferred sampling or page copies")

    def carry_out(self, order: Assignment) -> None:
        if isinstance(order, Seal):
            metadata = Metadata(order.room, order.token_count, order.cached_tokens)
            self._links.slots[order.peer].write(order.slot, 0, metadata, order.firsts)
            self._finish(order, self._links.write_seconds)
        elif isinstance(order, Check):
            self.agreement.add(order, Progress(over=True))

    def agree(self) -> list[Outcome]:
        return self.agreement.reach() if self.agreement.waits_for_others else []

    def _finish(self, task: Task, seconds: float) -> None:
        def finish() -> None:
            progress.over = True
            self._wake()

        self.agreement.add(task, progress := Progress())
        self._clock.after(seconds, finish)
