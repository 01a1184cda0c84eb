"""A simulated node that computes nothing, and takes as long over steps and KV writes as a device profile says."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from kvrelay.bench.profile import DeviceProfile, StepWork
from kvrelay.decode_node.prealloc_queue import DecodeConfig
from kvrelay.kvcache.pool import PagePool
from kvrelay.node.interfaces import AsyncOrder, TaskConsensus
from kvrelay.node.loop import REPORT_SECONDS
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, RoleName, StoreAddress
from kvrelay.protocol.events import (
    NodeEvent,
    PushPages,
    RankTask,
    TaskOutcome,
    TaskProgress,
    VerifyTransfer,
    WriteMetadata,
)
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.pages import CacheChange
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.protocol.stats import StepTimeModel
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult
from kvrelay.settings import NodeSettings
from kvrelay.sim.cluster import WAKE_UP_SECONDS, SimulatedNetwork, SimulatedNode, VirtualClock
from kvrelay.transfer.layout import SLOT_BYTES, MetadataSlots, SlotHeader

VOCAB_SIZE = 128  # so that a token takes one byte in a message
_MAX_SKIPPED_STEPS = 64  # their pages are allocated in advance
_DEFAULTS = NodeSettings()


class _FastForwardStepTimes(StepTimeModel):
    skipped_seconds = 0.0  # the loop counts these into the next step that ends

    def note_step(self, tokens: int, spans: int, seconds: float) -> None:
        super().note_step(tokens, spans, seconds - self.skipped_seconds)
        self.skipped_seconds = 0.0


class FastForwardScheduler(Scheduler):
    """A scheduler that can skip steps in which nothing is decided, which is nearly all of them.

    While the two steps in flight give the same sequences the same number of tokens, and no sequence can join or leave,
    it would plan that step again and again. The device still counts each one's time, but the loop does not run.
    This holds only for sequences that use plain sampling and end by length.
    """

    step_times: _FastForwardStepTimes

    def __init__(self, pool: PagePool, limits: SchedulerLimits) -> None:
        super().__init__(pool, limits)
        self.step_times = _FastForwardStepTimes()

    def skippable_steps(self) -> int:
        """How many steps may be skipped from here, unless an event arrives."""
        if len(self._in_flight) != 2 or self.retracted:
            return 0
        first, second = self._in_flight
        if not len(first) == len(second) == len(self.running):
            return 0
        steps, rows = _MAX_SKIPPED_STEPS, 0
        for (sequence, end, *_), (other, next_end, *_) in zip(first, second, strict=True):
            length = next_end - end
            if sequence is not other or length != end - sequence.num_computed:
                return 0
            # A step that brings a first token is never skipped.
            goal = sequence.max_kv_length if len(sequence.tokens) > sequence.prompt_length else 0
            goal = goal if next_end > len(sequence.tokens) else len(sequence.tokens)
            steps, rows = min(steps, (goal - next_end) // length), rows + length
        is_full = rows == self.limits.step_tokens
        none_can_join = is_full or not self.waiting or self.waiting[0].denied_at == self.pool.version
        return steps if steps > 0 and none_can_join and self._has_pages_for(steps) else 0

    def skip(self, steps: int, seconds: float) -> None:
        """Advances as if `steps` had been scheduled and processed. Their tokens are sent with the next step's."""
        self.step_times.skipped_seconds += seconds
        first, second = self._in_flight
        for index, (sequence, end, count, is_sampled) in enumerate(first):
            tokens = steps * (end - sequence.num_computed)
            if sequence.num_scheduled > len(sequence.tokens):
                sequence.tokens += [0] * steps
                sequence.num_computed += steps
            else:
                self.counters.prompt_tokens_computed += max(
                    0, min(tokens, sequence.prompt_length - sequence.num_computed)
                )
                self._mark_computed(sequence, sequence.num_computed + tokens)
            sequence.num_scheduled += tokens
            first[index] = sequence, end + tokens, count, is_sampled
            second[index] = sequence, sequence.num_scheduled, count, is_sampled

    def _has_pages_for(self, steps: int) -> bool:
        pool = self.pool
        return all(
            sequence.num_scheduled + steps <= len(allocation.pages) * pool.page_size
            or sequence.num_scheduled <= len(sequence.tokens)
            or pool.grow(allocation, sequence.num_scheduled + steps)
            for sequence in self.running
            if (allocation := sequence.allocation)
        )


@dataclass(slots=True)
class TimedStep:
    spans: int
    seconds: float
    growth: float  # seconds added by each repeat of the step, as its contexts grow
    end: float
    is_over: bool = False

    def done(self) -> bool:
        return self.is_over

    def result(self) -> StepResult:
        return StepResult([0] * self.spans)


class TimedLinks:
    """The KV transfer links. Each node has one; a write occupies both of its ends, so writes queue up."""

    def __init__(self, profile: DeviceProfile) -> None:
        self.slots: dict[str, MetadataSlots] = {}  # by node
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


