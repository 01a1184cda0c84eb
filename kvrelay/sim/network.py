"""Carries real envelopes between simulated parts, in order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message
from kvrelay.sim.clock import Clock, Process

LATENCY = 0.0002


@dataclass(eq=False, slots=True)
class Endpoint:
    """One incarnation. Its successor has the same host, which stands for the address and port too."""

    name: str
    host: str
    on_event: Callable[[Received | Disconnected], None]
    process: Process = field(default_factory=Process)
    dialled: set[str] = field(default_factory=set)
    envelopes: Envelopes = field(init=False)

    def __post_init__(self) -> None:
        self.envelopes = Envelopes(self.name)


class Network:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._by_name: dict[str, Endpoint] = {}
        self._by_host: dict[str, Endpoint] = {}

    def plug(self, endpoint: Endpoint) -> None:
        self._by_name[endpoint.name] = self._by_host[endpoint.host] = endpoint

    def send(self, sender: Endpoint, peer: str, message: Message) -> bool:
        data, target = sender.envelopes.wrap(peer, message), self._by_name[peer]
        if peer in sender.dialled:
            target = self._by_host[target.host]  # whoever has the port by now
        elif not target.process.alive or sender.name not in target.dialled:
            return False
        self._carry(sender, target, message, partial(self._arrive, sender, peer, target, data))
        return True

    def _carry(self, sender: Endpoint, target: Endpoint, message: Message, arrive: Callable[[], object]) -> None:
        self.clock.after(LATENCY, arrive, target.process)

    def _arrive(self, sender: Endpoint, peer: str, target: Endpoint, data: bytes) -> bool:
        """Whether the message was taken."""
        events = target.envelopes.open(sender.name, data)
        for event in events:
            self.clock.note(target.name, "gets", event)
            target.on_event(event)
        return bool(events)
