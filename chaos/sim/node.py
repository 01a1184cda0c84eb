"""A simulated node that faults can be injected into, with page contents and invariant checks on every iteration."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from chaos.sim.invariants import InvariantChecker
from chaos.sim.memory import HEADS, PAGE, VOCAB, CheckedPool, mask_after
from chaos.sim.ranks import Ranks
from chaos.sim.router import SERVED
from kvrelay.decode_node.handoffs import DecodeConfig
from kvrelay.faults import Faults
from kvrelay.kvcache.state_pool import RetentionPolicy, StatePool
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.loop import CONSENSUS_POLL_SECONDS
from kvrelay.node.peers import EXIT_CHECK_SECONDS, PeerTracker
from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.directory import Fingerprint, ModelId, NodeRecord, RankAddress, Region, RoleName, StoreAddress
from kvrelay.protocol.events import CacheChange, ComputeMask, MaskReady, NodeEvent, Send
from kvrelay.scheduler.limits import SchedulerLimits, SpecConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.sim.cluster import WAKE_UP_SECONDS, SimulatedNode
from kvrelay.transfer.metadata import SLOT_BYTES, MetadataSlots

if TYPE_CHECKING:
    from chaos.sim.world import World

_WINDOW = 7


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
    tail: Literal["window", "state"] | None = None  # of the model
    spare_tail_pages: int = 0  # beyond what one prompt needs
    model: ModelId = SERVED.model

    def state_pool(self) -> StatePool | None:
        reach = RetentionPolicy(PAGE, self.step_tokens, _WINDOW if self.tail == "window" else None)
        return StatePool(reach.quota(self.pages, is_prompt=True) + self.spare_tail_pages, reach) if self.tail else None


class CheckedScheduler(Scheduler):
    pool: CheckedPool

    def adopt(self, sequence: Sequence, first_tokens: StepResult) -> None:
        assert sequence.allocation is not None
        self.pool.verify(sequence.allocation.pages, sequence.tokens, "is decoded")
        super().adopt(sequence, first_tokens)


class Node(SimulatedNode):
    def __init__(self, world: "World", name: str, host: str, spec: Spec) -> None:
        self.world, self.host, self.spec = world, host, spec
        self.started, self.vanished = world.clock.now, False
        width = max(1, HEADS // spec.tp)
        self.heads = [range(first := rank * HEADS // spec.tp, first + width) for rank in range(spec.tp)]
        self.memory = CheckedPool(spec.pages, spec.slots, spec.weights, self.heads, spec.state_pool())
        self.slots = [MetadataSlots(np.zeros((width, spec.slots, SLOT_BYTES), np.uint8)) for _ in self.heads]
        self._set_faults(spec.failure_prob)
        record = self._record(name)
        limits = SchedulerLimits(
            VOCAB, self.memory.capacity, spec.step_tokens, spec.reserved_tokens, spec_config=spec.spec_config
        )
        self.scheduler = CheckedScheduler(self.memory, limits)
        self.ranks = Ranks(self)
        policy = DecodeConfig(
            capacity=record.capacity,
            local_prefill_below=spec.local_prefill_below,
            checksum=False,
            silence_seconds=world.silence_seconds,
            quarantine_seconds=spec.quarantine_seconds,
            quarantine_limit=0.25,
        )
        super().__init__(
            world.network,
            record,
            scheduler=self.scheduler,
            slots=self.slots[0],
            ranks=self.ranks,
            policy=policy,
            publish=self._publish,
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

    def _publish(self, changes: list[CacheChange]) -> None:
        for router in self.world.routers:
            router.publish_kv_events(self.name, changes)

    def _find_mask(self, order: ComputeMask) -> None:
        """Computes a grammar mask after a random delay, which is usually shorter than a step."""
        order.grammar_handle.matcher = (order.grammar_handle.matcher or []) + order.tokens
        found = MaskReady(order.room, order.grammar_handle, mask_after(order.grammar_handle.matcher))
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
        )
