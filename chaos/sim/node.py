"""One incarnation of a node: the real step loop and role, on a modelled device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from chaos.sim.memory import HEADS, PAGE, VOCAB, Memory, mask_after
from chaos.sim.network import Endpoint
from chaos.sim.ranks import Ranks
from chaos.sim.watch import Watch
from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.role import DecodeRole
from kvrelay.faults import Faults
from kvrelay.node.loop import AGREE_SECONDS, Outlets, Role, StepLoop
from kvrelay.node.peers import EXIT_CHECK_SECONDS, Peers
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, RoleName
from kvrelay.protocol.events import Disconnected, Event, FindMask, MaskFound, PeerForgotten, PeerJoined, Send
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

if TYPE_CHECKING:
    from chaos.sim.world import World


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
    local_prefill_below: int = 0
    quarantine_seconds: float = 30
    drain_seconds: float = 30
    step_seconds: float = 0.02
    faults: str = ""
    failure_prob: float = 0
    timeouts: float = 0  # the share of writes that fail and land later


class WatchedScheduler(Scheduler):
    pool: Memory

    def adopt(self, sequence: Sequence, firsts: StepResult) -> None:
        assert sequence.holding is not None
        self.pool.verify(sequence.holding.pages, sequence.tokens, "is decoded")
        super().adopt(sequence, firsts)


class Node:
    def __init__(self, world: "World", name: str, host: str, spec: Spec) -> None:
        self.world, self.name, self.host, self.spec = world, name, host, spec
        self.started, self.vanished = world.clock.now, False
        width = max(1, HEADS // spec.tp)
        self.heads = [range(first := rank * HEADS // spec.tp, first + width) for rank in range(spec.tp)]
        self.memory = Memory(spec.pages, spec.slots, spec.weights, self.heads)
        self.slots = [SlotTable(np.zeros((width, spec.slots, SLOT_BYTES), np.uint8)) for _ in self.heads]
        self._set_faults(spec.failure_prob)
        self.record = self._record()
        limits = Limits(VOCAB, self.memory.capacity, spec.step_tokens, spec.reserved_tokens)
        self.scheduler = WatchedScheduler(self.memory, limits)
        self.role = self._role()
        self.ranks, self.endpoint = Ranks(self), Endpoint(name, host, self.post)
        self.peers = Peers(self.record, self._has_exited, self.post)
        self.loop = StepLoop(
            self.role,
            self.scheduler,
            self.ranks,
            Outlets(self._send, self._find_mask, lambda _: None),
            spec.drain_seconds,
        )
        self._events: list[Event] = []
        self._due = float("inf")  # of the next turn
        self.watch = Watch(self)
        world.network.plug(self.endpoint)
        world.clock.every(EXIT_CHECK_SECONDS, self.peers.check_exits, self.endpoint.process)

    @property
    def alive(self) -> bool:
        return self.endpoint.process.alive

    def kill(self, vanish: bool = False) -> None:
        """If its host vanishes too, nobody ever gets proof that it has exited."""
        self.ranks.process.alive, self.vanished = False, vanish
        self.world.network.unplug(self.endpoint, silently=vanish)
        self.world.ended(self)

    def freeze(self, seconds: float, but_the_loop: bool = False) -> None:
        for process in [self.ranks.process] + ([] if but_the_loop else [self.endpoint.process]):
            process.frozen_until = self.world.clock.now + seconds
        self.world.network.trouble(seconds, self.host)

    def sicken(self, seconds: float) -> None:
        """It answers probes, but fails every hand-off."""
        self._set_faults(failure_prob=1)
        self.world.clock.after(seconds, lambda: self._set_faults(self.spec.failure_prob))
        self.world.network.trouble(seconds, self.host)

    def post(self, event: Event) -> None:
        match event:
            case PeerJoined(record) if record.role == "prefill":
                self.endpoint.dialled.add(record.incarnation)
            case PeerForgotten(peer):
                self.endpoint.dialled.discard(peer)
        self._events.append(event)
        self.wake()

    def wake(self, seconds: float = 0.0002) -> None:
        def turn_if_due() -> None:
            if self._due <= self.world.clock.now:
                self._turn()

        if self.world.clock.now + seconds < self._due:
            self._due = self.world.clock.now + seconds
            self.world.clock.after(seconds, turn_if_due, self.endpoint.process)

    def _turn(self) -> None:
        events, self._events, self._due = self._events, [], float("inf")
        with self.watch.turn(events):
            wait = self.loop.turn(events, self.world.clock.now)
        if wait is None:
            self.world.clock.note(self.name, "exits", self.loop.cause)
            self.kill()
        else:
            self.wake(0.25 if wait == AGREE_SECONDS else max(wait, 0.0002))  # here the other ranks ring

    def _send(self, action: Send) -> None:
        self.watch.sent(action)
        if not self.world.network.send(self.endpoint, action.peer, action.message):
            self.post(Disconnected(action.peer))

    def _find_mask(self, order: FindMask) -> None:
        """Most come within a step, and some do not."""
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

    def _record(self) -> NodeRecord:
        spec, name = self.spec, self.name
        kv, slots = (Region(0, 1, spec.pages),), (Region(0, SLOT_BYTES, spec.slots),)
        ranks = tuple(RankAddress(0, name.encode(), h.start, (kv * len(h),), slots * len(h)) for h in self.heads)
        fingerprint = Fingerprint(str(spec.weights), "", "float32", PAGE, "model")
        capacity = spec.slots + spec.queued
        return NodeRecord(self.host, name, spec.role, "", "", fingerprint, self.memory.capacity, ranks, capacity)

    def _role(self) -> Role:
        spec = self.spec
        if spec.role == "prefill":
            return PrefillRole(self.scheduler, False, self.faults[0], self.world.silence_seconds)
        timing = self.world.silence_seconds, spec.quarantine_seconds
        policy = Policy(self.record.capacity, spec.local_prefill_below, False, *timing, quarantine_limit=0.25)
        return DecodeRole(self.scheduler, self.slots[0], self.record.page_bytes, policy)
