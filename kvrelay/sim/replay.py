"""Plays requests to a healthy cluster whose nodes are as fast as a profile says."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from msgspec.structs import replace

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.profile import DeviceProfile
from kvrelay.protocol.events import PeerJoined
from kvrelay.protocol.messages import Refused
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.router.routing.dispatcher import SequenceEvent
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.settings import PairingPolicy, RouterSettings
from kvrelay.sim.cluster import SimulatedNetwork, SimulatedRouter, VirtualClock
from kvrelay.sim.timed_node import TimedLinks, TimedNode
from kvrelay.sim.trace import SyntheticPrompts

_MIN_PAGES_PER_PROMPT = 32  # on average, when pages are made larger to speed the simulation up


@dataclass(frozen=True, slots=True)
class ClusterLayout:
    """A cluster, with a device for each node."""

    prefill: int
    decode: int
    step_tokens: int | None = None  # of the decode nodes, if not the profile's
    pairing: PairingPolicy = RouterSettings.pairing

    def __str__(self) -> str:
        steps = f", steps of {self.step_tokens}" if self.step_tokens else ""
        return f"{self.prefill} prefill : {self.decode} decode" if self.prefill else f"{self.decode} colocated{steps}"


@dataclass(slots=True)
class SimulatedReply:
    """What happened to one request. Times are seconds on the trace's clock."""

    request: TraceRequest
    first_token: float = inf
    ended: float = inf
    cached_tokens: int = 0
    handed_off: bool = False  # False if the decode node computed the prompt
    refusal: Refused | None = None


class TraceReplay:
    """Replays requests on a healthy cluster whose nodes are as fast as a device profile says."""

    def __init__(
        self, profile: DeviceProfile, layout: ClusterLayout, requests: list[TraceRequest], exact: bool = False
    ) -> None:
        """With `exact`, pages have their real size and no step is fast-forwarded, which takes many times as long."""
        self.replies = [SimulatedReply(request) for request in requests]
        self.clock = VirtualClock()
        self.clock.now = -1.0  # the cluster is up when the trace starts
        network, links = SimulatedNetwork(self.clock), TimedLinks(profile)
        self.router = SimulatedRouter(network, "router", count(1), policy=layout.pairing)
        self._profile = profile = profile if exact else replace(profile, page_size=_coarse_page_size(profile, requests))
        decoding = replace(profile, step_tokens=layout.step_tokens or profile.step_tokens)
        publish = self.router.publish_kv_events
        self.nodes = [
            *(TimedNode(network, links, profile, "prefill", n, publish, exact) for n in range(layout.prefill)),
            *(TimedNode(network, links, decoding, "decode", n, publish, exact) for n in range(layout.decode)),
        ]
        for node in self.nodes:
            for peer in self.nodes:
                if peer.record.role != node.record.role:
                    node.post(PeerJoined(peer.record))
        self.router.registry.follow({node.name: node.record for node in self.nodes})
        self._prompts, self._unanswered = SyntheticPrompts(), len(requests)
        for reply in self.replies:
            tokens = min(reply.request.prompt_tokens, profile.max_tokens)
            overhead = profile.request_seconds + tokens * profile.request_token_seconds
            self.clock.after(reply.request.at + overhead - self.clock.now, partial(self._submit, reply))

    def run(self) -> list[SimulatedReply]:
        while self._unanswered:
            self.clock.run(0.25)
        return self.replies

    def _submit(self, reply: SimulatedReply) -> None:
        tokens = min(reply.request.prompt_tokens, self._profile.max_tokens)  # a prompt of this length is refused too
        prompt = self._prompts(replace(reply.request, prompt_tokens=tokens))
        routed = RoutedSequence(prompt, SamplingParams(reply.request.output_tokens))
        self.router.dispatcher.submit(routed, partial(self._on_output, reply))

    def _on_output(self, reply: SimulatedReply, news: SequenceEvent) -> None:
        if isinstance(news, Refused):
            reply.refusal = news
        elif reply.first_token == inf:
            reply.first_token, reply.cached_tokens = self.clock.now, news.cached_tokens
            reply.handed_off = bool(news.timing and news.timing.handed_off)
        if isinstance(news, Refused) or news.finish:
            reply.ended = self.clock.now
            self._unanswered -= 1


def _coarse_page_size(profile: DeviceProfile, requests: list[TraceRequest]) -> int:
    """A larger page size that simulates faster. Traces share whole blocks, so a divisor of one finds the same hits."""
    limit = min(sum(request.prompt_tokens for request in requests) / max(1, len(requests)), profile.pool_tokens / 8)
    sizes = (BLOCK_TOKENS >> shift for shift in range(10))
    return max([profile.page_size, *(size for size in sizes if size * _MIN_PAGES_PER_PROMPT <= limit)])
