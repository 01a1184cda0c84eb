"""A simulated node that faults can be injected into, with page contents and invariant checks on every iteration."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from chaos.sim.memory import HEADS, PAGE, VOCAB, Memory, mask_after
from chaos.sim.ranks import Ranks
from chaos.sim.router import SERVED
from chaos.sim.watch import Watch
from kvrelay.decode_node.policy import Policy
from kvrelay.faults import Faults
from kvrelay.kvcache.reach import Reach
from kvrelay.kvcache.tail import TailPool
from kvrelay.node.loop import AGREE_SECONDS
from kvrelay.node.peers import EXIT_CHECK_SECONDS, Peers
from kvrelay.protocol.directory import Fingerprint, ModelId, NodeRecord, RankAddress, Region, RoleName, StoreAddress
from kvrelay.protocol.events import CacheChange, Event, FindMask, MaskFound, Send
from kvrelay.protocol.wishes import Weights
from kvrelay.scheduler.duty import Duty
from kvrelay.scheduler.limits import Guessing, Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.sim.node import WAKING_SECONDS, SimulatedNode
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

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
    guessing: Guessing | None = None
    tail: Literal["window", "state"] | None = None  # of the model
    spare_tail_pages: int = 0  # beyond what one prompt needs
    model: ModelId = SERVED.model

    def tails(self) -> TailPool | None:
        reach = Reach(PAGE, self.step_tokens, _WINDOW if self.tail == "window" else None)
        return TailPool(reach.quota(self.pages, is_prompt=True) + self.spare_tail_pages, reach) if self.tail else None


class WatchedScheduler(Scheduler):
    pool: Memory

    def adopt(self, sequence: Sequence, firsts: StepResult) -> None:
        assert sequence.holding is not None
        self.pool.verify(sequence.holding.pages, sequence.tokens, "is decoded")
        super().adopt(sequence, firsts)


class Node(SimulatedNode):
    def __init__(self, world: "World", name: str, host: str, spec: Spec) -> None:
        self.world, self.host, self.spec = world, host, spec
        self.started, self.vanished = world.clock.now, False
        width = max(1, HEADS // spec.tp)
        self.heads = [range(first := rank * HEADS // spec.tp, first + width) for rank in range(spec.tp)]
        self.memory = Memory(spec.pages, spec.slots, spec.weights, self.heads, spec.tails())
        self.slots = [SlotTable(np.zeros((width, spec.slots, SLOT_BYTES), np.uint8)) for _ in self.heads]
        self._set_faults(spec.failure_prob)
        record = self._record(name)
        limits = Limits(VOCAB, self.memory.capacity, spec.step_tokens, spec.reserved_tokens, guessing=spec.guessing)
        self.scheduler = WatchedScheduler(self.memory, limits)
        self.scheduler.duty = Duty(spec.model.computation, Weights(str(spec.weights)))
        self.ranks = Ranks(self)
        policy = Policy(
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
        )
        self.peers, self.watch = Peers(record, self._has_exited, self.post), Watch(self)
        world.clock.every(EXIT_CHECK_SECONDS, self.peers.check_exits, self.endpoint.process)

    @property
    def alive(self) -> bool:
        return self.endpoint.process.alive

    def kill(self, vanish: bool = False) -> None:
        """Ends the node. With `vanish` its host goes too, so no peer ever gets proof that it has exited."""
        self.ranks.process.alive, self.vanished = False, vanish
        self.world.network.unplug(self.endpoint, silently=vanish)
        self.world.ended(self)

    def freeze(self, seconds: float, but_the_loop: bool = False) -> None:
        for process in [self.ranks.process] + ([] if but_the_loop else [self.endpoint.process]):
            process.frozen_until = self.world.clock.now + seconds
        self.world.network.trouble(seconds, self.host)

    def sicken(self, seconds: float) -> None:
        """For `seconds`, the node answers probes but fails every hand-off."""
        self._set_faults(failure_prob=1)
        self.world.clock.after(seconds, lambda: self._set_faults(self.spec.failure_prob))
        self.world.network.trouble(seconds, self.host)

    def _turn(self, events: list[Event]) -> None:
        with self.watch.turn(events):
            wait = self.loop.turn(events, self.world.clock.now)
        if wait is None:
            self.world.clock.note(self.name, "exits", self.loop.cause)
            self.kill()
        else:
            # here, finished tasks wake the loop
            self.wake(0.25 if wait == AGREE_SECONDS else max(wait, WAKING_SECONDS))

    def _send(self, action: Send) -> None:
        self.watch.sent(action)
        super()._send(action)

    def _publish(self, changes: list[CacheChange]) -> None:
        for router in self.world.routers:
            router.hear_of(self.name, changes)

    def _find_mask(self, order: FindMask) -> None:
        """Computes a grammar mask after a random delay, which is usually shorter than a step."""
        order.guide.matcher = (order.guide.matcher or []) + order.tokens
        found = MaskFound(order.room, order.guide, mask_after(order.guide.matcher))
        self.world.clock.after(self.world.dice.expovariate(200), lambda: self.post(found), self.endpoint.process)

    def _set_faults(self, failure_prob: float) -> None:
        spec, seed = self.spec, str(self.world.dice.random())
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
