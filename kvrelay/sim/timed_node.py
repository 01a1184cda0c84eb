"""A simulated node that computes nothing, and takes as long over steps and KV writes as a device profile says."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf

import numpy as np

from kvrelay.bench.profile import DeviceProfile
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
    TierCopy,
    VerifyTransfer,
    WriteMetadata,
)
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.pages import CacheChange, PageSet
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.scheduler.graph_rows import mixed_graph_rows
from kvrelay.scheduler.sequence import SchedulerLimits
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult
from kvrelay.scheduler.step_cost import StepWork
from kvrelay.scheduler.tier_copies import TierConfig
from kvrelay.settings import NodeSettings
from kvrelay.sim.cluster import WAKE_UP_SECONDS, SimulatedNetwork, SimulatedNode, VirtualClock
from kvrelay.sim.fast_forward import FastForwardScheduler
from kvrelay.sim.links import TimedLinks
from kvrelay.sim.lockstep import QueuedStep, TimedLockstep
from kvrelay.sim.pipeline import TimedPipeline
from kvrelay.transfer.layout import SLOT_BYTES, MetadataSlots, SlotHeader

_VOCAB_SIZE = 2**31 - 1
_HOST_BYTES_PER_SECOND = 54e9  # each way between a device and pinned memory, as measured on an H100
_DEFAULTS = NodeSettings()


@dataclass(slots=True)
class TimedStep:
    spans: int
    seconds: float
    growth: float  # seconds added by each repeat of the step, as its contexts grow
    end: float
    token: int | None = None  # once it is over

    def done(self) -> bool:
        return self.token is not None

    def result(self) -> StepResult:
        assert self.token is not None
        return StepResult([self.token] * self.spans)


@dataclass(slots=True)
class SimulatedHardware:
    """What the devices of one cluster share."""

    links: TimedLinks | None
    slots: dict[str, MetadataSlots] = field(default_factory=dict)  # by node
    # When each step has ended. A step samples its own index here, so a sequence's tokens tell when they were made.
    step_ends: list[float] = field(default_factory=list)


class TimedDevice:
    """A node's only rank. Steps and writes take as long as the profile says, and nothing is computed."""

    def __init__(
        self,
        name: str,
        clock: VirtualClock,
        profile: DeviceProfile,
        scheduler: FastForwardScheduler,
        hardware: SimulatedHardware,
        wake: Callable[[], None],
        lockstep: TimedLockstep | None,
    ) -> None:
        self.consensus = TaskConsensus(0, lambda rows: rows)
        self._name, self._clock, self._scheduler, self._wake = name, clock, scheduler, wake
        self._hardware, self._lockstep = hardware, lockstep
        self._times, self._page_bytes = profile.steps, profile.token_bytes * scheduler.pool.page_size
        self._pipeline = TimedPipeline(scheduler.limits.stages, profile) if scheduler.limits.stages > 1 else None
        self._steps: deque[TimedStep] = deque()
        self._repeats = 0
        self._copied_at = {"load": 0.0, "save": 0.0}  # when the last copy from or to host memory ends

    def catch_up(self) -> None:
        """Completes the steps whose time is over, and accounts for skipped ones. Called before each loop iteration."""
        now, steps, ends = self._clock.now, self._steps, self._hardware.step_ends
        if self._repeats and steps[0].end <= now:
            first, second = steps
            before, seconds, growth = len(ends), 0.0, first.growth
            while len(ends) < before + self._repeats and first.end <= now:
                ends.append(first.end)
                seconds += first.seconds
                first.seconds += growth
                first.end += first.seconds
            second.seconds = first.seconds + growth
            second.end = first.end + second.seconds
            self._scheduler.skip(range(before, len(ends)), seconds)
        while steps and steps[0].end <= now:
            step = steps.popleft()
            step.token = len(ends)
            ends.append(step.end)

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
        seconds = self._seconds(spans)
        growth = self._seconds([(first + length, length) for first, length in spans]) - seconds
        self._steps.append(step := TimedStep(len(plan), seconds, growth, end=inf))
        writes = [(push, self._begin(push)) for push in pushes]

        def place(*by_stage: tuple[float, float]) -> None:
            step.end = by_stage[-1][1]
            for push, on_landed in writes:
                size, on_stage_landed = self._size(push.source) // len(by_stage), _after(len(by_stage), on_landed)
                for stage, times in enumerate(by_stage):  # each has a link of its own
                    route = f"{self._name}/{stage}" if stage else self._name, push.peer
                    self._links.write_during_step(route, size, *times, on_stage_landed)
            if self._lockstep:
                self._wake()

        rows = sum(length for _, length in spans)
        if self._lockstep:
            self._lockstep.launch(self._name, QueuedStep(rows, seconds, lambda begin, end: place((begin, end))))
        elif self._pipeline:
            place(*self._pipeline.launch(self._clock.now, rows, seconds))
        else:
            place((start, start + seconds))
        return step

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> TimedStep:
        raise NotImplementedError("a profile has no times for deferred sampling or page copies")

    def execute(self, order: AsyncOrder) -> None:
        match order:
            case PushPages():
                self._links.write((self._name, order.peer), self._size(order.source), self._begin(order))
            case WriteMetadata():
                metadata = SlotHeader(order.room, order.token_count, order.cached_tokens)
                self._hardware.slots[order.peer].write(order.slot, 0, metadata, order.first_tokens)
                self._links.write((self._name, order.peer), SLOT_BYTES, self._begin(order))
            case VerifyTransfer():
                self.consensus.add(order, TaskProgress(over=True))
            case TierCopy(kind, host, pages):
                now = self._clock.now
                self._copied_at[kind] = max(now, self._copied_at[kind]) + self._size(pages) / _HOST_BYTES_PER_SECOND
                self._clock.after(self._copied_at[kind] - now, self._begin(order, len(host)))

    def agree_on_tasks(self) -> list[TaskOutcome]:
        return self.consensus.agree() if self.consensus.waits_for_others else []

    @property
    def _links(self) -> TimedLinks:
        assert self._hardware.links is not None
        return self._hardware.links

    def _seconds(self, spans: list[tuple[int, int]]) -> float:
        work, sizes = StepWork.of(spans), self._scheduler.limits.mixed_graph_rows
        if work.pairs and (size := bisect_left(sizes, work.rows)) < len(sizes):
            work = work._replace(rows=sizes[size])
        return self._times.seconds(work)

    def _size(self, pages: PageSet) -> int:
        return len(pages.main) * self._page_bytes

    def _begin(self, task: RankTask, pages: int = 0) -> Callable[[], None]:
        """Starts a task, and returns the function that ends it."""

        def finish() -> None:
            progress.over = True
            self._wake()

        self.consensus.add(task, progress := TaskProgress(pages=pages))
        return finish


