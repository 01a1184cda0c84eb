"""A simulated node that faults can be injected into: its loop, its ranks, and the checks of its invariants."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from math import inf
from random import Random
from typing import Protocol

import numpy as np

from chaos.sim.device import Device, pages_written_by
from chaos.sim.memory import HEADS, PAGE, VOCAB, CheckedPool, mask_after
from chaos.sim.network import FaultyNetwork
from chaos.sim.violation import Violation
from kvrelay.checkpoint.config import CacheSpec
from kvrelay.decode_node.prealloc_queue import DecodeConfig
from kvrelay.faults import Faults
from kvrelay.kvcache.groups import CacheGroup, RetentionPolicy
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.interfaces import AsyncOrder, TaskConsensus
from kvrelay.node.loop import CONSENSUS_POLL_SECONDS
from kvrelay.node.peers import EXIT_CHECK_SECONDS, PeerTracker
from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.directory import Fingerprint, ModelId, NodeRecord, RankAddress, Region, RoleName, StoreAddress
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import (
    ComputeMask,
    MaskReady,
    NodeEvent,
    PushPages,
    RankTask,
    Received,
    Send,
    TaskOutcome,
    TaskProgress,
    TierCopy,
    VerifyTransfer,
    WriteMetadata,
)
from kvrelay.protocol.messages import Abort, Fetch, NodeReport, Prefill, Probe, Refused, Submit
from kvrelay.protocol.pages import CacheChange, Pages
from kvrelay.router.routing.roster import ExpectedModel
from kvrelay.scheduler.fair_share import MAX_OVERFLOW
from kvrelay.scheduler.prefill_share import tenant_of
from kvrelay.scheduler.scheduler import Scheduler, audit
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence, SpecConfig, precedence
from kvrelay.scheduler.step import InterStepOps, StepPlan, StepResult
from kvrelay.scheduler.tier_copies import TierConfig, WritePolicy
from kvrelay.sim.cluster import WAKE_UP_SECONDS, SimulatedNode, SimulatedProcess, VirtualClock
from kvrelay.transfer.layout import SLOT_BYTES, MetadataSlots, SlotHeader, route_heads

SERVED = ExpectedModel(ModelId("served", "served", "served"), tokenizer="")
WINDOW, LONG_WINDOW, RECURRENT = CacheSpec("window", 7), CacheSpec("window", 18), CacheSpec("recurrent")


@dataclass(frozen=True, slots=True)
class Spec:
    """What a node is started with."""

    role: RoleName
    weights: int = 0
    tp: int = 1
    pages: int = 32
    slots: int = 8
    queued: int = 100
    step_tokens: int = 16
    reserved_tokens: int = 0
    local_prefill_below: int | None = 0
    quarantine_seconds: float = 30
    drain_seconds: float = 30
    step_seconds: float = 0.02
    faults: str = ""
    failure_prob: float = 0
    timeouts: float = 0  # the share of writes that fail and land later
    spec_config: SpecConfig | None = None
    state_specs: tuple[CacheSpec, ...] = ()  # of the model's cache groups with a state pool
    spare_tail_pages: int = 0  # beyond what one prompt needs
    awaited_tokens: int = 1024
    host_pages: int = 0
    write_policy: WritePolicy = "write_through"
    model: ModelId = SERVED.model
    fetches: bool = True
    prefills_for_peers: bool = False
    target_itl: float | None = None
    spread_steps: int = 1

    def tiers(self) -> TierConfig | None:
        parts = (1, *[2] * len(self.state_specs))
        grows = self.write_policy == "write_back"
        return TierConfig(self.host_pages, self.write_policy, parts=parts, grows=grows) if self.host_pages else None

    def state_groups(self) -> list[CacheGroup]:
        shared = RetentionPolicy(PAGE, self.step_tokens, speculates=self.spec_config is not None)
        policies = {spec: shared._replace(window=spec.window) for spec in self.state_specs}
        return [
            CacheGroup(spec, policy, policy.quota(self.pages, is_prompt=True) + self.spare_tail_pages)
            for spec, policy in policies.items()
        ]


class Environment(Protocol):
    """What nodes and routers see of the `World` that they run in."""

    clock: VirtualClock
    rng: Random
    network: FaultyNetwork
    silence_seconds: float
    incarnations: dict[str, "Node"]
    deaths: dict[str, float]
    rooms: Iterator[int]
    jobs_offered: int
    fetches: int

    def nodes(self, role: RoleName | None = None) -> list["Node"]: ...
    def ended(self, node: "Node") -> None: ...
    def publish_kv_events(self, node: str, changes: list[CacheChange]) -> None: ...


class CheckedScheduler(Scheduler):
    pool: CheckedPool

    def adopt(self, sequence: Sequence, first_tokens: StepResult) -> None:
        assert sequence.allocation is not None
        self.pool.verify(sequence.allocation.pages, sequence.tokens, "is decoded")
        super().adopt(sequence, first_tokens)


class Node(SimulatedNode):
    def __init__(self, world: Environment, name: str, host: str, spec: Spec) -> None:
        self.world, self.host, self.spec = world, host, spec
        self.started, self.vanished = world.clock.now, False
        width = max(1, HEADS // spec.tp)
        self.heads = [range(first := rank * HEADS // spec.tp, first + width) for rank in range(spec.tp)]
        self.memory = CheckedPool(spec.pages, spec.slots, spec.weights, self.heads, spec.state_groups())
        self.slots = [MetadataSlots(np.zeros((width, spec.slots, SLOT_BYTES), np.uint8)) for _ in self.heads]
        self._set_faults(spec.failure_prob)
        record = self._record(name)
        limits = SchedulerLimits(
            VOCAB,
            self.memory.capacity,
            spec.step_tokens,
            spec.reserved_tokens,
            spec_config=spec.spec_config,
            target_itl=spec.target_itl,
            awaited_tokens=spec.awaited_tokens,
            spread_steps=spec.spread_steps,
            spread_streams_per_prompt=0,  # these nodes seldom have many
            spare_rows=2,  # these two are scaled down, as the prompts are
            setback_tokens=2 * PAGE,
        )
        self.scheduler = CheckedScheduler(self.memory, limits, spec.tiers())
        if target := self.scheduler.itl_target:  # these steps' times ignore their size, so it would seldom cut a chunk
            fitting, rng = target.chunk, Random(name)
            target.chunk = lambda *each: min(fitting(*each), rng.randint(0, spec.step_tokens // 2))  # type: ignore[method-assign]
        self.ranks = Ranks(self)
        policy = DecodeConfig(
            capacity=record.capacity,
            local_prefill_below=spec.local_prefill_below,
            checksum=False,
            silence_seconds=world.silence_seconds,
            quarantine_seconds=spec.quarantine_seconds,
            quarantine_limit=0.25,
            fetches=spec.fetches,
        )
        super().__init__(
            world.network,
            record,
            scheduler=self.scheduler,
            slots=self.slots[0],
            ranks=self.ranks,
            policy=policy,
            publish=partial(world.publish_kv_events, name),
            drain_seconds=spec.drain_seconds,
            faults=self.faults[0],
            reconciler=NodeReconciler(spec.model.computation, WeightsVersion(str(spec.weights))),
        )
        self.peers, self.checker = PeerTracker(record, self._has_exited, self.post), InvariantChecker(self)
        world.clock.every(EXIT_CHECK_SECONDS, self.peers.check_exits, self.endpoint.process)

    @property
    def alive(self) -> bool:
        return self.endpoint.process.alive

    def kill(self, vanish: bool = False) -> None:
        """Ends the node. With `vanish` its host goes too, so no peer ever gets proof that it has exited."""
        self.ranks.process.alive, self.vanished = False, vanish
        self.world.network.unplug(self.endpoint, silently=vanish)
        self.world.ended(self)

    def freeze(self, seconds: float, ranks_only: bool = False) -> None:
        for process in [self.ranks.process] + ([] if ranks_only else [self.endpoint.process]):
            process.frozen_until = self.world.clock.now + seconds
        self.world.network.mark_disturbed(seconds, self.host)

    def fail_handoffs(self, seconds: float) -> None:
        """For `seconds`, the node answers probes but fails every hand-off."""
        self._set_faults(failure_prob=1)
        self.world.clock.after(seconds, lambda: self._set_faults(self.spec.failure_prob))
        self.world.network.mark_disturbed(seconds, self.host)

    def _iterate(self, events: list[NodeEvent]) -> None:
        with self.checker.iteration(events):
            wait = self.loop.run_once(events, self.world.clock.now)
        if wait is None:
            self.world.clock.trace(self.name, "exits", self.loop.restart_reason)
            self.kill()
        else:
            # here, finished tasks wake the loop
            self.wake(0.25 if wait == CONSENSUS_POLL_SECONDS else max(wait, WAKE_UP_SECONDS))

    def _send(self, action: Send) -> None:
        self.checker.sent(action)
        super()._send(action)

    def _compute_mask(self, order: ComputeMask) -> None:
        """Computes a grammar mask after a random delay, which is usually shorter than a step."""
        order.grammar_handle.matcher = (order.grammar_handle.matcher or []) + order.tokens
        output, allowed = order.grammar_handle.matcher, list(takewhile(bool, order.draft))  # a wrong draft token is 0
        masks = [mask_after(output + allowed[:count]) for count in range(1 + len(allowed))]
        found = MaskReady(order.room, order.grammar_handle, masks[0], draft_masks=tuple(masks[1:]))
        self.world.clock.after(self.world.rng.expovariate(200), lambda: self.post(found), self.endpoint.process)

    def _set_faults(self, failure_prob: float) -> None:
        spec, seed = self.spec, str(self.world.rng.random())
        self.faults = [Faults(spec.faults, failure_prob, seed, spec.role, rank, spec.tp) for rank in range(spec.tp)]

    def _has_exited(self, endpoint: bytes) -> bool:
        peer = self.world.incarnations[endpoint.decode()]
        return not (
            peer.alive or peer.vanished or peer.ranks.on_the_wire or self.world.network.is_cut(self.host, peer.host)
        )

    def _record(self, name: str) -> NodeRecord:
        spec = self.spec
        kv, slots = (Region(0, 1, spec.pages),), (Region(0, SLOT_BYTES, spec.slots),)
        stores = (StoreAddress(heads.start, (kv * len(heads),), slots * len(heads)) for heads in self.heads)
        ranks = tuple(RankAddress(0, name.encode(), (store,)) for store in stores)
        fingerprint = Fingerprint(spec.model.computation, "", "float32", PAGE, "model")
        return NodeRecord(
            id=self.host,
            incarnation=name,
            role=spec.role,
            address="",
            url="",
            fingerprint=fingerprint,
            max_tokens=self.memory.capacity,
            ranks=ranks,
            capacity=spec.slots + spec.queued,
            local_prefill_below=spec.local_prefill_below,
            model=spec.model,
            prefills_for_peers=spec.prefills_for_peers,
        )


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
    """A node's ranks: steps that take random times, and KV writes that land after random delays."""

    def __init__(self, node: Node) -> None:
        self.process = SimulatedProcess()  # apart from the loop's, as a rank can freeze alone
        self.on_the_wire = 0  # writes that will land even if this node dies
        self.timed_out: set[int] = set()  # rooms
        self._node, self._clock, self._rng = node, node.world.clock, node.world.rng
        self._minimum = np.empty(0)
        self._agreements = [TaskConsensus(rank, lambda _: self._minimum) for rank in range(node.spec.tp)]
        self.consensus = self._agreements[0]
        self._steps: deque[Step] = deque()
        self._device = Device(node.memory, self._rng)
        self._writes: defaultdict[tuple[int, str], deque[tuple[PushPages | WriteMetadata, TaskProgress, bool]]] = (
            defaultdict(deque)
        )

    def all_responsive(self) -> bool:
        return self.process.frozen_until <= self._clock.now

    def launch(self, plan: StepPlan, pushes: list[PushPages]) -> Step:
        written = pages_written_by(plan)
        writes = [write for push in pushes for write in self._writes_of(push)]
        return self._start(plan, written, writes)

    def launch_inter_step_ops(self, inter_step_ops: InterStepOps) -> Step:
        written = [destination for group, _, destination in inter_step_ops.copies if group == 0]
        if inter_step_ops.proposal:
            written = pages_written_by(inter_step_ops.proposal).tolist()
        return self._start(inter_step_ops, np.array(written, np.int32), [])

    def _start(self, plan: StepPlan | InterStepOps, written: Pages, writes: list[Callable[[], None]]) -> Step:
        self._steps.append(step := Step(plan, written, self._node.memory.page_generation[written].tolist(), writes))
        if len(self._steps) == 1:
            self._start_step()
        return step

    def execute(self, order: AsyncOrder) -> None:
        if isinstance(order, PushPages | WriteMetadata):
            for write in self._writes_of(order):
                write()
        elif isinstance(order, TierCopy):
            self._clock.after(self._rng.random() / 50, partial(self._copy_tiers, order, self._add(order)), self.process)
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

    def _copy_tiers(self, copy: TierCopy, parts: list[TaskProgress]) -> None:
        """Resizes the host cache, or saves or loads pages. Now and then that fails."""
        tiers, done = self._node.spec.tiers(), 0
        assert tiers is not None
        if copy.kind in ("grow", "trim"):
            done = copy.kept + 16 if copy.kind == "grow" else max(0, copy.kept - 16 * (self._rng.random() < 0.1))
        elif self._rng.random() < 0.95:
            done = self._node.memory.copy_tiers(copy, tiers.parts)
        for progress in parts:
            progress.pages = done
            self._finish(progress, None)

    def _start_step(self) -> None:
        seconds = self._node.spec.step_seconds / (20 if isinstance(self._steps[0].plan, InterStepOps) else 1)
        self._clock.after(seconds * (0.5 + self._rng.random()), self._end_step, self.process)

    def _end_step(self) -> None:
        step, memory = self._steps.popleft(), self._node.memory
        if memory.page_generation[step.written].tolist() != step.generation:
            raise Violation(3, f"a step of {self._node.name} wrote to a page that had been given up")
        device = self._device
        step.tokens = device.run_ops(step.plan) if isinstance(step.plan, InterStepOps) else device.run_step(step.plan)
        for write in step.writes:
            write()
        if self._steps:
            self._start_step()
        self._node.wake()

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
        times_out = self._rng.random() < node.spec.timeouts and node.world.network.writes_time_out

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

    def _copy(self, rank: int, task: PushPages | WriteMetadata, peer: Node) -> None:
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
                    ours, theirs = node.memory.copies[rank, head], peer.memory.copies[receiver, head]
                    for group, pages in enumerate(task.source.by_group):
                        theirs[group][task.destination.by_group[group]] = ours[group][pages]
                else:
                    metadata = SlotHeader(task.room, task.token_count, task.cached_tokens)
                    peer.slots[receiver].write(task.slot, index, metadata, task.first_tokens)


