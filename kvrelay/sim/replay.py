"""Plays requests to a healthy cluster whose nodes are as fast as a profile says."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from msgspec.structs import replace

from kvrelay.protocol.events import PeerJoined
from kvrelay.protocol.messages import Refused, Sampling
from kvrelay.router.routing.courses import Course
from kvrelay.router.routing.dispatch import News
from kvrelay.settings import PairingPolicy, RouterSettings
from kvrelay.sim.clock import Clock
from kvrelay.sim.device import Links
from kvrelay.sim.network import Network
from kvrelay.sim.profile import Profile
from kvrelay.sim.router import SimulatedRouter
from kvrelay.sim.timed import TimedNode
from kvrelay.sim.trace import BLOCK_TOKENS, Prompts, Request

_PAGES_A_PROMPT = 32  # on average, when pages are made larger to speed the simulation up


@dataclass(frozen=True, slots=True)
class Layout:
    """A cluster, with a device for each node."""

    prefill: int
    decode: int
    step_tokens: int | None = None  # of the decode nodes, if not the profile's
    pairing: PairingPolicy = RouterSettings.pairing

    def __str__(self) -> str:
        steps = f", steps of {self.step_tokens}" if self.step_tokens else ""
        return f"{self.prefill} prefill : {self.decode} decode" if self.prefill else f"{self.decode} colocated{steps}"


@dataclass(slots=True)
class Answer:
    """What happened to one request. Times are seconds on the trace's clock."""

    request: Request
    first_token: float = inf
    ended: float = inf
    cached_tokens: int = 0
    handed_off: bool = False  # False if the decode node computed the prompt
    refusal: Refused | None = None


class Replay:
    """Replays requests on a healthy cluster whose nodes are as fast as a device profile says."""

    def __init__(self, profile: Profile, layout: Layout, requests: list[Request], exact: bool = False) -> None:
        """With `exact`, pages have their real size and no step is fast-forwarded, which takes many times as long."""
        self.answers = [Answer(request) for request in requests]
        self.clock = Clock()
        self.clock.now = -1.0  # the cluster is up when the trace starts
        network, links = Network(self.clock), Links(profile)
        self.router = SimulatedRouter(network, "router", count(1), policy=layout.pairing)
        self._profile = profile = profile if exact else replace(profile, page_size=_coarse_page(profile, requests))
        decoding = replace(profile, step_tokens=layout.step_tokens or profile.step_tokens)
        publish = self.router.hear_of
        self.nodes = [
            *(TimedNode(network, links, profile, "prefill", n, publish, exact) for n in range(layout.prefill)),
            *(TimedNode(network, links, decoding, "decode", n, publish, exact) for n in range(layout.decode)),
        ]
        for node in self.nodes:
            for peer in self.nodes:
                if peer.record.role != node.record.role:
                    node.post(PeerJoined(peer.record))
        self.router.roster.follow({node.name: node.record for node in self.nodes})
        self._prompts, self._unanswered = Prompts(), len(requests)
        for reply in self.answers:
            tokens = min(reply.request.prompt_tokens, profile.max_tokens)
            overhead = profile.request_seconds + tokens * profile.request_token_seconds
            self.clock.after(reply.request.at + overhead - self.clock.now, partial(self._ask, reply))

    def run(self) -> list[Answer]:
        while self._unanswered:
            self.clock.run(0.25)
        return self.answers

    def _ask(self, reply: Answer) -> None:
        tokens = min(reply.request.prompt_tokens, self._profile.max_tokens)  # a prompt of this length is refused too
        prompt = self._prompts(replace(reply.request, prompt_tokens=tokens))
        course = Course(prompt, Sampling(reply.request.output_tokens))
        self.router.dispatcher.submit(course, partial(self._hear, reply))

    def _hear(self, reply: Answer, news: News) -> None:
        if isinstance(news, Refused):
            reply.refusal = news
        elif reply.first_token == inf:
            reply.first_token, reply.cached_tokens = self.clock.now, news.cached_tokens
            reply.handed_off = bool(news.timing and news.timing.handed_off)
        if isinstance(news, Refused) or news.finish:
            reply.ended = self.clock.now
            self._unanswered -= 1


def _coarse_page(profile: Profile, requests: list[Request]) -> int:
    """A larger page size that simulates faster. Traces share whole blocks, so a divisor of one finds the same hits."""
    limit = min(sum(request.prompt_tokens for request in requests) / max(1, len(requests)), profile.pool_tokens / 8)
    sizes = (BLOCK_TOKENS >> shift for shift in range(10))
    return max([profile.page_size, *(size for size in sizes if size * _PAGES_A_PROMPT <= limit)])
