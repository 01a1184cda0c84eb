"""A router without its HTTP side: the real dispatcher, on the simulated network."""

from collections.abc import Iterator
from functools import partial

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import CacheChange, Disconnected
from kvrelay.protocol.liveness import PROBE_SECONDS, SILENCE_SECONDS
from kvrelay.protocol.messages import Message
from kvrelay.router.routing.dispatch import Dispatcher
from kvrelay.router.routing.roster import Roster, ServedModel
from kvrelay.settings import PairingPolicy, RouterSettings
from kvrelay.sim.network import LATENCY, Endpoint, Network

MAX_ATTEMPTS = RouterSettings.max_attempts


class SimulatedRouter:
    """A router without its HTTP side: the real dispatcher, on the simulated network."""

    def __init__(
        self,
        network: Network,
        name: str,
        rooms: Iterator[int],
        silence_seconds: float = SILENCE_SECONDS,
        policy: PairingPolicy = RouterSettings.pairing,
        served: ServedModel | None = None,
    ) -> None:
        self._network, self._clock = network, network.clock
        self.roster = Roster(self, silence_seconds, served=served)
        self.dispatcher = Dispatcher(self.roster, "", MAX_ATTEMPTS, rooms.__next__, lambda: self._clock.now, policy)
        self.endpoint = Endpoint(name, name, self.dispatcher.handle)
        network.plug(self.endpoint)
        self._clock.every(PROBE_SECONDS, self.dispatcher.tick, self.endpoint.process)

    def hear_of(self, node: str, changes: list[CacheChange]) -> None:
        """Stands in for a node's stream of KV events."""
        self._clock.after(LATENCY, partial(self.roster.index.note, node, changes), self.endpoint.process)

    def dial(self, node: NodeRecord) -> None:
        self.endpoint.dialled.add(node.incarnation)

    def hang_up(self, node: str) -> None:
        self.endpoint.dialled.remove(node)

    def send(self, node: str, message: Message) -> None:
        if not self._network.send(self.endpoint, node, message):
            self._clock.after(0, partial(self.dispatcher.handle, Disconnected(node)), self.endpoint.process)
