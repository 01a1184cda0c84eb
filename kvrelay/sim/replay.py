"""Plays requests to a healthy cluster whose nodes are as fast as a profile says."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

import numpy as np

from kvrelay.decode_node.policy import Policy
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, RoleName
from kvrelay.protocol.events import CacheChange, Event, PeerJoined
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.messages import Counters, Refused, Sampling
from kvrelay.router.dispatch import News
from kvrelay.router.retries import Course
from kvrelay.scheduler.limits import Limits
from kvrelay.settings import NodeSettings
from kvrelay.sim.clock import Clock
from kvrelay.sim.device import Device, Links
from kvrelay.sim.network import Network
from kvrelay.sim.node import WAKING_SECONDS, SimulatedNode
from kvrelay.sim.profile import Profile
from kvrelay.sim.router import SimulatedRouter
from kvrelay.sim.strides import StridingScheduler
from kvrelay.sim.trace import BLOCK_TOKENS, Prompts, Request
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

_PAGES_A_PROMPT = 32  # at the least, on average, where pages are made larger


@dataclass(frozen=True, slots=True)
class Layout:
    """A cluster, with a device for each node."""

    prefill: int
    decode: int
    step_tokens: int | None = None  # of the decode nodes, if not the profile's


@dataclass(slots=True)
class Answer:
    """Times are seconds on the trace's clock."""

    request: Request
    first_token: float = inf
    ended: float = inf
    cached_tokens: int = 0  # of the prompt, that nobody computed
    refusal: Refused | None = None


class Replay:
    def __init__(self, profile: Profile, layout: Layout, requests: list[Request], exact: bool = False) -> None:
        """If `exact`, pages have their real size and the loops see every step, which takes many times as long."""
        self.answers = [Answer(request) for request in requests]
        self.clock = Clock()
        self.clock.now = -1.0  # the cluster is up when the trace starts
        network, links = Network(self.clock), Links(profile)
        self.router = SimulatedRouter(network, "router", count(1))
        page_size = profile.page_size if exact else _coarse_page(profile, requests)
        roles: list[RoleName] = ["prefill", "decode"]
        self.nodes = [
            _Node(network, links, profile, _record(profile, role, number, page_size), layout, exact, self._publish)
            for role, nodes in zip(roles, (layout.prefill, layout.decode), strict=True)
            for number in range(nodes)
        ]
        for node in self.nodes:
            for peer in self.nodes:
                if peer.record.role != node.record.role:
                    node.post(PeerJoined(peer.record))
        self.router.roster.follow({node.name: node.record for node in self.nodes})
        self._prompts, self._unanswered = Prompts(), len(requests)
        for answer in self.answers:
            way_in = profile.request_seconds + answer.request.prompt_tokens * profile.request_token_seconds
            self.clock.after(answer.request.at + way_in - self.clock.now, partial(self._ask, answer))

    def run(self, until: float = inf) -> list[Answer]:
        while self._unanswered and self.clock.now < until:
            self.clock.run(min(0.25, until - self.clock.now))
        return self.answers

    def counters(self, role: RoleName) -> list[Counters]:
        return [node.scheduler.counters for node in self.nodes if node.record.role == role]

    def _publish(self, node: NodeRecord, changes: list[CacheChange]) -> None:
        pass

    def _ask(self, answer: Answer) -> None:
        course = Course(self._prompts(answer.request), Sampling(answer.request.output_tokens))
        self.router.dispatcher.submit(course, partial(self._hear, answer))

    def _hear(self, answer: Answer, news: News) -> None:
        if isinstance(news, Refused):
            answer.refusal = news
        elif answer.first_token == inf:
            answer.first_token, answer.cached_tokens = self.clock.now, news.cached_tokens
        if isinstance(news, Refused) or news.finish:
            answer.ended = self.clock.now
            self._unanswered -= 1


class _Node(SimulatedNode):
    def __init__(
        self,
        network: Network,
        links: Links,
        profile: Profile,
        record: NodeRecord,
        layout: Layout,
        exact: bool,
        publish: Callable[[NodeRecord, list[CacheChange]], None],
    ) -> None:
        name, page_size, usual = record.incarnation, record.fingerprint.page_size, NodeSettings()
        step_tokens = (record.role == "decode" and layout.step_tokens) or profile.step_tokens
        limits = Limits(Prompts.VOCAB, record.max_tokens, step_tokens, usual.reserved_decode_tokens)
        pool = PagePool(profile.pool_tokens // page_size, page_size, profile.max_sequences)
        self.scheduler = scheduler = StridingScheduler(pool, limits)
        self._device = Device(name, network.clock, profile, scheduler, links, self.wake)
        self._strides = record.role == "decode" and not exact  # a prefill node has writes to start with each step
        links.slots[name] = slots = SlotTable(np.zeros((1, pool.slots, SLOT_BYTES), np.uint8))
        patience = SILENCE_SECONDS, usual.quarantine_seconds, usual.quarantine_limit
        policy = Policy(record.capacity, usual.local_prefill_below, False, *patience)
        super().__init__(network, record, scheduler, slots, self._device, policy, partial(publish, record))

    def _turn(self, events: list[Event]) -> None:
        """The router's probes come often enough for all deadlines."""
        self._device.catch_up()
        wait = self.loop.turn(events, self.clock.now)
        news = self._device.next_news(self._strides)
        is_pressed = wait == 0 or self._device.agreement.waits_for_others
        self.wake(WAKING_SECONDS if is_pressed else news - self.clock.now + 1e-9)


def _coarse_page(profile: Profile, requests: list[Request]) -> int:
    """A trace tells of sharing only in whole blocks, so a page that divides one finds as much."""
    most = min(sum(request.prompt_tokens for request in requests) / max(1, len(requests)), profile.pool_tokens / 8)
    sizes = (BLOCK_TOKENS >> shift for shift in range(10))
    return max([profile.page_size, *(size for size in sizes if size * _PAGES_A_PROMPT <= most)])


def _record(profile: Profile, role: RoleName, number: int, page_size: int) -> NodeRecord:
    name, pages = f"{role}-{number}", profile.pool_tokens // page_size
    kv, slots = Region(0, page_size * profile.token_bytes, pages), Region(0, SLOT_BYTES, profile.max_sequences)
    ranks, fingerprint = (RankAddress(0, b"", 0, ((kv,),), (slots,)),), Fingerprint("", "", "", page_size, "")
    limits = min(profile.max_tokens, pages * page_size), ranks, profile.max_sequences + NodeSettings.max_queued
    return NodeRecord(name, name, role, "", "", fingerprint, *limits)
