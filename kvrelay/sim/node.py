"""One incarnation of a node: the real step loop and role, turned by the clock."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf

from kvrelay.decode_node.policy import Policy
from kvrelay.decode_node.role import DecodeRole
from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.node.contracts import Outlets, Ranks, Role
from kvrelay.node.loop import StepLoop
from kvrelay.node.reviews import REVIEW_SECONDS
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import CacheChange, Disconnected, Event, FindMask, PeerForgotten, PeerJoined, Send
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.sim.network import Endpoint, Network
from kvrelay.transfer.slot import SlotTable

WAKING_SECONDS = 0.0002  # from an event to the loop iteration that sees it


class SimulatedNode(ABC):
    """One incarnation of a node: the real step loop and role, driven by the virtual clock."""

    def __init__(
        self,
        network: Network,
        record: NodeRecord,
        *,
        scheduler: Scheduler,
        slots: SlotTable,
        ranks: Ranks,
        policy: Policy,
        publish: Callable[[list[CacheChange]], None],
        drain_seconds: float = inf,
        faults: Faults = NO_FAULTS,
        review_seconds: float = REVIEW_SECONDS,
    ) -> None:
        self.record, self.name, self.clock, self._network = record, record.incarnation, network.clock, network
        self.role: Role = (
            PrefillRole(scheduler, False, faults, policy.silence_seconds)
            if record.role == "prefill"
            else DecodeRole(scheduler, slots, record, policy)
        )
        outlets = Outlets(self._send, self._find_mask, publish)
        self.loop = StepLoop(self.role, scheduler, ranks, outlets, drain_seconds, review_seconds)
        self.endpoint = Endpoint(self.name, record.id, self.post)
        self._events: list[Event] = []
        self._due = inf  # when the next loop iteration runs
        network.plug(self.endpoint)

    def post(self, event: Event) -> None:
        match event:
            case PeerJoined(record) if record.role == "prefill":
                self.endpoint.dialled.add(record.incarnation)
            case PeerForgotten(peer):
                self.endpoint.dialled.discard(peer)
        self._events.append(event)
        self.wake()

    def wake(self, seconds: float = WAKING_SECONDS) -> None:
        if self.clock.now + seconds < self._due:
            self._due = self.clock.now + seconds
            self.clock.after(seconds, self._turn_if_due, self.endpoint.process)

    def _turn_if_due(self) -> None:
        if self._due <= self.clock.now:
            events, self._events, self._due = self._events, [], inf
            self._turn(events)

    @abstractmethod
    def _turn(self, events: list[Event]) -> None:
        """Runs one loop iteration, and calls `wake` with the time of the next in case no event comes first."""

    def _find_mask(self, order: FindMask) -> None:
        raise NotImplementedError("this node has no grammars")

    def _send(self, action: Send) -> None:
        if not self._network.send(self.endpoint, action.peer, action.message):
            self.post(Disconnected(action.peer))
