"""Carries messages between simulated parts, in order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message, Report
from kvrelay.sim.clock import Clock, Process

LATENCY = 0.0002


@dataclass(eq=False, slots=True)
class Endpoint:
    """One incarnation on the network. Its successor has the same `host`, which stands for address and port."""

    name: str
    host: str
    on_event: Callable[[Received | Disconnected], None]
    process: Process = field(default_factory=Process)
    dialled: set[str] = field(default_factory=set)


class Network:
    """Delivers messages in order, after a fixed latency."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._by_name: dict[str, Endpoint] = {}
        self._by_host: dict[str, Endpoint] = {}

    def plug(self, endpoint: Endpoint) -> None:
        self._by_name[endpoint.name] = self._by_host[endpoint.host] = endpoint

    def send(self, sender: Endpoint, peer: str, message: Message) -> bool:
        target = self._by_name[peer]
        if peer in sender.dialled:
            target = self._by_host[target.host]  # whoever has the port by now
        elif not target.process.alive or sender.name not in target.dialled:
            return False
        self._carry(sender, peer, target, message)
        return True

    def _carry(self, sender: Endpoint, peer: str, target: Endpoint, message: Message) -> None:
        if isinstance(message, Report):  # the only message that its sender keeps mutating
            message = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Report)
        self.clock.after(LATENCY, partial(target.on_event, Received(sender.name, message)), target.process)
