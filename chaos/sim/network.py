"""A simulated network of real envelopes that can lose, delay or duplicate messages, and can be partitioned."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random

from chaos.sim.violation import Violation
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected
from kvrelay.protocol.messages import Message
from kvrelay.sim.cluster import SimulatedEndpoint, SimulatedNetwork, VirtualClock

_LATENCY = 0.001
_MAX_DELAY_SECONDS = 1.0


class FaultyNetwork(SimulatedNetwork):
    def __init__(self, clock: VirtualClock, rng: Random) -> None:
        super().__init__(clock)
        self.message_fault_rate = 0.0  # the share of messages that are lost, late or repeated
        self.message_faults = 0
        self.writes_time_out = True  # as often as each node's `Spec` says
        self.disturbed_until: defaultdict[str, float] = defaultdict(lambda: -1e9)  # until when, by host
        self._rng = rng
        self._cuts: dict[frozenset[str], tuple[float, bool]] = {}  # until when, and whether it loses what is sent
        self._last_arrival: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._envelopes: dict[str, Envelopes] = {}

    def attach(self, endpoint: SimulatedEndpoint) -> None:
        super().attach(endpoint)
        self._envelopes[endpoint.name] = Envelopes(endpoint.name)

    def send(self, sender: SimulatedEndpoint, peer: str, message: Message) -> bool:
        if not (sent := super().send(sender, peer, message)):
            self._envelopes[sender.name].wrap(peer, message)  # an unsent message still uses up a sequence number
        return sent

    def unplug(self, endpoint: SimulatedEndpoint, silently: bool) -> None:
        """Ends a process. Its peers see their connections close, unless `silently`: then its host has gone too."""
        endpoint.process.alive = False
        for other in self._by_host.values():
            if endpoint.name in other.dialled and not silently:
                self._in_order(endpoint, other, partial(other.on_event, Disconnected(endpoint.name)))

    def cut(self, one: str, other: str, seconds: float, lossy: bool = False) -> None:
        self._cuts[frozenset((one, other))] = self.clock.now + seconds, lossy
        self.mark_disturbed(seconds, one, other)

    def is_cut(self, one: str, other: str) -> bool:
        return self._cuts.get(frozenset((one, other)), (0, False))[0] > self.clock.now

    def mark_disturbed(self, seconds: float, *hosts: str) -> None:
        for host in hosts:
            self.disturbed_until[host] = max(self.disturbed_until[host], self.clock.now + seconds)

    def _deliver(self, sender: SimulatedEndpoint, peer: str, target: SimulatedEndpoint, message: Message) -> None:
        data = self._envelopes[sender.name].wrap(peer, message)

        def arrive() -> None:
            for event in self._envelopes[target.name].open(sender.name, data):
                if target.name != peer:
                    raise Violation(7, f"{target.name} took a message that was meant for {peer}")
                self.clock.trace(target.name, "gets", event)
                target.on_event(event)

        fault = self._rng.choice(["lost", "late", "repeated"]) if self._rng.random() < self.message_fault_rate else None
        if fault:
            self.clock.trace(fault, message)
            self.message_faults += 1
            self.mark_disturbed(_MAX_DELAY_SECONDS, sender.host, target.host)
        if fault in (None, "repeated"):
            self._in_order(sender, target, arrive)
        if fault in ("late", "repeated"):
            self.clock.after(self._rng.random() * _MAX_DELAY_SECONDS, arrive, target.process)

    def _in_order(self, sender: SimulatedEndpoint, target: SimulatedEndpoint, arrive: Callable[[], object]) -> None:
        now, channel = self.clock.now, (sender.name, target.name)
        healed, lossy = self._cuts.get(frozenset((sender.host, target.host)), (0, False))
        if healed <= now or not lossy:
            when = max(now + _LATENCY * (1 + self._rng.random()), healed, self._last_arrival[channel] + 1e-6)
            self._last_arrival[channel] = when
            self.clock.after(when - now, arrive, target.process)