def _rooms(task: PushPages | WriteMetadata) -> list[int]:
    return task.rooms if isinstance(task, PushPages) else [task.room]


def _owner(sequence: Sequence) -> str | int:
    return tenant_of(sequence) or sequence.request


class InvariantChecker:
    """Checks the invariants of one node, around each loop iteration and on each message that it sends."""

    def __init__(self, node: Node) -> None:
        self._node, self._world = node, node.world
        self._promised: dict[int, tuple[Prefill | Fetch, list[int], str]] = {}  # by room: order, generations, writer
        self._unanswered = Counter[Sequence]()  # seconds
        self._quarantined_at: dict[Sequence, float] = {}
        self._next_check, self._offered, self._forks = 0.0, 0, set[int]()
        self.spent_at = -inf  # when the node last asked for a restart
        self._max_queued = node.record.capacity  # until some request or tenant may have several sequences

    @property
    def incoming(self) -> dict[int, Sequence]:
        """The sequences whose pages a peer may write to, by room."""
        return {room: handoff.sequence for room, handoff in self._node.role.handoffs.incoming.rooms.items()}

    def writer_of(self, room: int) -> Node:
        return self._world.incarnations[self._promised[room][2]]

    def still_holds(self, room: int) -> bool:
        job, generation, _ = self._promised[room]
        return self._generation(job) == generation

    def sent(self, action: Send) -> None:
        match action.message:
            case Prefill(room) | Fetch(room) as job:
                self._promised[room] = job, self._generation(job), action.peer
                self._world.jobs_offered += isinstance(job, Prefill)
                self._world.fetches += isinstance(job, Fetch)
            case Refused(status=429) if self._offered <= self._node.record.capacity:
                raise Violation(5, f"{self._node.name} answered 429 though it was not full")

    @contextmanager
    def iteration(self, events: list[NodeEvent]) -> Iterator[None]:
        node, messages = self._node, [event.message for event in events if isinstance(event, Received)]
        scheduler, was_spent = node.scheduler, node.role.restart_reason
        submits = [message for message in messages if isinstance(message, Submit)]
        self._offered = node.role.sequences + len(submits)
        self._forks |= {sibling.room for submit in submits for sibling in submit.siblings}
        if any(submit.request or submit.siblings or (submit.options and submit.options.tenant) for submit in submits):
            self._max_queued = MAX_OVERFLOW * node.record.capacity
        try:
            yield
            ownership = node.role.ownership()
            if not all(isinstance(message, Probe | NodeReport) for message in messages) or scheduler.running:
                audit(scheduler, ownership)
        except LeakError as error:
            raise Violation(2, f"on {node.name}, {error}") from error
        self._check_retractions(scheduler.retracted, scheduler.running)
        own = [sequence for sequence in ownership.live if not sequence.is_for_peer]
        if any(Abort(sequence.room) in messages for sequence in own):
            raise Violation(2, f"{node.name} goes on with a sequence that was aborted")
        if sum(not (each.admitted or each.room in self._forks) for each in own) > self._max_queued:
            raise Violation(5, f"{node.name} has more sequences than its queue holds")
        self._check_quarantine(was_spent)
        self._check_writers()

    def _check_retractions(self, retracted: list[Sequence], running: list[Sequence]) -> None:
        """A tenant or request may lose its later sequences to others, but its first only to one that came before it."""
        for out in retracted:
            others = [each for each in running + retracted if each is not out]
            is_first = not any(_owner(each) == _owner(out) and precedence(each) <= precedence(out) for each in others)
            if is_first and any(precedence(out) < precedence(kept) for kept in running):
                raise Violation(5, f"{self._node.name} retracted a sequence for one that came after it")

    def _check_quarantine(self, was_spent: str | None) -> None:
        node, now = self._node, self._world.clock.now
        self._quarantined_at = {s: self._quarantined_at.get(s, now) for s in self.incoming.values() if s.ended}
        longest = now - min(self._quarantined_at.values(), default=now)
        self.spent_at = now if node.role.restart_reason else self.spent_at
        if node.role.restart_reason and not was_spent and longest < node.spec.quarantine_seconds - 0.5:
            raise Violation(10, f"{node.name} asks for a restart before its pages are stuck")

    def _check_writers(self) -> None:
        node, now = self._node, self._world.clock.now
        if now < self._next_check:
            return
        self._next_check = now + 1
        entrusted = Counter(self.writer_of(room).name for room in self.incoming)
        if max(entrusted.values(), default=0) > max(1, node.spec.slots / 2):
            raise Violation(11, f"{node.name} has given most of its slots to one writer")
        waiting = [
            s for room, s in self.incoming.items() if not s.ended and self._is_unresponsive(self.writer_of(room))
        ]
        self._unanswered = Counter({sequence: self._unanswered[sequence] + 1 for sequence in waiting})
        if max(self._unanswered.values(), default=0) > self._world.silence_seconds + 2:
            raise Violation(6, f"{node.name} still waits for a writer that has long been silent")

    def _is_unresponsive(self, writer: Node) -> bool:
        if self._node.ranks.process.frozen_until > self._world.clock.now:
            return False  # it may be waiting for its own check
        frozen = writer.ranks.process.frozen_until > self._world.clock.now
        return frozen or not writer.alive or self._world.network.is_cut(self._node.host, writer.host)

    def _generation(self, job: Prefill | Fetch) -> list[int]:
        memory = self._node.memory
        return [memory.slot_generation[job.slot], *memory.page_generation[job.pages].tolist()]
