"""The parts of a simulated cluster: a virtual clock, a network, and the real node and router logic driven by them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

import msgspec

from kvrelay.decode_node.prealloc_queue import DecodeConfig
from kvrelay.decode_node.role import DecodeRole
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.interfaces import LoopOutputs, RankExecutor, Role
from kvrelay.node.loop import REPORT_SECONDS, StepLoop
from kvrelay.prefill_node import PrefillRole
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import ComputeMask, Disconnected, NodeEvent, PeerForgotten, PeerJoined, Received, Send
from kvrelay.protocol.liveness import PROBE_SECONDS, SILENCE_SECONDS
from kvrelay.protocol.messages import Message, NodeReport
from kvrelay.protocol.pages import CacheChange
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.roster import ExpectedModel, NodeRegistry
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import PairingPolicy, RouterSettings
from kvrelay.transfer.layout import MetadataSlots

NETWORK_LATENCY = 0.0002
WAKE_UP_SECONDS = 0.0002  # from an event to the loop iteration that sees it
MAX_ATTEMPTS = RouterSettings.max_attempts


@dataclass(eq=False, slots=True)
class SimulatedProcess:
    """The owner of scheduled actions. It can be frozen or killed."""

    alive: bool = True
    frozen_until: float = -inf


class VirtualClock:
    """A discrete-event clock."""

    def __init__(self, on_trace: Callable[[str], None] | None = None) -> None:
        self.now = 0.0
        self._on_trace = on_trace
        self._events: list[tuple[float, int, SimulatedProcess | None, Callable[[], object]]] = []
        self._order = count()

    def after(self, seconds: float, action: Callable[[], object], process: SimulatedProcess | None = None) -> None:
        """Schedules an action. It is delayed while its process is frozen, and dropped if its process has died."""
        heappush(self._events, (self.now + seconds, next(self._order), process, action))

    def every(self, seconds: float, action: Callable[[], object], process: SimulatedProcess | None = None) -> None:
        def again() -> None:
            action()
            self.after(seconds, again, process)

        self.after(seconds, again, process)

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, process, action = heappop(self._events)
            if process and process.frozen_until > self.now:
                heappush(self._events, (process.frozen_until, next(self._order), process, action))
            elif not process or process.alive:
                action()
        self.now = end

    def trace(self, *words: object) -> None:
        """Adds a line to the event trace, if one is being printed."""
        if self._on_trace:
            self._on_trace(" ".join(map(str, [f"{self.now:9.4f}", *words])))


@dataclass(eq=False, slots=True)
class SimulatedEndpoint:
    """One incarnation on the network. Its successor has the same `host`, which stands for address and port."""

    name: str
    host: str
    on_event: Callable[[Received | Disconnected], None]
    process: SimulatedProcess = field(default_factory=SimulatedProcess)
    dialled: set[str] = field(default_factory=set)


class SimulatedNetwork:
    """Delivers messages in order, after a fixed latency."""

    def __init__(self, clock: VirtualClock) -> None:
        self.clock = clock
        self._by_name: dict[str, SimulatedEndpoint] = {}
        self._by_host: dict[str, SimulatedEndpoint] = {}

    def attach(self, endpoint: SimulatedEndpoint) -> None:
        self._by_name[endpoint.name] = self._by_host[endpoint.host] = endpoint

    def send(self, sender: SimulatedEndpoint, peer: str, message: Message) -> bool:
        target = self._by_name[peer]
        if peer in sender.dialled:
            target = self._by_host[target.host]  # whoever has the port by now
        elif not target.process.alive or sender.name not in target.dialled:
            return False
        self._deliver(sender, peer, target, message)
        return True

    def _deliver(self, sender: SimulatedEndpoint, peer: str, target: SimulatedEndpoint, message: Message) -> None:
        if isinstance(message, NodeReport):  # the only message that its sender keeps mutating
            message = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=NodeReport)
        self.clock.after(NETWORK_LATENCY, partial(target.on_event, Received(sender.name, message)), target.process)


class SimulatedNode(ABC):
    """One incarnation of a node: the real step loop and role, driven by the virtual clock."""

    def __init__(
        self,
        network: SimulatedNetwork,
        record: NodeRecord,
        *,
        scheduler: Scheduler,
        slots: MetadataSlots,
        ranks: RankExecutor,
        policy: DecodeConfig,
        publish: Callable[[list[CacheChange]], None],
        drain_seconds: float = inf,
        faults: Faults = NO_FAULTS,
        report_seconds: float = REPORT_SECONDS,
        reconciler: NodeReconciler | None = None,
    ) -> None:
        self.reconciler = reconciler = reconciler or NodeReconciler()
        self.record, self.name, self.clock, self._network = record, record.incarnation, network.clock, network
        self.role: Role = (
            PrefillRole(scheduler, slots, record, policy, reconciler=reconciler, faults=faults)
            if record.role == "prefill"
            else DecodeRole(scheduler, slots, record, policy, reconciler=reconciler, faults=faults)
        )
        outlets = LoopOutputs(self._send, self._compute_mask, publish)
        self.loop = StepLoop(self.role, scheduler, ranks, outlets, drain_seconds, report_seconds, reconciler=reconciler)
        self.endpoint = SimulatedEndpoint(self.name, record.id, self.post)
        self._events: list[NodeEvent] = []
        self._due = inf  # when the next loop iteration runs
        network.attach(self.endpoint)

    def post(self, event: NodeEvent) -> None:
        match event:
            case PeerJoined(record) if record.takes_prefill_jobs:
                self.endpoint.dialled.add(record.incarnation)
            case PeerForgotten(peer):
                self.endpoint.dialled.discard(peer)
        self._events.append(event)
        self.wake()

    def wake(self, seconds: float = WAKE_UP_SECONDS) -> None:
        if self.clock.now + seconds < self._due:
            self._due = self.clock.now + seconds
            self.clock.after(seconds, self._iterate_if_due, self.endpoint.process)

    def _iterate_if_due(self) -> None:
        if self._due <= self.clock.now:
            events, self._events, self._due = self._events, [], inf
            self._iterate(events)

    @abstractmethod
    def _iterate(self, events: list[NodeEvent]) -> None:
        """Runs one loop iteration, and calls `wake` with the time of the next in case no event comes first."""

    def _compute_mask(self, order: ComputeMask) -> None:
        raise NotImplementedError("this node has no grammars")

    def _send(self, action: Send) -> None:
        if not self._network.send(self.endpoint, action.peer, action.message):
            self.post(Disconnected(action.peer))


class SimulatedRouter:
    """A router without its HTTP side: the real dispatcher, on the simulated network."""

    def __init__(
        self,
        network: SimulatedNetwork,
        name: str,
        rooms: Iterator[int],
        silence_seconds: float = SILENCE_SECONDS,
        policy: PairingPolicy = RouterSettings.pairing,
        served: ExpectedModel | None = None,
        target_ttft: float | None = None,
    ) -> None:
        self._network, self._clock = network, network.clock
        self.registry = NodeRegistry(self, silence_seconds, served=served)
        self.dispatcher = Dispatcher(
            self.registry, "", MAX_ATTEMPTS, rooms.__next__, lambda: self._clock.now, policy, target_ttft=target_ttft
        )
        self.endpoint = SimulatedEndpoint(name, name, self.dispatcher.handle)
        network.attach(self.endpoint)
        self._clock.every(PROBE_SECONDS, self.dispatcher.tick, self.endpoint.process)

    def publish_kv_events(self, node: str, changes: list[CacheChange]) -> None:
        """Stands in for a node's stream of KV events."""
        self._clock.after(NETWORK_LATENCY, partial(self.registry.index.note, node, changes), self.endpoint.process)

    def dial(self, node: NodeRecord) -> None:
        self.endpoint.dialled.add(node.incarnation)

    def hang_up(self, node: str) -> None:
        self.endpoint.dialled.remove(node)

    def send(self, node: str, message: Message) -> None:
        if not self._network.send(self.endpoint, node, message):
            self._clock.after(0, partial(self.dispatcher.handle, Disconnected(node)), self.endpoint.process)
