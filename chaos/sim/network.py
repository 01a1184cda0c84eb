"""A simulated network of real envelopes that can lose, delay or duplicate messages, and can be partitioned."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random

from chaos.sim.violation import Violation
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected
from kvrelay.protocol.messages import Message
from kvrelay.sim.clock import Clock
from kvrelay.sim.network import Endpoint, Network

_LATENCY = 0.001
_MAX_DELAY_SECONDS = 1.0


class FaultyNetwork(Network):
    def __init__(self, clock: Clock, dice: Random) -> None:
        super().__init__(clock)
        self.mishaps = 0.0  # the share of messages that are lost, late or repeated
        self.mishapped = 0
        self.troubled: defaultdict[str, float] = defaultdict(lambda: -1e9)  # until when, by host
        self._dice = dice
        self._cuts: dict[frozenset[str], tuple[float, bool]] = {}  # until when, and whether it loses what is sent
        self._last_arrival: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._envelopes: dict[str, Envelopes] = {}

    def plug(self, endpoint: Endpoint) -> None:
        super().plug(endpoint)
        self._envelopes[endpoint.name] = Envelopes(endpoint.name)

    def send(self, sender: Endpoint, peer: str, message: Message) -> bool:
        if not (sent := super().send(sender, peer, message)):
            self._envelopes[sender.name].wrap(peer, message)  # an unsent message still uses up a sequence number
        return sent

    def unplug(self, endpoint: Endpoint, silently: bool) -> None:
        """Ends a process. Its peers see their connections close, unless `silently`: then its host has gone too."""
        endpoint.process.alive = False
        for other in self._by_host.values():
            if endpoint.name in other.dialled and not silently:
                self._in_order(endpoint, other, partial(other.on_event, Disconnected(endpoint.name)))

    def cut(self, one: str, other: str, seconds: float, lossy: bool = False) -> None:
        self._cuts[frozenset((one, other))] = self.clock.now + seconds, lossy
        self.trouble(seconds, one, other)

    def is_cut(self, one: str, other: str) -> bool:
        return self._cuts.get(frozenset((one, other)), (0, False))[0] > self.clock.now

    def trouble(self, seconds: float, *hosts: str) -> None:
        for host in hosts:
            self.troubled[host] = max(self.troubled[host], self.clock.now + seconds)

    def _carry(self, sender: Endpoint, peer: str, target: Endpoint, message: Message) -> None:
        data = self._envelopes[sender.name].wrap(peer, message)

        def arrive() -> None:
            for event in self._envelopes[target.name].open(sender.name, data):
                if target.name != peer:
                    raise Violation(7, f"{target.name} took a message that was meant for {peer}")
                self.clock.note(target.name, "gets", event)
                target.on_event(event)

        fault = self._dice.choice(["lost", "late", "repeated"]) if self._dice.random() < self.mishaps else None
        if fault:
            self.clock.note(fault, message)
            self.mishapped += 1
            self.trouble(_MAX_DELAY_SECONDS, sender.host, target.host)
        if fault in (None, "repeated"):
            self._in_order(sender, target, arrive)
        if fault in ("late", "repeated"):
            self.clock.after(self._dice.random() * _MAX_DELAY_SECONDS, arrive, target.process)

    def _in_order(self, sender: Endpoint, target: Endpoint, arrive: Callable[[], object]) -> None:
        now, channel = self.clock.now, (sender.name, target.name)
        healed, lossy = self._cuts.get(frozenset((sender.host, target.host)), (0, False))
        if healed <= now or not lossy:
            when = max(now + _LATENCY * (1 + self._dice.random()), healed, self._last_arrival[channel] + 1e-6)
            self._last_arrival[channel] = when
            self.clock.after(when - now, arrive, target.process)