def _after(calls: int, function: Callable[[], None]) -> Callable[[], None]:
    """A function that calls `function` once it has itself been called so many times."""
    numbers = count(1)
    return lambda: function() if next(numbers) == calls else None


class _UncheckedLimits(SchedulerLimits):
    def rejection_reason(self, tokens: list[int], new_tokens: int, options: SequenceOptions | None) -> str | None:
        """Skips validation: the token ids are synthetic, and the router has checked the length."""
        return None


class TimedNode(SimulatedNode):
    def __init__(
        self,
        network: SimulatedNetwork,
        hardware: SimulatedHardware,
        profile: DeviceProfile,
        role: RoleName,
        number: int,
        publish: Callable[[str, list[CacheChange]], None],
        *,
        exact: bool,
        target_itl: float | None = None,
        auto_role: bool = False,
        lockstep: TimedLockstep | None = None,
        stages: int = 1,
    ) -> None:
        """`target_itl` is in ms. With `lockstep`, this is one replica of a data-parallel node."""
        record = _node_record(profile, role, f"{role}-{number:04}", auto_role)
        name = record.incarnation
        pool = PagePool(profile.pool_tokens // profile.page_size, profile.page_size, profile.max_sequences)
        graph_rows = mixed_graph_rows(profile.step_tokens, bool(target_itl)) if profile.pads_steps else ()
        limits = (SchedulerLimits if exact else _UncheckedLimits)(
            vocab_size=_VOCAB_SIZE,
            max_tokens=record.max_tokens,
            step_tokens=profile.step_tokens,
            reserved_tokens=_DEFAULTS.reserved_decode_tokens,
            target_itl=target_itl and target_itl / 1000,
            stages=stages,
            spread_steps=profile.spread_steps if stages == 1 else 1,
            mixed_graph_rows=graph_rows,
        )
        host_pages = profile.host_tokens // profile.page_size
        self.scheduler = FastForwardScheduler(
            pool, limits, TierConfig(host_pages, "write_back") if host_pages else None
        )
        self._device = TimedDevice(name, network.clock, profile, self.scheduler, hardware, self.wake, lockstep)
        # A prefill node has writes to start with each step, and a replica's steps depend on the others'.
        self._fast_forwards = role == "decode" and not (exact or lockstep)
        hardware.slots[name] = slots = MetadataSlots(np.zeros((1, pool.slots, SLOT_BYTES), np.uint8))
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


def _node_record(profile: DeviceProfile, role: RoleName, name: str, auto_role: bool) -> NodeRecord:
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
        prefills_for_peers=auto_role,
    )