class TimedDevice:
    """A node's only rank. Steps and writes take as long as the profile says, and nothing is computed."""

    def __init__(
        self,
        name: str,
        clock: VirtualClock,
        profile: DeviceProfile,
        scheduler: FastForwardScheduler,
        links: TimedLinks,
        wake: Callable[[], None],
    ) -> None:
        self.consensus = TaskConsensus(0, lambda rows: rows)
        self._name, self._clock, self._scheduler, self._links, self._wake = name, clock, scheduler, links, wake
        self._times, self._page_bytes = profile.steps, profile.token_bytes * scheduler.pool.page_size
        self._steps: deque[TimedStep] = deque()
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

    def next_step_end(self, fast_forward: bool) -> float:
        """The time when the next step ends that the loop must see. Called after each loop iteration."""
        if not self._steps:
            return inf
        self._repeats = repeats = self._scheduler.skippable_steps() if fast_forward else 0
        first = self._steps[0]
        return first.end + repeats * (first.seconds + first.growth * (repeats + 1) / 2)

    def all_responsive(self) -> bool:
        return True

    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> TimedStep:
        start = self._steps[-1].end if self._steps else self._clock.now
        spans = [(span.start, len(span.tokens)) for span in plan]
        seconds = self._times.seconds(StepWork.of(spans))
        growth = self._times.seconds(StepWork.of([(first + length, length) for first, length in spans])) - seconds
        self._steps.append(step := TimedStep(len(plan), seconds, growth, start + seconds))
        for push in pushes:
            landed = self._links.write(
                (self._name, push.peer), len(push.source.main) * self._page_bytes, start, step.end
            )
            self._finish(push, landed - self._clock.now)
        return step

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> TimedStep:
        raise NotImplementedError("a profile has no times for deferred sampling or page copies")

    def execute(self, order: AsyncOrder) -> None:
        if isinstance(order, WriteMetadata):
            metadata = SlotHeader(order.room, order.token_count, order.cached_tokens)
            self._links.slots[order.peer].write(order.slot, 0, metadata, order.first_tokens)
            self._finish(order, self._links.write_seconds)
        elif isinstance(order, VerifyTransfer):
            self.consensus.add(order, TaskProgress(over=True))

    def agree_on_tasks(self) -> list[TaskOutcome]:
        return self.consensus.agree() if self.consensus.waits_for_others else []

    def _finish(self, task: RankTask, seconds: float) -> None:
        def finish() -> None:
            progress.over = True
            self._wake()

        self.consensus.add(task, progress := TaskProgress())
        self._clock.after(seconds, finish)


class _UncheckedLimits(SchedulerLimits):
    def rejection_reason(self, tokens: list[int], new_tokens: int, options: SequenceOptions | None) -> str | None:
        """Skips validation: the token ids are synthetic, and the router has checked the length."""
        return None


class TimedNode(SimulatedNode):
    def __init__(
        self,
        network: SimulatedNetwork,
        links: TimedLinks,
        profile: DeviceProfile,
        role: RoleName,
        number: int,
        publish: Callable[[str, list[CacheChange]], None],
        exact: bool,
    ) -> None:
        record = _node_record(profile, role, f"{role}-{number}")
        name = record.incarnation
        pool = PagePool(profile.pool_tokens // profile.page_size, profile.page_size, profile.max_sequences)
        limits = (SchedulerLimits if exact else _UncheckedLimits)(
            vocab_size=VOCAB_SIZE,
            max_tokens=record.max_tokens,
            step_tokens=profile.step_tokens,
            reserved_tokens=_DEFAULTS.reserved_decode_tokens,
        )
        self.scheduler = FastForwardScheduler(pool, limits)
        self._device = TimedDevice(name, network.clock, profile, self.scheduler, links, self.wake)
        self._fast_forwards = role == "decode" and not exact  # a prefill node has writes to start with each step
        links.slots[name] = slots = MetadataSlots(np.zeros((1, pool.slots, SLOT_BYTES), np.uint8))
        policy = DecodeConfig(
            capacity=record.capacity,
            local_prefill_below=record.local_prefill_below,
            checksum=False,
            silence_seconds=SILENCE_SECONDS,
            quarantine_seconds=_DEFAULTS.quarantine_seconds,
            quarantine_limit=_DEFAULTS.quarantine_limit,
        )
        super().__init__(
            network,
            record,
            scheduler=self.scheduler,
            slots=slots,
            ranks=self._device,
            policy=policy,
            publish=partial(publish, name),
            report_seconds=REPORT_SECONDS if exact else inf,  # periodic reports decide nothing
        )

    def _iterate(self, events: list[NodeEvent]) -> None:
        """Sets no timer for deadlines, as the router's probes wake the loop often enough."""
        self._device.catch_up()
        wait = self.loop.run_once(events, self.clock.now)
        step_end = self._device.next_step_end(self._fast_forwards)
        has_work = wait == 0 or self._device.consensus.waits_for_others
        self.wake(WAKE_UP_SECONDS if has_work else step_end - self.clock.now + 1e-9)


def _node_record(profile: DeviceProfile, role: RoleName, name: str) -> NodeRecord:
    size, pages = profile.page_size, profile.pool_tokens // profile.page_size
    kv, slots = Region(0, size * profile.token_bytes, pages), Region(0, SLOT_BYTES, profile.max_sequences)
    return NodeRecord(
        id=name,
        incarnation=name,
        role=role,
        address="",
        url="",
        fingerprint=Fingerprint("", "", "", size, ""),
        max_tokens=min(profile.max_tokens, pages * size),
        ranks=(RankAddress(0, b"", (StoreAddress(0, ((kv,),), (slots,)),)),),
        capacity=profile.max_sequences + _DEFAULTS.max_queued,
        local_prefill_below=_DEFAULTS.local_prefill_below,
    )
