"""Carries real envelopes between hosts: in order, unless it is told to lose, delay or repeat some, or is cut."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from chaos.sim.clock import Clock, Process, Violation
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message

_LATENCY = 0.001
_LATENESS = 1.0  # at the most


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
    def __init__(self, clock: Clock, dice: Random) -> None:
        self.mishaps = 0.0  # the share of messages that are lost, late or repeated
        self.mishapped = 0
        self.troubled: defaultdict[str, float] = defaultdict(lambda: -1e9)  # until when, by host
        self._clock, self._dice = clock, dice
        self._by_name: dict[str, Endpoint] = {}
        self._by_host: dict[str, Endpoint] = {}
        self._cuts: dict[frozenset[str], tuple[float, bool]] = {}  # until when, and whether it loses what is sent
        self._last_arrival: defaultdict[tuple[str, str], float] = defaultdict(float)

    def plug(self, endpoint: Endpoint) -> None:
        self._by_name[endpoint.name] = self._by_host[endpoint.host] = endpoint

    def unplug(self, endpoint: Endpoint, silently: bool) -> None:
        """A process's connections are closed as it ends, unless its host goes with it."""
        endpoint.process.alive = False
        for other in self._by_host.values():
            if endpoint.name in other.dialled and not silently:
                self._carry(endpoint, other, lambda other=other: other.on_event(Disconnected(endpoint.name)))

    def cut(self, one: str, other: str, seconds: float, lossy: bool = False) -> None:
        self._cuts[frozenset((one, other))] = self._clock.now + seconds, lossy
        self.trouble(seconds, one, other)

    def is_cut(self, one: str, other: str) -> bool:
        return self._cuts.get(frozenset((one, other)), (0, False))[0] > self._clock.now

    def trouble(self, seconds: float, *hosts: str) -> None:
        for host in hosts:
            self.troubled[host] = max(self.troubled[host], self._clock.now + seconds)

    def send(self, sender: Endpoint, peer: str, message: Message) -> bool:
        data, target = sender.envelopes.wrap(peer, message), self._by_name[peer]
        if peer in sender.dialled:
            target = self._by_host[target.host]  # whoever has the port by now
        elif not target.process.alive or sender.name not in target.dialled:
            return False

        def arrive() -> None:
            for event in target.envelopes.open(sender.name, data):
                if target.name != peer:
                    raise Violation(7, f"{target.name} took a message that was meant for {peer}")
                self._clock.note(target.name, "gets", event)
                target.on_event(event)

        mishap = self._dice.choice(["lost", "late", "repeated"]) if self._dice.random() < self.mishaps else None
        if mishap:
            self._clock.note(mishap, message)
            self.mishapped += 1
            self.trouble(_LATENESS, sender.host, target.host)
        if mishap in (None, "repeated"):
            self._carry(sender, target, arrive)
        if mishap in ("late", "repeated"):
            self._clock.after(self._dice.random() * _LATENESS, arrive, target.process)
        return True

    def _carry(self, sender: Endpoint, target: Endpoint, arrive: Callable[..., None]) -> None:
        now, channel = self._clock.now, (sender.name, target.name)
        healed, lossy = self._cuts.get(frozenset((sender.host, target.host)), (0, False))
        if healed <= now or not lossy:
            when = max(now + _LATENCY * (1 + self._dice.random()), healed, self._last_arrival[channel] + 1e-6)
            self._last_arrival[channel] = when
            self._clock.after(when - now, arrive, target.process)
